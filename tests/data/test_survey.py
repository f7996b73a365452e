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
        ({"instruction": "Classify.", "text": "Great film", "output": "good"}, "text", "Great film"),
        ({"messages": turns("When?"), "ideal": PROSE}, "ideal", PROSE),
        (QA | {"documents": [{"text": "first"}, {"text": "second"}]}, "documents", "first\n\nsecond"),
        (
            {"question": "q", "context": {"found": ["one", "two"]}, "long_answer": "a"},
            "context",
            "one\n\ntwo",
        ),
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


@pytest.mark.parametrize(
    ("row", "purpose", "asked", "answered"),
    [
        ({"instruction": "q", "input": "", "output": "a"}, "To train without", "q", "a"),
        ({"prompt": "Q: cat", "instruction": "cat", "response": "a"}, "To train without", "Q: cat", "a"),
        (QA | {"cot": ["hm"]}, "To use", "When?", f"<think>\nhm\n</think>\n\n{PROSE}"),
        (QA | {"cot": ["hm"]}, "To train exp as", "When?", f"<think>\nhm\n\n{PROSE}\n</think>\n\nLong ago."),
        (
            {"question": "q", "choices": ["x", "y"], "answer": 1},
            "To add exp to the reply",
            "q\n\nA. x\nB. y",
            f"B\n\n{PROSE}",
        ),
    ],
)
def test_a_printed_reading_does_what_it_says(row, purpose, asked, answered, tmp_path, prepare, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", [row | {"exp": PROSE}])
    with pytest.raises(UserError) as refusal:
        prepare(path)
    flags = shlex.split(str(refusal.value).partition(purpose)[2].splitlines()[1])
    assert texts(prepare(path, *flags).train, tokenizer) == [
        f"\n\nHuman: {asked}\n\nAssistant: {answered}</s>"
    ]


@pytest.mark.parametrize(
    ("flags", "asked"), [(["--prompt_column", "ask"], "a\n\nb"), (["--prompt_template", "{{ ask }}"], "a")]
)
@pytest.mark.parametrize("context", ["context", "input", "passage"])
def test_a_named_prompt_keeps_its_context_and_a_template_is_exact(
    context, flags, asked, tmp_path, prepare, tokenizer
):
    path = write_jsonl(tmp_path / "a.jsonl", [{"ask": "a", context: "b", "question": "c", "answer": "z"}])
    assert texts(prepare(path, *flags).train, tokenizer) == [f"\n\nHuman: {asked}\n\nAssistant: z</s>"]


def test_a_named_prompt_that_was_built_from_its_context_stays_as_it_is(tmp_path, prepare, tokenizer):
    row = {"prompt": f"{PROSE} When?", "context": PROSE, "completion": " 1901"}
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [row]), "--prompt_column", "prompt")
    assert texts(data.train, tokenizer) == [f"{PROSE} When? 1901</s>"]


def test_json_on_both_sides_stays_text_unless_it_is_messages(tmp_path, prepare, tokenizer):
    row = {"prompt": '[{"from": "Oslo"}]', "completion": '[{"from": "Bergen"}]'}
    assert texts(prepare(write_jsonl(tmp_path / "a.jsonl", [row])).train, tokenizer) == [
        "".join(row.values()) + "</s>"
    ]


def test_the_suggested_prompt_holds_no_other_answer(tmp_path, prepare):
    row = {"question": "When?", "best_answer": "1901", "other_answer": PROSE}
    with pytest.raises(UserError, match="--prompt_column question --response_column best_answer"):
        prepare(write_jsonl(tmp_path / "a.jsonl", [row]))


def test_a_named_reply_gets_its_own_reasoning(tmp_path, prepare, tokenizer):
    row = {"question": "q", "small_thinking": "s", "small_try": "t", "big_thinking": "b", "big_try": "c"}
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [row]), "--response_column", "big_try")
    assert scored(data.train, tokenizer) == [" <think>\nb\n</think>\n\nc</s>"]


def test_if_some_completions_become_conversations_all_do(tmp_path, prepare, tokenizer):
    rows = [{"prompt": "q", "reasoning": reasoning, "completion": "a"} for reasoning in ("", "hm")]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows))
    assert [text.partition("Assistant:")[0] for text in texts(data.train, tokenizer)] == [
        "\n\nHuman: q\n\n"
    ] * 2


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
        ({"instruction": "Sum", "input": "1 2", "output": "3", "text": "Do: Sum With: 1 2 Gives: 3"}, "text"),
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
        ({"history": "a", "question": "b", "answer": "z"}, "a\n\nb"),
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
