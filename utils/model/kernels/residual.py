"""The two ends of a pre-norm residual branch, each in one pass over memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_LEVELS = 2**16
_NORM_PROGRAMS = 528  # a few for each multiprocessor; each sums the parameters' gradients over its rows


@triton.jit
def _halves(bits: tl.tensor) -> tl.tensor:
    return tl.interleave(bits & 0xFFFF, bits >> 16)


@triton.jit(do_not_specialize=["dropped_levels"])
def _dropout_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    seed: tl.tensor,
    dropped_levels: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    # Eight decisions of 16 bits from each draw.
    a, b, c, d = tl.randint4x(tl.load(seed), program * (BLOCK // 8) + tl.arange(0, BLOCK // 8))
    levels = _halves(tl.interleave(tl.interleave(a, b), tl.interleave(c, d)).to(tl.uint32))
    places = program.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places, places < size).to(tl.float32)
    values = tl.where(levels.to(tl.int32) >= dropped_levels, values * scale, 0.0)
    if residual is not None:
        values += tl.load(residual + places, places < size).to(tl.float32)
    tl.store(out + places, values, places < size)


def _dropout(x: Tensor, residual: Tensor | None, rate: float, seed: Tensor) -> Tensor:
    x = x.contiguous()
    out, dropped = torch.empty_like(x), min(round(rate * _LEVELS), _LEVELS - 1)
    _dropout_kernel[(triton.cdiv(x.numel(), 2048),)](
        x,
        residual,
        out,
        x.numel(),
        seed,
        dropped,
        1 / (1 - dropped / _LEVELS),
        BLOCK=2048,
        num_warps=4,
    )
    return out


class DropoutAdd(torch.autograd.Function):
    """dropout(x) + residual. The backward pass draws the mask again from the seed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, rate: float, seed: Tensor) -> Tensor:
        ctx.rate, ctx.seed = rate, seed
        return _dropout(x, residual.contiguous(), rate, seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return _dropout(grad, None, ctx.rate, ctx.seed), grad, None, None


@triton.jit(do_not_specialize=["rows"])
def _norm_backward_kernel(
    x: tl.tensor,
    means: tl.tensor,
    inverses: tl.tensor,
    weight: tl.tensor,
    d_normed: tl.tensor,
    d_residual: tl.tensor,
    d_x: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gains = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    d_weight, d_bias = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for row in tl.range(program, rows, tl.num_programs(0), num_stages=3):
        places = tl.cast(row, tl.int64) * WIDTH + columns
        grad = tl.load(d_normed + places, inside, 0.0).to(tl.float32)
        passed = tl.load(d_residual + places, inside, 0.0).to(tl.float32)
        inverse = tl.load(inverses + row)
        normed = (tl.load(x + places, inside, 0.0).to(tl.float32) - tl.load(means + row)) * inverse
        d_weight += grad * normed
        d_bias += grad
        grad *= gains
        grad -= (tl.sum(grad) + normed * tl.sum(grad * normed)) / WIDTH
        tl.store(d_x + places, grad * inverse + passed, inside)
    tl.store(sums + program * 2 * WIDTH + columns, d_weight, inside)
    tl.store(sums + (program * 2 + 1) * WIDTH + columns, d_bias, inside)


class NormBesideResidual(torch.autograd.Function):
    """(layer_norm(x), x). Given both gradients, the backward pass adds them as it goes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        gains = weight.to(x.dtype, copy=True)  # a copy is aligned, wherever DeepSpeed put the parameter
        with torch.autocast(x.device.type, enabled=False):
            normed, means, inverses = torch.native_layer_norm(x, gains.shape, gains, bias.to(x.dtype), eps)
        ctx.save_for_backward(x, means, inverses, gains)
        return normed, x.view_as(x)

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor, d_residual: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, means, inverses, gains = ctx.saved_tensors
        x, width, block = x.contiguous(), len(gains), triton.next_power_of_2(len(gains))
        d_x, sums = torch.empty_like(x), x.new_empty(_NORM_PROGRAMS, 2, width, dtype=torch.float32)
        _norm_backward_kernel[(_NORM_PROGRAMS,)](
            x, means, inverses, gains, d_normed.contiguous(), d_residual.contiguous(), d_x, sums,
            means.numel(), width, block, num_warps=max(1, min(16, block // 256)),
        )  # fmt: skip
        d_weight, d_bias = sums.sum(0)
        return d_x, d_weight, d_bias, None
