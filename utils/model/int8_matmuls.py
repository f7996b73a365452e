"""torch's matmuls of int8, which all give the same sums.

A CPU without VNNI adds each two neighbouring products in 16 bits, where one side is unsigned. So that they
fit, on every CPU two neighbouring weights along the inputs add up to at most `LARGEST`. Along the outputs
they do not, so a gradient has seven bits.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

LARGEST = 127
LARGEST_GRADIENT = {"cpu": 64, "cuda": LARGEST}
_FEWEST_ROWS = 32  # cuBLAS refuses 16 or fewer

Sums = Callable[[Tensor], Tensor]
Matmul = Callable[[Tensor], Sums]  # lays a matrix out once, for all the codes that it then multiplies


def int_matmul(matrix: Tensor) -> Sums:
    if matrix.is_cuda:  # cuBLAS is fast only where both operands are dense along the summed dimension
        matrix = matrix.T.contiguous().T

    def sums(codes: Tensor) -> Tensor:
        if codes.is_cuda and len(codes) < _FEWEST_ROWS:
            return torch._int_mm(F.pad(codes, (0, 0, 0, _FEWEST_ROWS - len(codes))), matrix)[: len(codes)]
        return torch._int_mm(codes, matrix)

    return sums


def onednn_matmul(matrix: Tensor) -> Sums:
    if matrix.T.is_contiguous():  # prepacking ignores strides
        packed = torch.ops.onednn.qlinear_prepack(matrix.T, None)
    else:
        packed = matrix.contiguous().to_mkldnn()

    def sums(codes: Tensor) -> Tensor:
        zero_point = max(0, -int(codes.min()))
        return torch.ops.onednn.qlinear_pointwise(
            codes.view(torch.uint8) + zero_point, 1.0, zero_point, packed, torch.ones(1),
            torch.zeros(1, dtype=torch.int64), None, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip

    return sums


def float_matmul(matrix: Tensor) -> Sums:
    """For a device without fast int8."""
    values = matrix.float()
    return lambda codes: codes.float() @ values


def is_exact(matmul: Matmul, device: torch.device) -> bool:
    """Tried at the limits above, where a sum of any other two products would saturate."""
    draws = torch.randint(2, (2, 128, 128), generator=torch.Generator().manual_seed(0)).to(device)
    weight = (LARGEST * torch.stack([draws[0], 1 - draws[0]], dim=2).flatten(1)).to(torch.int8)
    signs = (2 * draws[1] - 1).to(torch.int8)
    passes = [(LARGEST * signs.repeat(1, 2), weight.T), (LARGEST_GRADIENT[device.type] * signs, weight)]
    try:
        return all(torch.equal(matmul(by)(codes).float(), float_matmul(by)(codes)) for codes, by in passes)
    except RuntimeError:  # a card without int8
        return False


def exact_matmuls(device: torch.device) -> list[Matmul]:
    """With the one first that should be fastest."""
    cpu = torch.cpu.get_capabilities()
    # There torch's own is a plain loop.
    needs_onednn = device.type == "cpu" and cpu.get("avx2") and not cpu.get("avx512_vnni")
    matmul = onednn_matmul if needs_onednn else int_matmul
    return [matmul, float_matmul] if is_exact(matmul, device) else [float_matmul]
