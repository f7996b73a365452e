"""Llama 4 scales a query by its place in the row. In a packed row, that must be its place in the example."""

from functools import partial
from typing import Any

import torch
from torch import nn

from utils.data.batching.packing import to_device
from utils.model.transforms.base import Transform


def _forward(attention: Any, *arguments: Any, **keywords: Any) -> Any:
    if (packing := keywords.get("packing")) is not None:
        if "query_scales" not in packing.cache:
            steps = torch.from_numpy((packing.positions + 1) // attention.floor_scale).float()
            packing.cache["query_scales"] = to_device(
                steps.log1p() * attention.attn_scale + 1, packing.device
            )
        keywords["query_scales"] = packing.cache["query_scales"]
    attention.attn_temperature_tuning = packing is None
    return type(attention).forward(attention, *arguments, **keywords)


class PackedQueryScales(Transform):
    def apply(self, model: nn.Module) -> None:
        for module in model.modules():
            if getattr(module, "attn_temperature_tuning", False) and not getattr(module, "use_rope", True):
                module.forward = partial(_forward, module)
