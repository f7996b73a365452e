"""From a failure on a GPU to its likeliest cause and the cure."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from utils.errors import UserError, error_chain
from utils.machine.hardware import standing_cuda_error
from utils.machine.libraries import (
    TOOLKIT_LIBRARY,
    are_mixed,
    as_command,
    clean_search_path,
    loaded_cublas,
    wheel_folders,
)
from utils.machine.report import GIB, Report

INSTALL_PAGE = "https://pytorch.org/get-started/locally/"
USE_THE_CPU = 'To train on the CPU instead, put CUDA_VISIBLE_DEVICES="" before the command.'
_PIP = f"{shlex.quote(sys.executable)} -m pip install --force-reinstall"
_LIST_PROCESSES = "nvidia-smi --query-compute-apps=pid,name,used_memory --format=csv"
_FIND_A_CARD = f"See which with `{_LIST_PROCESSES}`, or choose another card with CUDA_VISIBLE_DEVICES."
_CUDA_ERROR = re.compile(
    r"CUDA (driver |runtime )?error|CU(BLAS|DNN)_STATUS_|NCCL (error|communicator)|nccl\w+Error|"
    r"Triton Error \[CUDA\]|WorkNCCL|NVIDIA driver|No CUDA GPUs|cudaGetDeviceCount"
)
# In full, because torch's advice under every CUDA error speaks of "device-side assertions".
_ASSERT = "device-side assert triggered"
# Expandable segments use the driver's virtual memory calls, and NVML. vGPUs and Jetsons lack some of them.
_SEGMENTS_ERROR = re.compile(r"CUDA driver error|operation not supported|NVML_SUCCESS")
_NO_MEMORY = re.compile(r"out of memory|STATUS_ALLOC_FAILED")


@dataclass(frozen=True)
class Cause:
    problem: str
    cure: str
    certain: bool = False  # No other route could work, so none is worth trying.


# Errors whose text names the cause. The first match wins.
_KNOWN_ERRORS = {
    _ASSERT: Cause(
        "A kernel met an index out of range, usually a token id or a position beyond the model's tables.",
        "Check that the tokenizer belongs to this model and that --max_seq_len is within its positions. "
        "CUDA_LAUNCH_BLOCKING=1 before the command stops at the kernel itself.",
    ),
    r"busy or unavailable": Cause(
        "The card is in exclusive mode, and another process holds it.",
        _FIND_A_CARD,
        certain=True,
    ),
    r"driver / cuda driver combination|forward compatibility was attempted": Cause(
        "The driver's library does not match the driver in the kernel.",
        "Reboot if the driver was just updated. In a container, take CUDA's compat folder off "
        "LD_LIBRARY_PATH.",
    ),
    r"Found no NVIDIA driver|stub library|driver initialization failed|CUDA unknown error": Cause(
        "torch cannot reach the NVIDIA driver.",
        f"`nvidia-smi` must list the card: install or reload the driver, or give the container its GPUs. "
        f"{USE_THE_CPU}",
    ),
    r"No CUDA GPUs|no CUDA-capable device": Cause(
        "The driver offers this process no GPU.",
        f"Compare CUDA_VISIBLE_DEVICES with `nvidia-smi -L`; on a cluster, ask for a GPU. {USE_THE_CPU}",
    ),
    r"uncorrectable (ECC|NVLink)": Cause(
        "The card reports a hardware fault.",
        "Choose another card with CUDA_VISIBLE_DEVICES, and show `nvidia-smi -q -d ECC` to its owner.",
        certain=True,
    ),
    r"launch timed out": Cause(
        "The display's watchdog stopped a long kernel.",
        "Use a card that drives no display, or lower --max_tokens_per_micro_batch.",
    ),
    r"misaligned address": Cause(
        "A kernel was given an operand that is not aligned in memory.",
        "Try --zero_stage 0, where parameters are not slices of one buffer, and report this with the "
        "output of --check.",
    ),
    r"Duplicate GPU detected": Cause(
        "Two ranks are on the same GPU.", "Start one rank for each GPU in CUDA_VISIBLE_DEVICES."
    ),
    r"NCCL|nccl\w+Error": Cause(
        "The ranks lost touch: another rank failed first, or NCCL cannot use the link between them.",
        "Look for an earlier error from another rank. Otherwise put NCCL_DEBUG=INFO before the command; "
        "NCCL_P2P_DISABLE=1, NCCL_SOCKET_IFNAME, or a larger --shm-size for a container often help.",
    ),
}


def _install(report: Report, build: str) -> str:
    wanted = f"torch=={report.torch_version.partition('+')[0]}" if report.torch_version else "torch"
    return (
        f"torch built for {build}: `{_PIP} {shlex.quote(wanted)} --index-url URL`, "
        f"with the URL that {INSTALL_PAGE} gives for it."
    )


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def wheel_serves(capability: Sequence[int], architectures: Sequence[str]) -> bool:
    """Machine code (sm) runs on later cards of its generation; PTX (compute) on every later card."""
    card = tuple(capability)
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        if (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0]):
            return True
    return False


def _cpu_only_torch(report: Report) -> Cause | None:
    if report.gpu_build is not False:
        return None
    return Cause(
        f"This machine has a GPU, but torch {report.torch_version} is a CPU-only build.",
        f"Install {_install(report, 'CUDA')} {USE_THE_CPU}",
        certain=True,
    )


def _old_driver(report: Report) -> Cause | None:
    driver, wheel = report.driver_cuda, report.built_for_cuda
    # Within a major version, a newer toolkit runs on an older driver.
    behind = bool(driver and wheel and _major(driver) < _major(wheel))
    if not behind and not re.search(r"system is too old|driver version is insufficient", report.error):
        return None
    serves = f", which serves up to CUDA {driver}," if driver else ""
    build = f"CUDA {driver} or earlier" if driver else "the CUDA version that `nvidia-smi` shows"
    return Cause(
        f"The NVIDIA driver{serves} is too old for this torch, which is built for CUDA {wheel}.",
        f"Update the driver, or install {_install(report, build)}",
        certain=behind,
    )


def _missing_architecture(report: Report) -> Cause | None:
    known = bool(report.built_for_cuda and report.capability and report.architectures)
    missing = known and not wheel_serves(report.capability, report.architectures)
    if not missing and "no kernel image" not in report.error:
        return None
    problem = "This torch has no kernels for the card"
    build = "a CUDA version that supports the card"
    if known:
        capability = ".".join(map(str, report.capability))
        problem += f" (compute capability {capability}); it has {' '.join(report.architectures)}"
        # Builds after CUDA 12.6 dropped the P100 and then the V100; 12.8 brought the RTX 50 series.
        if report.capability < (7, 5):
            build = "CUDA 12.6"
        elif report.capability >= (10, 0):
            build = "CUDA 12.8 or later"
    return Cause(f"{problem}.", f"Install {_install(report, build)}", certain=True)


def _full_card(report: Report) -> Cause | None:
    nearly_full = report.taken_by_others and (report.free_bytes or 0) < GIB
    # After a device assert, cuBLAS can report any status, a failed allocation too.
    if _ASSERT in report.error or not (nearly_full or _NO_MEMORY.search(report.error)):
        return None
    if report.taken_by_others or (report.stage == "start" and report.free_bytes is None):
        return Cause(f"Other processes have filled the card: {report.memory}.", _FIND_A_CARD, certain=True)
    if report.free_bytes is None:
        return Cause(
            "The card ran out of the memory that CUDA's own libraries need.",
            f"Leave them more with a lower --memory_limit_gb, and look for other users: `{_LIST_PROCESSES}`.",
        )
    if "out of memory" in report.error:
        return Cause(
            f"One layer of this model did not fit on the card, where {report.memory}.",
            f"Use a smaller model or a larger card, if no other process uses this one: `{_LIST_PROCESSES}`.",
            certain=True,
        )
    return None


def _named_by_the_error(report: Report) -> Cause | None:
    return next((cause for sign, cause in _KNOWN_ERRORS.items() if re.search(sign, report.error)), None)


def points_to_expandable_segments(report: Report) -> bool:
    return _SEGMENTS_ERROR.search(report.error) is not None


def mixed_libraries(report: Report) -> str:
    return f"cuBLAS is loaded from different installs: {', '.join(report.libraries)}."


def likeliest_cause(report: Report, clean_path: Mapping[str, str]) -> Cause | None:
    """`clean_path` holds the changes to the library path that are still worth suggesting."""
    for rule in (_cpu_only_torch, _old_driver, _missing_architecture, _full_card, _named_by_the_error):
        if cause := rule(report):
            return cause
    reinstall = f"Reinstall torch with its CUDA libraries: `{_PIP} torch`."
    cure = f"Run `{as_command(clean_path)}` and start again." if clean_path else reinstall
    if are_mixed(report.libraries):
        return Cause(mixed_libraries(report), cure)
    if TOOLKIT_LIBRARY.search(report.error):
        return Cause("A CUDA library is missing, or comes from another install than torch's.", cure)
    return None


def headline(error: str) -> str:
    """torch follows a CUDA error with several lines of general advice."""
    lines = error.strip().splitlines() or [""]
    return next((line for line in lines if _CUDA_ERROR.search(line)), lines[0]).strip()[:300]


def describe_failure(report: Report) -> str:
    doing = {
        "import": "while importing torch",
        "start": "while starting CUDA",
    }.get(report.stage, f"at the {report.dtype} matmul {report.matmul}")
    return f"{report.name or 'The GPU'} failed its check {doing}: {headline(report.error)}"


def explain_failed_probe(report: Report, tried: Sequence[str], may_try_dtypes: bool) -> UserError:
    cause = likeliest_cause(report, {}) or Cause(
        "The likeliest cause is a fault of the driver, the card or the torch install.",
        ("Try --dtype auto. " if may_try_dtypes else "")
        + f"Look for Xid errors with `dmesg`, reinstall torch with `{_PIP} torch`, "
        "then try another driver or card.",
    )
    lines = [describe_failure(report), cause.problem]
    if tried:
        lines.append(f"It also fails with: {'; '.join(tried)}.")
    return UserError("\n".join(lines), cause.cure)


def explain_failed_run(report: Report, clean_path: Mapping[str, str]) -> UserError:
    first = f"Run `{as_command(clean_path)}` and start again. If it recurs, put" if clean_path else "Put"
    cause = likeliest_cause(report, clean_path) or Cause(
        "The likeliest cause is another install's CUDA libraries on the library path."
        if clean_path
        else "The likeliest causes are a nearly full card, and a fault of cuBLASLt, the driver or the card.",
        f"{first} DISABLE_ADDMM_CUDA_LT=1 before the command, then try a lower --memory_limit_gb. "
        "Report it with the output of --check.",
    )
    return UserError(f"The GPU failed: {headline(report.error)}\n{cause.problem}", cause.cure)


def is_library_failure(error: BaseException) -> bool:
    """Whether torch could not be imported because of a CUDA library."""
    return isinstance(error, ImportError | OSError) and TOOLKIT_LIBRARY.search(str(error)) is not None


def explain_cuda_error(error: BaseException) -> UserError | None:
    """The diagnosis of an error in mid-run, or None if CUDA, cuBLAS and NCCL had no part in it."""
    if isinstance(error, UserError) or not isinstance(error, Exception):
        return None
    # After the first CUDA error every call fails, clean-up included, so the earliest is the one that tells.
    for link in reversed(error_chain(error)):
        if is_library_failure(link) or (not isinstance(link, UserError) and _CUDA_ERROR.search(str(link))):
            version = getattr(sys.modules.get("torch"), "version", None)
            report = Report(
                stage="matmuls",
                error=f"{link}\n{standing_cuda_error()}",
                torch_version=getattr(version, "__version__", ""),
                built_for_cuda=getattr(version, "cuda", None),
                libraries=loaded_cublas(),
            )
            return explain_failed_run(report, clean_search_path(os.environ, wheel_folders()))
    return None
