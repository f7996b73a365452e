"""Leaves a frozen embedding table in host memory, where the plan needs the device's."""

from typing import Any

from torch import Tensor, nn

from utils.model.transforms.base import Placement, Transform
from utils.model.transforms.token_rows import put_before_embedding


class _EmbeddingOnHost(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.cpu()).to(input.device)


class HostEmbeddings(Transform):
    def __init__(self) -> None:
        self.table: Any = None  # if it can be left there

    def apply(self, model: Any) -> None:
        table = model.get_input_embeddings()
        users = sum(p is table.weight for _, p in model.named_parameters(remove_duplicate=False))
        if isinstance(table, nn.Embedding) and users == 1 and not table.weight.requires_grad:
            self.table = table

    def place(self, placement: Placement) -> list[nn.Parameter]:
        if not (placement.host_embeddings and self.table):
            return []
        put_before_embedding(self.table, _EmbeddingOnHost)
        self.table.weight.data = self.table.weight.data.to(placement.dtype)
        return [self.table.weight]
