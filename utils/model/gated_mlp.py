"""activation(gate) * up, which keeps only its inputs for the backward pass."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from utils.machine.kernel_check import agrees, triton_serves
from utils.model.recompute import recomputable

# Each activation, and the operator that writes its input's gradient.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "silu": (F.silu, torch.ops.aten.silu_backward.grad_input),
    "gelu_tanh": (
        partial(F.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward.grad_input, approximate="tanh"),
    ),
}


def _halves(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    return parts if len(parts) == 2 else parts[0].chunk(2, dim=-1)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, in_triton: bool, *parts: Tensor) -> Tensor:
        ctx.activation, ctx.in_triton = activation, in_triton
        ctx.save_for_backward(*parts)
        gate, up = _halves(parts)
        if in_triton:
            from utils.model.kernels.gated import gated_forward

            return gated_forward(gate, up, activation)
        return ACTIVATIONS[activation][0](gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts = ctx.saved_tensors
        d_parts = [torch.empty_like(part) for part in parts]
        (gate, up), (d_gate, d_up) = _halves(parts), _halves(d_parts)
        if ctx.in_triton:
            from utils.model.kernels.gated import gated_backward

            gated_backward(grad.contiguous(), (gate, up), (d_gate, d_up), ctx.activation)
        else:
            function, derivative = ACTIVATIONS[ctx.activation]
            scratch = function(gate)
            torch.mul(scratch, grad, out=d_up)
            derivative(torch.mul(grad, up, out=scratch), gate, grad_input=d_gate)
        return None, None, *d_parts


def _plain(activation: str, *parts: Tensor) -> Tensor:
    gate, up = _halves(parts)
    return ACTIVATIONS[activation][0](gate) * up


@cache
def kernel_is_right(
    activation: str, width: int, count: int, dtype: torch.dtype, device: torch.device
) -> bool:
    fast, plain = partial(_Gated.apply, activation, True), partial(_plain, activation)
    return agrees("gated MLP", fast, plain, [(37, width)] * count, dtype, device)


def gated(activation: str, parts: Sequence[Tensor]) -> Tensor:
    """`parts` are the dense [tokens, width] outputs of the gate and up projections, apart or side by side."""
    first = parts[0]
    in_triton = triton_serves(first) and kernel_is_right(
        activation, first.shape[1], len(parts), first.dtype, first.device
    )
    return recomputable(_Gated.apply, activation, in_triton, *parts)
