"""The settings of torch's allocator on a GPU."""

import os
import platform
import re
from collections.abc import Mapping

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*True")


def configure_gpu_allocator() -> None:
    """Call this before torch is imported."""
    # Micro-batches vary in size, which would fragment the GPU's fixed segments. Under WSL, some drivers
    # fail every allocation with this setting (pytorch#192330).
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ and "microsoft" not in platform.release().lower():
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")


def without_expandable_segments(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables to change, keeping the user's other options. Empty if the setting is off already."""
    return {
        name: _EXPANDABLE.sub("expandable_segments:False", environment[name])
        for name in _VARIABLES
        if _EXPANDABLE.search(environment.get(name, ""))
    }
