"""Run a model's layers in 16 bits on fp32 parameters, with fewer passes over memory.

Autocast alone would turn norms, and so the whole residual stream, into fp32. Only `forward` is
replaced here: names, parameters and saved files stay the model's own.
"""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lora import compute_dtype, is_conv1d, plain_linear
from utils.model.opt_block import use_scheduled_opt_blocks
from utils.model.siblings import join_siblings

_TANH_GELUS = ("NewGELUActivation", "FastGELUActivation", "BloomGelu")


def _linear(self: Any, x: Tensor) -> Tensor:
    return plain_linear(self, x, in_by_out=not isinstance(self, nn.Linear))


def _eager_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


class _CpuLayerNorm(torch.autograd.Function):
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


def _layer_norm(self: Any, x: Tensor) -> Tensor:
    dtype = compute_dtype(x)
    on_narrow_cpu = _eager_on_cpu(x) and dtype != torch.float32 and self.weight is not None
    wide = torch.float32 if on_narrow_cpu else dtype
    weight, bias = (None if tensor is None else tensor.to(wide) for tensor in (self.weight, self.bias))
    with torch.autocast(x.device.type, enabled=False):
        if on_narrow_cpu:
            return _CpuLayerNorm.apply(x.to(dtype), weight, bias, self.eps)
        return F.layer_norm(x.to(dtype), self.normalized_shape, weight, bias, self.eps)


class _CpuRmsNorm(torch.autograd.Function):
    """Torch composes this norm on the CPU, and would keep two fp32 copies of its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.to(torch.float32, copy=True)
        inverse = (
            torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
            .square_()
            .div_(x.shape[-1])
            .add_(eps)
            .rsqrt_()
        )
        ctx.save_for_backward(x, weight, inverse)
        return wide.mul_(inverse).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse = ctx.saved_tensors
        normed, wide = x * inverse, grad.to(torch.float32, copy=True)
        d_weight = (wide * normed).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = (wide.mul_(weight) * normed).mean(-1, keepdim=True)
        return wide.addcmul_(normed, along, value=-1).mul_(inverse).to(x.dtype), d_weight, None


def _rms_norm(self: Any, x: Tensor) -> Tensor:
    dtype = compute_dtype(x)
    weight = self.weight.float() + self.weight_offset
    with torch.autocast(x.device.type, enabled=False):
        if _eager_on_cpu(x):
            return _CpuRmsNorm.apply(x.to(dtype), weight, self.norm_eps)
        return F.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), self.norm_eps)


def _tanh_gelu(self: Any, x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _narrow_output(module: nn.Module, inputs: Any, output: Any) -> Any:
    return output.to(compute_dtype(output)) if isinstance(output, Tensor) else output


@torch.no_grad()
def _recognise_rms_norm(module: Any) -> bool:
    """Every architecture has its own class, so tell by behaviour. Gemma's stores its weight less one."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    parameters = dict(module.named_parameters())
    if not type(module).__name__.endswith("RMSNorm") or eps is None or list(parameters) != ["weight"]:
        return False
    if module.weight.dim() != 1:
        return False
    twin = copy.deepcopy(module).float()
    twin.weight.copy_(torch.linspace(0.5, 2, len(twin.weight)))
    x = torch.arange(2.0 * len(twin.weight)).sin().view(1, 2, -1)
    for offset in (0.0, 1.0):
        if torch.allclose(twin(x), F.rms_norm(x, twin.weight.shape, twin.weight + offset, eps), atol=1e-5):
            module.weight_offset, module.norm_eps = offset, eps
            return True
    return False


def _replacement(module: nn.Module) -> Callable[[Any, Tensor], Tensor] | None:
    if type(module) is nn.Linear or is_conv1d(module):
        return _linear
    if type(module) is nn.LayerNorm:
        return _layer_norm
    if type(module).__name__ in _TANH_GELUS:
        return _tanh_gelu
    return _rms_norm if _recognise_rms_norm(module) else None


def use_fast_layers(model: nn.Module) -> None:
    """Call this while the weights are still whole and on the CPU."""
    for name, module in model.named_modules():
        if forward := _replacement(module):
            module.forward = MethodType(forward, module)
            module.layer_name = name
        elif isinstance(module, nn.Embedding):
            module.register_forward_hook(_narrow_output)
    join_siblings(model)
    use_scheduled_opt_blocks(model)
