"""A frozen matrix in int8, multiplied in int8 in both passes.

Outliers would spoil plain int8, so both sides of the matrix are rotated, 64 features at a time, which
spreads them out. Each pass rotates and quantizes its rows, multiplies, and rotates the result back. So one
copy serves both passes.
"""

import weakref
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lora import LowRank, Start, computed, matmul
from utils.machine.kernel_check import agrees, triton_serves
from utils.machine.memory_plan import INT8_ROWS
from utils.model.int8_matmuls import LARGEST, LARGEST_GRADIENT, Matmul, exact_matmuls, float_matmul

BLOCK = 64


@cache
def rotation(dtype: torch.dtype, device: torch.device) -> Tensor:
    """A Hadamard matrix. Its rows have random signs, or a block's mean would all land in one feature."""
    matrix = torch.ones(1, 1)
    while len(matrix) < BLOCK:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    signs = torch.tensor([1 - 2 * (0x9E3779B97F4A7C15 >> bit & 1) for bit in range(BLOCK)])
    return (signs[:, None] * matrix / BLOCK**0.5).to(device, dtype)


def _rotated(x: Tensor, matrix: Tensor) -> Tensor:
    return (x.reshape(-1, BLOCK) @ matrix).view(x.shape)


def quantize_rows(
    x: Tensor, factors: Tensor | None, matrix: Tensor, largest: int = LARGEST
) -> tuple[Tensor, Tensor]:
    """The codes of x, rotated and then multiplied by `factors`, and a scale for each row."""
    x = _rotated(x.to(matrix.dtype), matrix)
    x = x if factors is None else x.mul_(factors)
    # A little less, since the product is rounded to 16 bits before it is rounded to a whole number.
    inverse = ((largest - 0.5) / x.abs().amax(1, keepdim=True).clamp_(min=1e-30).float()).to(x.dtype)
    return x.mul_(inverse).round_().to(torch.int8), inverse.float().reciprocal_()


def rescale(
    sums: Tensor, scales: Tensor, factors: Tensor | None, matrix: Tensor, out: Tensor, beta: float
) -> None:
    """Sets `out` to beta * out + the sums, times their rows' scales and `factors`, and rotated back."""
    values = sums.to(matrix.dtype).mul_(scales.to(matrix.dtype))
    values = values if factors is None else values.mul_(factors)
    if out.dtype == matrix.dtype:
        out.view(-1, BLOCK).addmm_(values.view(-1, BLOCK), matrix.T, beta=beta)
    else:
        out.copy_(
            torch.addmm(out.view(-1, BLOCK).float(), values.view(-1, BLOCK), matrix.T, beta=beta).view_as(out)
        )


def _steps(by: Matmul | None, weight: Tensor, largest: int = LARGEST) -> tuple[Any, Any]:
    """`quantize_rows`, and `rescale` of codes @ weight. The Triton kernels, unless `by` is one of torch's."""
    if by is None:
        from utils.model.kernels import int8

        return int8.quantize_rows, partial(int8.multiply, weight)
    sum_up = by(weight)
    return partial(quantize_rows, largest=largest), lambda codes, *others: rescale(sum_up(codes), *others)


@cache
def kernels_are_right(dtype: torch.dtype, device: torch.device) -> bool:
    def results(in_triton: bool, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, factors, weight, right = (tensor.detach() for tensor in inputs)
        quantize, multiply = _steps(None if in_triton else float_matmul, (24 * weight.float()).to(torch.int8))
        matrix, bias = rotation(x.dtype, x.device), factors[: 3 * BLOCK]
        codes, scales = quantize(x, factors, matrix)
        operands = codes, scales / 999, bias, matrix
        low_rank = LowRank(x[:, : len(right)], right / 8, bias)
        multiply(*operands, added := matmul(*low_rank), 0.5)
        if in_triton:
            multiply(*operands, fused := torch.zeros_like(added), 0.5, low_rank)
        return codes * scales, added, fused if in_triton else added

    shapes = [(133, 5 * BLOCK), (5 * BLOCK,), (5 * BLOCK, 3 * BLOCK), (144, 3 * BLOCK)]
    return agrees("int8", partial(results, True), partial(results, False), shapes, dtype, device)


def quantize_matrix(out_by_in: Tensor) -> tuple[Tensor, Tensor]:
    """Its codes, and a scale for each of their rows, which bf16 holds exactly."""
    matrix = rotation(torch.float32, out_by_in.device)
    rotated = _rotated(out_by_in.float(), matrix)
    rotated = (matrix.T @ rotated.unflatten(0, (-1, BLOCK))).flatten(0, 1)
    largest = torch.maximum(rotated.amax(1), -rotated.amin(1)).clamp_(min=1e-30)
    if out_by_in.is_cpu:
        largest = torch.maximum(largest, (rotated[:, ::2] + rotated[:, 1::2]).abs_().amax(1))
    scales = (largest / (LARGEST - 0.5)).bfloat16().float()
    return rotated.div_(scales[:, None]).round_().to(torch.int8), scales


def matrix_values(codes: Tensor, scales: Tensor) -> Tensor:
    """The inverse of `quantize_matrix`, in fp32."""
    matrix = rotation(torch.float32, codes.device)
    rotated = matrix @ (codes * scales[:, None]).unflatten(0, (-1, BLOCK))
    return _rotated(rotated.flatten(0, 1), matrix.T)


def _buffer(start: Start, x: Tensor, matrix: Tensor, beta: float) -> tuple[Tensor, float]:
    """For x @ matrix to be added to, and the factor of what it holds."""
    if (start := computed(start)) is None:
        return x.new_empty(len(x), matrix.shape[1]), 0
    return start.repeat(len(x), 1) if start.dim() == 1 else start, beta


class Int8Arithmetic:
    """One for a model, so that layers which read the same input quantize it once."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        # The sums would overflow fp16.
        self.dtype = dtype if dtype == torch.bfloat16 else torch.float32
        self.matmuls = exact_matmuls(device)
        self.matmul = self.matmuls[0]
        self.quantizes_inputs = True  # only a forward pass may do without
        self._rotations = rotation(self.dtype, device), rotation(dtype, device)
        self._last: tuple[Any, int, list[tuple[Tensor, Tensor]]] | None = None

    def _forget(self, _: Any) -> None:
        self._last = None

    def addmm(
        self, start: Start, x: Tensor, codes: Tensor, scales: Tensor, backward: bool, beta: float
    ) -> Tensor:
        """As `WeightStorage.addmm`."""
        matrix = codes if backward else codes.T
        if not self.quantizes_inputs:
            (out, beta), turn = _buffer(start, x, matrix, beta), self._rotations[0]
            sums = _rotated(x.to(turn.dtype), turn) @ matrix.to(turn.dtype)
            rescale(sums, turn.new_ones(()), scales, turn, out, beta)
            return out
        in_triton = x.dtype.itemsize == 2 and triton_serves(x) and kernels_are_right(x.dtype, x.device)
        largest = LARGEST_GRADIENT[x.device.type] if backward else LARGEST
        quantize, multiply = _steps(None if in_triton else self.matmul, matrix, largest)
        if in_triton and isinstance(start, LowRank):
            multiply, out = partial(multiply, low_rank=start), x.new_empty(len(x), matrix.shape[1])
        else:
            out, beta = _buffer(start, x, matrix, beta)
        # torch's sums take four bytes each, so it gets some rows at a time.
        turn, count = self._rotations[in_triton], max(len(x) * in_triton, INT8_ROWS[x.device.type])
        if not backward and self._last and self._last[0]() is x and self._last[1] == x._version:
            parts = self._last[2]
        else:
            self._last = None
            parts = [
                quantize(rows, scales if backward else None, turn) for rows in x.split(count) if len(rows)
            ]
            if not backward:
                self._last = weakref.ref(x, self._forget), x._version, parts
        for (rows, row_scales), into in zip(parts, out.split(count), strict=False):
            multiply(rows, row_scales, None if backward else scales, turn, into, beta)
        return out
