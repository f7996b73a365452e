"""CSV and TSV as spreadsheets save them. Every cell is text, so 007 and NA stay as they are."""

import csv
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice

from utils.data.reading.records import (
    MAX_CHARACTERS,
    Row,
    column_name,
    column_names,
    refuse_repeats,
    too_large,
)
from utils.errors import UserError

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 50
LONGEST_HEADER = 2**16

HeaderTest = Callable[[Collection[str]], bool]


class TableRows:
    """The header is the first line that names usable columns, and it also settles the delimiter."""

    def __init__(self, lines: Iterator[str], delimiter: str, is_header: HeaderTest, notes: list[str]) -> None:
        self.line = 1  # of the row last returned, or of the mistake
        self._lines = lines
        self._delimiters = delimiter + DELIMITERS
        self._is_header = is_header
        self._notes = notes

    def __iter__(self) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
        top = list(islice(self._lines, HEADER_SEARCH_LINES))
        above, delimiter = self._find_header(top)
        if titles := sum(bool(line.strip(DELIMITERS + " \n")) for line in top[:above]):
            self._notes.append(f"{titles} line(s) above the header on line {above + 1} are not data")
        # A leading space can be part of a reply, so it is dropped only where the header has one too.
        spaced = any(delimiter + " " in line for line in top[above : above + 1])
        reader = csv.reader(
            chain(top[above:], self._lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
        )
        header: list[str] = []
        while True:
            self.line = above + reader.line_num + 1
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise too_large() from None
                raise UserError(
                    f"a quotation mark is out of place or never closed ({error}).",
                    'Put the cell between " and ", and double each " inside it.',
                ) from None
            if cells is None:
                return
            while cells and not cells[-1].strip():
                cells.pop()
            if not header:
                header = column_names([cell.strip() for cell in cells])
                refuse_repeats([name for name in header if name])
            elif len(cells) > len(header):
                raise UserError(
                    f"the row has {len(cells)} cells and the header {len(header)}.",
                    f"Quote a cell that contains {delimiter!r}, or give the extra column a name.",
                )
            elif len(cells) == len(header) > 1 and _repeats(header, cells):
                self._notes.append("a line that repeats the header is not data")
            elif cells:
                yield dict.fromkeys(header) | dict(zip(header, cells, strict=False))

    def _find_header(self, top: list[str]) -> tuple[int, str]:
        def names(line: str, delimiter: str) -> list[str]:
            cells = line.split(delimiter) if len(line) <= LONGEST_HEADER else []
            return [name for cell in cells if (name := column_name(cell.strip().strip('"')))]

        for number, line in enumerate(top):
            for delimiter in self._delimiters:
                cells = names(line, delimiter)
                if not self._is_header(cells):
                    continue
                # A lone `text` can be a value too, in a table whose real header is further up.
                certain = self._is_header([name for name in cells if not self._is_header([name])])
                widest_above = max((len(names(above, delimiter)) for above in top[:number]), default=0)
                if certain or widest_above < max(2, len(cells)):
                    return number, delimiter
        # None is usable. Take the likeliest, so that the refusal can list its columns.
        widths = {(n, d): line.count(d) for n, line in enumerate(top[:1]) for d in self._delimiters}
        return max(widths, key=widths.__getitem__, default=(0, self._delimiters[0]))


def _repeats(header: list[str], cells: list[str]) -> bool:
    return all(
        column_name(cell.strip("\ufeff")) == column_name(name)
        for name, cell in zip(header, cells, strict=True)
    )
