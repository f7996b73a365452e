"""The probe's own code, on the CPU."""

import subprocess

import pytest
import torch

from tests.machine.reports import FOUNDING_ERROR, FOUNDING_MATMUL
from tests.machine.scripted_probe import python
from utils.machine import probe
from utils.machine.probe_process import PATIENCE_SECONDS, PROBE_COMMAND, ProbeProcess
from utils.machine.report import GIB, MatmulShape

CPU = torch.device("cpu")
ODD = MatmulShape(130, 67, 259, bias=True)
ON_THE_CPU = """
import torch
from utils.machine import probe
probe.open_gpu = lambda index: (torch.device("cpu"), True, 2**30)
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.flip(0)


def with_one_nan(output):
    output.data[1, 1] = torch.nan  # Off the sampled grid.
    return output


def with_a_blank_tile(output):
    output.data[32:48, 96:112] = 0
    return output


@pytest.mark.parametrize("dtype", probe.DTYPES.values(), ids=probe.DTYPES)
@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda x, w, b: x @ w.T, "output is wrong"),
        (lambda x, w, b: with_a_blank_tile(x @ w.T + b), "output is wrong"),
        (lambda x, w, b: with_one_nan(x @ w.T + b), "output is not finite"),
        (lambda x, w, b: WrongGradient.apply(x) @ w.T + b, "input's gradient is wrong"),
        (lambda x, w, b: x @ WrongGradient.apply(w).T + b, "weight's gradient is wrong"),
    ],
)
def test_right_values_pass_and_silently_wrong_ones_do_not(monkeypatch, dtype, fault, complaint):
    for matmul in (ODD, MatmulShape(1, 1, 1, bias=False), MatmulShape(512, 768, 8, bias=False)):
        probe.run_matmul(matmul, dtype, CPU)
    monkeypatch.setattr(probe.F, "linear", fault)
    with pytest.raises(ArithmeticError, match=complaint):
        probe.run_matmul(ODD, dtype, CPU)


def test_rows_shrink_only_where_they_would_not_fit():
    assert probe.fit_rows(FOUNDING_MATMUL, 2, 4 * GIB) == FOUNDING_MATMUL
    head = probe.fit_rows(MatmulShape(8192, 2048, 256_000, bias=False), 2, 7 * GIB)
    held = 2 * 2 * (head.inputs * head.outputs + head.rows * (head.inputs + head.outputs))
    assert 3 * GIB < held <= 3.5 * GIB
    assert probe.fit_rows(FOUNDING_MATMUL, 2, 0).rows == probe.FEWEST_ROWS


def test_the_child_runs_each_matmul_and_names_the_one_that_fails():
    fault = f"""
linear = probe.F.linear
def fails_with_bias(inputs, weight, bias):
    if bias is not None:
        raise RuntimeError({FOUNDING_ERROR!r})
    return linear(inputs, weight)
probe.F.linear = fails_with_bias
"""
    sound, faulty = (ProbeProcess(python(f"{ON_THE_CPU}{code}probe.main()"), 0, {}) for code in ("", fault))
    for child in (sound, faulty):
        child.submit([MatmulShape(8, 8, 8, bias=False), ODD], "auto")
    passed, failed = sound.report(PATIENCE_SECONDS), faulty.report(PATIENCE_SECONDS)
    assert passed.passed and passed.dtype == "bf16"
    assert (failed.stage, failed.error, failed.matmul) == ("matmuls", FOUNDING_ERROR, str(ODD))


def test_a_stuck_child_ends_when_its_parent_is_gone():
    stuck = f"{ON_THE_CPU}import signal; probe.open_gpu = lambda index: signal.pause(); probe.main()"
    ended = subprocess.run([*python(stuck), "0"], input=b"", capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (1, b"")


def test_the_real_command_reports_on_a_machine_without_a_usable_gpu(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('a file in the working folder was imported')")
    monkeypatch.chdir(tmp_path)
    report = ProbeProcess(PROBE_COMMAND, 0, {"CUDA_VISIBLE_DEVICES": ""}).report(PATIENCE_SECONDS)
    assert (report.stage, report.torch_version) == ("start", torch.__version__)
    assert report.built_for_cuda == torch.version.cuda and report.error
