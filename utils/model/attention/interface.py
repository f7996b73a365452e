"""Chooses a kernel, checks it before its first use, and offers the result to transformers."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from utils.machine.kernel_check import agrees, generation, triton_serves
from utils.model.attention import varlen
from utils.model.attention.block_sparse import block_sparse
from utils.model.attention.by_matmul import by_matmul
from utils.model.attention.layout import AttentionOptions, Packing

PACKED_ATTENTION = "step1_packed"

Kernel = Callable[..., Tensor]  # on a whole row, or else a `varlen.Kernel`

# The first position of each branch in the check's row, and its length.
_TRIAL_BRANCHES = {False: ((0, 37), (0, 1), (0, 138)), True: ((0, 150), (140, 1), (21, 220), (0, 5))}


def _on_row(kernel: Kernel) -> Kernel:
    return kernel if kernel in (block_sparse, by_matmul) else partial(varlen.attend, kernel)


@cache
def kernel_is_right(
    kernel: Kernel,
    heads: tuple[tuple[int, ...], ...],
    form: tuple[bool, bool],
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    """`heads` has the shape of one query, key and value. `form` says: with a window, with gathered keys."""
    windowed, gathered = form
    positions = np.concatenate(
        [np.arange(first, first + length) for first, length in _TRIAL_BRANCHES[gathered]]
    )
    options = AttentionOptions(scale=heads[0][-1] ** -0.5, window=16 if windowed else None)
    fast = partial(_on_row(kernel), packing=Packing(positions, device), options=options)
    plain = partial(by_matmul, packing=Packing(positions, torch.device("cpu")), options=options)
    shapes = [(len(positions), *shape) for shape in heads]
    return agrees(f"{kernel.__name__} attention", fast, plain, shapes, dtype, device)


def choose_kernel(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions
) -> Kernel:
    is_half, gathered = query.dtype.itemsize == 2, packing.needs_gathering
    if options.softcap or options.sinks is not None:
        return by_matmul
    if packing.kernel:
        return packing.kernel
    if query.is_cuda:
        is_plain = not options.dropout and options.window is None
        # Ours is tuned for Hopper. Elsewhere it replaces only the gathering of keys, which costs far more.
        is_faster = gathered or generation(query.device) == 9
        fits_ours = is_plain and is_half and query.shape[-1] == value.shape[-1] in (16, 32, 64, 128)
        candidates: dict[Kernel, bool] = {
            block_sparse: is_faster and fits_ours and triton_serves(query),
            varlen.flash: is_half,
            varlen.memory_efficient: is_plain,
        }
        heads, form = (
            (query.shape[1:], key.shape[1:], value.shape[1:]),
            (options.window is not None, gathered),
        )
        for kernel, suits in candidates.items():
            if suits and kernel_is_right(kernel, heads, form, query.dtype, query.device):
                return kernel
    # Torch's own attention would need a whole mask for these. On a CPU it is also slow in 16 bits.
    needs_mask = gathered or options.window is not None
    return by_matmul if needs_mask or (query.is_cpu and (is_half or options.dropout)) else varlen.one_by_one


def attend(query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: AttentionOptions) -> Tensor:
    """On [tokens, heads, head size]. The rows that the packing has no queries for come out as zeros."""
    packing.windows_seen.append(options.window)
    if options.window and options.window >= packing.longest:
        options = replace(options, window=None)
    if (rows := packing.query_rows) is not None:
        query = query.index_select(0, rows)
    with torch.autocast(query.device.type, enabled=False):
        if (cached := packing.kv_cache) is not None:
            keys, values = cached.update(key, value)
            return by_matmul(query, keys, values, cached.row, options)
        kernel = choose_kernel(query, key, value, packing, options)
        output = _on_row(kernel)(query, key, value, packing, options)
    return (
        output if rows is None else output.new_zeros(len(key), *output.shape[1:]).index_copy_(0, rows, output)
    )


@torch.compiler.disable  # the layout changes with every micro-batch
def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, tokens, size] in, [1, tokens, heads, size] out."""
    if (scales := keywords.pop("query_scales", None)) is not None:
        query = query * scales[:, None]
    tensors = {
        name for name, given in keywords.items() if isinstance(given, Tensor) and "position_ids" not in name
    }
    if unknown := sorted(tensors - {"cache_position", "s_aux"}) + ["a mask"] * (attention_mask is not None):
        raise NotImplementedError(f"its attention also takes {', '.join(unknown)}")
    options = AttentionOptions(
        keywords.get("scaling") or query.shape[-1] ** -0.5,
        keywords.get("dropout", 0.0),
        keywords.get("sliding_window") or None,
        keywords.get("softcap"),
        keywords.get("s_aux"),
    )
    # Rotary tables may have promoted the queries and keys to fp32.
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return attend(query, key, value, keywords["packing"], options)[None], None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
