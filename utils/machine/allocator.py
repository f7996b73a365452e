"""How this process gets memory from the system, and gives it back."""

import ctypes
import gc
import mmap
import os
import platform
from functools import cache
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def grow_gpu_segments() -> None:
    """Micro-batches vary in size, which fragments fixed segments. Call this before torch is imported."""
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")


def keep_freed_host_memory() -> None:
    """glibc unmaps each large block when it is freed, so every activation would fault its pages in anew."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    if libc := _glibc():
        libc.malloc_trim(0)


def drop_file_pages(tensor: Any) -> None:
    """Stop counting a tensor that maps a file as resident. Reading it again would fetch it again."""
    libc = _glibc()
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if libc and size > 2**18 and tensor.is_contiguous() and _maps_a_file(start):
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _maps_a_file(address: int) -> bool:
    with os.scandir("/proc/self/map_files") as entries:
        spans = ([int(bound, 16) for bound in entry.name.split("-")] for entry in entries)
        return any(low <= address < high for low, high in spans)
