"""From the projections to attention's heads: the heads' norms, and rotary position embeddings."""

from collections.abc import Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from utils.machine.kernel_check import agrees, triton_serves
from utils.model.recompute import is_recomputing
from utils.model.transforms.fast_layers import RmsNorm

Tables = tuple[Tensor, Tensor]


def rotation_tables(cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tables:
    """From [1, tokens, size] to [tokens, 1, size], with the sign of `rotate_half` in the sine."""
    first, second = sin.chunk(2, dim=-1)
    signed = torch.cat([-first, second], dim=-1)
    return cos[0, :, None].to(dtype).contiguous(), signed[0, :, None].to(dtype)


def _rotate(x: Tensor, tables: Tables, sign: int) -> Tensor:
    cos, sin = tables
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin, value=sign)


class _Rope(torch.autograd.Function):
    """The backward pass is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, tables: Tables) -> tuple[Tensor, Tensor]:
        ctx.tables = tables
        return _rotate(query, tables, 1), _rotate(key, tables, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *(_rotate(grad, ctx.tables, -1) for grad in grads), None


class _KernelNorms(NamedTuple):
    weights: Sequence[Tensor | None] = (None, None)
    eps: float = 0.0
    offset: float = 0.0


def _normed(parts: Sequence[Tensor], counts: Sequence[int], size: int, norms: Sequence[Any]) -> list[Tensor]:
    parts = parts[0].split([count * size for count in counts], dim=1) if len(parts) == 1 else parts
    heads = [part.unflatten(1, (-1, size)) for part in parts]
    return [*(norm.forward(x) for norm, x in zip(norms, heads, strict=False)), *heads[len(norms) :]]


def _plain(parts: Sequence[Tensor], counts: Sequence[int], tables: Tables, norms: Sequence[Any]) -> Any:
    query, key, value = _normed(parts, counts, tables[0].shape[-1], norms)
    # A view would keep the queries and keys too, as they were before RoPE.
    return *_Rope.apply(query, key, tables), value.contiguous() if is_recomputing() else value


def _fused(parts: Sequence[Tensor], counts: Sequence[int], tables: Tables, norms: Sequence[Any]) -> Any:
    from utils.model.kernels.rope import Heads

    own = _KernelNorms()
    if norms and all(isinstance(norm, RmsNorm) and not norm.module.weight.requires_grad for norm in norms):
        own = _KernelNorms([norm.module.weight for norm in norms], norms[0].eps, norms[0].offset)
    elif norms:
        parts = [x.flatten(1) for x in _normed(parts, counts, tables[0].shape[-1], norms)]
    return Heads.apply(counts, tables, own, *(part.contiguous() for part in parts))


@cache
def kernel_is_right(
    counts: tuple[int, ...], size: int, form: tuple[bool, bool], dtype: torch.dtype, device: torch.device
) -> bool:
    """`form` says: with the projections side by side, with norms."""

    def heads(function: Any, *parts: Tensor) -> Tensor:
        angles = torch.arange(37.0 * size // 2, device=parts[0].device).view(1, 37, -1).repeat(1, 1, 2)
        tables = rotation_tables(angles.cos(), angles.sin(), parts[0].dtype)
        gains = tables[0][1 : 1 + 2 * form[1], 0] + tables[1][3, 0]
        norms = [RmsNorm(SimpleNamespace(weight=weight), 1e-6, 1.0) for weight in gains]
        return torch.cat(function(parts, counts, tables, norms), dim=1)

    shapes = [(37, count * size) for count in ([sum(counts)] if form[0] else counts)]
    return agrees("RoPE", partial(heads, _fused), partial(heads, _plain), shapes, dtype, device)


def attention_heads(
    parts: Sequence[Tensor], counts: tuple[int, ...], tables: Tables, norms: Sequence[Any] = ()
) -> tuple[Tensor, Tensor, Tensor]:
    """The query, key and value as [tokens, heads, size], with `counts` heads.

    `parts` are their projections, apart or side by side. `norms` are the query's and the key's, if any.
    """
    first, form = parts[0], (len(parts) == 1, bool(norms))
    size = tables[0].shape[-1]
    in_triton = triton_serves(first) and kernel_is_right(counts, size, form, first.dtype, first.device)
    return (_fused if in_triton else _plain)(parts, counts, tables, norms)
