"""Puts a row's fields together as a prompt and a reply, or as a conversation."""

from dataclasses import dataclass
from typing import Any

from utils.data.parsing.messages import (
    alternating,
    conversation,
    holds_messages,
    is_message_as_json,
    read_messages,
    reasoning_text,
    text_of,
)
from utils.data.parsing.names import INPUTS
from utils.data.parsing.options import Options, letter, lettered, position
from utils.data.parsing.row_template import RowTemplate
from utils.data.parsing.tools import read_tools
from utils.data.reading.json_rows import decoded
from utils.data.reading.records import (
    Conversation,
    Message,
    Row,
    Text,
    Unusable,
    as_transcript,
    asks_already,
    optional_text,
    required_text,
    with_reasoning,
)
from utils.errors import UserError

Field = str | RowTemplate  # a column, or a template over several


@dataclass(frozen=True)
class Layout:
    """The job of each column that is read. With neither `turns` nor `prompt`, the reply is plain text."""

    reply: Field | None = None
    prompt: Field | None = None
    turns: str | None = None  # a column of messages
    more_prompt: tuple[str, ...] = ()
    prompt_is_named: bool = False  # by --prompt_column, and so it may have been built from the others
    options: Options | None = None
    first_index: int | None = None  # set if the reply is the position of an option
    reasoning: str | None = None
    systems: tuple[str, ...] = ()
    history: str | None = None
    tools: tuple[str, ...] = ()
    verdict: str | None = None  # unpaired preference data has bad replies too, marked false
    joined: bool = False  # the prompt and the reply are two halves of one text

    def read(self, row: Row) -> Text | Conversation:
        if self.verdict and str(row.get(self.verdict)).casefold() == "false":
            raise Unusable("the reply is labelled false")
        if self.turns:
            return self._from_turns(row, self.turns)
        if self.prompt:
            row = _with_cells_decoded(row, self.prompt, self.reply)
            return self._from_pair(row, self._reply(row))
        reply = self._reply(row)
        return self._answered(row, reply) if isinstance(reply, list) else Text("", reply)

    def question(self, row: Row) -> Conversation:
        """What the row asks, without the reply that it may have."""
        if self.turns:
            messages = read_messages(row.get(self.turns), self.turns)
        else:
            messages = _asked(self._history(row), self._prompt(row)[0])
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if all(message["role"] == "system" for message in messages):
            raise Unusable("it asks nothing")
        return self._conversation(row, messages)

    def _from_turns(self, row: Row, turns: str) -> Text | Conversation:
        messages = read_messages(row.get(turns), turns)
        is_answered, is_preferred = messages[-1]["role"] == "assistant", self.reply == "chosen"
        if isinstance(self.reply, str) and (not is_answered or (is_preferred and row.get(self.reply))):
            if isinstance(row[turns], str) and is_message_as_json(row.get(self.reply)):  # cells of a table
                row = row | {self.reply: decoded(row[self.reply], self.reply)}
            before = messages[:-1] if is_answered else messages if is_preferred else _as_context(messages)
            messages = _continued(before, _as_turns(self._reply(row), "assistant"))
        elif len(messages) == 1 and messages[0]["role"] == "assistant":  # as xtuner stores documents
            return Text("", required_text(messages[0]["content"], turns))
        return self._answered(row, messages)

    def _from_pair(self, row: Row, reply: str | list[Message]) -> Text | Conversation:
        (prompt, extended), history = self._prompt(row), self._history(row)
        if isinstance(prompt, str) and isinstance(reply, str):
            reasoning, tools = self._reasoning(row, reply), self._tools(row)
            if asks_already(prompt):
                earlier = [] if _has_all(prompt, history) else history
                reply = " " + with_reasoning(reasoning, reply.lstrip()) if reasoning else reply
                return Text(prompt, reply, self._system(row), as_transcript(earlier, read_tools(tools)))
            if self.joined and not (extended or reasoning or read_tools(tools)):
                return Text(prompt, reply)
        return self._answered(row, _continued(_asked(history, prompt), _as_turns(reply, "assistant")))

    def _reply(self, row: Row) -> str | list[Message]:
        reply = _required(self.reply, row)
        if (
            self.first_index is not None
            and isinstance(reply, str)
            and self.options
            and self.options.value(row)
        ):
            at = position(reply)
            if at is None or not 0 <= at - self.first_index < self.options.count(row):
                raise Unusable(f"{self.reply} names no option")
            return letter(at - self.first_index)
        return reply

    def _prompt(self, row: Row) -> tuple[str | list[Message], bool]:
        """With every field that belongs to it, and whether there were any."""
        if not (self.more_prompt or self.options):
            return _required(self.prompt, row), False
        prompt = _value(self.prompt, row)
        if isinstance(prompt, str):
            whole = self._with_more(row, prompt)
            return required_text(whole, str(self.prompt)), whole != prompt
        said = "\n".join(message["content"] for message in prompt)
        last = next((message for message in reversed(prompt) if message["role"] == "user"), prompt[-1])
        last["content"] = "\n\n".join([last["content"], *self._more(row, said, always=())])
        return prompt, True

    def _with_more(self, row: Row, prompt: str) -> str:
        more = self._more(row, prompt, always=() if self.prompt_is_named else INPUTS)
        if more and asks_already(prompt):
            before, cue, after = prompt.rpartition("Assistant:")
            return "\n\n".join([before.rstrip(), *more, cue + after])
        return "\n\n".join([prompt, *more] if prompt.strip() else more)

    def _more(self, row: Row, prompt: str, always: tuple[str, ...]) -> list[str]:
        """Other fields often repeat the prompt, in part or as a formatted whole, and then add nothing."""
        more: list[str] = []
        for column in self.more_prompt:
            text = _passage(row.get(column), column)
            may_be_whole = column == "prompt" or (column == "input" and self.prompt_is_named)
            formatted = may_be_whole and (prompt.strip() or "".join(more).strip()) in text
            repeated = formatted or any(text.strip() in said for said in (prompt, *more))
            if text.strip() and (not repeated or (column in always and not more)):
                more.append(text)
        if self.options and isinstance(self.prompt, str) and (prompt.strip() or more):
            listed = lettered(self.options.value(row))
            said, lines = "\n".join([prompt, *more]), listed.splitlines()
            if not all(_lists(said, line) for line in lines):
                more.append(listed)
        return more

    def _history(self, row: Row) -> list[Message]:
        """Earlier turns: Alpaca's pairs of a prompt and a reply, messages, or a transcript."""
        history = row.get(self.history) if self.history else None
        if isinstance(history, str):
            if not history.lstrip().startswith("["):
                return [{"role": "user", "content": history}] if history.strip() else []
            history = decoded(history, "history")
        if not isinstance(history, list) or not history:
            return []
        if isinstance(history[0], dict) or holds_messages(history[0] or None):
            return read_messages(history, "history")
        if all(isinstance(text, str) for text in history):
            history = [history[at : at + 2] for at in range(0, len(history), 2)]
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise UserError("history is not a list of [prompt, reply] pairs.")
        return alternating([text for pair in history for text in pair], "history")

    def _reasoning(self, row: Row, reply: str) -> str:
        reasoning = reasoning_text(row.get(self.reasoning), self.reasoning) if self.reasoning else ""
        return "" if "</think>" in reply or reasoning.strip() in reply else reasoning

    def _system(self, row: Row) -> str:
        texts = dict.fromkeys(text_of(row.get(column), column) for column in self.systems)
        return "\n\n".join(text for text in texts if text.strip())

    def _tools(self, row: Row) -> Any:
        return next((row[column] for column in self.tools if row.get(column)), None)

    def _answered(self, row: Row, messages: list[Message]) -> Conversation:
        last = messages[-1]
        if (
            self.reasoning
            and last["role"] == "assistant"
            and (found := self._reasoning(row, last["content"]))
        ):
            last.setdefault("reasoning_content", found)
        return self._conversation(row, messages)

    def _conversation(self, row: Row, messages: list[Message]) -> Conversation:
        system = self._system(row) if self.systems else ""
        return conversation(messages, system, self._tools(row) if self.tools else None)


def _with_cells_decoded(row: Row, *fields: Field | None) -> Row:
    """A table stores lists of messages as JSON. One such cell may be meant as text, but not both."""
    cells = {}
    for field in fields:
        if not (isinstance(field, str) and isinstance(cell := row.get(field), str) and cell[:2] == "[{"):
            return row
        cells[field] = cell
    try:
        for name, cell in cells.items():
            read_messages(cell, name)
    except (Unusable, UserError):
        return row
    return row | {name: decoded(cell, name) for name, cell in cells.items()}


def _value(field: Field | None, row: Row) -> str | list[Message]:
    if isinstance(field, RowTemplate):
        return field.render(row)
    value = row.get(field or "")
    if isinstance(value, str):
        return value
    return read_messages(value, str(field)) if holds_messages(value) else optional_text(value, str(field))


def _required(field: Field | None, row: Row) -> str | list[Message]:
    value = _value(field, row)
    name = field if isinstance(field, str) else "what the template writes"
    return required_text(value, name) if isinstance(value, str) else value


def _passage(value: Any, column: str) -> str:
    if isinstance(value, list) and all(isinstance(text, str) for text in value):
        return "\n\n".join(value)
    return optional_text(value, column)


def _lists(prompt: str, line: str) -> bool:
    """Whether the prompt has this option already, with its label."""
    label, _, text = line.partition(". ")
    return line in prompt or any(f"{label}{mark} {text}" in prompt for mark in (")", ":", ").", " -"))


def _has_all(prompt: str, history: list[Message]) -> bool:
    """Whether a prompt in rm-static's form has the earlier turns in it already."""
    return prompt.count("Assistant:") > 1 and all(message["content"].strip() in prompt for message in history)


def _as_turns(value: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _as_context(messages: list[Message]) -> list[Message]:
    """Replies inside a prompt are what the completion answers, and may well be wrong."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _asked(history: list[Message], prompt: str | list[Message]) -> list[Message]:
    if not isinstance(prompt, str):
        return [*history, *_as_context(prompt)]
    if history and history[-1]["role"] == "user":  # many templates refuse two turns of one role
        *history, last = history
        prompt = prompt if last["content"] == prompt else f"{last['content']}\n\n{prompt}"
    return [*history, {"role": "user", "content": prompt}]


def _continued(before: list[Message], reply: list[Message]) -> list[Message]:
    """Some preference sets repeat the whole conversation in `chosen`."""
    if reply[0]["role"] == "assistant":
        return before + reply
    repeats = all(a["content"] == b["content"] for a, b in zip(before, reply, strict=False))
    return before + reply[len(before) :] if repeats and len(before) < len(reply) else reply
