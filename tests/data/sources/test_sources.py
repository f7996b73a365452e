"""Named sets, folders and the Hub; and which rows of each are used."""

from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfApi

from tests.data.made_up import numbered, reported, row_numbers, texts, write_jsonl
from utils.data.parsing.named_sets import NAMED_SETS
from utils.data.sources.split import cut
from utils.errors import UserError

H = " Human: Q Assistant: A"
PASSAGES = {"query": "Q", "positive_passages": [{"text": "A"}, {"text": "no"}]}
CHOSEN = ({"prompt": "Q:", "chosen": " A", "response": "no"}, "Q: A", "test")


def mkqa(language):
    queries = {"zh_cn": "no", "ja": "no", language: "Q"}
    answers = {name: [{"text": "A" if name == language else "no"}] for name in queries}
    return {"queries": queries, "answers": answers}, H, None


# A row, its text, and the split that is evaluated on.
SCHEMAS = {
    "Dahoas/rm-static": CHOSEN,
    "Dahoas/full-hh-rlhf": CHOSEN,
    "yitingxie/rlhf-reward-datasets": CHOSEN,
    "Dahoas/synthetic-instruct-gptj-pairwise": ({"prompt": "Q", "chosen": "A"}, H, None),
    "openai/webgpt_comparisons": (
        {"question": {"full_text": "Q"}, "answer_0": "no", "score_0": -0.5, "score_1": 0.5}
        | {"answer_1": "A [1][2, 3] (kept) [sic]."},
        H + " (kept) [sic].",
        None,
    ),
    "stanfordnlp/SHP": (
        {"history": "Q", "human_ref_A": "no", "human_ref_B": "A", "labels": 0},
        H,
        "validation",
    ),
    "pvduy/sharegpt_alpaca_oa_vicuna_format": (
        {"prompt": "USER: Q ASSISTANT:", "label": "A</s>"},
        H[1:],
        "test",
    ),
    "wangrui6/Zhihu-KOL": ({"INSTRUCTION": "Q", "RESPONSE": "A"}, H, None),
    "Cohere/miracl-zh-queries-22-12": (PASSAGES, H, "dev"),
    "Cohere/miracl-ja-queries-22-12": (PASSAGES, H, "dev"),
    "Hello-SimpleAI/HC3-Chinese": ({"question": "Q", "human_answers": ["A", "no"]}, H, None),
    "mkqa-Chinese": mkqa("zh_cn"),
    "mkqa-Japanese": mkqa("ja"),
    "lmqg/qg_jaquad": ({"question": "Q", "sentence": "A", "answer": "no"}, H, "validation"),
    "lmqg/qag_jaquad": ({"questions": ["Q", "no"], "paragraph": "A"}, H, "validation"),
    "local/jsonfile": ({"prompt": "Human: Q Assistant:", "chosen": "A"}, H, "eval"),
}


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)


def first_share(count, shares, seed=1234):
    """DeepSpeed-Chat's rule as it states it: running bounds, with the excess taken off every one."""
    bounds = np.cumsum([round(share / sum(shares) * count) for share in shares])
    order = np.arange(count)
    np.random.RandomState(seed).shuffle(order)
    first = bounds[0] - (bounds[-1] - count)
    return order[:first].tolist(), order[first:].tolist()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the Hub: `sets` maps a repository and its options to splits."""
    hub = SimpleNamespace(sets={}, scripts={}, commit="first", loads=0)

    def load_dataset(path, name=None, data_dir=None, revision=None, keep_in_memory=None):
        assert (path in hub.scripts) == (revision == "refs/convert/parquet")
        if (path, name or data_dir) not in hub.sets:
            raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{path}' doesn't exist on the Hub")
        hub.loads += 1
        splits = {s: datasets.Dataset.from_list(rows) for s, rows in hub.sets[path, name or data_dir].items()}
        datasets.DatasetDict(splits).save_to_disk(tmp_path / f"download-{hub.loads}")
        return datasets.load_from_disk(tmp_path / f"download-{hub.loads}")

    def dataset_info(self, repository, timeout):
        if not hub.commit:
            raise ConnectionError
        script = SimpleNamespace(rfilename=f"{repository.split('/')[-1]}.py")
        return SimpleNamespace(sha=hub.commit, siblings=[script] * (repository in hub.scripts))

    def list_repo_files(self, repository, revision, repo_type):
        return [".gitattributes", *(f"{config}/train/0000.parquet" for config in hub.scripts[repository])]

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(HfApi, "dataset_info", dataset_info)
    monkeypatch.setattr(HfApi, "list_repo_files", list_repo_files)
    return hub


def test_every_named_set_has_a_fixture():
    assert SCHEMAS.keys() == NAMED_SETS.keys()


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_named_set_by_its_name_and_as_a_local_copy(name, hub, tmp_path, monkeypatch, prepare, tokenizer):
    row, text, eval_split = SCHEMAS[name]
    splits = {"train": [row] * 50} | ({eval_split: [row] * 15} if eval_split else {})
    monkeypatch.chdir(tmp_path)
    for split, rows in splits.items():
        write_jsonl(tmp_path / "data" / f"{split}.json", rows)
        write_parquet(tmp_path / "copy" / name / "data" / f"{split}-00000-of-00001.parquet", rows)
    repository = "apple/mkqa" if name.startswith("mkqa") else name
    config = None
    if any(word in name for word in ("mkqa", "HC3", "webgpt", "jaquad")):
        config = "all" if "HC3" in name else "only"
        hub.scripts[repository] = ["all", "law"] if "HC3" in name else ["only"]
    hub.sets[repository, config] = splits
    for path in (name, f"{tmp_path}/copy/{name}/"):
        data = prepare(path)
        assert texts(data.train, tokenizer) == [text + "</s>"] * (10 if eval_split else 9)
        assert texts(data.eval, tokenizer) == [text + "</s>"] * (3 if eval_split else 1)
        assert data.train[0][1][1:].all()


def test_the_split_has_deepspeed_chats_sizes_and_rows():
    assert [len(cut(rows, (2, 4, 4), 1234)[0]) for rows in (76_256, 5_103)] == [15_252, 1_021]
    chance = np.random.default_rng(0)
    for seed in range(200):
        count, shares = int(chance.integers(20, 300)), chance.integers([1, 0, 0], 10).tolist()
        assert cut(count, shares, seed)[0].tolist() == first_share(count, shares, seed)[0]


def test_a_downloaded_folder_and_a_saved_one_give_the_rows_of_the_split(tmp_path, prepare, tokenizer):
    train, test = numbered(101), numbered(33)
    write_parquet(tmp_path / "any/data/train-00000-of-00002-ab12.parquet", train[:60])
    write_parquet(tmp_path / "any/data/train-00001-of-00002-cd34.parquet", train[60:])
    write_parquet(tmp_path / "any/data/test-00000-of-00001.parquet", test)
    (tmp_path / "any/dataset_infos.json").write_text("{}")
    write_jsonl(tmp_path / "any/.cache/train.jsonl", train)
    splits = {"train": datasets.Dataset.from_list(train), "test": datasets.Dataset.from_list(test)}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1})
    for folder in ("any", "saved"):
        data = prepare(tmp_path / folder, "--data_split", "2,4,4", "--seed", 7)
        assert row_numbers(data.train, tokenizer) == first_share(101, (2, 4, 4), 7)[0]
        assert row_numbers(data.eval, tokenizer) == first_share(33, (2, 4, 4), 7)[0]
        assert "106 set aside by --data_split 2,4,4" in reported(data)
        whole = prepare(tmp_path / folder)
        assert (row_numbers(whole.train, tokenizer), len(whole.eval)) == (list(range(101)), 33)
    assert len(prepare(tmp_path / "saved" / "test").train) == 32


def test_a_set_with_one_split_is_cut_nine_to_one_and_rows_are_skipped_afterwards(
    tmp_path, prepare, tokenizer
):
    rows = numbered(200)
    train, held = (
        [part[n] for n in first_share(len(part), (2, 4, 4))[0]] for part in first_share(200, (9, 1))
    )
    rows[train[3]]["chosen"] = None
    data = prepare(write_jsonl(tmp_path / "Dahoas/synthetic-instruct-gptj-pairwise/a.jsonl", rows).parent)
    assert row_numbers(data.train, tokenizer) == train[:3] + train[4:]
    assert row_numbers(data.eval, tokenizer) == held
    assert "1 skipped: chosen is missing" in reported(data)


def test_without_an_evaluation_split_a_seeded_share_is_held_out(tmp_path, prepare, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(100))
    data, other = prepare(path), prepare(path, "--seed", 1)
    held = row_numbers(data.eval, tokenizer)
    assert sorted(held + row_numbers(data.train, tokenizer)) == list(range(100))
    assert "5 for evaluation (held out with --seed 1234)" in reported(data)
    assert held != row_numbers(other.eval, tokenizer)
    shared = prepare(path, "--data_split", "1,1,0")
    used = row_numbers(shared.eval, tokenizer) + row_numbers(shared.train, tokenizer)
    assert used == first_share(100, (1, 1, 0))[0]
    assert len(prepare(write_jsonl(path, numbered(19))).eval) == 0


def test_blends_with_sft_only_and_evaluation_data(tmp_path, prepare, tokenizer):
    for word in ("cat", "sun"):
        write_jsonl(tmp_path / word / "train.jsonl", numbered(40, word))
        write_jsonl(tmp_path / word / "test.jsonl", numbered(10, word))
    blend = [tmp_path / "cat", "--sft_only_data_path", tmp_path / "sun", "--data_split", "1,1,0"]

    def words(examples):
        return sorted(text.split()[0] for text in texts(examples, tokenizer))

    assert words(prepare(*blend).train) == ["cat"] * 20 + ["sun"] * 40
    assert words(prepare(*blend, "--max_eval_examples", 6).eval) == ["cat"] * 2 + ["sun"] * 4
    data = prepare(*blend, "--eval_data_path", write_jsonl(tmp_path / "a.jsonl", numbered(7, "is")))
    assert (len(data.train), words(data.eval)) == (60, ["is"] * 7)
    assert words(prepare(tmp_path / "cat", "--eval_data_path", tmp_path / "sun").eval) == ["sun"] * 10
    with pytest.raises(UserError, match="nothing to evaluate on"):
        prepare(*blend, "--eval_data_path", write_jsonl(tmp_path / "a.jsonl", []))


def test_default_lengths(tmp_path, prepare):
    rows = [{"prompt": " cat" * 5000, "chosen": " sat"}]
    named, other = (write_jsonl(tmp_path / name, rows) for name in ("Dahoas/rm-static/a.jsonl", "a.jsonl"))
    assert prepare(named, other).train.lengths.tolist() == [512, 4096]
    data = prepare(named, other, position_limit=1024)
    assert data.train.lengths.tolist() == [512, 1024]
    assert prepare(named, "--eval_data_path", other).eval.lengths.tolist() == [512]
    with pytest.raises(UserError, match="beyond the model's 1024 positions"):
        prepare(other, "--max_seq_len", 1025, position_limit=1024)


@pytest.mark.parametrize(
    ("files", "option", "train", "held", "unused"),
    [
        ("a.jsonl b.json notes.txt c.xlsx", "", "ab", "", "c.xlsx, notes.txt"),
        ("train.jsonl test.jsonl val.jsonl other.jsonl", "", "a", "c", "test, other.jsonl"),
        ("data.jsonl my_eval.jsonl", "", "a", "b", ""),
        ("x/train/0.jsonl y/train/0.jsonl y/dev/0.jsonl", "", "ab", "c", ""),
        ("x/train/0.jsonl y/train/0.jsonl y/dev/0.jsonl", ":y", "b", "c", ""),
        ("train_gen-00000-of-00001.jsonl train_sft-00000-of-00001.jsonl", "", "b", "", "train_gen"),
        ("training_data.jsonl training_data_test.jsonl", "", "a", "b", ""),
        ("train_val/train.jsonl train_val/val.jsonl", "", "a", "b", ""),
        ("train/test_cases.jsonl train/config.jsonl", "", "ba", "", ""),
        ("train.jsonl test.jsonl", "::test", "b", "", "train"),
    ],
)
def test_splits_are_found_by_name(files, option, train, held, unused, tmp_path, prepare, tokenizer):
    for name, letter in zip(files.split(), "abcd", strict=False):
        write_jsonl(tmp_path / "set" / name, [{"text": letter}])
    data = prepare(f"{tmp_path}/set{option}")
    assert [texts(part, tokenizer) for part in (data.train, data.eval)] == [
        [f"{letter}</s>" for letter in letters] for letters in (train, held)
    ]
    assert [line for line in data.report if "not used" in line] == [f"  not used: {unused}"] * bool(unused)


def test_a_card_gives_the_configurations_as_it_does_to_datasets(tmp_path, prepare, tokenizer):
    for name in ("x/one", "x/two", "y/one", "y/two"):
        write_jsonl(tmp_path / "set" / f"{name}.jsonl", [{"text": name}])
    (tmp_path / "set/README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files:\n  - split: train\n    path: '*/one*'\n"
        "  - split: test\n    path: [x/two.jsonl]\n- config_name: other\n  data_dir: y\n---\n# A set\n"
    )
    for config in ("main", "other"):
        expected = datasets.load_dataset(str(tmp_path / "set"), config, cache_dir=str(tmp_path / "hf"))
        data = prepare(f"{tmp_path}/set:{config}")
        for examples, split in ((data.train, "train"), (data.eval, "test")):
            assert texts(examples, tokenizer) == [row["text"] + "</s>" for row in expected.get(split, [])]
    with pytest.raises(UserError, match="has the configurations main, other"):
        prepare(tmp_path / "set")
    for path in tmp_path.glob("set/*/one.jsonl"):
        path.unlink()
    with pytest.raises(UserError, match="lists a split called train, but has no readable file"):
        prepare(f"{tmp_path}/set:main")
    assert "1 for training (its test split)" in reported(prepare(f"{tmp_path}/set:main:test"))


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ("", "missing.jsonl", "There is no file or folder"),
        ("", "./no/such/folder", "There is no file or folder"),
        ("", "local/jsonfile", "data/train.json, which does not exist"),
        ("", "nobody/nothing", "the Hub did not supply it.*doesn't exist"),
        ("set/script.py", "set", "holds no data files"),
        ("set/a.jsonl set/a.csv", "set", "may be the same rows twice"),
        ("set/dev.jsonl set/test.jsonl", "set", "not clear which split"),
        ("set/train.jsonl", "set::dev", "no split called dev"),
        ("set/dataset_dict.json", "set", "description of the data"),
        ("stanfordnlp/SHP/a.jsonl", "stanfordnlp/SHP", "needs history"),
    ],
)
def test_a_source_that_cannot_be_used_is_explained(files, name, message, hub, tmp_path, monkeypatch, prepare):
    monkeypatch.chdir(tmp_path)
    for file in files.split():
        write_jsonl(tmp_path / file, [{"text": "a"}])
    with pytest.raises(UserError, match=message):
        prepare(name)


def test_a_hub_set_is_loaded_once_for_each_commit_and_serves_offline(hub, prepare, tokenizer):
    hub.sets["some/set", "main"] = {"train": [{"text": "old"}]}
    assert texts(prepare("some/set:main").train, tokenizer) == ["old</s>"]
    hub.sets["some/set", "main"] = {"train": [{"text": "new"}]}
    for hub.commit, text, loads in (("first", "old", 1), ("second", "new", 2), (None, "new", 2)):
        assert (texts(prepare("some/set:main").train, tokenizer), hub.loads) == ([f"{text}</s>"], loads)


def test_a_script_set_with_several_configurations_needs_one_named(hub, prepare):
    hub.scripts["some/set"] = ["de", "fr"]
    with pytest.raises(UserError, match=r"loader script.*de, fr"):
        prepare("some/set")


def test_a_hub_failure_shows_no_credentials(hub, monkeypatch, prepare):
    def refuse(*_, **__):
        raise ConnectionError("cannot reach https://me:secret@127.0.0.1/file?signature=secret")

    monkeypatch.setattr(datasets, "load_dataset", refuse)
    with pytest.raises(UserError, match=r"cannot reach https://127\.0\.0\.1/file") as refusal:
        prepare("some/set")
    assert "secret" not in str(refusal.value)
