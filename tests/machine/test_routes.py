"""The decisions, driven by injected reports: the founding crash with each of its possible causes, and
the reports that came with it."""

from dataclasses import replace

import pytest

from tests.machine.reports import HEALTHY, MIXED, NOT_SUPPORTED, failing
from utils.errors import UserError
from utils.machine.diagnosis import wheel_serves
from utils.machine.ranks import Ranks
from utils.machine.report import GIB, Report
from utils.machine.routes import Route, RouteOptions, find_route, remarks, require_a_gpu_per_rank

EVERYTHING = RouteOptions({"LD_LIBRARY_PATH": "/opt/my mpi"}, lt_is_on=True, dtype_is_free=True)
NO_LT, CLEAN, BOTH = Route(no_lt=True), Route(clean_libraries=True), Route(True, True)
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"
GEMM_EX = "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx(...)`"


def eliminate(first, works_with=(), options=EVERYTHING):
    """The verdict or the error's text, and the routes that were tried."""
    tried = []

    def probe(route):
        tried.append(route)
        return replace(HEALTHY, dtype=route.other_dtype or first.dtype) if route in works_with else first

    try:
        return find_route(first, options, probe), tried
    except UserError as error:
        return str(error), tried


def test_a_healthy_machine_is_probed_once_and_hears_nothing():
    verdict, tried = eliminate(HEALTHY)
    assert (verdict.route, verdict.notes, tried) == (Route(), (), [])
    assert remarks(HEALTHY, local_ranks=1) == ()


def test_founding_crash_from_mixed_libraries_takes_the_wheels_own():
    verdict, tried = eliminate(failing(libraries=MIXED, dtype="fp16"), works_with=[NO_LT, CLEAN])
    assert tried == [CLEAN] == [verdict.route]
    notes = "\n".join(verdict.notes)
    assert "CUBLAS_STATUS_EXECUTION_FAILED" in notes and MIXED[1] in notes
    assert "export LD_LIBRARY_PATH='/opt/my mpi'" in notes


def test_founding_crash_from_a_fault_in_lt_adds_the_bias_separately():
    verdict, tried = eliminate(failing(dtype="fp16"), works_with=[NO_LT, CLEAN])
    assert tried == [NO_LT] == [verdict.route]
    assert "fp16 matmul [8192 x 2048] by [2048 x 2048] with bias" in verdict.notes[0]
    assert "export DISABLE_ADDMM_CUDA_LT=1" in verdict.notes[-1]


def test_founding_crash_on_a_nearly_full_card_blames_the_card_and_tries_no_route():
    message, tried = eliminate(failing(free_bytes=GIB // 5), works_with=[NO_LT])
    assert "Other processes have filled the card: 0.2 of 40.0 GiB" in message and "nvidia-smi" in message
    assert tried == []


@pytest.mark.parametrize("free_bytes", [None, GIB // 20])
def test_a_card_too_full_to_start_cuda_is_not_taken_for_an_assert(free_bytes):
    """torch's own words, with the advice that it puts under every CUDA error."""
    error = (
        "CUDA error: out of memory\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
    )
    message, tried = eliminate(failing(stage="start", error=error, free_bytes=free_bytes))
    assert "Other processes have filled the card" in message and tried == []


def test_every_route_is_tried_before_giving_up():
    message, tried = eliminate(failing())
    assert tried == [NO_LT, CLEAN, BOTH, Route(other_dtype="fp16"), Route(other_dtype="fp32")]
    assert "fault of the driver, the card or the torch install" in message
    assert "no cuBLASLt" in message and "fp32" in message


def test_a_dtype_that_the_user_chose_is_never_changed():
    fixed = RouteOptions({}, lt_is_on=True, dtype_is_free=False)
    message, tried = eliminate(failing(), works_with=[Route(other_dtype="fp16")], options=fixed)
    assert tried == [NO_LT] and "--dtype auto" in message


def test_mixed_libraries_are_avoided_even_if_the_probe_passes():
    mixed = replace(HEALTHY, libraries=MIXED)
    assert eliminate(mixed, works_with=[CLEAN])[0].route == CLEAN
    verdict, _ = eliminate(mixed, options=replace(EVERYTHING, clean_path={}))
    assert verdict.route == Route() and "different installs" in verdict.notes[0]


def test_a_second_fault_behind_the_first_is_found_too():
    answers = {CLEAN: failing(), BOTH: HEALTHY}
    verdict = find_route(Report(error="libcublas.so.13: undefined symbol"), EVERYTHING, answers.__getitem__)
    assert verdict.route == BOTH
    assert "importing torch" in verdict.notes[0] and "EXECUTION_FAILED" in verdict.notes[1]


def test_two_p100_in_fp16_fall_back_to_fp32_where_the_wheel_has_kernels():
    p100 = failing(GEMM_EX, capability=(6, 0), architectures=("sm_60",), gpu_count=2, dtype="fp16")
    verdict, _ = eliminate(p100, works_with=[Route(other_dtype="fp32")])
    assert verdict.report.dtype == "fp32" and "--dtype fp32" in verdict.notes[-1]


def test_two_v100_with_a_broken_install_are_told_to_reinstall():
    error = "CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling `cublasSgemm(...)`"
    v100 = failing(error, capability=(7, 0), architectures=("sm_70",), libraries=MIXED, gpu_count=2)
    message, _ = eliminate(v100)
    assert "different installs" in message and "pip install --force-reinstall" in message


@pytest.mark.parametrize(
    ("report", "cause", "cure"),
    [
        pytest.param(failing(GEMM_EX, capability=(6, 0)), "capability 6.0", "CUDA 12.6", id="P100"),
        pytest.param(failing(NO_KERNEL, capability=(7, 0)), "capability 7.0", "CUDA 12.6", id="V100"),
        pytest.param(
            failing(NO_KERNEL, capability=(12, 0), architectures=("sm_80", "sm_90"), built_for_cuda="12.6"),
            "capability 12.0); it has sm_80 sm_90",
            "CUDA 12.8 or later",
            id="RTX 5090",
        ),
        pytest.param(
            failing("The NVIDIA driver on your system is too old", "start", driver_cuda="12.8"),
            "serves up to CUDA 12.8, is too old",
            "torch==2.13.0 --index-url",
            id="old driver",
        ),
        pytest.param(
            Report("start", "Torch not compiled with CUDA enabled", "2.13.0+cpu", gpu_build=False),
            "CPU-only build",
            'CUDA_VISIBLE_DEVICES=""',
            id="CPU-only torch",
        ),
        pytest.param(
            failing("CUDA error: out of memory", "start", free_bytes=None, total_bytes=None),
            "Other processes have filled the card",
            "--query-compute-apps",
            id="no room for a context",
        ),
        pytest.param(failing("CUDA out of memory."), "One layer", "larger card", id="small card"),
        pytest.param(
            failing("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "start"),
            "exclusive mode",
            "another card",
            id="exclusive mode",
        ),
    ],
)
def test_what_no_route_can_cure_stops_at_once_with_cause_and_cure(report, cause, cure):
    message, tried = eliminate(report, works_with=[NO_LT, CLEAN])
    _, problem, advice = message.splitlines()
    assert cause in problem and cure in advice and tried == []


def test_a_newer_toolkit_of_the_drivers_own_major_version_is_not_blamed():
    message, _ = eliminate(failing(built_for_cuda="12.8", driver_cuda="12.2"))
    assert "too old" not in message


@pytest.mark.parametrize(
    ("capability", "architectures", "served"),
    [
        ((8, 9), ["sm_86"], True),
        ((8, 0), ["sm_86"], False),
        ((9, 0), ["sm_90a"], True),
        ((12, 0), ["sm_90", "sm_100"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((7, 0), ["sm_75", "compute_120"], False),
    ],
)
def test_which_cards_a_wheel_serves(capability, architectures, served):
    assert wheel_serves(capability, architectures) is served


def test_one_rank_beside_two_gpus_is_told_how_to_use_both():
    two = replace(HEALTHY, gpu_count=2)
    assert "--num_gpus 2, given to `deepspeed`" in remarks(two, local_ranks=1)[0]
    assert remarks(two, local_ranks=2) == ()


def test_a_working_but_crowded_or_emulating_card_is_remarked_on():
    assert "9.0 of 40.0 GiB" in remarks(replace(HEALTHY, free_bytes=9 * GIB), 1)[0]
    assert "emulates bf16" in remarks(replace(HEALTHY, native_bf16=False), 1)[0]


def test_more_ranks_than_gpus_are_refused():
    require_a_gpu_per_rank(HEALTHY, Ranks())
    with pytest.raises(UserError, match=r"2 ranks .* 1 GPU"):
        require_a_gpu_per_rank(HEALTHY, Ranks(0, 2, 0, 2))


FIXED = Route(fixed_segments=True)
EXPANDABLE = replace(EVERYTHING, fixed_segments={"PYTORCH_ALLOC_CONF": "expandable_segments:False"})


@pytest.mark.parametrize(
    "error",
    [
        NOT_SUPPORTED,
        "CUDA driver error: out of memory",
        "NVML_SUCCESS == r INTERNAL ASSERT FAILED at CUDACachingAllocator.cpp",
    ],
)
def test_a_vgpu_or_jetson_first_tries_without_expandable_segments(error):
    verdict, tried = eliminate(failing(error), works_with=[FIXED], options=EXPANDABLE)
    assert tried == [FIXED] == [verdict.route] and verdict.report.dtype == "bf16"
    assert "export PYTORCH_ALLOC_CONF=expandable_segments:False" in verdict.notes[-1]


def test_an_error_that_names_no_cause_tries_fixed_segments_before_another_dtype():
    verdict, tried = eliminate(failing("the probe hung"), works_with=[FIXED], options=EXPANDABLE)
    assert tried == [NO_LT, CLEAN, BOTH, FIXED] and verdict.route == FIXED


def test_a_second_fault_behind_expandable_segments_is_cured_too():
    def probe(route):
        return failing(NOT_SUPPORTED) if not route.fixed_segments else HEALTHY if route.no_lt else failing()

    verdict = find_route(failing(NOT_SUPPORTED), EXPANDABLE, probe)
    assert verdict.route == Route(no_lt=True, fixed_segments=True)
    assert ["not supported" in verdict.notes[0], "cublasLt" in verdict.notes[1], len(verdict.notes)] == [
        1,
        1,
        3,
    ]
