"""The two passes around an int8 matmul, as `quantize_rows` and `rescale` of utils/model/int8.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GROUPS = 32  # of 64 features, which a program rotates at once


@triton.jit
def _columns(first: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, GROUPS)[:, None] * 64 + tl.arange(0, 64)[None, :]


@triton.jit
def _rotated(
    row: tl.tensor, factors: tl.tensor, turn: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    values = tl.dot(tl.load(row + columns, columns < WIDTH, 0.0).to(tl.float32), turn)
    if factors is not None:
        values *= tl.load(factors + columns, columns < WIDTH, 0.0).to(tl.float32)
    return values


@triton.jit
def _quantize(
    x: tl.tensor, factors: tl.tensor, matrix: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """A row may not fit the registers, so it is rotated twice: for its scale, and for its codes."""
    row, turn = tl.program_id(0).to(tl.int64), tl.load(matrix + _columns(0, 64))
    largest, total = tl.zeros((GROUPS, 64), tl.float32), tl.zeros((GROUPS, 64), tl.float32)
    for first in range(0, WIDTH, GROUPS * 64):
        values = _rotated(x + row * WIDTH, factors, turn, _columns(first, GROUPS), WIDTH)
        largest, total = tl.maximum(largest, tl.abs(values)), total + values * 0.0
    # The maximum skips a NaN, which the total carries into the scale.
    scale = tl.maximum(tl.max(largest), 1e-30) / 126.5 + tl.sum(total)
    tl.store(scales + row, scale)
    for first in range(0, WIDTH, GROUPS * 64):
        columns = _columns(first, GROUPS)
        values = _rotated(x + row * WIDTH, factors, turn, columns, WIDTH)
        tl.store(codes + row * WIDTH + columns, tl.floor(values / scale + 0.5).to(tl.int8), columns < WIDTH)


@triton.jit
def _rescale(
    sums: tl.tensor, scales: tl.tensor, factors: tl.tensor, matrix: tl.tensor, out: tl.tensor, beta: float,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, ADDS: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), _columns(tl.program_id(1) * GROUPS * 64, GROUPS)
    inside, places = columns < WIDTH, row * WIDTH + columns
    values = tl.load(sums + places, inside, 0).to(tl.float32) * tl.load(scales + row)
    if factors is not None:
        values *= tl.load(factors + columns, inside, 0.0).to(tl.float32)
    values = tl.dot(values, tl.trans(tl.load(matrix + _columns(0, 64))))
    if ADDS:
        values += beta * tl.load(out + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, values, inside)


def quantize_rows(x: Tensor, factors: Tensor | None, matrix: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x), 1, dtype=torch.float32)
    _quantize[(len(x),)](x, factors, matrix, codes, scales, x.shape[1], _GROUPS)
    return codes, scales


def rescale(
    sums: Tensor, scales: Tensor, factors: Tensor | None, matrix: Tensor, out: Tensor, beta: float
) -> None:
    rows, width = out.shape
    grid = rows, triton.cdiv(width, _GROUPS * 64)
    _rescale[grid](sums, scales, factors, matrix, out, float(beta), width, _GROUPS, beta != 0)
