"""System prompts: which rows get one, and which is saved with the model."""

import pytest

from tests.data.made_up import reported, scored, texts, turns, write_jsonl
from utils.data.tokenizing.prompt_form import recall_form, recall_system_prompt

ASKED = "\n\nHuman: q\n\nAssistant:"


def test_the_flag_applies_to_conversations_that_have_none(tmp_path, prepare, tokenizer):
    rows = [
        {"messages": turns("q", "a")},
        {"prompt": ASKED, "chosen": " a"},
        {"prompt": "q", "completion": "a"},
        {"system": "own", "question": "q", "answer": "a"},
        {"prompt": f"\n\nSystem: own{ASKED}", "chosen": " a"},
        {"text": "plain"},
    ]
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", [row]) for n, row in enumerate(rows)]
    given, own = (f"\n\nSystem: {system}{ASKED} a</s>" for system in ("s", "own"))
    assert texts(prepare(*paths, "--system_prompt", "s").train, tokenizer) == [given] * 3 + [own] * 2 + [
        "plain</s>"
    ]
    assert recall_system_prompt(tokenizer) == "s"
    assert "--system_prompt is not used" in reported(prepare(paths[-1], "--system_prompt", "s"))
    assert recall_system_prompt(tokenizer) == ""


@pytest.mark.parametrize(
    ("systems", "saved"), [("aaa", "a"), ("aa ", "a"), ("aab", ""), ("abc", ""), ("a  ", "")]
)
def test_only_a_system_prompt_that_the_rows_share_is_saved(systems, saved, tmp_path, prepare, tokenizer):
    prepare(
        write_jsonl(tmp_path / "a.jsonl", [{"system": s, "question": "q", "answer": "a"} for s in systems])
    )
    assert recall_system_prompt(tokenizer) == saved


@pytest.mark.parametrize("history", [[["b", "c"]], turns("b", "c"), "Human: b\n\nAssistant: c"])
def test_system_and_history_go_before_a_prompt_in_rm_statics_form(history, tmp_path, prepare, tokenizer):
    row = {"system": "s", "history": history, "prompt": ASKED, "response": " a"}
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [row]))
    assert texts(data.train, tokenizer) == [f"\n\nSystem: s\n\nHuman: b\n\nAssistant: c{ASKED} a</s>"]
    assert scored(data.train, tokenizer) == [" a</s>"]
    assert recall_form(tokenizer)[0] == "\n\nHuman: {prompt}\n\nAssistant:"
