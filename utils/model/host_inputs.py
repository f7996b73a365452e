"""Keeps the inputs of checkpointed blocks in host memory. Each copy runs beside a block's arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from utils.machine.kernel_check import agrees

_PIECE_BYTES = 2**26  # torch rounds each pinned block up to a power of two


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).split(_PIECE_BYTES // tensor.itemsize)


class _Input:
    """It leaves the device when the next block begins, and starts back when that block's backward pass does.

    The device's copy is made and freed on the main stream, and only after that has waited for the other.
    """

    def __init__(self, tensor: Tensor, earlier: "_Input | None", stream: Any) -> None:
        self._earlier, self._stream, self._streams = earlier, stream, torch.get_device_module(tensor.device)
        self._like = tensor.shape, tensor.dtype, tensor.device
        self._on_device: Tensor | None = tensor.detach().contiguous()
        self._wait()
        if earlier:
            earlier._on_device = None
        with self._beside():
            self._on_host = [
                torch.empty_like(piece, device="cpu", pin_memory=piece.is_cuda).copy_(
                    piece, non_blocking=True
                )
                for piece in _pieces(self._on_device)
            ]

    def _wait(self) -> None:
        self._streams.current_stream().wait_stream(self._stream)

    def _beside(self) -> Any:
        self._stream.wait_stream(self._streams.current_stream())
        return self._streams.stream(self._stream)

    def _fetch(self) -> Tensor:
        if self._on_device is None:
            shape, dtype, device = self._like
            self._on_device = torch.empty(shape, dtype=dtype, device=device)
            with self._beside():
                for piece, held in zip(_pieces(self._on_device), self._on_host, strict=True):
                    piece.copy_(held, non_blocking=True)
        return self._on_device

    def take(self) -> Tensor:
        tensor, earlier = self._fetch(), self._earlier
        self._wait()
        self._on_device, self._on_host, self._earlier = None, [], None
        if earlier:
            earlier._fetch()
        return tensor


class HostInputs:
    def __init__(self, stream: Any = None) -> None:
        self._stream = stream
        self._last: _Input | None = None

    @contextmanager
    def holding(self, hidden: Tensor, is_first: bool) -> Iterator[None]:
        """Around the `checkpoint` of a block whose input is `hidden`."""
        self._stream = self._stream or _copy_stream(hidden.device)
        place = hidden.data_ptr(), hidden.shape  # the hooks outlive this, and must not hold the tensor

        def pack(tensor: Tensor) -> Tensor | _Input:
            if (tensor.data_ptr(), tensor.shape) != place:
                return tensor
            self._last = _Input(tensor, None if is_first else self._last, self._stream)
            return self._last

        def unpack(packed: Tensor | _Input) -> Tensor:
            return packed.take() if isinstance(packed, _Input) else packed

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield


@cache
def _copy_stream(device: torch.device) -> Any:
    """A stream of its own if that gives the right gradients, and else the main one."""
    streams = torch.get_device_module(device)
    stream = streams.Stream()

    def through_the_host(x: Tensor) -> Tensor:
        inputs = HostInputs(stream)
        for index in range(3):
            with inputs.holding(x, is_first=not index):
                x = checkpoint(torch.sin, x, use_reentrant=False)
        return x

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        is_right = agrees(
            "overlapped copy",
            through_the_host,
            lambda x: x.sin().sin().sin(),
            [(2**18,)],
            torch.float32,
            device,
        )
    return stream if is_right else streams.current_stream()
