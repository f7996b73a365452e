import pytest
import torch

from utils.machine import hardware
from utils.machine.environment import describe_environment


@pytest.fixture
def nvidia_smi(monkeypatch, tmp_path):
    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return install


def test_versions_gpus_and_the_driver_are_listed(nvidia_smi):
    nvidia_smi("echo '0, Tesla P100, 16000 MiB, 16384 MiB, 535.54'")
    lines = describe_environment()
    assert "GPU: 0 Tesla P100, 16000 MiB of 16384 MiB free, driver 535.54" in lines
    assert any(f"torch {torch.__version__.partition('+')[0]}" in line for line in lines)
    assert not any("unknown (" in line for line in lines)


def test_no_secret_and_no_home_folder_is_shown(monkeypatch, nvidia_smi):
    monkeypatch.setenv("HOME", "/home/secret-name")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/home/secret-name/lib:/home/secret-name/cuda")
    for name in ("HF_TOKEN", "HF_ENDPOINT", "HTTPS_PROXY", "CUDA_LICENSE_KEY", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "http://user:secret@127.0.0.1")
    text = "\n".join(describe_environment())
    assert "secret" not in text.lower() and "HF_TOKEN is set" in text and "~/lib:~/cuda" in text


def test_a_broken_machine_is_still_described(monkeypatch, nvidia_smi):
    nvidia_smi("echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    monkeypatch.setattr(hardware, "cpu_name", lambda: 1 / 0)
    text = "\n".join(describe_environment())
    assert "version mismatch" in text and "CPU: unknown (ZeroDivisionError" in text and "Compilers" in text
