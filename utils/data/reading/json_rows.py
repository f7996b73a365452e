"""JSON and JSON Lines, read a row at a time, whatever the size of the file."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from utils.data.reading.records import (
    MAX_CHARACTERS,
    check_limits,
    is_message,
    refuse_repeats,
    too_deep,
    too_large,
)
from utils.errors import UserError

CHUNK = 2**20
# Fields under which exporters put the list of rows.
WRAPPERS = ("data", "rows", "records", "items", "examples", "instances")
_CONTENT = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte-order marks


class _WrittenFloat(float):
    """Prints as it was written, so that an answer of 1.50 is not trained on as 1.5."""

    def __init__(self, written: str) -> None:
        self._written = written

    def __str__(self) -> str:
        return self._written


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        refuse_repeats([name for name, _ in pairs])
    return fields


_DECODER = json.JSONDecoder(parse_float=_WrittenFloat, object_pairs_hook=_object)


def decoded(value: Any, name: str) -> Any:
    """A list or an object, which tables and some exporters store as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        value = _DECODER.decode(value) if value.strip() else None
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise UserError(f"{name} is not valid JSON: {error}.") from error
    check_limits(value)
    return value


class JsonRows:
    """The rows of an array, or values that follow each other as in JSON Lines."""

    def __init__(self, stream: TextIO) -> None:
        self.line = 1  # of the row last returned, or of the mistake
        self._stream = stream
        self._text = ""
        self._at = 0
        self._lines_passed = 1

    def __iter__(self) -> Iterator[Any]:
        if self._peek() == "[":
            yield from self._values()
            return
        values = self._values()
        first = list(islice(values, 1))
        if first and not self._peek(move_line=False):
            first = _unwrapped(first[0])
        yield from chain(first, values)

    def _values(self) -> Iterator[Any]:
        while start := self._peek():
            if start == "[":
                yield from self._rows_or_conversation()
            else:
                yield self._value()

    def _rows_or_conversation(self) -> Iterator[Any]:
        """An array holds rows, unless it holds the messages of one."""
        line, values = self.line, self._array()
        first = list(islice(values, 1))
        if not (first and is_message(first[0])):
            yield from chain(first, values)
            return
        characters = 0
        for message in values:
            first.append(message)
            characters += len(str(message))
            if characters > MAX_CHARACTERS:
                raise too_large()
        self.line = line
        yield first

    def _array(self) -> Iterator[Any]:
        self._at += 1
        while self._peek() != "]":
            yield self._value()
            after = self._peek()
            if after == ",":
                self._at += 1
            elif after != "]":
                problem = f"a comma is missing before {after!r}" if after else "the file ends before its ]"
                raise UserError(f"this is not valid JSON: {problem}.")
        self._at += 1

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise too_deep() from None
            except json.JSONDecodeError as error:
                # Where the buffer ends in mid-row, the parser fails at that end or in an open string.
                if error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated"):
                    if len(self._text) - self._at > MAX_CHARACTERS:
                        raise too_large() from None
                    if self._read_more():
                        continue
                line = self.line + self._text.count("\n", self._at, error.pos)
                problem = error.msg.removesuffix(" at").removesuffix(" starting")
                near = self._text[max(self._at, error.pos - 20) : error.pos + 20]
                raise UserError(f"this is not valid JSON: {problem} on line {line}, near {near!r}.") from None
            except ValueError as error:  # a whole number of thousands of digits
                raise UserError(f"this JSON cannot be read: {error}") from error
            if end - self._at > MAX_CHARACTERS:
                raise too_large()
            self._advance(end)
            return value

    def _peek(self, move_line: bool = True) -> str:
        """The next character that is not white space; none at the end of the file."""
        while not (found := _CONTENT.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        if move_line:
            self.line = self._lines_passed
        return found.group()

    def _advance(self, to: int) -> None:
        self._lines_passed += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        # Doubling keeps the repeated attempts at one long row linear in its length.
        more = self._stream.read(max(CHUNK, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _unwrapped(only_value: Any) -> list[Any]:
    fields = only_value if isinstance(only_value, dict) else {}
    lists = [fields[name] for name in WRAPPERS if isinstance(fields.get(name), list)]
    return lists[0] if len(lists) == 1 and all(map(_is_row, lists[0])) else [only_value]


def _is_row(value: Any) -> bool:
    return (
        is_message(next(iter(value), None))
        if isinstance(value, list)
        else isinstance(value, dict) and not is_message(value)
    )
