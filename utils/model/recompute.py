"""Computes cheap activations again in the backward pass, in place of keeping them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states


@dataclass(frozen=True)
class _Recipe:
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    version: int  # of the result, which must not have been changed in place since


_recipes: WeakKeyDictionary[Any, _Recipe] | None = None  # by the result's storage, inside `recomputing`


def is_recomputing() -> bool:
    return _recipes is not None


def recomputable(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """The function's result. It must keep its arguments for its own backward pass, and not use autocast."""
    result = function(*arguments)
    if _recipes is not None and result.requires_grad:
        _recipes[result.untyped_storage()] = _Recipe(function, arguments, result._version)
    return result


def _keep(tensor: Tensor) -> Tensor:
    # An output would refer to itself through its graph. ZeRO-3 needs a parameter to stay the same object.
    return tensor if tensor.is_leaf else tensor.detach()


@contextmanager
def recomputing() -> Iterator[None]:
    """Whatever saves a `recomputable` result inside this saves its arguments instead."""
    global _recipes
    recipes: WeakKeyDictionary[Any, _Recipe] = WeakKeyDictionary()
    # Only the innermost hooks are called, so those of a checkpointed block around us are called from here.
    save, load = torch._C._autograd._top_saved_tensors_default_hooks(False) or (_keep, lambda kept: kept)

    def later(value: Any) -> Callable[[], Any]:
        if not isinstance(value, Tensor):
            return lambda: value
        saved = save(value)
        return lambda: load(saved)

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        recipe = recipes.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
        if recipe is None or recipe.version != tensor._version:
            return later(tensor)
        function, arguments = recipe.function, [later(argument) for argument in recipe.arguments]
        view = tensor.shape, tensor.stride(), tensor.storage_offset()

        def compute() -> Tensor:
            values = [argument() for argument in arguments]
            with torch.no_grad():
                return function(*values).as_strided(*view)

        return compute

    _recipes = recipes
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda compute: compute()):
            yield
    finally:
        _recipes = None
        recipes.clear()


class RandomState:
    """The generators as they are now, so that a backward pass can draw the forward pass's masks again."""

    def __init__(self, like: Tensor) -> None:
        self._host, (self._devices, self._states) = torch.get_rng_state(), get_device_states(like)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        with torch.random.fork_rng(self._devices):
            torch.set_rng_state(self._host)
            set_device_states(self._devices, self._states, device_type="cuda")
            yield
