"""Which files of a folder hold which split. Imports no `datasets`, so that a cached start stays fast."""

import glob
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from utils.data.reading.files import SUFFIXES, format_of
from utils.errors import UserError

Splits = dict[str, list[Path]]

# Best first: a test split is kept for last, and often has no replies.
EVAL_WORDS = ("validation", "valid", "val", "dev", "eval", "evaluation", "test", "testing")
TRAIN_WORDS = ("train", "training")
NOT_DATA = (
    "dataset_info.json",
    "dataset_infos.json",
    "config.json",
    "readme.txt",
    "license.txt",
    "requirements.txt",
)
UNREADABLE = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".zst", ".bz2", ".xz")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")


def words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())


def folder_splits(folder: Path, config: str | None) -> Splits:
    try:
        splits = _saved_to_disk(folder) or _described_by_card(folder, config) or _by_name(folder, config)
    except (OSError, ValueError, LookupError, TypeError, NotImplementedError) as error:
        raise UserError(
            f"The description of the data in {folder} cannot be read: {error!r}",
            "Download or save it again, or name its data files.",
        ) from error
    if not any(splits.values()):
        raise UserError(
            f"{folder} holds no data files.", f"They end in {', '.join(SUFFIXES)}, or those and .gz."
        )
    return splits


def _saved_to_disk(folder: Path) -> Splits:
    def shards(split: Path) -> list[Path]:
        state = json.loads((split / "state.json").read_bytes())
        return [split / shard["filename"] for shard in state["_data_files"]]

    if (index := folder / "dataset_dict.json").is_file():
        return {name: shards(folder / name) for name in json.loads(index.read_bytes())["splits"]}
    return (
        {"train": shards(folder)} if (folder / "state.json").is_file() and any(folder.glob("*.arrow")) else {}
    )


def _described_by_card(folder: Path, config: str | None) -> Splits:
    """The `configs` in the README of a copy from the Hub."""
    configs = {entry["config_name"]: entry for entry in _card(folder / "README.md").get("configs") or ()}
    if not configs:
        return {}
    defaults = [name for name, entry in configs.items() if entry.get("default") or name == "default"]
    config = config or next(iter(configs if len(configs) == 1 else defaults), None)
    if config not in configs:
        raise UserError(
            f"{folder} has the configurations {', '.join(configs)}.",
            f"Name one, as in {folder}:{next(iter(configs))}",
        )
    root = folder / configs[config].get("data_dir", "")
    listed = configs[config].get("data_files")
    if not listed:
        return _by_name(root, None)
    splits: Splits = defaultdict(list)
    for entry in _as_list(listed):
        split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        for pattern in _as_list(patterns):
            splits[split] += [root / file for file in _files(root, pattern) if format_of(file) in SUFFIXES]
    return dict(splits)


def _card(readme: Path) -> dict[str, Any]:
    import yaml

    text = readme.read_text(encoding="utf-8-sig", errors="replace") if readme.is_file() else ""
    front = re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)
    try:
        card = yaml.safe_load(front[1]) if front else None
    except yaml.YAMLError as error:
        raise ValueError(f"{readme.name} has a malformed YAML header") from error
    return card if isinstance(card, dict) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _files(folder: Path, pattern: str) -> list[Path]:
    # Unlike Path.glob, this follows linked folders and leaves out hidden ones.
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    return [Path(name) for name in sorted(names) if (folder / name).is_file()]


def _by_name(folder: Path, config: str | None) -> Splits:
    files = [
        file
        for file in _files(folder, "**/*")
        if format_of(file) in SUFFIXES + UNREADABLE
        and file.name.lower() not in NOT_DATA
        and not any(part.startswith("__") for part in file.parts)
    ]
    if config:
        files = [file for file in files if config in (*file.parts[:-1], _stem(file))]
        if not files:
            raise UserError(f"{folder} has no subfolder or data file called {config}.")
    # Text beside other formats is more often a note than data.
    readable = [file for file in files if format_of(file) in SUFFIXES]
    data = [file for file in readable if format_of(file) != ".txt"] or readable
    _refuse_twins(folder, data)
    splits: Splits = defaultdict(list)
    for file in data:
        splits[_split_of(file)].append(folder / file)
    loose = splits.pop("", [])
    if loose and not any(set(words(name)) & set(TRAIN_WORDS) for name in splits):
        splits["train"] = loose
    # A file in no split gets one of its own, so that the report lists it as not used.
    placed = {file for found in splits.values() for file in found}
    return dict(splits) | {str(file): [folder / file] for file in files if folder / file not in placed}


def _refuse_twins(folder: Path, files: list[Path]) -> None:
    seen: dict[Path, Path] = {}
    for file in files:
        if (twin := seen.setdefault(file.parent / _stem(file), file)) != file:
            raise UserError(
                f"{folder} holds both {twin} and {file}, which may be the same rows twice.",
                "Name the files to train on, or remove one.",
            )


def _stem(file: Path) -> str:
    return Path(re.sub(r"(?i)\.gz$", "", file.name)).stem


def _split_of(file: Path) -> str:
    known = (*TRAIN_WORDS, *EVAL_WORDS)
    if (shard := _SHARD.match(file.name)) and set(words(shard[1])) & set(known):
        return shard[1]
    # A folder or file that is named for a split decides. Otherwise the last word does: training_data_test.
    named = [part.lower() for part in (*file.parts[:-1], _stem(file))]
    found = next((word for word in reversed([*words(str(file)), *named]) if word in known), "")
    return "train" if found in TRAIN_WORDS else found
