"""Rotary position embeddings on [tokens, heads, head size]. The backward pass is the opposite rotation."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from utils.machine.kernel_check import agrees, triton_serves


def rotation_tables(cos: Tensor, sin: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From [1, tokens, size] to [tokens, 1, size], with the sign of `rotate_half` in the sine."""
    first, second = sin.chunk(2, dim=-1)
    signed = torch.cat([-first, second], dim=-1)
    return cos[0, :, None].to(dtype).contiguous(), signed[0, :, None].to(dtype)


def _rotate(x: Tensor, tables: tuple[Tensor, Tensor], sign: int, in_triton: bool) -> Tensor:
    cos, sin = tables
    if in_triton:
        from utils.model.kernels.rope import rotate

        return rotate(x, cos, sin, sign)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin, value=sign)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, tables: tuple[Tensor, Tensor], in_triton: bool) -> Any:
        ctx.tables, ctx.in_triton = tables, in_triton
        return _rotate(query, tables, 1, in_triton), _rotate(key, tables, 1, in_triton)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *(_rotate(grad, ctx.tables, -1, ctx.in_triton) for grad in grads), None, None


@cache
def kernel_is_right(heads: int, key_heads: int, size: int, dtype: torch.dtype, device: torch.device) -> bool:
    def rotated(both: Tensor, in_triton: bool) -> Tensor:
        angles = torch.arange(37.0 * size // 2, device=both.device).view(1, 37, -1).repeat(1, 1, 2)
        tables = rotation_tables(angles.cos(), angles.sin(), both.dtype)
        return torch.cat(_Rope.apply(*both.split([heads, key_heads], dim=1), tables, in_triton), dim=1)

    shape = (37, heads + key_heads, size)
    return agrees("RoPE", lambda x: rotated(x, True), lambda x: rotated(x, False), [shape], dtype, device)


def rope(query: Tensor, key: Tensor, tables: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    _, heads, size = query.shape
    in_triton = triton_serves(query) and kernel_is_right(heads, key.shape[1], size, query.dtype, query.device)
    return _Rope.apply(query, key, tables, in_triton)
