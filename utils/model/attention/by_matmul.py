"""Attention as plain matmuls, a tile of queries at a time against just the keys that any of them sees.

On a CPU in half precision this is about twice as fast as torch's fused kernel. It also serves what that
kernel lacks: dropout on a CPU, and windows, softcaps and sinks anywhere. A tile may span many examples,
which then read a shared prefix once. The backward pass is written out because autograd would give every
slice a full-size gradient.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from utils.data.batching.packing import to_device
from utils.model.attention.layout import AttentionOptions, Packing
from utils.model.recompute import RandomState, is_recomputing

_TILE_QUERIES = {"cpu": 128, "cuda": 512}
_TILE_QUERIES_APART = {"cpu": 8, "cuda": 512}  # as in decoding, where they have few keys in common
_KEY_MULTIPLE = 32  # few distinct shapes, since each one costs a generated kernel
_MOST_KEYS_KEPT = 1280  # beyond it, a tile's weights are computed again for the backward pass


@dataclass(frozen=True)
class _Tile:
    queries: slice
    keys: slice | Tensor
    first_masked: int  # the keys before it are in sight of every query
    mask: Tensor  # to add to the scores of the others

    def take(self, heads_first: Tensor) -> Tensor:
        keys = self.keys
        return (
            heads_first[:, keys].contiguous()
            if isinstance(keys, slice)
            else heads_first.index_select(1, keys)
        )

    def add_to(self, total: Tensor, part: Tensor) -> None:
        if isinstance(self.keys, slice):
            total[:, self.keys].add_(part)
        else:
            total.index_add_(1, self.keys, part.to(total.dtype))


def _make_tiles(packing: Packing, window: int | None, dtype: torch.dtype) -> Iterator[_Tile]:
    positions, ends, device = packing.positions, packing.subtree_ends, packing.device
    masks: dict[Any, Tensor] = {}  # in a long example, nearly all are the same
    size = (_TILE_QUERIES if (np.diff(packing.queries) == 1).any() else _TILE_QUERIES_APART)[device.type]
    # Backwards, so that each tile's temporaries fit where those of the one before were.
    for start in reversed(range(0, len(packing.queries), size)):
        rows = packing.queries[start : start + size]
        earlier = np.arange(rows[-1] + 1)
        seen = np.zeros(len(positions), dtype=bool)
        seen[earlier] = rows[np.searchsorted(rows, earlier)] < ends[earlier]
        if window:
            seen &= positions > positions[rows].min() - window
        # Filled up with rows that follow, or else with the nearest before. The mask hides them.
        spare = np.flatnonzero(~seen)
        spare = np.concatenate([spare[spare > rows[-1]], spare[spare < rows[-1]][::-1]])
        seen[spare[: -seen.sum() % _KEY_MULTIPLE]] = True
        keys = np.flatnonzero(seen)
        hidden = (keys > rows[0]) | (ends[keys] <= rows[-1])
        if window:
            hidden |= positions[keys] <= positions[rows].max() - window
        first = int(hidden.argmax()) // _KEY_MULTIPLE * _KEY_MULTIPLE
        visible = (keys[first:] <= rows[:, None]) & (rows[:, None] < ends[keys[first:]])
        if window:
            visible &= positions[rows, None] - positions[keys[first:]] < window
        if (key := (visible.shape, np.packbits(visible).tobytes())) not in masks:
            masks[key] = to_device(
                torch.from_numpy(np.where(visible, np.float32(0), -np.inf)).to(dtype), device
            )
        is_range = keys[-1] - keys[0] + 1 == len(keys)
        where = (
            slice(int(keys[0]), int(keys[-1]) + 1) if is_range else to_device(torch.from_numpy(keys), device)
        )
        yield _Tile(slice(start, start + len(rows)), where, first, masks[key])


def _tiles(packing: Packing, window: int | None, dtype: torch.dtype) -> list[_Tile]:
    if (key := ("tiles", window, dtype)) not in packing.cache:
        packing.cache[key] = list(_make_tiles(packing, window, dtype))
    return packing.cache[key]


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """A view as [key heads, query heads of each, tokens, size]. Those query heads share one matmul."""
    return tensor.unflatten(1, (key_heads, -1)).permute(1, 2, 0, 3)


def _rows(by_key_head: Tensor, tile: _Tile) -> Tensor:
    return by_key_head[:, :, tile.queries].contiguous().flatten(1, 2)


def _write(by_key_head: Tensor, tile: _Tile, rows: Tensor) -> None:
    target = by_key_head[:, :, tile.queries]
    target.copy_(rows.view(target.shape))


def _weights(query: Tensor, key: Tensor, tile: _Tile, options: AttentionOptions) -> Tensor:
    scores = torch.bmm(query, key.mT)
    if options.softcap:
        scores.div_(options.softcap).tanh_().mul_(options.softcap)
    scores.view(-1, len(tile.mask), scores.shape[-1])[:, :, tile.first_masked :].add_(tile.mask)
    if options.sinks is None:
        return scores.softmax(-1)
    sinks = options.sinks.to(scores.dtype).repeat_interleave(len(tile.mask)).view(len(scores), -1, 1)
    return torch.cat([scores, sinks], dim=-1).softmax(-1)


def _of_keys(weights: Tensor, options: AttentionOptions) -> Tensor:
    """Without the sink's column."""
    return weights if options.sinks is None else weights[:, :, :-1].contiguous()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packing: Packing, options: AttentionOptions, *tensors: Any) -> Tensor:
        query, key, value, _ = tensors
        ctx.packing, ctx.options, ctx.query_shape = packing, options, query.shape
        most_keys = 0 if is_recomputing() else _MOST_KEYS_KEPT
        # The tiles draw their masks in turn, so those are all kept, or all drawn again.
        ctx.random = RandomState(query) if options.dropout and packing.longest > most_keys else None
        output, saved = value.new_empty(*query.shape[:2], value.shape[2]), []
        queries, outputs = (_by_key_head(tensor, key.shape[1]) for tensor in (query, output))
        key = torch.mul(key.transpose(0, 1), options.scale, out=key.new_empty(key.transpose(0, 1).shape))
        value = value.transpose(0, 1).contiguous()
        for tile in _tiles(packing, options.window, query.dtype):
            rows = _rows(queries, tile)
            weights = _weights(rows, tile.take(key), tile, options)
            dropped = F.dropout(weights, options.dropout) if options.dropout else None
            used = _of_keys(weights if dropped is None else dropped, options)
            _write(outputs, tile, torch.bmm(used, tile.take(value)))
            if any(ctx.needs_input_grad):
                saved += [rows, weights if weights.shape[-1] <= most_keys else None]
                saved.append(None if ctx.random else dropped)
        ctx.save_for_backward(key, value, *saved)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        key, value, *saved = ctx.saved_tensors
        options, d_query = ctx.options, grad.new_empty(ctx.query_shape)
        sum_dtype = torch.promote_types(grad.dtype, torch.float32)
        d_key, d_value = (torch.zeros_like(tensor, dtype=sum_dtype) for tensor in (key, value))
        grads, d_queries = (_by_key_head(tensor, len(key)) for tensor in (grad, d_query))
        d_sinks = grad.new_zeros(grad.shape[1], dtype=sum_dtype) if ctx.needs_input_grad[-1] else None
        same_masks = ctx.random.replayed() if ctx.random else nullcontext()
        with torch.autocast(grad.device.type, enabled=False), same_masks:
            for index, tile in enumerate(_tiles(ctx.packing, options.window, grad.dtype)):
                rows, weights, dropped = saved[3 * index : 3 * index + 3]
                keys, d_out = tile.take(key), _rows(grads, tile)
                weights = _weights(rows, keys, tile, options) if weights is None else weights
                dropped = F.dropout(weights, options.dropout) if ctx.random else dropped
                d_scores = torch.bmm(d_out, tile.take(value).mT)
                d_scores = d_scores if options.sinks is None else F.pad(d_scores, (0, 1))
                if dropped is None:
                    d_scores = torch.ops.aten._softmax_backward_data(d_scores, weights, -1, weights.dtype)
                else:
                    d_scores.mul_(dropped).addcmul_(weights, d_scores.sum(-1, keepdim=True), value=-1)
                if d_sinks is not None:
                    d_sinks += d_scores[:, :, -1].reshape(len(d_sinks), -1).sum(1, dtype=sum_dtype)
                d_scores = _of_keys(d_scores, options)
                if options.softcap:
                    d_scores /= torch.bmm(rows, keys.mT).div_(options.softcap).cosh_().square_()
                _write(d_queries, tile, torch.bmm(d_scores, keys))
                tile.add_to(d_key, torch.bmm(d_scores.mT, rows))
                tile.add_to(
                    d_value, torch.bmm(_of_keys(weights if dropped is None else dropped, options).mT, d_out)
                )
        d_key, d_value = (
            total.transpose(0, 1).to(grad.dtype, memory_format=torch.contiguous_format)
            for total in (d_key.mul_(options.scale), d_value)
        )
        return None, None, d_query, d_key, d_value, d_sinks


def by_matmul(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions
) -> Tensor:
    return _Attention.apply(packing, options, query, key, value, options.sinks)
