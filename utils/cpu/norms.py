"""Layer norm and RMS norm for 16-bit activations on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


class CpuLayerNorm(torch.autograd.Function):
    """Torch's CPU kernel sums the parameters' gradients in 16 bits, and so loses more with every token."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        output, mean, inverse = torch.native_layer_norm(x, weight.shape, weight, bias, eps)
        ctx.save_for_backward(x, weight, mean, inverse)
        ctx.eps = eps
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse = ctx.saved_tensors
        d_x = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, mean, inverse, weight, None, [True, False, False]
        )[0]
        _, needs_weight, needs_bias, _ = ctx.needs_input_grad
        normed = F.layer_norm(x, weight.shape, eps=ctx.eps) if needs_weight else None
        d_weight = None if normed is None else normed.mul_(grad).sum_to_size(weight.shape)
        return d_x, d_weight, grad.sum_to_size(weight.shape) if needs_bias else None, None


class CpuRmsNorm(torch.autograd.Function):
    """Torch composes this norm on the CPU, and would keep two fp32 copies of its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        values = x.to(torch.float32, copy=True)
        inverse = (
            torch.linalg.vector_norm(values, dim=-1, keepdim=True)
            .square_()
            .div_(x.shape[-1])
            .add_(eps)
            .rsqrt_()
        )
        ctx.save_for_backward(x, weight, inverse)
        return values.mul_(inverse).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse = ctx.saved_tensors
        normed, values = x * inverse, grad.to(torch.float32, copy=True)
        d_weight = (values * normed).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = (values.mul_(weight) * normed).mean(-1, keepdim=True)
        return values.addcmul_(normed, along, value=-1).mul_(inverse).to(x.dtype), d_weight, None
