"""Causal attention over a packed row, in which each example sees only itself."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from utils.machine.kernel_check import agrees, generation, triton_serves
from utils.model.matmul_attention import AttentionOptions, MatmulAttention, causal_mask

PACKED_ATTENTION = "step1_packed"


@dataclass
class Packing:
    """Where the examples of a row lie. It reaches the attention function as a keyword of the model."""

    lengths: tuple[int, ...]
    cu_seqlens: Tensor
    windows_seen: list[int | None] = field(default_factory=list)  # one per call, for the start-up check


# Each kernel maps [tokens, heads, head size] queries, keys and values to an output of that layout.
Kernel = Callable[..., Tensor]


def _spread_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)


def by_matmul(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions
) -> Tensor:
    key, value = (_spread_heads(tensor, query.shape[1]) for tensor in (key, value))
    return MatmulAttention.apply(query, key, value, packing.lengths, options)


def _one_example(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    length = len(query)
    mask = (
        causal_mask(0, length, options.window, query) if options.window and options.window < length else None
    )
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output = F.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        dropout_p=options.dropout,
        is_causal=mask is None,
        scale=options.scale,
    )
    return output[0].transpose(0, 1)


def example_by_example(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions
) -> Tensor:
    key, value = (_spread_heads(tensor, query.shape[1]) for tensor in (key, value))
    examples = zip(*(tensor.split(packing.lengths) for tensor in (query, key, value)), strict=True)
    return torch.cat([_one_example(q, k, v, options) for q, k, v in examples])


def flash(query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions) -> Tensor:
    """The operator behind torch's `varlen_attn`, which does not pass on its dropout."""
    longest, starts = max(packing.lengths), packing.cu_seqlens
    window = (
        {} if options.window is None else {"window_size_left": options.window - 1, "window_size_right": 0}
    )
    return torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        starts,
        starts,
        longest,
        longest,
        options.dropout,
        True,
        False,
        scale=options.scale,
        **window,
    )[0]


def memory_efficient(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions
) -> Tensor:
    """Serves fp32, and cards older than Flash attention needs."""
    longest, starts = max(packing.lengths), packing.cu_seqlens
    key, value = (_spread_heads(tensor, query.shape[1]) for tensor in (key, value))
    causal_from_top_left = 1
    return torch.ops.aten._efficient_attention_forward(
        query[None], key[None], value[None], None, starts, starts, longest, longest, 0.0,
        causal_from_top_left, True, scale=options.scale,
    )[0][0]  # fmt: skip


def short_tiles(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions
) -> Tensor:
    """Our own kernel. Flash attention's tiles of 128 by 128 are mostly empty on short examples."""
    from utils.model.kernels.attention import Attention

    return Attention.apply(query, key, value, packing.cu_seqlens, max(packing.lengths), options.scale)


@cache
def kernel_is_right(
    kernel: Kernel,
    shapes: tuple[tuple[int, ...], ...],
    windowed: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    packing = Packing((37, 1, 138), torch.tensor([0, 37, 38, 176], dtype=torch.int32, device=device))
    options = AttentionOptions(scale=shapes[0][-1] ** -0.5, window=16 if windowed else None)
    fast, plain = (
        partial(function, packing=packing, options=options) for function in (kernel, example_by_example)
    )
    return agrees(
        f"{kernel.__name__} attention", fast, plain, [(176, *shape) for shape in shapes], dtype, device
    )


def choose_kernel(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Kernel:
    if options.softcap or (query.is_cpu and (query.dtype != torch.float32 or options.dropout)):
        return by_matmul
    if query.is_cuda:
        is_plain, narrow = not options.dropout and options.window is None, query.dtype != torch.float32
        # Ours is tuned for Hopper, and has been measured on nothing else.
        on_hopper = generation(query.device) == 9
        fits_ours = on_hopper and query.shape[-1] == value.shape[-1] in (16, 32, 64, 128)
        candidates: dict[Kernel, bool] = {
            short_tiles: is_plain and narrow and fits_ours and triton_serves(query),
            flash: narrow,
            memory_efficient: is_plain,
        }
        shapes = tuple(tuple(tensor.shape[1:]) for tensor in (query, key, value))
        for kernel, suits in candidates.items():
            if suits and kernel_is_right(
                kernel, shapes, options.window is not None, query.dtype, query.device
            ):
                return kernel
    return example_by_example


@torch.compiler.disable  # the lengths change with every micro-batch
def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Packing,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, tokens, size] in, [1, tokens, heads, size] out."""
    unknown = [
        name for name, given in others.items() if isinstance(given, Tensor) and "position_ids" not in name
    ]
    if attention_mask is not None or set(unknown) - {"cache_position"}:
        raise NotImplementedError(f"its attention also takes {', '.join(unknown) or 'a mask'}")
    packing.windows_seen.append(sliding_window)
    window = sliding_window if sliding_window and sliding_window < max(packing.lengths) else None
    options = AttentionOptions(
        query.shape[-1] ** -0.5 if scaling is None else scaling, dropout, window, softcap
    )
    # Rotary tables may have promoted the queries and keys to fp32.
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        return choose_kernel(query, key, value, options)(query, key, value, packing, options)[None], None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
