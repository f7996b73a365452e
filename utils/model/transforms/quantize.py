"""QLoRA: frozen linear weights kept in bitsandbytes' NF4, and dequantized for one matmul at a time."""

import logging
import sys
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lora import WeightStorage, addmm_
from utils.cpu.heap import drop_file_pages
from utils.errors import UserError
from utils.model.initial_adapter import ON_4BIT
from utils.model.transforms.adapters import Adapters
from utils.model.transforms.base import PeftAdapter, Placement, Transform, Update
from utils.model.transforms.fast_layers import StoredLayer, stored_layers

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


def _dequantize(quantized: Tensor, scales: Tensor, outputs: int, inputs: int, like: Tensor) -> Tensor:
    functional, shape = _bitsandbytes(), torch.Size((outputs, inputs))
    state = functional.QuantState(scales, shape, blocksize=_BLOCK, quant_type="nf4", dtype=like.dtype)
    return functional.dequantize_4bit(quantized, state)


# Opaque to torch.compile, and dependent on the other operand. It would otherwise dequantize once, and keep
# the result for the backward pass.
_dequantize_op = torch.library.custom_op("step1_qlora::dequantize", _dequantize, mutates_args=())
_dequantize_op.register_fake(lambda quantized, scales, outputs, inputs, like: like.new_empty(outputs, inputs))


class Nf4Storage(WeightStorage):
    """Rounds to the training dtype first and quantizes rows of inputs, as transformers does in loading."""

    def __init__(self, layer: StoredLayer, placement: Placement) -> None:
        super().__init__(layer.storage.fan_in_fan_out)
        self._inputs, self._outputs, self._dtype = layer.in_features, layer.out_features, placement.dtype
        weight = layer.weight.data.to(placement.device).to(placement.dtype)
        weight = (weight.T if self.fan_in_fan_out else weight).contiguous()
        try:
            quantized, state = _bitsandbytes().quantize_4bit(weight, blocksize=_BLOCK, quant_type="nf4")
        except RuntimeError as error:
            # It imports without its native library, and says so only at the first call.
            if "bitsandbytes" not in str(error):
                raise
            raise UserError(
                f"bitsandbytes cannot run on {placement.device}: {' '.join(str(error).split())[:300]}",
                "`python -m bitsandbytes` shows more. Install a build for torch's CUDA version.",
            ) from error
        layer.weight = nn.Parameter(quantized, requires_grad=False)
        # A parameter of the layer, so that ZeRO-3 gathers it with the weight.
        self.scales = layer.weight_scales = nn.Parameter(state.absmax, requires_grad=False)

    def describe(self, weight: Tensor) -> tuple[int, int, torch.dtype]:
        return self._inputs, self._outputs, self._dtype

    def values(self, weight: Tensor) -> Tensor:
        like = torch.empty(0, dtype=self._dtype)
        matrix = _dequantize(weight, self.scales, self._outputs, self._inputs, like)
        return matrix.T.contiguous() if self.fan_in_fan_out else matrix

    def addmm(
        self, start: Tensor | None, x: Tensor, weight: Tensor, backward: bool, beta: float = 1
    ) -> Tensor:
        dequantize = _dequantize_op if torch.compiler.is_compiling() else _dequantize
        matrix = dequantize(weight, self.scales, self._outputs, self._inputs, x)
        return addmm_(start, x, matrix if backward else matrix.T, beta)


def _dequantized(layer: StoredLayer, base: Tensor) -> Tensor:
    return layer.storage.values(layer.weight)


class Quantize(Transform):
    """Takes the frozen linear layers but the head, as transformers does."""

    def __init__(self, enabled: bool, adapters: Adapters) -> None:
        self._enabled, self._adapters = enabled, adapters
        self.layers: dict[str, StoredLayer] = {}

    def apply(self, model: Any) -> None:
        if self._enabled:
            _bitsandbytes()
            head, changed = model.get_output_embeddings(), self._adapters.changed
            layers = stored_layers(model).items()
            self.layers = {
                n: layer for n, layer in layers if layer is not head and f"{n}.weight" not in changed
            }

    def place(self, placement: Placement) -> Iterator[nn.Parameter]:
        for layer in self.layers.values():
            stored = layer.weight.data
            storage = layer.storage = Nf4Storage(layer, placement)
            drop_file_pages(stored)
            for parameter in (layer.weight, storage.scales):
                if placement.partition:
                    placement.partition(parameter)
                yield parameter

    def updates(self) -> Iterator[Update]:
        """The merged model has the quantized values, since the adapters were trained on those."""
        for name, layer in self.layers.items():
            parameters = list(layer.parameters(recurse=False))
            yield Update(f"{name}.weight", parameters, partial(_dequantized, layer), first=True)

    def add_to_adapter(self, adapter: PeftAdapter) -> None:
        adapter.metadata |= ON_4BIT if self.layers else {}
