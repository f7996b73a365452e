"""For rows that cannot be read as they are: their fields, and the flags for each likely reading."""

import keyword
import shlex
from collections.abc import Iterator, Sequence
from itertools import islice
from string import ascii_uppercase
from typing import Any

from utils.data.parsing import names
from utils.data.parsing.layout import Field, Layout
from utils.data.parsing.left_out import is_prose
from utils.data.parsing.messages import awaits_reply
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
    likely = [column for column in columns if not _REPLY_WORDS.isdisjoint(names.name_words(column))]
    unasked = [column for column in columns if column != names.first_of(names.PROMPTS, columns)] or columns
    reply = names.first_of(names.REPLIES + names.CHOICES, columns) or next(iter(likely), unasked[-1])
    others = [column for column in columns if column != reply]
    others = [column for column in others if column not in likely] or others  # they would give it away
    asking = [
        c for c in others if column_name(c) in names.PROMPTS + names.INPUTS or is_prose(str(row.get(c)))
    ]
    asking = asking or others[:1]
    answer = _flag("response", [leaves[reply]], reply)
    readings = {}
    if asking:
        parts = [_all_of(leaves[column]) for column in asking] + ([_lettered(options)] if options else [])
        for column in asking:
            if isinstance(held := row.get(column), dict) and (name := names.first_of(names.OPTIONS, held)):
                parts.append(f"{_variable(column)}.{name} | lettered")
        readings[f"To answer {' + '.join(asking)} with {reply}"] = (
            f"{_flag('prompt', parts, asking[0])} {answer}"
        )
    texts = [_all_of(leaf) for column, leaf in leaves.items() if column == reply or column in asking]
    readings["To train on it as plain text"] = _flag("response", texts)
    return _laid_out(row, readings)


def for_lost_content(row: Row, layout: Layout, lost: Sequence[str]) -> str:
    them, reply = " and ".join(lost), _field_flag("response", layout.reply or layout.turns)
    if layout.turns and not layout.reply and awaits_reply(row.get(layout.turns)):
        asked = _field_flag("prompt", layout.turns)
        answers = {name: _field_flag("response", name, row) for name in lost[:3] if name in row}
        return _laid_out(row, {f"To answer with {name}": f"{asked} {flag}" for name, flag in answers.items()})
    if layout.turns or not isinstance(row.get(str(layout.reply), ""), str | int | float):
        return _laid_out(row, {f"To train without {them}": reply}, f"Or move {them} into the messages.")
    return _laid_out(row, (_beside_a_pair if layout.prompt else _beside_a_text)(row, layout, lost))


def _beside_a_text(row: Row, layout: Layout, lost: Sequence[str]) -> dict[str, str]:
    text, readings = str(layout.reply), {}
    for name in sorted(lost, key=lambda name: name not in _REPLY_WORDS)[:3]:
        for asked, answer in ((name, text),) if name in names.PROMPTS else ((text, name), (name, text)):
            flags = _field_flag("prompt", asked, row), _field_flag("response", answer, row)
            readings[f"To answer {asked} with {answer}"] = " ".join(flags)
    return readings | {
        "To train on both as plain text": _flag("response", [*map(_variable, lost), _variable(text)]),
        f"To train on {text} alone, as plain text": _flag(
            "response", [_variable(text)], text if text in names.TEXTS else None
        ),
    }


def _beside_a_pair(row: Row, layout: Layout, lost: Sequence[str]) -> dict[str, str]:
    them, parts = " and ".join(lost), [_text_in(name, row) for name in lost]
    question, reply = str(layout.prompt), _field_flag("response", layout.reply)
    more = [
        name for name in layout.more_prompt if name in names.CONTEXTS or not _overlap(row, name, question)
    ]
    asked = [_text_in(name, row) for name in (question, *more)]
    options = [_lettered(layout.options)] if layout.options else []
    # --prompt_column brings the context and the options with it.
    is_implied = set(more) <= set(names.CONTEXTS)
    prompt = _field_flag("prompt", question) if is_implied else _flag("prompt", asked + options)
    readings = {f"To add {them} to the prompt": f"{_flag('prompt', asked + parts + options)} {reply}"}
    if isinstance(layout.reply, str):
        answer = _variable(layout.reply)
        if layout.first_index is not None:
            answer = f'"{ascii_uppercase}"[{answer} | int - {layout.first_index}]'
        thought = [_text_in(layout.reasoning, row)] if layout.reasoning else []
        readings[f"To add {them} to the reply"] = f"{prompt} {_reasoned(thought, [answer, *parts])}"
        readings[f"To train {them} as reasoning"] = f"{prompt} {_reasoned(thought + parts, [answer])}"
    for name in lost[:3]:
        if column_name(name) in names.PROMPTS:
            readings[f"To use {name} as the prompt"] = f"{_field_flag('prompt', name, row)} {reply}"
        elif name not in names.CONTEXTS and not names.is_reasoning(name):
            readings[f"To use {name} as the reply"] = f"{prompt} {_field_flag('response', name, row)}"
    return readings | {f"To train without {them}": f"{prompt} {reply}"}


def _overlap(row: Row, *columns: str) -> bool:
    shorter, longer = sorted((str(row.get(column) or "").strip() for column in columns), key=len)
    return bool(shorter) and shorter in longer


def _text_in(column: str, row: Row) -> str:
    value = row.get(column)
    is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return _all_of(_variable(column) + "[0]") if is_texts else _variable(column)


def _reasoned(thought: Sequence[str], answer: Sequence[str]) -> str:
    opening = rf"<think>\n{_template(thought)}\n</think>{_BREAK}" if thought else ""
    return f"--response_template {shlex.quote(opening + _template(answer))}"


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


def _all_of(path: str) -> str:
    """In place of a list's first item, all of them."""
    items, is_list, inner = path.partition("[0]")
    if not is_list or "[" in inner:
        return items
    picked = f" | map(attribute={_quoted(inner[1:])})" if inner else ""
    return f'{items}{picked} | join("{_BREAK}")'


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
    return f"--{side}_template {shlex.quote(_template(parts))}"


def _template(parts: Sequence[str]) -> str:
    return _BREAK.join(f"{{{{ {part} }}}}" for part in parts)


def _field_flag(side: str, field: Field | None, row: Row | None = None) -> str:
    if isinstance(field, RowTemplate):
        return f"--{side}_template {shlex.quote(field.source)}"
    column = str(field)
    is_nested = isinstance((row or {}).get(column), dict | list)
    return _flag(side, [_variable(column)], None if is_nested else column)
