"""How this process gets memory from the system, and gives it back."""

import atexit
import ctypes
import gc
import math
import mmap
import os
import platform
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4
KERNELS_CACHED, KERNELS_FOR_EXPERTS = 128, 512
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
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
    for cache_size in _KERNEL_CACHES:
        os.environ.setdefault(cache_size, str(KERNELS_CACHED))


@contextmanager
def importing_libraries() -> Iterator[None]:
    """The garbage collector never walks what is imported inside, which saves seconds, at exit too."""
    # Triton's bindings then print that they have leaked. Registered first, this follows the libraries' own
    # exit handlers, and so hides nothing of theirs.
    atexit.register(lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 2))
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def cache_kernels_for_experts() -> None:
    """They go through some hundreds in every layer. Call this before the first of torch's CPU kernels."""
    for cache_size in _KERNEL_CACHES:
        if os.environ.get(cache_size) == str(KERNELS_CACHED):
            os.environ[cache_size] = str(KERNELS_FOR_EXPERTS)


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
    process, checked, most = psutil.Process(), time.monotonic(), 1.1 * planned_bytes

    def trim_if_over(*_: Any) -> None:
        nonlocal checked, most
        if time.monotonic() - checked > _SECONDS_BETWEEN_CHECKS:
            if process.memory_info().rss > most:
                trim_heap()
                # The pages are faulted in again, which is slow. So a heap that keeps needing more gets it.
                most = min(max(1.01 * most, 1.08 * process.memory_info().rss), 0.85 * limit_bytes)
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


def _drop_pages(start: int, end: int) -> None:
    start, end = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE, end // mmap.PAGESIZE * mmap.PAGESIZE
    if (libc := _glibc()) and end > start:
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def drop_file_pages(tensor: Any) -> None:
    """Stop counting a tensor that maps a file as resident. Reading it again would fetch it again."""
    if tensor.nbytes >= mmap.PAGESIZE and tensor.is_contiguous() and _file_map_of(tensor):
        _drop_pages(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


def drop_pages_between(tensors: Iterable[Any]) -> None:
    """The same for all else in the files that these map, such as the parts that experts were fused from."""
    used: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for tensor in tensors:
        if bounds := _file_map_of(tensor):
            start = tensor.untyped_storage().data_ptr() if not tensor.is_contiguous() else tensor.data_ptr()
            size = tensor.nbytes if tensor.is_contiguous() else tensor.untyped_storage().nbytes()
            used.setdefault(bounds, []).append((start, start + size))
    for (reached, high), spans in used.items():
        for start, end in [*sorted(spans), (high, high)]:
            _drop_pages(reached, start)
            reached = max(reached, end)


def _file_map_of(tensor: Any) -> tuple[int, int] | None:
    def bounds(name: str) -> tuple[int, int]:
        low, high = (int(bound, 16) for bound in name.split("-"))
        return low, high

    def holds(name: str) -> bool:
        low, high = bounds(name)
        return low <= tensor.data_ptr() < high and (_FILE_MAPS / name).is_symlink()

    if tensor.untyped_storage().resizable():  # it owns its memory
        return None
    # Listing them all is slow, and the next tensor is usually in the same file.
    if not any(map(holds, _last_file_map)):
        _last_file_map[:] = filter(holds, (entry.name for entry in _FILE_MAPS.glob("*")))
    return bounds(_last_file_map[0]) if _last_file_map else None
