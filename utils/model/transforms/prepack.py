"""Gives the blocks' frozen weights oneDNN's layout, where the plan has room for that."""

from typing import Any

from torch import nn

from utils.cpu.prepack import PrepackedStorage
from utils.model.blocks import find_blocks
from utils.model.experts.stack import ExpertStack, PrepackedStack
from utils.model.transforms.base import Placement, Transform
from utils.model.transforms.eight_bit import EightBit
from utils.model.transforms.experts import GroupedExperts
from utils.model.transforms.fast_layers import StoredLayer, stored_layers
from utils.model.transforms.lora_groups import GroupLoraLayers
from utils.model.transforms.quantize import Quantize


class Prepack(Transform):
    def __init__(
        self, quantize: Quantize, eight_bit: EightBit, groups: GroupLoraLayers, experts: GroupedExperts
    ) -> None:
        self._quantize, self._groups, self._experts = quantize, groups, experts
        self._eight_bit = eight_bit
        self.stacks: list[ExpertStack] = []
        self.layers: list[StoredLayer] = []

    def apply(self, model: Any) -> None:
        quantized = {*self._quantize.layers.values(), *self._eight_bit.layers.values()}
        layers = stored_layers(find_blocks(model)[1]).values()
        self.layers = [layer for layer in layers if not layer.weight.requires_grad and layer not in quantized]
        # PEFT's file holds the whole module of a bias that trains, so that module needs its weights.
        self.stacks = [
            stack
            for name, stack in self._experts.stacks.items()
            if name not in self._quantize.stacks
            and not any(p.requires_grad for p in stack.module.parameters(recurse=False))
        ]

    def place(self, placement: Placement) -> list[nn.Parameter]:
        fused = set(self._groups.fused_layers)  # their groups have prepacked them together
        layers = [layer for layer in self.layers if placement.prepack and layer not in fused]
        dtype, backward = placement.dtype, placement.backward
        for layer in layers:
            layer.storage = PrepackedStorage(layer.weight, dtype, layer.storage.fan_in_fan_out, backward)
        for stack in self.stacks if placement.prepack else ():
            stack.storage = PrepackedStack(stack.weight, dtype, stack.storage.fan_in_fan_out, backward)
            # Experts are fused as they load, and so are no map of their file. The export reads that file.
            stack.weight.data = stack.weight.data.new_empty(0)
        return [layer.weight for layer in layers]

    def release(self) -> None:
        for layer in self.layers:
            if isinstance(layer.storage, PrepackedStorage):
                layer.storage = layer.storage.plain()
