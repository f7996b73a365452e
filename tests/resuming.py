"""What the tests of checkpoints share: a recipe in which all state matters, and the meaning of "the same"."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file

from tests.runs import logged
from tests.tiny import error

# Two epochs of four steps, each of several micro-batches.
RECIPE = [
    *("--lora_dim", 3, "--dropout", 0.1, "--num_train_epochs", 2, "--num_warmup_steps", 2),
    *("--per_device_train_batch_size", 4, "--max_tokens_per_micro_batch", 45, "--weight_decay", 0.1),
    *("--learning_rate", 2e-3, "--lora_learning_rate", 1e-2, "--save_dtype", "fp32"),
]
all_faults = pytest.mark.skipif(not os.environ.get("STEP1_ALL_FAULTS"), reason="set STEP1_ALL_FAULTS=1")


def summary_of(output):
    return json.loads((output / "summary.json").read_text())


def checkpoints_in(output):
    return sorted(path.name for path in output.glob("checkpoints/*"))


def weights_in(folder):
    return {
        name: tensor for path in folder.glob("model*.safetensors") for name, tensor in load_file(path).items()
    }


def assert_identical(output, reference):
    got, want = (weights_in(folder) for folder in (output, reference))
    assert want and (
        got.keys() == want.keys() and [name for name in want if not torch.equal(got[name], want[name])] == []
    )
    for key in ("step", "loss", "tokens", "learning_rate", "grad_norm", "eval_loss"):
        assert logged(output, key) == logged(reference, key), key
    for key in ("optimizer_steps", "train_tokens"):
        assert summary_of(output)[key] == summary_of(reference)[key]


def assert_same_update(output, reference, base, weights_within=1e-3, losses_within=1e-5):
    got, want, start = (weights_in(folder) for folder in (output, reference, base))
    assert got.keys() == want.keys() == start.keys()
    for name in want:
        if not name.endswith("k_proj.bias"):  # it has no effect, so its update is rounding noise
            assert error(got[name] - start[name], want[name] - start[name]) < weights_within, name
    for key in ("loss", "eval_loss"):
        assert logged(output, key) == pytest.approx(logged(reference, key), rel=losses_within)


def contents(folder):
    """Every file's bytes, by its relative name."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
