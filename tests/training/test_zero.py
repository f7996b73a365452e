"""Under ZeRO the weights are 16-bit, while their masters and the sum of their gradients lose nothing."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.resuming import RECIPE, assert_identical, weights_in
from tests.runs import WHOLE_IF_IT_FITS, logged, stop_in, train_here
from tests.tiny import error, write_model
from utils.training.trainer import Trainer

LAYOUTS = ["1", "2", "3", "2 --offload", "3 --offload"]
each_layout = pytest.mark.parametrize(
    "layout", [["--dtype", "bf16", "--zero_stage", *x.split()] for x in LAYOUTS], ids=LAYOUTS
)


@each_layout
def test_small_updates_reach_weights_that_bf16_cannot_hold(layout, flags, tmp_path, monkeypatch):
    path = write_model(tmp_path / "base") / "model.safetensors"
    start = {name: tensor * 1.001 for name, tensor in load_file(path).items()}
    save_file(start, path, {"format": "pt"})
    dtypes, finish = set(), Trainer.finish
    monkeypatch.setattr(
        Trainer, "finish", lambda *a: dtypes.update(p.dtype for p in a[0].parameters) or finish(*a)
    )
    train_here(*flags, *layout, "--model_name_or_path", path.parent, "--learning_rate", 1e-6)
    assert dtypes == {torch.bfloat16}
    name = "model.decoder.layers.0.fc2.weight"
    moved = (weights_in(tmp_path / "out")[name] - start[name]).abs()
    assert moved.median() == pytest.approx(1e-6, rel=0.05) and moved.max() < 1.1e-6


@each_layout
def test_gradients_add_up_in_fp32(layout, flags, tmp_path, monkeypatch):
    """Each later micro-batch is too small to move a bf16 sum, but together they show."""
    # Stage 1 rounds the whole sum once more, to send it.
    backward, more = Trainer.backward, 32 if layout[-1] == "1" else 4

    def many_more(self, batch, weight, is_last):
        loss = backward(self, batch, weight, False)
        for number in range(more):
            backward(self, batch, weight / 512, number == more - 1)
        return loss

    flags += [*layout, "--per_device_train_batch_size", 1, "--max_steps", 1]
    train_here(*flags, "--output_dir", tmp_path / "once")
    monkeypatch.setattr(Trainer, "backward", many_more)
    train_here(*flags)
    norms = [logged(tmp_path / name, "grad_norm")[0] for name in ("out", "once")]
    assert norms[0] / norms[1] == pytest.approx(1 + more / 512, rel=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's kernels do not promise the same bits")
@each_layout
def test_it_resumes_exactly_and_keeps_the_best(layout, flags, tmp_path):
    flags += [*RECIPE, *layout, "--max_steps", 3, "--keep_best"]
    train_here(*flags, "--output_dir", tmp_path / "whole")
    stop_in(2, *flags)
    train_here(*flags)
    assert_identical(tmp_path / "out", tmp_path / "whole")


@each_layout
def test_a_gradient_that_is_not_finite_skips_its_step(layout, flags, tmp_path, monkeypatch):
    backward, weights = Trainer.backward, iter([1, torch.nan, 1, 1])
    monkeypatch.setattr(
        Trainer, "backward", lambda self, b, w, last: backward(self, b, w * next(weights), last)
    )
    assert train_here(*flags, *layout, "--max_steps", 4)["skipped_steps"] == 1
    assert all(tensor.isfinite().all() for tensor in weights_in(tmp_path / "out").values())


def test_one_rank_at_stage_3_trains_as_at_stage_0(flags, tmp_path):
    flags += [*RECIPE, "--max_steps", 3]
    train_here(*flags, "--output_dir", tmp_path / "zero")
    assert train_here(*flags, "--zero_stage", 3, WHOLE_IF_IT_FITS)["memory_plan"]["zero_stage"] == 0
    got, want = (weights_in(tmp_path / name) for name in ("out", "zero"))
    assert max(error(got[name], want[name]) for name in want) < 1e-4
