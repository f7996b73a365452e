"""Replaces many files as one step. The renames are listed first, so that a killed run's can be undone."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from utils.atomic import flush_to_disk, replace_file
from utils.errors import UserError
from utils.output.ownership import REPLACED, lies_in

log = logging.getLogger(__name__)

_JOURNAL = f"{REPLACED}/.moves.json"


def _rename(folder: Path, source: str, target: str) -> None:
    (folder / target).parent.mkdir(parents=True, exist_ok=True)
    (folder / source).rename(folder / target)
    for parent in Path(source).parents[:-1]:
        with suppress(OSError):  # unless it still holds something
            (folder / parent).rmdir()


def _close_journal(folder: Path, moves: list[tuple[str, str]]) -> None:
    flush_to_disk(*filter(Path.exists, {(folder / name).parent for move in moves for name in move}))
    (folder / _JOURNAL).unlink()
    flush_to_disk(folder / REPLACED)
    shutil.rmtree(folder / REPLACED, ignore_errors=True)


def was_interrupted(folder: Path) -> bool:
    return lies_in(folder, _JOURNAL) and (folder / _JOURNAL).is_file()


def undo_moves(folder: Path) -> None:
    if not was_interrupted(folder):
        return
    try:
        moves = json.loads((folder / _JOURNAL).read_bytes())
        if not all(lies_in(folder, str(Path(name).parent)) for move in moves for name in move):
            raise ValueError("it names a file outside the folder")
        for source, target in reversed(moves):
            if os.path.lexists(folder / target) and not os.path.lexists(folder / source):
                _rename(folder, target, source)
        _close_journal(folder, moves)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"A save into {folder} was cut short, and cannot be undone by {_JOURNAL}: {error}",
            f"The files that it was replacing are in {folder / REPLACED}. Move them back, and remove that.",
        ) from error
    log.warning("A save into %s was cut short, so the files that it was replacing are back in place.", folder)


def replace_files(folder: Path, old: Iterable[Path], new: Mapping[Path, Path]) -> None:
    """`new` maps each file to its place. config.json leaves first and comes last, so a mix never loads."""

    def name(path: Path) -> str:
        return str(path.relative_to(folder))

    def order(path: Path) -> tuple[bool, Path]:
        return path.name in ("config.json", "adapter_config.json"), path

    moves = [(name(path), f"{REPLACED}/{name(path)}") for path in sorted(old, key=order, reverse=True)]
    moves += [(name(path), name(new[path])) for path in sorted(new, key=order)]
    shutil.rmtree(folder / REPLACED, ignore_errors=True)  # left by a run that was killed while removing it
    (folder / REPLACED).mkdir()
    try:
        replace_file(folder / _JOURNAL, json.dumps(moves).encode())
        flush_to_disk(folder / REPLACED, folder)
        for source, target in moves:
            _rename(folder, source, target)
        _close_journal(folder, moves)
    except BaseException:
        undo_moves(folder)
        with suppress(OSError):
            (folder / REPLACED).rmdir()
        raise
