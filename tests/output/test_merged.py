"""The saved tensors are the base's, under the same names, with the update applied."""

import json
import logging

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file

from tests import reference
from tests.output.exporting import (
    FAMILIES,
    edit_json,
    load_published,
    logits,
    make_result,
    read_json,
    read_tensors,
    save,
    write_family,
    write_tensors,
)
from tests.tiny import VOCABULARY, error, write_model
from utils.model.size import measure
from utils.output import merged, rounding
from utils.output.export import bytes_to_save, export
from utils.output.rounding import round_stochastically

LORA = {"lora_dim": 2, "only_optimize_lora": True}


def layout(tensors):
    return {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}


def changed(base, out):
    before, after = read_tensors(base), read_tensors(out)
    assert layout(before) == layout(after)
    return {key for key in before if not torch.equal(before[key], after[key])}


@pytest.mark.parametrize("family", FAMILIES)
def test_full_fine_tuning_keeps_the_class_and_the_stored_form(family, tmp_path):
    base, out = write_family(tmp_path / "base", family), tmp_path / "out"
    trained = save(base, out)
    assert changed(base, out)
    assert (out / "config.json").read_bytes() == (base / "config.json").read_bytes()
    assert error(logits(load_published(out)), logits(trained)) < 1e-5


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4", "mixtral"])
@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_an_adapter_with_a_new_token_fits_the_published_class(family, tmp_path):
    base, out = write_family(tmp_path / "base", family), tmp_path / "out"
    want = logits(save(base, out, **LORA, add_eot_token=True))
    published = load_published(base)
    published.resize_token_embeddings(VOCABULARY + 1)
    automatic = AutoPeftModelForCausalLM.from_pretrained(out / "adapter")
    for model in (load_published(out), PeftModel.from_pretrained(published, out / "adapter"), automatic):
        assert error(logits(model), want) < 1e-5

    again = make_result(base, **LORA, init_adapter=out / "adapter").transformed.adapters
    assert again.initial.token_ids == [VOCABULARY]
    assert again.layers.keys() == make_result(base, **LORA).transformed.adapters.layers.keys()


def test_an_adapter_with_the_language_models_own_keys_is_still_read(tmp_path):
    """Release 0.1.0 wrote those."""
    base, adapter = write_family(tmp_path / "base", "qwen3_5"), tmp_path / "out/adapter"
    save(base, tmp_path / "out", **LORA)
    want = logits(make_result(base, **LORA, init_adapter=adapter).transformed.model)
    tensors = load_file(adapter / "adapter_model.safetensors")
    assert all(key.startswith("base_model.model.model.language_model.layers.") for key in tensors)
    write_tensors(adapter, {key.replace("language_model.", ""): tensor for key, tensor in tensors.items()})
    (adapter / "model.safetensors").replace(adapter / "adapter_model.safetensors")
    assert torch.equal(logits(make_result(base, **LORA, init_adapter=adapter).transformed.model), want)


def test_tensors_that_are_not_loaded_are_carried_over_and_logged(tmp_path, caplog):
    base, out = write_family(tmp_path / "base", "qwen3_5"), tmp_path / "out"
    write_tensors(base, read_tensors(base) | {"mtp.fc.weight": torch.randn(3, 3).bfloat16()})
    with caplog.at_level(logging.INFO):
        save(base, out, **LORA, lora_module_name=("q_proj",))
    assert changed(base, out) == {f"model.language_model.layers.{n}.self_attn.q_proj.weight" for n in (0, 1)}
    assert "tensors that are not loaded (model.visual.*, mtp.*)" in caplog.text


def test_sharded_bin_files_without_the_prefix_and_with_old_buffers(tmp_path):
    base, out = write_model(tmp_path / "base", "gpt2"), tmp_path / "out"
    tensors = {key.removeprefix("transformer."): tensor for key, tensor in read_tensors(base).items()}
    tensors |= {
        "h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool),
        "h.0.attn.masked_bias": torch.tensor(-1e9),
    }
    (base / "model.safetensors").unlink()
    files = {key: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, key in enumerate(tensors)}
    for file in set(files.values()):
        part = {key: tensor for key, tensor in tensors.items() if files[key] == file}
        torch.save(part, base / file)
    (base / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    trained = save(base, out, lora_dim=2, only_optimize_lora=False)
    assert layout(read_tensors(out)) == layout(tensors) and not list(out.glob("*.bin*"))
    assert error(logits(reference.load(out)), logits(trained)) < 1e-5


@pytest.mark.parametrize(
    "stored", [["lm_head.weight"], ["lm_head.weight", "model.decoder.embed_tokens.weight"]]
)
def test_tied_weights_keep_their_names_and_stay_equal(stored, tmp_path):
    base, out = write_model(tmp_path / "base", dtype=torch.float16), tmp_path / "out"
    tensors = read_tensors(base)
    table = tensors.pop("model.decoder.embed_tokens.weight")
    write_tensors(base, tensors | {key: table.clone() for key in stored})
    trained = save(base, out)
    assert set(stored) <= changed(base, out)
    assert torch.equal(read_tensors(out)[stored[0]], read_tensors(out)[stored[-1]])
    assert error(reference.load(out).lm_head.weight, trained.lm_head.weight) < 1e-3


def test_one_shard_is_held_at_a_time(tmp_path, monkeypatch):
    base, held, write = write_model(tmp_path / "base"), [], merged.write_tensors
    monkeypatch.setattr(merged, "SHARD_BYTES", 40_000)
    monkeypatch.setattr(
        merged,
        "write_tensors",
        lambda part, path: (held.append(sum(t.nbytes for t in part.values())), write(part, path)),
    )
    save(base, tmp_path / "out")
    assert len(held) > 5 and max(held) <= 320 * 64 * 4 + 512  # the table of positions is the largest tensor
    assert read_json(tmp_path / "out/model.safetensors.index.json")["metadata"]["total_size"] == sum(held)


@pytest.mark.parametrize("spelling", ["torch_dtype", "dtype"])
def test_a_given_dtype_is_written_as_the_base_spells_it(spelling, tmp_path):
    base, out = write_model(tmp_path / "base", "llama", torch.bfloat16), tmp_path / "out"
    edit_json(base / "config.json", "dtype", **{spelling: "bfloat16"})
    write_tensors(base, read_tensors(base) | {"model.rotary_emb.inv_freq": torch.rand(8)})
    save(base, out, **LORA, save_dtype="fp16", dropout=0.25)
    assert read_json(out / "config.json") == read_json(base / "config.json") | {spelling: "float16"}
    dtypes = {key: tensor.dtype for key, tensor in read_tensors(out).items()}
    assert dtypes.pop("model.rotary_emb.inv_freq") == torch.float32 and set(dtypes.values()) == {
        torch.float16
    }


def test_a_base_that_changed_during_the_run_is_not_merged_into(tmp_path):
    base = write_model(tmp_path / "base")
    result = make_result(base, **LORA)
    write_tensors(base, {key: tensor + 1 for key, tensor in read_tensors(base).items()})
    with pytest.raises(OSError, match=r"model\.safetensors changed during the run"):
        export(result, tmp_path)
    assert (tmp_path / "adapter/adapter_config.json").exists()


@pytest.mark.parametrize("save_dtype", ["auto", "fp32"])
def test_the_room_that_is_asked_for_counts_tensors_that_are_not_loaded(save_dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("utils.output.export._SPARE_BYTES", 10_000)
    base, out = write_model(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "out"
    write_tensors(base, read_tensors(base) | {"tower.weight": torch.zeros(500_000, dtype=torch.bfloat16)})
    result = make_result(base, save_dtype=save_dtype)
    size = measure(result.transformed)
    out.mkdir()
    export(result, out)
    written = sum(path.stat().st_size for path in out.iterdir())
    assert written <= bytes_to_save(size, result.settings) < 1.1 * written


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [1.0, -1.0, 0.0, 3e-6, -250.0])
@pytest.mark.parametrize("direction", [-1, 1])
def test_rounding_goes_to_a_neighbour_and_is_right_on_average(dtype, value, direction):
    start = torch.tensor(value, dtype=dtype)
    neighbour = torch.nextafter(start, torch.tensor(direction * torch.inf, dtype=dtype))
    values = (start.double() + (neighbour.double() - start.double()) / 8).float().expand(200, 200)
    rounded = round_stochastically(values, dtype, "seed")
    assert ((rounded == start) | (rounded == neighbour)).all()
    assert (rounded == neighbour).float().mean().item() == pytest.approx(1 / 8, abs=0.01)
    assert torch.equal(rounded, round_stochastically(values, dtype, "seed"))
    assert not torch.equal(rounded, round_stochastically(values, dtype, "another"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_leaves_every_representable_value_bit_for_bit(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[~values.isnan()]
    assert torch.equal(
        round_stochastically(values.float(), dtype, "").view(torch.int16), values.view(torch.int16)
    )


def test_chunks_that_share_their_draws_are_rounded_independently(monkeypatch):
    monkeypatch.setitem(rounding._CHUNK_ELEMENTS, "cpu", 100)
    rounded = round_stochastically(torch.full((2000, 100), 1 + 2**-9), torch.bfloat16, "seed")
    # A column has the same place in every chunk. Its share has a standard deviation of 0.01.
    assert ((rounded > 1).float().mean(0) - 0.25).abs().max() < 0.04
