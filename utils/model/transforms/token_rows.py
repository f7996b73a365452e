"""Gives new tokens rows in the embeddings and the head, and trains single rows while the rest stay frozen."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lora import LinearLayer_LoRA, full_shape, gathered
from utils.model.base_model import LoadedModel
from utils.model.initial_adapter import TOKEN_ROWS_KEY, vocabulary_size
from utils.model.transforms.adapters import Adapters
from utils.model.transforms.base import PeftAdapter, Placement, Transform, Update

# As a share of a row's length. SmolLM2's chat tokens lie 0.02 apart in the base model, and 0.12 after tuning.
_ALIKE = 0.06
_SAMPLED_ROWS = 1024


def _tables(model: Any) -> tuple[Any, Any]:
    return model.get_input_embeddings(), model.get_output_embeddings()


@torch.no_grad()
def untrained_token_ids(model: Any, added_ids: Collection[int], tokens: np.ndarray) -> tuple[int, ...]:
    """The added tokens that occur in `tokens`, and that pretraining never saw.

    Such a token's row has decayed to nothing, or has moved in step with the rows of all the others like it.
    """
    found = set()
    for weight in {id(table.weight): table.weight for table in _tables(model)}.values():
        if weight.is_meta or not (ids := sorted(i for i in added_ids if i < len(weight))):
            continue
        rows, ordinary = weight[ids].float(), weight[:_SAMPLED_ROWS].float()
        # The last rows stand for the padding beyond the vocabulary, which no token has ever trained.
        others = [*ids, *(i for i in range(max(0, len(weight) - 8), len(weight)) if i not in ids)]
        distances = torch.cdist(rows, weight[others].float()).fill_diagonal_(torch.inf)
        lengths = rows.norm(dim=1)
        untrained = (distances.amin(1) < _ALIKE * lengths) | (
            lengths < _ALIKE * ordinary.norm(dim=1).median()
        )
        found |= {token for token, flag in zip(ids, untrained.tolist(), strict=True) if flag}
    if not found:
        return ()
    candidates, used = np.array(sorted(found)), set()
    for start in range(0, len(tokens), 2**24):
        part = tokens[start : start + 2**24]
        used.update(np.unique(part[np.isin(part, candidates)]).tolist())
    return tuple(sorted(used))


class GrowEmbeddings(Transform):
    """New rows start at the mean of the old ones, which hardly changes the model's predictions."""

    def __init__(self, token_ids: Sequence[int], init_adapter: Path | None, loaded: LoadedModel) -> None:
        self._token_ids, self._init_adapter, self._loaded = token_ids, init_adapter, loaded
        self._grown: dict[str, nn.Parameter] = {}

    @torch.no_grad()
    def apply(self, model: Any) -> None:
        carried = vocabulary_size(self._init_adapter, self._loaded) if self._init_adapter else 0
        size = max([carried, *(token + 1 for token in self._token_ids)])
        if size <= len(model.get_input_embeddings().weight):
            return
        before = {name: p.shape for name, p in model.named_parameters(remove_duplicate=False)}
        model.resize_token_embeddings(size, mean_resizing=False)
        # Not only the embeddings and the head: Gemma 4 has a further table for its layers.
        self._grown = {
            n: p for n, p in model.named_parameters(remove_duplicate=False) if p.shape != before[n]
        }
        for name, parameter in self._grown.items():
            rows = before[name][0]
            parameter[rows:] = parameter[:rows].mean(0)

    def updates(self) -> Iterator[Update]:
        for name, parameter in self._grown.items():
            yield Update(name, [parameter], partial(_with_new_rows, parameter), first=True)


def _with_new_rows(grown: Tensor, base: Tensor) -> Tensor:
    return torch.cat([base, grown.detach()[len(base) :].to(base)])


def put_before_embedding(table: Any, lookup: type[nn.Embedding]) -> None:
    """Between a model's own class and nn.Embedding, so that its scaling applies to what `lookup` gives."""
    own = type(table)
    table.__class__ = lookup if own is nn.Embedding else type(own.__name__, (own, lookup), {})


class _EmbeddingWithRows(nn.Embedding):
    token_ids: Tensor
    token_row: nn.Parameter

    def forward(self, input: Tensor) -> Tensor:
        is_token, slot = (input[..., None] == self.token_ids).max(-1)
        frozen, rows = super().forward(input), self.token_row.view(len(self.token_ids), -1)
        return torch.where(is_token[..., None], F.embedding(slot, rows).to(frozen.dtype), frozen)


def _logits_with_rows(head: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
    bias = None if head.bias is None else head.bias[head.token_ids]
    own = F.linear(inputs[0].float(), head.token_row.view(len(head.token_ids), -1), bias)
    return logits.index_copy(-1, head.token_ids, own.to(logits.dtype))


@dataclass
class TrainedRows:
    token_ids: Tensor
    values: nn.Parameter  # the rows end to end, as checkpoints store them

    def write_into(self, weight: Tensor) -> Tensor:
        rows = self.values.detach().view(len(self.token_ids), -1)
        return weight.index_copy_(0, self.token_ids.to(weight.device), rows.to(weight))


class TokenRows(Transform):
    """Spares the gradient and the optimizer's state of all the other rows."""

    def __init__(self, token_ids: Sequence[int], adapters: Adapters) -> None:
        self._token_ids, self._adapters = token_ids, adapters
        self.of_head: TrainedRows | None = None
        self._rows: dict[str, TrainedRows] = {}  # by the module's name
        self._tables: dict[str, Any] = {}

    def apply(self, model: Any) -> None:
        initial, (embeddings, head) = self._adapters.initial, _tables(model)
        ids = sorted({*self._token_ids, *(initial.token_ids if initial else ())})
        names, by_weight = {module: name for name, module in model.named_modules()}, {}
        for table in (embeddings, head) if ids else ():
            if table.weight.requires_grad or isinstance(table, LinearLayer_LoRA):
                continue
            if id(table.weight) not in by_weight:
                values = nn.Parameter(table.weight[ids].detach().float().flatten())
                by_weight[id(table.weight)] = TrainedRows(torch.tensor(ids, device=values.device), values)
            rows = self._rows[names[table]] = by_weight[id(table.weight)]
            self._tables[names[table]], table.token_row = table, rows.values
            table.register_buffer("token_ids", rows.token_ids, persistent=False)
            if table is head:
                self.of_head = rows
                head.register_forward_hook(_logits_with_rows)
            else:
                put_before_embedding(table, _EmbeddingWithRows)

    @property
    def parameters(self) -> list[nn.Parameter]:
        return list({id(rows): rows.values for rows in self._rows.values()}.values())

    def place(self, placement: Placement) -> Sequence[nn.Parameter]:
        for rows in self._rows.values():
            rows.token_ids = rows.token_ids.to(placement.device)
        return ()

    def updates(self) -> Iterator[Update]:
        for name, rows in self._rows.items():
            yield Update(f"{name}.weight", [rows.values], partial(_with_rows, rows))

    def add_to_adapter(self, adapter: PeftAdapter) -> None:
        listed: dict[str, list[int]] = {}
        whole_modules = adapter.config["modules_to_save"] or ()
        for name, rows in self._rows.items():
            with gathered([rows.values]):
                if name in whole_modules:  # it came whole with --init_adapter
                    adapter.tensors.pop(f"{name}.token_row", None)
                    if adapter.keeps_tensors:
                        rows.write_into(adapter.tensors[f"{name}.weight"])
                elif not any(rows is self._rows[earlier] for earlier in listed):  # PEFT ties a head by itself
                    listed[name] = rows.token_ids.tolist()
                    width = full_shape(self._tables[name].weight)[1]
                    adapter.add(name + TOKEN_ROWS_KEY, rows.values.view(-1, width))
        if listed:
            adapter.config["trainable_token_indices"] = listed


def _with_rows(rows: TrainedRows, base: Tensor) -> Tensor:
    return rows.write_into(base.to(torch.float32, copy=True))
