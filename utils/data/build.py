"""Tokenizes the rows that are used, and writes them as examples."""

import re
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tqdm import tqdm

from utils.data.cache import PARTS, ExampleWriter
from utils.data.reading.records import Tokens, Unusable
from utils.data.report import Tally
from utils.data.sources.resolve import Source
from utils.data.sources.split import select_rows
from utils.data.survey import DataFile, survey
from utils.data.tokenizing.encode import Encoder, Example, Passage
from utils.data.tokenizing.passages import PassageWriter
from utils.data.tokenizing.tokenizer import end_token_id
from utils.errors import UserError
from utils.settings import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BATCH_CHARACTERS = 2**19
_TRAIN, _EVAL = range(2)
_LINE_IN_PLACE = re.compile(r"\(line (\d+)\)")


class _Row(NamedTuple):
    number: int
    place: str
    passages: list[Passage]
    given: Tokens | None  # in place of passages
    file: DataFile
    number_in_file: int
    has_replies: bool


class Builder:
    def __init__(
        self, settings: Settings, tokenizer: "PreTrainedTokenizerBase", template: str | None
    ) -> None:
        self._settings = settings
        self._encoder = Encoder(tokenizer, end_token_id(tokenizer, settings))
        self._writer = PassageWriter(settings, tokenizer, template)
        self._train_hashes = array("q")  # one for each row
        self._sources: dict[str, int] = {}
        self._eval_files: dict[str, int] = {}

    def build(self, sources: list[Source], limits: list[int], folder: Path) -> dict[str, Any]:
        """Writes the examples into the folder, and returns the facts about them."""
        files = survey(sources, self._settings)
        with tempfile.TemporaryFile(dir=folder) as train, tempfile.TemporaryFile(dir=folder) as held:
            writers = ExampleWriter(train, keeps_origins=False), ExampleWriter(held, keeps_origins=True)
            added = [self._add_source(*each, writers) for each in zip(sources, files, limits, strict=True)]
            writers[_EVAL].keep(np.concatenate([self._check_overlap(*each) for each in added]))
            report = [line for tally, _ in added for line in tally.lines()]
            if not writers[_TRAIN] and not self._settings.eval_only:
                raise UserError("The data leaves nothing to learn from.", "\n".join(report))
            if not writers[_EVAL] and (self._settings.eval_data_path or self._settings.eval_only):
                raise UserError("The data leaves nothing to evaluate on.", "\n".join(report))
            largest = [writer.save(folder, part) for part, writer in zip(PARTS, writers, strict=True)]
        report += [f"Note: {note}" for note in self._writer.notes()]
        names = {"sources": list(self._sources), "files": list(self._eval_files)}
        return {"report": report, "largest_token_id": max(largest)} | names | self._writer.facts()

    def _origin(self, source: Source, row: _Row) -> tuple[int, ...]:
        line = _LINE_IN_PLACE.search(row.place, len(str(row.file.path)))
        return (
            self._sources.setdefault(source.name, len(self._sources)),
            self._eval_files.setdefault(str(row.file.path), len(self._eval_files)),
            row.number_in_file,
            int(line[1]) if line else 0,
            row.has_replies,
        )

    def _check_overlap(self, tally: Tally, eval_rows: list[tuple[int, int]]) -> np.ndarray:
        """Which of a source's evaluation examples to keep, from each row's hash and count of examples."""
        hashes, counts = np.array(eval_rows, dtype=np.int64).reshape(-1, 2).T
        seen = np.isin(hashes, self._train_hashes)
        tally.also_in_training = int(seen.sum())
        return np.repeat(~(seen & tally.selection.is_held_out), counts)

    def _add_source(
        self, source: Source, files: list[DataFile], limit: int, writers: tuple[ExampleWriter, ...]
    ) -> tuple[Tally, list[tuple[int, int]]]:
        rows = sum(file.rows for file in files)
        train_rows = sum(file.rows for file in files[: len(source.train)])
        needs_eval = not self._settings.eval_data_path
        selection = select_rows(source, train_rows, rows - train_rows, self._settings.seed, needs_eval)
        if self._settings.eval_only and needs_eval:
            split = f"its {source.eval_split} split" if source.eval_split else "it has no evaluation split"
            split = selection.eval_origin if source.train else split
            selection = replace(selection, train=selection.train[:0], eval_origin=split)
        parts, positions = np.full(rows, -1, dtype=np.int8), np.zeros(rows)
        for part, chosen in enumerate((selection.train, selection.eval)):
            parts[chosen] = part
            # As fractions, so that blended sources interleave and any prefix is a fair sample of them.
            positions[chosen] = (np.arange(len(chosen)) + 0.5) / max(len(chosen), 1)

        tally, eval_rows = Tally(source, files, selection, limit), []
        for row, encoded in _encoded(self._rows(parts, tally), self._encoder):
            examples, part = self._fitted(row, encoded, tally), int(parts[row.number])
            origin = self._origin(source, row) if part == _EVAL else ()
            for tokens, loss_mask in examples:
                writers[part].add(positions[row.number], tokens, loss_mask, origin)
            identity = hash(encoded[-1][0].tobytes())
            if examples and part == _TRAIN:
                self._train_hashes.append(identity)
            elif examples:
                eval_rows.append((identity, len(examples)))
        return tally, eval_rows

    def _rows(self, parts: np.ndarray, tally: Tally) -> Iterator[_Row]:
        rows = ((file, n, *row) for file in tally.files for n, row in enumerate(file.read(), start=1))
        progress = tqdm(rows, "Tokenizing", len(parts), leave=False, unit=" rows", delay=2, disable=None)
        for number, ((file, n, place, row), part) in enumerate(zip(progress, parts.tobytes(), strict=False)):
            if part not in (_TRAIN, _EVAL) or not file.shape:
                continue
            shape = file.shape_for(row)
            try:
                record = shape.read(row)
                if isinstance(record, Tokens):
                    given, passages = self._writer.checked(record), []
                    form, scores_all = "tokens", bool(given.loss_mask[1:].all())
                else:
                    given, passages = None, self._writer.write(record, shape.scores_all, part == _TRAIN)
                    form = "conversations" if passages[0].templated else "text"
                    scores_all = passages[0].replies is None
            except Unusable as reason:
                tally.skip(str(reason), place)
            except UserError as error:
                raise UserError(f"{place}: {error}") from error
            else:
                tally.forms[shape.columns, shape.also_read, form, scores_all] = None
                yield _Row(number, place, passages, given, file, n, not scores_all)

    def _fitted(self, row: _Row, encoded: list[Example], tally: Tally) -> list[Example]:
        """A row's examples, none longer than the limit and each with a token to score."""
        limit = tally.limit
        if (
            len(encoded[0][0]) > limit
            and row.passages
            and row.passages[0].is_document
            and not tally.source.named
        ):
            pieces = self._encoder.consecutive(encoded[0][0], limit)
            tally.long_texts += 1
            tally.text_examples += len(pieces)
            return pieces
        examples = []
        for tokens, loss_mask in encoded:
            if not loss_mask[:limit].any():
                late = f"its reply starts after token {limit:,} (--max_seq_len)"
                tally.skip(late if loss_mask.any() else "it has no reply to score", row.place)
                continue
            if len(tokens) > limit:
                tally.truncated += 1
                tally.tokens_cut += len(tokens) - limit
            examples.append((tokens[:limit], loss_mask[:limit]))
        if len(encoded) > 1:
            tally.split_conversations += 1
            tally.reply_examples += len(encoded)
        return examples


def _encoded(rows: Iterable[_Row], encoder: Encoder) -> Iterator[tuple[_Row, list[Example]]]:
    """The tokenizer works on one batch while Python reads the next and stores the last."""
    with ThreadPoolExecutor(1) as pool:
        started = (
            (batch, pool.submit(encoder.encode, [passage for row in batch for passage in row.passages]))
            for batch in _batches(rows)
        )
        for current, _ in pairwise(chain(started, [None])):
            if current:
                examples = current[1].result()
                for row in current[0]:
                    given = [(row.given.ids, row.given.loss_mask)] if row.given else None
                    yield row, given or [next(examples) for _ in row.passages]


def _batches(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    batch, characters = [], 0
    for row in rows:
        batch.append(row)
        characters += len(row.given.ids) if row.given else len(row.passages[-1].text) * len(row.passages)
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
