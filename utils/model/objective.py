"""The module that the engine trains: a micro-batch in, its summed loss out."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lora import is_partitioned
from utils.data.batching.packing import MicroBatch
from utils.machine.memory_plan import TILE_TOKENS, Keeping, Path
from utils.model.attention.interface import PACKED_ATTENTION
from utils.model.attention.layout import Packing
from utils.model.attention.tiled_masks import TILED_MASKS
from utils.model.loss import ChunkedHead, LogitTransform, score_labels, total_loss
from utils.model.router_loss import RouterLoss, outputs_router_logits
from utils.model.transforms.pipeline import TransformedModel


def _use_sparse_embeddings(model: Any) -> bool:
    """A tied head's gradient is dense already, so the embeddings need only give the rows that they used.

    Not on a GPU, which would have to tell the host how many those are.
    """
    embeddings = model.get_input_embeddings()
    weight = embeddings.weight
    tied = weight is model.get_output_embeddings().weight and weight.requires_grad
    embeddings.sparse = tied and weight.is_cpu and not is_partitioned(weight)
    return embeddings.sparse


def find_decoder(model: Any) -> Any:
    """What the model applies its head to, or the model itself if it has no such part."""
    return getattr(model, "model", model) if model.base_model is model else model.base_model


class Objective(nn.Module):
    """Starts on the model's own forward pass. `choose_path` turns on what it finds to be exact."""

    def __init__(self, transformed: TransformedModel, dtype: torch.dtype) -> None:
        super().__init__()
        model = transformed.model
        self.model, self.dtype = model, dtype
        self.blocks = transformed.blocks
        self.transformed = transformed
        self.path = Path()
        self.one_by_one = False  # for a model that even padding would change
        self.length_limits: list[int] = []  # a micro-batch has examples from only one side of each
        self.router_loss = None if transformed.choices.as_in_0_1 else RouterLoss.of(model)
        self.last_router_loss: Tensor | None = None  # summed as the language loss is, without its coefficient
        self.last_packing: Packing | None = None
        self.attention_kernel: Any = None  # see `Packing.kernel`
        # transformers has no public way to read this.
        self.own_attention = self._attention = model.config._attn_implementation
        head = model.get_output_embeddings()
        self.head: ChunkedHead | None = None
        if type(head) is nn.Linear:
            self.head = ChunkedHead(head, LogitTransform.of(model.config), transformed.token_rows.of_head)
        self.sparse_embeddings = _use_sparse_embeddings(model)

    @property
    def feeds_whole(self) -> bool:
        """Whether the tokens after an example's last label matter too."""
        return bool(self.one_by_one or self.length_limits or self.router_loss)

    @property
    def may_tile_masks(self) -> bool:
        return self.own_attention == "sdpa" and self.model.is_backend_compatible()

    def take(self, path: Path) -> None:
        padded = TILED_MASKS if path.tiles_masks else self.own_attention
        if (attention := PACKED_ATTENTION if path.packed else padded) != self._attention:
            self._attention = attention  # first, so that a change which fails halfway is undone too
            self.model.set_attn_implementation(attention)
        self.path = path

    def switch(self, **parts: bool) -> None:
        self.take(replace(self.path, **parts))

    def follow(self, keeping: Keeping, device: str) -> None:
        self.blocks.recomputes = keeping.recomputes
        self.blocks.checkpointed, self.blocks.host_inputs = keeping.checkpointed_blocks, keeping.host_inputs
        self.transformed.tiles.tokens = (
            TILE_TOKENS[device] if keeping.tiled and self.path.tiles_mlps else None
        )

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32)

    def _inputs(self, batch: MicroBatch) -> dict[str, Any]:
        # Padding is on the right, where a causal model cannot see it, so no mask is needed.
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if outputs_router_logits(self.model):
            inputs["output_router_logits"] = self.router_loss is not None
        if self.path.packed:
            self.last_packing = Packing(batch.positions, batch.input_ids.device)
            self.last_packing.fused_blocks = self.path.fused_blocks
            self.last_packing.kernel = self.attention_kernel
            if self.path.scored_last_block:
                self.last_packing.score_only(batch.predictors)
            inputs |= {"position_ids": batch.position_ids, "packing": self.last_packing}
        return inputs

    def forward(self, batch: MicroBatch, per_label: bool = False) -> Tensor:
        """The summed language loss. With `per_label`, and without gradients, what `score_labels` gives.

        Its gradient includes that of the router's loss, whose value is left in `last_router_loss`.
        """
        self.transformed.before_forward()
        head = self.head if self.path.chunked else None
        with self.autocast(batch.input_ids.device):
            result, outputs = self._chunked(batch, head) if head else self._own_logits(batch)
        if per_label:
            return result
        loss = result if torch.is_grad_enabled() else total_loss(result[0], batch.label_counts)
        if self.router_loss is None:
            return loss
        balance = self.router_loss.summed(outputs, batch)
        self.last_router_loss = balance.detach()
        return loss + self.router_loss.coefficient * (balance - balance.detach())

    def _chunked(self, batch: MicroBatch, head: ChunkedHead) -> tuple[Tensor, Any]:
        # Autograd adds a dense gradient to a sparse one in place, but not the other way round.
        # An alias that is made first has its gradient handed over last.
        weight = torch.ops.aten.alias(head.weight) if self.sparse_embeddings else None
        outputs = find_decoder(self.model)(**self._inputs(batch))
        hidden = outputs[0].flatten(0, 1).index_select(0, batch.label_positions)
        outputs = outputs if self.router_loss else None  # frees the other rows before the head runs
        return head(hidden, batch.labels, batch.label_counts, weight), outputs

    def _own_logits(self, batch: MicroBatch) -> tuple[Tensor, Any]:
        outputs = self.model(**self._inputs(batch))
        logits = outputs.logits.flatten(0, 1).index_select(0, batch.label_positions)
        outputs = outputs if self.router_loss else None
        if not torch.is_grad_enabled():
            return score_labels(logits, batch.labels, LogitTransform()), outputs
        losses = F.cross_entropy(logits.float(), batch.labels, reduction="none")
        return total_loss(losses, batch.label_counts), outputs
