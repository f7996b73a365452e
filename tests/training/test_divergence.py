"""A run that has diverged, or could change nothing, is no success. A noisy or overfitting one is."""

import random

import pytest

from tests.runs import logged, stop_in, train_here
from tests.tiny import write_data
from utils.errors import UserError
from utils.model.transforms.trainable import Choices
from utils.training.divergence import find_divergence
from utils.training.evaluation import Evaluation
from utils.training.train_state import StepRecord, TrainState

TOO_FAST = ["--per_device_train_batch_size", 2, "--learning_rate", 3, "--lr_scheduler_type", "constant"]


def fails_at(losses, first_examples=None, labels=500, evaluations=()):
    """Unless `first_examples` gives their loss, the first step's examples are like those of the last."""
    state = TrainState(len(losses), Choices(False), "fp32", False)
    state.evaluations = [Evaluation(0, loss, 0, 0, 0) for loss in evaluations]
    for step, loss in enumerate(losses, start=1):
        state.add_step(StepRecord(step, 1, loss, 1, 1, 1, 1, False))
        now = first_examples or loss
        if find_divergence(state, lambda _, now=now: now, lambda _: labels):
            return step
    return None


def test_which_curves_have_diverged():
    assert fails_at([2.8, 20, 14, 11, 9] + [7.5] * 95) <= 25
    assert fails_at([2.8] + [7.5] * 9999) <= 125
    assert fails_at([5] + [0.3] * 49 + [6] * 150) <= 100  # no worse than at the start, but all is lost
    assert fails_at([2.8, 2.7], first_examples=12, evaluations=[2.8, 12.2]) == 2
    assert fails_at([2.8], first_examples=12) == 1


def test_which_curves_have_not():
    assert fails_at([2.8] * 3 + [12] * 12 + [2] * 85) is None
    assert fails_at([2.8] + [14 * 0.95**step for step in range(99)]) is None  # a slow recovery
    assert fails_at([0.1] + [4] * 49, first_examples=0.2) is None  # the first batch was an easy one
    assert fails_at([2.8, 1, 0.1], evaluations=[2.8, 9]) is None
    assert fails_at([0.5, 3, 1], first_examples=3, labels=1) is None
    for seed in range(200):
        rng = random.Random(seed)
        losses = [rng.choice([0.05, rng.expovariate(0.25)]) for _ in range(50)]
        assert fails_at(losses, first_examples=losses[0] + 1, labels=2) is None


def test_a_diverged_run_fails_early_alike_after_a_resume_and_is_not_advised_to_resume(flags, tmp_path):
    flags += [*TOO_FAST, "--max_steps", 60]
    with pytest.raises(UserError, match="diverged") as whole:
        train_here(*flags, "--output_dir", tmp_path / "whole")
    steps = len(logged(tmp_path / "whole", "loss"))
    assert steps <= 30 and not (tmp_path / "whole/model.safetensors").exists()
    stop_in(steps, *flags)  # between the step and its verdict
    with pytest.raises(UserError, match="--overwrite_output_dir") as resumed:
        train_here(*flags)
    assert f"after step {steps} of 60" in str(resumed.value) and f"after step {steps} of 60" in str(
        whole.value
    )
    with pytest.raises(UserError, match="diverged after step") as other:
        train_here(*flags, "--learning_rate", 1e-3)
    assert "resume" not in f"{whole.value} {resumed.value} {other.value}".replace(str(tmp_path), "")


@pytest.mark.parametrize(("evaluated", "more"), [(True, []), (True, ["--eval_at_end_only"]), (False, [])])
def test_one_step_can_diverge(evaluated, more, flags, data_folder, tmp_path):
    data = data_folder if evaluated else data_folder / "train.jsonl"
    with pytest.raises(UserError, match="diverged"):
        train_here(*flags, *TOO_FAST, "--max_steps", 1, "--data_path", data, *more)
    assert not (tmp_path / "out/summary.json").exists()


def test_overfitting_is_no_divergence(flags, tmp_path):
    more = ["--data_path", write_data(tmp_path / "data", train=1), "--learning_rate", 0.03, "--max_steps", 25]
    first, *_, last = train_here(*flags, *more)["evaluations"]
    assert last["loss"] > first["loss"] + 2


@pytest.mark.parametrize(
    "more",
    [
        "--learning_rate 0",
        "--lora_dim 2 --learning_rate 0 --lora_learning_rate 0",
        "--lora_dim 2 --only_optimize_lora --lora_learning_rate 0",
        "--max_steps 1 --num_warmup_steps 1",
        "--max_steps 1 --warmup_ratio 0.03 --lr_scheduler_type polynomial",
    ],
)
def test_a_rate_of_zero_at_every_step_is_refused(more, flags, tmp_path):
    with pytest.raises(UserError, match="0 at every step"):
        train_here(*flags, *more.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "more",
    ["--lora_dim 2 --learning_rate 0", "--max_steps 1 --num_warmup_steps 1 --lr_scheduler_type constant"],
)
def test_a_rate_that_moves_something_is_not(more, flags):
    first, last = train_here(*flags, *more.split())["evaluations"]
    assert first["loss"] != last["loss"]
