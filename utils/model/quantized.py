"""QLoRA: frozen linear weights kept in bitsandbytes' NF4, and unpacked for one product at a time.

A layer keeps its class and its name, so whatever finds linear or LoRA layers finds these too. Only its
`weight` and its `forward` are replaced.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lora import LinearLayer_LoRA, compute_dtype, is_conv1d, is_linear, operand, plain_linear
from utils.errors import UserError

_BLOCK = 64  # elements that share one scale


@cache
def _bitsandbytes() -> Any:
    # On some CPUs the import fetches and runs an inference kernel from the Hub, which is of no use here.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise UserError(
            f"--load_in_4bit needs bitsandbytes, which cannot be imported: {error}",
            "Install it with `pip install bitsandbytes`.",
        ) from error
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
    return functional


def _unpack(packed: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    functional = _bitsandbytes()
    state = functional.QuantState(scales, torch.Size(shape), blocksize=_BLOCK, quant_type="nf4", dtype=dtype)
    return functional.dequantize_4bit(packed, state)


def _product(
    x: Tensor, start: Tensor | None, packed: Tensor, scales: Tensor, outputs: int, backwards: bool
) -> Tensor:
    """start + x @ W.T, or start + x @ W going backwards, for W of shape [out, in]."""
    width = x.shape[1]
    weight = _unpack(packed, scales, (width, outputs) if backwards else (outputs, width), x.dtype)
    matrix = weight if backwards else weight.T
    return x @ matrix if start is None else torch.addmm(start, x, matrix)


# Opaque to torch.compile, which would otherwise unpack once and keep the result for the backward pass.
_product_op = torch.library.custom_op("step1_qlora::product", _product, mutates_args=())
_product_op.register_fake(
    lambda x, start, packed, scales, outputs, backwards: x.new_empty(x.shape[0], outputs)
)


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, start: Tensor | None, packed: Tensor, scales: Tensor, outputs: int
    ) -> Tensor:
        # Not saved as tensors, since ZeRO-3 empties and refills them between the passes.
        ctx.weight, ctx.inputs = (packed, scales), x.shape[1]
        ctx.start_is_bias = start is not None and start.dim() == 1
        matmul = _product_op if torch.compiler.is_compiling() else _product
        return matmul(x, start, packed, scales, outputs, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_x = d_start = None
        if ctx.needs_input_grad[0]:
            matmul = _product_op if torch.compiler.is_compiling() else _product
            packed, scales = ctx.weight
            d_x = matmul(operand(grad, grad.dtype), None, packed, scales, ctx.inputs, True)
        if ctx.needs_input_grad[1]:
            d_start = grad.sum(0) if ctx.start_is_bias else grad
        return d_x, d_start, None, None, None


class _Factor(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    layer_name: str


def _thin_product(layer: Any, x: Tensor, factor: Tensor, bias: Tensor | None) -> Tensor:
    return plain_linear(_Factor(factor, bias, layer.layer_name), x, in_by_out=True).to(x.dtype)


def _forward(self: Any, x: Tensor) -> Tensor:
    outputs, inputs = self.unpacked_shape
    rows = operand(x, compute_dtype(x)).view(-1, inputs)
    start: Tensor | None
    if isinstance(self, LinearLayer_LoRA):
        hidden = _thin_product(self, self.lora_dropout(rows), self.lora_right_weight, None)
        start = _thin_product(self, hidden * self.lora_scaling, self.lora_left_weight, self.bias)
    else:
        start = None if self.bias is None else operand(self.bias, rows.dtype)
    out = _PackedProduct.apply(rows, start, self.weight, self.weight_scales, outputs)
    return out.view(*x.shape[:-1], outputs)


def _is_in_by_out(layer: Any) -> bool:
    return getattr(layer, "in_by_out", is_conv1d(layer))


def choose_layers_to_pack(model: Any) -> None:
    """Marks the frozen linear layers but the head, as transformers does. `place` then packs them."""
    _bitsandbytes()
    head = model.get_output_embeddings()
    for layer in model.modules():
        if (is_linear(layer) or isinstance(layer, LinearLayer_LoRA)) and layer is not head:
            module: Any = layer
            if not module.weight.requires_grad and "weight" not in getattr(module, "from_adapter", ()):
                module.in_4bit = True


def layers_to_pack(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "in_4bit")]


def pack(layer: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Rounds to `dtype` first and packs rows of inputs, which gives the values that transformers loads."""
    weight = layer.weight.data.to(device).to(dtype)
    weight = (weight.T if _is_in_by_out(layer) else weight).contiguous()
    try:
        packed, state = _bitsandbytes().quantize_4bit(weight, blocksize=_BLOCK, quant_type="nf4")
    except RuntimeError as error:
        # It imports without its native library, and says so only at the first call.
        if "bitsandbytes" not in str(error):
            raise
        raise UserError(
            f"bitsandbytes cannot run on {device}: {' '.join(str(error).split())[:300]}",
            "`python -m bitsandbytes` shows more. Install a build for torch's CUDA version.",
        ) from error
    layer.weight = nn.Parameter(packed, requires_grad=False)
    layer.weight_scales = nn.Parameter(state.absmax, requires_grad=False)
    layer.unpacked_shape, layer.unpacked_dtype = tuple(weight.shape), dtype
    layer.forward = MethodType(_forward, layer)


@contextmanager
def unpacked(layer: Any) -> Iterator[None]:
    """Inside the block, any layer's `weight` has the values that it computes with."""
    if not hasattr(layer, "weight_scales"):
        yield
        return
    weight = _unpack(layer.weight, layer.weight_scales, layer.unpacked_shape, layer.unpacked_dtype)
    # An instance attribute hides the packed parameter.
    vars(layer)["weight"] = weight.T.contiguous() if _is_in_by_out(layer) else weight
    try:
        yield
    finally:
        del vars(layer)["weight"]
