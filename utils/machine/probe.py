"""The probe itself, run in a child process, because nothing repairs a CUDA context after an error.

It makes the device calls and reports; routes.py and diagnosis.py decide what the report means.
"""

import ctypes
import json
import math
import os
import queue
import resource
import sys
import threading
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from utils.machine.libraries import loaded_cublas
from utils.machine.memory import gpu_free_and_total
from utils.machine.ranks import gpu_index
from utils.machine.report import REPORT_MARK, MatmulShape

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Shares of a typical value. They allow for partial sums kept in 16 bits and for TF32; a fault is near 1.
TOLERANCES = {torch.bfloat16: 0.05, torch.float16: 0.01, torch.float32: 0.01}
SAMPLED_LINES = 64
FEWEST_ROWS = 16


def say(**facts: Any) -> None:
    print(f"\n{REPORT_MARK}{json.dumps(facts)}", flush=True)


def driver_cuda_version() -> str | None:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return f"{version.value // 1000}.{version.value % 1000 // 10}" if version.value else None


def open_gpu(local_rank: int) -> tuple[torch.device, bool, int]:
    """Start CUDA. Returns the device, whether it has native bf16, and its free bytes."""
    say(
        torch_version=str(torch.__version__),
        gpu_build=bool(torch.version.cuda or torch.version.hip),
        built_for_cuda=torch.version.cuda,
    )
    say(driver_cuda=driver_cuda_version())
    torch.cuda.init()
    say(gpu_count=torch.cuda.device_count(), architectures=torch.cuda.get_arch_list())
    index = gpu_index(local_rank, torch.cuda.device_count())
    card = torch.cuda.get_device_properties(index)
    say(name=card.name, capability=(card.major, card.minor))
    torch.cuda.set_device(index)
    free, total = gpu_free_and_total(torch.device("cuda", index))
    native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    say(free_bytes=free, total_bytes=total, native_bf16=native_bf16)
    return torch.device("cuda", index), native_bf16, free


def fit_rows(matmul: MatmulShape, item_bytes: int, free_bytes: int) -> MatmulShape:
    """Fewer rows where the real number would not fit: the memory plan will not use that many either."""
    spare_items = free_bytes // 2 // item_bytes - 2 * matmul.inputs * matmul.outputs
    rows = spare_items // (2 * (matmul.inputs + matmul.outputs)) // FEWEST_ROWS * FEWEST_ROWS
    return replace(matmul, rows=min(matmul.rows, max(rows, FEWEST_ROWS)))


def _spread(count: int, device: torch.device) -> torch.Tensor:
    return torch.linspace(0, count - 1, min(count, SAMPLED_LINES), dtype=torch.float64).long().to(device)


@torch.no_grad()
def check_values(
    what: str, result: torch.Tensor, left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None
) -> None:
    """Require result == left @ right + bias: finite everywhere, and right on a grid that the CPU redoes."""
    if not math.isfinite(result.sum(dtype=torch.float32).item()):
        raise ArithmeticError(f"the {what} is not finite")
    rows, columns = (_spread(count, result.device) for count in result.shape)
    left, right = left[rows].cpu().float(), right[:, columns].cpu().float()
    expected = left @ right
    if bias is not None:
        expected += bias[columns].cpu().float()
    typical = (left.shape[1] * left.square().mean() * right.square().mean()).sqrt()
    error = ((result[rows][:, columns].cpu().float() - expected).abs() / (typical + expected.abs())).max()
    if not error <= TOLERANCES[result.dtype]:
        raise ArithmeticError(f"the {what} is wrong by {error:.0%}")


def run_matmul(matmul: MatmulShape, dtype: torch.dtype, device: torch.device) -> None:
    """One linear layer, forward and backward. Reading the values synchronizes, so errors surface here."""

    def random(*shape: int, deviation: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device).normal_(0, deviation)

    inputs = random(matmul.rows, matmul.inputs).requires_grad_()
    weight = random(matmul.outputs, matmul.inputs, deviation=matmul.inputs**-0.5).requires_grad_()
    bias = random(matmul.outputs) if matmul.bias else None
    output = F.linear(inputs, weight, bias)
    check_values("output", output, inputs, weight.T, bias)
    upstream = random(matmul.rows, matmul.outputs)
    to_inputs, to_weight = torch.autograd.grad(output, (inputs, weight), upstream)
    check_values("input's gradient", to_inputs, upstream, weight)
    check_values("weight's gradient", to_weight, upstream.T, inputs)


def _listen(requests: "queue.SimpleQueue[str]") -> None:
    requests.put(sys.stdin.readline())
    # The pipe closes when the parent ends, however it ends, and no probe may stay behind on the card.
    sys.stdin.read()
    os._exit(1)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    torch.set_num_threads(1)
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    try:
        say(stage="start", libraries=loaded_cublas())
        # CUDA starts while the parent is still finding out which matmuls to ask for.
        device, native_bf16, free_bytes = open_gpu(int(sys.argv[1]))
        request = json.loads(requests.get())
        name = request["dtype"]
        if name == "auto":
            name = "bf16" if native_bf16 else "fp16"
        say(stage="matmuls", dtype=name)
        torch.manual_seed(0)
        for shape in request["matmuls"]:
            matmul = fit_rows(MatmulShape(*shape), DTYPES[name].itemsize, free_bytes)
            say(matmul=str(matmul))
            run_matmul(matmul, DTYPES[name], device)
        say(stage="passed", libraries=loaded_cublas())
    except Exception as error:
        say(error=str(error).strip() or repr(error), libraries=loaded_cublas())
    # An orderly shutdown is slow, and can hang on a broken context.
    os._exit(0)
