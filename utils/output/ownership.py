"""Which files of an output folder a run wrote, and which would load as a model."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from utils.atomic import checksum, replace_file
from utils.errors import UserError
from utils.settings.flags import SETTINGS_HEADING

RECORD = ".step1-sft.json"
SETTINGS, METRICS, PICTURE = "settings.yaml", "metrics.jsonl", "training_curves.png"
SUMMARY, RECIPE_LOG, ADAPTER = "summary.json", "training.log", "adapter"
STAGING, REPLACED = "unfinished-model", "replaced-model"
ASIDE = "unfinished-run"  # where a run works while the result that it will replace is still there

# For each relative name, the CRC-32 of a file that becomes the user's once it is edited, or else None.
Record = dict[str, int | None]

_VERSION = 1
_LARGEST_CHECKSUMMED = 2**24
_WEIGHTS = re.compile(
    r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?"
    r"|adapter_model\.(safetensors|bin)"
)
# transformers and PEFT read these together with any weights beside them.
_BESIDE_WEIGHTS = (
    *("config.json", "adapter_config.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_MORE_TEMPLATES = "additional_chat_templates"
# A file that the user has put in the place of one of these is the user's.
_BEGINNINGS = {SETTINGS: SETTINGS_HEADING, METRICS: '{"step": ', SUMMARY: '{\n  "train_examples": '}


def _is_file_or_link(path: Path) -> bool:
    return path.is_symlink() or path.is_file()


def weight_files(folder: Path) -> set[Path]:
    names = {path.name for path in folder.glob("*") if _WEIGHTS.fullmatch(path.name)}
    for index in [name for name in names if name.endswith(".index.json")]:
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            shards = json.loads((folder / index).read_bytes())["weight_map"].values()
            names |= {name for name in shards if name == Path(name).name}
    return {folder / name for name in names if _is_file_or_link(folder / name)}


def loadable_files(folder: Path) -> set[Path]:
    """Those that would be read as part of a model in this very folder."""
    templates = folder / _MORE_TEMPLATES
    beside = [folder / name for name in _BESIDE_WEIGHTS]
    beside += [templates] if templates.is_symlink() else templates.glob("*.jinja")
    return weight_files(folder) | set(filter(_is_file_or_link, beside))


def model_files(folder: Path) -> set[Path]:
    """The model and the adapter in an output folder. Without weights, a vocab.json is only a user's file."""
    places = [folder] if (folder / ADAPTER).is_symlink() else [folder, folder / ADAPTER]
    return {path for place in places if weight_files(place) for path in loadable_files(place)}


def _begins_as_ours(path: Path) -> bool:
    if (beginning := _BEGINNINGS.get(path.name)) is None:
        return True
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        start = file.read(len(beginning))
        return start == beginning or (path.name == METRICS and beginning.startswith(start))
    return False


def _record_of_release_0_1(folder: Path) -> Record:
    """That release kept none. It wrote fixed names, and its model took the place of any other."""
    logs = [folder / METRICS, folder / SUMMARY]
    if not (_begins_as_ours(folder / SETTINGS) and any(map(_begins_as_ours, logs))):
        return {}
    paths = {folder / name for name in (SETTINGS, METRICS, PICTURE, SUMMARY, RECIPE_LOG, STAGING, REPLACED)}
    paths |= model_files(folder) | (loadable_files(folder) if (folder / REPLACED).is_dir() else set())
    return {str(path.relative_to(folder)): None for path in paths if path.exists()}


def read_record(folder: Path) -> Record:
    path = folder / RECORD
    if not os.path.lexists(path):
        return _record_of_release_0_1(folder)
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != _VERSION:
            raise ValueError(f"it has version {stored['version']}, and this program reads version {_VERSION}")
        return dict(stored["files"].items())
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path}, the list of the files that a run wrote there, cannot be read: {error}",
            "Remove it, or choose another --output_dir.",
        ) from error


def write_record(folder: Path, record: Record) -> None:
    stored = {"version": _VERSION, "files": dict(sorted(record.items()))}
    replace_file(folder / RECORD, json.dumps(stored, indent=2).encode())


def add_to_record(folder: Path, paths: Iterable[Path]) -> None:
    write_record(folder, read_record(folder) | {str(path.relative_to(folder)): None for path in paths})


def record_of_result(staging: Path, files: Iterable[Path]) -> Record:
    """A file that is edited or put in the place of one of these is the user's, unless it loads as a model."""

    def crc32(path: Path) -> int | None:
        return None if path.stat().st_size > _LARGEST_CHECKSUMMED else checksum(path)

    return {str(path.relative_to(staging)): crc32(path) for path in files}


def lies_in(folder: Path, name: str) -> bool:
    """False for a name that leads elsewhere, by a link or otherwise."""
    return Path(os.path.realpath(folder / name)) == Path(f"{os.path.realpath(folder)}/{name}")


def own_paths(folder: Path) -> set[Path]:
    """The files that runs wrote here, and their scratch folders, apart from checkpoints. Never a link."""

    def is_own(name: str, crc32: int | None) -> bool:
        path = folder / name
        if not lies_in(folder, name):
            return False
        if name in (STAGING, REPLACED, ASIDE):
            return path.is_dir()
        with suppress(OSError):
            return path.is_file() and _begins_as_ours(path) and (crc32 is None or crc32 == checksum(path))
        return False

    return {folder / name for name, crc32 in read_record(folder).items() if is_own(name, crc32)}
