"""Rows in memory give the tokens that the same rows give in a file."""

import datetime
import json
import stat

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset, DatasetDict, Features, Json, List

import step1_sft
from step1_sft import api
from tests.data.made_up import make_tokenizer
from utils.data.prepare import prepare_data
from utils.settings import Settings

ROWS = [{"prompt": f"What follows {n}?", "response": f"Then comes {n + 1}, \u2028né 🙂"} for n in range(25)]
CHATS = [
    {"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": f"Hi {n}"} | more]}
    for n, more in enumerate([{}, {"weight": 1}, {}])
]


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer()


@pytest.fixture
def settings_of(tmp_path, monkeypatch):
    """The settings that `train` hands to the trainer."""
    handed = []
    monkeypatch.setattr(api, "run_child", lambda values, ranks: handed.append(Settings(**values)))

    def settings_of(data, **more):
        step1_sft.train(model_name_or_path="m", data_path=data, data_output_path=tmp_path / "cache", **more)
        return handed.pop()

    return settings_of


@pytest.fixture
def same(settings_of, tokenizer, tmp_path):
    def tokens(settings):
        data = prepare_data(settings, tokenizer, None)
        assert len(data.train)
        parts = (data.train, data.eval)
        return [array.tolist() for part in parts for array in (part.tokens, part.loss_mask, part.offsets)]

    def same(data, *files, **more):
        on_disk = Settings(model_name_or_path="m", data_path=files, data_output_path=tmp_path / "cache")
        return tokens(settings_of(data, **more)) == tokens(on_disk)

    return same


@pytest.fixture
def file(tmp_path):
    def file(rows, name="rows.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return file


@pytest.mark.parametrize("rows", [ROWS, CHATS], ids=["pairs", "chats"])
@pytest.mark.parametrize(
    "hold",
    [list, pd.DataFrame, Dataset.from_list, lambda rows: Dataset.from_list(rows).to_pandas()],
    ids=["list", "DataFrame", "Dataset", "DataFrame of arrays"],
)
def test_each_container(hold, rows, same, file):
    assert same(hold(rows), file(rows))


def test_other_rows_are_told_apart(same, file):
    assert not same(ROWS[::-1], file(ROWS))


def test_a_dataset_is_read_as_it_is_seen(same, file):
    dataset = Dataset.from_list([row | {"text": "hidden"} for row in ROWS]).shuffle(seed=1).select(range(9))
    seen = [{"prompt": row["prompt"], "response": row["response"]} for row in dataset]
    formatted = dataset.with_format("numpy", columns=["prompt", "response"])
    assert same(formatted, file(seen)) and formatted.format["type"] == "numpy"
    transformed = dataset.with_transform(lambda batch: {"text": batch["response"]})
    assert same(transformed, file([{"text": row["response"]} for row in seen]))


def test_a_dataset_with_a_column_of_json(same, file):
    assert same(Dataset.from_list(CHATS, features=Features({"messages": List(Json())})), file(CHATS))


def test_numbers_dates_and_missing_values(same, file):
    day = datetime.date(2024, 2, 29)
    given = [7, np.int64(8), np.float32(0.1), 2.5, np.True_, "007", day, np.nan, None, pd.NA, pd.NaT]
    written = [7, 8, 0.1, 2.5, True, "007", "2024-02-29", None, None, None, None]
    rows, expected = ([{"prompt": "Say it", "response": v} for v in values] for values in (given, written))
    assert same(rows, file(expected)) and same(pd.DataFrame(rows), file(expected))


def test_a_frame_keeps_each_columns_type_and_a_named_index(same, tmp_path):
    frame = pd.DataFrame({"prompt": [3, 1, 2], "response": np.float32([0.1, 2, np.nan])}, index=[9, 9, 4])
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for held in (frame, frame.set_index("prompt"), frame.set_index("prompt", drop=False)):
        assert same(held, tmp_path / "rows.csv")


def test_splits_are_used_as_a_saved_dataset_dicts_are(same, file, tmp_path):
    parts = {"test": ROWS[:3], "train_gen": ROWS[3:6], "train_sft": ROWS[6:20], "validation": ROWS[20:]}
    splits = DatasetDict({name: Dataset.from_list(rows) for name, rows in parts.items()})
    splits.save_to_disk(tmp_path / "saved")
    assert same(splits, tmp_path / "saved") and same(parts, tmp_path / "saved")
    assert same(ROWS[6:20], tmp_path / "saved", eval_data_path=pd.DataFrame(ROWS[20:]))


def test_a_list_blends_sources_of_any_kind(same, file):
    files = [file(ROWS[n::4], f"{n}.jsonl") for n in range(4)]
    splits = DatasetDict(train=Dataset.from_list(ROWS[0::4]))
    assert same([splits, files[1], pd.DataFrame(ROWS[2::4]), ROWS[3::4]], *files)


def test_the_copy_is_private_named_for_its_content_and_mended(settings_of, tmp_path):
    first = settings_of(Dataset.from_list(ROWS)).data_path
    (private,) = (tmp_path / "cache").iterdir()
    (saved,) = (path for path in private.rglob("*") if path.is_file())
    assert first == (str(saved),) and stat.S_IMODE(private.stat().st_mode) == 0o700
    saved.write_bytes(b"")
    assert settings_of(Dataset.from_list(ROWS[::-1]).select(range(24, -1, -1))).data_path == first
    assert saved.stat().st_size and settings_of(Dataset.from_list(ROWS[1:])).data_path != first


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        ([], "data_path has no rows"),
        (pd.DataFrame(columns=["text"]), "data_path has no rows"),
        ({"train": [], "test": ROWS}, r"data_path\['train'\] has no rows"),
        ([ROWS[0], "rows.jsonl"], "row 2: 'rows.jsonl' is not a dict"),
        ([{"text": "a", "image": object()}], "row 1: 'image' holds an object of type object"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns called 'text'"),
        ({"text": ["a", "b"]}, "Dataset.from_dict"),
        (["rows.jsonl", iter(ROWS)], r"data_path\[1\] cannot be read as rows"),
    ],
)
def test_what_is_not_rows_is_refused_and_nothing_is_left(data, complaint, settings_of, tmp_path):
    with pytest.raises(step1_sft.UserError, match=complaint):
        settings_of(data)
    assert not list(tmp_path.glob("cache/*/rows/*"))
