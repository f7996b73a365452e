"""Free memory on a GPU that shares the host's, from injected readings."""

from types import SimpleNamespace

import pytest
import torch

from utils.machine import memory, probe
from utils.machine.probe_process import read_report
from utils.machine.report import GIB


@pytest.fixture
def machine(monkeypatch):
    """128 GiB, of which the page cache holds 100 and processes 25."""
    card = SimpleNamespace(is_integrated=1, name="GB10", major=12, minor=1)
    answers = {
        "mem_get_info": (3 * GIB, 128 * GIB),
        "get_device_properties": card,
        "memory_reserved": 0,
        "device_count": 1,
        "is_bf16_supported": True,
        "get_arch_list": [],
    }
    for name in (*answers, "init", "set_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name, **__: answers.get(name))
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 103 * GIB)
    return card


@pytest.mark.parametrize(("integrated", "free_gib"), [(1, 103), (0, 3)])
def test_the_page_cache_is_free_only_to_a_gpu_that_shares_it(integrated, free_gib, machine, capsys):
    machine.is_integrated = integrated
    device, _, free = probe.open_gpu(local_rank=2)  # a task that sees only its own GPU
    assert (device.index, free) == (0, free_gib * GIB)
    assert read_report(capsys.readouterr().out).taken_by_others == (not integrated)
    assert memory.free_gpu_bytes(device) == (free_gib - 0.5) * GIB
