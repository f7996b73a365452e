"""Runs torch code for its memory alone: large tensors get addresses, but are never computed or touched.

Unlike the meta device, this takes the CPU's own branches, and small tensors keep their values.
"""

import mmap
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_LARGE_ELEMENTS = 2**16
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # or the kernel would refuse more than it has
_INDICES = (torch.int32, torch.int64)
_NEVER = sys.maxsize


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")

    def hollow(self) -> Tensor:
        """It reads as zeros."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        size = (1 if 0 in self.shape else last + 1) * self.dtype.itemsize
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=self.dtype).set_(storage, 0, self.shape, self.stride)


def hollow_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return _Layout.of(torch.empty(tensor.shape, dtype=dtype, device="meta")).hollow()


def _tensors(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from _tensors(value)


def _described(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    # With its type, since 1 and 1.0 are the same key, and promote differently.
    return _Layout.of(value) if isinstance(value, Tensor) else (type(value), value)


def _on_meta(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_meta(part) for part in value]
    if isinstance(value, torch.device):
        return torch.device("meta")
    return _Layout.of(value).meta() if isinstance(value, Tensor) else value


def _hollow_results(operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """The layouts of the results, or None if they are to be computed: if small, views or indices."""
    given = _on_meta(arguments)
    try:
        if operator.name() == "mkldnn::_linear_pointwise.binary":  # it has no meta kernel
            results = torch.empty_like(given[1])
        else:
            results = operator(*given, **{name: _on_meta(value) for name, value in keywords.items()})
    except Exception:  # it depends on values
        return None
    inputs, outputs = list(_tensors(given)), list(_tensors(results))
    storages = {id(storage): storage for storage in map(Tensor.untyped_storage, inputs)}
    if not outputs or any(x.dtype in _INDICES or id(x.untyped_storage()) in storages for x in outputs):
        return None
    if max(x.numel() for x in inputs + outputs) < _LARGE_ELEMENTS:
        return None
    if isinstance(results, Tensor):
        return _Layout.of(results)
    return type(results)(None if x is None else _Layout.of(x) for x in results)


class Allocations(TorchDispatchMode):
    """Notes when each tensor that is made inside it comes and goes. The clock counts those events."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0
        self._spans: list[list[int]] = []  # bytes, made, freed
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def compute(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return operator(*arguments, **keywords)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **kwargs or {})
        self._seen.update(x.untyped_storage() for x in _tensors(args) if x.layout == torch.strided)
        results = self.compute(func, args, kwargs or {})
        for storage in (x.untyped_storage() for x in _tensors(results) if x.layout == torch.strided):
            if storage not in self._seen:
                self._seen.add(storage)
                self._spans.append([storage.nbytes(), self._tick(), _NEVER])
                weakref.finalize(storage, self._free, self._spans[-1])
        return results

    def _tick(self) -> int:
        self.now += 1
        return self.now

    def _free(self, span: list[int]) -> None:
        span[2] = self._tick()

    def peak(self, start: int, end: int) -> int:
        """The most bytes that were held between two readings of the clock."""
        sizes, made, freed = np.array(self._spans).T
        changes = np.zeros(self.now + 2, dtype=np.int64)
        changes[made], changes[np.minimum(freed, self.now + 1)] = sizes, -sizes
        return int(changes.cumsum()[start : end + 1].max())

    def kept(self, start: int, end: int, past: int) -> int:
        """The bytes that were made between two readings, outlived a third, and have been freed since."""
        sizes, made, freed = np.array(self._spans).T
        return int(sizes[(start < made) & (made <= end) & (past < freed) & (freed < _NEVER)].sum())


_known_results: dict[Any, Any] = {}


class HollowAllocations(Allocations):
    def compute(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if operator._schema.is_mutable:
            target = next(_tensors([*keywords.values(), *arguments]))
            is_large = target.numel() >= _LARGE_ELEMENTS and target.dtype not in _INDICES
            is_arithmetic = len(operator._schema.returns) == 1 and torch.Tag.inplace_view not in operator.tags
            return target if is_large and is_arithmetic else operator(*arguments, **keywords)
        key = operator, _described(arguments), _described(list(keywords.items()))
        if key not in _known_results:
            _known_results[key] = _hollow_results(operator, arguments, keywords)
        if (layouts := _known_results[key]) is None:
            return operator(*arguments, **keywords)
        if isinstance(layouts, _Layout):
            return layouts.hollow()
        return type(layouts)(layout and layout.hollow() for layout in layouts)
