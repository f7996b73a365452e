"""The options of a multiple-choice question, however they are stored, as lettered lines."""

import ast
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from utils.data.parsing.names import OPTIONS, first_of
from utils.data.reading.json_rows import decoded
from utils.data.reading.records import Row, optional_text
from utils.errors import UserError

_OWN_COLUMN = re.compile(r"(?:(?:option|choice|answer|ending|op)_?([a-j]|\d)|([a-j]))")
_MOST_OTHERS = 100  # answers that are no positions, after which the rest need not be read
_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
# As pandas writes a list or an array into a cell.
_PYTHON_LIST = re.compile(rf"\[\s*(?:{_QUOTED}[\s,]*)+\]")


@dataclass(frozen=True)
class Options:
    """One column that holds them all, or a column for each."""

    columns: tuple[str, ...]
    labels: tuple[str, ...] = ()  # of the columns, if each holds one

    def value(self, row: Row) -> Any:
        if not self.labels:
            return _stored(row.get(self.columns[0]))
        return {label: row.get(column) for label, column in zip(self.labels, self.columns, strict=True)}

    def count(self, row: Row) -> int:
        stored = self.value(row)
        return len(_labelled(stored)) if isinstance(stored, dict | list) else 0


def find_options(columns: Collection[str]) -> Options | None:
    if column := first_of(OPTIONS, columns):
        return Options((column,))
    groups: dict[str, dict[str, str]] = {}
    for column in columns:
        if match := _OWN_COLUMN.fullmatch(column):
            groups.setdefault(column[:-1], {})[(match[1] or match[2]).upper()] = column
    for stem, group in groups.items():
        labels = tuple(sorted(group))
        in_sequence = any(
            run.startswith("".join(labels)) for run in (ascii_uppercase, "0123456789", "123456789")
        )
        # answer_0 and answer_1 are more often two replies to compare.
        if in_sequence and len(labels) > (2 if stem.startswith("answer") else 1):
            return Options(tuple(group[label] for label in labels), labels)
    return None


def lettered(options: Any) -> str:
    """Options keep the labels that the data gives them, since its answers refer to those."""
    options = _stored(options)
    if not isinstance(options, dict | list):
        return optional_text(options, "options")
    pairs = [(label, optional_text(text, "an option")) for label, text in _labelled(options)]
    pairs = [(label, text) for label, text in pairs if text.strip()]
    if all(
        re.match(rf"\(?{re.escape(label)}\s?[.):\uff1a\u3001]", text, re.IGNORECASE) for label, text in pairs
    ):
        return "\n".join(text for _, text in pairs)
    return "\n".join(f"{label}. {text}" for label, text in pairs)


def letter(index: int) -> str:
    rounds, place = divmod(index, len(ascii_uppercase))
    return (letter(rounds - 1) if rounds else "") + ascii_uppercase[place]


def position(answer: str) -> int | None:
    """pandas writes 1 as 1.0 in a column with gaps."""
    found = re.fullmatch(r"\s*([0-9]{1,3})(\.0+)?\s*", answer)
    return int(found[1]) if found else None


def first_index(rows: Iterable[Row], options: Options, answer: str) -> int | None:
    """The number of the first option, if nearly all of a file's answers are positions of lettered options."""
    positions, others, has_zero, past_the_end, are_values = 0, 0, False, False, True
    for row in rows:
        given, stored = optional_text(row.get(answer), answer).strip(), options.value(row)
        if given in ("", "-1") or not stored:
            continue
        pairs, at = _labelled(stored) if isinstance(stored, dict | list) else [], position(given)
        if at is None or not pairs or pairs[0][0] != "A" or at > len(pairs):
            others += 1
            if others > _MOST_OTHERS + positions:
                break
            continue
        positions += 1
        has_zero, past_the_end = has_zero or at == 0, past_the_end or at == len(pairs)
        are_values &= any(row[answer] == text for _, text in pairs)
    if positions <= 9 * others or are_values or (has_zero and past_the_end):
        return None
    return int(past_the_end)


def _stored(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(UserError):
            return decoded(value, "options")
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if _PYTHON_LIST.fullmatch(value.strip()):
                return [ast.literal_eval(quoted) for quoted in re.findall(_QUOTED, value)]
            return ast.literal_eval(value.strip())
    return value


def _labelled(options: dict[str, Any] | list[Any]) -> list[tuple[str, Any]]:
    if isinstance(options, dict):
        if isinstance(texts := options.get("text"), list):
            labels = options.get("label") or ()
            return (
                list(zip(map(str, labels), texts, strict=True))
                if len(labels) == len(texts)
                else _labelled(texts)
            )
        return [(str(label), text) for label, text in options.items()]
    pairs = []
    for index, option in enumerate(options):
        fields = option if isinstance(option, dict) else {}
        label, text = first_of(("label", "key"), fields), first_of(("text", "value", "content"), fields)
        pairs.append((str(fields[label]) if label else letter(index), fields[text] if text else option))
    return pairs
