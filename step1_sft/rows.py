"""Saves rows from memory as the files that the trainer reads, named for their content."""

import datetime
import decimal
import hashlib
import json
import math
import os
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from step1_sft.errors import UserError

if TYPE_CHECKING:
    from datasets import Dataset
    from pandas import DataFrame

type PathLike = str | os.PathLike[str]
type Table = Dataset | DataFrame | Sequence[Mapping[str, Any]]
type Source = PathLike | Table | Mapping[str, Table]
type Data = Source | Sequence[Source]

_ROWS_AT_ONCE = 1000
_WRITTEN_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID, os.PathLike)


def _is(value: Any, library: str, kind: str) -> bool:
    """Imports nothing: whoever has such a value has imported its library."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def _is_columnar(value: Any) -> bool:
    return _is(value, "datasets", "Dataset") or _is(value, "pandas", "DataFrame")


def _is_row(value: Any) -> bool:
    return isinstance(value, Mapping) and not any(map(_is_columnar, value.values()))


def _is_table(value: Any) -> bool:
    return _is_columnar(value) or (isinstance(value, list | tuple) and all(map(_is_row, value[:1])))


def labelled_sources(keyword: str, data: Any) -> dict[str, Any]:
    """Each source of a data argument, under the name by which the caller would reach it."""
    if isinstance(data, list | tuple) and not (data and _is_row(data[0])):
        return {f"{keyword}[{index}]": source for index, source in enumerate(data)}
    return {keyword: data}


def _plain(value: Any) -> Any:
    """The value as JSON holds it. Each library's way of saying "missing" becomes null."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) or _is(value, "numpy", "floating"):
        return None if math.isnan(value) else float(str(value))  # float32's 0.1 is 0.1, as pandas writes it
    if isinstance(value, Mapping):
        return {str(name): _plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple) or (_is(value, "numpy", "ndarray") and value.ndim):
        return [_plain(inner) for inner in value]
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, _WRITTEN_AS_TEXT):
        return str(value)
    if _is(value, "numpy", "datetime64"):
        return _plain(value.astype("datetime64[us]").item())  # nanoseconds would become a number
    if hasattr(value, "tolist"):  # NumPy's other scalars, and tensors
        return _plain(value.tolist())
    raise TypeError(f"holds an object of type {type(value).__name__}")


def _write_json_lines(label: str, rows: Iterable[Any], path: Path) -> None:
    # Half of a surrogate pair becomes its JSON escape, for the reader to judge as in any file.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise UserError(f"{label}, row {number}: {row!r:.40} is not a dict.")
            fields = {}
            for name, value in row.items():
                try:
                    fields[str(name)] = _plain(value)
                except (TypeError, RecursionError) as error:
                    cure = "Turn it into text, numbers, lists or dicts, or leave that column out."
                    raise UserError(f"{label}, row {number}: {name!r} {error}.\n{cure}") from None
            file.write(json.dumps(fields, ensure_ascii=False) + "\n")


def _frame_rows(label: str, frame: "DataFrame") -> Iterator[dict[Any, Any]]:
    """An index with a name is a column that `set_index` moved. Any other only numbers the rows."""
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    names = list(map(str, frame.columns))
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"{label} has two columns called {repeated!r}.\nRename or remove one of them.")
    # By column, since a row of a frame has one dtype, which would make 1.0 of 1.
    for values in zip(*(column.array for _, column in frame.items()), strict=True):
        yield dict(zip(names, values, strict=True))


def _write_arrow(dataset: "Dataset", path: Path) -> None:
    import pyarrow as pa

    schema = dataset.features.arrow_schema
    with path.open("wb") as file, pa.ipc.new_stream(file, schema) as writer:
        # Unlike the table underneath, these batches follow shuffle, select and filter.
        for batch in dataset.with_format("arrow").iter(_ROWS_AT_ONCE):
            writer.write_table(batch.select(schema.names).cast(schema).combine_chunks())


def _write_table(label: str, table: Any, stem: Path) -> Path:
    if not _is_table(table):
        raise UserError(
            f"{label} cannot be read as rows: it is of type {type(table).__name__}.\n"
            "Give a path, a Hub name, a Dataset or DatasetDict, a pandas DataFrame, or a list of dicts. "
            "For a stream use list(...), and for a dict of columns, Dataset.from_dict(...)."
        )
    if not len(table):
        raise UserError(f"{label} has no rows.")
    if _is(table, "pandas", "DataFrame"):
        table = _frame_rows(label, table)
    elif _is(table, "datasets", "Dataset") and table.format["type"] != "custom":
        # A format changes only the type of the values, but it can hide columns. A transform makes new rows.
        if not table.format["output_all_columns"]:
            table = table.select_columns(table.format["columns"])
        if "arrow.json" not in str(table.features.arrow_schema.types):
            _write_arrow(table, stem.with_suffix(".arrow"))
            return stem.with_suffix(".arrow")
        table = table.with_format(None)  # decodes the columns of mixed types, which are stored as JSON text
    _write_json_lines(label, table, stem.with_suffix(".jsonl"))
    return stem.with_suffix(".jsonl")


def _write_splits(label: str, splits: Mapping[Any, Any], folder: Path) -> list[Path]:
    """The card says which file holds which split, as in a data set on the Hub."""
    import yaml

    files = {
        str(name): _write_table(f"{label}[{name!r}]", table, folder / _file_name(f"{index}-{name}"))
        for index, (name, table) in enumerate(splits.items())
    }
    listed = [{"split": name, "path": path.name} for name, path in files.items()]
    card = yaml.safe_dump({"configs": [{"config_name": "default", "data_files": listed}]})
    (folder / "README.md").write_text(f"---\n{card}---\n", "utf-8")
    return [*files.values(), folder / "README.md"]


def _file_name(text: str) -> str:
    return "".join(letter if letter.isalnum() else "-" for letter in text[:50]).strip("-")


def _digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def save_rows(label: str, source: Any, cache: Path) -> Path:
    """The file, or for splits the folder, under the private `cache`. The same rows get the same path."""
    has_splits = isinstance(source, Mapping) and bool(source) and all(map(_is_table, source.values()))
    try:
        (parent := cache / "rows").mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="partial-", dir=parent) as name:
            # The log and the errors name the file, so the file is named for the argument.
            stem = Path(name, _file_name(label).replace("-", "_"))
            files = (
                _write_splits(label, source, Path(name))
                if has_splits
                else [_write_table(label, source, stem)]
            )
            (folder := parent / _digest(files)).mkdir(mode=0o700, exist_ok=True)
            # File by file, which also mends a folder that was partly deleted. Another run may be reading it.
            for path in files:
                path.replace(folder / path.name)
    except OSError as error:
        raise UserError(
            f"The rows of {label} cannot be saved in {cache}: {error}\n"
            "Give a folder with enough free space as data_output_path."
        ) from error
    return folder if has_splits else folder / files[0].name
