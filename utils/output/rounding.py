"""Stochastic rounding, which keeps an update that is smaller than the gap between two 16-bit numbers."""

import zlib

import torch
from torch import Tensor

_CHUNK_ELEMENTS = {"cpu": 2**17, "cuda": 2**22}  # on a CPU, what stays in its cache
_EXPONENT_BITS = 0x7F800000


def round_stochastically(values: Tensor, dtype: torch.dtype, seed: str) -> Tensor:
    """To one of the two neighbours in `dtype`, so that the expectation is exact. Returns it on the CPU.

    A value that `dtype` can hold stays as it is.
    """
    if dtype.itemsize != 2 or dtype == values.dtype:
        return values.to("cpu", dtype, memory_format=torch.contiguous_format, copy=True)
    generator = torch.Generator(values.device).manual_seed(zlib.crc32(seed.encode()))
    size, limits = _CHUNK_ELEMENTS[values.device.type], torch.finfo(dtype)
    rounded = torch.empty(values.shape, dtype=dtype)
    chunks, outs = (tensor.reshape(-1).split(size) for tensor in (values, rounded))
    # Drawing is slow, so the chunks share their draws, each shifted by its own. Any two stay independent.
    draws, shifts = (
        torch.rand(count, generator=generator, device=values.device)
        for count in (len(chunks[0]), len(chunks))
    )
    for chunk, out, shift in zip(chunks, outs, shifts, strict=True):
        exact = chunk.float()
        power_of_two = (exact.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        gap = power_of_two.clamp_(limits.smallest_normal, limits.max).mul_(limits.eps)
        steps = exact / gap
        below = steps.floor()
        is_up = steps.sub_(below).nan_to_num_().sub_(draws[: len(exact)].add(shift).frac_()).ceil_()
        out.copy_(below.add_(is_up).mul_(gap))
    return rounded
