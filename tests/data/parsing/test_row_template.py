import pytest

from tests.data.made_up import reported, scored, texts, write_jsonl
from utils.errors import UserError

ROW = {"Ticket text": "{{ 7 * 6 }}", "Fix": {"items": ["sat"], "ok": False}, "note": None}


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [ROW])


def test_templates_write_fields_and_never_evaluate_them(path, prepare, tokenizer):
    prompt, reply = (
        r'{{ row["Ticket text"] }}\n{{ note }}\\n{{ ticket_text }}',
        "{{ Fix.items[0] }} {{ fix.ok }}",
    )
    data = prepare(path, "--prompt_template", prompt, "--response_template", reply)
    assert texts(data.train, tokenizer) == [
        "\n\nHuman: {{ 7 * 6 }}\n\\n{{ 7 * 6 }}\n\nAssistant: sat false</s>"
    ]
    assert scored(data.train, tokenizer) == [" sat false</s>"]


def test_a_response_template_alone_writes_plain_text(path, prepare, tokenizer):
    data = prepare(path, "--response_template", "{{ fix.items }}{% if fix.more %}!{% endif %}")
    assert texts(data.train, tokenizer) == ['["sat"]</s>']


def test_a_row_without_a_nested_field_is_skipped(tmp_path, prepare, tokenizer):
    rows = [{"question": "q", "context": "c", "answers": {"text": text}} for text in ([], ["a"])]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows), "--response_template", "{{ answers.text[0] }}")
    assert texts(data.train, tokenizer) == ["\n\nHuman: q\n\nc\n\nAssistant: a</s>"]
    assert "1 skipped: --response_template finds nothing" in reported(data)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ fix", "not valid Jinja"),
        ("{{ fix | nosuch }}", "not valid Jinja"),
        ("{fix}", "uses no field"),
        ("{{ fixx }}", r"No data file has the columns \['fixx'\]"),
        ("{{ fix.__class__.__name__ }}", "SecurityError"),
    ],
)
def test_a_template_that_cannot_work_is_refused(template, message, path, prepare):
    with pytest.raises(UserError, match=message):
        prepare(path, "--response_template", template)
