"""Run adapted layers that read the same input, such as the query, key and value, as one operation."""

from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lora import LinearLayer_LoRA, adapted_linears

_FAMILIES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@dataclass
class _Siblings:
    layers: list[LinearLayer_LoRA]
    waiting: dict[LinearLayer_LoRA, tuple[Tensor, Tensor]] = field(default_factory=dict)  # input and output


def _forward(layer: Any, x: Tensor) -> Tensor:
    """The first to be called computes for all. The others collect, if their input is the same tensor."""
    # With dropout, each layer needs a mask of its own.
    if torch.compiler.is_compiling() or layer.lora_dropout.p or layer.fuse_lora:
        return LinearLayer_LoRA.forward(layer, x)
    siblings: _Siblings = layer.siblings
    if layer not in siblings.waiting or siblings.waiting[layer][0] is not x:
        outputs = adapted_linears(siblings.layers, x)
        siblings.waiting = {sibling: (x, out) for sibling, out in zip(siblings.layers, outputs, strict=True)}
    return siblings.waiting.pop(layer)[1]


def join_siblings(model: nn.Module) -> None:
    for module in model.modules():
        for names in _FAMILIES:
            children = (getattr(module, name, None) for name in names)
            layers: list[Any] = [child for child in children if type(child) is LinearLayer_LoRA]
            kinds = {(layer.lora_right_weight.shape, layer.lora_scaling) for layer in layers}
            if len(layers) > 1 and len(kinds) == 1:
                siblings = _Siblings(layers)
                for layer in layers:
                    # A method, since torch.compile would compile a closure anew for each block.
                    layer.siblings, layer.forward = siblings, MethodType(_forward, layer)
