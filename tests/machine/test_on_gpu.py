"""The real probe, and the real faults that can be provoked safely."""

import os
import subprocess

import pytest
import torch

from tests.machine.reports import FOUNDING_ERROR, FOUNDING_MATMUL
from tests.machine.scripted_probe import python
from utils.errors import UserError
from utils.machine import hardware
from utils.machine.device_check import DeviceCheck, MatmulShape, start_device_check
from utils.machine.environment import describe_environment
from utils.machine.probe_process import PATIENCE_SECONDS, PROBE_COMMAND, ProbeProcess
from utils.machine.ranks import Ranks
from utils.settings import Settings

pytestmark = pytest.mark.cuda

# OPT-1.3b at 16 x 512 tokens: attention, the MLP, rank-128 adapters and the head.
OPT_1_3B = (
    FOUNDING_MATMUL,
    MatmulShape(8192, 2048, 8192, bias=True),
    MatmulShape(8192, 8192, 2048, bias=True),
    MatmulShape(8192, 2048, 128, bias=False),
    MatmulShape(8192, 128, 2048, bias=False),
    MatmulShape(1024, 2048, 50272, bias=False),
)


def check(dtype):
    with start_device_check(Settings(model_name_or_path="m", dtype=dtype), Ranks()) as running:
        running.submit(OPT_1_3B)
        return running.result()


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_the_founding_shapes_pass_with_no_detour(dtype):
    child = ProbeProcess(PROBE_COMMAND, 0, {})
    child.submit(OPT_1_3B, dtype)
    report = child.report(PATIENCE_SECONDS)
    assert report.passed, report
    assert (report.dtype, report.capability) == (dtype, torch.cuda.get_device_capability(0))
    assert report.driver_cuda and any("libcublasLt" in path for path in report.libraries)


def test_auto_finds_the_gpu_and_its_native_dtype():
    assert hardware.gpu_is_evident()
    device = check("auto")
    native = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    assert (device.kind, device.name, device.dtype) == ("cuda", torch.cuda.get_device_name(0), native)
    assert any(line.startswith("GPU: 0") and "driver" in line for line in describe_environment())


def test_the_route_without_lt_computes_the_founding_shapes():
    faulty = python(f"""
import os
from utils.machine import probe
def fail(*operands):
    raise RuntimeError({FOUNDING_ERROR!r})
if "DISABLE_ADDMM_CUDA_LT" not in os.environ:
    probe.F.linear = fail
probe.main()
""")
    with DeviceCheck("fp16", Ranks(), expect_gpu=True, command=faulty) as running:
        running.submit(OPT_1_3B)
        notes = running.result().notes
    assert os.environ["DISABLE_ADDMM_CUDA_LT"] == "1" and "no cuBLASLt" in notes[1]


def test_the_variable_really_keeps_the_bias_out_of_cublaslt():
    """cuBLAS calls Lt too, so its log is searched for the fused bias and not for any call."""
    matmul = python("""
import torch
x = torch.ones(256, 256, dtype=torch.float16, device="cuda")
print("value", torch.nn.functional.linear(x, x, x[0])[0, 0].item())
""")
    children = [
        subprocess.Popen(
            matmul,
            env=os.environ | {"CUBLASLT_LOG_LEVEL": "5", "DISABLE_ADDMM_CUDA_LT": disabled},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for disabled in "01"
    ]
    fused, separate = (child.communicate(timeout=120)[0] for child in children)
    assert "value 257.0" in fused and "value 257.0" in separate
    assert "EPILOGUE_BIAS" in fused, fused
    assert "EPILOGUE_BIAS" not in separate, separate


def test_an_id_out_of_range_is_explained():
    program = python("""
import torch
import torch.nn.functional as F
from utils.machine.diagnosis import explain_cuda_error
table = torch.ones(64, 64, dtype=torch.float16, device="cuda")
F.linear(table, table, table[0])
try:
    F.linear(F.embedding(torch.tensor([1, 64], device="cuda"), table), table, table[0]).sum().item()
except RuntimeError as error:
    print(explain_cuda_error(error), flush=True)
""")
    ended = subprocess.run(program, capture_output=True, text=True, timeout=120)
    assert "token id or a position" in ended.stdout, ended.stdout + ended.stderr


def test_a_full_card_is_named():
    """Takes all the card's memory for a moment, so run nothing else on it meanwhile."""
    held = []
    try:
        for size in (2**30, 2**25):
            while torch.cuda.mem_get_info()[0] > 2 * size:
                try:
                    held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
                except torch.OutOfMemoryError:
                    break
        with pytest.raises(UserError, match="Other processes have filled the card"):
            check("fp16")
    finally:
        held.clear()
        torch.cuda.empty_cache()
