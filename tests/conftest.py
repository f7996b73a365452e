import os

# Tests make their own models and data, and talk only to loopback.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("HF_HUB_ETAG_TIMEOUT", None)  # httpcore2 overflows on a very long one
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["NCCL_SOCKET_IFNAME"] = "lo"
# The models are tiny, and idle threads spin, which slows everything else on a busy machine.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

from tests.runs import freeze_heap
from tests.tiny import write_data, write_model
from utils.machine import kernel_check
from utils.training import startup_checks


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    freeze_heap()


@pytest.fixture(scope="session")
def opt_folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("opt"))


@pytest.fixture(scope="session")
def smooth_folder(tmp_path_factory):
    """No ReLU, at whose kink rounding can switch a whole gradient, and a size that two ranks cannot halve."""
    return write_model(tmp_path_factory.mktemp("smooth"), activation_function="gelu", ffn_dim=127)


@pytest.fixture(scope="session")
def data_folder(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("dialogues"))


@pytest.fixture
def flags(opt_folder, data_folder, tmp_path):
    """The least that a run needs. Later flags override these."""
    return ["--model_name_or_path", opt_folder, "--data_path", data_folder, "--output_dir", tmp_path / "out"]


@pytest.fixture(autouse=True)
def triton_for_tiny_runs(monkeypatch):
    monkeypatch.setattr(startup_checks, "_WORK_FOR_KERNELS", 0)
    kernel_check.allow_triton(True)
