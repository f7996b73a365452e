"""Attention by variable-length kernels. Each maps [tokens, heads, head size] to an output of that layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from utils.model.attention.layout import AttentionOptions, Packing, Sequences

Kernel = Callable[[Tensor, Tensor, Tensor, Sequences, AttentionOptions], Tensor]


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)


def _one_sequence(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, None, options.dropout, is_causal=True, scale=options.scale, enable_gqa=query.is_cpu
    )
    return output[0].transpose(0, 1)


def one_by_one(
    query: Tensor, key: Tensor, value: Tensor, batch: Sequences, options: AttentionOptions
) -> Tensor:
    """For as many queries as keys, and no window."""
    if query.is_cuda:  # there, grouped heads would rule out the memory-efficient kernel
        key, value = (_repeat_heads(tensor, query.shape[1]) for tensor in (key, value))
    keys, values = key.split(batch.key_lengths), value.split(batch.key_lengths)
    sequences = zip(query.split(batch.query_lengths), keys, values, strict=True)
    return torch.cat([_one_sequence(q, k, v, options) for q, k, v in sequences])


def flash(query: Tensor, key: Tensor, value: Tensor, batch: Sequences, options: AttentionOptions) -> Tensor:
    """The operator behind torch's `varlen_attn`, which does not pass on its dropout.

    With fewer queries than keys, it aligns its causal mask and its window with the last key.
    """
    window = (
        {} if options.window is None else {"window_size_left": options.window - 1, "window_size_right": 0}
    )
    return torch.ops.aten._flash_attention_forward(
        query, key, value, batch.cu_seqlens_q, batch.cu_seqlens_k, max(batch.query_lengths),
        max(batch.key_lengths), options.dropout, True, False, scale=options.scale, **window,
    )[0]  # fmt: skip


def memory_efficient(
    query: Tensor, key: Tensor, value: Tensor, batch: Sequences, options: AttentionOptions
) -> Tensor:
    """Serves fp32, and cards older than Flash attention needs."""
    key, value = (_repeat_heads(tensor, query.shape[1]) for tensor in (key, value))
    causal_from_top_left, causal_from_bottom_right = 1, 2
    mask = causal_from_top_left if batch.key_rows is None else causal_from_bottom_right
    return torch.ops.aten._efficient_attention_forward(
        query[None], key[None], value[None], None, batch.cu_seqlens_q, batch.cu_seqlens_k,
        max(batch.query_lengths), max(batch.key_lengths), 0.0, mask, True, scale=options.scale,
    )[0][0]  # fmt: skip


class _Gather(torch.autograd.Function):
    """index_select, whose own backward pass would add up a shared row's many gradients in half precision."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, tensor.shape
        return tensor.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.promote_types(grad.dtype, torch.float32))
        return total.index_add_(0, ctx.rows, grad.to(total.dtype)).to(grad.dtype), None


def attend(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions
) -> Tensor:
    if not packing.needs_gathering:
        return kernel(query, key, value, packing.sequences[0], options)

    def on_gathered_keys(query: Tensor, key: Tensor, value: Tensor, batch: Sequences) -> Tensor:
        with torch.autocast(query.device.type, enabled=False):
            key, value = (_Gather.apply(tensor, batch.key_rows) for tensor in (key, value))
            return kernel(query, key, value, batch, options)

    # Checkpointed, or each example would keep its own copy of the shared keys for the backward pass.
    parts = query.split([sum(batch.query_lengths) for batch in packing.sequences])
    outputs = [
        checkpoint(
            on_gathered_keys,
            part,
            key,
            value,
            batch,
            use_reentrant=False,
            preserve_rng_state=bool(options.dropout),
        )
        for part, batch in zip(parts, packing.sequences, strict=True)
    ]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
