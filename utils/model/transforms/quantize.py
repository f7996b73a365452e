"""QLoRA: frozen weights kept in bitsandbytes' 4 bits, and dequantized for one matmul at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lora import Start, WeightStorage, addmm_
from utils.cpu.heap import drop_file_pages
from utils.model.base_model import LoadedModel
from utils.model.experts.stack import ExpertStack, StackStorage
from utils.model.four_bit import BLOCK, Format, Quantized, bitsandbytes
from utils.model.initial_adapter import ON_4BIT
from utils.model.scope import read_directly
from utils.model.transforms.adapters import Adapters
from utils.model.transforms.base import PeftAdapter, Placement, Transform, Update
from utils.model.transforms.experts import GroupedExperts
from utils.model.transforms.fast_layers import StoredLayer, stored_layers

_MOST_DEQUANTIZED = 2**29  # elements; the experts of a larger stack are dequantized one by one


def _frozen(tensor: Tensor, placement: Placement) -> nn.Parameter:
    return nn.Parameter(tensor.to(placement.device), requires_grad=False)


def _quantize(matrix: Tensor, fan_in_fan_out: bool, placement: Placement) -> Quantized:
    """Rounds to the training dtype first and quantizes rows of inputs, as transformers does in loading."""
    matrix = matrix.to(placement.device).to(placement.dtype)
    return Quantized.of(matrix.T if fan_in_fan_out else matrix)


class FourBitStorage(WeightStorage):
    def __init__(self, layer: StoredLayer, quantized: Quantized, placement: Placement) -> None:
        super().__init__(layer.storage.fan_in_fan_out)
        self._format, self._dtype = quantized.format, placement.dtype
        layer.weight = _frozen(quantized.codes, placement)
        # A parameter of the layer, so that ZeRO-3 gathers it with the weight.
        self.scales = layer.weight_scales = _frozen(quantized.scales, placement)

    def describe(self, weight: Tensor) -> tuple[int, int, torch.dtype]:
        return self._format.shape[1], self._format.shape[0], self._dtype

    def values(self, weight: Tensor) -> Tensor:
        matrix = self._format.values(weight, self.scales)
        return matrix.T.contiguous() if self.fan_in_fan_out else matrix

    def addmm(self, start: Start, x: Tensor, weight: Tensor, backward: bool, beta: float = 1) -> Tensor:
        matrix = self._format.values(weight, self.scales, x)
        return addmm_(start, x, matrix if backward else matrix.T, beta)


def dequantized_at_once(stack: ExpertStack) -> int:
    """The most elements. A GPU's grouped matmul takes all the experts, if their blocks of scales line up."""
    each = stack.in_features * stack.out_features
    return each * stack.experts if each * stack.experts <= _MOST_DEQUANTIZED and not each % BLOCK else each


class FourBitStack(StackStorage):
    """The weight is [experts, bytes], and each expert is quantized as a linear layer would be."""

    def __init__(self, stack: ExpertStack, placement: Placement) -> None:
        super().__init__(stack.storage.fan_in_fan_out)
        experts = [_quantize(matrix, self.fan_in_fan_out, placement) for matrix in stack.weight.data]
        self._format: Format = experts[0].format
        self.has_whole = dequantized_at_once(stack) > stack.in_features * stack.out_features
        # In place, since whoever still holds the old parameter would keep all the 16-bit experts alive.
        stack.weight.data = torch.stack([expert.codes.flatten() for expert in experts])
        self.scales = _frozen(torch.stack([expert.scales for expert in experts]), placement)
        stack.module.register_parameter(f"{stack.name}_scales", self.scales)

    def addmm(self, start: Tensor | None, x: Tensor, weight: Tensor, expert: int, backward: bool) -> Tensor:
        matrix = self._format.values(weight[expert], self.scales[expert], x)
        return addmm_(start, x, matrix if backward else matrix.T)

    def whole(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        outputs, inputs = self._format.shape
        if self.has_whole:
            form = replace(self._format, shape=(len(weight) * outputs, inputs))
            stack = form.values(weight, self.scales.flatten()).view(-1, outputs, inputs)
        else:
            stack = torch.stack(list(map(self._format.values, weight, self.scales)))
        return (stack.mT if self.fan_in_fan_out else stack).to(dtype)


def _dequantized(layer: StoredLayer, base: Tensor) -> Tensor:
    return layer.storage.values(layer.weight)


def _dequantized_stack(stack: ExpertStack, base: Tensor) -> Tensor:
    return stack.storage.whole(stack.weight, torch.float32)


def quantizable_layers(model: Any, adapters: Adapters) -> dict[str, StoredLayer]:
    """The frozen linear layers, but for the head and those whose weight the model reads itself."""
    head, needed_whole = model.get_output_embeddings(), read_directly(model, also_dtype=True)
    return {
        name: layer
        for name, layer in stored_layers(model).items()
        if not (layer is head or name in needed_whole or f"{name}.weight" in adapters.changed)
    }


class Quantize(Transform):
    """Takes the frozen experts and linear layers but the head. A 4-bit checkpoint's layers stay as stored."""

    def __init__(
        self, enabled: bool, loaded: LoadedModel, adapters: Adapters, experts: GroupedExperts | None
    ) -> None:
        self._enabled, self._stored, self._adapters, self._experts = (
            enabled,
            loaded.in_4bit,
            adapters,
            experts,
        )
        self.layers: dict[str, StoredLayer] = {}
        self.stacks: dict[str, ExpertStack] = {}

    def apply(self, model: Any) -> None:
        if not (self._enabled or self._stored):
            return
        bitsandbytes()
        changed, layers = self._adapters.changed, quantizable_layers(model, self._adapters)
        self.layers = {
            name: layer for name, layer in layers.items() if name in self._stored or not self._stored
        }
        if self._enabled and self._experts:
            self.stacks = {name: stack for name, stack in self._experts.stacks.items() if name not in changed}

    def place(self, placement: Placement) -> Iterator[nn.Parameter]:
        for parameter in self._quantize_each(placement):
            if placement.partition:
                placement.partition(parameter)
            yield parameter

    def _quantize_each(self, placement: Placement) -> Iterator[nn.Parameter]:
        for name, layer in self.layers.items():
            weight, stored = layer.weight.data, self._stored.get(name)
            quantized = stored or _quantize(weight, layer.storage.fan_in_fan_out, placement)
            storage = layer.storage = FourBitStorage(layer, quantized, placement)
            drop_file_pages(stored.codes if stored else weight)
            yield from (layer.weight, storage.scales)
        for stack in self.stacks.values():
            weight = stack.weight.data
            of_stack = stack.storage = FourBitStack(stack, placement)
            drop_file_pages(weight)
            yield from (stack.weight, of_stack.scales)

    def updates(self) -> Iterator[Update]:
        """The merged model has the quantized values, since the adapters were trained on those."""
        for name, layer in self.layers.items():
            parameters = list(layer.parameters(recurse=False))
            yield Update(f"{name}.weight", parameters, partial(_dequantized, layer), first=True)
        for name, stack in self.stacks.items():
            parameters = [stack.weight, stack.module.get_parameter(f"{stack.name}_scales")]
            yield Update(name, parameters, partial(_dequantized_stack, stack), first=True)

    def add_to_adapter(self, adapter: PeftAdapter) -> None:
        adapter.metadata |= ON_4BIT if self._enabled and (self.layers or self.stacks) else {}
