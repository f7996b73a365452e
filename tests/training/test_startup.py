"""What the start-up checks find out is put right before the first step."""

import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.resuming import assert_identical, assert_same_update
from tests.runs import stop_in, train_here
from tests.tiny import write_model
from tests.training.test_faults import run_out_above
from utils import run
from utils.errors import UserError
from utils.training import startup_checks
from utils.training.trainer import Trainer

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="compares bit for bit")
ON_A_T4 = {"auto_dtype": "fp16"}


@pytest.fixture
def overflowing(flags, tmp_path):
    """Its weights fit fp16, but its residual stream does not."""
    path = write_model(tmp_path / "model", "llama") / "model.safetensors"
    weights = {name: t * (300 if "mlp" in name else 1) for name, t in load_file(path).items()}
    save_file(weights, path, metadata={"format": "pt"})
    more = ["--lora_dim", 2, "--per_device_train_batch_size", 4, "--add_eot_token"]
    return [*flags, "--model_name_or_path", path.parent, *more]


@on_cpu
@pytest.mark.parametrize("stage", [0, 3])
def test_auto_frees_the_fp16_model_and_goes_on_in_fp32(stage, overflowing, tmp_path, monkeypatch, caplog):
    flags = [*overflowing, "--zero_stage", stage]
    train_here(*flags, "--output_dir", tmp_path / "fp32")
    open_model, opened, alive = run.open_model, [], []

    def watched(*given):
        alive.extend(weight() is not None for weight in opened)
        loaded = open_model(*given)
        opened.append(weakref.ref(loaded.model.model.layers[0].mlp.up_proj.weight))
        return loaded

    gc.collect()
    with monkeypatch.context() as patched, caplog.at_level("INFO"):
        patched.setattr(run, "open_model", watched)
        stop_in(2, *flags, "--dtype", "auto", **ON_A_T4)
    assert alive == [False] and not [line for line in caplog.messages if "Not using" in line]
    assert [line for line in caplog.messages if "overflow" in line] == [
        "This model's activations overflow fp16, so it trains in fp32."
    ]
    summary = train_here(*flags, "--dtype", "auto", **ON_A_T4)
    assert (summary["dtype"], summary["resumed_after_step"]) == ("fp32", 2)
    assert_identical(tmp_path / "out", tmp_path / "fp32")


def test_bf16_serves_where_fp32_does_not_fit_and_stays_on_resuming(overflowing, monkeypatch, caplog):
    plan_memory = run.plan_memory

    def no_room_for_fp32(*given):
        if any(value is torch.float32 for value in given):
            raise UserError("This run needs more memory.")
        return plan_memory(*given)

    with monkeypatch.context() as patched, caplog.at_level("INFO"):
        patched.setattr(run, "plan_memory", no_room_for_fp32)
        stop_in(2, *overflowing, "--dtype", "auto", **ON_A_T4)
    assert "trains in emulated bf16" in caplog.text
    summary = train_here(*overflowing, "--dtype", "auto", **ON_A_T4)
    assert (summary["dtype"], summary["skipped_steps"]) == ("bf16", 0)


def test_fp16_that_was_asked_for_is_refused_and_a_model_that_fits_keeps_it(overflowing, opt_folder):
    with pytest.raises(UserError, match="overflow fp16"):
        train_here(*overflowing, "--dtype", "fp16")
    fitting = [*overflowing, "--model_name_or_path", opt_folder, "--dtype", "auto"]
    assert train_here(*fitting, **ON_A_T4)["dtype"] == "fp16"


def test_running_out_in_the_trial_tightens_the_plan_before_step_1(
    flags, smooth_folder, tmp_path, monkeypatch
):
    flags += [
        "--model_name_or_path",
        smooth_folder,
        "--per_device_train_batch_size",
        7,
        "--learning_rate",
        1e-3,
    ]
    train_here(*flags, "--output_dir", tmp_path / "roomy")
    accumulate, budgets = Trainer.accumulate, []
    monkeypatch.setattr(Trainer, "accumulate", lambda *a: budgets.append(a[0].plan.tokens) or accumulate(*a))
    monkeypatch.setattr(startup_checks, "_TIGHT", 0)
    run_out_above(monkeypatch, 64)
    tokens = train_here(*flags)["memory_plan"]["tokens"]
    assert tokens <= 64 and budgets == [tokens, tokens]
    assert_same_update(tmp_path / "out", tmp_path / "roomy", smooth_folder)
