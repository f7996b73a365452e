"""The installed command, from a folder whose own modules have the names of ours."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib

import pytest
from hatchling.builders.sdist import SdistBuilder

from tests.runs import ROOT, command


def install(*arguments):
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, *arguments], check=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    install("--target", folder, ROOT)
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


def test_the_installed_package_is_typed_and_finds_its_trainer(site, tmp_path):
    program = "import step1_sft; step1_sft.train(model_name_or_path='m', data_path=[{'text': 'a'}], r=8)"
    done = command("-c", program, env={"PYTHONPATH": str(site)}, cwd=tmp_path)
    assert "UserError: r is not a setting. Use lora_dim instead." in done.stderr
    assert (site / "step1_sft/py.typed").exists()


def test_an_editable_install_follows_the_checkout_and_adds_one_package(tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("step1_sft", "scripts", "utils"):
        shutil.copytree(ROOT / name, checkout / name)
    for name in ("pyproject.toml", "README.md", "main.py", "lora.py", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    install("--target", tmp_path / "site", "--editable", checkout)
    (checkout / "main.py").write_text("print('edited')")
    program = (
        "import site, importlib.util as u; site.addsitedir('site'); import step1_sft\n"
        "print([*filter(u.find_spec, ('utils', 'lora', 'main'))], flush=True); step1_sft.main()"
    )
    assert command("-c", program, cwd=tmp_path).stdout.split() == ["[]", "edited"]
    with tarfile.open(next(SdistBuilder(str(checkout)).build(directory=str(tmp_path)))) as sdist:
        assert "step1_sft/api.py" in [name.partition("/")[2] for name in sdist.getnames()]
