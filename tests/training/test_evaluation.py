"""Token accuracy and exact match, against transformers' logits and its greedy decoding."""

import json
import logging
import re
from itertools import groupby

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.runs import logged, train_here
from tests.tiny import VOCABULARY
from utils.errors import UserError


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def conversation(model, number):
    """One to three replies by the model itself, after a shared opening. Some get a wrong token."""
    ids, labels = [5, 6, 7], [-100] * 3
    for turn in range(1 + number % 3):
        ids, labels = [*ids, 10 + number // 2 + turn], [*labels, -100]
        reply = greedy(model, ids, 3)
        if (number + turn) % 4 == 0:
            reply[number % 3] = (reply[number % 3] + 1) % VOCABULARY
        ids, labels = ids + reply, labels + reply
    return {"input_ids": ids, "labels": labels}


def reference(model, rows):
    exact, correct, losses = [], [], []
    for row in rows:
        ids, labels = row["input_ids"], torch.tensor(row["labels"][1:])
        logits = model(torch.tensor([ids])).logits[0, :-1][labels >= 0]
        correct += (logits.argmax(-1) == labels[labels >= 0]).tolist()
        losses += torch.nn.functional.cross_entropy(logits, labels[labels >= 0], reduction="none").tolist()
        for scored, run in groupby(range(len(ids)), lambda at, row=row: row["labels"][at] >= 0):
            if scored and (span := list(run)):
                exact.append(greedy(model, ids[: span[0]], len(span)) == [ids[at] for at in span])
    values = {"loss": losses, "token_accuracy": correct, "exact_match": exact}
    return {name: pytest.approx(sum(each) / len(each), rel=1e-4) for name, each in values.items()}


def test_the_metrics_are_those_of_greedy_decoding_for_each_source_too(flags, opt_folder, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    model = AutoModelForCausalLM.from_pretrained(opt_folder)
    rows = [conversation(model, number) for number in range(11)]
    parts = {"a.jsonl": rows[:4], "b c.jsonl": rows[4:]}
    files = [write_rows(tmp_path / name, part) for name, part in parts.items()]
    summary = train_here(*flags, "--eval_data_path", *files, "--max_tokens_per_micro_batch", 48)
    first = summary["evaluations"][0]
    assert 0.5 < first["exact_match"] < first["token_accuracy"] < 1
    figures = [first, *(first["sources"][str(file)] for file in files)]
    for got, part in zip(figures, [rows, *parts.values()], strict=True):
        want = reference(model, part)
        assert {name: got[name] for name in want} == want
        assert (
            f"token_accuracy: {got['token_accuracy']:.4f}, exact_match: {got['exact_match']:.4f}"
            in caplog.text
        )
    for name in ("token_accuracy", "exact_match", "sources"):
        assert logged(tmp_path / "out", f"eval_{name}") == [each[name] for each in summary["evaluations"]]
    assert re.search(r"step 1/1, epoch 1: loss [\d.]+, lr [\d.e-]+, grad norm [\d.]+, ", caplog.text)


def test_whole_texts_have_no_exact_match(flags, data_folder, tmp_path):
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": "w1 w2 w3"}, {"text": "w7 w8"}])
    last = train_here(*flags, "--eval_data_path", texts)["evaluations"][-1]
    assert "token_accuracy" in last and "exact_match" not in last and "sources" not in last
    mixed = train_here(*flags, "--eval_data_path", texts, data_folder, "--train_on", "completion")[
        "evaluations"
    ][-1]
    assert "exact_match" not in mixed["sources"][str(texts)]
    assert mixed["exact_match"] == mixed["sources"][str(data_folder)]["exact_match"]


def test_evaluating_only_at_the_end_gives_the_same_model_and_figures(flags, tmp_path):
    flags += ["--num_train_epochs", 2.5, "--lora_dim", 4, "--dropout", 0.1]
    usual = train_here(*flags, "--output_dir", tmp_path / "usual")["evaluations"]
    (only,) = train_here(*flags, "--eval_at_end_only")["evaluations"]
    assert len(usual) > 2 and (only["step"], only["loss"]) == (usual[-1]["step"], usual[-1]["loss"])
    saved = {(tmp_path / name / "model.safetensors").read_bytes() for name in ("usual", "out")}
    assert len(saved) == 1
    card = (tmp_path / "out/README.md").read_text()
    assert "(this model)" in card and "Before training" not in card


@pytest.mark.parametrize("other", ["--eval_steps=2", "--keep_best", "--early_stopping_patience=2"])
def test_it_is_refused_beside_flags_that_need_more_evaluations(other, flags):
    with pytest.raises(UserError, match=f"--eval_at_end_only and {other.partition('=')[0]}"):
        train_here(*flags, "--eval_at_end_only", other)
