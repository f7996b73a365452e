"""Errors in mid-run."""

import pytest

from tests.machine.reports import FOUNDING_ERROR, MIXED
from utils.errors import UserError
from utils.machine import diagnosis
from utils.machine.diagnosis import explain_cuda_error

ASSERT = "CUDA error: device-side assert triggered\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"


@pytest.fixture(autouse=True)
def plain_library_path(monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.delenv("LD_PRELOAD", raising=False)


@pytest.mark.parametrize(
    ("error", "cause", "cure"),
    [
        (FOUNDING_ERROR, "nearly full card", "DISABLE_ADDMM_CUDA_LT=1"),
        (ASSERT, "token id or a position", "--max_seq_len"),
        ("CUDA error: misaligned address", "not aligned", "--zero_stage 0"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`", "memory", "--memory_limit_gb"),
        ("CUDA error: no kernel image is available for execution", "no kernels", "pytorch.org"),
        ("CUDA error: uncorrectable ECC error encountered", "hardware fault", "another card"),
        ("NCCL error in: NCCLUtils.cpp\nncclSystemError: System call failed", "lost touch", "NCCL_DEBUG"),
        ("NCCL error in: x.cpp\nLast error:\nDuplicate GPU detected", "same GPU", "one rank for each"),
    ],
)
def test_a_cuda_error_becomes_the_error_the_cause_and_the_cure(error, cause, cure):
    quoted, problem, advice = str(explain_cuda_error(RuntimeError(error))).splitlines()
    assert error.splitlines()[0] in quoted and cause in problem and cure in advice


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("mat1 and mat2 must have the same dtype"),
        RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu"),
        ImportError("No module named 'sentencepiece'"),
        UserError(FOUNDING_ERROR),
        KeyboardInterrupt(),
    ],
)
def test_other_errors_are_left_alone(error):
    assert explain_cuda_error(error) is None


def test_the_earliest_error_is_explained_not_the_failed_clean_up():
    later = RuntimeError("NCCL error: unhandled cuda error")
    later.__context__ = RuntimeError(ASSERT)
    assert "token id" in str(explain_cuda_error(later))


@pytest.mark.parametrize("status", [FOUNDING_ERROR, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"])
def test_an_earlier_device_assert_is_seen_behind_a_cublas_status(monkeypatch, status):
    monkeypatch.setattr(diagnosis, "standing_cuda_error", lambda: ASSERT)
    assert "token id" in str(explain_cuda_error(RuntimeError(status)))


def test_mixed_libraries_are_named_with_the_command_that_cures_them(monkeypatch, tmp_path):
    (tmp_path / "libcublasLt.so.13").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(diagnosis, "loaded_cublas", lambda: MIXED)
    message = str(explain_cuda_error(RuntimeError(FOUNDING_ERROR)))
    assert MIXED[1] in message and "`unset LD_LIBRARY_PATH`" in message
