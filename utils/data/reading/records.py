"""What a row becomes before it is tokenized, and the limits on what a row may hold."""

import json
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from utils.errors import UserError

MAX_CHARACTERS = 2**24
MAX_DEPTH = 64

Row = dict[str, Any]
Message = dict[str, Any]


@dataclass(frozen=True)
class Text:
    """Trained on as it stands: the prompt, the reply and the end token. Plain text has no prompt."""

    prompt: str
    reply: str


@dataclass(frozen=True)
class Conversation:
    """Messages and tools in the form that transformers' chat templates take."""

    messages: list[Message]
    tools: list[dict[str, Any]]


class Unusable(Exception):
    """A well-formed row with nothing to train on. It is skipped, and counted under this reason."""


def too_large() -> UserError:
    return UserError(
        f"the record is longer than the limit of {MAX_CHARACTERS:,} characters.",
        "Split it up. If it is a wrapper around all the rows, save the rows as JSON Lines.",
    )


def too_deep() -> UserError:
    return UserError(f"the record is nested beyond the limit of {MAX_DEPTH} levels.")


def check_limits(record: Any) -> None:
    level, characters = [record], 0
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, dict):
                inner += value.values()
            elif isinstance(value, list):
                inner += value
        if characters > MAX_CHARACTERS:
            raise too_large()
        if not inner:
            return
        level = inner
    raise too_deep()


@lru_cache(maxsize=4096)
def column_name(written: str) -> str:
    """`System Prompt`, `system-prompt` and `system_prompt` are one column."""
    return "_".join(written.casefold().replace("-", " ").split())


def with_column_names(fields: dict[str, Any]) -> Row:
    row = {column_name(name): value for name, value in fields.items()}
    if len(row) < len(fields):
        refuse_repeats([column_name(name) for name in fields])
    return row


def refuse_repeats(names: list[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise UserError(f"there are two fields called {name!r}.", "Rename or remove one of them.")
        seen.add(name)


def optional_text(value: Any, name: str) -> str:
    """A number counts as the text that it was written as; null and NaN count as empty."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, dict | list | bytes):
        found = "an object" if isinstance(value, dict) else "a list" if isinstance(value, list) else "bytes"
        raise UserError(
            f"{name} holds {found} where text is expected.",
            "Correct it, or name other columns with --prompt_column and --response_column.",
        )
    return str(value)


def required_text(value: Any, name: str) -> str:
    text = optional_text(value, name)
    if not text or text.isspace():
        raise Unusable(f"{name} is missing or empty")
    return text


def asks_already(prompt: str) -> bool:
    """A prompt in rm-static's form has been through a template, and must not pass through another."""
    return prompt.rstrip().endswith("Assistant:")
