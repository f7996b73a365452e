"""What a run saves loads in plain transformers and PEFT, and a failure damages nothing."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests import reference
from tests.runs import train_here
from tests.tiny import ARCHITECTURES, END, VOCABULARY, error, write_model
from utils import run
from utils.errors import UserError
from utils.output import export, folder, merged
from utils.output.folder import check_folder, check_space

LORA = ["--lora_dim", 4, "--lora_learning_rate", 2e-2, "--per_device_train_batch_size", 4]
LOGS = ("metrics.jsonl", "settings.yaml", "training_curves.png")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in LOGS)
    return {path.relative_to(folder): path.read_bytes() for path in files}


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
    monkeypatch.setattr(merged, "SHARD_BYTES", 1000)
    train_here(*flags, *LORA, "--zero_stage", stage)
    assert len(list((tmp_path / "out").glob("model-*-of-00003.safetensors"))) == 3
    whole, sharded = (reference.load(tmp_path / name).state_dict() for name in ("whole", "out"))
    assert all(torch.equal(sharded[name], whole[name]) for name in whole)


@pytest.mark.parametrize(
    ("stored", "rate", "saved"),
    [
        (torch.bfloat16, 1e-1, torch.bfloat16),
        (torch.bfloat16, 2e-3, torch.float32),
        (torch.float16, 2e-3, torch.float16),
        (torch.float16, 1e-5, torch.float32),
    ],
)
def test_the_saved_dtype_keeps_the_update(stored, rate, saved, flags, tmp_path):
    base, out = write_model(tmp_path / "base", dtype=stored), tmp_path / "out"
    train_here(
        *flags,
        *LORA,
        "--model_name_or_path",
        base,
        "--dtype",
        "bf16",
        "--only_optimize_lora",
        "--lora_learning_rate",
        rate,
    )
    model = AutoModelForCausalLM.from_pretrained(out)
    assert model.dtype == saved
    exact = PeftModel.from_pretrained(reference.load(base), out / "adapter").merge_and_unload()
    start, got, want = (
        torch.cat([p.float().flatten() for p in m.parameters()]) for m in (reference.load(base), model, exact)
    )
    assert error(got - start, want - start) < 0.11


def test_a_small_update_of_every_weight_is_kept_too_unless_a_dtype_is_given(flags, tmp_path):
    assert train_here(*flags, "--dtype", "bf16")["save_dtype"] == "fp32"
    train_here(*flags, "--dtype", "bf16", "--save_dtype", "bf16")
    assert {tensor.dtype for tensor in load_file(tmp_path / "out/model.safetensors").values()} == {
        torch.bfloat16
    }


def test_saving_only_the_adapter_replaces_an_earlier_model_whole(flags, tmp_path):
    out = tmp_path / "out"
    train_here(*flags, *LORA)
    (out / "notes.txt").write_text("mine")
    train_here(*flags, *LORA, "--save_adapter_only", "--overwrite_output_dir")
    assert not {"model.safetensors", "config.json", "tokenizer.json"} & {path.name for path in out.iterdir()}
    assert (out / "notes.txt").read_text() == "mine"
    assert AutoTokenizer.from_pretrained(out / "adapter").eos_token_id == END
    with pytest.raises(UserError, match="--overwrite_output_dir"):
        check_folder(out, overwrite=False)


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


@pytest.mark.parametrize("failing", ["writing", "renaming"])
def test_a_failed_save_leaves_the_old_model_and_rescues_the_adapter(failing, flags, tmp_path, monkeypatch):
    out = tmp_path / "out"
    train_here(*flags, *LORA)
    before, rename = contents(out), Path.rename

    def no_space(*_):
        raise OSError(28, "No space left on device")

    def rename_until_the_last(path, target):
        is_last = target == out / "config.json" and path.parent.name.startswith("unfinished")
        return no_space() if is_last else rename(path, target)

    monkeypatch.setattr(
        *(
            (export, "save_merged", no_space)
            if failing == "writing"
            else (Path, "rename", rename_until_the_last)
        )
    )
    with pytest.raises(UserError, match=r"(?s)No space left.*adapter is complete"):
        train_here(*flags, *LORA, "--seed", 1, "--overwrite_output_dir")
    assert {path: data for path, data in contents(out).items() if path in before} == before
    assert json.loads(next(out.glob("unfinished-*/adapter/adapter_config.json")).read_text())["r"] == 4


def test_a_folder_without_room_or_out_of_reach_is_refused(tmp_path):
    with pytest.raises(UserError, match="GiB free"):
        check_space(tmp_path / "new" / "folder", 2**60)
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write"):
        check_folder(tmp_path / "file" / "out", overwrite=False)


def test_what_a_killed_save_left_behind_counts_as_room(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "free_bytes", lambda _: 100)
    for name in ("unfinished-model", "checkpoints/step-000001", "checkpoints/step-000002"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "tensors").write_bytes(bytes(1000))
    check_space(tmp_path, 2100)
    check_space(tmp_path, 3100, overwrite=True)
    with pytest.raises(UserError, match="GiB free"):
        check_space(tmp_path, 2101)


def test_no_checkpoint_takes_the_room_that_the_model_needs(flags, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(run, "bytes_to_save", lambda *_: 10**9)
    monkeypatch.setattr(folder, "free_bytes", lambda _: 10**9 + 1000)
    train_here(*flags, *LORA, "--save_steps", 2)
    assert "no room for the model" in caplog.text and not folder.checkpoint_steps(tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").exists()
