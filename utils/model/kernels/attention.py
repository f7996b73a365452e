"""Attention by Flash attention's method, on the tiles that utils/model/attention/block_sparse.py lists.

Tensors are dense [tokens, heads, size], and the grid is tiles by heads. Scores are in base 2, which the
card exponentiates natively.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _tile(
    head: tl.tensor, start: tl.tensor, ROWS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    places = tl.arange(0, ROWS)[:, None] * (HEADS * SIZE) + tl.arange(0, SIZE)[None, :]
    return head + tl.cast(start, tl.int64) * (HEADS * SIZE) + places


@triton.jit
def _load(
    head: tl.tensor, start: tl.tensor, end: tl.tensor,
    ROWS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return tl.load(_tile(head, start, ROWS, HEADS, SIZE), start + tl.arange(0, ROWS)[:, None] < end, 0.0)


@triton.jit
def _in_sight(
    rows: tl.tensor, starts: tl.tensor, ends: tl.tensor, offset: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    columns = tl.multiple_of(offset, STEP) + tl.arange(0, STEP)
    return (tl.load(starts + columns)[None, :] <= rows[:, None]) & (
        rows[:, None] < tl.load(ends + columns)[None, :]
    )


@triton.jit(do_not_specialize=["queries", "keys"])
def _forward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, log_totals: tl.tensor,
    starts: tl.tensor, ends: tl.tensor, first_runs: tl.tensor, runs: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    tile, head = tl.program_id(0), tl.program_id(1)
    start, mine, shared = tile * OWN, head * SIZE, head // (HEADS // KEY_HEADS) * SIZE
    rows, query = start + tl.arange(0, OWN), _load(Q + mine, start, queries, OWN, HEADS, SIZE)
    # Finite, since a query may see none of the first keys.
    largest, total = tl.full([OWN], -1e30, tl.float32), tl.zeros([OWN], tl.float32)
    mixed = tl.zeros([OWN, SIZE], tl.float32)
    for run in range(tl.load(first_runs + tile), tl.load(first_runs + tile + 1), 2):
        for offset in range(tl.load(runs + run), tl.load(runs + run + 1), STEP):
            key = _load(K + shared, offset, keys, STEP, KEY_HEADS, SIZE)
            value = _load(V + shared, offset, keys, STEP, KEY_HEADS, SIZE)
            scores = tl.dot(query, tl.trans(key)) * (scale * _LOG2_E)
            scores = tl.where(_in_sight(rows, starts, ends, offset, STEP), scores, -float("inf"))
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights, fading = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
            total = total * fading + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(value.dtype), value, mixed * fading[:, None])
            largest = new_largest
    total = tl.where(rows < queries, total, 1.0)
    tl.store(
        _tile(Out + mine, start, OWN, HEADS, SIZE), mixed * (1 / total)[:, None], rows[:, None] < queries
    )
    tl.store(log_totals + head * queries + rows, largest + tl.log2(total), rows < queries)


@triton.jit(do_not_specialize=["queries", "keys"])
def _query_gradient(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, dOut: tl.tensor, dQ: tl.tensor,
    log_totals: tl.tensor, expectations: tl.tensor,
    starts: tl.tensor, ends: tl.tensor, first_runs: tl.tensor, runs: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Also leaves each query's expected weight gradient, dOut . Out, for the keys' kernel."""
    tile, head = tl.program_id(0), tl.program_id(1)
    start, mine, shared = tile * OWN, head * SIZE, head // (HEADS // KEY_HEADS) * SIZE
    rows, query = start + tl.arange(0, OWN), _load(Q + mine, start, queries, OWN, HEADS, SIZE)
    d_out = _load(dOut + mine, start, queries, OWN, HEADS, SIZE)
    out = _load(Out + mine, start, queries, OWN, HEADS, SIZE)
    expected = tl.sum(d_out.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(expectations + head * queries + rows, expected, rows < queries)
    log_total = tl.load(log_totals + head * queries + rows, rows < queries, 0.0)
    d_query = tl.zeros([OWN, SIZE], tl.float32)
    for run in range(tl.load(first_runs + tile), tl.load(first_runs + tile + 1), 2):
        for offset in range(tl.load(runs + run), tl.load(runs + run + 1), STEP):
            key = _load(K + shared, offset, keys, STEP, KEY_HEADS, SIZE)
            value = _load(V + shared, offset, keys, STEP, KEY_HEADS, SIZE)
            weights = tl.exp2(tl.dot(query, tl.trans(key)) * (scale * _LOG2_E) - log_total[:, None])
            weights = tl.where(_in_sight(rows, starts, ends, offset, STEP), weights, 0.0)
            d_scores = weights * (tl.dot(d_out, tl.trans(value)) - expected[:, None])
            d_query = tl.dot(d_scores.to(key.dtype), key, d_query)
    tl.store(_tile(dQ + mine, start, OWN, HEADS, SIZE), d_query * scale, rows[:, None] < queries)


@triton.jit(do_not_specialize=["queries", "keys"])
def _key_gradient(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, dOut: tl.tensor, dK: tl.tensor, dV: tl.tensor,
    log_totals: tl.tensor, expectations: tl.tensor, starts: tl.tensor, ends: tl.tensor, work: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Works on the transposed scores. A query beyond its range loads as zeros, and so adds nothing."""
    tile, key_head = tl.program_id(0), tl.program_id(1)
    start, first, end = (
        tl.load(work + 3 * tile) * OWN,
        tl.load(work + 3 * tile + 1),
        tl.load(work + 3 * tile + 2),
    )
    if first == end and tile * OWN >= keys:  # a spare tile that is not needed
        return
    shared, columns = key_head * SIZE, start + tl.arange(0, OWN)
    key = _load(K + shared, start, keys, OWN, KEY_HEADS, SIZE)
    value = _load(V + shared, start, keys, OWN, KEY_HEADS, SIZE)
    seen_from, seen_until = tl.load(starts + columns)[:, None], tl.load(ends + columns)[:, None]
    d_key, d_value = tl.zeros([OWN, SIZE], tl.float32), tl.zeros([OWN, SIZE], tl.float32)
    for member in range(HEADS // KEY_HEADS):
        head = key_head * (HEADS // KEY_HEADS) + member
        for offset in range(first, end, STEP):
            rows = offset + tl.arange(0, STEP)
            query = _load(Q + head * SIZE, offset, end, STEP, HEADS, SIZE)
            d_out = _load(dOut + head * SIZE, offset, end, STEP, HEADS, SIZE)
            log_total = tl.load(log_totals + head * queries + rows, rows < end, 0.0)
            expected = tl.load(expectations + head * queries + rows, rows < end, 0.0)
            weights = tl.exp2(tl.dot(key, tl.trans(query)) * (scale * _LOG2_E) - log_total[None, :])
            weights = tl.where((seen_from <= rows[None, :]) & (rows[None, :] < seen_until), weights, 0.0)
            d_value = tl.dot(weights.to(d_out.dtype), d_out, d_value)
            d_scores = weights * (tl.dot(value, tl.trans(d_out)) - expected[None, :])
            d_key = tl.dot(d_scores.to(query.dtype), query, d_key)
    tl.store(_tile(dK + shared, tile * OWN, OWN, KEY_HEADS, SIZE), d_key * scale)
    tl.store(_tile(dV + shared, tile * OWN, OWN, KEY_HEADS, SIZE), d_value)


@triton.jit(do_not_specialize=["tiles"])
def _add_parts(
    both: tl.tensor, owners: tl.tensor, tiles: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr
) -> None:  # fmt: skip
    """Adds spare tiles to their own, in a fixed order. The grid's last axis is dK and dV."""
    spare, count = tl.program_id(0), tl.load(owners + 2 * tl.program_id(0) + 1)
    if count == 0:
        return
    head, base = both + tl.program_id(1) * SIZE, tl.program_id(2) * (tiles + tl.num_programs(0))
    own = _tile(head, (base + tl.load(owners + 2 * spare)) * OWN, OWN, HEADS, SIZE)
    total = tl.load(own).to(tl.float32)
    for part in range(count):
        total += tl.load(_tile(head, (base + tiles + spare + part) * OWN, OWN, HEADS, SIZE)).to(tl.float32)
    tl.store(own, total)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tables: Any, scale: float, tile: int, step: int
    ) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        out, log_totals = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        (queries, heads, size), (starts, ends, _, _, *runs) = query.shape, tables.parts
        ctx.tables, ctx.tile = tables, tile
        ctx.sizes = queries, len(key), scale, heads, key.shape[1], size, tile, step
        _forward[(tables.query_tiles, heads)](
            query, key, value, out, log_totals, starts, ends, *runs, *ctx.sizes
        )
        ctx.save_for_backward(query, key, value, out, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, log_totals = ctx.saved_tensors
        tables, (keys, key_heads, size), inputs = ctx.tables, key.shape, (query, key, value)
        starts, ends, work, owners, *runs = tables.parts
        tiles, d_out = tables.key_tiles + tables.spare_tiles, d_out.contiguous()
        d_query, both = torch.empty_like(query), key.new_empty(2, tiles * ctx.tile, key_heads, size)
        per_query = log_totals, torch.empty_like(log_totals), starts, ends
        _query_gradient[(tables.query_tiles, query.shape[1])](
            *inputs, out, d_out, d_query, *per_query, *runs, *ctx.sizes
        )
        _key_gradient[(tiles, key_heads)](*inputs, d_out, *both, *per_query, work, *ctx.sizes)
        _add_parts[(tables.spare_tiles, key_heads, 2)](
            both, owners, tables.key_tiles, key_heads, size, ctx.tile
        )
        return d_query, *both[:, :keys], None, None, None, None
