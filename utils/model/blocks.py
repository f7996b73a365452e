"""A model's decoder blocks: finding them, recomputing some, and compiling them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lora import full_shape
from utils.errors import UserError


def find_blocks(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """The list of modules that holds the most parameters, and its name."""
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise UserError(
            f"{type(model).__name__} has no list of decoder blocks.", "Choose a transformer decoder."
        )
    return max(lists, key=lambda entry: sum(full_shape(p).numel() for p in entry[1].parameters()))


def _compile(forward: Callable[..., Any]) -> Callable[..., Any]:
    # Dynamic floats would become CPU tensors, for whose sake Inductor spends a minute on C++.
    return torch._dynamo.config.patch(specialize_float=True)(torch.compile(forward, dynamic=True))


class BlockRunner:
    """Takes over each block's `forward`. Its settings may change between any two micro-batches."""

    def __init__(self, model: nn.Module) -> None:
        self.checkpointed = 0  # how many blocks, from the first, keep only their inputs
        self.compiled = False
        blocks = find_blocks(model)[1]
        self.count = len(blocks)
        for index, block in enumerate(blocks):
            block.forward = self._runner(index, block.forward)

    def _runner(self, index: int, plain: Callable[..., Any]) -> Callable[..., Any]:
        compiled: Callable[..., Any] | None = None

        def run(*arguments: Any, **keywords: Any) -> Any:
            nonlocal compiled
            if not torch.is_grad_enabled():
                return plain(*arguments, **keywords)
            forward = plain
            # The blocks share one compilation. A first block whose input is frozen would need its own.
            if self.compiled and arguments and arguments[0].requires_grad:
                forward = compiled = compiled or _compile(plain)
            if index < self.checkpointed:
                return checkpoint(forward, *arguments, use_reentrant=False, **keywords)
            return forward(*arguments, **keywords)

        return run
