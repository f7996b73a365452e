"""The installed command, from a folder whose own modules have the names of ours."""

import json
import re
import subprocess
import sys
import tomllib

import pytest

from tests.runs import ROOT, command


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", folder, ROOT], check=True
    )
    return folder


def test_the_wheel_adds_one_package(site):
    assert sorted(path.name.partition("-")[0] for path in site.iterdir()) == ["bin", "step1_sft", "step1_sft"]


def test_it_depends_on_what_the_checkout_does():
    def names(requirements):
        return {re.split("[=<>]", line)[0] for line in requirements if line and not line.startswith("#")}

    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert names(declared) == names((ROOT / "requirements.txt").read_text().splitlines())


def test_it_trains_on_two_ranks_and_compares_answers(site, flags, opt_folder, tmp_path):
    for name in ("utils", "lora", "main", "random"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the user\\'s own module was imported')")

    def step1_sft(*arguments):
        done = command(site / "bin/step1-sft", *arguments, env={"PYTHONPATH": str(site)}, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "Device: 2 x" in step1_sft("--num_gpus", 2, *flags, "--lora_dim", 4, "--max_steps", 3)
    first, *_, last = json.loads((tmp_path / "out/summary.json").read_text())["evaluations"]
    assert last["loss"] < first["loss"]
    (tmp_path / "prompts.txt").write_text("w11 w12\n")
    models = ["--model_name_or_path_baseline", opt_folder, "--model_name_or_path_finetune", "out"]
    assert "w11 w12" in step1_sft("prompt_eval", *models, "--prompts", "prompts.txt", "--max_new_tokens", 3)
