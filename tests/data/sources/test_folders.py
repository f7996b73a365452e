"""Doubtful splits, patterns, and runs that write inside their data."""

import shlex

import pytest

from tests.data.made_up import texts, write_jsonl
from utils.data.sources.resolve import from_any_folder
from utils.errors import UserError


def fill(folder, names):
    for name in names.split():
        write_jsonl(folder / name, [{"text": name}])


@pytest.fixture
def read(prepare, tokenizer):
    def run(*flags):
        data = prepare(*flags)
        return [" ".join(texts(part, tokenizer)).replace("</s>", "") for part in (data.train, data.eval)]

    return run


@pytest.mark.parametrize(
    "names",
    [
        "billing.jsonl blood_test.jsonl dog_training.jsonl",
        "billing.jsonl blood_test.jsonl",
        "blood_test.jsonl dog_training.jsonl",
        "billing.jsonl training.jsonl",
        "billing.jsonl train.jsonl",
        "billing/a.json night_train/a.jsonl",
    ],
)
def test_a_doubtful_split_stops_and_both_printed_ways_settle_it(names, tmp_path, read):
    fill(tmp_path / "my set [1]", names)
    with pytest.raises(UserError, match="may or may not mean splits") as refusal:
        read(tmp_path / "my set [1]")
    every, by_name = (
        shlex.split(line)[1] for line in str(refusal.value).splitlines() if line.startswith("  --")
    )
    assert read(every) == [names, ""]
    assert read(by_name)[0] == next((name for name in names.split() if "train" in name), "billing.jsonl")


@pytest.mark.parametrize(
    ("train", "held"),
    [
        ("dog_training.jsonl", ""),
        ("alpaca_train.jsonl", "alpaca_test.jsonl"),
        ("alpaca.jsonl", "alpaca_test.jsonl"),
        ("billing.jsonl", "test.jsonl"),
        ("train.jsonl", "small_eval.jsonl"),
        ("training.jsonl", "testing.jsonl"),
        ("trainset.jsonl", "testData.jsonl"),
    ],
)
def test_a_plain_split_does_not_stop(train, held, tmp_path, read):
    fill(tmp_path / "set", f"{train} {held}")
    assert read(tmp_path / "set") == [train, held]


@pytest.mark.parametrize("large", ["billing.json", "blood_test.jsonl"])
def test_a_plain_split_is_doubtful_if_it_leaves_most_of_the_data_untrained(large, tmp_path, read):
    fill(tmp_path / "set", f"train.jsonl val.jsonl {large}")
    assert read(tmp_path / "set") == ["train.jsonl", "val.jsonl"]
    write_jsonl(tmp_path / "set" / large, [{"text": "more"}] * 50)
    with pytest.raises(UserError, match=f"whether to train on {large}"):
        read(tmp_path / "set")


def test_a_pattern_means_the_same_from_any_folder(tmp_path, read, monkeypatch):
    here = tmp_path / "a:b [c]"
    fill(here, "d/a.jsonl d/e/b.jsonl d/test.jsonl d/c.json")
    monkeypatch.chdir(here)
    assert read("d/**/*.jsonl", "--eval_data_path", "d/test.jsonl") == [
        "d/a.jsonl d/e/b.jsonl",
        "d/test.jsonl",
    ]
    with pytest.raises(UserError, match="No data file matches"):
        read("d/*.csv")
    anywhere = from_any_folder("d/[a-c].json*")
    monkeypatch.chdir(tmp_path)
    assert read(anywhere) == ["d/a.jsonl d/c.json", ""]


@pytest.mark.parametrize("source", ["set", "set/**/*.json*", "set/*"])
def test_what_runs_write_inside_the_data_is_never_data(source, tmp_path, prepare, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill(tmp_path, "set/a.jsonl")
    (tmp_path / "link").symlink_to("set")
    flags = ["--output_dir", "link/runs/new", "--tensorboard_path", "set/curves", "--data_output_path", "set"]
    before = prepare(source, *flags)
    fill(tmp_path, "set/runs/new/metrics.jsonl set/curves/a.json set/old/checkpoints/state.json")
    (tmp_path / "set/old/settings.yaml").write_text("# Repeat this run with the flags: --config THIS_FILE\n")
    after = prepare(source, *flags)
    assert after.report == (*before.report[:-1], f"{before.report[-1]}, from the cache")
