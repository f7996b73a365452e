"""--init_adapter with a checkpoint's folder."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import reference
from tests.runs import train_here
from tests.tiny import VOCABULARY, write_model
from utils.errors import UserError

# Of tests/tiny.py's Llama: v_proj at rank 2 with alpha 3, rsLoRA and dropout 0.1, and --add_eot_token.
RELEASED = Path(__file__).parents[1] / "fixtures/initial_checkpoint/version-0.1"
STEPS = ["--max_steps", 2, "--save_steps", 2, "--learning_rate", 1e-2, "--lora_learning_rate", 1e-2]
LAST = "checkpoints/step-000002"


def losses(summary):
    return [evaluation["loss"] for evaluation in summary["evaluations"]]


def test_a_checkpoint_of_the_first_release_brings_its_weights_scaling_and_end_token(
    flags, data_folder, tmp_path
):
    base = write_model(tmp_path / "base", "llama")
    summary = train_here(*flags, "--model_name_or_path", base, "--init_adapter", RELEASED, "--max_steps", 1)
    stored, model = load_file(RELEASED / "tensors-00001.safetensors"), reference.load(base)
    model.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
    for name, weight in model.state_dict().items():
        prefix = f"weight/{name.removesuffix('weight')}"
        if "v_proj" in name:
            weight += (
                3 / 2**0.5 * (stored[prefix + "lora_right_weight"] @ stored[prefix + "lora_left_weight"]).T
            )
        elif len(weight) == VOCABULARY + 1:
            weight[VOCABULARY] = stored[prefix + "token_row"]
    rows = reference.read_rows(base, data_folder)[1]
    rows = [torch.cat([row[:-1], torch.tensor([VOCABULARY])]) for row in rows]
    assert losses(summary)[0] == pytest.approx(reference.mean_loss(model, rows).item(), rel=1e-5)
    assert "lora_dropout: 0.1" in (tmp_path / "out/settings.yaml").read_text()


def test_what_a_checkpoints_run_began_with_and_kept_frozen_is_carried_on(flags, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    ended = train_here(*flags, *STEPS, "--lora_dim", 2, "--output_dir", first)  # tied embeddings train too
    began = train_here(
        *flags, *STEPS, "--init_adapter", first / LAST, "--only_optimize_lora", "--output_dir", second
    )
    assert losses(began)[0] == pytest.approx(losses(ended)[-1], rel=1e-6)
    third = train_here(*flags, *STEPS, "--init_adapter", second / LAST)
    assert losses(third)[0] == pytest.approx(losses(began)[-1], rel=1e-6)
    shutil.rmtree(first)
    with pytest.raises(UserError, match=r"began with --init_adapter .* no longer there"):
        train_here(*flags, "--init_adapter", second / LAST, "--output_dir", tmp_path / "fourth")


def test_a_checkpoint_that_cannot_be_used_is_refused(flags, tmp_path):
    checkpoint = shutil.copytree(RELEASED, tmp_path / "run/checkpoints/step-000003")
    with pytest.raises(UserError, match=r"(?s)last checkpoint in it, give .*step-000003"):
        train_here(*flags, "--init_adapter", tmp_path / "run")
    with pytest.raises(UserError, match=r"--lora_dim is 8, but.*made with 2"):
        train_here(*flags, "--init_adapter", checkpoint, "--lora_dim", 8)
    with pytest.raises(UserError, match="Give the model that the adapter was trained on"):
        train_here(*flags, "--init_adapter", checkpoint)
    tensors = checkpoint / "tensors-00001.safetensors"
    tensors.write_bytes(tensors.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UserError, match="does not match its checksum"):
        train_here(*flags, "--init_adapter", checkpoint)
    state = checkpoint / "state.json"
    state.write_text(state.read_text().replace('"--lora_dim": 2', '"--lora_dim": 0'))
    with pytest.raises(UserError, match="a run without LoRA"):
        train_here(*flags, "--init_adapter", checkpoint)
