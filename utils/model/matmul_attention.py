"""Attention as plain matrix products, a block of queries at a time.

On a CPU in 16 bits this is about twice as fast as torch's fused kernel. It also serves what that kernel
lacks: dropout on a CPU, and softcaps anywhere. The backward pass is written out because autograd would
give every slice a full-size gradient.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_QUERY_BLOCK = 128
_LENGTH_MULTIPLE = 16  # few distinct shapes, since each one costs a generated kernel
_LONGEST_KEPT = 1024  # a longer example's weights are computed again for the backward pass


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    dropout: float = 0.0
    window: int | None = None
    softcap: float | None = None


def causal_mask(start: int, end: int, window: int | None, like: Tensor) -> Tensor:
    """What to add to the scores of queries start..end against keys 0..end."""
    blocked = like.new_full((end - start, end), -torch.inf)
    return (
        blocked.triu(start + 1) if window is None else blocked.triu(start + 1) + blocked.tril(start - window)
    )


def _heads_first(tensor: Tensor) -> Tensor:
    length, heads, size = tensor.shape
    filled = tensor.new_empty(heads, length + -length % _LENGTH_MULTIPLE, size)
    filled[:, :length] = tensor.transpose(0, 1)
    filled[:, length:] = 0
    return filled


def _write(target: Tensor, heads_first: Tensor) -> None:
    target.copy_(heads_first.transpose(0, 1)[: len(target)])


def _blocks(length: int) -> list[slice]:
    """Of queries. Each skips the keys that come after it."""
    size = _QUERY_BLOCK if 2 * _QUERY_BLOCK < length <= _LONGEST_KEPT else 2 * _QUERY_BLOCK
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _weights(query: Tensor, key: Tensor, rows: slice, options: AttentionOptions) -> Tensor:
    scores = query[:, rows] @ key[:, : rows.stop].mT
    if options.softcap:
        scores.div_(options.softcap).tanh_().mul_(options.softcap)
    first = 0 if options.window else rows.start  # without a window, earlier keys are all in sight
    scores[:, :, first:] += causal_mask(rows.start - first, rows.stop - first, options.window, scores)
    return scores.softmax(-1)


def _forward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, options: AttentionOptions
) -> Iterator[Any]:
    """Writes one example's output, and yields what its backward pass needs."""
    query, key, value = _heads_first(query).mul_(options.scale), _heads_first(key), _heads_first(value)
    yield from (query, key, value)
    for rows in _blocks(query.shape[1]):
        weights = _weights(query, key, rows, options)
        dropped = F.dropout(weights, options.dropout) if options.dropout else None
        _write(out[rows], (weights if dropped is None else dropped) @ value[:, : rows.stop])
        yield from (weights if len(out) <= _LONGEST_KEPT else None, dropped)


def _backward(
    saved: Iterator[Any],
    grad: Tensor,
    d_query: Tensor,
    d_key: Tensor,
    d_value: Tensor,
    options: AttentionOptions,
) -> None:
    query, key, value, grad = next(saved), next(saved), next(saved), _heads_first(grad)
    blocks = [(rows, next(saved), next(saved)) for rows in _blocks(query.shape[1])]
    sums: list[Tensor] = []
    # The last block sees every key, so its gradients can take up the others'.
    for rows, kept, dropped in reversed(blocks):
        weights, seen = _weights(query, key, rows, options) if kept is None else kept, slice(rows.stop)
        d_scores = grad[:, rows] @ value[:, seen].mT
        if dropped is None:
            d_scores = torch.ops.aten._softmax_backward_data(d_scores, weights, -1, weights.dtype)
        else:
            d_scores.mul_(dropped).addcmul_(weights, d_scores.sum(-1, keepdim=True), value=-1)
        if options.softcap:
            d_scores /= (query[:, rows] @ key[:, seen].mT / options.softcap).cosh_().square_()
        _write(d_query[rows], (d_scores @ key[:, seen]).mul_(options.scale))
        parts = [d_scores.mT @ query[:, rows], (weights if dropped is None else dropped).mT @ grad[:, rows]]
        for total, part in zip(sums, parts, strict=False):
            total[:, seen] += part
        sums = sums or parts
    _write(d_key, sums[0])
    _write(d_value, sums[1])


class MatmulAttention(torch.autograd.Function):
    """Takes [tokens, heads, head size], with as many key heads as query heads."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        lengths: tuple[int, ...],
        options: AttentionOptions,
    ) -> Tensor:
        output, saved = value.new_empty(value.shape), []
        for q, k, v, out in zip(*(t.split(lengths) for t in (query, key, value, output)), strict=True):
            saved += [tensor for tensor in _forward(q, k, v, out, options) if any(ctx.needs_input_grad)]
        ctx.save_for_backward(*saved)
        ctx.lengths, ctx.options, ctx.shapes = lengths, options, (query.shape, key.shape, value.shape)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, gradients = iter(ctx.saved_tensors), [grad.new_empty(shape) for shape in ctx.shapes]
        with torch.autocast(grad.device.type, enabled=False):
            for g, d_q, d_k, d_v in zip(*(t.split(ctx.lengths) for t in (grad, *gradients)), strict=True):
                _backward(saved, g, d_q, d_k, d_v, ctx.options)
        return *gradients, None, None
