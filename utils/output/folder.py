"""The output folder: checked before training, and changed only once a whole result exists."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from utils.errors import UserError

_MODEL = (
    "model.safetensors*",
    "model-*-of-*.safetensors",
    "pytorch_model*.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.*",
    "adapter",
)
# An earlier model's, which would be read together with the new one's.
_BESIDE_A_MODEL = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates",
)


def _matching(folder: Path, patterns: tuple[str, ...]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern)}


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110


def check_writable(folder: Path, flag: str) -> None:
    try:
        with tempfile.TemporaryFile(dir=_nearest_existing(folder)):
            pass
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.", f"Choose another {flag}.") from error


def check_folder(folder: Path, overwrite: bool) -> None:
    check_writable(folder, "--output_dir")
    if not overwrite and (found := _matching(folder, _MODEL)):
        raise UserError(
            f"{folder} already holds a model ({min(found).name}).",
            "Choose another --output_dir, or add --overwrite_output_dir to replace it.",
        )


def check_space(folder: Path, needed_bytes: int) -> None:
    free = shutil.disk_usage(_nearest_existing(folder)).free
    if free < needed_bytes:
        raise UserError(
            f"The result may take {needed_bytes / 2**30:.2f} GiB, "
            f"but {folder} has {free / 2**30:.2f} GiB free.",
            "Choose another --output_dir, or save less with --save_dtype bf16 or --save_adapter_only.",
        )


def _move_in(staging: Path, folder: Path) -> None:
    """Renames only, undone if one fails. config.json leaves first and comes last, so a mix never loads."""
    new = sorted(staging.iterdir(), key=lambda path: path.name == "config.json")
    old = _matching(folder, _MODEL + _BESIDE_A_MODEL) | {
        folder / p.name for p in new if (folder / p.name).exists()
    }
    previous = Path(tempfile.mkdtemp(prefix="replaced-", dir=folder))
    moves = [
        (path, previous / path.name) for path in sorted(old, key=lambda path: path.name != "config.json")
    ]
    moves += [(path, folder / path.name) for path in new]
    done = []
    try:
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        previous.rmdir()
        raise
    shutil.rmtree(previous)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A folder to write into, whose contents replace the old model if the block ends well."""
    staging = None
    try:
        staging = Path(tempfile.mkdtemp(prefix="unfinished-", dir=folder))
        yield staging
        for path in staging.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        _move_in(staging, folder)
        staging.rmdir()
    except (OSError, SafetensorError) as error:
        cure = f"What was in {folder} is unchanged."
        if staging and (staging / "adapter" / "adapter_config.json").exists():
            cure += f" The trained adapter is complete, in {staging / 'adapter'}."
        elif staging:
            shutil.rmtree(staging, ignore_errors=True)
        raise UserError(f"Saving failed: {error}", cure) from error
