"""The recipes and their launcher, mostly on a stand-in interpreter that records how main.py was called."""

import base64
import json
import math
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from utils.settings import Settings
from utils.settings.command_line import parse_settings

ROOT = Path(__file__).parent.parent
SCRIPTS = ROOT / "training_scripts"
ONE_GPU = "opt/single_gpu/run_1.3b.sh"
ALL_GPUS = "opt/single_node/run_1.3b.sh"
ALL_NODES = "opt/multi_node/run_66b.sh"

STAND_IN = f"""#!/usr/bin/env bash
[[ $1 == -c && $2 == *torch* ]] && exec echo "${{GPUS:-1}}"
[[ $1 == -c ]] && exec '{sys.executable}' "$@"
# The real script, up to the point where it would start the interpreter again.
[[ $1 == */step1_sft/__main__.py ]] && exec '{sys.executable}' -c 'import runpy, sys
sys.executable, *sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")' "$0" "$@"
printf '%s\\n' "$@" >arguments
echo "$0" >interpreter
echo "${{CUDA_VISIBLE_DEVICES-unset}}" >devices
echo "${{STEP1_PROGRESS_TTY-unset}}" >terminal
eval "${{ACT:-}}"
"""

ENGLISH = (
    "Dahoas/rm-static",
    "Dahoas/full-hh-rlhf",
    "Dahoas/synthetic-instruct-gptj-pairwise",
    "yitingxie/rlhf-reward-datasets",
)
CHINESE = (
    "wangrui6/Zhihu-KOL",
    "Cohere/miracl-zh-queries-22-12",
    "Hello-SimpleAI/HC3-Chinese",
    "mkqa-Chinese",
)
JAPANESE = ("mkqa-Japanese", "Cohere/miracl-ja-queries-22-12", "lmqg/qg_jaquad", "lmqg/qag_jaquad")
LORA = {"lora_dim": 128}
CHECKPOINTS = {"gradient_checkpointing": True}
CURVES = {"enable_tensorboard": True}
DECAY = {"weight_decay": 0.1}
WHOLE = {"data_split": (10, 0, 0)}
LLAMA = "meta-llama/Llama-2-7b-hf"

# fmt: off
RECIPES = {  # model, batch, rate, epochs, ZeRO stage, and the rest
    ONE_GPU: ("facebook/opt-1.3b", 16, 1e-3, 1, 0,
              LORA | CURVES | {"gradient_accumulation_steps": 8, "data_path": ENGLISH[:1]}),
    "opt/single_gpu/run_6.7b_lora.sh": ("facebook/opt-6.7b", 8, 1e-3, 16, 0,
                                        LORA | CHECKPOINTS | {"gradient_accumulation_steps": 16}),
    ALL_GPUS: ("facebook/opt-1.3b", 8, 9.65e-6, 16, 2, CURVES),
    "opt/single_node/run_1.3b_lora.sh": ("facebook/opt-1.3b", 8, 5e-4, 16, 0,
                                         LORA | DECAY | {"only_optimize_lora": True}),
    "opt/single_node/run_6.7b.sh": ("facebook/opt-6.7b", 6, 9.65e-6, 16, 3, CHECKPOINTS),
    "opt/single_node/run_13b.sh": ("facebook/opt-13b", 4, 1e-4, 16, 3, LORA | CHECKPOINTS),
    "opt/single_node/run_30b_lora.sh": ("facebook/opt-30b", 4, 9.65e-6, 16, 3, LORA | CHECKPOINTS),
    ALL_NODES: ("facebook/opt-66b", 4, 1e-4, 2, 3, LORA | CHECKPOINTS | DECAY),
    "llama2/run_llama2_7b.sh": (LLAMA, 4, 9.65e-6, 4, 3, CHECKPOINTS),
    "llama2/run_llama2_7b_lora.sh": (LLAMA, 4, 9.65e-6, 4, 3,
                                     LORA | CHECKPOINTS | {"only_optimize_lora": False}),
    "other_language/run_chinese.sh": ("bigscience/bloom-1b1", 8, 9.65e-6, 16, 2,
                                      WHOLE | {"data_path": CHINESE}),
    "other_language/run_japanese.sh": ("sberbank-ai/mGPT", 8, 9.65e-6, 16, 2,
                                       WHOLE | {"data_path": JAPANESE}),
}
# fmt: on


@pytest.fixture(autouse=True)
def callers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "MODEL",
        "DATA",
        "RANKS",
        "HOSTFILE",
        "CUDA_VISIBLE_DEVICES",
        "VIRTUAL_ENV",
        "CONDA_DEFAULT_ENV",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHON", str(install_stand_in(tmp_path / "bin/python3")))


def install_stand_in(path):
    path.parent.mkdir(parents=True)
    path.write_text(STAND_IN)
    path.chmod(0o755)
    return path


def run(recipe, *arguments, **variables):
    command = ["bash", SCRIPTS / recipe, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def recorded(name):
    return Path(name).read_text().strip()


def recorded_call():
    """The words before main.py, and the settings after it."""
    words = recorded("arguments").splitlines()
    main = words.index(str(ROOT / "main.py"))
    return words[:main], parse_settings(words[main + 1 :])


def value_of(flag, words):
    words = [part for word in words for part in word.split("=", 1)]
    return words[words.index(flag) + 1]


def test_the_table_lists_every_recipe():
    assert {str(path.relative_to(SCRIPTS)) for path in SCRIPTS.rglob("run_*.sh")} == RECIPES.keys()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_has_deepspeed_chats_settings(recipe):
    model, batch, rate, epochs, stage, rest = RECIPES[recipe]
    expected = Settings(
        model_name_or_path=model,
        data_path=ENGLISH,
        max_seq_len=512,
        per_device_train_batch_size=batch,
        learning_rate=rate,
        num_train_epochs=epochs,
        zero_stage=stage,
        tensorboard_path=Path("output"),
    )
    assert run(recipe).returncode == 0
    assert recorded_call()[1] == replace(expected, **rest)


@pytest.mark.parametrize(
    ("arguments", "output", "stage", "rank"),
    [
        (["my run"], "my run", 2, 0),
        (["my run", "3", "--lora_dim", "8"], "my run", 3, 8),
        (["", ""], "output", 2, 0),
        (["--lora_dim", "8", "--zero_stage", "1"], "output", 1, 8),
        (["a/b", "--lora_dim", "8"], "a/b", 2, 8),
    ],
)
def test_arguments_override_the_recipe(arguments, output, stage, rank):
    run(ALL_GPUS, *arguments)
    settings = recorded_call()[1]
    assert (settings.output_dir, settings.zero_stage, settings.lora_dim) == (Path(output), stage, rank)
    assert Path(output, "training.log").exists()


@pytest.mark.parametrize("words", ["--output_dir foo", "--output_dir=foo", "bar 0 --output foo"])
def test_the_log_and_the_curves_follow_the_output_flag(words):
    run(ONE_GPU, *words.split(), ACT="echo trained")
    settings = recorded_call()[1]
    assert settings.output_dir == settings.tensorboard_path == Path("foo")
    assert (
        recorded("foo/training.log") == "trained" and not Path("output").exists() and not Path("bar").exists()
    )


@pytest.mark.parametrize("log", ["training.log", "linked/training.log"])
def test_a_log_that_no_run_wrote_is_left_alone(log):
    Path("training.log").write_text("mine")
    run(ONE_GPU, "linked")
    Path("linked/training.log").unlink()
    Path("linked/training.log").symlink_to("../training.log")
    result = run(ONE_GPU, str(Path(log).parent), "--overwrite_output_dir", ACT="echo trained")
    assert result.returncode == 2 and log in result.stderr and recorded("training.log") == "mine"


def test_a_hard_linked_copy_of_the_log_does_not_grow():
    run(ONE_GPU, ACT="echo first")
    os.link("output/training.log", "copy")
    run(ONE_GPU, ACT="echo second")
    assert (recorded("copy"), recorded("output/training.log")) == ("first", "first\nsecond")


def test_no_log_is_written_into_the_model():
    Path("model").mkdir()
    assert run(ONE_GPU, "model/", MODEL="model", ACT="exit 1").returncode == 1
    assert not list(Path("model").iterdir())


@pytest.mark.parametrize(
    ("data", "paths"), [("my data/", ("my data/",)), ("a/b c.jsonl", ("a/b", "c.jsonl"))]
)
def test_variables_replace_the_model_and_data(data, paths):
    Path("my data").mkdir()
    run(ONE_GPU, MODEL="my model/", DATA=data)
    settings = recorded_call()[1]
    assert (settings.model_name_or_path, settings.data_path) == ("my model/", paths)


def test_output_is_shown_and_appended_and_the_status_is_the_runs():
    run(ONE_GPU, ACT="echo first")
    second = run(ONE_GPU, ACT="echo second; echo trouble >&2; exit 7")
    assert (second.returncode, second.stdout, second.stderr) == (7, "second\ntrouble\n", "")
    assert recorded("output/training.log") == "first\nsecond\ntrouble"


@pytest.mark.parametrize(("act", "status"), [("kill -KILL $$", 137), ("exit 247", 247)])
def test_a_killed_run_is_explained(act, status):
    result = run(ONE_GPU, ACT=act)
    assert result.returncode == status
    assert "ran out of host memory" in result.stdout
    assert "ran out of host memory" in recorded("output/training.log")


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)])
def test_a_signal_reaches_the_run_and_its_last_words_are_kept(send, number):
    act = "trap 'echo stopping; exit 9' INT TERM; echo ready; for _ in {1..600}; do sleep 0.05; done"
    process = subprocess.Popen(
        ["bash", SCRIPTS / ONE_GPU],
        env=os.environ | {"ACT": act},
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background pytest ignores it
    )
    assert process.stdout.readline() == b"ready\n"
    send(process.pid, number)
    process.communicate(timeout=120)
    assert process.returncode == 9
    assert recorded("output/training.log") == "ready\nstopping"


def test_the_run_is_told_when_there_is_a_terminal():
    run(ONE_GPU)
    assert recorded("terminal") == "unset"
    controller, terminal = pty.openpty()
    subprocess.run(["bash", SCRIPTS / ONE_GPU], stdout=terminal, check=True)
    os.close(controller)
    os.close(terminal)
    assert recorded("terminal") == "1"


@pytest.mark.parametrize(("visible", "used"), [("2,3", "2"), ("GPU-1f", "GPU-1f"), ("", "")])
def test_one_gpu_is_the_first_visible_one_and_needs_no_port(visible, used):
    run(ONE_GPU, CUDA_VISIBLE_DEVICES=visible, GPUS="2")
    assert (recorded_call()[0], recorded("devices")) == ([], used)


@pytest.mark.parametrize(
    ("variables", "devices"),
    [
        ({"GPUS": "3"}, ["0", "1", "2"]),
        ({"GPUS": "2", "CUDA_VISIBLE_DEVICES": "5,GPU-1f"}, ["5", "GPU-1f"]),
        ({"RANKS": "2", "CUDA_VISIBLE_DEVICES": "3,1,2"}, ["3", "1"]),
        ({"RANKS": "2", "CUDA_VISIBLE_DEVICES": ""}, ["-1", "-1"]),
    ],
)
def test_several_gpus_get_a_rank_each_and_a_free_port(variables, devices):
    run(ALL_GPUS, **variables)
    starter = recorded_call()[0]
    assert json.loads(base64.urlsafe_b64decode(value_of("--world_info", starter))) == {"localhost": devices}
    port = int(value_of("--master_port", starter))
    assert port != 29500  # DeepSpeed's default, on which two runs collide
    socket.create_server(("127.0.0.1", port)).close()


def test_a_hostfile_goes_to_deepspeeds_runner():
    Path("hosts").write_text("localhost slots=2\n")
    run(ALL_NODES, HOSTFILE="hosts")
    starter = recorded_call()[0]
    assert (value_of("-m", starter), value_of("--hostfile", starter)) == (
        "deepspeed.launcher.runner",
        "hosts",
    )


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], {"HOSTFILE": "missing"}, "not a file"),
        ([], {"RANKS": "two"}, "not a count"),
        ([], {"RANKS": "2", "CUDA_VISIBLE_DEVICES": "0"}, "fewer GPUs"),
        ([], {"PYTHON": "missing/python"}, "Set PYTHON"),
        (["bin/python3/output"], {}, "Cannot write"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(arguments, variables, message):
    result = run(ALL_GPUS, *arguments, **variables)
    assert result.returncode == 2
    assert message in result.stdout + result.stderr
    assert not Path("arguments").exists()


@pytest.mark.parametrize(
    ("variables", "interpreter"),
    [
        ({}, "checkout/.venv/bin/python"),
        ({"CONDA_DEFAULT_ENV": "base"}, "checkout/.venv/bin/python"),
        ({"CONDA_DEFAULT_ENV": "mine"}, "bin/python3"),
        ({"VIRTUAL_ENV": "mine"}, "bin/python3"),
    ],
)
def test_the_checkouts_environment_serves_unless_another_is_active(tmp_path, variables, interpreter):
    scripts = shutil.copytree(SCRIPTS, tmp_path / "checkout/training_scripts")
    install_stand_in(tmp_path / "checkout/.venv/bin/python")
    run(scripts / ONE_GPU, PYTHON="", PATH=f"{tmp_path / 'bin'}:{os.environ['PATH']}", **variables)
    assert recorded("interpreter") == str(tmp_path / interpreter)


@pytest.mark.parametrize(("recipe", "examples_per_step"), [(ONE_GPU, 8), (ALL_GPUS, 2)])
def test_a_recipe_trains_and_saves_a_model(recipe, examples_per_step, opt_folder, data_folder):
    on_cpu = {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", "RANKS": "2", "OMP_NUM_THREADS": "1"}
    flags = ["--max_seq_len", "64", "--per_device_train_batch_size", "1", "--num_train_epochs", "1"]
    result = run(recipe, "my run", *flags, MODEL=f"{opt_folder}/", DATA=f"{data_folder}/", **on_cpu)
    assert result.returncode == 0, result.stdout
    summary = json.loads(recorded("my run/summary.json"))
    assert summary["optimizer_steps"] == math.ceil(summary["train_examples"] / examples_per_step)
    assert recorded("my run/training.log").count("ppl: ") == 2
    assert Path("my run/model.safetensors").exists()
    assert list(Path("my run").rglob("events.out.tfevents.*"))
