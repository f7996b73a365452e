"""What a run saves loads in plain transformers and PEFT."""

from unittest.mock import patch

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests import reference
from tests.runs import train_here
from tests.tiny import ARCHITECTURES, VOCABULARY, write_model
from utils import run
from utils.model.loading import DTYPES
from utils.output import merged

LORA = ["--lora_dim", 4, "--lora_learning_rate", 2e-2, "--per_device_train_batch_size", 4]


@pytest.mark.parametrize("others", ["--only_optimize_lora", "--no-only_optimize_lora"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_model_and_the_adapter_both_reload_to_the_logged_loss(
    architecture, others, flags, data_folder, tmp_path
):
    base, out = write_model(tmp_path / "base", architecture), tmp_path / "out"
    first, last = train_here(*flags, "--model_name_or_path", base, *LORA, others)["evaluations"]
    rows = reference.read_rows(base, data_folder)[1]
    assert reference.mean_loss(reference.load(base), rows).item() == pytest.approx(first["loss"], rel=1e-5)
    assert last["loss"] != pytest.approx(first["loss"], rel=2e-4)
    adapted = PeftModel.from_pretrained(reference.load(base), out / "adapter")
    assert reference.mean_loss(adapted, rows).item() == pytest.approx(last["loss"], rel=1e-5)
    for model in (reference.load(out), adapted.merge_and_unload()):
        assert reference.mean_loss(model, rows).item() == pytest.approx(last["loss"], rel=1e-5)
    assert load_file(out / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert "packed" not in (out / "config.json").read_text()


@pytest.mark.parametrize("stage", [0, 3])
def test_a_model_saved_in_shards_is_the_same_model(stage, flags, tmp_path, monkeypatch):
    train_here(*flags, *LORA, "--zero_stage", stage, "--output_dir", tmp_path / "whole")
    monkeypatch.setattr(merged, "SHARD_BYTES", 100_000)
    train_here(*flags, *LORA, "--zero_stage", stage)
    assert len(list((tmp_path / "out").glob("model-*-of-*.safetensors"))) > 3
    whole, sharded = (reference.load(tmp_path / name).state_dict() for name in ("whole", "out"))
    assert all(torch.equal(sharded[name], whole[name]) for name in whole)


@pytest.mark.parametrize(("stored", "rate"), [(torch.bfloat16, 1e-4), (torch.float16, 1e-5)])
def test_an_update_below_the_gap_between_two_numbers_is_kept_in_the_bases_dtype(
    stored, rate, flags, tmp_path
):
    base, out = write_model(tmp_path / "base", dtype=stored), tmp_path / "out"
    flags += [*LORA, "--model_name_or_path", base, "--only_optimize_lora", "--lora_learning_rate", rate]
    assert DTYPES[train_here(*flags)["save_dtype"]] == stored
    model = AutoModelForCausalLM.from_pretrained(out)
    assert model.dtype == stored
    exact = PeftModel.from_pretrained(reference.load(base), out / "adapter").merge_and_unload()
    start, got, want = (
        torch.cat([p.detach().double().flatten() for p in m.parameters()])
        for m in (reference.load(base), model, exact)
    )

    def share_kept(weights):
        return float((weights - start) @ (want - start) / (want - start).square().sum())

    assert share_kept(want.to(stored)) < 0.6 and share_kept(got) == pytest.approx(1, abs=0.05)
    assert torch.equal(got[want == start], start[want == start])


def test_the_rounding_is_the_same_after_a_resume_and_under_zero_3(flags, tmp_path):
    base = write_model(tmp_path / "base", dtype=torch.bfloat16)
    flags += [*LORA, "--model_name_or_path", base, "--max_steps", 3]
    train_here(*flags, "--save_steps", 3, "--output_dir", tmp_path / "whole")
    with patch.object(run, "export", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        train_here(*flags, "--save_steps", 3)
    assert train_here(*flags, "--zero_stage", 3)["resumed_after_step"] == 3
    whole, resumed = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "out"))
    assert whole == resumed


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("architecture", ["opt", "llama", "gemma2"])
def test_an_added_end_token_is_learned_with_frozen_embeddings(
    architecture, stage, flags, data_folder, tmp_path
):
    base, out = write_model(tmp_path / "base", architecture), tmp_path / "out"
    summary = train_here(
        *flags,
        *LORA,
        "--model_name_or_path",
        base,
        "--only_optimize_lora",
        "--add_eot_token",
        "--zero_stage",
        stage,
    )
    assert AutoTokenizer.from_pretrained(out).encode("w1 <|endoftext|>")[-1] == VOCABULARY
    assert VOCABULARY in GenerationConfig.from_pretrained(out).eos_token_id
    before, after = reference.load(base), reference.load(out)
    old, new = before.lm_head.weight, after.lm_head.weight
    assert torch.equal(new[:VOCABULARY], old) and (new[VOCABULARY] - old.mean(0)).abs().max() > 1e-3
    rows = [
        torch.cat([row[:-1], torch.tensor([VOCABULARY])]) for row in reference.read_rows(base, data_folder)[1]
    ]
    before.resize_token_embeddings(VOCABULARY + 1)
    for model in (after, PeftModel.from_pretrained(before, out / "adapter")):
        assert reference.mean_loss(model, rows).item() == pytest.approx(
            summary["evaluations"][-1]["loss"], rel=1e-5
        )
