"""The folder `checkpoints`. Ours are known by their files, since other tools use the same folder names."""

import re
from contextlib import suppress
from pathlib import Path

from utils.atomic import PARTIAL

CHECKPOINTS = "checkpoints"
DAMAGED = ".damaged"
FINISHED, DIVERGED = "finished", "diverged"  # empty files that say how the run ended
_FOLDER = re.compile(r"step-(\d{6,})(\.partial|\.damaged)?")
_FILE = re.compile(r"tensors-\d{5}\.safetensors|state\.json|manifest\.json|chat_template\.jinja|\.tmp\w+")


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step-{step:06}"


def _named_like_ours(folder: Path) -> list[tuple[int, Path]]:
    parent = folder / CHECKPOINTS
    found = ((_FOLDER.fullmatch(path.name), path) for path in parent.glob("step-*"))
    return [] if parent.is_symlink() else sorted((int(match[1]), path) for match, path in found if match)


def _files(checkpoint: Path) -> list[Path]:
    return [path for path in checkpoint.iterdir() if _FILE.fullmatch(path.name)]


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_dir():
        return False
    if path.suffix == PARTIAL:
        return len(_files(path)) == len(list(path.iterdir()))
    with suppress(OSError):
        return (
            any(path.glob("tensors-?????.safetensors")) or b'"crc32"' in (path / "manifest.json").read_bytes()
        )
    return False


def own_checkpoints(folder: Path, suffix: str = "") -> list[Path]:
    """Oldest first."""
    return [path for _, path in _named_like_ours(folder) if path.suffix == suffix and _is_ours(path)]


def checkpoint_steps(folder: Path) -> list[int]:
    return [int(path.name.removeprefix("step-")) for path in own_checkpoints(folder)]


def has_mark(folder: Path, name: str) -> bool:
    path = folder / CHECKPOINTS / name
    return path.is_file() and not path.is_symlink() and not path.stat().st_size


def set_mark(folder: Path, name: str) -> None:
    with suppress(OSError):
        (folder / CHECKPOINTS / name).touch(exist_ok=False)


def remove_mark(folder: Path, name: str) -> None:
    if has_mark(folder, name):
        (folder / CHECKPOINTS / name).unlink()


def can_resume(folder: Path) -> bool:
    return bool(own_checkpoints(folder)) and not has_mark(folder, FINISHED)


def checkpoint_files(folder: Path) -> set[Path]:
    files = {file for _, path in _named_like_ours(folder) if _is_ours(path) for file in _files(path)}
    return files | {folder / CHECKPOINTS / name for name in (FINISHED, DIVERGED) if has_mark(folder, name)}


def checkpoint_collisions(folder: Path, steps: int) -> list[Path]:
    """What is not ours, and has a name that a run of so many steps may need."""
    parent = folder / CHECKPOINTS
    if parent.is_symlink() or parent.is_file():
        return [parent]
    marks = [parent / name for name in (FINISHED, DIVERGED) if not has_mark(folder, name)]
    taken = [path for step, path in _named_like_ours(folder) if step <= steps and not _is_ours(path)]
    return [path for path in marks + taken if path.is_symlink() or path.is_file() or any(path.glob("*"))]


def remove_checkpoint(path: Path) -> None:
    """Renamed first, so that being killed leaves none half removed. Files that the user added stay."""
    files = _files(path)
    if len(files) == len(list(path.iterdir())):
        path = path.rename(path.with_suffix(PARTIAL))
    for file in files:
        (path / file.name).unlink()
    with suppress(OSError):
        path.rmdir()


def discard_checkpoints(folder: Path, keep: int = 0) -> None:
    for path in own_checkpoints(folder, PARTIAL) + own_checkpoints(folder)[: -keep or None]:
        remove_checkpoint(path)
    if not keep:
        for path in own_checkpoints(folder, DAMAGED):
            remove_checkpoint(path)
        remove_mark(folder, FINISHED)
        remove_mark(folder, DIVERGED)
        with suppress(OSError):
            (folder / CHECKPOINTS).rmdir()


def set_aside_as_damaged(path: Path) -> None:
    if _is_ours(target := path.with_suffix(DAMAGED)):
        remove_checkpoint(target)
    path.rename(target)
