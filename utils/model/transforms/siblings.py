"""Run adapted layers that read the same input, such as the query, key and value, as one operation."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lora import LinearLayer_LoRA, lora_linears
from utils.model.transforms.base import Transform

_FAMILIES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@dataclass(frozen=True)
class _Sibling:
    """A layer's forward pass. The first sibling to be called computes for all, and the others collect."""

    layer: LinearLayer_LoRA
    layers: list[LinearLayer_LoRA]
    waiting: dict[LinearLayer_LoRA, tuple[Tensor, Tensor]] = field(repr=False)  # input and output; shared

    def __call__(self, x: Tensor) -> Tensor:
        layer, waiting = self.layer, self.waiting
        # With dropout, each layer needs a mask of its own.
        if torch.compiler.is_compiling() or layer.lora_dropout.p or layer.fuse_lora:
            return LinearLayer_LoRA.forward(layer, x)
        if layer not in waiting or waiting[layer][0] is not x:
            outputs = lora_linears(self.layers, x)
            waiting.update((sibling, (x, out)) for sibling, out in zip(self.layers, outputs, strict=True))
        return waiting.pop(layer)[1]


class JoinSiblings(Transform):
    def apply(self, model: Any) -> None:
        for module in model.modules():
            for names in _FAMILIES:
                children = (getattr(module, name, None) for name in names)
                layers: list[Any] = [child for child in children if type(child) is LinearLayer_LoRA]
                kinds = {(layer.adapter_parameters()[0].shape, layer.lora_scaling) for layer in layers}
                if len(layers) > 1 and len(kinds) == 1:
                    waiting: dict[LinearLayer_LoRA, tuple[Tensor, Tensor]] = {}
                    for layer in layers:
                        layer.forward = _Sibling(layer, layers, waiting)
