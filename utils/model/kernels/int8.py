"""`quantize_rows` of utils/model/int8.py, and an int8 matmul that ends with its `rescale`.

On Hopper torch's own int8 matmul is no faster than bf16's, and it writes sums of four bytes. Ours also adds
the adapter's output, which is then never written or read.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora import LowRank
from utils.machine.kernel_check import generation

_GROUPS = 128  # of 64 features, which a program rotates at once, unless one row has more
_TILE = 128  # the fastest of 17 settings on an H200, but for a few percent that only Hopper could gain
_TILES_DOWN = tl.constexpr(8)  # that run together, and so share the weight in the cache
_ROUNDER = tl.constexpr(1.5 * 2**23)  # added to a float, it leaves the nearest whole number in the low bits


@triton.jit
def _rotation(matrix: tl.tensor) -> tl.tensor:
    return tl.load(matrix + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :])


@triton.jit(do_not_specialize=["count"])
def _quantize(
    x: tl.tensor, factors: tl.tensor, matrix: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    first, groups = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS * GROUPS)[:, None]
    rows, columns = first + groups // GROUPS, groups % GROUPS * 64 + tl.arange(0, 64)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    values = tl.dot(tl.load(x + rows * WIDTH + columns, inside, 0.0), _rotation(matrix))
    if factors is not None:
        values *= tl.load(factors + columns, columns < WIDTH, 0.0).to(tl.float32)
    # The maximum would skip a NaN. It becomes infinite, and then a NaN in the scale.
    largest = tl.max(tl.where(values == values, tl.abs(values), float("inf")), 1)
    scale = tl.maximum(tl.max(tl.reshape(largest, (ROWS, GROUPS)), 1), 1e-30) / 126.5
    tl.store(scales + first + tl.arange(0, ROWS), scale + scale * 0.0, first + tl.arange(0, ROWS) < count)
    inverse = tl.reshape(tl.broadcast_to((1 / scale)[:, None], (ROWS, GROUPS)), (ROWS * GROUPS, 1))
    rounded = (values * inverse + _ROUNDER).to(tl.int32, bitcast=True)
    tl.store(codes + rows * WIDTH + columns, rounded.to(tl.int8), inside)


@triton.jit
def _rotated_back(values: tl.tensor, matrix: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    back = tl.trans(_rotation(matrix))
    first, second = tl.split(tl.permute(tl.reshape(values.to(back.dtype), (TILE, 2, 64)), (0, 2, 1)))
    return tl.reshape(tl.permute(tl.join(tl.dot(first, back), tl.dot(second, back)), (0, 2, 1)), (TILE, 128))


@triton.jit
def _add_low_rank(
    total: tl.tensor, left_rows: tl.tensor, right_columns: tl.tensor, RANK: tl.constexpr, DOWN: tl.constexpr
) -> tl.tensor:
    STEP: tl.constexpr = 16 if RANK <= 16 else 32 if RANK <= 32 else 64
    for offset in range(0, RANK, STEP):
        along = offset + tl.arange(0, STEP)
        left = tl.load(left_rows + along[None, :], along[None, :] < RANK, 0.0)
        right = tl.load(right_columns + along[:, None] * DOWN, along[:, None] < RANK, 0.0)
        total = tl.dot(left, right, total)
    return total


@triton.jit(do_not_specialize=["count"])
def _matmul(
    codes: tl.tensor, weight: tl.tensor, scales: tl.tensor, factors: tl.tensor, matrix: tl.tensor,
    out: tl.tensor, beta: float, count: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, ADDS: tl.constexpr,
    left: tl.tensor, right: tl.tensor, bias: tl.tensor,
    RANK: tl.constexpr, LEFT_DOWN: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    band: tl.constexpr = _TILES_DOWN * ((N + TILE - 1) // TILE)
    top, within = tl.program_id(0) // band * _TILES_DOWN, tl.program_id(0) % band
    height = tl.minimum(tl.cdiv(count, TILE) - top, _TILES_DOWN)
    rows = (top + within % height) * TILE + tl.arange(0, TILE)[:, None]
    columns = within // height * TILE + tl.arange(0, TILE)
    # Rows and columns beyond the edge repeat others, and are not stored.
    row, column, along = tl.minimum(rows, count - 1).to(tl.int64), (columns % N)[None, :], tl.arange(0, STEP)
    inputs, weights = codes + row * K + along[None, :], weight + column * K + along[:, None]
    sums = tl.zeros((TILE, TILE), tl.int32)
    for offset in range(0, K, STEP):
        sums = tl.dot(tl.load(inputs + offset), tl.load(weights + offset), sums, out_dtype=tl.int32)
    values = sums.to(tl.float32) * tl.load(scales + row)
    if factors is not None:
        values *= tl.load(factors + column).to(tl.float32)
    values = _rotated_back(values, matrix, TILE)
    places, inside = out + row * N + columns[None, :], (rows < count) & (columns[None, :] < N)
    if ADDS and left is not None:
        # One accumulator for both, since a second would not fit the registers.
        values *= 1 / beta
        values = _add_low_rank(values, left + row * LEFT_DOWN, right + column * ACROSS, RANK, DOWN)
        if bias is not None:
            values += tl.load(bias + column).to(tl.float32)
        values *= beta
    elif ADDS:
        values += beta * tl.load(places, inside, 0.0).to(tl.float32)
    tl.store(places, values, inside)


@triton.jit
def _transpose(source: tl.tensor, target: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    tl.store(target + columns * ROWS + rows, tl.load(source + rows * COLUMNS + columns))


def quantize_rows(x: Tensor, factors: Tensor | None, matrix: Tensor) -> tuple[Tensor, Tensor]:
    (count, width), codes = x.shape, torch.empty_like(x, dtype=torch.int8)
    scales, groups = x.new_empty(count, 1, dtype=torch.float32), triton.next_power_of_2(width // 64)
    rows = max(1, _GROUPS // groups)
    _quantize[(triton.cdiv(count, rows),)](
        x, factors, matrix, codes, scales, count, width, rows, groups, num_warps=rows * groups // 32
    )
    return codes, scales


def multiply(
    weight: Tensor,
    codes: Tensor,
    scales: Tensor,
    factors: Tensor | None,
    matrix: Tensor,
    out: Tensor,
    beta: float,
    low_rank: LowRank | None = None,
) -> None:
    """`rescale` of codes @ weight. `low_rank` takes the place of what `out` holds."""
    (count, width), inner = out.shape, len(weight)
    if weight.stride(0) != 1:  # tensor cores read int8 only where it is dense along the summed dimension
        source, weight = weight, weight.new_empty(width, inner)
        _transpose[(inner // 64, width // 64)](source, weight, inner, width)
    start: tuple[Any, ...] = (None, None, None, 0, 0, 0, 0)
    if low_rank:
        start = *low_rank, len(low_rank.right), low_rank.left.stride(0), *low_rank.right.stride()
    # Other cards than Hopper hold the operands in registers too, and those of four warps would spill.
    warps = 4 if generation(out.device) == 9 else 8
    _matmul[(triton.cdiv(count, _TILE) * triton.cdiv(width, _TILE),)](
        codes, weight, scales, factors, matrix, out, float(beta), count, width, inner, _TILE,
        64 if inner % 128 else 128, beta != 0, *start, num_warps=warps,
    )  # fmt: skip
