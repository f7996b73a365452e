"""From the names on the command line to the local files that hold their train and evaluation rows."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from utils.data.parsing.named_sets import LOCAL_JSON, NamedSet, find_named_set
from utils.data.reading.files import SUFFIXES, format_of
from utils.data.sources.folders import Search, Splits, folder_splits, glob_splits
from utils.data.sources.hub import hub_splits
from utils.data.sources.listing import split_glob
from utils.data.sources.split_names import EVAL_WORDS, TRAIN_WORDS, words
from utils.errors import UserError
from utils.settings import Settings
from utils.settings.flags import DATA_FLAGS

NAMED_SHARES = (2.0, 4.0, 4.0)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    name: str
    named: NamedSet | None
    shares: tuple[float, ...] | None  # None: used whole
    train: list[Path]
    eval: list[Path]
    train_split: str | None
    eval_split: str | None
    unused: list[str]  # the other splits and files


def find_sources(settings: Settings, cache_folder: Path) -> list[Source]:
    written = (settings.output_dir, settings.tensorboard_path, settings.data_output_path, cache_folder)
    outputs = {folder.expanduser().resolve() for folder in written if folder}
    sources = []
    for flag in DATA_FLAGS:
        for name in getattr(settings, flag):
            named = find_named_set(name)
            path, config, split = _parse(name)
            splits = _splits(
                path, Search(config, outputs, settings.whole_files, bool(split)), named, cache_folder
            )
            if split and split not in splits:
                raise UserError(f"{path} has no split called {split}; it has {', '.join(splits)}.")
            train: str | None
            held: str | None
            if flag == "eval_data_path":
                train, held = None, split or _eval_split(splits, named) or _train_split(path, splits)
            else:
                train = split or _train_split(path, splits)
                others = {other: files for other, files in splits.items() if other != train and files}
                held = None if settings.eval_data_path else _eval_split(others, named)
            if not splits[used := train or held or ""]:
                raise UserError(
                    f"{path} lists a split called {used}, but has no readable file of it.",
                    f"Download it. Data files end in {', '.join(SUFFIXES)}, or those and .gz.",
                )
            shares = settings.data_split or (NAMED_SHARES if named else None)
            sources.append(
                Source(
                    name,
                    named,
                    shares if flag == "data_path" else None,
                    train=splits[train] if train else [],
                    eval=splits[held] if held else [],
                    train_split=train,
                    eval_split=held,
                    unused=[other for other in splits if other not in (train, held)],
                )
            )
    return [_without_eval_files(source, sources) for source in sources]


def _without_eval_files(source: Source, sources: list[Source]) -> Source:
    """A pattern can match the files that --eval_data_path names, which must not be trained on."""
    if not (source.train and _is_pattern(_parse(source.name)[0])):
        return source
    held = {file.resolve() for other in sources if not other.train for file in other.eval}
    return replace(
        source, train=[file for file in source.train if file.resolve() not in held] or source.train
    )


def _is_pattern(path: str) -> bool:
    return not Path(path).expanduser().exists() and split_glob(Path(path)) is not None


def _parse(name: str) -> tuple[str, str | None, str | None]:
    """NAME[:CONFIG[:SPLIT]], unless the colons are part of a path."""
    path, options = name, list[str]()
    while ":" in path and len(options) < 2 and not Path(path).expanduser().exists():
        if "/" in path.rpartition(":")[2] and _is_pattern(path):
            break
        path, _, last = path.rpartition(":")
        options.insert(0, last)
    config, split = [*options, "", ""][:2]
    return path, config or None, split or None


def from_any_folder(name: str) -> str:
    """A name for the same source that does not depend on the working folder."""
    path = _parse(name)[0]
    if not (name == LOCAL_JSON or Path(path).expanduser().exists() or _is_pattern(path)):
        return name
    absolute = str(Path(path).expanduser().absolute()) + name[len(path) :]
    # The working folder's own name must not turn the source into a named set.
    return absolute if find_named_set(absolute) is find_named_set(name) else absolute.replace("/", "/./")


def _splits(name: str, search: Search, named: NamedSet | None, cache_folder: Path) -> Splits:
    path, config = Path(name).expanduser(), search.config
    if name and path.is_dir():
        # Only a full copy of a named set has its configuration as a file or folder.
        if not config and named and named.config and any(path.glob(f"{named.config}*")):
            config = named.config
        return folder_splits(path, replace(search, config=config))
    if path.is_file():
        return {"train": [path]}
    if pattern := split_glob(path):
        return glob_splits(*pattern, search)
    if name.endswith(LOCAL_JSON):
        folder = Path(name.removesuffix(LOCAL_JSON), "data")
        splits = {split: [(folder / f"{split}.json").resolve()] for split in ("train", "eval")}
        if not splits["train"][0].is_file():
            raise UserError(
                f"{name} means {splits['train'][0]}, which does not exist.", "Give the file's path."
            )
        return {split: files for split, files in splits.items() if files[0].is_file()}
    if format_of(path) in SUFFIXES or not _HUB_NAME.fullmatch(name.rstrip("/")):
        raise UserError(f"There is no file or folder {name!r}.", f"Relative paths start from {Path.cwd()}.")
    if named:
        name, config = named.repository or name, config or named.config
    return hub_splits(name.rstrip("/"), config, cache_folder)


def _matching(splits: Splits, keywords: tuple[str, ...]) -> list[str]:
    """Splits such as train, or else train_sft, or else train_gen. A name with a dot is a stray file."""
    for word in keywords:
        found = [name for name in splits if word in words(name) and "." not in name]
        if found:
            return [n for n in found if n == word] or [n for n in found if "sft" in words(n)] or found
    return []


def _train_split(name: str, splits: Splits) -> str:
    found = _matching(splits, TRAIN_WORDS) or [split for split in splits if "." not in split] or list(splits)
    if len(found) != 1:
        raise UserError(
            f"It is not clear which split of {name} to use: it has {', '.join(splits)}.",
            "Name one, as NAME:CONFIG:SPLIT or NAME::SPLIT.",
        )
    return found[0]


def _eval_split(splits: Splits, named: NamedSet | None) -> str | None:
    if named and not named.eval_split:
        return None
    preferred = (named.eval_split,) if named and named.eval_split else ()
    return next(iter(_matching(splits, preferred + EVAL_WORDS)), None)
