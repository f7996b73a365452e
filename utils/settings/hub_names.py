"""The Hub name that a path in the Hub's cache stands for."""

import os
import re
from typing import NamedTuple

_SNAPSHOT = re.compile(r"/(?:models|datasets)--([^/]+)/snapshots/([^/]+)(/.*)?$")


class Snapshot(NamedTuple):
    name: str
    revision: str
    is_whole: bool  # and not a file or folder within it


def hub_snapshot(path: str) -> Snapshot | None:
    """A link to a snapshot counts. A file within one is itself a link, which leads out of it."""
    absolute = os.path.abspath(path)  # noqa: PTH100
    found = _SNAPSHOT.search(absolute) or _SNAPSHOT.search(os.path.realpath(path))
    return Snapshot(found[1].replace("--", "/"), found[2], not found[3]) if found else None
