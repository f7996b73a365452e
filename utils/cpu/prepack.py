"""Keep frozen weights in the layout that oneDNN multiplies in, which it otherwise makes for every matmul.

On a CPU that is a seventh of a matmul's time. The price is a second copy, since the backward pass needs
the transpose. Meanwhile `weight` itself stays as it was loaded: a map of its file, which costs no memory.
"""

from functools import cache

import torch
from torch import Tensor

from lora import Start, WeightStorage, addmm_, matmul
from utils.cpu.heap import drop_file_pages
from utils.machine.kernel_check import agrees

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

    return agrees("prepacked matmul", fast, plain, [(37, 72), (136, 72), (136,)], dtype, torch.device("cpu"))


class PrepackedStorage(WeightStorage):
    def __init__(
        self, weight: Tensor, dtype: torch.dtype, fan_in_fan_out: bool, backward: bool = True
    ) -> None:
        super().__init__(fan_in_fan_out)
        out_by_in = (weight.data.T if fan_in_fan_out else weight.data).to(dtype)
        self._matrices = [_prepack(out_by_in), *([_prepack(out_by_in.T)] if backward else [])]
        drop_file_pages(weight.data)

    def addmm(self, start: Start, x: Tensor, weight: Tensor, backward: bool, beta: float = 1) -> Tensor:
        return addmm_(start, x, self._matrices[backward], beta)

    def plain(self) -> WeightStorage:
        return WeightStorage(self.fan_in_fan_out)
