"""Runs a model's layers in half precision on fp32 parameters, with fewer passes over memory.

Autocast alone would turn norms, and so the whole residual stream, into fp32. The parameters and their
names stay the model's own.
"""

import copy
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lora import LinearLayer_LoRA, WeightStorage, base_linear, compute_dtype, is_conv1d, is_linear
from utils.cpu.norms import CpuLayerNorm, CpuRmsNorm
from utils.model.recompute import recomputable
from utils.model.transforms.base import Placement, Transform

_TANH_GELUS = ("NewGELUActivation", "FastGELUActivation", "BloomGelu")
_PLAIN_MATRIX = WeightStorage()


class FastLinear(nn.Module):
    """A linear layer without an adapter, whose weight may have any storage."""

    def __init__(self, layer: Any, name: str) -> None:
        super().__init__()
        self.weight: nn.Parameter = layer.weight
        self.bias: nn.Parameter | None = layer.bias
        self.storage, self.layer_name = WeightStorage(is_conv1d(layer)), name
        self.in_features, self.out_features, _ = self.storage.describe(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return base_linear(self, x, self.storage)


StoredLayer = FastLinear | LinearLayer_LoRA


def stored_layers(module: nn.Module) -> dict[str, StoredLayer]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, StoredLayer)}


def _head(self: nn.Linear, x: Tensor) -> Tensor:
    return base_linear(self, x, _PLAIN_MATRIX)


def _eager_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


def _layer_norm(self: Any, x: Tensor) -> Tensor:
    dtype = compute_dtype(x)
    half_on_cpu = _eager_on_cpu(x) and dtype != torch.float32 and self.weight is not None
    parameter_dtype = torch.float32 if half_on_cpu else dtype
    weight, bias = (None if p is None else p.to(parameter_dtype) for p in (self.weight, self.bias))
    with torch.autocast(x.device.type, enabled=False):
        if half_on_cpu:
            return recomputable(CpuLayerNorm.apply, x.to(dtype), weight, bias, self.eps)
        return recomputable(F.layer_norm, x.to(dtype), self.normalized_shape, weight, bias, self.eps)


@dataclass(frozen=True)
class RmsNorm:
    """The forward pass of a module that was found to be an RMS norm."""

    module: Any
    eps: float
    offset: float  # Gemma stores its weight less one

    def forward(self, x: Tensor) -> Tensor:
        dtype = compute_dtype(x)
        weight = self.module.weight.float() + self.offset if self.offset else self.module.weight
        x = x if x.dtype == dtype else x.to(dtype)
        if _eager_on_cpu(x):
            return recomputable(CpuRmsNorm.apply, x, weight.float(), self.eps)
        with torch.autocast(x.device.type, enabled=False):
            return recomputable(F.rms_norm, x, weight.shape, weight.to(dtype), self.eps)


def fast_norm(module: Any) -> Any:
    """The owner of its `forward`: an `RmsNorm` if it was found to be one, or else the module."""
    return getattr(module.forward, "__self__", module)


@torch.no_grad()
def _as_rms_norm(module: Any) -> RmsNorm | None:
    """Every architecture has its own class, so this tells by behaviour."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or eps is None:
        return None
    if list(dict(module.named_parameters())) != ["weight"] or module.weight.dim() != 1:
        return None
    twin = copy.deepcopy(module).to_empty(device="cpu").float()
    twin.weight.copy_(torch.linspace(0.5, 2, len(twin.weight)))
    x = torch.arange(2.0 * len(twin.weight)).sin().view(1, 2, -1)
    for offset in (0.0, 1.0):
        if torch.allclose(twin(x), F.rms_norm(x, twin.weight.shape, twin.weight + offset, eps), atol=1e-5):
            return RmsNorm(module, eps, offset)
    return None


def _tanh_gelu(self: Any, x: Tensor) -> Tensor:
    return recomputable(partial(F.gelu, approximate="tanh"), x)


def _cast_output(module: nn.Module, inputs: Any, output: Any) -> Any:
    return output.to(compute_dtype(output)) if isinstance(output, Tensor) else output


class FastLayers(Transform):
    def apply(self, model: Any) -> None:
        head: Any = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        modules: dict[str, Any] = dict(model.named_modules())
        self._norms: list[nn.Module] = []
        for name, module in modules.items():
            if module is head and type(module) is nn.Linear:
                head.forward = MethodType(_head, head)  # transformers and the loss know it by its class
            elif module is not head and is_linear(module):
                model.set_submodule(name, FastLinear(module, name).train(module.training))
            elif type(module) is nn.LayerNorm:
                modules[name].forward = MethodType(_layer_norm, module)
                self._norms.append(module)
            elif type(module).__name__ in _TANH_GELUS:
                module.forward = MethodType(_tanh_gelu, module)
            elif isinstance(module, nn.Embedding):
                module.register_forward_hook(_cast_output)
            elif norm := _as_rms_norm(module):
                module.forward = norm.forward
                self._norms.append(module)

    def place(self, placement: Placement) -> list[nn.Parameter]:
        """A CPU computes norms from fp32 weights. Near 1, 16 bits would lose what training gave them."""
        if placement.backward or placement.partition or placement.device.type != "cpu":
            return []
        parameters = [parameter for norm in self._norms for parameter in norm.parameters()]
        for parameter in parameters:
            parameter.data = parameter.data.to(torch.float32, copy=True)
        return parameters
