"""Reads the sources, tokenizes the rows that are used, and accounts for every row."""

import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from utils.data.cache import PARTS, ExampleWriter
from utils.data.parsing.shapes import Shape, given_columns, has_given_columns, recognise
from utils.data.reading.files import read_rows
from utils.data.reading.records import Conversation, Row, Unusable
from utils.data.sources.resolve import Source
from utils.data.sources.split import Selection, select_rows
from utils.data.tokenizing.chat import Chat
from utils.data.tokenizing.encode import Encoder, Passage
from utils.data.tokenizing.prompt_form import form_of
from utils.data.tokenizing.template import Template
from utils.data.tokenizing.tokenizer import end_token_id
from utils.errors import UserError
from utils.settings import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BATCH_CHARACTERS = 2**19

_Item = tuple[int, str, Passage]  # a row's number, its place and its text


@dataclass(frozen=True)
class _File:
    path: Path
    rows: int
    columns: list[str]
    shape: Shape | None  # None only without rows
    notes: list[str]


@dataclass
class _Tally:
    """What became of one source's rows."""

    forms: dict[tuple[tuple[str, ...], bool, bool], None] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)
    truncated: int = 0
    tokens_cut: int = 0

    def skip(self, reason: str, place: str) -> None:
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, place)


class Builder:
    def __init__(
        self, settings: Settings, tokenizer: "PreTrainedTokenizerBase", template: str | None
    ) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        end = end_token_id(tokenizer, settings)
        self._encoder = Encoder(tokenizer, end)
        self._end_token = tokenizer.convert_ids_to_tokens(end)
        self._chat = Chat(tokenizer, Template(tokenizer, template), self._end_token, settings.add_eot_token)
        self._templated: set[bool] = set()
        self._prompt_forms: Counter[str] = Counter()
        self._largest_token_id = 0

    def build(self, sources: list[Source], limits: list[int], folder: Path) -> dict[str, Any]:
        """Writes the examples into the folder, and returns the facts about them."""
        # Every file is read once before any is tokenized: the split needs counts, and mistakes show early.
        files = [[self._survey(source, path) for path in source.train + source.eval] for source in sources]
        self._check_given_columns([file for found in files for file in found])
        report = []
        with tempfile.TemporaryFile(dir=folder) as train, tempfile.TemporaryFile(dir=folder) as held:
            writers = ExampleWriter(train), ExampleWriter(held)
            for source, found, limit in zip(sources, files, limits, strict=True):
                report += self._add_source(source, found, limit, writers)
            if not writers[0] or (self._settings.eval_data_path and not writers[1]):
                nothing = "evaluate on" if writers[0] else "learn from"
                raise UserError(f"The data leaves nothing to {nothing}.", "\n".join(report))
            for part, writer in zip(PARTS, writers, strict=True):
                writer.save(folder, part)
        stops = [*([self._end_token] if False in self._templated else []), *self._chat.stop_tokens]
        return {
            "report": report + [f"Note: {note}" for note in self._chat.notes],
            "largest_token_id": self._largest_token_id,
            "stop_token_ids": self._tokenizer.convert_tokens_to_ids(list(dict.fromkeys(stops))),
            "has_conversations": True in self._templated,
            "prompt_form": self._prompt_forms.most_common(1)[0][0],
        }

    def _shape(self, source: Source, columns: Collection[str]) -> Shape | None:
        if source.named and not has_given_columns(columns, self._settings):
            return source.named.shape if set(source.named.shape.columns) <= set(columns) else None
        return recognise(columns, self._settings)

    def _read(self, source: Source, path: Path, notes: list[str]) -> Iterator[tuple[str, Row]]:
        return read_rows(path, lambda columns: self._shape(source, columns) is not None, notes)

    def _survey(self, source: Source, path: Path) -> _File:
        rows, columns, notes = 0, dict[str, None](), list[str]()
        for _, row in self._read(source, path, notes):
            rows += 1
            columns |= dict.fromkeys(row)
        shape = self._shape(source, columns)
        if rows and not shape:
            wanted = f"{source.name} needs {', '.join(source.named.shape.columns)}. " if source.named else ""
            if source.train and path in source.eval:
                wanted += "If this split has no replies, give other rows as --eval_data_path. "
            raise UserError(
                f"The columns of {path} are not recognised: {list(columns)!r:.300}",
                f"{wanted}Name them with --prompt_column and --response_column (that alone for plain text). "
                "A table needs a header; docs/data.md lists the shapes.",
            )
        return _File(path, rows, list(columns), shape, notes)

    def _check_given_columns(self, files: list[_File]) -> None:
        given = [name for name in given_columns(self._settings) if name]
        if given and not any(has_given_columns(file.columns, self._settings) for file in files):
            columns = list(dict.fromkeys(name for file in files for name in file.columns))
            raise UserError(
                f"No data file has the columns {given}; there are {columns!r:.300}",
                "Correct --prompt_column and --response_column.",
            )

    def _add_source(
        self, source: Source, files: list[_File], limit: int, writers: tuple[ExampleWriter, ...]
    ) -> list[str]:
        rows = sum(file.rows for file in files)
        train_rows = sum(file.rows for file in files[: len(source.train)])
        needs_eval = not self._settings.eval_data_path
        selection = select_rows(source, train_rows, rows - train_rows, self._settings.seed, needs_eval)
        parts, positions = np.full(rows, -1, dtype=np.int8), np.zeros(rows)
        for part, chosen in enumerate((selection.train, selection.eval)):
            parts[chosen] = part
            # As fractions, so that blended sources interleave and any prefix is a fair sample of them.
            positions[chosen] = (np.arange(len(chosen)) + 0.5) / max(len(chosen), 1)

        tally = _Tally()
        passages = self._passages(source, files, parts >= 0, tally)
        for (number, place, _), (tokens, loss_mask) in _encoded(passages, self._encoder):
            if not loss_mask[:limit].any():
                late = f"its reply starts after token {limit:,} (--max_seq_len)"
                tally.skip(late if loss_mask.any() else "it has no reply to score", place)
                continue
            if len(tokens) > limit:
                tally.truncated += 1
                tally.tokens_cut += len(tokens) - limit
            self._largest_token_id = max(self._largest_token_id, int(tokens[:limit].max()))
            writers[parts[number]].add(positions[number], tokens[:limit], loss_mask[:limit])
        return _describe(source, files, selection, tally, limit)

    def _passages(
        self, source: Source, files: list[_File], used: np.ndarray, tally: _Tally
    ) -> Iterator[_Item]:
        rows = ((file, *row) for file in files for row in self._read(source, file.path, []))
        progress = tqdm(rows, "Tokenizing", len(used), leave=False, unit=" rows", delay=2, disable=None)
        for number, ((file, place, row), is_used) in enumerate(zip(progress, used, strict=False)):
            if not (is_used and file.shape):
                continue
            # One file can mix shapes.
            other = row.keys().isdisjoint(file.shape.columns) and self._shape(source, row)
            try:
                passage = self._passage(other or file.shape, row, tally)
            except Unusable as reason:
                tally.skip(str(reason), place)
            except UserError as error:
                raise UserError(f"{place}: {error}") from error
            else:
                yield number, place, passage

    def _passage(self, shape: Shape, row: Row, tally: _Tally) -> Passage:
        record = shape.read(row)
        train_on = self._settings.train_on
        if isinstance(record, Conversation):
            passage = self._chat.write(record, train_on == "all")
        else:
            # White space after an end token in the data would hide it, and it would be doubled.
            ended = record.reply.rstrip().endswith(self._end_token)
            text = record.prompt + (record.reply.rstrip() if ended else record.reply)
            scores_all = train_on == "all" or not record.prompt or (shape.scores_all and not train_on)
            replies = None if scores_all else [(len(record.prompt), len(text))]
            passage = Passage(text, replies, templated=False)
        try:
            passage.text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"{error.object[error.start]!a} is half of a character, as when an emoji is cut in two.",
                "Remove it or complete it.",
            ) from error
        self._prompt_forms[form_of(record)] += 1
        self._templated.add(passage.templated)
        tally.forms[shape.columns, passage.templated, passage.replies is None] = None
        return passage


def _encoded(items: Iterable[_Item], encoder: Encoder) -> Iterator[tuple[_Item, Any]]:
    """The tokenizer works on one batch while Python reads the next and stores the last."""
    with ThreadPoolExecutor(1) as pool:
        started = (
            (b, pool.submit(encoder.encode, [passage for _, _, passage in b])) for b in _batches(items)
        )
        for current, _ in pairwise(chain(started, [None])):
            if current:
                yield from zip(current[0], current[1].result(), strict=True)


def _batches(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        characters += len(item[2].text)
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _describe(
    source: Source, files: list[_File], selection: Selection, tally: _Tally, limit: int
) -> list[str]:
    rows, train, held = sum(file.rows for file in files), len(selection.train), len(selection.eval)
    origin = "" if source.train_split in (None, "train") else f" (its {source.train_split} split)"
    lines = [f"{train:,} for training{origin}, {held:,} for evaluation ({selection.eval_origin})"]
    if aside := rows - train - held:
        shares = ",".join(f"{share:g}" for share in source.shares or ())
        lines.append(f"{aside:,} set aside by " + (f"--data_split {shares}" if shares else "the 9:1 cut"))
    for columns, templated, scores_all in tally.forms:
        form = "conversations" if templated else "text"
        scored = "every token is scored" if scores_all else "only replies are scored"
        lines.append(f"{' + '.join(columns)} read as {form}; {scored}")
    lines += [
        f"{n:,} skipped: {why}; first at {tally.first_skipped[why]}" for why, n in tally.skipped.items()
    ]
    if tally.truncated:
        lines.append(f"{tally.truncated:,} truncated at {limit:,} tokens, losing {tally.tokens_cut:,} tokens")
    notes = Counter(f"{file.path.name}: {note}" for file in files for note in file.notes)
    lines += [note + (f" ({count:,} times)" if count > 1 else "") for note, count in notes.items()]
    if source.unused:
        lines.append(f"not used: {', '.join(source.unused)}")
    where = f" from {len(files):,} files" if len(files) > 1 else ""
    return [f"{source.name}: {rows:,} rows read{where}", *(f"  {line}" for line in lines)]
