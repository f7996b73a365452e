"""Run adapted layers that read the same input, such as the query, key and value, as one operation."""

from functools import partial

import torch
from torch import Tensor, nn

from lora import LinearLayer_LoRA, adapted_linears, is_partitioned

_FAMILIES = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class _Siblings:
    """The first to be called computes for all. The others collect, if their input is the same tensor."""

    def __init__(self, layers: list[LinearLayer_LoRA]) -> None:
        self.layers = layers
        self.waiting: dict[LinearLayer_LoRA, tuple[Tensor, Tensor]] = {}

    def forward(self, layer: LinearLayer_LoRA, x: Tensor) -> Tensor:
        # ZeRO-3 has gathered only the layer that was called, and each layer needs its own dropout.
        apart = is_partitioned(layer.weight) or layer.lora_dropout.p or layer.fuse_lora
        if apart or torch.compiler.is_compiling():
            return LinearLayer_LoRA.forward(layer, x)
        if layer not in self.waiting or self.waiting[layer][0] is not x:
            outputs = adapted_linears(self.layers, x)
            self.waiting = {sibling: (x, out) for sibling, out in zip(self.layers, outputs, strict=True)}
        return self.waiting.pop(layer)[1]


def join_siblings(model: nn.Module) -> None:
    for module in model.modules():
        for names in _FAMILIES:
            children = (getattr(module, name, None) for name in names)
            layers = [child for child in children if type(child) is LinearLayer_LoRA]
            kinds = {(layer.lora_right_weight.shape, layer.lora_scaling) for layer in layers}
            if len(layers) > 1 and len(kinds) == 1:
                siblings = _Siblings(layers)
                for layer in layers:
                    layer.forward = partial(siblings.forward, layer)  # type: ignore[method-assign]
