"""Runs each decoder block with gradient checkpointing or torch.compile, as the plan says at that moment."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from utils.model.blocks import find_blocks
from utils.model.transforms.base import Transform


def _compile(forward: Callable[..., Any]) -> Callable[..., Any]:
    # Dynamic floats would become CPU tensors, for whose sake Inductor spends a minute on C++.
    return torch._dynamo.config.patch(specialize_float=True)(torch.compile(forward, dynamic=True))


class BlockRunner(Transform):
    """Takes over each block's `forward`. Its settings may change between any two micro-batches."""

    def __init__(self) -> None:
        self.checkpointed = 0  # how many blocks, from the first, keep only their inputs
        self.compiled = False
        self.count = 0

    def apply(self, model: Any) -> None:
        blocks = find_blocks(model)[1]
        self.count = len(blocks)
        for index, block in enumerate(blocks):
            block.forward = self._runner(index, block.forward, MethodType(type(block).forward, block))

    def _runner(self, index: int, plain: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
        """What is compiled is the model's `own` code, since the compiler does its own fusing."""
        compiled: Callable[..., Any] | None = None

        def selects_rows(keywords: dict[str, Any]) -> bool:
            packing = keywords.get("packing") if index == self.count - 1 else None
            return packing is not None and packing.for_last_block is not packing

        def run(*arguments: Any, **keywords: Any) -> Any:
            nonlocal compiled
            if not torch.is_grad_enabled():
                return plain(*arguments, **keywords)
            forward = plain
            # The blocks share one compilation. A first block whose input is frozen would need its own,
            # and so would a last block that computes the scored rows only.
            if self.compiled and arguments and arguments[0].requires_grad and not selects_rows(keywords):
                forward = compiled = compiled or _compile(own)
            if index < self.checkpointed:
                return checkpoint(forward, *arguments, use_reentrant=False, **keywords)
            return forward(*arguments, **keywords)

        return run
