"""Single rows of frozen embeddings: which train, their gradients, and what the adapter holds of them."""

import copy
import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests import reference
from tests.runs import train_here
from tests.tiny import VOCABULARY, error, make_model, write_model
from tests.transformed import collate, transform
from utils.data.examples import Examples
from utils.model.objective import Objective
from utils.model.transforms.token_rows import untrained_token_ids
from utils.settings import Settings

LORA = Settings(model_name_or_path="model", lora_dim=2, only_optimize_lora=True)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("architecture", ["opt", "llama", "gemma2"])
def test_the_rows_get_the_gradient_that_the_whole_tables_would(architecture, chunked):
    ids, examples = [7, 30], Examples.from_lists([[3, 7, 9, 30, 7, 4], [30, 5, 30]])
    plain = make_model(architecture)
    model = copy.deepcopy(plain)
    objective = Objective(transform(model, LORA, ids), torch.float32)
    objective.switch(chunked=chunked)
    tables = [(m.get_input_embeddings(), m.get_output_embeddings()) for m in (model, plain)]
    for ours, theirs in zip(*tables, strict=True):
        theirs.weight.data[ids] = ours.token_row.data.normal_(0, 0.1).view(2, -1)
    got = objective(collate(examples, [0, 1], packed=False))
    want = reference.mean_loss(plain, reference.rows_of(examples)) * 7
    (got + want).backward()
    assert error(got, want) < 1e-6
    for ours, theirs in zip(*tables, strict=True):
        assert ours.weight.grad is None
        assert error(ours.token_row.grad.view(2, -1), theirs.weight.grad[ids]) < 1e-5


def test_only_added_tokens_that_the_data_uses_and_no_training_reached_count_as_untrained():
    model = make_model("llama")
    embeddings, head = model.get_input_embeddings().weight.data, model.lm_head.weight.data
    head[[10, 11, 12]] = head[10] + 1e-3 * torch.randn(3, 64)  # alike
    embeddings[13] *= 1e-9  # decayed
    head[20] = head[21]  # alike, but ordinary words
    tokens = np.array([10, 12, 13, 14, 20, 21], dtype=np.int32)
    assert untrained_token_ids(model, [10, 11, 12, 13, 14], tokens) == (10, 12, 13)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_an_untrained_end_token_trains_by_default_and_the_adapter_holds_only_its_rows(
    architecture, flags, data_folder, tmp_path
):
    base, out = write_model(tmp_path / "base", architecture), tmp_path / "out"
    model = reference.load(base)
    model.lm_head.weight.data[0] = model.lm_head.weight.data[1]  # the end token, and the unknown one
    model.save_pretrained(base)
    flags += ["--model_name_or_path", base, "--lora_dim", 2, "--max_steps", 3]
    loss = train_here(*flags)["evaluations"][-1]["loss"]
    assert not torch.equal(reference.load(out).lm_head.weight[0], model.lm_head.weight[0])
    assert torch.equal(reference.load(out).lm_head.weight[1:], model.lm_head.weight[1:])
    stored = load_file(out / "adapter/adapter_model.safetensors")
    assert all(VOCABULARY not in tensor.shape for tensor in stored.values())
    rows = reference.read_rows(base, data_folder)[1]
    for trained in (reference.load(out), PeftModel.from_pretrained(model, out / "adapter")):
        assert reference.mean_loss(trained, rows).item() == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("start", ["adapter", "checkpoints/step-000002"])
def test_training_goes_on_from_the_rows_of_new_and_untrained_tokens(start, flags, tmp_path):
    base = write_model(tmp_path / "base", "llama")
    model, tokenizer = reference.load(base), AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["w50", "w51"], special_tokens=True)
    model.lm_head.weight.data[53] = model.lm_head.weight.data[54]
    model.save_pretrained(base)
    tokenizer.save_pretrained(base)
    flags += ["--model_name_or_path", base, "--add_eot_token", "--max_steps", 2, "--learning_rate", 2e-2]
    last = train_here(*flags, "--lora_dim", 2, "--save_steps", 2)["evaluations"][-1]
    listed = json.loads((tmp_path / "out/adapter/adapter_config.json").read_text())["trainable_token_indices"]
    assert listed == {name: [53, 54, VOCABULARY] for name in ("model.embed_tokens", "lm_head")}
    again = ["--init_adapter", tmp_path / "out" / start, "--output_dir", tmp_path / "again"]
    assert train_here(*flags, *again)["evaluations"][0]["loss"] == pytest.approx(last["loss"], rel=1e-6)


@pytest.mark.parametrize("rows", [VOCABULARY, 104])
@pytest.mark.parametrize("architecture", ["llama", "opt"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_training_goes_on_from_rows_that_peft_trained(architecture, rows, flags, data_folder, tmp_path):
    base = write_model(tmp_path / "base", architecture)
    model = reference.load(base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    config = LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=[30, 7, rows - 2])
    model = get_peft_model(model, config).eval()
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "start")
    flags += ["--model_name_or_path", base, "--init_adapter", tmp_path / "start", "--only_optimize_lora"]
    first, last = train_here(*flags, "--max_steps", 1, "--learning_rate", 2e-2)["evaluations"]
    held_out = reference.read_rows(base, data_folder)[1]
    assert first["loss"] == pytest.approx(reference.mean_loss(model, held_out).item(), rel=1e-5)
    resized = reference.load(base)
    resized.resize_token_embeddings(rows)
    for saved in (
        reference.load(tmp_path / "out"),
        PeftModel.from_pretrained(resized, tmp_path / "out/adapter"),
    ):
        assert last["loss"] == pytest.approx(reference.mean_loss(saved, held_out).item(), rel=1e-5)


def test_the_tokens_that_came_with_an_adapter_stay_without_their_flags(flags, tmp_path):
    flags += ["--max_steps", 1]
    last = train_here(*flags, "--lora_dim", 2, "--add_eot_token")["evaluations"][-1]
    again = train_here(*flags, "--init_adapter", tmp_path / "out", "--output_dir", tmp_path / "again")
    assert again["evaluations"][0]["loss"] == pytest.approx(last["loss"], rel=1e-6)
    assert AutoTokenizer.from_pretrained(tmp_path / "again").encode("<|endoftext|>") == [VOCABULARY]
