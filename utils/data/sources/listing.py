"""The files under a folder that could be data. What runs have written there never is."""

import glob
from collections.abc import Collection
from functools import cache
from pathlib import Path

from utils.settings.flags import SETTINGS_HEADING


def list_files(folder: Path, pattern: str, outputs: Collection[Path]) -> list[Path]:
    """Relative to the folder. `outputs` are the resolved folders that this run writes."""

    @cache
    def is_output(inner: Path) -> bool:
        if inner == inner.parent:
            return False
        path = folder / inner
        return is_output(inner.parent) or path.resolve() in outputs or _holds_a_run(path)

    # Unlike Path.glob, this follows linked folders and leaves out hidden ones.
    found = map(Path, sorted(glob.glob(pattern, root_dir=folder, recursive=True)))  # noqa: PTH207
    return [file for file in found if not is_output(file.parent) and (folder / file).is_file()]


def _holds_a_run(folder: Path) -> bool:
    try:
        with (folder / "settings.yaml").open("rb") as file:
            return file.read(len(SETTINGS_HEADING)) == SETTINGS_HEADING.encode()
    except OSError:
        return False


def split_glob(pattern: Path) -> tuple[Path, str] | None:
    """The folder in which a pattern starts, and the rest of it. None if it has no wildcard."""
    if not glob.has_magic(str(pattern)):
        return None
    parts = pattern.parts
    at = next((n for n in range(len(parts)) if not Path(*parts[: n + 1]).is_dir()), len(parts) - 1)
    return Path(*parts[:at]), "/".join(parts[at:])
