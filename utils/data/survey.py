"""The first pass over a file: counts its rows, settles how they are read, and accounts for every field."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from utils.data.parsing.advice import for_lost_content, for_unread_row
from utils.data.parsing.layout import Layout
from utils.data.parsing.left_out import is_lost_content, left_out
from utils.data.parsing.options import first_index
from utils.data.parsing.shapes import Columns, Shape, given_names, has_given_columns, recognise, shape_of
from utils.data.reading.files import read_rows
from utils.data.reading.records import Conversation, NotText, Row, Unusable, find_column
from utils.data.sources.resolve import Source
from utils.errors import UserError
from utils.printable import printable
from utils.settings import Settings

# Each column is judged by the first rows that fill it, however far into the file they are.
SAMPLES_OF_A_COLUMN = 16
SAMPLED_CHARACTERS = 2**22
_EMPTY: tuple[Any, ...] = (None, "", [], {})


@dataclass
class DataFile:
    path: Path
    source: Source
    settings: Settings
    rows: int = 0
    columns: dict[str, Any] = field(default_factory=dict)  # each with its first value
    shape: Shape | None = None  # None only without rows
    notes: list[str] = field(default_factory=list)
    unused: dict[str, None] = field(default_factory=dict)
    _shapes: dict[tuple[str, ...], Shape | None] = field(default_factory=dict)

    def read(self, notes: list[str] | None = None) -> Iterator[tuple[str, Row]]:
        def is_header(columns: Collection[str]) -> bool:
            return self.recognise(dict.fromkeys(columns)) is not None

        return read_rows(self.path, is_header, [] if notes is None else notes, self.settings.whole_files)

    def recognise(self, columns: Columns) -> Shape | None:
        named = self.source.named
        if named and not has_given_columns(columns, self.settings):
            return named.shape if set(named.shape.columns) <= set(columns) else None
        return recognise(columns, self.settings)

    def shape_for(self, row: Row) -> Shape:
        """One file can mix shapes."""
        shape = self.shape
        assert shape
        if shape.columns[-1] in row and shape.columns[0] in row:
            return shape
        if (keys := tuple(row)) not in self._shapes:
            own = self.recognise(row)
            # A row that only lacks its reply must not pass as plain text.
            is_whole = own and own.layout and (own.layout.prompt or own.layout.turns)
            self._shapes[keys] = own if is_whole or row.keys().isdisjoint(shape.columns) else None
        return self._shapes[keys] or shape


def survey(sources: list[Source], settings: Settings) -> list[list[DataFile]]:
    """Every file is read once before any is tokenized: the split needs counts, and mistakes show early."""
    for side in ("prompt", "response"):
        if getattr(settings, f"{side}_column") and getattr(settings, f"{side}_template"):
            raise UserError(f"--{side}_column and --{side}_template are both given.", "Keep one of them.")
    files = [[DataFile(path, source, settings) for path in source.train + source.eval] for source in sources]
    every = [file for found in files for file in found]
    refusal = None
    for file in every:
        samples = _count(file)
        try:
            _settle(file, samples)
        except UserError as error:
            if not given_names(settings):
                raise
            refusal = refusal or error  # a misspelt flag is the likelier cause, and shows only at the end
        file.columns = dict.fromkeys(file.columns)
    _check_given_columns(every, settings)
    if refusal:
        raise refusal
    return files


def _count(file: DataFile) -> list[tuple[str, Row]]:
    samples, room = [], SAMPLED_CHARACTERS
    sampled, done = Counter[str](), set[str]()
    for place, row in file.read(file.notes):
        file.rows += 1
        if done.issuperset(row):
            continue
        wanted = []
        for name, value in row.items():
            if file.columns.get(name) is None:
                file.columns[name] = None if value in _EMPTY else value
            if name not in done and value not in _EMPTY:
                wanted.append(name)
        if wanted and room > 0:
            samples.append((place, row))
            room -= len(str(row))
        sampled.update(wanted)
        done.update(name for name in wanted if sampled[name] >= SAMPLES_OF_A_COLUMN)
    return samples


def _settle(file: DataFile, samples: list[tuple[str, Row]]) -> None:
    if not file.rows:
        return
    shape = file.shape = file.recognise(file.columns)
    if not shape:
        raise _not_recognised(file, samples)
    filled, lost = Counter[str](), Counter[str]()
    examples: dict[str, tuple[str, Row, Layout]] = {}
    read = set(shape.columns + shape.also_read)
    needs_turns = False
    for place, row in samples:
        own = file.shape_for(row)
        read.update(own.columns + own.also_read)
        try:
            record = own.read(row)
        except NotText as error:
            raise UserError(f"{place}: {error}", for_unread_row(row)) from error
        except (Unusable, UserError):  # counted or explained when the row is used
            continue
        is_pair = own is shape and all(isinstance(row.get(name), str) for name in own.columns)
        needs_turns |= is_pair and isinstance(record, Conversation)
        fields = left_out(row, own)
        for name, value in fields.items():
            file.unused[name] = None
            filled[name] += value not in _EMPTY
            if own.layout and not own.settled and is_lost_content(name, fields, record, own.layout):
                lost[name] += 1
                examples.setdefault(name, (place, row, own.layout))
    file.unused |= dict.fromkeys(name for name in file.columns if name not in read)
    if needs_turns and shape.layout:  # if some prompts and completions become conversations, all do
        shape = file.shape = shape_of(replace(shape.layout, joined=False), file.columns, shape.settled)
    first = _number_options(file, shape)
    if content := [name for name, count in lost.items() if 2 * count >= filled[name]]:
        place, row, layout = examples[content[0]]
        raise UserError(
            printable(f"{place}: {' and '.join(content)} would be left out, but may be meant for training."),
            for_lost_content(row, replace(layout, first_index=first), content),
        )


def _number_options(file: DataFile, shape: Shape) -> int | None:
    """Only all of a file's answers show whether they count the options, and from where."""
    layout = shape.layout
    if layout and layout.options and isinstance(layout.reply, str):
        first = first_index((row for _, row in file.read()), layout.options, layout.reply)
        if first is not None:
            file.shape = shape_of(replace(layout, first_index=first), file.columns, shape.settled)
            file.notes.append(f"{layout.reply} counts the options from {first}, and is trained as the letter")
        return first
    return None


def _not_recognised(file: DataFile, samples: list[tuple[str, Row]]) -> UserError:
    source = file.source
    hints = [f"{source.name} needs {', '.join(source.named.shape.columns)}."] if source.named else []
    if source.train and file.path in source.eval:
        hints.append("If this split has no replies, give other rows as --eval_data_path.")
    hints += [for_unread_row(row) for _, row in samples[:1]]
    hints.append("A table needs a header; docs/data.md lists the shapes and explains the flags.")
    return UserError(
        f"The columns of {file.path} are not recognised: {list(file.columns)!r:.300}", "\n".join(hints)
    )


def _check_given_columns(files: list[DataFile], settings: Settings) -> None:
    given = given_names(settings)
    if given and not any(has_given_columns(file.columns, settings) for file in files):
        columns = list(dict.fromkeys(name for file in files for name in file.columns))
        missing = [name for name in given if not find_column(name, columns)] or given
        raise UserError(
            f"No data file has the columns {missing}; there are {columns!r:.300}",
            "Correct the name in the flags for the prompt and the response.",
        )
