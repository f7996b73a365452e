"""Finds what is missing or damaged in a model's folder without loading it."""

import json
import shlex
import zipfile
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from utils.errors import UserError

# In the order in which transformers looks for them. Only the first that exists is read.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SMALL_FILES = ("config.json", "*.index.json", "tokenizer*", "vocab.*", "merges.txt", "*.model")
_LFS_POINTER = b"version https://git-lfs"
DOWNLOAD_AGAIN = "The download or copy was probably cut short. Fetch the model again."


def _begins_with(file: Path, start: bytes) -> bool:
    with file.open("rb") as opened:
        return opened.read(len(start)) == start


def _refuse_pointer(file: Path) -> None:
    if _begins_with(file, _LFS_POINTER):
        raise UserError(
            f"{str(file)!r} is a Git LFS pointer, not the file itself.",
            f"Install git-lfs, then run `git -C {shlex.quote(str(file.parent.absolute()))} lfs pull`.",
        )


def refuse_small_pointers(folder: Path) -> None:
    """For after a failure only: a folder may well hold pointers to files that nothing reads."""
    for pattern in _SMALL_FILES:
        with suppress(OSError):
            for file in sorted(folder.glob(pattern)):
                _refuse_pointer(file)


def _refuse_adapter(folder: Path) -> None:
    adapter = folder / "adapter_config.json"
    if adapter.is_file():
        base = json.loads(adapter.read_text()).get("base_model_name_or_path")
        raise UserError(
            f"{str(folder)!r} holds a LoRA adapter, not a whole model.",
            f"Give a model with the adapter merged in, or its base model{f', {base!r}' if base else ''}.",
        )


def require_config(folder: Path) -> None:
    config = folder / "config.json"
    if config.is_file():
        if not isinstance(json.loads(config.read_bytes()), dict):
            raise UserError(f"{str(config)!r} is not a JSON object.", "Restore the model's own config.json.")
        return
    _refuse_adapter(folder)
    nested = sorted([*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")])
    raise UserError(
        f"{str(folder)!r} has no config.json, so it is not a transformers model.",
        f"Did you mean {str(nested[0].parent)!r}?" if nested else "Give the folder that holds that file.",
    )


def _require_whole(file: Path) -> None:
    if not file.is_file():
        raise UserError(f"The weights file {str(file)!r} is missing.", DOWNLOAD_AGAIN)
    _refuse_pointer(file)
    damaged = UserError(f"The weights file {str(file)!r} is truncated or damaged.", DOWNLOAD_AGAIN)
    if file.suffix == ".safetensors":
        try:
            # Opening checks the header against the file's size, and reads no tensor.
            with safe_open(file, "numpy"):
                return
        except SafetensorError as error:
            raise damaged from error
    # torch writes a zip, whose directory is at the end. Its older format has no such check.
    if file.stat().st_size == 0 or (_begins_with(file, b"PK") and not zipfile.is_zipfile(file)):
        raise damaged


def weight_files(folder: Path, named_in_config: str | None = None) -> list[Path]:
    """Those that transformers would read. A shard may be missing."""
    names = (named_in_config,) if named_in_config else _WEIGHTS
    first = next((folder / name for name in names if (folder / name).is_file()), None)
    if first is None or first.suffix != ".json":
        return [first] if first else []
    shards = set(json.loads(first.read_bytes()).get("weight_map", {}).values())
    return [first.parent / shard for shard in sorted(shards)]


def require_weights(folder: Path, named_in_config: str | None = None) -> None:
    files = weight_files(folder, named_in_config)
    if not files:
        _refuse_adapter(folder)
        raise UserError(
            f"{str(folder)!r} holds no weights: it has none of {named_in_config or ', '.join(_WEIGHTS)}.",
            "Fetch the whole model. GGUF, TensorFlow and Flax files cannot be trained.",
        )
    for file in files:
        _require_whole(file)
