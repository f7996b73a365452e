"""Rotary position embeddings in one pass over memory, a program to each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _kernel(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor, token_stride: tl.tensor, SIGN: tl.constexpr,
    HEADS: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    inside, places = (heads < HEADS) & (columns < HALF), heads * (2 * HALF) + columns
    # Both halves of a table hold the same angles, and the sine has its true sign in the second.
    table = token * (2 * HALF) + HALF + columns
    cosine = tl.load(cos + table, columns < HALF).to(tl.float32)
    sine = tl.load(sin + table, columns < HALF).to(tl.float32) * SIGN
    first = tl.load(x + token * token_stride + places, inside).to(tl.float32)
    second = tl.load(x + token * token_stride + places + HALF, inside).to(tl.float32)
    out += token * (HEADS * 2 * HALF)
    tl.store(out + places, first * cosine - second * sine, inside)
    tl.store(out + places + HALF, second * cosine + first * sine, inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    tokens, heads, size = x.shape
    x = x if x.stride()[1:] == (size, 1) else x.contiguous()
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(size // 2)
    _kernel[(tokens,)](x, cos, sin, out, x.stride(0), sign, heads, size // 2, *blocks)
    return out
