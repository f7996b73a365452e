import pytest

from tests.data.made_up import reported, scored, texts, write_jsonl

LETTERED = "A. Oak\nB. Tin"


@pytest.mark.parametrize(
    ("fields", "listed", "reply"),
    [
        ({"options": {"A": "Oak", "B": "Tin"}, "answer": "Tin", "answer_idx": "B"}, LETTERED, "Tin"),
        ({"choices": ["Oak", "Tin"], "answer": 1, "subject": "chemistry"}, LETTERED, "B"),
        ({"choices": ["Oak", "Tin"], "answer": "1.0"}, LETTERED, "B"),
        ({"choices": ["Oak", "Tin"], "answer": 2}, LETTERED, "B"),
        ({"choices": ["Oak", "Tin"], "label": "0"}, LETTERED, "A"),
        ({"choices": {"text": ["Oak", "Tin"], "label": ["A", "B"]}, "answerKey": "B"}, LETTERED, "B"),
        ({"choices": {"text": ["Oak", "Tin"], "label": ["1", "2"]}, "answerKey": "2"}, "1. Oak\n2. Tin", "2"),
        (
            {"options": [{"key": "A", "value": "Oak"}, {"key": "B", "value": "Tin"}], "answer": "B"},
            LETTERED,
            "B",
        ),
        ({"options": ["A)Oak", "B)Tin"], "correct": "B"}, "A)Oak\nB)Tin", "B"),
        ({"options": '["Oak", "Tin"]', "answer": "B"}, LETTERED, "B"),
        ({"options": "['Oak' 'Tin']", "answer": "B"}, LETTERED, "B"),
        ({"options": "a) Oak, b) Tin", "answer": "b"}, "a) Oak, b) Tin", "b"),
        ({"A": "Oak", "B": "Tin", "C": None, "answer": "B"}, LETTERED, "B"),
        ({"Option A": "Oak", "Option B": "Tin", "Correct Answer": "B"}, LETTERED, "B"),
        ({"opa": "Oak", "opb": "Tin", "cop": 1}, LETTERED, "B"),
        ({"option1": "Oak", "option2": "Tin", "answer": "2"}, "1. Oak\n2. Tin", "2"),
        ({"options": [1, 20], "answer": 1}, "A. 1\nB. 20", "1"),
        ({"options": ["1", "20"], "answer": 1}, "A. 1\nB. 20", "B"),
        ({"options": ["10", "20"], "answer": 20}, "A. 10\nB. 20", "20"),
    ],
)
def test_options_follow_the_question(fields, listed, reply, tmp_path, prepare, tokenizer):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [{"question": "Metal?"} | fields]))
    assert texts(data.train, tokenizer) == [f"\n\nHuman: Metal?\n\n{listed}\n\nAssistant: {reply}</s>"]


def test_options_that_the_question_lists_are_not_repeated(tmp_path, prepare, tokenizer):
    row = {"question": "Metal? (A) Oak (B) Tin", "options": ["Oak", "Tin"], "answer": "B"}
    assert texts(prepare(write_jsonl(tmp_path / "a.jsonl", [row])).train, tokenizer)[0].count("Oak") == 1


def test_a_stray_answer_among_positions_is_skipped(tmp_path, prepare, tokenizer):
    rows = [{"question": "q", "choices": ["x", "y"], "answer": answer} for answer in ["n/a", 7] + [0] * 30]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows))
    assert set(texts(data.train, tokenizer)) == {"\n\nHuman: q\n\nA. x\nB. y\n\nAssistant: A</s>"}
    assert "2 skipped: answer names no option" in reported(data)


@pytest.mark.parametrize(("last", "letters"), [(0, "BA"), (3, "AC")])
@pytest.mark.parametrize("flags", [[], ["--prompt_template", "{{ question }} {{ choices | lettered }}"]])
def test_the_whole_file_decides_where_positions_start(last, letters, flags, tmp_path, prepare, tokenizer):
    rows = [{"question": "q", "choices": ["x", "y", "z"], "answer": answer} for answer in (1, last)]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows), *flags)
    assert [scored(data.train, tokenizer, n)[0] for n in (0, 1)] == [f" {letter}</s>" for letter in letters]
