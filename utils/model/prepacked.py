"""Keep frozen weights in the layout that oneDNN multiplies in, which it otherwise makes for every product.

On a CPU that is a seventh of a product's time. The price is a second copy, since the backward pass needs
the transpose. Meanwhile `weight` itself stays as it was loaded: a map of its file, which costs no memory.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lora import LinearLayer_LoRA, is_linear, matmul
from utils.cpu.heap import drop_file_pages
from utils.model.blocks import find_blocks
from utils.model.kernels.gate import agrees

_TYPICAL_ROWS = 1024


def _prepack(out_by_in: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(out_by_in.contiguous(), _TYPICAL_ROWS)


@cache
def prepacking_serves(dtype: torch.dtype) -> bool:
    # Only autocast makes it harmless that `weight` keeps its stored dtype.
    if dtype != torch.bfloat16 or not torch.backends.mkldnn.is_available():
        return False

    def fast(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        x, packed = x.detach(), _prepack(weight.detach())
        return matmul(x, packed, matmul(x, packed, bias.detach())), packed.to_dense()

    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        return 2 * x @ weight.T + bias, weight

    return agrees("prepacked product", fast, plain, [(37, 72), (136, 72), (136,)], dtype, torch.device("cpu"))


def weights_to_prepack(model: nn.Module) -> list[nn.Parameter]:
    layers: list[Any] = list(find_blocks(model)[1].modules())
    return [
        layer.weight
        for layer in layers
        if (is_linear(layer) or isinstance(layer, LinearLayer_LoRA))
        and not (layer.weight.requires_grad or hasattr(layer, "in_4bit"))
    ]


def prepack(weights: list[Any], dtype: torch.dtype) -> None:
    for weight in weights:
        matrix = weight.data.to(dtype)
        weight.prepacked = (_prepack(matrix), _prepack(matrix.T))
        drop_file_pages(weight.data)


def undo_prepacking(model: nn.Module) -> None:
    """Each weight becomes what it would be had it been placed with the others."""
    for weight in model.parameters():
        if copies := vars(weight).pop("prepacked", None):
            weight.data = copies[0].to_dense()
