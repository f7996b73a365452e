"""--load_in_8bit: frozen linear layers in int8. The saved model is made from their original weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lora import Start, WeightStorage, is_partitioned
from utils.cpu.heap import drop_file_pages
from utils.errors import UserError
from utils.model.base_model import LoadedModel
from utils.model.int8 import BLOCK, Int8Arithmetic, matrix_values, quantize_matrix
from utils.model.transforms.adapters import Adapters
from utils.model.transforms.base import Placement, Transform
from utils.model.transforms.fast_layers import StoredLayer
from utils.model.transforms.quantize import quantizable_layers


class Int8Storage(WeightStorage):
    def __init__(self, layer: StoredLayer, arithmetic: Int8Arithmetic, placement: Placement) -> None:
        super().__init__(layer.storage.fan_in_fan_out)
        self._arithmetic, self._form = arithmetic, (layer.in_features, layer.out_features, placement.dtype)
        self._plain = layer.storage
        self._exact: Tensor | None = None  # for a layer that proves too sensitive
        self.stored = layer.weight.data  # a map of its file, until the start-up comparison has read it
        matrix = self.stored.to(placement.device)
        codes, scales = quantize_matrix(matrix.T if self.fan_in_fan_out else matrix)
        # Whoever still holds the old parameter would keep its values alive, so it is changed in place.
        layer.weight.data, self._scales = codes, scales.to(arithmetic.dtype)
        drop_file_pages(self.stored)

    def describe(self, weight: Tensor) -> tuple[int, int, torch.dtype]:
        return self._form

    def values(self, weight: Tensor) -> Tensor:
        if self._exact is not None:
            return self._exact
        matrix = matrix_values(weight, self._scales.float()).to(self._form[2])
        return matrix.T if self.fan_in_fan_out else matrix

    def addmm(self, start: Start, x: Tensor, weight: Tensor, backward: bool, beta: float = 1) -> Tensor:
        if self._exact is not None:
            return self._plain.addmm(start, x, self._exact, backward, beta)
        with torch.autocast(x.device.type, enabled=False):
            return self._arithmetic.addmm(start, x, weight, self._scales, backward, beta)

    def stored_matmul(self, x: Tensor) -> Tensor:
        """By the original weight, which is on the device only meanwhile."""
        result = self._plain.addmm(None, x, self.stored.to(x.device), backward=False)
        drop_file_pages(self.stored)
        return result

    def use_original(self, weight: nn.Parameter) -> None:
        self._exact = self.stored.to(self._scales.device).to(self._form[2], copy=True)
        drop_file_pages(self.stored)
        if not is_partitioned(weight):
            weight.data = weight.data.new_empty(0, 0)


class EightBit(Transform):
    def __init__(self, enabled: bool, loaded: LoadedModel, adapters: Adapters) -> None:
        self._enabled, self._loaded, self._adapters = enabled, loaded, adapters
        self.layers: dict[str, StoredLayer] = {}
        self.odd_layers: list[str] = []  # whose sizes the rotation does not divide
        self.storages: dict[str, Int8Storage] = {}
        self.arithmetic: Int8Arithmetic | None = None

    def apply(self, model: Any) -> None:
        if not self._enabled:
            return
        if self._loaded.in_4bit:
            raise UserError("This model is stored in 4 bits already.", "Leave out --load_in_8bit.")
        for name, layer in quantizable_layers(model, self._adapters).items():
            if layer.in_features % BLOCK or layer.out_features % BLOCK:
                self.odd_layers.append(name)
            else:
                self.layers[name] = layer

    def place(self, placement: Placement) -> Iterator[nn.Parameter]:
        for name, layer in self.layers.items():
            self.arithmetic = self.arithmetic or Int8Arithmetic(placement.dtype, placement.device)
            layer.storage = self.storages[name] = Int8Storage(layer, self.arithmetic, placement)
            if placement.partition:
                placement.partition(layer.weight)
            yield layer.weight

    @contextmanager
    def inputs_unquantized(self) -> Iterator[None]:
        """For the start-up comparison, whose differences in rounding would grow to a step of int8."""
        if self.arithmetic:
            self.arithmetic.quantizes_inputs = False
        try:
            yield
        finally:
            if self.arithmetic:
                self.arithmetic.quantizes_inputs = True
