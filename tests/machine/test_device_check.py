"""The whole check, with real child processes that fail, crash or hang."""

import json
import os
import subprocess

import pytest

from tests.machine.reports import FOUNDING_MATMUL, MIXED
from tests.machine.scripted_probe import python, scripted
from utils.errors import UserError
from utils.machine import hardware
from utils.machine.device_check import Device, DeviceCheck, cpu_dtype, start_device_check
from utils.machine.probe_process import ProbeProcess, read_report
from utils.machine.ranks import Ranks
from utils.machine.report import REPORT_MARK
from utils.settings import Settings

ALONE = Ranks()


@pytest.fixture(autouse=True)
def nothing_to_restart_for(monkeypatch):
    for name in ("LD_LIBRARY_PATH", "LD_PRELOAD", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


def check(fault, dtype="auto", ranks=ALONE):
    with DeviceCheck(dtype, ranks, expect_gpu=True, command=scripted(fault)) as running:
        running.submit([FOUNDING_MATMUL])
        return running.result()


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_healthy_gpu_is_taken_as_it_is():
    assert check("none") == Device("cuda", 0, "NVIDIA A100", "bf16", ())
    assert "DISABLE_ADDMM_CUDA_LT" not in os.environ


@pytest.mark.parametrize(("fault", "symptom"), [("Lt", "EXECUTION_FAILED"), ("crash in Lt", "signal 9")])
def test_the_route_without_lt_is_put_into_effect(fault, symptom):
    device = check(fault, "fp16")
    assert os.environ["DISABLE_ADDMM_CUDA_LT"] == "1"
    assert device.dtype == "fp16" and symptom in device.notes[0]


def test_auto_moves_to_the_dtype_that_works():
    assert check("bf16").dtype == "fp16"
    assert "DISABLE_ADDMM_CUDA_LT" not in os.environ


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("always", "EXECUTION_FAILED"),
        ("crash", "ended by signal 9"),
        ("exit at once", "importing torch.*status 1.*libcusparse.*\n.*another install"),
    ],
)
def test_a_gpu_that_never_works_stops_the_run_and_is_not_swapped_for_the_cpu(fault, message):
    with pytest.raises(UserError, match=message):
        check(fault)


def test_a_child_that_hangs_is_reported_and_killed():
    child = ProbeProcess(scripted("hang"), 0, {})
    child.submit([FOUNDING_MATMUL], "fp16")
    report = child.report(patience_seconds=0.1)
    assert "hung" in report.error and not report.passed and not is_alive(child.pid)


def test_a_line_cut_short_by_a_crash_loses_no_earlier_fact():
    report = read_report(f'noise\n{REPORT_MARK}{{"capability": [6, 0]}}\n{REPORT_MARK}{{"stage": "pass')
    assert report.capability == (6, 0) and not report.passed


def test_leaving_early_kills_the_child():
    with pytest.raises(KeyError), DeviceCheck("auto", ALONE, True, scripted("hang")) as running:
        assert is_alive(running.child.pid)
        raise KeyError
    assert not is_alive(running.child.pid)


def test_each_of_too_many_ranks_is_refused():
    for rank in (0, 1):
        with pytest.raises(UserError, match="2 ranks"):
            check("none", ranks=Ranks(rank, 2, rank, 2))


def test_a_task_that_sees_only_its_own_gpu_uses_that_one():
    assert check("none", ranks=Ranks(3, 4, 3, 4, gpus_per_task=1)).index == 0


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"PYTORCH_ALLOC_CONF": "expandable_segments:False"}),
        (
            {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64,expandable_segments: True"},
            {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64,expandable_segments:False"},
        ),
    ],
    ids=["our default", "the user's own"],
)
def test_a_vgpu_restarts_with_fixed_segments_before_torch_could_be_imported(given, expected):
    program = """
import json, os, platform
from tests.machine.scripted_probe import scripted
from utils.machine.allocator import configure_gpu_allocator
from utils.machine.device_check import DeviceCheck
from utils.machine.ranks import Ranks
platform.release = lambda: "not WSL"
configure_gpu_allocator()
at_import = {name: value for name, value in os.environ.items() if "ALLOC_CONF" in name}
with DeviceCheck("auto", Ranks(), True, scripted("vGPU")) as check:
    device = check.result()
print(json.dumps([at_import, device.dtype, device.notes]))
"""
    ended = subprocess.run(
        python(program), capture_output=True, text=True, env=os.environ | given, check=True
    )
    at_import, dtype, notes = json.loads(ended.stdout)
    assert (at_import, dtype) == (expected, "bf16") and "operation not supported" in notes[0]


def run_beside_a_toolkit(tmp_path, fault, body="pass"):
    """A run of its own, since it replaces itself. Returns its output and how often it started."""
    (tmp_path / "toolkit").mkdir()
    (tmp_path / "toolkit" / "libcublasLt.so.13").touch()
    program = f"""
import json, os
from tests.machine.scripted_probe import scripted
from utils.machine.device_check import DeviceCheck
from utils.machine.ranks import Ranks
print("started", os.getpid())
path = os.environ["LD_LIBRARY_PATH"]
with DeviceCheck("auto", Ranks(), True, scripted({fault!r})) as check:
    {body}
    notes = check.result().notes
print(json.dumps(dict(notes=notes, path=path, arguments=sys.argv[1:], torch="torch" in sys.modules)))
"""
    os.environ["LD_LIBRARY_PATH"] = f"{tmp_path / 'toolkit'}:{tmp_path}"
    ended = subprocess.run([*python(program), "--flag", "a b"], capture_output=True, text=True, timeout=120)
    return ended, [line for line in ended.stdout.splitlines() if line.startswith("started")]


@pytest.mark.parametrize(
    "body",
    ["pass", "if 'toolkit' in path: raise ImportError('libcublas.so.13: undefined symbol')"],
    ids=["at a matmul", "at the run's own import of torch"],
)
def test_foreign_libraries_restart_the_same_process_once_with_the_note(tmp_path, body):
    ended, starts = run_beside_a_toolkit(tmp_path, "toolkit", body)
    assert len(starts) == 2 and starts[0] == starts[1], ended.stderr
    seen = json.loads(ended.stdout.splitlines()[-1])
    assert (seen["path"], seen["arguments"], seen["torch"]) == (str(tmp_path), ["--flag", "a b"], False)
    assert MIXED[1] in "".join(seen["notes"])


def test_a_restart_that_does_not_help_is_not_repeated(tmp_path):
    puts_it_back = f"os.environ['LD_LIBRARY_PATH'] = {str(tmp_path / 'toolkit')!r}; check.child.close(); "
    ended, starts = run_beside_a_toolkit(tmp_path, "toolkit", puts_it_back + "check.child = check._start({})")
    assert len(starts) == 2 and "UserError" in ended.stderr and "different installs" in ended.stderr


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_hiding_the_gpus_asks_for_the_cpu_and_starts_no_child(monkeypatch, hidden):
    monkeypatch.setattr(hardware, "gpu_is_evident", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    with start_device_check(Settings(model_name_or_path="m", dtype="fp32"), Ranks(1, 2, 1, 2)) as running:
        device = running.result()
    assert running.child is None and (device.kind, device.dtype, device.notes) == ("cpu", "fp32", ())


def test_a_machine_without_a_gpu_says_so_and_starts_no_child(monkeypatch):
    monkeypatch.setattr(hardware, "gpu_is_evident", lambda: False)
    monkeypatch.setattr(hardware, "torch_counts_a_gpu", lambda: False)
    monkeypatch.setattr(hardware, "card_is_installed", lambda: True)
    with start_device_check(Settings(model_name_or_path="m"), ALONE) as running:
        notes = running.result().notes
    assert running.child is None and "on the CPU" in notes[0] and "install its driver" in notes[1]


def test_a_gpu_that_only_torch_sees_is_probed_all_the_same(monkeypatch):
    monkeypatch.setattr(hardware, "torch_counts_a_gpu", lambda: True)
    with DeviceCheck("auto", ALONE, expect_gpu=False, command=scripted("none")) as running:
        assert running.result().kind == "cuda"


def test_the_dtype_on_a_cpu():
    assert [cpu_dtype("auto", True), cpu_dtype("auto", False)] == ["bf16", "fp32"]
    assert [cpu_dtype("fp32", True), cpu_dtype("bf16", False)] == ["fp32", "bf16"]
    with pytest.raises(UserError, match="fp16 needs a GPU"):
        cpu_dtype("fp16", True)


def test_a_gpu_is_evident_from_its_device_file_and_a_card_from_the_bus(tmp_path):
    card = tmp_path / "sys/bus/pci/devices/0000:01:00.0"
    card.mkdir(parents=True)
    (card / "class").write_text("0x030200\n")
    (card / "vendor").write_text("0x8086\n")
    assert not hardware.card_is_installed(tmp_path)
    (card / "vendor").write_text("0x10de\n")
    assert hardware.card_is_installed(tmp_path) and not hardware.gpu_is_evident(tmp_path)
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia3").touch()
    assert hardware.gpu_is_evident(tmp_path)
