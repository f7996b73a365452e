"""What became of a source's rows and fields, as lines for the log."""

from collections import Counter
from dataclasses import dataclass, field

from utils.data.sources.resolve import Source
from utils.data.sources.split import Selection
from utils.data.survey import DataFile
from utils.printable import listed

_MOST_NAMES = 30


@dataclass
class Tally:
    source: Source
    files: list[DataFile]
    selection: Selection
    limit: int
    # The columns that were read together, what they became, and whether every token is scored.
    forms: dict[tuple[tuple[str, ...], tuple[str, ...], str, bool], None] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)
    truncated: int = 0
    tokens_cut: int = 0
    long_texts: int = 0
    text_examples: int = 0
    split_conversations: int = 0
    reply_examples: int = 0
    also_in_training: int = 0

    def skip(self, reason: str, place: str) -> None:
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, place)

    def lines(self) -> list[str]:
        rows = sum(file.rows for file in self.files)
        where = f" from {len(self.files):,} files" if len(self.files) > 1 else ""
        lines = [*self._split(rows), *self._fields(), *self._examples(), *self._files()]
        return [f"{self.source.name}: {rows:,} rows read{where}", *(f"  {line}" for line in lines)]

    def _split(self, rows: int) -> list[str]:
        source, selection = self.source, self.selection
        train, held = len(selection.train), len(selection.eval)
        origin = "" if source.train_split in (None, "train") else f" (its {source.train_split} split)"
        lines = [f"{train:,} for training{origin}, {held:,} for evaluation ({selection.eval_origin})"]
        if self.also_in_training:
            fate = "are left out" if selection.is_held_out else "stay, so its loss is too low"
            lines.append(
                f"{self.also_in_training:,} of the evaluation rows also occur in training, and {fate}"
            )
        if aside := rows - train - held:
            shares = ",".join(f"{share:g}" for share in source.shares or ())
            lines.append(f"{aside:,} set aside by " + (f"--data_split {shares}" if shares else "the 9:1 cut"))
        return lines

    def _fields(self) -> list[str]:
        lines = []
        for columns, also_read, form, scores_all in self.forms:
            scored = "every token is scored" if scores_all else "only replies are scored"
            beside = f" (with {', '.join(also_read)})" if also_read else ""
            lines.append(f"{' + '.join(columns)}{beside} read as {form}; {scored}")
        if unused := list(dict.fromkeys(name or "(unnamed)" for file in self.files for name in file.unused)):
            lines.append(f"unused columns: {listed(unused, _MOST_NAMES)}")
        return lines

    def _examples(self) -> list[str]:
        lines = [
            f"{n:,} skipped: {why}; first at {self.first_skipped[why]}" for why, n in self.skipped.items()
        ]
        if self.split_conversations:
            lines.append(
                f"{self.split_conversations:,} conversations became {self.reply_examples:,} examples, "
                "since the chat template rewrites earlier turns"
            )
        if self.long_texts:
            lines.append(
                f"{self.long_texts:,} texts of over {self.limit:,} tokens "
                f"became {self.text_examples:,} examples"
            )
        if self.truncated:
            lines.append(
                f"{self.truncated:,} truncated at {self.limit:,} tokens, losing {self.tokens_cut:,} tokens"
            )
        return lines

    def _files(self) -> list[str]:
        notes = Counter(f"{file.path.name}: {note}" for file in self.files for note in file.notes)
        lines = [note + (f" ({count:,} times)" if count > 1 else "") for note, count in notes.items()]
        return lines + (
            [f"not used: {listed(self.source.unused, _MOST_NAMES)}"] if self.source.unused else []
        )
