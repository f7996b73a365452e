"""Recognises what kind of data a set of columns is, and turns its rows into records."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from utils.data.parsing.messages import conversation, read_messages
from utils.data.reading.json_rows import decoded
from utils.data.reading.records import (
    Conversation,
    Message,
    Row,
    Text,
    Unusable,
    asks_already,
    column_name,
    optional_text,
    required_text,
)
from utils.errors import UserError
from utils.settings import Settings

# In each list the first column that is present wins.
CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input")
REPLIES = ("chosen", "response", "completion", "output", "solution", "answer")
CONTEXTS = ("input", "context")
SYSTEMS = ("system", "system_prompt")
ALPACA = ("instruction", "output")
TEXTS = ("text", "chosen")
# Pairs that are by convention two halves of one text, not a question and its answer.
JOINED = (("prompt", "chosen"), ("prompt", "completion"))

_MESSAGE_AS_JSON = re.compile(r'\s*\[?\s*\{.*?"(role|from)"\s*:', re.DOTALL)


@dataclass(frozen=True)
class Shape:
    columns: tuple[str, ...]
    read: Callable[[Row], Text | Conversation]
    scores_all: bool = False  # of a record that is text, unless --train_on says otherwise


def recognise(columns: Collection[str], settings: Settings) -> Shape | None:
    prompt, reply = _first(PROMPTS, columns), _first(REPLIES, columns)
    # A `prompt` beside Alpaca's columns is often the whole formatted example.
    if all(name in columns for name in ALPACA):
        prompt, reply = ALPACA
    if has_given_columns(columns, settings):
        given_prompt, given_reply = given_columns(settings)
        reply = given_reply or _first(REPLIES, set(columns) - {given_prompt})
        prompt = given_prompt or (None if reply == "text" else _first(PROMPTS, set(columns) - {reply}))
        if not reply:
            return None
    elif turns := _first(CONVERSATIONS, columns):
        if "chosen" in columns:
            return Shape((turns, "chosen"), partial(_preferred, turns))
        return Shape((turns,), lambda row: _conversation(row, read_messages(row.get(turns), turns)))
    elif not (prompt and reply):
        prompt, reply = None, _first(TEXTS, columns)
    if not reply:
        return None
    if not prompt:
        return Shape((reply,), partial(_whole, reply))
    context = None if settings.prompt_column else _first(CONTEXTS, set(columns) - {prompt, reply})
    has_more = context or _first((*SYSTEMS, "history"), columns)  # which joining would leave out
    if (prompt, reply) in JOINED and not (has_more or settings.chat_template):
        return Shape((prompt, reply), partial(_pair, prompt, None, reply, True), reply == "chosen")
    used = tuple(name for name in (prompt, context, reply) if name)
    return Shape(used, partial(_pair, prompt, context, reply, False), (prompt, reply) == JOINED[0])


def given_columns(settings: Settings) -> tuple[str, str]:
    return column_name(settings.prompt_column or ""), column_name(settings.response_column or "")


def has_given_columns(columns: Collection[str], settings: Settings) -> bool:
    given = [name for name in given_columns(settings) if name]
    return bool(given) and all(name in columns for name in given)


def _first(names: tuple[str, ...], columns: Collection[str]) -> str | None:
    return next((name for name in names if name in columns), None)


def _holds_messages(value: Any) -> bool:
    """Never true of text, since a reply may well be JSON that looks like messages."""
    if isinstance(value, list):
        return not value or _holds_messages(value[0]) or _is_message_as_json(value[0])
    return isinstance(value, dict) and any(column_name(name) in ("role", "from") for name in value)


def _is_message_as_json(value: Any) -> bool:
    return isinstance(value, str) and bool(_MESSAGE_AS_JSON.match(value))


def _turns(row: Row, column: str, role: str) -> list[Message]:
    value = row.get(column)
    if _holds_messages(value):
        return read_messages(value, column)
    return [{"role": role, "content": required_text(value, column)}]


def _refuse_undesirable(row: Row) -> None:
    """Unpaired preference data has bad replies too, marked false."""
    if str(row.get("kto_tag", row.get("label"))).casefold() == "false":
        raise Unusable("the reply is labelled false")


def _conversation(row: Row, messages: list[Message]) -> Conversation:
    _refuse_undesirable(row)
    system = optional_text(row.get(_first(SYSTEMS, row) or SYSTEMS[0]), "system")
    return conversation(messages, system, row.get("tools") or row.get("functions"))


def _whole(column: str, row: Row) -> Text | Conversation:
    if _holds_messages(row.get(column)):
        return _conversation(row, read_messages(row[column], column))
    return Text("", required_text(row.get(column), column))


def _continued(before: list[Message], reply: list[Message]) -> list[Message]:
    """Some preference sets repeat the whole conversation in `chosen`."""
    return before + reply if reply[0]["role"] == "assistant" else reply


def _preferred(turns: str, row: Row) -> Conversation:
    messages = read_messages(row.get(turns), turns)
    if isinstance(row[turns], str) and _is_message_as_json(row.get("chosen")):  # both are cells of a table
        row = row | {"chosen": decoded(row["chosen"], "chosen")}
    if messages[-1]["role"] != "assistant":
        messages = _continued(messages, _turns(row, "chosen", "assistant"))
    elif row.get("chosen"):
        messages = _continued(messages[:-1], _turns(row, "chosen", "assistant"))
    return _conversation(row, messages)


def _pair(prompt: str, context: str | None, reply: str, joined: bool, row: Row) -> Text | Conversation:
    extra = optional_text(row.get(context), context) if context else ""
    if extra.strip() and not _holds_messages(row.get(prompt)):
        asked = optional_text(row.get(prompt), prompt)
        row = row | {prompt: f"{asked}\n\n{extra}" if asked.strip() else extra}
    if not (_holds_messages(row.get(prompt)) or _holds_messages(row.get(reply))):
        text = Text(required_text(row.get(prompt), prompt), required_text(row.get(reply), reply))
        if joined or asks_already(text.prompt):
            _refuse_undesirable(row)
            return text
    before = [*_history(row), *_turns(row, prompt, "user")]
    return _conversation(row, _continued(before, _turns(row, reply, "assistant")))


def _history(row: Row) -> list[Message]:
    """Alpaca's earlier turns: pairs of a prompt and a reply."""
    history = row.get("history")
    if isinstance(history, str):
        history = decoded(history, "history") if history.lstrip().startswith("[") else None
    if not isinstance(history, list) or not history:
        return []
    if _holds_messages(history):
        return read_messages(history, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError("history is not a list of [prompt, reply] pairs.")
    return [
        {"role": role, "content": optional_text(text, "history")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
