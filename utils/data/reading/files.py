"""The rows of one data file, each with the place that a message about it should name."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TextIO, cast

from utils.data.reading.json_rows import JsonRows
from utils.data.reading.records import (
    MAX_CHARACTERS,
    Row,
    check_limits,
    is_message,
    too_large,
    with_column_names,
)
from utils.data.reading.table_rows import HeaderTest, TableRows
from utils.errors import UserError

JSON = (".json", ".jsonl", ".ndjson")
TABLES = {".csv": ",", ".tsv": "\t"}
COLUMNAR = (".parquet", ".arrow")
TEXT = (".txt", ".md")
SUFFIXES = (*JSON, *TABLES, *COLUMNAR, *TEXT)
_FEATHER = b"ARROW1"  # pandas and polars save this form of Arrow, and `datasets` the other
SAVE_AS_UTF8 = 'Save the file as UTF-8 (in a spreadsheet, "CSV UTF-8").'


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(
    path: Path, is_header: HeaderTest, notes: list[str], whole_files: bool = False
) -> Iterator[tuple[str, Row]]:
    """Whatever is passed over that is not blank gets a line in `notes`."""
    if format_of(path) not in SUFFIXES:
        raise UserError(
            f"{path} is not in a format that can be read, going by its name.",
            f"Save it as one of {', '.join(SUFFIXES)}, gzipped or not.",
        )
    rows: Any = None
    number, name = 1, str(path)

    def place() -> str:
        line = f" (line {rows.line})" if hasattr(rows, "line") else ""
        return f"{name}, row {number}{line}"

    try:
        with _open(path) as stream:
            rows = _reader(format_of(path), stream, is_header, notes, whole_files)
            for row in rows:
                if isinstance(row, list) and (not row or is_message(row[0])):
                    row = {"messages": row}
                if not isinstance(row, dict):
                    raise UserError(f"{row!r:.40} is not an object with named fields.")
                check_limits(row)
                yield place(), with_column_names(row)
                number += 1
    except UserError as error:
        raise UserError(f"{place()}: {error}") from error
    except UnicodeDecodeError as error:
        where = place() if format_of(path) in COLUMNAR else f"{path}, line {_first_undecodable_line(path)}"
        raise UserError(f"{where}: this is not UTF-8 text.", SAVE_AS_UTF8) from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}") from error


def _open(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def _reader(
    suffix: str, stream: IO[bytes], is_header: HeaderTest, notes: list[str], whole_files: bool
) -> Any:
    if suffix in COLUMNAR:
        return _columnar_rows(stream, suffix)
    text = io.TextIOWrapper(stream, encoding="utf-8-sig")
    if suffix in JSON:
        return JsonRows(text)
    if suffix in TABLES:
        return TableRows(_lines(text), TABLES[suffix], is_header, notes)
    return _document(text) if whole_files or suffix == ".md" else _TextRows(text)


def _document(text: TextIO) -> Iterator[Row]:
    document = io.StringIO()
    for line in _lines(text):
        document.write(line)
        if document.tell() > MAX_CHARACTERS:
            raise too_large()
    # Editors differ in whether they end the last line.
    yield {"text": document.getvalue().lstrip("\n").rstrip()}


def _lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(MAX_CHARACTERS + 2):
        if len(line) > MAX_CHARACTERS + 1:
            raise too_large()
        if "\0" in line:
            raise UserError("there are zero bytes, as in UTF-16 or a binary file.", SAVE_AS_UTF8)
        yield line


class _TextRows:
    def __init__(self, text: TextIO) -> None:
        self.line = 1
        self._text = text

    def __iter__(self) -> Iterator[Row]:
        for line in _lines(self._text):
            if not line.isspace():
                yield {"text": line.rstrip()}
            self.line += 1


def _columnar_rows(stream: IO[bytes], suffix: str) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows_at_once = 256
    try:
        if suffix == ".parquet":
            # Buffered, because one row group can be the whole file.
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            batches = file.iter_batches(rows_at_once, use_threads=False)
        elif stream.read(len(_FEATHER)) == _FEATHER:
            table = pa.ipc.open_file(stream)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            stream.seek(0)
            batches = pa.ipc.open_stream(stream)
        for batch in batches:
            nested = [field.name for field in batch.schema if "struct<" in str(field.type)]
            for start in range(0, len(batch), rows_at_once):
                for row in batch.slice(start, rows_at_once).to_pylist():
                    yield row | {name: _without_nulls(row[name]) for name in nested}
    except pa.ArrowException as error:
        raise UserError(
            f"this is not a whole {suffix} file: {error}",
            "Download or export it again. In a git clone, `git lfs pull` fetches the data.",
        ) from error


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object of a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _first_undecodable_line(path: Path) -> int:
    line = 1
    with _open(path) as stream, io.TextIOWrapper(stream, "utf-8", errors="surrogateescape") as text:
        while chunk := text.read(2**20):
            try:
                chunk.encode()
            except UnicodeEncodeError as error:
                return line + chunk.count("\n", 0, error.start)
            line += chunk.count("\n")
    return line
