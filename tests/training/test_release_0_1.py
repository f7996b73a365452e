"""Output folders that release 0.1.0 wrote: its runs resume as they began, and its results can be replaced."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.resuming import checkpoints_in, contents
from tests.runs import ROOT, export_here, logged, stop_in, train_here
from utils.errors import UserError
from utils.output.recipe_log import claim_log
from utils.settings.command_line import parse_settings

FIXTURES = ROOT / "tests/fixtures/release-0.1"
RUNS = json.loads((FIXTURES / "uninterrupted.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))


def flags_of(name):
    return [*RUNS[name]["flags"], "--output_dir", name]


def drop_a_row(path):
    Path(path).write_text("".join(Path(path).read_text().splitlines(keepends=True)[1:]))


def assert_ends_as_in_that_release(name, summary):
    assert summary["trainable_parameters"] == RUNS[name]["trainable_parameters"]
    for key in ("loss", "eval_loss"):
        assert logged(Path(name), key) == pytest.approx(RUNS[name][key], rel=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_resumes(name):
    summary = train_here(*flags_of(name), strict=True)
    assert summary["resumed_after_step"] == 2
    assert_ends_as_in_that_release(name, summary)


def test_a_run_keeps_what_it_trains_whether_flags_or_its_settings_file_resume_it(caplog):
    with caplog.at_level("INFO"):
        stop_in(3, "--config", "scope/settings.yaml", strict=True)
    assert "Training embeddings" in caplog.text  # which the same flags no longer train in a new run
    with pytest.raises(UserError, match="--only_optimize_lora: not given -> True"):
        train_here(*flags_of("scope"), "--only_optimize_lora")
    summary = train_here(*flags_of("scope"), "--lora_init", "peft", strict=True)
    assert summary["resumed_after_step"] == 3
    assert_ends_as_in_that_release("scope", summary)
    train_here("--config", "scope/settings.yaml", "--output_dir", "again")
    assert logged(Path("again"), "loss") == pytest.approx(RUNS["scope"]["loss"], rel=1e-5)


def test_other_evaluation_data_is_only_logged_and_only_for_that_release(caplog):
    drop_a_row("data/test.jsonl")
    with caplog.at_level("INFO"):
        stop_in(3, *flags_of("eot"))
    assert re.search("(?s)Evaluations from here on.*3 examples.* -> 2 examples", caplog.text)
    drop_a_row("data/test.jsonl")
    with pytest.raises(UserError, match="evaluation data: 2 examples"):
        train_here(*flags_of("eot"))


@pytest.mark.parametrize("name", ["eot", "scope", "full"])
def test_the_advice_for_other_training_tokens_works(name):
    shutil.copytree(name, "measured")
    train_here(*flags_of(name), "--output_dir", "measured", "--eval_steps", 2)
    drop_a_row("data/train.jsonl")
    with pytest.raises(UserError, match="reads it otherwise") as refusal:
        train_here(*flags_of(name))
    advised = shlex.split(re.search("add: (.*)", str(refusal.value))[1])
    start = train_here(*flags_of(name), *advised)["evaluations"][0]["loss"]
    assert start == pytest.approx(logged(Path("measured"), "eval_loss")[1], rel=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_is_exported_and_evaluated_without_its_data(name):
    shutil.copytree(name, "measured")
    train_here(*flags_of(name), "--output_dir", "measured", "--eval_steps", 2)
    checkpoint, loss = f"{name}/checkpoints/step-000002", logged(Path("measured"), "eval_loss")[1]
    export_here(checkpoint, "--output_dir", "with-data")
    assert "sft_format" in Path("with-data/tokenizer_config.json").read_text()
    Path("data").rename("moved")
    assert export_here(checkpoint, "--output_dir", "exported")["saved_step"] == 2
    for model in (checkpoint, "exported"):
        summary = train_here("--eval_only", "--model_name_or_path", model, "--data_path", "moved")
        assert summary["evaluations"][0]["loss"] == pytest.approx(loss, rel=1e-5)
    Path(name, "settings.yaml").unlink()
    with pytest.raises(UserError, match="--model_name_or_path BASE"):
        export_here(checkpoint, "--output_dir", "alone")
    export_here(checkpoint, "--output_dir", "alone", "--model_name_or_path", "base")
    assert contents(Path("alone"))["model.safetensors"] == contents(Path("exported"))["model.safetensors"]


def test_a_result_is_known_as_a_runs_own():
    folder, again = Path("finished"), ["--config", "finished/settings.yaml"]
    for name in ("training.log", "training_curves.png", "notes.txt", "adapter/tokenizer.json"):
        (folder / name).write_text("earlier")
    before = contents(folder)
    with pytest.raises(UserError, match="already holds a model"):
        train_here(*again, strict=True)
    assert contents(folder) == before
    train_here(*again, "--max_steps", 2, "--overwrite_output_dir", strict=True)
    claim_log(parse_settings(again))
    assert {name for name, data in contents(folder).items() if data == b"earlier"} == {
        "training.log",
        "notes.txt",
    }
    assert checkpoints_in(folder) == ["finished", "step-000002"] and len(logged(folder, "loss")) == 2
