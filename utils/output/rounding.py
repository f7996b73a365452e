"""Stochastic rounding, which keeps an update that is smaller than the gap between two 16-bit numbers."""

import zlib

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 2**20


def round_stochastically(values: Tensor, dtype: torch.dtype, seed: str) -> Tensor:
    """To one of the two neighbours in `dtype`, so that the expectation is exact. Returns it on the CPU.

    A value that `dtype` can hold stays as it is.
    """
    if dtype.itemsize != 2 or dtype == values.dtype:
        return values.to("cpu", dtype, memory_format=torch.contiguous_format, copy=True)
    generator = torch.Generator(values.device).manual_seed(zlib.crc32(seed.encode()))
    rounded = torch.empty(values.shape, dtype=dtype)
    chunks = (tensor.reshape(-1).split(_CHUNK_ELEMENTS) for tensor in (values, rounded))
    for exact, out in zip(*chunks, strict=True):
        nearest = exact.to(dtype)
        remainder = exact.float() - nearest
        other = torch.nextafter(nearest, torch.full_like(remainder, torch.inf).copysign_(remainder).to(dtype))
        chance = remainder.div_(other.float() - nearest)
        draws = torch.rand(exact.shape, generator=generator, device=exact.device)
        out.copy_(torch.where(draws < chance, other, nearest))
    return rounded
