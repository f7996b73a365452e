"""No field vanishes: it is read, or listed, or the run stops and prints flags that work."""

import shlex

import pytest

from tests.data.made_up import reported, scored, texts, turns, write_jsonl
from utils.errors import UserError

PROSE = "The mill opened in 1901."
QA = {"question": "When?", "answer": "Long ago."}


@pytest.mark.parametrize(
    ("row", "named", "kept"),
    [
        ({"text": "Where is my card?", "category": "card_arrival"}, "category", "card_arrival"),
        ({"text": "Buy now", "spam": 1}, "spam", "1"),
        ({"text": "A long story", "prompt": "Write"}, "prompt", "Write"),
        ({"text": "Buy now", "tags": ["advert"]}, "tags", "advert"),
        (QA | {"background": PROSE}, "background", PROSE),
        (QA | {"comment": PROSE}, "comment", PROSE),
        (QA | {"sentence": "Good night"}, "sentence", "Good night"),
        ({"text": "Buy now", "score": 5}, "score", "5"),
        ({"text": "Metal?", "options": ["Oak", "Tin"], "answer": "B"}, "options", "B. Tin"),
        ({"question": {"stem": "Which one?", "choices": ["Oak", "Tin"]}, "answerKey": "B"}, "stem", "B. Tin"),
        ({"source": PROSE, "target": "Le moulin a ouvert."}, "target", PROSE),
        (QA | {"背景": "这家工厂是在很久以前开业的"}, "背景", "这家工厂"),
        (QA | {"The Facts": {"found": [PROSE]}, "choices": ["x", "y"], "cot": "hm"}, "the_facts", PROSE),
        (QA | {"solution": "Count the years."}, "answer", "Long ago."),
        (QA | {"Question": "Which year?"}, "Question", "Which year?"),
        ({"QUESTION": "When?", "Question": "Which year?", "answer": "Long ago."}, "Question", "Which year?"),
        (
            {"context": PROSE, "question": "When?", "answers": {"text": ["then"], "start": [9]}},
            "answers",
            "then",
        ),
        ({"question": "When?", "answer": ["then", "1901"]}, "answer", "then"),
        ({"id": 1, "translation": {"en": "Good night", "fr": "Bonne nuit"}}, "translation", "Bonne nuit"),
        ({"sentence": "It is fine", "class": "positive"}, "class", "positive"),
        ({"messages": turns("a", "b"), "persona": PROSE}, "persona", None),
        ({"messages": turns("<image>a", "b"), "images": ["a.png"]}, "images", None),
        ({"messages": [m | {"aside": PROSE} for m in turns("a", "b")]}, "messages.aside", None),
    ],
)
def test_content_that_would_be_lost_stops_the_run_and_every_printed_reading_works(
    row, named, kept, tmp_path, prepare, tokenizer
):
    path = write_jsonl(tmp_path / "a.jsonl", [row])
    with pytest.raises(UserError, match=named) as refusal:
        prepare(path)
    readings = [shlex.split(line) for line in str(refusal.value).splitlines() if line.startswith("  --")]
    trained = [texts(prepare(path, *flags).train, tokenizer) for flags in readings]
    assert trained and all(len(examples) == 1 for examples in trained)
    assert kept is None or kept in trained[0][0]


def test_a_column_that_first_appears_late_is_noticed(tmp_path, prepare):
    with pytest.raises(UserError, match=r"row 301 .*background would be left out"):
        prepare(
            write_jsonl(tmp_path / "a.jsonl", [QA | {"background": ""}] * 300 + [QA | {"background": PROSE}])
        )


@pytest.mark.parametrize(
    ("row", "unused"),
    [
        (QA | {"id": 7, "category": "history", "source": "a book"}, "id, category, source"),
        (QA | {"text": "### When? ### Long ago."}, "text"),
        ({"problem": "When?", "solution": "So it was 1901.", "answer": "1901"}, "answer"),
        ({"prompt": "a", "chosen": "b", "rejected": PROSE, "response": PROSE}, "rejected, response"),
        (
            {"prompt": PROSE, "messages": [m | {"turn": 1} for m in turns(PROSE, "b")]},
            "prompt, messages.turn",
        ),
        (
            {"id": "1", "url": "x://y", "title": "Tin", "text": PROSE, "token_count": 5},
            "id, url, title, token_count",
        ),
    ],
)
def test_metadata_and_copies_are_listed(row, unused, tmp_path, prepare):
    assert f"  unused columns: {unused}" in prepare(write_jsonl(tmp_path / "a.jsonl", [row])).report


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"instruction": "a", "question": "b", "answer": "z"}, "a\n\nb"),
        ({"instruction": "a", "input": "b", "context": "c", "output": "z"}, "a\n\nb\n\nc"),
        ({"question": "a", "passage": "b", "answer": "z"}, "a\n\nb"),
        ({"question": "a", "contexts": ["b", "c"], "answer": "z"}, "a\n\nb\n\nc"),
        ({"prompt": "Q: cat", "question": "cat", "answer": "z"}, "Q: cat"),
        ({"prompt": "a", "question": "b", "completion": "z"}, "a\n\nb"),
        ({"prompt": turns("a"), "context": "b", "completion": "z"}, "a\n\nb"),
        ({"prompt": "\n\nHuman: a\n\nAssistant:", "context": "b", "response": " z"}, "a\n\nb"),
    ],
)
def test_all_that_belongs_to_the_prompt_goes_in(row, asked, tmp_path, prepare, tokenizer):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [row]))
    assert texts(data.train, tokenizer) == [f"\n\nHuman: {asked}\n\nAssistant: z</s>"]
    assert "unused" not in reported(data)


@pytest.mark.parametrize("prompt", ["question", "text"])
@pytest.mark.parametrize("flags", [["--response_column", "label"], ["--response_template", "{{ label }}"]])
def test_false_is_a_reply_where_the_label_is_the_reply(prompt, flags, tmp_path, prepare, tokenizer):
    data = prepare(
        write_jsonl(tmp_path / "a.jsonl", [{prompt: "q", "label": v} for v in (True, False)]), *flags
    )
    assert [scored(data.train, tokenizer, n) for n in (0, 1)] == [[" true</s>"], [" false</s>"]]


def test_rows_that_name_their_reply_differently_are_all_read(tmp_path, prepare):
    rows = [QA, {"question": "a", "response": "b"}, {"prompt": "a", "response": "b"}]
    assert len(prepare(write_jsonl(tmp_path / "a.jsonl", rows)).train) == 3
