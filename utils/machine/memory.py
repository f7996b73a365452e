"""Readings of free and used memory."""

import resource
import sys
from pathlib import Path

import psutil
import torch

from utils.machine.report import GIB

# cuBLAS, NCCL and lazily loaded kernels take memory that torch does not see.
_OUTSIDE_TORCH_BYTES = GIB // 2


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def cgroup_headroom(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int | None:
    """The least that any enclosing control group has left. File cache yields on demand, so it is free."""
    layouts = {
        "": (root, "memory.max", "memory.current", ""),
        "memory": (root / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    }
    left = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller not in layouts:
            continue
        base, limit_file, usage_file, prefix = layouts[controller]
        for ancestor in (Path(group), *Path(group).parents):
            folder = base / ancestor.relative_to("/")
            if (folder / limit_file).exists() and (
                limit := (folder / limit_file).read_text().strip()
            ).isdigit():
                usage = _numbers(folder / "memory.stat")
                cache = usage.get(f"{prefix}inactive_file", 0) + usage.get(f"{prefix}active_file", 0)
                left.append(int(limit) - int((folder / usage_file).read_text()) + cache)
    return min(left, default=None)


def free_host_bytes() -> int:
    available, headroom = psutil.virtual_memory().available, cgroup_headroom()
    return available if headroom is None else min(available, headroom)


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def gpu_free_and_total(device: torch.device) -> tuple[int, int]:
    free, total = torch.cuda.mem_get_info(device)
    if torch.cuda.get_device_properties(device).is_integrated:
        # On unified memory (Jetson, DGX Spark) CUDA counts the page cache as used, but it yields on demand.
        free = max(free, min(total, free_host_bytes()))
    return free, total


def free_gpu_bytes(device: torch.device) -> int:
    return gpu_free_and_total(device)[0] + torch.cuda.memory_reserved(device) - _OUTSIDE_TORCH_BYTES


def cap_gpu_memory(device: torch.device, limit_bytes: int) -> None:
    total = torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / total), device)


def peak_bytes(device: torch.device) -> int:
    """What torch has reserved on a GPU, or what has been resident on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "linux":
        # getrusage would count the peak of the process that started this one.
        return _numbers(Path("/proc/self/status"))["VmHWM:"] * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
