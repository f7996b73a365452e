"""For rows that cannot be read as they are: their fields, and the flags for each likely reading."""

import keyword
import shlex
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from utils.data.parsing import names
from utils.data.parsing.layout import Field, Layout
from utils.data.parsing.left_out import is_prose
from utils.data.parsing.options import Options, find_options
from utils.data.parsing.row_template import RowTemplate
from utils.data.reading.records import Row, column_name
from utils.printable import printable

_MOST_FIELDS = 24
_REPLY_WORDS = {*names.REPLIES, "answers", "responses", "outputs", "reply", "target", "label", "summary"}
_JINJA_WORDS = ("row", "range", "true", "false", "none", "self", "loop")
_BREAK = r"\n\n"


def for_unread_row(row: Row) -> str:
    """For a row of no known shape: the field that sounds most like a reply, or else the last, answers."""
    leaves = {column: found for column, value in row.items() if (found := _main_leaf(column, value))}
    leaves = {
        column: leaf
        for column, leaf in leaves.items()
        if not names.is_metadata(column) or is_prose(str(row[column]))
    } or leaves
    if not leaves:
        return ""
    if len(leaves) == 1:  # its own fields are all that there is to choose from, as in a translation
        (column,) = leaves
        inner = {
            path: held for path, held in _leaves(_variable(column), row[column]) if isinstance(held, str)
        }
        leaves = {path: path for path in inner} if len(inner) > 1 else leaves
    options = find_options(leaves)
    columns = [column for column in leaves if not options or column not in options.columns] or list(leaves)
    likely = (column for column in columns if not _REPLY_WORDS.isdisjoint(names.name_words(column)))
    reply = names.first_of(names.REPLIES + names.CHOICES, columns) or next(likely, columns[-1])
    others = [column for column in columns if column != reply]
    asking = [
        c for c in others if column_name(c) in names.PROMPTS + names.INPUTS or is_prose(str(row.get(c)))
    ]
    asking = asking or others[:1]
    answer = _flag("response", [leaves[reply]], reply)
    readings = {}
    if asking:
        parts = [leaves[column] for column in asking] + ([_lettered(options)] if options else [])
        for column in asking:
            if isinstance(held := row.get(column), dict) and (name := names.first_of(names.OPTIONS, held)):
                parts.append(f"{_variable(column)}.{name} | lettered")
        readings[f"To answer {' + '.join(asking)} with {reply}"] = (
            f"{_flag('prompt', parts, asking[0])} {answer}"
        )
    texts = [leaf for column, leaf in leaves.items() if column == reply or column in asking]
    readings["To train on it as plain text"] = _flag("response", texts)
    return _laid_out(row, readings)


def for_lost_content(row: Row, layout: Layout, lost: Sequence[str]) -> str:
    them, parts = " and ".join(lost), [_variable(name) for name in lost]
    reply = _field_flag("response", layout.reply or layout.turns)
    if layout.turns or not isinstance(row.get(str(layout.reply), ""), str | int | float):
        return _laid_out(row, {f"To train without {them}": reply}, f"Or move {them} into the messages.")
    readings = {}
    if not layout.prompt:
        text = str(layout.reply)
        for name in sorted(lost, key=lambda name: name not in _REPLY_WORDS)[:3]:
            for asked, answer in ((text, name), (name, text)):
                flags = _field_flag("prompt", asked, row), _field_flag("response", answer, row)
                readings[f"To answer {asked} with {answer}"] = " ".join(flags)
        readings["To train on both as plain text"] = _flag("response", [*parts, _variable(text)])
        alone = reply if text in names.TEXTS else _flag("response", [_variable(text)])
        return _laid_out(row, readings | {f"To train on {text} alone, as plain text": alone})
    asked_now = [_variable(name) for name in (str(layout.prompt), *layout.more_prompt)]
    options = [_lettered(layout.options)] if layout.options else []
    readings[f"To add {them} to the prompt"] = f"{_flag('prompt', asked_now + parts + options)} {reply}"
    prompt = _flag("prompt", asked_now + options, str(layout.prompt))
    if isinstance(layout.reply, str):
        thought = (
            [f"'<think>\\n' ~ {_variable(layout.reasoning)} ~ '\\n</think>'"] if layout.reasoning else []
        )
        answer = _flag("response", [*thought, _variable(layout.reply), *parts])
        readings[f"To add {them} to the reply"] = f"{prompt} {answer}"
    for name in lost[:3]:
        if column_name(name) in names.PROMPTS:
            readings[f"To use {name} as the prompt"] = f"{_field_flag('prompt', name, row)} {reply}"
        elif column_name(name) in names.REPLIES:
            readings[f"To use {name} as the reply"] = f"{prompt} {_field_flag('response', name, row)}"
    return _laid_out(row, readings | {f"To train without {them}": f"{prompt} {reply}"})


def _laid_out(row: Row, readings: dict[str, str], *more: str) -> str:
    leaves = (leaf for column, value in row.items() for leaf in _leaves(_variable(column), value))
    fields = [f"  {path} = {value!r:.60}" for path, value in islice(leaves, _MOST_FIELDS)]
    flags = [f"{purpose}:\n  {given}" for purpose, given in readings.items()]
    return printable("\n".join(["A row has these fields:", *fields, *flags, *more]))


def _variable(column: str) -> str:
    is_name = column.isidentifier() and not keyword.iskeyword(column) and column not in _JINJA_WORDS
    return column if is_name else f"row[{_quoted(column)}]"


def _quoted(name: str) -> str:
    return '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _leaves(f"{path}.{name}" if name.isidentifier() else f"{path}[{_quoted(name)}]", inner)
    elif isinstance(value, list) and value:
        yield from _leaves(f"{path}[0]", value[0])
    else:
        yield path, value


def _main_leaf(column: str, value: Any) -> str | None:
    """The longest text in a column, or else its first number."""
    leaves = [
        (path, held) for path, held in _leaves(_variable(column), value) if held not in (None, "", [], {})
    ]
    return (
        max(leaves, key=lambda leaf: len(leaf[1]) if isinstance(leaf[1], str) else 0)[0] if leaves else None
    )


def _lettered(options: Options) -> str:
    if not options.labels:
        return f"{_variable(options.columns[0])} | lettered"
    pairs = (
        f'"{label}": {_variable(column)}'
        for label, column in zip(options.labels, options.columns, strict=True)
    )
    return "{" + ", ".join(pairs) + "} | lettered"


def _flag(side: str, parts: Sequence[str], column: str | None = None) -> str:
    """The flag for the column, if that is all that the parts are, and else for a template."""
    if column and list(parts) == [_variable(column)]:
        return f"--{side}_column {shlex.quote(column)}"
    return f"--{side}_template " + shlex.quote(_BREAK.join(f"{{{{ {part} }}}}" for part in parts))


def _field_flag(side: str, field: Field | None, row: Row | None = None) -> str:
    if isinstance(field, RowTemplate):
        return f"--{side}_template {shlex.quote(field.source)}"
    column = str(field)
    is_nested = isinstance((row or {}).get(column), dict | list)
    return _flag(side, [_variable(column)], None if is_nested else column)
