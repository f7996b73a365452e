"""How this process gets memory from the system, and gives it back."""

import ctypes
import gc
import math
import mmap
import os
import platform
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4
_OVERSHOOT = 1.3  # by which the heap may outgrow the plan between two checks
_SECONDS_BETWEEN_CHECKS = 0.02
_FILE_MAPS = Path("/proc/self/map_files")
_last_file_map: list[str] = []
_spare_maps: dict[int, list[mmap.mmap]] | None = None  # by size, while freed memory is kept


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure_host_allocator() -> None:
    """Call this before torch is imported."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors on the host
    # Each new shape leaves a CPU kernel in these caches, and a thousand of them pin gigabytes of heap.
    for cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache_size, "128")


def keep_freed_host_memory() -> None:
    """glibc unmaps each large block when it is freed, so every activation would fault its pages in anew."""
    global _spare_maps
    _spare_maps = {}
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_MXFAST, 0)  # small blocks kept aside would stop large free ones from merging


def return_freed_host_memory() -> None:
    """Slower, but the heap does not fragment: for loading, saving, and training close to the limit."""
    global _spare_maps
    _spare_maps = None
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)


def keep_within(planned_bytes: int, limit_bytes: int) -> Callable[..., None] | None:
    """Keeps freed memory if there is room. Returns what to call now and then, since such a heap fragments."""
    if _OVERSHOOT * planned_bytes > limit_bytes:
        return_freed_host_memory()
        return None
    keep_freed_host_memory()
    process, checked = psutil.Process(), time.monotonic()

    def trim_if_over(*_: Any) -> None:
        nonlocal checked
        if time.monotonic() - checked > _SECONDS_BETWEEN_CHECKS:
            if process.memory_info().rss > planned_bytes:
                trim_heap()
            checked = time.monotonic()

    return trim_if_over


def recycled_empty(shape: Sequence[int], dtype: Any, device: Any) -> Any:
    """`torch.empty` for a large tensor whose size recurs.

    In the heap, small tensors would cut up its place once it is freed, and the heap would grow for the next.
    """
    import torch

    size = math.prod(shape) * dtype.itemsize
    if _spare_maps is None or device.type != "cpu" or not size:
        return torch.empty(shape, dtype=dtype, device=device)
    spare = _spare_maps.setdefault(size, [])
    pages = spare.pop() if spare else _new_map(size)
    lease = memoryview(pages)
    weakref.finalize(lease, spare.append, pages)
    return torch.frombuffer(lease, dtype=dtype).resize_(shape)


def _new_map(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def release_freed_memory() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()


def trim_heap() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def drop_file_pages(tensor: Any) -> None:
    """Stop counting a tensor that maps a file as resident. Reading it again would fetch it again."""
    libc = _glibc()
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    is_borrowed = tensor.is_contiguous() and not tensor.untyped_storage().resizable()
    if libc and size > 0 and is_borrowed and _maps_a_file(start):
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _maps_a_file(address: int) -> bool:
    def holds(name: str) -> bool:
        low, high = (int(bound, 16) for bound in name.split("-"))
        return low <= address < high and (_FILE_MAPS / name).is_symlink()

    # Listing them all is slow, and the next tensor is usually in the same file.
    if not any(map(holds, _last_file_map)):
        _last_file_map[:] = filter(holds, (entry.name for entry in _FILE_MAPS.glob("*")))
    return bool(_last_file_map)
