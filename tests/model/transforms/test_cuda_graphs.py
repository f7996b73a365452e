"""Replayed blocks against the model's own forward pass. On a CPU, a replay calls the recorded function."""

import importlib.util

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.resuming import assert_same_update
from tests.runs import stop_in, train_here
from tests.tiny import error, make_model, write_data, write_model
from tests.transformed import collate, summed_loss, transform
from utils.data.examples import Examples
from utils.machine.memory_plan import Path
from utils.model.attention import interface
from utils.model.attention.block_sparse import Tables
from utils.model.objective import Objective
from utils.model.transforms import cuda_graphs


class Repeater:
    def aside(self):
        return torch.random.fork_rng([])

    def record(self, function):
        function()
        return function


def by_tables(query, key, value, packing, options):
    if Tables not in packing.cache:
        return interface.by_matmul(query, key, value, packing, options)
    rows, (starts, ends, *_) = torch.arange(len(query))[:, None], packing.cache[Tables].parts
    heads = (tensor.transpose(0, 1) for tensor in (query, key, value))
    mask = (starts <= rows) & (rows < ends)
    return F.scaled_dot_product_attention(*heads, mask, scale=options.scale, enable_gqa=True).transpose(0, 1)


def replays_after_exact_batches(architecture, lengths, **changes):
    reference, model = (make_model(architecture, num_hidden_layers=3, **changes) for _ in range(2))
    objective = Objective(transformed := transform(model), torch.float32)
    objective.take(Path(True, True, fused_blocks=True, scored_last_block=True, shares_prefixes=True))
    transformed.graphs.start(600)
    for length in lengths:
        rows = np.random.default_rng(length).integers(3, 99, (3, length))
        rows[:, :4] = 7
        examples = Examples.from_lists(rows.tolist())
        objective(collate(examples, range(3), packed=True, share=True)).backward()
        summed_loss(reference, examples).backward()
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert "k_proj.bias" in name or error(ours.grad, theirs.grad) < 1e-4, name
    return transformed.graphs.replays


@pytest.mark.parametrize(
    ("architecture", "changes", "replays"),
    [("opt", {}, 4), ("qwen2", {}, 4), ("mistral", {"sliding_window": 60}, 2)],
)
def test_rows_of_any_length_get_their_own_gradient(architecture, changes, replays, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "Recorder", Repeater)
    monkeypatch.setattr(interface, "_on_row", lambda _: by_tables)
    assert replays_after_exact_batches(architecture, (80, 9, 120, 300, 30), **changes) == replays


def test_another_attention_gives_way(monkeypatch, caplog):
    monkeypatch.setattr(cuda_graphs, "Recorder", Repeater)
    with caplog.at_level("INFO"):
        assert replays_after_exact_batches("llama", (20, 30)) == 0
    assert caplog.text.count("Not using CUDA graphs") == 1


def test_a_run_that_cannot_have_them_says_why(flags, caplog):
    with caplog.at_level("INFO"):
        assert train_here(*flags, "--cuda_graphs", "--dtype", "fp32")["graph_replays"] == 0
    assert "Not using CUDA graphs: they need the Triton kernels, and 16 bits" in caplog.text


@pytest.fixture
def long_run(flags, tmp_path):
    def make(architecture, *more):
        sizes = {} if architecture == "opt" else {"num_key_value_heads": 4, "intermediate_size": 128}
        model = write_model(tmp_path / "model", architecture, num_hidden_layers=3, **sizes)
        data = write_data(tmp_path / "data", train=96)
        run = ["--model_name_or_path", model, "--data_path", data, "--max_steps", 8, "--learning_rate", 1e-3]
        return [*flags, *run, "--per_device_train_batch_size", 22, *more]

    return make


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("architecture", "more"),
    [
        ("opt", "--dtype fp16 --lora_dim 8"),
        ("qwen2", "--dtype bf16 --lora_dim 8 --max_tokens_per_micro_batch 128"),
        ("llama", "--dtype bf16"),
        ("llama", "--dtype bf16 --lora_dim 8 --load_in_8bit"),
        ("llama", "--dtype bf16 --lora_dim 8 --load_in_4bit"),
    ],
)
def test_a_run_learns_the_same_without_them(architecture, more, long_run, tmp_path):
    if "4bit" in more and not importlib.util.find_spec("bitsandbytes"):
        pytest.skip("needs bitsandbytes")
    flags = long_run(architecture, *more.split())
    graphed = train_here(*flags, "--cuda_graphs")
    plain = train_here(*flags, "--output_dir", tmp_path / "plain")
    assert graphed["graph_replays"] >= 8 and plain["graph_replays"] == 0
    first, last = (evaluation["loss"] for evaluation in (plain["evaluations"][0], plain["evaluations"][-1]))
    assert graphed["evaluations"][-1]["loss"] == pytest.approx(last, abs=0.03 * (first - last))


@pytest.mark.cuda
@pytest.mark.parametrize("architecture", ["opt", "llama"])
def test_each_replay_draws_its_own_dropout_so_a_run_resumes(architecture, long_run, tmp_path):
    dropout = "--dropout" if architecture == "opt" else "--lora_dropout"
    flags = long_run(architecture, "--dtype", "bf16", "--lora_dim", 8, dropout, 0.2, "--save_dtype", "fp32")
    flags.append("--cuda_graphs")
    assert train_here(*flags, "--output_dir", tmp_path / "whole")["graph_replays"] == 8
    stop_in(4, *flags)
    assert train_here(*flags)["graph_replays"] == 5
    assert_same_update(tmp_path / "out", tmp_path / "whole", tmp_path / "model", 0.1, 1e-3)
