"""CSV and JSON Lines through `reshard`, in the ways that people and spreadsheets write them."""

import bz2
import gzip
import json
import lzma
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from job_support import reshard
from text_support import expected, read_ids, tokenize

import rowfeed as rf
from rowfeed._formats import blocks

CSV = 'id,name,price,day\n1,Bø,1234.5,2024-01-02\n2,"A\nB",-0.25,2024-03-14\n'
ROWS = [
    {"id": 1, "name": "Bø", "price": 1234.5, "day": date(2024, 1, 2)},
    {"id": 2, "name": "A\nB", "price": -0.25, "day": date(2024, 3, 14)},
]


@pytest.fixture
def read(tmp_path):
    def run(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        reshard(tmp_path / name, tmp_path / "out", **options)
        parts = sorted((tmp_path / "out").glob("*.parquet"))
        return [row for part in parts for row in pq.ParquetFile(part).read().to_pylist()]

    return run


SPELLINGS = {
    "plain": (CSV, {}),
    "mark": ("\ufeff" + CSV, {}),
    "utf-16": (CSV.encode("utf-16"), {}),
    "utf-32": (CSV.encode("utf-32"), {}),
    "utf-16 with no mark": (CSV.encode("utf-16-be"), {}),
    "a mark overrules the argument": (CSV.encode("utf-8-sig"), {"encoding": "cp1252"}),
    "cp1252": (CSV.encode("cp1252"), {"encoding": "cp1252"}),
    "tabs": (CSV.replace(",", "\t"), {}),
    "decimal commas": (CSV.replace(",", ";").replace(".", ","), {}),
    "hint": ("sep=|\n" + CSV.replace(",", "|"), {}),
    "blank lines": ("\n" + CSV + "\n\n", {}),
    "no last line end": (CSV.rstrip(), {}),
    "title": ("Sales\n" + CSV, {"skip_rows": 1}),
    "no header": (CSV.partition("\n")[2], {"names": list(ROWS[0])}),
    "thousands": (CSV.replace("1234.5", '"1,234.5"'), {"decimal": "."}),
    "gzip": (gzip.compress(CSV.encode()), {}),
    "bzip2": (bz2.compress(CSV.encode()), {}),
    "xz": (lzma.compress(CSV.encode()), {}),
    "zstd": (pa.compress(CSV.encode(), "zstd", asbytes=True), {}),
    "lz4": (pa.compress(CSV.encode(), "lz4", asbytes=True), {}),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_one_table(read, spelling):
    content, options = SPELLINGS[spelling]
    assert read("a.csv", content, **options) == ROWS


def test_spaces_after_delimiters_go_only_if_the_header_has_them_too(read):
    assert read("a.csv", "id, name\r\n1, Ann\r\n") == [{"id": 1, "name": "Ann"}]
    assert read("a.csv", "id,name\r\n1, Ann\r\n", overwrite=True) == [{"id": 1, "name": " Ann"}]


def test_a_late_cell_decides_the_type(read):
    rows = read("a.csv", "n,code\n" + "1,1\n" * 5000 + "0.5,007\nNA,\n", memory=100_000)
    assert rows[-3:] == [{"n": 1.0, "code": "1"}, {"n": 0.5, "code": "007"}, {"n": None, "code": ""}]


@pytest.mark.parametrize("cell", ["01/02/2024", "2 Jan 2024", "$5", "(7.75)", "12345678901234567890123"])
def test_what_only_looks_like_a_number_or_a_date_stays_text_with_a_warning(read, cell):
    with pytest.warns(rf.RowfeedWarning, match="'x' is stored as text.*line 2"):
        assert read("a.csv", f"id,x\n1,{cell}\n") == [{"id": 1, "x": cell}]


def test_json_lines(read):
    records = [{"n": 1, "text": "NaN", "day": "2024-01-02"}, {"n": float("nan"), "tags": [1]}, {"n": 0.5}]
    rows = read("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, records)))
    assert [row["n"] for row in rows] == [1.0, None, 0.5]
    assert rows[0] == {"n": 1.0, "text": "NaN", "day": "2024-01-02", "tags": None}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a,b\n1,2\n3\n", "line 3 has 1 cell"),
        ("a.csv", 'a,b\n1,"2\n', "line 2: a quote"),
        ("a.csv", "1,2\n3,4\n", "not a header"),
        ("a.csv", "Sales,,\na,b,c\n", "skip_rows"),
        ("a.csv", "a,a\n1,2\n", "2 columns are called 'a'"),
        ("a.csv", "a;b\n1;1,234\n", "decimal="),
        ("a.csv", CSV.encode("cp1252"), "line 2: the text is not utf-8"),
        ("a.csv", gzip.compress(CSV.encode())[:-9], "cut short"),
        ("a.csv", pa.compress(CSV.encode(), "lz4", asbytes=True)[:-9], "cut short"),
        ("a.csv", "", "is empty"),
        ("a.jsonl", '{"a": 1}\n\n{"a": 2,}\n', "line 3 is not valid JSON"),
        ("a.jsonl", '{"a": 1}\n[1]\n', "line 2 holds a list"),
        ("a.json", '[\n{"a": 1}\n]', r"line 1 is not valid JSON.*jq -c '.\[\]'"),
        ("a.jsonl", '{"a": Infinity}\n{"a": true}\n', "line 2 has True in 'a', which does not go with inf"),
        ("a.jsonl", '{"a": 1}\n{"a": "x"}\n', "line 2"),
        ("a.jsonl", '{"a": 0.5}\n{"a": 9007199254740993}\n', "rounds 9007199254740993"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_faults_are_named(read, name, content, message):
    with pytest.raises(rf.DataError, match=message):
        read(name, content)


BOOK = "word " * 220_000
SHARED = {
    "a long line": (f'{{"text": "a"}}\n{{"text": "{BOOK}"}}\n'.encode(), ["a", BOOK], {}),
    "infinity": (b'{"text": "a", "x": Infinity}\n{"text": "b", "x": -Infinity}', ["a", "b"], {}),
    "joined files": ('\ufeff{"text": "a"}\n\ufeff{"text": "b"}{"text": "c"}'.encode(), ["a", "b", "c"], {}),
    "indented": (b' {"text": "a"} \n \t\n\t{"text": "b"}\n', ["a", "b"], {}),
    "bare strings": (b'"a"\n"b"\n', ["a", "b"], {}),
    "carriage returns": (b'{"text": "a"}\r{"text": "b"}\r', ["a", "b"], {}),
    "a repeated key": (b'{"text": "a", "text": "b"}', ["b"], {}),
    "utf-32": ('{"text": "é"}\n'.encode("utf-32"), ["é"], {}),
    "cp1252": ('{"text": "é €"}\n'.encode("cp1252"), ["é €"], {"encoding": "cp1252"}),
    "shift jis": ('{"text": "表"}\n'.encode("shift_jis"), ["表"], {"encoding": "shift_jis"}),
}


@pytest.mark.parametrize("case", SHARED)
def test_reshard_and_tokenize_take_the_same_json_lines(tmp_path, read, case):
    content, texts, options = SHARED[case]
    assert [row["text"] for row in read("a.jsonlines", content, **options)] == texts
    tokenize(tmp_path / "a.jsonlines", tmp_path / "ids", backend="tokenizers", **options)
    assert read_ids(tmp_path / "ids") == expected(texts)


def test_a_column_of_mixed_values_can_be_read_as_text(read):
    content = '{"a": "n/a"}\n{"a": 0.5}\n{"a": {"b": [true]}}\n{"a": null}'
    with pytest.raises(rf.DataError, match=r"line 2 has 0.5 in 'a', which does not go with 'n/a'.*'string'"):
        read("a.jsonl", content)
    rows = read("a.jsonl", content, types={"a": "string"}, overwrite=True)
    assert [row["a"] for row in rows] == ["n/a", "0.5", '{"b": [true]}', None]


def test_json_lines_are_known_by_their_content(read):
    assert read("export", '{"a": 1}\n') == [{"a": 1}]


def test_both_parsers_give_the_same_values(read):
    records = [
        {"n": 1, "id": 2**63 + 1, "at": "2024-01-02 03:04:05", "meta": {"a": [1]}, "big": 2**60 + 1},
        {"n": 0.5, "meta": {"b": "x"}, "day": "2024-01-02", "none": None},
    ]
    types = {"id": "uint64", "at": "timestamp[s]", "big": "float32"}
    by_arrow = read("a.jsonl", "\n".join(map(json.dumps, records)), types=types)
    records[0]["x"] = float("-inf")
    by_python = read("a.jsonl", "\n".join(map(json.dumps, records)), types=types, overwrite=True)
    assert [row.pop("x") for row in by_python] == [float("-inf"), None]
    assert by_python == by_arrow
    assert by_python[0]["id"] == 2**63 + 1


@pytest.mark.parametrize("job", [reshard, tokenize])
def test_a_line_beyond_the_limit_is_refused_before_it_is_read(tmp_path, monkeypatch, job):
    monkeypatch.setattr(blocks, "MAX_RECORD_BYTES", 5 << 20)
    # The file is cut short, which a reader that went on to the line's end would report instead.
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}\n{"text": "' + b"a" * (16 << 20), 1)[:-99])
    with pytest.raises(rf.DataError, match="line 2: the record is longer than 5"):
        job(tmp_path / "a.jsonl.gz", tmp_path / "out")
