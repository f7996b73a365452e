import json
import socket

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Config

from utils.errors import UserError
from utils.model.configuration import load_config, position_limit, set_dropout
from utils.model.load_failures import explain_loading
from utils.model.loading import build_meta_model
from utils.settings import Settings

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 2631639353\n"


def load(folder, **flags):
    return load_config(Settings(model_name_or_path=str(folder), **flags))


def folder_for(path, **config):
    (path / "config.json").write_text(json.dumps(config))
    save_file({"weight": torch.zeros(4)}, path / "model.safetensors")
    return path


def save_gpt2(folder, **options):
    config = GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=32, bos_token_id=0, eos_token_id=0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder, **options)
    return folder


@pytest.fixture
def model(tmp_path):
    return save_gpt2(tmp_path / "my model")


@pytest.fixture(params=["model.safetensors", "pytorch_model.bin"])
def weights(request, model):
    if request.param.endswith(".bin"):
        torch.save(load_file(model / "model.safetensors"), model / request.param)
        (model / "model.safetensors").unlink()
    return model / request.param


def test_a_local_model_needs_no_network_and_may_end_in_a_slash(weights, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("the network was used"))
    assert load(f"{weights.parent}/").n_embd == 8


def test_wrong_paths_are_told_apart(model):
    for path, message in {
        f"{model}-typo/": "There is no folder",
        "./models/opt": "There is no folder './models/opt' in",
        "": "There is no folder",
        model / "config.json": "is a file",
        model.parent: "no config.json.*\nDid you mean .*my model",
    }.items():
        with pytest.raises(UserError, match=message):
            load(path)


def test_an_lfs_pointer_is_named_with_the_command_that_replaces_it(weights):
    weights.write_text(POINTER)
    with pytest.raises(UserError, match=r"LFS pointer.*\n.*git -C '.*/my model' lfs pull"):
        load(weights.parent)


def test_pointers_to_files_that_are_not_read_do_no_harm(model):
    (model / "pytorch_model.bin").write_text(POINTER)
    assert load(model).model_type == "gpt2"


def test_a_pointer_in_place_of_the_tokenizer_is_named(model):
    (model / "tokenizer.json").write_text(POINTER)
    with pytest.raises(UserError, match=r"tokenizer\.json' is a Git LFS"), explain_loading(str(model)):
        AutoTokenizer.from_pretrained(model)


@pytest.mark.parametrize("kept_bytes", [0, 100, -100])
def test_truncated_weights_are_named_before_loading_and_while_loading(weights, kept_bytes):
    weights.write_bytes(weights.read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match="truncated or damaged"):
        load(weights.parent)
    with pytest.raises(UserError, match="truncated or damaged"), explain_loading(str(weights.parent)):
        AutoModelForCausalLM.from_pretrained(weights.parent)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="an older torch may read it")
def test_the_bin_format_that_torch_refuses_is_named(model):
    (model / "model.safetensors").unlink()
    torch.save(
        {"wte.weight": torch.ones(2)}, model / "pytorch_model.bin", _use_new_zipfile_serialization=False
    )
    with pytest.raises(UserError, match=r"before torch 1\.6"), explain_loading(str(model)):
        AutoModelForCausalLM.from_pretrained(model)


def test_missing_weights_and_a_missing_shard_are_named(model, tmp_path):
    (model / "model.safetensors").unlink()
    with pytest.raises(UserError, match="holds no weights"):
        load(model)
    sharded = save_gpt2(tmp_path / "sharded", max_shard_size="2KB")
    assert load(sharded).n_embd == 8
    next(sharded.glob("model-00002-*")).unlink()
    with pytest.raises(UserError, match=r"model-00002-.* is missing"):
        load(sharded)


def test_weights_of_other_shapes_are_named(model):
    config = load(model)
    config.vocab_size += 1
    with pytest.raises(UserError, match="do not have the shapes"), explain_loading(str(model)):
        AutoModelForCausalLM.from_pretrained(model, config=config)


def test_an_adapter_points_to_its_base_model(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "facebook/opt-125m"}')
    with pytest.raises(UserError, match=r"LoRA adapter.*\n.*facebook/opt-125m"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "opt"', "truncated or damaged"),
        ('{"model_type": "yet_to_come"}', "'yet_to_come' model.*\nUpgrade transformers"),
        ('{"model_type": "opt", "hidden_size": "wide"}', "hidden_size"),
        ("{}", "model_type"),
        ("[]", "not a JSON object"),
    ],
)
def test_a_bad_config_is_named(model, text, message):
    (model / "config.json").write_text(text)
    with pytest.raises(UserError, match=message):
        load(model)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "t5", "bart", "xlnet", "vit"])
def test_other_kinds_of_model_are_refused(tmp_path, model_type):
    with pytest.raises(UserError, match=f"a {model_type} model, not a causal language model"):
        load(folder_for(tmp_path, model_type=model_type))


def test_a_reward_model_is_refused_and_a_bert_decoder_is_not(tmp_path):
    with pytest.raises(UserError, match="not a causal language model"):
        load(folder_for(tmp_path, model_type="llama", architectures=["LlamaForSequenceClassification"]))
    assert load(folder_for(tmp_path, model_type="bert", is_decoder=True)).is_decoder


@pytest.mark.parametrize("model_type", ["custom", "vit"])
def test_own_code_is_refused_without_a_prompt_or_a_run(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("the user was prompted"))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    with pytest.raises(UserError, match="add --trust_remote_code"):
        load(folder_for(tmp_path, model_type=model_type, auto_map=auto_map))
    assert load(folder_for(tmp_path, model_type="llama", auto_map=auto_map)).model_type == "llama"
    assert not (tmp_path / "ran").exists()


def test_errors_that_are_not_about_the_files_pass_through(model):
    with pytest.raises(torch.OutOfMemoryError), explain_loading(str(model)):
        raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("model_type", "rates", "positions"),
    [
        ("opt", ["dropout", "attention_dropout"], 2048),
        ("gpt2", ["resid_pdrop", "embd_pdrop", "attn_pdrop"], 1024),
        ("gpt_neo", ["resid_dropout", "embed_dropout", "attention_dropout"], 2048),
        ("gpt_neox", ["hidden_dropout", "attention_dropout"], 2048),
        ("bloom", ["hidden_dropout", "attention_dropout"], None),
        ("llama", ["attention_dropout"], 2048),
        ("gemma3", ["attention_dropout"], 131_072),
        ("mpt", ["resid_pdrop", "emb_pdrop"], 2048),
    ],
)
def test_dropout_and_positions_whatever_their_names(tmp_path, model_type, rates, positions):
    load(folder_for(tmp_path, model_type=model_type), dropout=0.25).save_pretrained(tmp_path / "saved")
    config = AutoConfig.from_pretrained(tmp_path / "saved")
    assert [getattr(config.get_text_config(), rate) for rate in rates] == [0.25] * len(rates)
    assert position_limit(config) == positions


def test_dropout_zero_counts_and_spares_layerdrop_and_switches(tmp_path):
    folder = folder_for(tmp_path, model_type="opt", layerdrop=0.5, token_dropout=True)
    config = load(folder, dropout=0.0)
    assert (config.dropout, config.layerdrop, config.token_dropout) == (0, 0.5, True)
    assert load(folder).dropout == 0.1
    nested = {"attn_config": {"attn_pdrop": 0.1}}
    assert set_dropout(nested, 0.0) == 1 and nested == {"attn_config": {"attn_pdrop": 0.0}}


def test_a_wrapper_is_judged_by_its_text_configuration_too(tmp_path):
    folder_for(tmp_path, model_type="gemma3", text_config={"use_bidirectional_attention": True})
    with pytest.raises(UserError, match="not a causal language model"):
        load(tmp_path)
    folder_for(tmp_path, model_type="gemma3", text_config={"quantization_config": {"quant_method": "fp8"}})
    with pytest.raises(UserError, match="is quantized"):
        build_meta_model(load(tmp_path), Settings(model_name_or_path=str(tmp_path)))
