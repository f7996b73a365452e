"""What can be known about the processors without starting CUDA. Imports torch only inside functions."""

import platform
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

_DEVICE_FILES = ("dev/nvidia[0-9]*", "dev/nvgpu", "usr/lib/wsl/lib/libcuda.so*")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


def gpus_are_hidden(environment: Mapping[str, str]) -> bool:
    return environment.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1")


def gpu_is_evident(root: Path = Path("/")) -> bool:
    if any(any(root.glob(pattern)) for pattern in _DEVICE_FILES):
        return True
    # A server makes the device files on first use. A container without GPUs sees the host's /proc too,
    # but has no nvidia-smi.
    return any(root.glob("proc/driver/nvidia/gpus/*")) and shutil.which("nvidia-smi") is not None


def card_is_installed(root: Path = Path("/")) -> bool:
    """Whether the PCI bus has an NVIDIA card, with or without a driver for it."""
    try:
        return any(
            (device / "vendor").read_text().strip() == _NVIDIA_VENDOR
            and (device / "class").read_text().startswith(_DISPLAY_CLASS)
            for device in root.glob("sys/bus/pci/devices/*")
        )
    except OSError:
        return False


def torch_counts_a_gpu() -> bool:
    """The slower second opinion, for GPUs that leave none of the usual traces. Makes no CUDA context."""
    import torch

    return torch.cuda.device_count() > 0


def standing_cuda_error() -> str:
    """The error that broke this process's context, if any. cuBLAS reports it only as a status of its own."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.current_stream().query()  # Unlike synchronizing, this cannot hang.
    except RuntimeError as error:
        return str(error)
    return ""


def cpu_name() -> str:
    import torch

    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine()).strip()


def cpu_has_native_bf16() -> bool:
    import torch

    capabilities = torch.cpu.get_capabilities()
    has_instructions = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    # torch reaches these instructions through oneDNN.
    return has_instructions and torch.backends.mkldnn.is_available()
