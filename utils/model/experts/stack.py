"""One projection of all the experts of a layer: its weight, how that is stored, and its adapters."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lora import WeightStorage, operand
from utils.cpu.prepack import PrepackedStorage

ADAPTER_SUFFIX = "_lora"


class StackStorage:
    """A plain [experts, rows, columns] tensor. As with `WeightStorage`, a subclass keeps another form."""

    has_whole = True  # whether `whole` may be called

    def __init__(self, fan_in_fan_out: bool) -> None:
        self.fan_in_fan_out, self._matrix = fan_in_fan_out, WeightStorage(fan_in_fan_out)

    def addmm(self, start: Tensor | None, x: Tensor, weight: Tensor, expert: int, backward: bool) -> Tensor:
        """start + x times one expert's matrix, from inputs to outputs or else `backward`."""
        return self._matrix.addmm(start, x, weight[expert], backward)

    def whole(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """As the model's own module would hold it."""
        return operand(weight, dtype)


class PrepackedStack(StackStorage):
    has_whole = False

    def __init__(self, weight: Tensor, dtype: torch.dtype, fan_in_fan_out: bool, backward: bool) -> None:
        super().__init__(fan_in_fan_out)
        self._experts = [PrepackedStorage(matrix, dtype, fan_in_fan_out, backward) for matrix in weight.data]

    def addmm(self, start: Tensor | None, x: Tensor, weight: Tensor, expert: int, backward: bool) -> Tensor:
        return self._experts[expert].addmm(start, x, weight, backward)


class ExpertAdapters(nn.Module):
    """A is [experts, in, rank] and B is [experts, rank, out], named and drawn as in `LinearLayer_LoRA`."""

    def __init__(self, stack: "ExpertStack", rank: int, alpha: float, dropout: float) -> None:
        super().__init__()
        device, self.in_features = stack.weight.device, stack.in_features
        lora_a = torch.empty(stack.experts, stack.in_features, rank, device=device)
        self.lora_right_weight = nn.Parameter(lora_a.uniform_(-1 / math.sqrt(rank), 1 / math.sqrt(rank)))
        self.lora_left_weight = nn.Parameter(lora_a.new_zeros(stack.experts, rank, stack.out_features))
        self.lora_scaling, self.dropout = alpha / rank, dropout

    def adapter_parameters(self) -> tuple[nn.Parameter, nn.Parameter]:
        """A and B."""
        return self.lora_right_weight, self.lora_left_weight


class ExpertStack:
    """The weight stays a parameter of the model's own module, under its own name."""

    def __init__(self, module: Any, name: str, fan_in_fan_out: bool) -> None:
        self.module, self.name, self.storage = module, name, StackStorage(fan_in_fan_out)
        self.experts, rows, columns = self.weight.shape
        self.in_features, self.out_features = (rows, columns) if fan_in_fan_out else (columns, rows)

    @property
    def weight(self) -> nn.Parameter:
        return getattr(self.module, self.name)

    @property
    def bias(self) -> nn.Parameter | None:
        return getattr(self.module, f"{self.name}_bias", None)

    @property
    def adapters(self) -> ExpertAdapters | None:
        return getattr(self.module, self.name + ADAPTER_SUFFIX, None)

    @property
    def factors(self) -> tuple[nn.Parameter, ...]:
        """A and B, if it has adapters."""
        return self.adapters.adapter_parameters() if self.adapters else ()

    def add_adapters(self, rank: int, alpha: float, dropout: float) -> ExpertAdapters:
        adapters = ExpertAdapters(self, rank, alpha, dropout).train(self.module.training)
        self.module.add_module(self.name + ADAPTER_SUFFIX, adapters)
        return adapters

    @torch.no_grad()
    def merged_weight(self, base: Tensor) -> Tensor:
        """`base` with the adapters added, in fp32."""
        assert self.adapters
        weight = base.to(torch.float32, copy=True)
        lora_a, lora_b = (factor.to(weight) for factor in self.factors)
        factors = (lora_a, lora_b) if self.storage.fan_in_fan_out else (lora_b.mT, lora_a.mT)
        return weight.baddbmm_(*factors, alpha=self.adapters.lora_scaling)
