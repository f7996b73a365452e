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
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse = ctx.saved_tensors
        d_weight = (x * inverse).mul_(grad).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        # Layer norm's fused kernel, told that the mean is 0, differs only by centring the gradient.
        d_x = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(inverse), inverse, weight, None, [True, False, False]
        )[0]
        centre = (grad @ weight.to(x.dtype)).unsqueeze_(-1).mul_(inverse)
        return d_x.add_(centre, alpha=1 / x.shape[-1]), d_weight, None
