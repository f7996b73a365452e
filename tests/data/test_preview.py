import re

import pytest

from tests.data.made_up import make_tokenizer, turns, write_jsonl
from utils.data.preview import render_preview


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_the_preview_marks_the_trained_tokens(kind, tmp_path, prepare):
    tokenizer = make_tokenizer(kind=kind)
    rows = [{"messages": turns("the cat", "sat 🙂", "猫", "is")}] * 3
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer=tokenizer)
    preview = render_preview(data, tokenizer, 2)
    assert preview.startswith("\n".join(data.report))
    assert preview.count("Human: the cat\n\nAssistant:⟦ sat 🙂</s>⟧\n\nHuman: 猫\n\nAssistant:⟦ is</s>⟧") == 2
    assert [render_preview(data, tokenizer, count).count("--- Example") for count in (0, 9)] == [0, 3]


def test_the_histogram_counts_every_example_in_its_range(tmp_path, prepare, tokenizer):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [{"text": " cat" * n * n} for n in range(1, 19)]))
    bars = re.findall(r"(\d+) to (\d+) +(\d+) ?#*$", render_preview(data, tokenizer, 0), re.MULTILINE)
    assert sum(int(count) for _, _, count in bars) == 18
    for low, high, count in bars:
        assert sum(int(low) <= n * n + 1 <= int(high) for n in range(1, 19)) == int(count)


def test_control_characters_in_the_data_are_shown_and_do_not_act(tmp_path, prepare, tokenizer):
    data = prepare(write_jsonl(tmp_path / "a\x1b.jsonl", [{"text": "the \x1b[2J\r\x9b\u202e\x07 ⟧"}]))
    preview = render_preview(data, tokenizer, 1)
    assert r"\x1b[2J\r\x9b\u202e\x07 \u27e7" in preview
    assert preview.replace("\n", "").isprintable()
