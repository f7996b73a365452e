"""Whole runs on data that repeats itself have the losses and gradients of a plain loop, in every layout."""

import json
import logging
import random

import pytest
import torch
from transformers import AutoTokenizer

from tests import reference
from tests.resuming import assert_identical
from tests.runs import logged, signal_in, train_here, train_on_two_ranks
from tests.tiny import WORDS, write_model
from tests.transformed import starting_adapter, summed_loss
from utils.data.batching.steps import training_steps
from utils.data.examples import Examples
from utils.data.prepare import prepare_data
from utils.errors import Stopped
from utils.settings.command_line import parse_settings
from utils.training import trainer

SMALL = "--max_tokens_per_micro_batch 70"
LAYOUTS = [
    ("llama", "--zero_stage 0"),
    ("llama", f"--zero_stage 1 --gradient_checkpointing {SMALL}"),
    ("gemma2", f"--zero_stage 2 {SMALL}"),
    ("llama", f"--zero_stage 3 --gradient_checkpointing {SMALL}"),
    ("gpt2", "--zero_stage 3"),
]
PER_STEP, STEPS, RATE = 8, 4, 1e-2  # of 17 examples, so the third step has one, and leaves a rank empty
each_layout = pytest.mark.parametrize(
    "layout", LAYOUTS, ids=lambda layout: " ".join(layout).replace("--", "")
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Questions about two documents, under one instruction. Some rows are alike."""
    rng, folder = random.Random(0), tmp_path_factory.mktemp("documents")
    instruction, documents = rng.choices(WORDS, k=12), [rng.choices(WORDS, k=25) for _ in range(2)]
    for name, count in {"train": 17, "test": 9}.items():
        prompts = ([*instruction, *rng.choice(documents), *rng.choices(WORDS[:2], k=2)] for _ in range(count))
        replies = (
            rng.choices(WORDS[:2] if name == "train" else WORDS[2:4], k=rng.randint(1, 4))
            for _ in range(count)
        )
        rows = (
            {"prompt": " ".join(p), "completion": " " + " ".join(r)}
            for p, r in zip(prompts, replies, strict=True)
        )
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: write_model(tmp_path_factory.mktemp(name), name) for name in ("llama", "gemma2", "gpt2")}


def flags_for(model, data, output, more="", ranks=1):
    recipe = f"--lora_dim 4 --learning_rate {RATE} --lr_scheduler_type constant --max_steps {STEPS} {more}"
    source = ["--model_name_or_path", model, "--data_path", data, "--output_dir", output]
    return [*source, *recipe.split(), "--per_device_train_batch_size", PER_STEP // ranks]


def assert_matches_plain_loop(model_folder, data, output, scratch, train_on="completion"):
    settings = parse_settings(map(str, flags_for(model_folder, data, output, f"--train_on {train_on}")))
    prepared = prepare_data(settings, AutoTokenizer.from_pretrained(model_folder), 320)
    model = reference.with_adapter(
        model_folder, starting_adapter(model_folder, scratch, 4), train_others=False
    )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses, norms = torch.optim.AdamW(trained, RATE, betas=(0.9, 0.95), weight_decay=0), [], []
    for step in training_steps(len(prepared.train), PER_STEP, STEPS, seed=1234):
        rows = [prepared.train[index] for index in step.examples]
        loss = sum(summed_loss(model, Examples(*row, [0, len(row[0])])) for row in rows)
        loss = loss / sum(mask.sum() for _, mask in rows)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    final = summed_loss(model, prepared.eval).item() / prepared.eval.loss_mask.sum()
    assert logged(output, "loss") == pytest.approx(losses, rel=1e-5)
    assert logged(output, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert logged(output, "eval_loss")[-1] == pytest.approx(final, rel=1e-5)


@each_layout
def test_one_rank(layout, models, data, tmp_path):
    train_here(*flags_for(models[layout[0]], data, tmp_path / "out", layout[1]))
    assert_matches_plain_loop(models[layout[0]], data, tmp_path / "out", tmp_path)


def test_two_ranks(models, data, tmp_path):
    outputs = [tmp_path / str(number) for number in range(len(LAYOUTS))]
    runs = [
        flags_for(models[name], data, out, more, 2)
        for (name, more), out in zip(LAYOUTS, outputs, strict=True)
    ]
    train_on_two_ranks(runs, tmp_path)
    for (name, _), output in zip(LAYOUTS, outputs, strict=True):
        assert_matches_plain_loop(models[name], data, output, tmp_path)


def test_a_shared_prefix_that_is_scored_counts_once_for_each_example(models, data, tmp_path):
    train_here(*flags_for(models["llama"], data, tmp_path / "out", "--train_on all"))
    assert_matches_plain_loop(models["llama"], data, tmp_path / "out", tmp_path, train_on="all")


def test_four_bits_share_alike(models, data, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    train_here(*flags_for(models["llama"], data, tmp_path / "shared", "--load_in_4bit"))
    own = trainer.step_prefixes
    monkeypatch.setattr(trainer, "step_prefixes", lambda *given: own(*given).unshared())
    train_here(*flags_for(models["llama"], data, tmp_path / "apart", "--load_in_4bit"))
    for key in ("loss", "grad_norm", "eval_loss"):
        assert logged(tmp_path / "shared", key) == pytest.approx(logged(tmp_path / "apart", key), rel=1e-4)


def test_a_run_that_shares_under_dropout_resumes_exactly(models, data, tmp_path):
    more = f"--dropout 0.1 --lora_dropout 0.1 {SMALL}"
    whole, stopped = (flags_for(models["gpt2"], data, tmp_path / name, more) for name in ("whole", "out"))
    train_here(*whole)
    with signal_in(2), pytest.raises(Stopped):
        train_here(*stopped)
    train_here(*stopped)
    assert_identical(tmp_path / "out", tmp_path / "whole")


def test_the_log_and_the_summary_say_how_much_was_computed(models, data, tmp_path, caplog):
    flags = flags_for(models["llama"], data, tmp_path, "--max_steps 1")
    with caplog.at_level(logging.INFO):
        summary = train_here(*flags, "--per_device_train_batch_size", 17)
    settings = parse_settings(map(str, flags))
    rows = reference.rows_of(
        prepare_data(settings, AutoTokenizer.from_pretrained(models["llama"]), 320).train
    )
    distinct = {tuple(row[:end].tolist()) for row in rows for end in range(1, len(row))}
    assert logged(tmp_path, "computed_tokens") == [len(distinct)]
    assert summary["train_tokens"] == sum(map(len, rows)) > 5 * len(distinct)
    assert summary["computed_share"] == len(distinct) / summary["train_tokens"]
    assert f"computing {summary['computed_share']:.0%} of them" in caplog.text
