"""A checkpoint as a model: exported, asked, and trained further."""

import json
import re
import shlex
import shutil

import pytest
import torch

from tests.prompts.test_prompt_eval import options_for, texts
from tests.resuming import contents, weights_in
from tests.runs import command, export_here, logged, train_here
from tests.tiny import write_model
from utils.errors import UserError
from utils.prompts.comparison import compare

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|> {{ m.content }} <|end|> {% endfor %}"
    "{% if add_generation_prompt %}<|assistant|> {% endif %}"
)
RUNS = {
    "lora": ["--lora_dim", 2, "--dtype", "bf16"],
    "full": [],
}
LAST = "checkpoints/step-000002"


@pytest.fixture(scope="module", params=RUNS)
def finished(request, tmp_path_factory):
    """With new tokens and a system prompt. Its data and its chat template are gone."""
    folder = tmp_path_factory.mktemp(request.param)
    base = write_model(folder / "base", "llama", torch.bfloat16)
    rows = ({"question": f"w{n}", "answer": f"w{n + 1} w{n + 2}"} for n in range(20))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "chat.jinja").write_text(TEMPLATE)
    train_here(
        *("--model_name_or_path", base, "--data_path", folder / "rows.jsonl", "--output_dir", folder / "out"),
        *("--chat_template", folder / "chat.jinja", "--system_prompt", "w9", "--learning_rate", 0.02),
        *("--max_steps", 2, "--save_steps", 2, *RUNS[request.param]),
    )
    (folder / "rows.jsonl").rename(folder / "moved.jsonl")
    (folder / "chat.jinja").unlink()
    return folder / "out"


def test_the_export_is_what_the_finished_run_wrote(finished, tmp_path):
    checkpoint = shutil.copytree(finished / LAST, tmp_path / "copied")
    summary, own = export_here(checkpoint, "--output_dir", tmp_path / "out"), contents(finished)
    exported = contents(tmp_path / "out")
    assert exported.keys() == {name for name in own if not name.startswith("checkpoints")}
    different = {name for name in exported if exported[name] != own[name] and not name.endswith("README.md")}
    assert different == {"summary.json", "settings.yaml", ".step1-sft.json"}
    del summary["exported_from_step"]
    assert summary.items() <= json.loads(own["summary.json"]).items()


def test_prompt_eval_asks_a_checkpoint_as_it_asks_its_export(finished, tmp_path):
    export_here(finished / LAST, "--output_dir", tmp_path, "--save_dtype", "fp32")
    sides = compare(["w3", "w40 w41"], options_for(tmp_path, finished / LAST, "--dtype", "fp32"))
    assert texts(sides[0]) == texts(sides[1]) and [(s.form, s.system) for s in sides] == [("chat", "w9")] * 2


def test_training_goes_on_from_a_checkpoint_as_the_model(finished, tmp_path):
    data = ["--data_path", finished.parent / "moved.jsonl", "--system_prompt", "w9", "--max_steps", 1]
    train_here("--model_name_or_path", finished / LAST, *data, "--output_dir", tmp_path)
    assert logged(tmp_path, "eval_loss")[0] == pytest.approx(logged(finished, "eval_loss")[-1], rel=1e-2)
    assert {weight.dtype for weight in weights_in(tmp_path).values()} == {torch.bfloat16}


def test_mistakes_are_refused_and_nothing_is_lost(finished, tmp_path):
    before, other = contents(finished), write_model(tmp_path / "other", "llama", rms_norm_eps=1e-3)
    mistakes = {
        "holds the checkpoints of a run": [
            finished / LAST,
            "--output_dir",
            finished,
            "--overwrite_output_dir",
        ],
        "lies in the checkpoint": [finished / LAST, "--output_dir", finished / LAST],
        f"The last one in it is .*{LAST}": [finished, "--output_dir", tmp_path / "out"],
        "already holds a model": [finished / LAST, "--output_dir", other],
        "is not the model that": [
            finished / LAST,
            "--output_dir",
            tmp_path / "out",
            "--model_name_or_path",
            other,
        ],
    }
    for message, arguments in mistakes.items():
        with pytest.raises(UserError, match=message):
            export_here(*arguments)
    assert contents(finished) == before


@pytest.mark.parametrize("lora", [[], ["--lora_dim", 2, "--lora_alpha", 4]])
def test_asking_for_another_epoch_gets_a_command_that_goes_on(lora, flags, tmp_path):
    flags = [*flags, *lora, "--learning_rate", 0.01, "--output_dir", tmp_path / "my run"]
    ended = train_here(*flags, "--num_train_epochs", 2)["evaluations"][-1]["loss"]
    with pytest.raises(UserError, match="already holds a model") as refusal:
        train_here(*flags, "--num_train_epochs", 3, strict=True)
    words = shlex.split(re.search("run:\n(.*)", str(refusal.value))[1])
    summary = train_here(*words[2:], strict=True)
    assert words[1].endswith("main.py") and (tmp_path / "my run-2/model.safetensors").exists()
    assert summary["optimizer_steps"] == 1 and summary["evaluations"][0]["loss"] == pytest.approx(
        ended, rel=1e-5
    )


def test_the_command(tmp_path):
    fixtures = shutil.copytree("tests/fixtures/release-0.1", tmp_path / "copy")
    arguments = [fixtures / "full" / LAST, "--model_name_or_path", fixtures / "base"]
    done = command("-m", "step1_sft", "export", *arguments, "--output_dir", tmp_path / "out")
    assert done.returncode == 0 and "as of step 2" in done.stdout, done.stderr
    assert (tmp_path / "out/training_curves.png").exists() and weights_in(tmp_path / "out")
