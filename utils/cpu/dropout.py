"""Faster dropout for the CPU, where torch draws each element's fate singly, on one thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_LEVELS = 2**16
_torch_dropout = F.dropout


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return keep.to(x.dtype).mul_(x).mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0].to(grad.dtype).mul_(grad).mul_(ctx.scale), None, None


def cpu_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Cuts four decisions from each 64-bit draw, so `p` is met to within 1/65,536."""
    dropped_levels = round(p * _LEVELS)
    if not (training and input.is_cpu and 0 < dropped_levels < _LEVELS) or torch.compiler.is_compiling():
        return _torch_dropout(input, p, training, inplace)
    # Seeded from torch's generator, which is what seeds and checkpointed blocks restore.
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-input.numel() // 4))
    keep = bits.view(np.uint16)[: input.numel()] >= dropped_levels
    return _Masked.apply(
        input, torch.from_numpy(keep.view(np.uint8)).view(input.shape), 1 / (1 - dropped_levels / _LEVELS)
    )


@contextmanager
def fast_cpu_dropout(device: torch.device) -> Iterator[None]:
    """Models call `F.dropout` directly, so there is no module to replace instead."""
    if device.type == "cpu":
        F.dropout = cpu_dropout
    try:
        yield
    finally:
        F.dropout = _torch_dropout
