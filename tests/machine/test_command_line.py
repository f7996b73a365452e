"""What a user sees, through `python main.py`."""

import json
import select
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.hub_mock import self_signed, serve_hub
from tests.runs import command, launcher

OWN_CODE = """
import os, pathlib
from transformers import OPTConfig, OPTForCausalLM

pathlib.Path(os.environ["RAN"]).touch()

class OwnConfig(OPTConfig):
    model_type = "own"

class OwnModel(OPTForCausalLM):
    config_class = OwnConfig
"""


def assert_refused(done, cause):
    assert done.returncode == 1 and cause in done.stderr, done.stdout + done.stderr
    assert len(done.stderr.splitlines()) <= 4 and "Traceback" not in done.stdout + done.stderr, done.stderr


def online(endpoint, tmp_path):
    """Every request goes to `endpoint`, with an empty cache and no token."""
    return {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": ""}


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (["--dtype", "fp16"], "fp16 needs a GPU"),
        (["--max_seq_len", "321"], "320"),
    ],
    ids=["fp16 on a CPU", "beyond the positions"],
)
def test_a_mistake_ends_in_a_few_lines(flags, mistake, cause):
    assert_refused(command("main.py", *flags, *mistake), cause)


@pytest.mark.parametrize(("tls", "cause"), [(False, "gated repository"), (True, "TLS connection")])
def test_a_failure_of_the_hub_ends_in_a_few_lines(flags, tmp_path, tls, cause):
    with serve_hub(self_signed(tmp_path) if tls else None) as endpoint:
        env = online(endpoint, tmp_path) | {"no_proxy": "*"}
        assert_refused(command("main.py", *flags, "--model_name_or_path", "org/gated", env=env), cause)


def test_a_wrong_path_ends_both_ranks(flags):
    done = command(*launcher("torchrun", 2), "main.py", *flags, "--model_name_or_path", "/no/such/model")
    assert done.returncode != 0 and "Error: There is no folder" in done.stderr
    # torchrun prints a traceback of its own, which has no frame of ours.
    assert 'main.py", line' not in done.stderr


def test_a_models_own_code_runs_only_when_trusted(flags, opt_folder, tmp_path):
    model = shutil.copytree(opt_folder, tmp_path / "own")
    (model / "own.py").write_text(OWN_CODE)
    config = json.loads((model / "config.json").read_text())
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (model / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": auto_map}))
    arguments = ["main.py", *flags, "--model_name_or_path", model, "--max_steps", 1]
    env = {"RAN": str(tmp_path / "ran"), "HF_MODULES_CACHE": str(tmp_path / "modules")}

    assert_refused(command(*arguments, env=env), "add --trust_remote_code")
    assert not (tmp_path / "ran").exists()
    done = command(*arguments, "--trust_remote_code", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "ran").exists() and (tmp_path / "out" / "own.py").exists()


def test_two_runs_at_once_need_no_compiler_no_network_and_no_port(flags, tmp_path):
    """Also the RTX 5090 report: with no nvcc at all, nvcc's age cannot matter."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        port = listener.getsockname()[1]
        address = f"http://127.0.0.1:{port}"
        env = online(address, tmp_path) | {"http_proxy": address, "https_proxy": address, "no_proxy": ""}
        env |= {"PATH": str(tmp_path), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        outputs = [tmp_path / "first", tmp_path / "second"]
        arguments = ["main.py", *flags, "--lora_dim", 4, "--max_steps", 1, "--output_dir"]
        runs = list(pool.map(lambda output: command(*arguments, output, env=env), outputs))
        was_contacted = bool(select.select([listener], [], [], 0)[0])
    for done, output in zip(runs, outputs, strict=True):
        assert done.returncode == 0, done.stdout + done.stderr
        assert json.loads((output / "summary.json").read_text())["optimizer_steps"] == 1
    assert not was_contacted


def test_check_describes_the_machine_and_holds_no_secret(flags, tmp_path):
    done = command("main.py", *flags, "--check", env={"HF_TOKEN": "hf_not_to_be_shown"})
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Packages: torch" in done.stdout and "HF_TOKEN is set" in done.stdout
    assert "not_to_be_shown" not in done.stdout + done.stderr and not (tmp_path / "out").exists()
