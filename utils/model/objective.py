"""The module that the engine trains: a micro-batch in, its summed loss out."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from utils.data.packing import MicroBatch
from utils.model.attention import PACKED_ATTENTION, Packing
from utils.model.blocks import BlockRunner
from utils.model.loss import ChunkedHead, LogitTransform
from utils.model.trainable import attach_token_row


class Objective(nn.Module):
    """Starts on the model's own forward pass. `choose_path` turns on what it finds to be exact."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype
        self.blocks = BlockRunner(model)
        self.packed = self.chunked = False
        self.last_packing: Packing | None = None
        # transformers has no public way to read this.
        self._own_attention = model.config._attn_implementation
        head = model.get_output_embeddings()
        self.head = ChunkedHead(head, LogitTransform.of(model.config)) if type(head) is nn.Linear else None
        if self.head is not None and hasattr(head, "token_row"):
            attach_token_row(self.head, head.token_id, head.token_row)

    def set_packed(self, packed: bool) -> None:
        self.model.set_attn_implementation(PACKED_ATTENTION if packed else self._own_attention)
        self.packed = packed

    def _inputs(self, batch: MicroBatch) -> dict[str, Any]:
        # Padding is on the right, where a causal model cannot see it, so no mask is needed.
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if self.packed:
            self.last_packing = Packing(batch.lengths, batch.boundaries)
            inputs |= {"position_ids": batch.position_ids, "packing": self.last_packing}
        return inputs

    def forward(self, batch: MicroBatch) -> Tensor:
        with torch.autocast(batch.input_ids.device.type, self.dtype, enabled=self.dtype != torch.float32):
            if self.chunked and self.head is not None:
                hidden = self.model.base_model(**self._inputs(batch))[0]
                return self.head(hidden.flatten(0, 1).index_select(0, batch.scored), batch.labels)
            logits = self.model(**self._inputs(batch)).logits.flatten(0, 1).index_select(0, batch.scored)
            return F.cross_entropy(logits.float(), batch.labels, reduction="sum")
