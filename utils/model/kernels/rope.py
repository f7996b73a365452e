"""From the projections to the heads that attention reads, or back, in one pass over memory."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _turn(
    x: tl.tensor, heads: tl.tensor, d_x: tl.tensor, gains: tl.tensor, cosine: tl.tensor, sine: tl.tensor,
    EPS: tl.constexpr, OFFSET: tl.constexpr, COUNT: tl.constexpr, HALF: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Norms and rotates a token's x into `heads`, or else takes the gradient in `heads` back into `d_x`."""
    rows = tl.arange(0, triton.next_power_of_2(COUNT))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    inside, places = (rows < COUNT) & (columns < HALF), rows * (2 * HALF) + columns
    if gains is not None or not BACKWARD:
        first = tl.load(x + places, inside, 0.0).to(tl.float32)
        second = tl.load(x + places + HALF, inside, 0.0).to(tl.float32)
    if gains is not None:
        inverse = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + EPS)[:, None]
        first, second = first * inverse, second * inverse
        first_gain = tl.load(gains + columns, columns < HALF, 0.0).to(tl.float32) + OFFSET
        second_gain = tl.load(gains + columns + HALF, columns < HALF, 0.0).to(tl.float32) + OFFSET
    if BACKWARD:
        a = tl.load(heads + places, inside, 0.0).to(tl.float32)
        b = tl.load(heads + places + HALF, inside, 0.0).to(tl.float32)
        a, b = a * cosine + b * sine, b * cosine - a * sine
        if gains is not None:
            a, b = a * first_gain, b * second_gain
            along = tl.sum(a * first + b * second, 1)[:, None] / (2 * HALF)
            a, b = (a - first * along) * inverse, (b - second * along) * inverse
        tl.store(d_x + places, a, inside)
        tl.store(d_x + places + HALF, b, inside)
    else:
        if gains is not None:
            first, second = first * first_gain, second * second_gain
        tl.store(heads + places, first * cosine - second * sine, inside)
        tl.store(heads + places + HALF, second * cosine + first * sine, inside)


@triton.jit
def _kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor,
    d_q: tl.tensor, d_k: tl.tensor, d_v: tl.tensor, q_gains: tl.tensor, k_gains: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, EPS: tl.constexpr, OFFSET: tl.constexpr, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, HALF: tl.constexpr, SIDE_BY_SIDE: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """A program to each token. The projections q, k and v are apart, or are one tensor given three times."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    # Both halves of a table hold the same angles, and the sine has its true sign in the second.
    table = token * (2 * HALF) + HALF + columns
    cosine = tl.load(cos + table, columns < HALF, 0.0).to(tl.float32)
    sine = tl.load(sin + table, columns < HALF, 0.0).to(tl.float32)
    wide: tl.constexpr = HEADS * 2 * HALF
    narrow: tl.constexpr = KEY_HEADS * 2 * HALF
    if SIDE_BY_SIDE:
        q_at = token * (wide + 2 * narrow)
        k_at, v_at = q_at + wide, q_at + wide + narrow
    else:
        q_at, k_at, v_at = token * wide, token * narrow, token * narrow
    _turn(
        q + q_at, query + token * wide, d_q + q_at, q_gains, cosine, sine, EPS, OFFSET, HEADS, HALF, BACKWARD
    )
    key, value = key + token * narrow, value + token * narrow
    _turn(k + k_at, key, d_k + k_at, k_gains, cosine, sine, EPS, OFFSET, KEY_HEADS, HALF, BACKWARD)
    places = tl.arange(0, triton.next_power_of_2(narrow))
    if BACKWARD:
        tl.store(d_v + v_at + places, tl.load(value + places, places < narrow), places < narrow)
    else:
        tl.store(value + places, tl.load(v + v_at + places, places < narrow), places < narrow)


def _launch(
    ctx: Any, parts: Sequence[Tensor], heads: Sequence[Tensor], d_parts: Sequence[Tensor], backward: bool
) -> None:
    (tokens, count, size), times = heads[0].shape, 3 // len(parts)
    _kernel[(tokens,)](
        *[*parts] * times, *heads, *[*d_parts] * times, *ctx.norms.weights, *ctx.tables, ctx.norms.eps,
        ctx.norms.offset, count, heads[1].shape[1], size // 2, times == 3, backward,
    )  # fmt: skip


class Heads(torch.autograd.Function):
    """As `attention_heads` of utils/model/rope.py, with norms that do not train."""

    @staticmethod
    def forward(
        ctx: Any, counts: Sequence[int], tables: Any, norms: Any, *parts: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.tables, ctx.norms, ctx.shapes = tables, norms, [part.shape for part in parts]
        heads = tuple(parts[0].new_empty(len(parts[0]), count, tables[0].shape[-1]) for count in counts)
        _launch(ctx, parts, heads, parts, backward=False)
        if norms.weights[0] is not None:
            ctx.save_for_backward(*parts)
        return heads

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        d_parts = [grads[0].new_empty(shape) for shape in ctx.shapes]
        _launch(
            ctx, ctx.saved_tensors or d_parts, [grad.contiguous() for grad in grads], d_parts, backward=True
        )
        return None, None, None, *d_parts
