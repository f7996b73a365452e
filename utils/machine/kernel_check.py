"""Whether a GPU kernel may be used: each is tried against plain torch first, and gives way if it fails."""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from utils.errors import first_line

log = logging.getLogger(__name__)

_triton_allowed = False


def allow_triton(allowed: bool) -> None:
    global _triton_allowed
    _triton_allowed = allowed


@cache
def _triton_starts() -> bool:
    try:
        import triton

        # Builds Triton's launcher, for which it needs a C compiler and Python's headers.
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        log.info("Not using the Triton kernels, so this run is slower: %s", first_line(error))
        return False
    return True


@cache
def generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def triton_serves(tensor: Tensor) -> bool:
    """Not under torch.compile, which fuses the plain path itself."""
    if not (_triton_allowed and tensor.is_cuda) or torch.compiler.is_compiling():
        return False
    return generation(tensor.device) >= 8 and _triton_starts()


def agrees(
    name: str,
    fast: Callable[..., Any],
    plain: Callable[..., Any],
    shapes: Sequence[Sequence[int]],
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    """Whether `fast` on the device gives the outputs and gradients that `plain` gives on the CPU in fp32."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(*shape, generator=generator).to(dtype) for shape in shapes]

    def results(function: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        leaves = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in inputs]
        found = function(*leaves)
        if isinstance(found, Tensor):
            found = (found, *torch.autograd.grad(found, leaves, found.detach()))
        return [tensor.detach().float().cpu() for tensor in found]

    try:
        # The hooks keep this apart from the bookkeeping of a checkpointed block around it.
        apart = torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda tensor: tensor)
        with torch.enable_grad(), torch.autocast(device.type, enabled=False), apart:
            pairs = zip(
                results(fast, device, dtype), results(plain, torch.device("cpu"), torch.float32), strict=True
            )
        tolerance = max(4 * torch.finfo(dtype).eps, 1e-3)
        if all((got - want).norm() <= tolerance * want.norm() for got, want in pairs):
            return True
        reason = "its results differ from the plain path's"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # cards and compilers have many ways to refuse
        reason = first_line(error)
    log.info("Not using the %s kernel: %s", name, reason)
    return False
