"""A stale or half-written cache is never used, and ranks share one."""

import os
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.data.made_up import make_tokenizer, numbered, texts, turns, write_jsonl
from utils.data import build
from utils.data.cache import ExampleWriter
from utils.errors import UserError


def is_cached(data):
    return data.report[-1].endswith("from the cache")


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"messages": turns(f"cat {n}", "sat")} for n in range(40)])


@pytest.fixture
def entries(tmp_path):
    return lambda: [entry for entry in tmp_path.glob("cache/*/*") if entry.is_dir()]


def test_a_second_run_maps_the_same_result_and_sets_the_template(path, prepare, tokenizer, entries):
    fresh = make_tokenizer()
    first, second = prepare(path), prepare(path, "--learning_rate", 1, tokenizer=fresh)
    assert (is_cached(first), is_cached(second)) == (False, True)
    assert isinstance(second.train.tokens.base, np.memmap)
    assert texts(first.train, tokenizer) == texts(second.train, tokenizer)
    assert (first.report[:-1], first.stop_token_ids) == (second.report[:-1], second.stop_token_ids)
    assert fresh.apply_chat_template(turns("cat 0", "sat"), return_dict=False) == second.train[0][0].tolist()
    (entry,) = entries()
    assert entry.parent.stat().st_mode & 0o777 == 0o700
    assert {file.suffix for file in entry.iterdir()} == {".npy", ".json"}


def test_new_contents_are_noticed_with_the_same_size_and_time(path, prepare, tokenizer):
    prepare(path)
    before = path.stat()
    path.write_text(path.read_text().replace("cat", "sun"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert all("sun" in text for text in texts(prepare(path).train, tokenizer))


@pytest.mark.parametrize(
    "flags",
    [
        "--seed 1",
        "--max_seq_len 12",
        "--train_on all",
        "--data_split 1,1,0",
        "--response_column messages",
        "--system_prompt cat",
        "--whole_files",
    ],
)
def test_a_flag_that_decides_the_tokens_is_in_the_key(flags, path, prepare):
    prepare(path)
    assert not is_cached(prepare(path, *flags.split()))


def test_the_tokenizer_and_its_template_are_in_the_key(path, prepare):
    changed = [make_tokenizer() for _ in range(4)]
    changed[1].add_tokens(["cat 1"])
    changed[2].eos_token = "<|end|>"
    changed[3].chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    results = [prepare(path, tokenizer=tokenizer) for tokenizer in [*changed, make_tokenizer("<s> $A")]]
    assert len({data.train.tokens.tobytes() for data in results}) == 5


@pytest.mark.parametrize("name", ["train.tokens.npy", "eval.offsets.npy", "facts.json"])
@pytest.mark.parametrize("share", [0, 0.9])
def test_a_damaged_entry_is_built_again(name, share, path, prepare, tokenizer, entries):
    expected = texts(prepare(path).train, tokenizer)
    damaged = entries()[0] / name
    os.truncate(damaged, int(damaged.stat().st_size * share))
    data = prepare(path)
    assert (is_cached(data), texts(data.train, tokenizer)) == (False, expected)


def test_a_full_disk_is_explained_and_leaves_no_entry(path, prepare, entries, monkeypatch):
    save = ExampleWriter.save

    def fail_late(self, folder, part):
        largest = save(self, folder, part)
        if part == "eval":
            raise OSError(28, "No space left on device")
        return largest

    monkeypatch.setattr(ExampleWriter, "save", fail_late)
    with pytest.raises(UserError, match=r"(?s)No space left.*--data_output_path"):
        prepare(path)
    assert entries() == []


def test_what_a_killed_run_left_is_removed(path, prepare, entries):
    prepare(path)
    (entry,) = entries()
    entry.rename(f"{entry}.partial-{socket.gethostname()}.left")
    (building := entry.with_name(f"{entry.name}.partial-another-node.x")).mkdir()
    assert not is_cached(prepare(path))
    assert sorted(entries()) == [entry, building]


def test_a_file_that_changes_during_the_build_is_refused(path, prepare, entries, monkeypatch):
    monkeypatch.setattr(ExampleWriter, "save", lambda *_: write_jsonl(path, numbered(3)) and 0)
    with pytest.raises(UserError, match="changed while"):
        prepare(path)
    assert entries() == []


def test_a_cache_folder_that_is_a_link_is_refused(path, prepare, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / f"tokens-{os.getuid()}").symlink_to(tmp_path)
    with pytest.raises(UserError, match="is a link"):
        prepare(path)


def test_one_rank_builds_while_the_others_wait(path, prepare, monkeypatch):
    together, save = threading.Barrier(3), ExampleWriter.save

    def slow_save(*arguments):
        time.sleep(0.2)
        return save(*arguments)

    def rank(tokenizer):
        together.wait()
        return prepare(path, tokenizer=tokenizer)

    monkeypatch.setattr(ExampleWriter, "save", slow_save)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(rank, [make_tokenizer() for _ in range(3)]))
    assert sorted(map(is_cached, results)) == [False, True, True]
    assert len({data.train.tokens.tobytes() for data in results}) == 1


def test_neither_rows_nor_tokens_are_held_in_memory(tmp_path, prepare, monkeypatch):
    monkeypatch.setattr(build, "BATCH_CHARACTERS", 20_000)
    peaks = []
    for rows in (20, 200):
        (tmp_path / "a.txt").write_text(("7" * 4000 + "\n") * rows)
        tracemalloc.start()
        data = prepare(tmp_path / "a.txt")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert data.train.tokens.nbytes > 3_000_000
    assert peaks[1] - peaks[0] < 300_000
