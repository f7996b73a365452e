"""metrics.jsonl, the picture and the trackers show one continuous run, also across a resume."""

import json
import math
import shutil
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.resuming import RECIPE
from tests.runs import logged, signal_in, train_here
from utils.errors import Stopped, UserError
from utils.output import curves
from utils.settings.command_line import parse_settings
from utils.training import trackers


def resume_with_a_step_to_redo(flags, out, **options):
    """As after a kill, step 4 is logged but in no checkpoint."""
    flags = [*flags, *RECIPE, "--save_steps", 3, "--eval_steps", 3]
    with signal_in(5), pytest.raises(Stopped):
        train_here(*flags)
    shutil.rmtree(out / "checkpoints/step-000004")
    return train_here(*flags, **options)


def test_the_files_and_curves_of_a_resumed_run(flags, tmp_path):
    out, board = tmp_path / "out", ["--enable_tensorboard", "--tensorboard_path", tmp_path / "board"]
    summary = resume_with_a_step_to_redo([*flags, *board, "--train_on", "completion"], out, draw=True)
    assert [evaluation["step"] for evaluation in summary["evaluations"]] == [0, 3, 4, 6, 8]
    assert logged(out, "step") == [0, 1, 2, 3, 3, 4, 4, 5, 6, 6, 7, 8, 8]
    assert logged(out, "eval_ppl") == pytest.approx([math.exp(loss) for loss in logged(out, "eval_loss")])
    events = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx(logged(out, "loss"))
    assert parse_settings(["--config", str(out / "settings.yaml")]).eval_steps == 3

    assert (out / "training_curves.png").read_bytes().startswith(b"\x89PNG")
    figure = curves.make_figure(
        [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    )
    drawn = [list(line.get_ydata()) for axes in figure.axes for line in axes.lines]
    speeds = [
        tokens / seconds
        for tokens, seconds in zip(logged(out, "tokens"), logged(out, "seconds"), strict=True)
    ]
    keys = ("loss", "eval_loss", "eval_ppl", "eval_token_accuracy", "eval_exact_match")
    keys += ("learning_rate", "grad_norm")
    assert drawn == [*(logged(out, key) for key in keys), speeds]


def test_a_long_run_with_skipped_steps_and_no_evaluation_is_drawn():
    step = {"tokens": 10, "seconds": 1, "learning_rate": 0.1, "grad_norm": None}
    rows = [step | {"step": number, "loss": None if number == 50 else 2.0} for number in range(1, 200)]
    assert list(curves.make_figure(rows).axes[0].lines[-1].get_ydata()) == pytest.approx([2.0] * 199)


def test_if_drawing_fails_the_model_is_still_saved(flags, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    train_here(*flags, draw=True)
    assert (tmp_path / "out/model.safetensors").exists() and "was not drawn" in caplog.text


def test_mlflow_gets_one_run_across_a_resume(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    client = pytest.importorskip("mlflow").MlflowClient()
    resume_with_a_step_to_redo([*flags, "--report_to", "mlflow"], tmp_path / "out")
    (run,) = client.search_runs([client.get_experiment_by_name("step1-sft").experiment_id])
    assert (run.info.status, run.data.params["lora_dim"]) == ("FINISHED", "3")
    for name, key in (("train/loss", "loss"), ("eval/ppl", "eval_ppl")):
        points = {point.step: point.value for point in client.get_metric_history(run.info.run_id, name)}
        assert [points[step] for step in sorted(points)] == pytest.approx(logged(tmp_path / "out", key))


def test_a_tracker_that_fails_in_mid_run_is_dropped(flags, tmp_path, monkeypatch, caplog):
    log = trackers._TensorBoard.log
    monkeypatch.setattr(
        trackers._TensorBoard, "log", lambda self, values, step: log(self, values, step) or 1 / (2 - step)
    )
    assert train_here(*flags, "--max_steps", 3, "--report_to", "tensorboard")["optimizer_steps"] == 3
    assert caplog.text.count("no longer reporting to tensorboard") == 1
    events = EventAccumulator(str(tmp_path / "out/step1-sft")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [1, 2]


@pytest.mark.parametrize(("name", "complaint"), [("wanbd", "Choose from.*wandb"), ("aim", "pip install aim")])
def test_a_tracker_that_is_unknown_or_missing_is_refused(name, complaint, flags, monkeypatch):
    monkeypatch.setattr("accelerate.tracking.get_available_trackers", list)
    with pytest.raises(UserError, match=complaint):
        train_here(*flags, "--report_to", name)
