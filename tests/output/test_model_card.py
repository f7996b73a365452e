"""The model card: its snippet runs, and it gives away nothing of the machine or the data."""

import json
import re
import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from tests.prompts.test_prompt_eval import options_for, texts
from tests.runs import train_here
from utils.prompts.comparison import compare

SHAPES = {
    "chat": lambda n: {"question": f"w{n}", "answer": f"w{n + 1}"},
    "human": lambda n: {"prompt": f"\n\nHuman: w{n}\n\nAssistant:", "chosen": f" w{n + 1}"},
}


def write_rows(path, shape="chat"):
    path.write_text("".join(json.dumps(SHAPES[shape](n)) + "\n" for n in range(20, 60)))
    return path


@pytest.mark.parametrize(
    ("shape", "place", "more"),
    [
        ("chat", "", ["--system_prompt", "w7 w8"]),
        ("chat", "", ["--lora_dim", 2, "--save_adapter_only", "--chat_template", "chatml"]),
        ("human", "adapter", ["--lora_dim", 2]),
        ("human", "adapter", ["--lora_dim", 2, "--system_prompt", "w7 w8"]),
    ],
)
def test_the_snippet_answers_as_the_model_was_trained_to(
    shape, place, more, flags, tmp_path, monkeypatch, capsys
):
    out = tmp_path / "out"
    train_here(*flags, "--data_path", write_rows(tmp_path / "rows.jsonl", shape), *more)
    card = (out / place / "README.md").read_text()
    assert not re.search(rf"w\d|{tmp_path.parent}", card) and "`rows.jsonl`" in card
    monkeypatch.chdir(out / place)
    capsys.readouterr()
    snippet, names = re.search("(?s)```python\n(.*?)```", card)[1], {}
    exec(snippet.replace("Your prompt", "w30").replace("=100", "=8"), names)
    printed = capsys.readouterr().out.strip()
    assert printed and printed == texts(compare(["w30"], options_for(out, out))[1])[0][0].replace(
        "<unk> ", ""
    )


def test_a_snapshot_goes_by_its_hub_name_and_names_stay_text(flags, opt_folder, tmp_path):
    snapshot = shutil.copytree(opt_folder, tmp_path / "cache/models--acme--tiny/snapshots/abc123")
    (hub := tmp_path / "cache/datasets--acme--rows/snapshots/def456").mkdir(parents=True)
    data = [write_rows(hub / "train.jsonl"), write_rows(tmp_path / "a`b|<img src=x>\n# c.jsonl")]
    template = ["--prompt_template", "{{ question }}\n```\n<script>", "--response_column", "answer"]
    summary = train_here(
        *flags, "--model_name_or_path", snapshot, "--data_path", *data, "--lora_dim", 2, *template
    )
    out = tmp_path / "out"
    for path in (out / "README.md", out / "adapter/README.md"):
        card = ModelCard.load(path)
        assert (card.data.base_model, card.data.datasets) == ("acme/tiny", ["acme/rows"])
        page = MarkdownIt().enable("table").render(card.text)
        assert "<img" not in page and "<script" not in page and page.count("<h1>") == 1
        assert page.count("<code>a`b|&lt;img src=x&gt;\\n# c.jsonl</code>") == 2
        assert f"<td>{summary['evaluations'][-1]['loss']:.4f}</td>" in page and "lora_dim: 2" in page
        assert str(tmp_path) not in card.content
    config = json.loads((out / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("acme/tiny", "abc123")
    train_here(*flags, "--eval_only", "--model_name_or_path", out / "adapter")
    train_here(*flags, "--model_name_or_path", out, "--output_dir", tmp_path / "further")
    assert ModelCard.load(tmp_path / "further/README.md").data.base_model == "acme/tiny"


def test_a_readme_of_the_users_stays(flags, tmp_path):
    out = tmp_path / "out"
    train_here(*flags)
    train_here(*flags, "--seed", 5, "--overwrite_output_dir")
    assert "seed: 5" in (out / "README.md").read_text() and not (out / "MODEL_CARD.md").exists()
    (out / "README.md").write_text("Mine.")
    train_here(*flags, "--seed", 6, "--overwrite_output_dir")
    assert (out / "README.md").read_text() == "Mine." and "seed: 6" in (out / "MODEL_CARD.md").read_text()
