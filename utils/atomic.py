"""Writes a file or folder so that it appears whole or not at all, also after a crash or a power cut."""

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial"  # the suffix of a folder that is being written or removed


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


@contextmanager
def atomic_folder(target: Path, scratch: Path) -> Iterator[Path]:
    """Yields `scratch`, empty, and renames it to `target` if the block ends well. It never stays behind."""
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        yield scratch
        flush_to_disk(*scratch.rglob("*"), scratch)
        scratch.rename(target)
        flush_to_disk(target.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def replace_file(path: Path, content: bytes) -> None:
    """Replaces the name, so nothing is written through a link, and a read-only file is no obstacle."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        scratch.unlink(missing_ok=True)
        scratch.write_bytes(content)
        flush_to_disk(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def checksum(path: Path) -> int:
    crc32 = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc32 = zlib.crc32(block, crc32)
    return crc32
