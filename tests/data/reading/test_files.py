"""A file as people save it gives the tokens of a clean one, or a message that names the cause and the row."""

import csv
import gzip
import io
import json
import random
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.made_up import reported, texts, write_jsonl
from utils.data.reading import json_rows
from utils.data.reading.files import read_rows
from utils.data.reading.records import MAX_CHARACTERS, MAX_DEPTH
from utils.errors import UserError

PAIRS = [("Agent?", "007"), ("Price; in €, please", "1.50"), ('Say "NA"\nnow', "NA"), ("Six sevens", "42")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
EXPECTED = [f"\n\nHuman: {question}\n\nAssistant: {answer}</s>" for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=PAIRS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


SAVED = {
    "clean.jsonl": LINES,
    "lines.json": LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\n \n").rstrip(),
    "joined-files.jsonl": LINES.replace("\n", "\n\ufeff"),
    "bare-numbers.jsonl": LINES.replace('"1.50"', "1.50").replace('"42"', "42"),
    "key-case.jsonl": LINES.replace("question", "Question ").replace("answer", "ANSWER"),
    "extra-fields.jsonl": LINES.replace('"42"', '"42", "id": [1, {"a": null}]'),
    "clean.csv": table(),
    "UPPER.CSV": table(),
    "clean.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "semicolons.csv": table(delimiter=";"),
    "excel-hint.csv": "sep=;\n" + table(delimiter=";"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "header-case.csv": table(header=(" Question", "ANSWER ")),
    "title.csv": 'Questions and answers,\n"Exported today, by hand\n\n' + table(),
    "blank-rows.csv": table([(), *PAIRS[:2], ("", ""), (" ",), *PAIRS[2:], ()]),
    "index-column.csv": table([(n, *pair) for n, pair in enumerate(PAIRS)], ("", "question", "answer")),
    "ragged.csv": table([(*PAIRS[0], "x", "", ""), *PAIRS[1:]], ("question", "answer", "note")),
    "repeated-header.csv": table(PAIRS[:2]) + table(PAIRS[2:]),
    "repeated-wordy-header.csv": "".join(
        table([(1, *pair) for pair in half], ("Row ID", "Question", "Answer"))
        for half in (PAIRS[:2], PAIRS[2:])
    ),
    "pipes.csv": table(delimiter="|"),
    "clean.ndjson": LINES,
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
}
ENCODED = {
    "": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    ".gz": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_tokens(name, tmp_path, prepare, tokenizer):
    for way, encode in ENCODED.items():
        path = tmp_path / (name + way if way == ".gz" else way + name)
        path.write_bytes(encode(SAVED[name]))
        assert texts(prepare(path).train, tokenizer) == EXPECTED, way


@pytest.mark.parametrize(
    ("name", "writer"),
    [
        ("a.parquet", pq.ParquetWriter),
        ("stream.arrow", pa.ipc.new_stream),
        ("feather.arrow", pa.ipc.new_file),
    ],
)
def test_columnar_files_plain_and_gzipped(name, writer, tmp_path, prepare, tokenizer):
    rows, path = pa.Table.from_pylist(ROWS), tmp_path / name
    with writer(str(path), rows.schema) as file:
        file.write_table(rows, 3)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    for saved in (path, f"{path}.gz"):
        assert texts(prepare(saved).train, tokenizer) == EXPECTED


def test_a_text_file_has_an_example_on_each_line(tmp_path, prepare, tokenizer):
    (tmp_path / "a.txt").write_bytes("\ufeffthe cat \r\n\r\n  sat, née\r\n007".encode())
    assert texts(prepare(tmp_path / "a.txt").train, tokenizer) == ["the cat</s>", "  sat, née</s>", "007</s>"]


def test_a_leading_space_in_a_cell_is_kept(tmp_path, prepare, tokenizer):
    (tmp_path / "a.csv").write_text("prompt,chosen\nthe cat, sat\n")
    assert texts(prepare(tmp_path / "a.csv").train, tokenizer) == ["the cat sat</s>"]


def test_lines_that_are_not_data_are_reported(tmp_path, prepare):
    (tmp_path / "a.csv").write_text("My title\n\nquestion,answer\na,b\nquestion,answer\nTotal: 1\n")
    report = reported(prepare(tmp_path / "a.csv"))
    assert "1 line(s) above the header on line 3" in report
    assert "repeats the header" in report
    assert f"1 skipped: answer is missing or empty; first at {tmp_path}/a.csv, row 2 (line 6)" in report


GOOD = '{"text": "the cat"}\n'
MALFORMED = {
    "cut.jsonl": (GOOD + '\n{"text": "sa', r"row 2 \(line 3\): this is not valid JSON"),
    "quotes.jsonl": (GOOD + "{'text': 'sat'}\n" + GOOD, r"row 2 \(line 2\).*double quotes"),
    "comma.json": (f"[{GOOD}{GOOD}]", r"row 2 \(line 2\).*a comma is missing"),
    "open.json": (f"[{GOOD}", r"ends before its \]"),
    "scalar.jsonl": (GOOD + "17\n", r"row 2 \(line 2\): 17 is not an object"),
    "twice.jsonl": (GOOD + '{"text": "a", "text": "b"}', r"row 2 .*two fields called 'text'"),
    "case.jsonl": (GOOD + '{"text": "a", "Text": "b"}', r"row 2 .*Text would be left out"),
    "list.jsonl": (GOOD + '{"text": ["a"]}', r"row 2 .*text holds a list"),
    "emoji.jsonl": (GOOD + '{"text": "a \\ud83d"}', r"row 2 .*half of a character"),
    "role.jsonl": ('{"messages": [{"role": "narrator", "content": "a"}]}', r"row 1 .*role 'narrator'"),
    "bare.jsonl": ('[{"role": "narrator", "content": "a"}]', r"row 1 .*role 'narrator'"),
    "image.jsonl": ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', r"row 1 .*'image'"),
    "commas.csv": ("question,answer\na,b\nc,d,e\n", r"row 2 \(line 3\): the row has 3 cells"),
    "quote.csv": ('question,answer\na,"b\nc,d\n', r"row 1 \(line 2\): a quotation mark"),
    "twice.csv": ("question,answer,Answer\na,b,c\n", r"Answer would be left out"),
    "thrice.csv": ("question,answer,answer\na,b,c\n", r"two fields called 'answer'"),
    "headless.csv": ("the cat,sat\na,b\n", r"not recognised: \['the_cat', 'sat'\]"),
    "text-value.csv": ("id,kind,body\n1,text,a\n2,text,b\n", r"not recognised: \['id', 'kind', 'body'\]"),
    "latin.csv": ("question,answer\na,b\nnée,c\n".encode("cp1252"), r"line 3: this is not UTF-8"),
    "wide.csv": ("question,answer\na,b\n".encode("utf-16"), r"line 1: this is not UTF-8"),
    "wide.txt": ("the cat".encode("utf-16-le"), r"line 1\): there are zero bytes"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode() * 50)[:-12], r"cannot be read"),
    "pointer.parquet": ("version git-lfs", r"not a whole .parquet file"),
    "sheet.xlsx": ("PK", r"not in a format that can be read"),
    "empty.jsonl": ("", r"0 rows read"),
    "empty.csv": ("", r"0 rows read"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed_input_names_the_file_and_the_cause(name, tmp_path, prepare):
    content, message = MALFORMED[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message) as refusal:
        prepare(tmp_path / name)
    assert str(tmp_path / name) in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "before", "repeated", "message"),
    [
        ("a.jsonl", '{"text": "', "a", "longer than"),
        ("a.txt", "", "a", "longer than"),
        ("a.csv", 'text\n"', "a" * 99 + "\n", "longer than"),
        ("b.jsonl", '{"text": ', "[", "nested beyond"),
    ],
    ids=["json", "text", "table", "depth"],
)
def test_an_endless_record_is_refused_quickly(name, before, repeated, message, tmp_path, prepare):
    with gzip.open(tmp_path / f"{name}.gz", "wt", compresslevel=1) as file:
        file.write(before + repeated * (3 * MAX_CHARACTERS // len(repeated)))
    start = time.process_time()
    with pytest.raises(UserError, match=f"row 1 .*{message} the limit"):
        prepare(tmp_path / f"{name}.gz")
    assert time.process_time() - start < 3


def test_the_limit_on_nesting_is_exact(tmp_path, prepare):
    def nested(levels):
        row = {"text": "the cat", "meta": json.loads("[" * (levels - 1) + "1" + "]" * (levels - 1))}
        return write_jsonl(tmp_path / "a.jsonl", [row])

    assert len(prepare(nested(MAX_DEPTH)).train) == 1
    with pytest.raises(UserError, match="nested beyond"):
        prepare(nested(MAX_DEPTH + 1))


@pytest.mark.parametrize("seed", range(10))
def test_streamed_json_equals_json_read_whole_wherever_the_buffer_ends(seed, tmp_path, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(json_rows, "CHUNK", chance.randint(1, 40))
    values = [None, True, -1.5e-7, 123456789, 'a "quoted" \\ 猫🙂\n' * 3, [], {"a": [1, {}]}, float("-inf")]
    rows = [{"a": chance.choice(values), "b": chance.choices(values, k=3)} for _ in range(30)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=chance.choice([None, 1])))
    assert [row for _, row in read_rows(tmp_path / "a.json", bool, [])] == rows
    found = list(read_rows(write_jsonl(tmp_path / "a.jsonl", rows), bool, []))
    assert found == [(f"{tmp_path}/a.jsonl, row {n} (line {n})", row) for n, row in enumerate(rows, 1)]
