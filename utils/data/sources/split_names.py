"""Which split a file's name puts it in, and whether names leave any doubt about that."""

import re
from collections.abc import Mapping
from pathlib import Path

from utils.data.reading.files import format_of

# Best first: a test split is kept for last, and often has no replies.
EVAL_WORDS = ("validation", "valid", "val", "dev", "eval", "evaluation", "test", "testing")
TRAIN_WORDS = ("train", "training")
_SPLIT_WORDS = {*TRAIN_WORDS, *EVAL_WORDS}
_TOPICS_TOO = {"training", "testing", "evaluation"}
# Words that say nothing about a file's subject.
_NEUTRAL = {
    "data",
    "dataset",
    "set",
    "split",
    "my",
    "the",
    "sft",
    "final",
    "full",
    "part",
    "shard",
    "of",
    "v",
}
_RUN_TOGETHER = re.compile(rf"(?<![a-z])({'|'.join(TRAIN_WORDS + EVAL_WORDS)})(?=data|set)")  # testset
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")


def words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", _RUN_TOGETHER.sub(r"\1 ", name.lower()))


def is_train(split: str) -> bool:
    return not set(words(split)).isdisjoint(TRAIN_WORDS)


def stem(file: Path) -> str:
    return Path(re.sub(r"(?i)\.gz$", "", file.name)).stem


def split_of(file: Path) -> str:
    """Empty if the name says nothing."""
    if (shard := _SHARD.match(file.name)) and set(words(shard[1])) & _SPLIT_WORDS:
        return shard[1]
    # A folder or file that is named for a split decides. Otherwise the last word does: training_data_test.
    named = [part.lower() for part in (*file.parts[:-1], stem(file))]
    found = next((word for word in reversed([*words(str(file)), *named]) if word in _SPLIT_WORDS), "")
    return "train" if found in TRAIN_WORDS else found


def doubtful_files(splits: dict[Path, str], sizes: Mapping[Path, int]) -> list[Path]:
    """Files whose names leave it open whether they are for training, as blood_test.jsonl's does."""
    if all(is_train(split) for split in splits.values()):
        return []
    subjects: dict[tuple[str, ...], set[str]] = {}
    for file, split in splits.items():
        subjects.setdefault(_subject(file), set()).add(split)
    has_loose = "" in splits.values()

    def is_plain(file: Path) -> bool:
        parts = [set(words(part)) - _NEUTRAL for part in (*file.parts[:-1], stem(file))]
        certain = _SPLIT_WORDS - _TOPICS_TOO if has_loose else _SPLIT_WORDS
        is_shard = _SHARD.match(file.name) and set(words(file.name)) & _SPLIT_WORDS
        has_sibling = len(subjects[_subject(file)]) > 1  # as alpaca_train has in alpaca_test
        return bool(is_shard) or has_sibling or any(part & certain and part <= _SPLIT_WORDS for part in parts)

    named = [file for file, split in splits.items() if split]
    unclear = [file for file in named if not is_plain(file)]
    if unclear and (has_loose or len(unclear) == len(named)):
        return unclear
    # A train.jsonl shows that the other names are splits too, unless most of the data would go untrained.
    train = {file for file in named if is_train(splits[file])}
    rest = [file for file, split in splits.items() if file not in train and (not split or not is_plain(file))]
    if train and sum(sizes[file] for file in rest) > 2 * sum(sizes[file] for file in train):
        return rest
    # With no evaluation split, train.jsonl may be just one file among its like.
    formats = {format_of(file) for file in train} if len(train) == len(named) else set()
    return [file for file in rest if format_of(file) in formats]


def _subject(file: Path) -> tuple[str, ...]:
    return tuple(word for word in words(str(file.parent / stem(file))) if word not in _SPLIT_WORDS | _NEUTRAL)
