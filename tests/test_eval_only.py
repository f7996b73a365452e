"""--eval_only: what it evaluates, each example's loss, and what it leaves alone."""

import json
import logging
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.resuming import contents
from tests.runs import train_here
from tests.tiny import END, dialogues
from utils import eval_only
from utils.errors import UserError


def examples_in(folder):
    return [json.loads(line) for line in (folder / "examples.jsonl").read_text().splitlines()]


def test_every_row_of_a_file_gets_its_own_loss_and_place(flags, opt_folder, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(torch.optim, "AdamW", None)
    rows, file = list(dialogues(45, 7)), tmp_path / "rows.csv"
    file.write_text("prompt,completion\n\n" + "".join(f"{row['prompt']},{row['chosen']}\n" for row in rows))
    summary = train_here(*flags, "--eval_only", "--data_path", file)
    examples = examples_in(tmp_path / "out/evaluation")
    assert summary["eval_examples"] == 45 and sorted(each["row"] for each in examples) == list(range(1, 46))
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(opt_folder),
        AutoTokenizer.from_pretrained(opt_folder),
    )
    for example in examples:
        row = rows[example["row"] - 1]
        ids = torch.tensor([[*tokenizer.encode(row["prompt"] + row["chosen"]), END]])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < 2, -100)
        assert example["loss"] == pytest.approx(model(ids, labels=labels).loss.item(), rel=1e-5)
        assert (example["file"], example["line"]) == (str(file), example["row"] + 2)
    losses = [example["loss"] for example in examples]
    assert losses == sorted(losses, reverse=True)
    assert caplog.text.count(f"{file}, row ") == eval_only.WORST_SHOWN
    assert f"{losses[0]:.4f}  {file}, row {examples[0]['row']}\n" in caplog.text
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["evaluation"]


def test_a_result_an_adapter_and_a_checkpoint_give_the_runs_own_figures(flags, data_folder, tmp_path):
    out, lora = tmp_path / "out", ["--lora_dim", 2, "--add_eot_token", "--lora_learning_rate", 0.05]
    trained = train_here(*flags, *lora, "--max_steps", 2, "--save_steps", 2)["evaluations"][-1]
    before, checkpoint = contents(out), out / "checkpoints/step-000002"
    ways = [["--model_name_or_path", model] for model in (out, out / "adapter", checkpoint)]
    ways += [["--init_adapter", checkpoint], ["--config", out / "settings.yaml", "--init_adapter", out]]
    for way in ways:
        (got,) = train_here(*flags, "--eval_only", *way)["evaluations"]
        for name in ("loss", "token_accuracy", "tokens"):
            assert got[name] == pytest.approx(trained[name], rel=1e-5), way
    after = contents(out)
    assert before.items() < after.items() and len(after) == len(before) + 2 * len(ways)
    assert {Path(each["file"]).name for each in examples_in(out / "evaluation-5")} == {"test.jsonl"}
    with pytest.raises(UserError, match="applied twice"):
        train_here(*flags, "--eval_only", "--model_name_or_path", out, "--init_adapter", out)
    with pytest.raises(UserError, match="is also an input"):
        train_here(*flags, "--eval_only", "--output_dir", data_folder)


@pytest.mark.parametrize("lora", [[], ["--lora_dim", 2]], ids=["full", "lora"])
def test_in_bf16_too_a_checkpoint_gives_the_runs_own_loss(lora, flags, tmp_path):
    flags = [*flags, "--dtype", "bf16"]
    run = [*lora, "--learning_rate", 1e-3, "--max_steps", 2, "--save_steps", 2]
    before, *_, after = (each["loss"] for each in train_here(*flags, *run)["evaluations"])
    checkpoint = tmp_path / "out/checkpoints/step-000002"
    (got,) = train_here(*flags, "--eval_only", "--model_name_or_path", checkpoint)["evaluations"]
    assert got["loss"] == pytest.approx(after, abs=0.01 * (before - after))


def test_evaluation_data_alone_is_enough_and_rows_get_the_trained_system_prompt(flags, tmp_path):
    file = tmp_path / "questions.jsonl"
    file.write_text(
        "".join(json.dumps({"question": f"w{n}", "answer": f"w{n + 1}"}) + "\n" for n in range(4))
    )
    data = ["--eval_data_path", file, "--output_dir", tmp_path / "out"]
    trained = train_here(*flags, *data, "--data_path", file, "--system_prompt", "w7 w8")["evaluations"][-1]
    given = ["--eval_only", "--model_name_or_path", tmp_path / "out", *data]
    assert train_here(*given)["evaluations"][0]["loss"] == pytest.approx(trained["loss"], rel=1e-5)
    assert train_here(*given, "--system_prompt", "")["evaluations"][0]["tokens"] < trained["tokens"]
