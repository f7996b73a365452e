"""The machine and the software on it, in lines fit for a public bug report."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from importlib import metadata

from utils.machine import hardware
from utils.machine.libraries import are_mixed, loaded_cublas

_PACKAGES = ("torch", "deepspeed", "transformers", "datasets", "tokenizers", "huggingface_hub", "triton")
# Only these values are shown. Any other variable could hold a secret.
_SHOWN_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_HOME",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "DISABLE_ADDMM_CUDA_LT",
    "CUBLAS_WORKSPACE_CONFIG",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "OMP_NUM_THREADS",
    "HF_HUB_OFFLINE",
)
_NAMED_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT", "HTTPS_PROXY", "https_proxy", "SSL_CERT_FILE")
_GPU_QUERY = "--query-gpu=index,name,memory.free,memory.total,driver_version"


def _system() -> list[str]:
    return [f"{platform.platform()}, Python {platform.python_version()}"]


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _packages() -> list[str]:
    return [", ".join(f"{package} {_version(package)}" for package in _PACKAGES)]


def _torch_build() -> list[str]:
    import torch

    if torch.version.cuda:
        # get_arch_list() would start the driver, and says nothing if that is what is broken.
        build = f"CUDA {torch.version.cuda}, kernels for {torch._C._cuda_getArchFlags()}"
    else:
        build = f"ROCm {torch.version.hip}" if torch.version.hip else "CPU only"
    return [f"{torch.__version__}, {build}"]


def _cpu() -> list[str]:
    bf16 = "native" if hardware.cpu_has_native_bf16() else "no native"
    return [f"{hardware.cpu_name()}, {os.cpu_count()} threads, {bf16} bf16"]


def _gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        present = hardware.gpu_is_evident() or hardware.card_is_installed()
        return ["an NVIDIA card is installed, but nvidia-smi is not" if present else "none found"]
    answer = subprocess.run(
        ["nvidia-smi", _GPU_QUERY, "--format=csv,noheader"], capture_output=True, text=True, timeout=10
    )
    if answer.returncode:
        return [f"nvidia-smi failed: {' '.join((answer.stdout + answer.stderr).split())}"]
    cards = (line.split(", ") for line in answer.stdout.strip().splitlines())
    return [f"{i} {name}, {free} of {total} free, driver {driver}" for i, name, free, total, driver in cards]


def _cublas() -> list[str]:
    libraries = loaded_cublas()
    return [*libraries, "these come from different installs"] if are_mixed(libraries) else [*libraries]


def _tools() -> list[str]:
    found = [tool for tool in ("c++", "ninja", "nvcc") if shutil.which(tool)]
    return [f"{', '.join(found) or 'none'} (training needs none)"]


def _variables() -> list[str]:
    shown = [f"{name}={os.environ[name]!r}" for name in _SHOWN_VARIABLES if name in os.environ]
    return shown + [f"{name} is set" for name in _NAMED_VARIABLES if name in os.environ]


# cuBLAS comes after torch, whose import loads it.
_SECTIONS: dict[str, Callable[[], list[str]]] = {
    "System": _system,
    "Packages": _packages,
    "torch build": _torch_build,
    "CPU": _cpu,
    "GPU": _gpus,
    "cuBLAS": _cublas,
    "Compilers": _tools,
    "Variable": _variables,
}


def describe_environment() -> list[str]:
    lines = []
    for title, describe in _SECTIONS.items():
        try:
            lines += [f"{title}: {line}" for line in describe()]
        except Exception as error:  # A broken machine is the one that most needs describing.
            lines.append(f"{title}: unknown ({type(error).__name__}: {' '.join(str(error).split())})")
    # The home folder's name is usually the user's.
    home = os.path.expanduser("~").rstrip("/")  # noqa: PTH111  # Path.home() raises where there is none.
    return [re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", line) if home else line for line in lines]
