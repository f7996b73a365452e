"""Causal attention over packed examples, by Flash attention's method but in tiles of 64 tokens.

Tensors are dense [tokens, heads, size]. The grid is tiles by heads by examples, and a program whose tile
lies beyond its example does nothing. Scores are in base 2, which the card exponentiates natively.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# The tile that a program owns, the tiles that it walks over, and Triton's own options. The best of seven
# settings on an H100, for all three kernels and heads of 64 and 128.
_TILES = {"OWN": 64, "STEP": 32, "num_warps": 4, "num_stages": 3}
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _example(cu_seqlens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = tl.load(cu_seqlens + tl.program_id(2))
    return first.to(tl.int64), tl.load(cu_seqlens + tl.program_id(2) + 1) - first


@triton.jit
def _tile(head_start: tl.tensor, rows: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return head_start + rows[:, None] * (HEADS * SIZE) + tl.arange(0, SIZE)[None, :]


@triton.jit
def _load(
    head_start: tl.tensor, rows: tl.tensor, length: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    return tl.load(_tile(head_start, rows, HEADS, SIZE), rows[:, None] < length, 0.0)


@triton.jit
def _forward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, log_totals: tl.tensor, cu_seqlens: tl.tensor,
    scale: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    first, length = _example(cu_seqlens)
    start, head = tl.program_id(0) * OWN, tl.program_id(1)
    if start >= length:
        return
    mine, shared = (first * HEADS + head) * SIZE, (first * KEY_HEADS + head // (HEADS // KEY_HEADS)) * SIZE
    rows = start + tl.arange(0, OWN)
    query = _load(Q + mine, rows, length, HEADS, SIZE)
    largest, total = tl.full([OWN], -float("inf"), tl.float32), tl.zeros([OWN], tl.float32)
    mixed = tl.zeros([OWN, SIZE], tl.float32)
    for offset in range(0, tl.minimum(start + OWN, length), STEP):
        columns = offset + tl.arange(0, STEP)
        key = _load(K + shared, columns, length, KEY_HEADS, SIZE)
        value = _load(V + shared, columns, length, KEY_HEADS, SIZE)
        scores = tl.dot(query, tl.trans(key)) * (scale * _LOG2_E)
        scores = tl.where(rows[:, None] >= columns[None, :], scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
        total = total * fading + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fading[:, None])
        largest = new_largest
    tl.store(_tile(Out + mine, rows, HEADS, SIZE), mixed * (1 / total)[:, None], rows[:, None] < length)
    tl.store(log_totals + first * HEADS + head * length + rows, largest + tl.log2(total), rows < length)


@triton.jit
def _query_gradient(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, dOut: tl.tensor, dQ: tl.tensor,
    log_totals: tl.tensor, expectations: tl.tensor, cu_seqlens: tl.tensor,
    scale: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Also leaves each query's expected weight gradient, dOut . Out, for the keys' kernel."""
    first, length = _example(cu_seqlens)
    start, head = tl.program_id(0) * OWN, tl.program_id(1)
    if start >= length:
        return
    mine, shared = (first * HEADS + head) * SIZE, (first * KEY_HEADS + head // (HEADS // KEY_HEADS)) * SIZE
    rows = start + tl.arange(0, OWN)
    query, d_out = _load(Q + mine, rows, length, HEADS, SIZE), _load(dOut + mine, rows, length, HEADS, SIZE)
    expected = tl.sum(d_out.to(tl.float32) * _load(Out + mine, rows, length, HEADS, SIZE).to(tl.float32), 1)
    per_query = first * HEADS + head * length + rows
    tl.store(expectations + per_query, expected, rows < length)
    log_total = tl.load(log_totals + per_query, rows < length, 0.0)
    d_query = tl.zeros([OWN, SIZE], tl.float32)
    for offset in range(0, tl.minimum(start + OWN, length), STEP):
        columns = offset + tl.arange(0, STEP)
        key = _load(K + shared, columns, length, KEY_HEADS, SIZE)
        value = _load(V + shared, columns, length, KEY_HEADS, SIZE)
        weights = tl.exp2(tl.dot(query, tl.trans(key)) * (scale * _LOG2_E) - log_total[:, None])
        weights = tl.where(rows[:, None] >= columns[None, :], weights, 0.0)
        d_scores = weights * (tl.dot(d_out, tl.trans(value)) - expected[:, None])
        d_query = tl.dot(d_scores.to(key.dtype), key, d_query)
    tl.store(_tile(dQ + mine, rows, HEADS, SIZE), d_query * scale, rows[:, None] < length)


@triton.jit
def _key_gradient(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, dOut: tl.tensor, dK: tl.tensor, dV: tl.tensor,
    log_totals: tl.tensor, expectations: tl.tensor, cu_seqlens: tl.tensor,
    scale: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Works on the transposed scores. A query beyond the example loads as zeros, and so adds nothing."""
    first, length = _example(cu_seqlens)
    start, key_head = tl.program_id(0) * OWN, tl.program_id(1)
    if start >= length:
        return
    shared, columns = (first * KEY_HEADS + key_head) * SIZE, start + tl.arange(0, OWN)
    key = _load(K + shared, columns, length, KEY_HEADS, SIZE)
    value = _load(V + shared, columns, length, KEY_HEADS, SIZE)
    d_key, d_value = tl.zeros([OWN, SIZE], tl.float32), tl.zeros([OWN, SIZE], tl.float32)
    for member in range(HEADS // KEY_HEADS):
        head = key_head * (HEADS // KEY_HEADS) + member
        mine = (first * HEADS + head) * SIZE
        for offset in range(start, length, STEP):
            rows = offset + tl.arange(0, STEP)
            query = _load(Q + mine, rows, length, HEADS, SIZE)
            d_out = _load(dOut + mine, rows, length, HEADS, SIZE)
            per_query = first * HEADS + head * length + rows
            log_total = tl.load(log_totals + per_query, rows < length, 0.0)
            expected = tl.load(expectations + per_query, rows < length, 0.0)
            weights = tl.exp2(tl.dot(key, tl.trans(query)) * (scale * _LOG2_E) - log_total[None, :])
            weights = tl.where(rows[None, :] >= columns[:, None], weights, 0.0)
            d_value = tl.dot(weights.to(d_out.dtype), d_out, d_value)
            d_scores = weights * (tl.dot(value, tl.trans(d_out)) - expected[None, :])
            d_key = tl.dot(d_scores.to(query.dtype), query, d_key)
    tl.store(_tile(dK + shared, columns, KEY_HEADS, SIZE), d_key * scale, columns[:, None] < length)
    tl.store(_tile(dV + shared, columns, KEY_HEADS, SIZE), d_value, columns[:, None] < length)


def _launch(kernel: Any, heads: int, ctx: Any, *tensors: Tensor) -> None:
    query, key, cu_seqlens = tensors[0], tensors[1], tensors[-1]
    grid = (triton.cdiv(ctx.longest, _TILES["OWN"]), heads, len(cu_seqlens) - 1)
    kernel[grid](*tensors, ctx.scale, query.shape[1], key.shape[1], query.shape[2], **_TILES)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, longest: int, scale: float
    ) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        out, log_totals = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        ctx.longest, ctx.scale = longest, scale
        _launch(_forward, query.shape[1], ctx, query, key, value, out, log_totals, cu_seqlens)
        ctx.save_for_backward(query, key, value, out, log_totals, cu_seqlens)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, log_totals, cu_seqlens = ctx.saved_tensors
        d_out, inputs = d_out.contiguous(), (query, key, value)
        d_query, d_key, d_value = map(torch.empty_like, inputs)
        per_query = (log_totals, torch.empty_like(log_totals), cu_seqlens)
        _launch(_query_gradient, query.shape[1], ctx, *inputs, out, d_out, d_query, *per_query)
        _launch(_key_gradient, key.shape[1], ctx, *inputs, d_out, d_key, d_value, *per_query)
        return d_query, d_key, d_value, None, None, None
