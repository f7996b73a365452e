"""Each shape of row becomes the right text, with the right part of it scored."""

import csv
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.made_up import make_tokenizer, reported, scored, texts, turns, write_jsonl
from utils.errors import UserError

ASKED = "\n\nHuman: the cat\n\nAssistant:"
SHAREGPT = [{"from": "human", "value": "the cat"}, {"from": "gpt", "value": "sat"}]
ONE_TURN = {
    "prompt-response": {"prompt": "the cat", "response": "sat"},
    "question-answer": {"question": "the cat", "answer": "sat"},
    "alpaca": {"instruction": "the cat", "input": "", "output": "sat", "text": "another form"},
    "alpaca-and-prompt": {"instruction": "the cat", "output": "sat", "prompt": "### the cat ### sat"},
    "alpaca-input-only": {"instruction": "", "input": "the cat", "output": "sat"},
    "input-output": {"input": "the cat", "output": "sat"},
    "already-templated": {"prompt": ASKED, "response": " sat"},
    "messages": {"messages": turns("the cat", "sat")},
    "message-parts": {"messages": turns([{"type": "text", "text": t} for t in ("the", " cat")], "sat")},
    "own-tokens": {"messages": turns("<s>the cat", "sat</s>\n")},
    "sharegpt": {"conversations": SHAREGPT, "tools": "[]", "system": ""},
    "sharegpt-pair": {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": SHAREGPT[0]},
    "pair-of-lists": {"prompt": turns("the cat"), "completion": turns("", "sat")[1:]},
    "whole-in-chosen": {"prompt": "the cat", "chosen": turns("the cat", "sat"), "rejected": []},
    "chosen-alone": {"chosen": turns("the cat", "sat")},
    "chosen-and-messages": {"messages": turns("the cat", "is"), "chosen": turns("the cat", "sat")},
}


@pytest.mark.parametrize("shape", ONE_TURN)
def test_every_spelling_of_one_exchange_gives_one_example(shape, tmp_path, prepare, tokenizer):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [ONE_TURN[shape]]))
    assert texts(data.train, tokenizer) == [f"{ASKED} sat</s>"]
    assert scored(data.train, tokenizer) == [" sat</s>"]


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"prompt": "the cat", "chosen": " sat", "response": " is"}, [], " cat sat</s>"),
        ({"prompt": "the cat", "chosen": " sat"}, ["--train_on", "completion"], " sat</s>"),
        ({"prompt": "the cat", "completion": " sat"}, [], " sat</s>"),
        ({"prompt": "the cat", "completion": " sat"}, ["--train_on", "all"], " cat sat</s>"),
        ({"text": "the cat sat"}, [], " cat sat</s>"),
        ({"text": "the cat sat"}, ["--train_on", "completion"], " cat sat</s>"),
        ({"Body": "the cat sat"}, ["--response_column", "Body"], " cat sat</s>"),
        ({"instruction": "no", "text": "the cat sat"}, ["--response_column", "text"], " cat sat</s>"),
    ],
)
def test_text_is_joined_as_it_stands(row, flags, expected, tmp_path, prepare, tokenizer):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [row]), *flags)
    assert texts(data.train, tokenizer) == ["the cat sat</s>"]
    assert scored(data.train, tokenizer) == [expected]
    assert data.stop_token_ids == (tokenizer.eos_token_id,)
    assert tokenizer.chat_template is None


def test_alpaca_with_input_system_and_history(tmp_path, prepare, tokenizer):
    row = {"instruction": "a", "input": "b", "output": "c", "system": "s", "history": [["d", "e"]]}
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [row]))
    expected = "\n\nSystem: s\n\nHuman: d\n\nAssistant: e</s>\n\nHuman: a\n\nb\n\nAssistant: c</s>"
    assert texts(data.train, tokenizer) == [expected]
    assert scored(data.train, tokenizer) == [" e</s>", " c</s>"]


def test_a_system_prompt_beside_prompt_and_completion_is_kept(tmp_path, prepare, tokenizer):
    row = {"system": "s", "prompt": "the cat", "completion": "sat"}
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [row]))
    assert texts(data.train, tokenizer) == [f"\n\nSystem: s{ASKED} sat</s>"]


def test_a_template_that_writes_the_date_gives_the_same_tokens_every_day(tmp_path, prepare, tokenizer):
    tokenizer.chat_template = (
        "{{ strftime_now('%Y-%m-%d') }}{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
    )
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [ONE_TURN["messages"]]))
    assert texts(data.train, tokenizer) == ["2025-01-01<s>the cat</s><s>sat</s>"]


def test_a_reply_that_looks_like_messages_stays_text(tmp_path, prepare, tokenizer):
    reply = json.dumps(turns("a", "b"))
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [{"question": "the cat", "answer": reply}]))
    assert scored(data.train, tokenizer) == [f" {reply}</s>"]


def test_openai_and_sharegpt_tools_agree_in_json_parquet_and_csv(tmp_path, prepare, tokenizer):
    tool = {"name": "add", "parameters": {"type": "object"}}
    calls = [{"name": "add", "arguments": {"a": 1.5}}, {"name": "add", "arguments": {"b": 2}}]
    said = [("human", "sum"), ("function_call", json.dumps(calls)), ("observation", "3.5"), ("gpt", "42")]
    sharegpt = {"conversations": [{"from": f, "value": v} for f, v in said], "tools": json.dumps([tool])}

    def openai(encode):
        made = [{"id": "x", "function": call | {"arguments": encode(call["arguments"])}} for call in calls]
        messages = turns("sum", None, "3.5", "42")
        messages[1]["tool_calls"], messages[2]["role"] = made, "tool"
        return {"messages": messages, "tools": [{"type": "function", "function": tool}]}

    write_jsonl(tmp_path / "a.jsonl", [sharegpt])
    write_jsonl(tmp_path / "b.jsonl", [openai(json.dumps)])
    pq.write_table(pa.Table.from_pylist([openai(dict)]), tmp_path / "c.parquet")
    with (tmp_path / "d.csv").open("w") as file:
        csv.writer(file).writerows([("messages", "tools"), map(json.dumps, openai(dict).values())])
    called = " " + " ".join(map(json.dumps, calls)) + "</s>"
    listed = json.dumps([{"type": "function", "function": tool}])
    for name in ("a.jsonl", "b.jsonl", "c.parquet", "d.csv"):
        data = prepare(tmp_path / name)
        expected = (
            f"\n\nTools: {listed}\n\nHuman: sum\n\nAssistant:{called}\n\nTool: 3.5\n\nAssistant: 42</s>"
        )
        assert texts(data.train, tokenizer) == [expected]
        assert scored(data.train, tokenizer) == [called, " 42</s>"]


def test_given_columns_win_and_a_misspelt_one_is_refused(tmp_path, prepare, tokenizer):
    row = {"Ticket text": "the cat", "Fix": "sat", "question": "no", "answer": "no"}
    path = write_jsonl(tmp_path / "a.jsonl", [row])
    data = prepare(path, "--prompt_column", "Ticket text", "--response_column", "fix")
    assert texts(data.train, tokenizer) == [f"{ASKED} sat</s>"]
    assert texts(prepare(path, "--prompt_column", "Ticket text").train, tokenizer) == [f"{ASKED} no</s>"]
    with pytest.raises(UserError, match=r"No data file has the columns \['fixx'\].*'fix'"):
        prepare(path, "--response_column", "fixx")


def test_one_file_can_mix_shapes(tmp_path, prepare, tokenizer):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [ONE_TURN["question-answer"], ONE_TURN["messages"]]))
    assert texts(data.train, tokenizer) == [f"{ASKED} sat</s>"] * 2


def test_rows_with_nothing_to_learn_are_skipped_and_counted(tmp_path, prepare):
    rows = [{"question": "a", "answer": value} for value in ("b", "", " ", None, float("nan"))]
    rows += [{"question": "a"}, {"question": "a", "answer": "b", "kto_tag": False}]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows))
    assert len(data.train) == 1
    assert "7 rows read" in reported(data)
    assert f"5 skipped: answer is missing or empty; first at {tmp_path}/a.jsonl, row 2" in reported(data)
    assert "1 skipped: the reply is labelled false" in reported(data)


def test_truncation_is_counted_and_an_example_without_a_label_is_dropped(tmp_path, prepare, tokenizer):
    sizes = [(2, 2), (2, 9), (5, 3), (6, 1)]
    rows = [{"prompt": " cat" * prompt, "completion": " sat" * reply} for prompt, reply in sizes]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows), "--max_seq_len", 6)
    kept = [" cat cat sat sat</s>", " cat cat sat sat sat sat", " cat cat cat cat cat sat"]
    assert texts(data.train, tokenizer) == kept
    assert "2 truncated at 6 tokens, losing 9 tokens" in reported(data)
    assert "1 skipped: its reply starts after token 6" in reported(data)
    assert data.largest_token_id == data.train.tokens.max()
    with pytest.raises(UserError, match=r"(?s)nothing to learn from.*4 skipped: .*--max_seq_len"):
        prepare(tmp_path / "a.jsonl", "--max_seq_len", 2)


@pytest.mark.parametrize("frame", ["$A", "<s> $A", "</s> $A", "<s> $A </s>"])
def test_begin_and_end_tokens_appear_once(frame, tmp_path, prepare):
    tokenizer = make_tokenizer(frame)
    begin = frame.partition("$A")[0].strip()
    rows = [{"text": "the cat"}, {"text": f"{begin}the cat</s>\n"}, ONE_TURN["messages"]]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer=tokenizer)
    assert texts(data.train, tokenizer) == [f"{begin}the cat</s>"] * 2 + [f"{begin}{ASKED} sat</s>"]
    assert tokenizer.pad_token == tokenizer.eos_token
    assert data.train.loss_mask[data.train.offsets[1:] - 1].all()
    assert not data.train.loss_mask[data.train.offsets[:-1]].any()


def test_the_examples_in_the_manual_give_what_it_shows(tmp_path, prepare, tokenizer):
    manual = (Path(__file__).parents[3] / "docs" / "data.md").read_text()
    shown = re.findall(r"```json\n(.*?)```\n\n```text\n(.*?)\n```", manual, re.DOTALL)
    assert len(shown) >= 9
    for row, marked in shown:
        (tmp_path / "a.json").write_text(row)
        data = prepare(tmp_path / "a.json")
        marked = marked.replace("\\n", "\n")
        assert texts(data.train, tokenizer) == [re.sub("[⟦⟧]", "", marked)]
        runs = re.findall("⟦(.*?)⟧", marked, re.DOTALL)
        if marked.startswith("⟦"):  # nothing predicts the first token
            runs[0] = runs[0].removeprefix(tokenizer.decode(data.train.tokens[:1].tolist()))
        assert scored(data.train, tokenizer) == runs
