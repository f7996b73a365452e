"""Long documents, and evaluation rows that also occur in training."""

import numpy as np
import pytest

from tests.data.made_up import make_tokenizer, numbered, reported, texts, write_jsonl


@pytest.mark.parametrize("frame", ["$A", "<s> $A"])
@pytest.mark.parametrize("limit", [2, 7, 8, 30])
def test_every_token_of_a_long_text_is_scored_once_and_in_order(frame, limit, tmp_path, prepare):
    tokenizer, text = make_tokenizer(frame), "the cat sat née 猫 " * 9
    data = prepare(
        write_jsonl(tmp_path / "a.jsonl", [{"text": text}]), "--max_seq_len", limit, tokenizer=tokenizer
    )
    expected = [*tokenizer.encode(text), tokenizer.eos_token_id]
    assert data.train.tokens[data.train.loss_mask].tolist() == expected[1:]
    assert set(data.train.lengths[:-1]) == {limit}
    starts = data.train.offsets[:-1]
    assert not data.train.loss_mask[starts].any()
    assert np.all(
        data.train.tokens[starts[1:]] == (data.train.tokens[starts[1:] - 1] if frame == "$A" else 0)
    )
    assert "truncated" not in reported(data)


def test_markdown_is_read_whole_and_text_on_request(tmp_path, prepare, tokenizer):
    (tmp_path / "docs").mkdir()
    for name in ("README.md", "testing.md", "training.md", "z.txt"):
        (tmp_path / "docs" / name).write_bytes(f"\ufeff# {name}\r\n\r\nsat\r\n".encode())
    whole = [f"# {name}\n\nsat</s>" for name in ("testing.md", "training.md", "z.txt")]
    assert texts(prepare(tmp_path / "docs").train, tokenizer) == [*whole[:2], "# z.txt</s>", "sat</s>"]
    assert texts(prepare(tmp_path / "docs", "--whole_files").train, tokenizer) == whole


def test_held_out_rows_that_occur_in_training_are_left_out(tmp_path, prepare, tokenizer):
    rows = numbered(200)
    before = prepare(write_jsonl(tmp_path / "a.jsonl", rows))
    held = texts(before.eval, tokenizer)
    twins = [row for row in rows if f"{row['prompt']} is</s>" in held[:3]]
    data = prepare(tmp_path / "a.jsonl", write_jsonl(tmp_path / "b.jsonl", twins))
    assert texts(data.eval, tokenizer) == held[3:]
    assert len(data.train) == len(before.train) + 3
    assert "3 of the evaluation rows also occur in training, and are left out" in reported(data)


def test_a_given_test_split_stays_whole_and_its_overlap_is_counted(tmp_path, prepare):
    write_jsonl(tmp_path / "set/train.jsonl", numbered(4))
    write_jsonl(tmp_path / "set/test.jsonl", numbered(7))
    data = prepare(tmp_path / "set")
    assert len(data.eval) == 7
    assert "4 of the evaluation rows also occur in training, and stay" in reported(data)
