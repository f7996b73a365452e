import pytest

from tests.data.made_up import write_jsonl
from utils.errors import UserError

IDS = [100, 200, 300, 4]


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": IDS, "labels": [-100, -100, 300, 4], "text": "the cat"},
        {"input_ids": [1, *IDS], "labels": [1, 100, -100, 300, 4], "attention_mask": [0, 1, 1, 1, 1]},
        {"input_ids": str(IDS), "completion_mask": [0, 0, 1, 1]},
    ],
)
def test_tokens_are_taken_as_given(row, tmp_path, prepare):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [row]))
    assert [part.tolist() for part in data.train[0]] == [IDS, [False, False, True, True]]
    assert (data.largest_token_id, data.stop_token_ids) == (300, (4,))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 9999]}, "holds 9999, but the tokenizer's vocabulary ends"),
        ({"input_ids": [5, -1]}, "holds -1"),
        ({"input_ids": [5, 2**70]}, "vocabulary ends"),
        ({"input_ids": [5, 1.5]}, "whole numbers"),
        ({"input_ids": IDS, "labels": [300, 4]}, "labels has 2 values"),
        ({"input_ids": IDS, "labels": [200, 300, 4, -100]}, "Do not shift"),
    ],
)
def test_wrong_tokens_are_refused(row, message, tmp_path, prepare):
    with pytest.raises(UserError, match=f"(?s)row 1 .*{message}"):
        prepare(write_jsonl(tmp_path / "a.jsonl", [row]))
