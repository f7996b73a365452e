"""Runs each decoder block as the plan says at that moment: what it keeps and where, and whether compiled."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from types import MethodType
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from utils.model.blocks import find_blocks
from utils.model.host_inputs import HostInputs
from utils.model.recompute import recomputing
from utils.model.transforms.base import Transform


def _compile(forward: Callable[..., Any]) -> Callable[..., Any]:
    # Dynamic floats would become CPU tensors, for whose sake Inductor spends a minute on C++.
    return torch._dynamo.config.patch(specialize_float=True)(torch.compile(forward, dynamic=True))


class BlockRunner(Transform):
    """Takes over each block's `forward`. Its settings may change between any two micro-batches."""

    def __init__(self) -> None:
        self.checkpointed = 0  # how many blocks, from the first, keep only their inputs
        self.host_inputs = 0  # how many of those keep them in host memory
        self.recomputes = False  # norms and activations
        self.compiled = False
        self.between: Callable[..., None] | None = None  # called between blocks, in both passes
        self.count = 0
        self._on_host = HostInputs()

    def apply(self, model: Any) -> None:
        blocks = find_blocks(model)[1]
        self.count = len(blocks)
        for index, block in enumerate(blocks):
            block.forward = self._runner(index, block.forward, MethodType(type(block).forward, block))

    def _runner(self, index: int, plain: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
        """What is compiled is the model's `own` code, since the compiler does its own fusing."""
        compiled: Callable[..., Any] | None = None
        input_name = next(iter(inspect.signature(own).parameters))

        def selects_rows(keywords: dict[str, Any]) -> bool:
            packing = keywords.get("packing") if index == self.count - 1 else None
            return packing is not None and packing.for_last_block is not packing

        def run(*arguments: Any, **keywords: Any) -> Any:
            nonlocal compiled
            # A checkpoint saves only its positional arguments.
            arguments = arguments or (keywords.pop(input_name),)
            if self.between:
                self.between()
                if arguments[0].requires_grad:
                    arguments[0].register_hook(self.between)
            if not torch.is_grad_enabled():
                return plain(*arguments, **keywords)
            forward = plain
            if self.recomputes:
                forward = recomputing()(plain)
            # The blocks share one compilation. A first block whose input is frozen would need its own,
            # and so would a last block that computes the scored rows only.
            elif self.compiled and arguments[0].requires_grad and not selects_rows(keywords):
                forward = compiled = compiled or _compile(own)
            if index >= self.checkpointed:
                return forward(*arguments, **keywords)
            with (
                self._on_host.holding(arguments[0], not index) if index < self.host_inputs else nullcontext()
            ):
                return checkpoint(forward, *arguments, use_reentrant=False, **keywords)

        return run
