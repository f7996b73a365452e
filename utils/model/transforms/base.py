"""What a transform is, and the things that it hands to the rest of a run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Placement:
    """Where the weights go, and in which form."""

    dtype: torch.dtype
    device: torch.device
    partition: Callable[[nn.Parameter], None] | None = None  # under ZeRO-3
    prepack: bool = False
    host_embeddings: bool = False
    trainable_dtype: torch.dtype = torch.float32  # `dtype`, where ZeRO holds the fp32 master weights
    backward: bool = True  # whether there will be a backward pass


@dataclass(frozen=True)
class Update:
    """How training changed one tensor of the base model."""

    name: str
    parameters: Sequence[Tensor]  # those that `apply` reads, which ZeRO-3 must gather first
    apply: Callable[[Tensor], Tensor]  # from the tensor's value so far to its new one
    first: bool = False  # it restates the base value, and so comes before what was learned


@dataclass
class PeftAdapter:
    """The contents of PEFT's two files, under the names that the modules have here."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    keeps_tensors: bool = True  # false on the ranks that only take part in gathering

    def add(self, name: str, tensor: Tensor) -> None:
        if self.keeps_tensors:
            self.tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()


class Transform:
    """One change to a model, which owns what it adds to the model and to the saved files."""

    def apply(self, model: Any) -> None:
        """Changes the modules. The weights are still whole and on the CPU, or on the meta device."""

    def place(self, placement: Placement) -> Iterable[nn.Parameter]:
        """Moves the weights whose storage it owns, and returns them. The others are moved as they are."""
        return ()

    def before_forward(self) -> None:
        """Brings up to date whatever it derives from parameters that train."""

    def release(self) -> None:
        """Frees what only training needed."""

    def updates(self) -> Iterator[Update]:
        """For the merged model."""
        return iter(())

    def add_to_adapter(self, adapter: PeftAdapter) -> None:
        """Every rank calls this, since ZeRO-3 may have to gather."""
