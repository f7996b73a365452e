"""Which files of a folder hold which split. Imports no `datasets`, so that a cached start stays fast."""

import glob
import json
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from utils.data.reading.files import SUFFIXES, TEXT, format_of
from utils.data.sources.listing import list_files
from utils.data.sources.split_names import doubtful_files, is_train, split_of, stem
from utils.errors import UserError
from utils.printable import printable

Splits = dict[str, list[Path]]

NOT_DATA = (
    "dataset_info.json",
    "dataset_infos.json",
    "config.json",
    "readme.txt",
    "license.txt",
    "requirements.txt",
)
UNREADABLE = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".zst", ".bz2", ".xz")
_ABOUT_THE_FOLDER = ("readme.md", "license.md")


@dataclass(frozen=True)
class Search:
    """How to look through a folder."""

    config: str | None
    outputs: Collection[Path]
    whole_files: bool
    names_split: bool  # the user has named one, and so means the words in the files' names as splits


def folder_splits(folder: Path, search: Search) -> Splits:
    try:
        splits = (
            _saved_to_disk(folder)
            or _described_by_card(folder, search)
            or _by_name(folder, search.config, search)
        )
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


def glob_splits(folder: Path, pattern: str, search: Search) -> Splits:
    """Every data file that matches is for training, whatever its name. So is all in a folder that matches."""
    found = {
        file for each in (pattern, f"{pattern}/**/*") for file in list_files(folder, each, search.outputs)
    }
    files = sorted(found)
    if not format_of(Path(pattern)) or pattern.endswith("*"):  # it names no format, so notes match too
        files = _candidates(files)
        data = _data_among(files)
    else:
        data = [file for file in files if format_of(file) in SUFFIXES and file.name.lower() not in NOT_DATA]
    if not data:
        raise UserError(
            f"No data file matches {folder / pattern}.", f"Relative paths start from {Path.cwd()}."
        )
    return _with_strays({"train": [folder / file for file in data]}, folder, files)


def _saved_to_disk(folder: Path) -> Splits:
    def shards(split: Path) -> list[Path]:
        state = json.loads((split / "state.json").read_bytes())
        return [split / shard["filename"] for shard in state["_data_files"]]

    if (index := folder / "dataset_dict.json").is_file():
        return {name: shards(folder / name) for name in json.loads(index.read_bytes())["splits"]}
    return (
        {"train": shards(folder)} if (folder / "state.json").is_file() and any(folder.glob("*.arrow")) else {}
    )


def _described_by_card(folder: Path, search: Search) -> Splits:
    """The `configs` in the README of a copy from the Hub."""
    configs = {entry["config_name"]: entry for entry in _card(folder / "README.md").get("configs") or ()}
    if not configs:
        return {}
    defaults = [name for name, entry in configs.items() if entry.get("default") or name == "default"]
    config = search.config or next(iter(configs if len(configs) == 1 else defaults), None)
    if config not in configs:
        raise UserError(
            f"{folder} has the configurations {', '.join(configs)}.",
            f"Name one, as in {folder}:{next(iter(configs))}",
        )
    root = folder / configs[config].get("data_dir", "")
    listed = configs[config].get("data_files")
    if not listed:
        return _by_name(root, None, search)
    splits: Splits = defaultdict(list)
    for entry in _as_list(listed):
        split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        for pattern in _as_list(patterns):
            formats = set(SUFFIXES) - (set() if pattern.endswith(".md") else {".md"})
            found = list_files(root, pattern, search.outputs)
            splits[split] += [root / file for file in found if format_of(file) in formats]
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


def _candidates(files: list[Path]) -> list[Path]:
    return [
        file
        for file in files
        if format_of(file) in SUFFIXES + UNREADABLE
        and file.name.lower() not in NOT_DATA
        and str(file).lower() not in _ABOUT_THE_FOLDER
        and not any(part.startswith("__") for part in file.parts)
    ]


def _data_among(files: list[Path]) -> list[Path]:
    """Text beside other formats is more often a note than data."""
    readable = [file for file in files if format_of(file) in SUFFIXES]
    return [file for file in readable if format_of(file) not in TEXT] or readable


def _with_strays(splits: Splits, folder: Path, files: list[Path]) -> Splits:
    """A file in no split gets one of its own, so that the report lists it as not used."""
    placed = {file for found in splits.values() for file in found}
    return dict(splits) | {str(file): [folder / file] for file in files if folder / file not in placed}


def _by_name(folder: Path, config: str | None, search: Search) -> Splits:
    files = _candidates(list_files(folder, "**/*", search.outputs))
    if config:
        files = [file for file in files if config in (*file.parts[:-1], stem(file))]
        if not files:
            raise UserError(f"{folder} has no subfolder or data file called {config}.")
    data = _data_among(files)
    _refuse_twins(folder, data)
    # A document is named for its subject, as testing.md is. Only its folder can be a split.
    documents = TEXT if search.whole_files else (".md",)
    named_as = {file: file.with_name("_.md") if format_of(file) in documents else file for file in data}
    split_names = {name: split_of(name) for name in named_as.values()}
    sizes = Counter[Path]()
    for file in data:
        sizes[named_as[file]] += (folder / file).stat().st_size
    if not search.names_split and (doubtful := set(doubtful_files(split_names, sizes))):
        raise _doubt(folder, [file for file in data if named_as[file] in doubtful], data)
    splits: Splits = defaultdict(list)
    for file in data:
        splits[split_names[named_as[file]]].append(folder / file)
    loose = splits.pop("", [])
    if loose and not any(map(is_train, splits)):
        splits["train"] = loose
    return _with_strays(splits, folder, files)


def _doubt(folder: Path, doubtful: list[Path], data: list[Path]) -> UserError:
    formats = {file.suffix for file in data}
    name = "*" + (formats.pop() if len(formats) == 1 else "")
    pattern = Path(glob.escape(str(folder)), "**" if any(len(file.parts) > 1 for file in data) else "", name)
    return UserError(
        printable(
            f"The names in {folder} may or may not mean splits, so it is not clear whether to train on "
            + ", ".join(map(str, doubtful[:8]))
        ),
        f"To train on all {len(data):,} files:\n  --data_path {shlex.quote(str(pattern))}\n"
        f"To take the names as splits:\n  --data_path {shlex.quote(f'{folder}::train')}\n"
        "Or name the files, with --data_path and --eval_data_path.",
    )


def _refuse_twins(folder: Path, files: list[Path]) -> None:
    seen: dict[Path, Path] = {}
    for file in files:
        if (twin := seen.setdefault(file.parent / stem(file), file)) != file:
            raise UserError(
                f"{folder} holds both {twin} and {file}, which may be the same rows twice.",
                "Name the files to train on, or remove one.",
            )
