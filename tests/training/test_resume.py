"""A run that is stopped and started again ends as if nothing had happened."""

import json
import resource
import shutil
import signal
from contextlib import contextmanager
from dataclasses import fields

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.resuming import assert_identical, assert_same_update, checkpoints_in, summary_of
from tests.runs import logged, signal_in, stop_in, train_here
from tests.tiny import write_data
from utils import checkpoint_format
from utils.errors import Stopped, UserError
from utils.machine import memory_plan, memory_prediction
from utils.output.folder import check_folder, locked
from utils.settings import Settings
from utils.settings.command_line import parse_settings
from utils.training import checkpoints, evaluation, loop, loss_scale, resume_rules, train_state

# Most of these compare bit for bit, which a GPU's kernels do not promise.
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def check(*flags):
    check_folder(parse_settings(list(map(str, flags))))


@pytest.fixture(scope="module")
def whole(recipe, tmp_path_factory):
    output = tmp_path_factory.mktemp("whole")
    train_here(*recipe, "--output_dir", output)
    return output


@pytest.fixture(scope="module")
def _stopped(recipe, tmp_path_factory):
    output = tmp_path_factory.mktemp("stopped")
    stop_in(6, *recipe, "--save_steps", 2, "--output_dir", output)
    return output


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def again(recipe, _stopped, out):
    """The flags of a run that has the checkpoints of steps 4 and 5."""
    shutil.copytree(_stopped, out)
    assert checkpoints_in(out) == ["step-000004", "step-000005"]
    return [*recipe, "--output_dir", out]


@on_cpu
@pytest.mark.parametrize(
    "layout",
    [
        "--zero_stage 0 --lora_dropout 0.1",
        "--zero_stage 1 --dtype bf16",
        "--zero_stage 2 --offload --lora_dim 0",
        "--zero_stage 3 --gradient_checkpointing --add_eot_token --only_optimize_lora",
        "--zero_stage 3 --offload --dtype bf16",
    ],
)
def test_a_run_stopped_twice_ends_bit_for_bit_the_same(layout, recipe, out, tmp_path, monkeypatch):
    flags = [*recipe, *layout.split()]
    train_here(*flags, "--output_dir", tmp_path / "whole")
    flags += ["--output_dir", out]
    monkeypatch.setattr(checkpoint_format, "SHARD_BYTES", 100_000)
    first = stop_in(3, *flags)  # in mid-step
    assert first.exit_code == 143 and "Stopped after step 2 of 8" in str(first)
    assert "after step 4" in str(stop_in(4, *flags))  # in a step's last micro-batch, so the step is finished
    assert train_here(*flags, "--save_steps", 3)["resumed_after_step"] == 4
    assert_identical(out, tmp_path / "whole")


@on_cpu
def test_the_loss_scale_resumes(recipe, out, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "FIRST", 2.0**10)
    monkeypatch.setattr(loss_scale, "_GROW_AFTER_STEPS", 2)
    flags = [*recipe, "--dtype", "fp16", "--max_steps", 4, "--save_steps", 4]
    train_here(*flags, "--output_dir", tmp_path / "whole")
    stop_in(2, *flags, "--output_dir", out)
    train_here(*flags, "--output_dir", out)
    assert_identical(out, tmp_path / "whole")
    assert checkpoint_format.read_state(out / "checkpoints/step-000004")["loss_scale"] == [2.0**12, 4]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("layout", ["0", "2", "2 --offload", "3", "3 --offload"])
def test_a_run_resumes_on_a_gpu(layout, dtype, recipe, smooth_folder, out, tmp_path):
    """Other dropout masks, or lost moments, would move each weight's update by more than a third."""
    flags = [*recipe, "--dtype", dtype, "--zero_stage", *layout.split()]
    train_here(*flags, "--output_dir", tmp_path / "whole")
    stop_in(3, *flags, "--output_dir", out)
    assert train_here(*flags, "--output_dir", out, "--save_steps", 3)["resumed_after_step"] == 2
    assert_same_update(out, tmp_path / "whole", smooth_folder, weights_within=0.1, losses_within=1e-3)


def test_a_run_moves_between_stages_and_budgets(recipe, smooth_folder, out, tmp_path):
    flags = [*recipe, "--dropout", 0]
    train_here(*flags, "--output_dir", tmp_path / "whole")
    flags += ["--output_dir", out]
    stop_in(3, *flags, "--zero_stage", 3)
    stop_in(6, *flags, "--zero_stage", 2, "--offload", "--gradient_checkpointing")
    halves = ["--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 2]
    summary = train_here(*flags, *halves, "--max_tokens_per_micro_batch", 100)
    assert (summary["resumed_after_step"], summary["memory_plan"]["tokens"]) == (5, 100)
    assert_same_update(out, tmp_path / "whole", smooth_folder)


@on_cpu
def test_the_memory_plan_is_reused_while_it_fits(flags, out, tmp_path, monkeypatch):
    flags += ["--per_device_train_batch_size", 7, "--dropout", 0.1, "--max_steps", 3]
    with monkeypatch.context() as busy_machine:
        busy_machine.setitem(memory_plan.FULL_SPEED_TOKENS, "cpu", 60)
        train_here(*flags, "--output_dir", tmp_path / "whole")
        stop_in(2, *flags)
    shutil.copytree(out, tmp_path / "other")
    assert train_here(*flags)["memory_plan"]["tokens"] == 60
    assert_identical(out, tmp_path / "whole")
    working, too_much = memory_prediction.working_bytes, memory_prediction.Peak(2**50, 0)
    monkeypatch.setattr(
        memory_prediction, "working_bytes", lambda *a: too_much if a[2].tokens == 60 else working(*a)
    )
    assert train_here(*flags, "--output_dir", tmp_path / "other")["memory_plan"]["tokens"] != 60


@on_cpu
def test_a_signal_during_evaluation_costs_neither_it_nor_the_step(recipe, whole, out, monkeypatch):
    def signalled(trainer, examples, step, most):
        if step == 8:
            signal.raise_signal(signal.SIGINT)
        return evaluation.evaluate(trainer, examples, step, most)

    before = signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patched, pytest.raises(Stopped, match="after step 8 of 8") as stopped:
        patched.setattr(loop, "evaluate", signalled)
        train_here(*recipe, "--output_dir", out)
    assert stopped.value.exit_code == 130 and signal.getsignal(signal.SIGINT) is before
    train_here(*recipe, "--output_dir", out)
    assert_identical(out, whole)


def test_a_second_ctrl_c_does_not_wait(recipe, out):
    once, twice = signal_in(2, signal.SIGINT), signal_in(2, signal.SIGINT)
    with once, twice, pytest.raises(KeyboardInterrupt):
        train_here(*recipe, "--output_dir", out)


def test_checkpoints_come_by_the_clock_and_go_with_the_finished_run(recipe, out, monkeypatch, caplog):
    def saved_steps():
        caplog.clear()
        with caplog.at_level("INFO"):
            train_here(*recipe, "--output_dir", out, "--max_steps", 3)
        return [int(line[-6:]) for line in caplog.messages if line.startswith("Saved the checkpoint")]

    assert saved_steps() == []
    monkeypatch.setattr(train_state, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(loop, "SECONDS_NOT_WORTH_A_CHECKPOINT", 0)
    assert saved_steps() == [1, 2, 3] and not (out / "checkpoints").exists()


def test_a_checkpoint_holds_trainable_state_and_no_pickle(again, whole, out):
    path = out / "checkpoints/step-000005"
    assert {file.suffix for file in path.iterdir()} == {".json", ".safetensors"}
    tensors = load_file(path / "tensors-00001.safetensors")
    assert sum(map(torch.numel, tensors.values())) == 3 * summary_of(whole)["trainable_parameters"]


@pytest.mark.parametrize(
    ("more", "shown"),
    [
        ("--learning_rate 0.5 --seed 7", r"(?s)--seed: 1234 -> 7.*--learning_rate: 0.002 -> 0.5"),
        ("--max_steps 20", "--max_steps: not given -> 20"),
        ("--gradient_accumulation_steps 2", r"examples per step .*: 4 -> 8"),
    ],
)
def test_changed_settings_are_refused_with_the_difference(more, shown, again, out):
    before = (out / "metrics.jsonl").read_text()
    with pytest.raises(UserError, match=shown):
        train_here(*again, *more.split())
    assert checkpoints_in(out) == ["step-000004", "step-000005"]
    assert (out / "metrics.jsonl").read_text() == before


def test_the_model_and_data_may_move_but_not_change(again, smooth_folder, tmp_path):
    data, model = write_data(tmp_path / "data"), shutil.copytree(smooth_folder, tmp_path / "model")
    moved = [*again, "--data_path", data, "--model_name_or_path", model]
    rows, weights = (data / "train.jsonl").read_text(), load_file(smooth_folder / "model.safetensors")
    (data / "train.jsonl").write_text(rows.replace(rows.split()[2].strip('",'), "<unk>", 1))
    with pytest.raises(UserError, match=r"training data: 13 examples.* -> 13 examples"):
        train_here(*moved)
    (data / "train.jsonl").write_text(rows)
    save_file(
        {k: v * (2 if "fc1.weight" in k else 1) for k, v in weights.items()}, model / "model.safetensors"
    )
    with pytest.raises(UserError, match="the model's weights"):
        train_here(*moved)
    save_file(weights, model / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"activation_function": "relu"}))
    with pytest.raises(UserError, match=r"activation_function in config\.json: gelu -> relu"):
        train_here(*moved)
    (model / "config.json").write_text(json.dumps(config | {"transformers_version": "9.0"}, sort_keys=True))
    assert train_here(*moved)["resumed_after_step"] == 5


def test_every_flag_that_may_change_exists():
    assert set(resume_rules.MAY_CHANGE) <= {flag.name for flag in fields(Settings)}


def test_overwriting_starts_afresh_and_a_finished_run_is_refused(again, out):
    (out / "checkpoints/mine.txt").touch()
    check(*again)
    summary = train_here(*again, "--seed", 7, "--save_steps", 3, "--overwrite_output_dir")
    assert summary["resumed_after_step"] is None
    assert checkpoints_in(out) == ["finished", "mine.txt", "step-000006", "step-000008"]
    with pytest.raises(UserError, match="already holds a model"):
        check(*again)
    assert "without --overwrite_output_dir" in str(stop_in(3, *again, "--overwrite_output_dir"))
    check(*again)  # the old model is still there, and does not stand in the way


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@on_cpu
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tensors-00001.safetensors", flip_a_bit),
        ("state.json", lambda path: path.unlink()),
        ("manifest.json", lambda path: path.write_text("")),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(name, damage, again, whole, out, caplog):
    damage(out / "checkpoints/step-000005" / name)
    assert train_here(*again, "--save_steps", 5)["resumed_after_step"] == 4
    assert "step-000005 is damaged" in caplog.text and name in caplog.text
    assert_identical(out, whole)


def test_with_no_usable_checkpoint_nothing_is_discarded(again, out):
    for path in out.glob("checkpoints/*/*.safetensors"):
        flip_a_bit(path)
    with pytest.raises(UserError, match="Every checkpoint"):
        train_here(*again)
    (out / "checkpoints/step-000005/manifest.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(UserError, match="format version 2"):
        train_here(*again)
    assert checkpoints_in(out) == ["step-000004", "step-000005"]


def test_two_runs_cannot_write_to_one_folder(again, out):
    with locked(out):
        with pytest.raises(UserError, match="Another run"):
            check(*again, "--overwrite_output_dir")
        with pytest.raises(UserError, match="Another run"):
            train_here(*again, "--overwrite_output_dir")
    assert checkpoints_in(out) == ["step-000004", "step-000005"]


def test_on_a_small_disk_the_older_checkpoint_makes_room(again, out, monkeypatch):
    seen, write = [], checkpoints.write_checkpoint
    monkeypatch.setattr(
        checkpoints, "write_checkpoint", lambda *a: seen.append(checkpoints_in(out)) or write(*a)
    )
    monkeypatch.setattr(checkpoints, "free_bytes", lambda _: 1000)
    train_here(*again, "--save_steps", 6)
    assert seen == [["step-000005"], ["step-000006"]]
    assert checkpoints_in(out) == ["finished", "step-000008"]


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@on_cpu
def test_writes_that_fail_stop_no_training_and_lose_no_checkpoint(again, whole, out, caplog):
    with files_limited_to(40_000), pytest.raises(UserError, match=r"(?s)Saving failed.*after step 5"):
        train_here(*again, "--save_steps", 1)
    assert caplog.text.count("could not be saved") == 3 and len(logged(out, "loss")) == 8
    assert checkpoints_in(out) == ["step-000004", "step-000005"]
    train_here(*again)
    assert_identical(out, whole)
