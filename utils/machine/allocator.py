"""The settings of torch's allocators."""

import os
import platform

from utils.cpu.heap import configure_host_allocator


def configure_torch_allocators() -> None:
    """Call this before torch is imported."""
    # Micro-batches vary in size, which would fragment the GPU's fixed segments. Under WSL, some drivers
    # fail every allocation with this setting (pytorch#192330).
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ and "microsoft" not in platform.release().lower():
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    configure_host_allocator()
