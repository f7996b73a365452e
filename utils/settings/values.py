"""The one check of a setting's value, whether it comes from a flag, a file, a keyword or `Settings(...)`."""

import argparse
import math
import os
from collections.abc import Callable
from dataclasses import Field
from numbers import Number
from pathlib import Path
from typing import Any


class BadValue(argparse.ArgumentTypeError):
    """Says what is wrong with a value. Whoever catches it knows where the value stood."""


def number(kind: type, low: float, below: float = math.inf, exclusive: bool = False) -> Callable[[str], Any]:
    wanted = "a whole number" if kind is int else "a number"
    wanted += f" above {low}" if exclusive else f" of at least {low}"
    wanted += f" and below {below}" if below < math.inf else ""

    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value < below or (exclusive and value == low):
            raise BadValue(f"{text!r} is not {wanted}")
        return value

    return parse


def shares(text: str) -> tuple[float, ...]:
    found = tuple(number(float, 0)(share) for share in text.split(","))
    if len(found) != 3:
        raise BadValue(f"{text!r} is not three shares such as 2,4,4")
    if found[0] == 0:
        raise BadValue(f"the first share of {text!r} is 0, which leaves nothing to train on")
    return found


def is_switch(flag: Field[Any]) -> bool:
    return "action" in flag.metadata


def _as_text(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bool):
        raise BadValue(f"it takes a value, and is not a switch to be set to {value}")
    if not isinstance(value, Number):
        raise BadValue(f"it takes plain values (text, numbers or paths), not {value!r:.60}")
    return str(value)


def _scalar(flag: Field[Any], given: Any) -> Any:
    text, parse = _as_text(given), flag.metadata.get("type", str)
    if parse is Path or flag.name == "model_name_or_path":
        text = os.path.expanduser(text)  # noqa: PTH111 (Path would tidy a Hub name, or raise)
    value = parse(text)
    if value not in flag.metadata.get("choices", [value]):
        raise BadValue(f"{text!r} is not one of {', '.join(map(str, flag.metadata['choices']))}")
    return value


def checked(flag: Field[Any], given: Any) -> Any:
    """The value in its field's type. Each is read as its text would be on the command line."""
    if given is None and flag.default is None:
        return None
    if is_switch(flag):
        if not isinstance(given, bool):
            raise BadValue(f"{given!r:.60} is neither true nor false")
        return given
    items = given if isinstance(given, list | tuple) else [given]
    if "nargs" in flag.metadata:
        return tuple(_scalar(flag, item) for item in items)
    if flag.metadata.get("type") is shares:
        return shares(",".join(map(_as_text, items)))
    return _scalar(flag, given)
