"""The module that the engine trains: a micro-batch in, its summed loss out."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lora import is_partitioned
from utils.data.batching.packing import MicroBatch
from utils.model.attention.interface import PACKED_ATTENTION
from utils.model.attention.layout import Packing
from utils.model.loss import ChunkedHead, LogitTransform, score_labels, total_loss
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


class Objective(nn.Module):
    """Starts on the model's own forward pass. `choose_path` turns on what it finds to be exact."""

    def __init__(self, transformed: TransformedModel, dtype: torch.dtype) -> None:
        super().__init__()
        model = transformed.model
        self.model, self.dtype = model, dtype
        self.blocks = transformed.blocks
        self.transformed = transformed
        self.packed = self.chunked = False
        # Each of these needs packing.
        self.fused_blocks = self.scored_last_block = self.shares_prefixes = False
        self.last_packing: Packing | None = None
        # transformers has no public way to read this.
        self._own_attention = model.config._attn_implementation
        head = model.get_output_embeddings()
        self.head: ChunkedHead | None = None
        if type(head) is nn.Linear:
            self.head = ChunkedHead(head, LogitTransform.of(model.config), transformed.token_rows.of_head)
        self._sparse_embeddings = _use_sparse_embeddings(model)

    def set_packed(self, packed: bool) -> None:
        self.model.set_attn_implementation(PACKED_ATTENTION if packed else self._own_attention)
        self.packed = packed

    def _inputs(self, batch: MicroBatch) -> dict[str, Any]:
        # Padding is on the right, where a causal model cannot see it, so no mask is needed.
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if self.packed:
            self.last_packing = Packing(batch.positions, batch.input_ids.device)
            self.last_packing.fused_blocks = self.fused_blocks
            if self.scored_last_block:
                self.last_packing.score_only(batch.predictors)
            inputs |= {"position_ids": batch.position_ids, "packing": self.last_packing}
        return inputs

    def forward(self, batch: MicroBatch, per_label: bool = False) -> Tensor:
        """The summed loss. With `per_label`, and without gradients, what `score_labels` gives."""
        self.transformed.before_forward()
        with torch.autocast(batch.input_ids.device.type, self.dtype, enabled=self.dtype != torch.float32):
            result = (
                self._chunked(batch, self.head) if self.chunked and self.head else self._own_logits(batch)
            )
        return result if per_label or torch.is_grad_enabled() else total_loss(result[0], batch.label_counts)

    def _chunked(self, batch: MicroBatch, head: ChunkedHead) -> Tensor:
        # Autograd adds a dense gradient to a sparse one in place, but not the other way round.
        # An alias that is made first has its gradient handed over last.
        weight = torch.ops.aten.alias(head.weight) if self._sparse_embeddings else None
        hidden = self.model.base_model(**self._inputs(batch))[0].flatten(0, 1)
        return head(hidden.index_select(0, batch.label_positions), batch.labels, batch.label_counts, weight)

    def _own_logits(self, batch: MicroBatch) -> Tensor:
        logits = self.model(**self._inputs(batch)).logits.flatten(0, 1).index_select(0, batch.label_positions)
        if not torch.is_grad_enabled():
            return score_labels(logits, batch.labels, LogitTransform())
        return total_loss(F.cross_entropy(logits.float(), batch.labels, reduction="none"), batch.label_counts)
