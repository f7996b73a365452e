"""The output folder: its layout, its lock, and whether it has room and may be written to."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from utils.errors import UserError

UNUSABLE = ".partial"  # the suffix of a checkpoint that is being written or removed
_CHECKPOINTS, _FINISHED, _LOCK = "checkpoints", "finished", ".lock"
STAGING, REPLACED = "unfinished-model", "replaced-model"
MODEL_FILES = (
    "model.safetensors*",
    "model-*-of-*.safetensors",
    "pytorch_model*.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.*",
    "adapter",
)


def matching(folder: Path, patterns: tuple[str, ...]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern)}


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110


def check_writable(folder: Path, flag: str) -> None:
    try:
        with tempfile.TemporaryFile(dir=_nearest_existing(folder)):
            pass
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.", f"Choose another {flag}.") from error


def flush_to_disk(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # some file systems cannot do it for a folder
                raise
        finally:
            os.close(descriptor)


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / _CHECKPOINTS / f"step-{step:06}"


def checkpoint_steps(folder: Path) -> list[int]:
    names = (path.name for path in (folder / _CHECKPOINTS).glob("step-*"))
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{6,}", name))


def discard_checkpoints(folder: Path, keep: int = 0) -> None:
    """Oldest first, and each renamed first, so that being killed leaves none half removed."""
    parent = folder / _CHECKPOINTS
    for path in parent.glob(f"step-*{UNUSABLE}"):
        shutil.rmtree(path)
    for step in checkpoint_steps(folder)[: -keep or None]:
        path = checkpoint_path(folder, step)
        shutil.rmtree(path.rename(path.with_suffix(UNUSABLE)))
    if not keep:
        for path in parent.glob("step-*.damaged"):
            shutil.rmtree(path)
        (parent / _FINISHED).unlink(missing_ok=True)
        with suppress(OSError):
            parent.rmdir()


def has_finished(folder: Path) -> bool:
    return (folder / _CHECKPOINTS / _FINISHED).exists()


def mark_finished(folder: Path, keep_checkpoints: bool) -> None:
    """Without the mark, the same command would only save the same model again."""
    with suppress(OSError):
        if keep_checkpoints:
            (folder / _CHECKPOINTS / _FINISHED).touch()
        else:
            discard_checkpoints(folder)


def _refuse_finished(folder: Path) -> None:
    """A model beside an unfinished run is an older one that the run was told to replace, or half its own."""
    cure = "Choose another --output_dir, or add --overwrite_output_dir to replace it."
    unfinished = (checkpoint_steps(folder) or (folder / REPLACED).exists()) and not has_finished(folder)
    if not unfinished and (found := matching(folder, MODEL_FILES)):
        raise UserError(f"{folder} already holds a model ({min(found).name}).", cure)
    if has_finished(folder):
        raise UserError(f"{folder} holds the checkpoints of a run that has finished.", cure)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock ends with its process, however that ends."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=1)  # nodes that share the folder each hold it for a moment as they start
    except Timeout as error:
        raise UserError(
            f"Another run is writing to {folder}.", "Wait for it to end, or choose another --output_dir."
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def claimed(folder: Path, overwrite: bool) -> Iterator[None]:
    with _locked(folder):
        if not overwrite:
            _refuse_finished(folder)  # another run may have finished here since `check_folder`
        yield


def check_folder(folder: Path, overwrite: bool) -> None:
    check_writable(folder, "--output_dir")
    if (folder / _LOCK).exists():
        with _locked(folder):
            pass
    if not overwrite:
        _refuse_finished(folder)


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(_nearest_existing(folder)).free


def room_bytes(folder: Path, checkpoints_kept: int) -> int:
    """What would be free without a killed save's leftovers, and with only the newest checkpoints."""
    older = [checkpoint_path(folder, step) for step in checkpoint_steps(folder)[: -checkpoints_kept or None]]
    spare = [folder / STAGING, *(folder / _CHECKPOINTS).glob(f"step-*{UNUSABLE}"), *older]
    return free_bytes(folder) + sum(
        file.stat().st_size for path in spare for file in path.rglob("*") if file.is_file()
    )


def check_space(folder: Path, needed_bytes: int, overwrite: bool = False) -> None:
    free = room_bytes(folder, checkpoints_kept=0 if overwrite else 1)
    if free < needed_bytes:
        raise UserError(
            f"The result may take {needed_bytes / 2**30:.2f} GiB, "
            f"but {folder} has {free / 2**30:.2f} GiB free.",
            "Choose another --output_dir, or save less with --save_dtype bf16 or --save_adapter_only.",
        )
