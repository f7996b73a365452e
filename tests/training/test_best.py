"""--keep_best and --early_stopping_patience, on a run that overfits."""

import json
import shutil

import pytest
import torch

from tests import reference
from tests.resuming import assert_identical, checkpoints_in, summary_of, weights_in
from tests.runs import export_here, logged, stop_in, train_here, train_on_two_ranks
from tests.tiny import WORDS
from utils.errors import UserError
from utils.training import loop
from utils.training.best import steps_between_evaluations


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """Learning which words occur lowers the evaluation loss, and learning their order raises it."""
    folder, words = tmp_path_factory.mktemp("few"), WORDS[:10]
    for name, order in (("train", words), ("test", words[::-1])):
        rows = ({"prompt": order[n], "chosen": " " + " ".join(order[n + 1 :])} for n in range(4))
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture(scope="module")
def overfits(opt_folder, few):
    """The rate is constant, so a shorter run takes the same steps."""
    given = ["--model_name_or_path", opt_folder, "--data_path", few, "--lr_scheduler_type", "constant"]
    return [*given, "--per_device_train_batch_size", 2, "--learning_rate", 6e-3, "--max_steps", 14]


@pytest.fixture(scope="module")
def stopped(overfits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    train_here(*overfits, "--early_stopping_patience", 3, "--output_dir", folder)
    return folder


def saved_loss(folder, data):
    return reference.mean_loss(reference.load(folder), reference.read_rows(folder, data)[1]).item()


def same_weights(*folders):
    got, want = map(weights_in, folders)
    return want and all(torch.equal(got[name], want[name]) for name in want)


def test_the_best_step_is_saved_and_patience_stops_the_run(overfits, stopped, few, tmp_path):
    summary = train_here(*overfits, "--keep_best", "--output_dir", tmp_path / "kept")
    losses, best = logged(tmp_path / "kept", "eval_loss"), summary["saved_step"]
    assert len(losses) == 15 and 0 < best == losses.index(min(losses)) < 10 and not summary["stopped_early"]
    assert saved_loss(tmp_path / "kept", few) == pytest.approx(min(losses), rel=1e-5)
    train_here(*overfits, "--max_steps", best, "--output_dir", tmp_path / "short")
    assert same_weights(tmp_path / "kept", tmp_path / "short") and same_weights(stopped, tmp_path / "short")
    assert logged(stopped, "eval_loss") == losses[: best + 4] and summary_of(stopped)["stopped_early"]


def test_without_the_flags_a_worse_end_is_pointed_out(overfits, tmp_path, caplog):
    assert train_here(*overfits, "--max_steps", 2, "--output_dir", tmp_path)["saved_step"] == 2
    assert "--keep_best" not in caplog.text
    summary = train_here(*overfits, "--max_steps", 20, "--output_dir", tmp_path / "long")
    assert f"of step {summary['best_step']}. The last step is saved; --keep_best" in caplog.text


@pytest.mark.parametrize("after_best", [0, 2, 3])
def test_a_stop_or_a_kill_changes_nothing(after_best, overfits, stopped, tmp_path):
    best, out = summary_of(stopped)["saved_step"], tmp_path / "out"
    flags = [*overfits, "--early_stopping_patience", 3, "--output_dir", out, "--save_steps", 1]
    stop_in(best + after_best, *flags)  # which saves before that step's evaluation
    if after_best == 2:
        export_here(out / "checkpoints" / checkpoints_in(out)[-1], "--output_dir", tmp_path / "exported")
        assert same_weights(tmp_path / "exported", stopped)
        last = out / "checkpoints" / checkpoints_in(out)[-1]
        assert export_here(last, "--last_step", "--output_dir", tmp_path / "last")["saved_step"] == best + 2
        shutil.rmtree(last)  # as after a kill
    assert train_here(*flags)["resumed_after_step"]
    assert_identical(out, stopped)


def test_a_run_that_diverges_still_saves_its_best_step(overfits, stopped, tmp_path, monkeypatch, caplog):
    step = summary_of(stopped)["saved_step"] + 1
    monkeypatch.setattr(loop, "find_divergence", lambda state, **_: "it blew up" * (state.step == step))
    assert train_here(*overfits, "--keep_best", "--output_dir", tmp_path)["optimizer_steps"] == step
    assert same_weights(tmp_path, stopped) and "because it blew up" in caplog.text


def test_if_no_step_helps_the_run_says_so(overfits, opt_folder, data_folder, tmp_path, caplog):
    train_here(
        *overfits, "--eval_data_path", data_folder, "--early_stopping_patience", 1, "--output_dir", tmp_path
    )
    assert same_weights(tmp_path, opt_folder) and "no step lowered" in caplog.text


def test_there_must_be_something_to_evaluate_on(overfits, few, tmp_path):
    with pytest.raises(UserError, match=r"(?s)--keep_best compares evaluations.*--eval_data_path"):
        train_here(*overfits, "--data_path", few / "train.jsonl", "--keep_best", "--output_dir", tmp_path)


def test_evaluations_are_frequent_but_cost_little():
    cases = [(5, 500, 16), (300, 500, 32), (1000, 200, 16), (100_000, 500, 16)]
    assert [steps_between_evaluations(*case) for case in cases] == [1, 30, 38, 2000]


def test_two_ranks_keep_resume_and_evaluate_under_every_stage(overfits, stopped, few, tmp_path):
    best, runs = summary_of(stopped)["saved_step"], []
    flags = [*overfits, "--early_stopping_patience", 3]
    stop_in(best + 2, *flags, "--output_dir", tmp_path / "stage3")
    for stage in (0, 2, 3):
        layout = ["--zero_stage", stage, "--per_device_train_batch_size", 1, "--save_steps", 1]
        runs.append([*flags, *layout, "--output_dir", tmp_path / f"stage{stage}"])
    runs.append([*runs[-1], "--lora_dim", 2, "--dtype", "bf16", "--output_dir", tmp_path / "lora"])
    checkpoint = tmp_path / f"stage2/checkpoints/step-{best + 3:06}"
    evaluated = {"0": (stopped, 0), "3": (checkpoint, 3), "adapter": (tmp_path / "lora/adapter", 3)}
    for name, (model, stage) in evaluated.items():
        given = ["--model_name_or_path", model, "--data_path", few, "--zero_stage", stage]
        runs.append(["--eval_only", *given, "--output_dir", tmp_path / name])
    train_on_two_ranks(runs, tmp_path)

    def evaluated_loss(name):
        return json.loads((tmp_path / name / "evaluation/summary.json").read_text())["evaluations"][0]["loss"]

    losses = logged(stopped, "eval_loss")
    export_here(tmp_path / f"stage3/checkpoints/step-{best + 3:06}", "--output_dir", tmp_path / "exported")
    for name in ("stage0", "stage2", "stage3", "exported"):
        assert logged(tmp_path / name, "eval_loss") == pytest.approx(losses, rel=1e-4)
        assert saved_loss(tmp_path / name, few) == pytest.approx(min(losses), rel=1e-4)
    assert [evaluated_loss("0"), evaluated_loss("3")] == pytest.approx([min(losses), losses[-1]], rel=1e-4)
    assert evaluated_loss("adapter") == pytest.approx(min(logged(tmp_path / "lora", "eval_loss")), rel=2e-3)
