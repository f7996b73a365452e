"""Single rows of frozen embeddings: which train, their gradients, and what the adapter holds of them."""

import copy

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests import reference
from tests.runs import train_here
from tests.tiny import VOCABULARY, error, make_model, write_model
from tests.transformed import transform
from utils.data.batching.packing import collate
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
    objective.chunked = chunked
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
