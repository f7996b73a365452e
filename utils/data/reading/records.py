"""What a row becomes before it is tokenized, and the limits on what a row may hold."""

import json
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from utils.errors import UserError

if TYPE_CHECKING:
    import numpy as np

MAX_CHARACTERS = 2**24
MAX_DEPTH = 64

Row = dict[str, Any]
Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(
        ("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"
    ),
}
_SPEAKERS = {"system": "System", "user": "Human", "assistant": "Assistant", "tool": "Tool"}


@dataclass(frozen=True)
class Text:
    """Trained on as it stands: the prompt, the reply and the end token. Plain text has no prompt."""

    prompt: str
    reply: str
    # Only for a prompt in rm-static's form, before which they are written in the same form.
    system: str = ""
    before: str = ""

    @property
    def has_system_line(self) -> bool:
        return self.prompt.lstrip().startswith("System:")

    @property
    def whole_prompt(self) -> str:
        is_new = self.system and not self.prompt.lstrip().removeprefix("System: ").startswith(
            self.system.strip()
        )
        before = (as_transcript([{"role": "system", "content": self.system}]) if is_new else "") + self.before
        return f"{before}\n\n{self.prompt.lstrip()}" if before else self.prompt


@dataclass(frozen=True)
class Conversation:
    """Messages and tools in the form that transformers' chat templates take."""

    messages: list[Message]
    tools: list[dict[str, Any]]

    @property
    def system(self) -> str:
        return next((message["content"] for message in self.messages if message["role"] == "system"), "")

    def with_system(self, system: str) -> "Conversation":
        return Conversation([{"role": "system", "content": system}, *self.messages], self.tools)


@dataclass(frozen=True)
class Tokens:
    """A row that was tokenized elsewhere."""

    ids: "np.ndarray"
    loss_mask: "np.ndarray"


Record = Text | Conversation | Tokens


class NotText(UserError):
    """A field holds a structure, so the row has to be read in another way."""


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
    row = dict(zip(map(column_name, fields), fields.values(), strict=True))
    return row if len(row) == len(fields) else dict(zip(column_names(fields), fields.values(), strict=True))


def column_names(written: Collection[str]) -> list[str]:
    """Fields that would become one column keep their own spellings, so that a flag can name either."""
    counts = Counter(map(column_name, written))
    return [name if counts[column_name(name)] > 1 else column_name(name) for name in written]


def find_column(name: str, columns: Collection[str]) -> str | None:
    return next((spelling for spelling in (name, column_name(name)) if spelling in columns), None)


def is_message(value: Any) -> bool:
    """As opposed to a row, which may have a role too, or be one turn of a conversation that it names."""
    fields = with_column_names(value) if isinstance(value, dict) else {}
    speaker = fields.get("role") or fields.get("from")
    if speaker and fields.keys() <= {"role", "from", "content", "value", "parts"}:
        return True
    is_turn_of = any(name.startswith(("conv", "session", "thread", "dialog", "chat")) for name in fields)
    has_content = not fields.keys().isdisjoint(("content", "value", "parts"))
    return str(speaker).strip().casefold() in ROLES and has_content and not is_turn_of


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
        raise NotText(f"{name} holds {found} where text is expected.")
    return str(value)


def required_text(value: Any, name: str) -> str:
    text = optional_text(value, name)
    if not text or text.isspace():
        raise Unusable(f"{name} is missing or empty")
    return text


def asks_already(prompt: str) -> bool:
    """A prompt in rm-static's form has been through a template, and must not pass through another."""
    return prompt.rstrip().endswith("Assistant:")


def as_transcript(messages: list[Message], tools: Collection[Any] = ()) -> str:
    """Turns in rm-static's form. One that is a transcript already stays as it is."""
    texts = ((_SPEAKERS[message["role"]], message["content"].strip()) for message in messages)
    listed = f"\n\nTools: {json.dumps(tools, ensure_ascii=False)}" if tools else ""
    return listed + "".join(
        f"\n\n{text}" if text.startswith(f"{who}:") else f"\n\n{who}: {text}" for who, text in texts
    )


def split_reasoning(reply: str) -> tuple[str, str]:
    """The reasoning with which a reply opens, and the rest. The prompt may have had the first tag."""
    before, closed, answer = reply.partition("</think>")
    opening, opened, reasoning = before.partition("<think>")
    if not closed or (opened and opening.strip()):
        return "", reply
    return (reasoning if opened else before).strip("\n"), answer.lstrip("\n")


def with_reasoning(reasoning: str, answer: str) -> str:
    return f"<think>\n{reasoning}\n</think>\n\n{answer}"
