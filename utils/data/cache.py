"""The token cache: one folder of memory-mapped arrays for each key, complete or absent."""

import hashlib
import json
import os
import shutil
import socket
import stat
import uuid
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from utils.atomic import atomic_folder
from utils.data.examples import ORIGIN, Examples, Origins
from utils.errors import UserError

PARTS = ("train", "eval")
Entry = tuple[Examples, Examples, dict[str, Any]]


def private_folder(parent: Path | None) -> Path:
    """A folder that only this user can read or change, also under a shared one such as /tmp."""
    parent = parent or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "step1-sft")
    folder = parent.expanduser() / f"tokens-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            raise PermissionError("it is a link, or belongs to another user")
        if status.st_mode & 0o077:
            folder.chmod(0o700)
    except OSError as error:
        raise _unwritable(folder, error) from error
    return folder


def _unwritable(folder: Path, error: OSError) -> UserError:
    return UserError(
        f"The token cache cannot be kept in {folder}: {error}",
        "Give a folder with enough free space as --data_output_path.",
    )


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}") from error


def load_or_build(entry: Path, build: Callable[[Path], dict[str, Any]]) -> tuple[Entry, bool]:
    """Also says whether it was there already. `build` fills a folder and returns the facts to keep."""
    if found := _load(entry):
        return found, True
    try:
        # No timeout: the other ranks wait for as long as one builds, and the lock ends with its holder.
        with FileLock(entry.with_suffix(".lock")):
            if found := _load(entry):
                return found, True
            for remains in [entry, *entry.parent.glob(f"{_partial_prefix(entry)}*")]:
                shutil.rmtree(remains, ignore_errors=True)
            _build_atomically(entry, build)
    except OSError as error:
        raise _unwritable(entry.parent, error) from error
    return _read(entry), False


def _partial_prefix(entry: Path) -> str:
    """Where locks hold only within a node, another node's folder may be in use."""
    return f"{entry.name}.partial-{socket.gethostname()}."


def _build_atomically(entry: Path, build: Callable[[Path], dict[str, Any]]) -> None:
    try:
        with atomic_folder(entry, entry.with_name(f"{_partial_prefix(entry)}{uuid.uuid4().hex}")) as partial:
            (partial / "facts.json").write_text(json.dumps(build(partial)))
    except OSError:
        # Some network file systems lock within a node only, so another node may have been first.
        if not _load(entry):
            raise


def _load(entry: Path) -> Entry | None:
    try:
        return _read(entry)
    except (OSError, ValueError, EOFError):
        return None


def _read(entry: Path) -> Entry:
    def mapped(name: str) -> np.ndarray:
        # As a plain array, since slicing the memmap subclass is several times slower.
        return np.asarray(np.load(entry / f"{name}.npy", mmap_mode="r", allow_pickle=False))

    def examples(part: str, origins: Origins | None) -> Examples:
        return Examples(
            mapped(f"{part}.tokens"), mapped(f"{part}.loss_mask"), mapped(f"{part}.offsets"), origins
        )

    facts = json.loads((entry / "facts.json").read_bytes())
    origins = Origins(mapped("eval.origins"), facts["sources"], facts["files"])
    return examples("train", None), examples("eval", origins), facts


class ExampleWriter:
    """Takes examples in any order and stores them by position, holding none in memory."""

    def __init__(self, scratch: IO[bytes], keeps_origins: bool) -> None:
        self._origins = array("q") if keeps_origins else None
        self._scratch = scratch
        self._positions = array("d")
        self._lengths = array("q")
        self._kept: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self._lengths) if self._kept is None else int(self._kept.sum())

    def add(
        self, position: float, tokens: np.ndarray, loss_mask: np.ndarray, origin: tuple[int, ...]
    ) -> None:
        """`origin` has the fields of ORIGIN."""
        if self._origins is not None:
            self._origins.extend(origin)
        self._scratch.write(tokens.tobytes() + loss_mask.tobytes())
        self._positions.append(position)
        self._lengths.append(len(tokens))

    def keep(self, kept: np.ndarray) -> None:
        """Drops the examples that are not marked, in the order in which they were added."""
        self._kept = kept

    def save(self, folder: Path, part: str) -> int:
        """Returns the largest token id."""
        self._scratch.flush()
        lengths = np.array(self._lengths, dtype=np.int64)
        starts = 5 * (np.cumsum(lengths) - lengths)  # four bytes for a token and one for its loss mask
        order = np.argsort(self._positions, kind="stable")
        if self._kept is not None:
            order = order[self._kept[order]]
        if self._origins is not None:
            np.save(folder / f"{part}.origins.npy", np.frombuffer(self._origins, ORIGIN)[order])
        np.save(folder / f"{part}.offsets.npy", np.concatenate([[0], np.cumsum(lengths[order])]))
        with (
            (folder / f"{part}.tokens.npy").open("wb") as tokens,
            (folder / f"{part}.loss_mask.npy").open("wb") as loss_mask,
        ):
            for file, dtype in ((tokens, np.int32), (loss_mask, np.bool_)):
                header = {
                    "descr": np.dtype(dtype).str,
                    "fortran_order": False,
                    "shape": (int(lengths[order].sum()),),
                }
                np.lib.format.write_array_header_1_0(file, header)
            for start, length in zip(map(int, starts[order]), map(int, lengths[order]), strict=True):
                example = os.pread(self._scratch.fileno(), 5 * length, start)
                tokens.write(example[: 4 * length])
                loss_mask.write(example[4 * length :])
        return _largest(folder / f"{part}.tokens.npy")


def _largest(path: Path) -> int:
    """Read in pieces: mapping the file would count all of it as this process's memory."""
    largest = 0
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        while piece := file.read(2**16):
            largest = max(largest, int(np.frombuffer(piece, np.int32).max()))
    return largest
