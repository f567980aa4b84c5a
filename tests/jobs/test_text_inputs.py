"""CSV and JSON Lines through `reshard`, in the ways that people and spreadsheets write them."""

import bz2
import csv
import gzip
import io
import json
import lzma
from datetime import date, datetime
from decimal import Decimal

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
    "utf-32": (CSV.encode("utf-32"), {"encoding": "utf-32"}),
    "utf-16 with no mark": (CSV.encode("utf-16-be"), {"encoding": "utf-16-be"}),
    "a mark overrules the argument": (CSV.encode("utf-8-sig"), {"encoding": "cp1252"}),
    "cp1252": (CSV.encode("cp1252"), {"encoding": "cp1252"}),
    "tabs": (CSV.replace(",", "\t"), {}),
    "decimal commas": (CSV.replace(",", ";").replace(".", ","), {}),
    "hint": ("sep=|\n" + CSV.replace(",", "|"), {}),
    "blank lines": ("\n" + CSV + "\n\n", {}),
    "no last line end": (CSV.rstrip(), {}),
    "title": ("Sales\n" + CSV, {"skip_rows": 1}),
    "no header": (CSV.partition("\n")[2], {"names": list(ROWS[0])}),
    "other names": ("a,b,c,d\n" + CSV.partition("\n")[2], {"names": list(ROWS[0]), "header": True}),
    "joined files": (CSV.replace("\n2,", "\n\ufeffid,name,price,day\n2,"), {}),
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


def test_a_quote_may_follow_such_a_space(read):
    assert read("a.csv", 'id, name\n1, "Lee, ""Ann"""\n') == [{"id": 1, "name": 'Lee, "Ann"'}]


AWKWARD = ['"Well, no.', "plain", 'say "hi"', '"Yes" she said', "C:\\dir\\", 'a \\" b', "5'3\"", "\\\\host"]


def as_spark_writes(text):
    is_quoted = any(mark in text for mark in ',"\n')
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"' if is_quoted else text


@pytest.mark.parametrize("memory", [1000, "1GiB"])
@pytest.mark.parametrize("writer", ["csv", "tsv", "all quoted", "escaped", "spark", "spark tsv", "unquoted tsv"])
def test_quotes_are_read_as_they_were_written(read, writer, memory):
    texts = AWKWARD if writer == "unquoted tsv" else [*AWKWARD, 'two\n"lines", \\n']
    rows, file = [("id", "text"), *enumerate(texts)], io.StringIO()
    delimiter = "\t" if "tsv" in writer else ","
    if "spark" in writer or "unquoted" in writer:
        spell = as_spark_writes if "spark" in writer else str
        file.writelines(f"{number}{delimiter}{spell(text)}\n" for number, text in rows)
    else:
        styles = {"all quoted": {"quoting": csv.QUOTE_ALL}, "escaped": {"doublequote": False, "escapechar": "\\"}}
        csv.writer(file, delimiter=delimiter, **styles.get(writer, {})).writerows(rows)
    assert [row["text"] for row in read("a.csv", file.getvalue(), memory=memory)] == texts


@pytest.mark.parametrize("texts", [['"Well.', "plain", 'No."'], ["a", '"Hello."']])
def test_tab_separated_text_that_can_be_read_in_two_ways_is_refused(read, texts):
    content = "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    with pytest.raises(rf.DataError, match="a quote may enclose a cell.*quoting='none'"):
        read("a.tsv", content)
    assert [row["text"] for row in read("a.tsv", content, quoting="none")] == texts


def test_one_column_of_tab_separated_text(read):
    assert read("a.tsv", 'text\n"Well, no.\nYes, "so".\n') == [{"text": '"Well, no.'}, {"text": 'Yes, "so".'}]


def test_escapes_that_come_late_are_named(read):
    content = "id,text\n" + f"1,{'a' * 1000}\n" * 2200 + '2,"a \\"b\\" c"\n'
    with pytest.raises(rf.DataError, match="line 2202: a quote.*'backslash'"):
        read("a.csv", content)
    assert read("a.csv", content, quoting="backslash")[-1]["text"] == 'a "b" c'


@pytest.mark.parametrize(
    "content",
    [
        "5.1,3.5,a\n4.9,3.0,b\n",
        "0,hello\n1,world\n",
        "ham,See you\nspam,Win now\nham,Fine\n",
        "2024-01-02,a\n2024-01-03,b\n",
        "a/1.jpg,cat\na/2.jpg,dog\n",
        "1,1\n2,3\n",
    ],
)
def test_a_first_row_of_data_is_not_taken_for_a_header(read, content):
    with pytest.raises(rf.DataError, match="line 1 looks like data.*header=False"):
        read("a.csv", content)
    rows = read("a.csv", content, header=False)
    assert len(rows) == content.count("\n")
    assert list(rows[0])[:2] == ["column_0", "column_1"]


@pytest.mark.parametrize(
    ("names", "options"),
    [("land,2020,2021,2022", {}), ("0,1,2,label", {}), ("0,1,2,3", {}), ("a,400.5,401.5,b", {"header": True})],
)
def test_numbers_may_name_columns(read, names, options):
    assert list(read("a.csv", f"{names}\n1,2.5,3,4\n", **options)[0]) == names.split(",")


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
        ("a.csv", "Sales,\n,\nid,text\n1,a\n", "skip_rows"),
        ("a.csv", "Who,,What,\nid,name,price,day\n1,a,2,3\n", "skip_rows"),
        ("a.csv", "a,a\n1,2\n", "2 columns are called 'a'"),
        ("a.csv", "a;b\n1;1,234\n", "decimal="),
        ("a.csv", CSV.encode("cp1252"), "line 2: the text is not utf-8"),
        ("a.csv", gzip.compress(CSV.encode())[:-9], "cut short"),
        ("a.csv", pa.compress(CSV.encode(), "lz4", asbytes=True)[:-9], "cut short"),
        ("a.csv", "", "is empty"),
        ("a.jsonl", '{"a": 1}\n\n{"a": 2,}\n', "line 3 is not valid JSON"),
        ("a.jsonl", '{"a": 1}\n[1]\n', "line 2 holds a list"),
        ("a.json", '[\n{"a": 1}\n]', r"line 1 is not valid JSON.*jq -c '.\[\]'"),
        ("a.jsonl", '{"a": Infinity}\n{"a": true}\n', "line 2 has True in 'a'.*mixes booleans"),
        ("a.jsonl", '{"a": 1}\n{"a": "x"}\n', "line 2"),
        ("a.jsonl", '{"a": 0.5}\n{"a": 9007199254740993}\n', "line 2 has 9007199254740993"),
        ("a.jsonl", '{"a": {"b": [0.5]}}\n{"a": {"b": [true]}}\n', "line 2.*mixes booleans"),
        ("a.csv", CSV.encode("utf-32"), "NUL characters.*encoding="),
        ("a.csv", CSV.encode("utf-16-le"), "NUL characters.*encoding="),
        ("a.csv", CSV.encode("utf-16")[:-1], "cut short"),
        ("a.csv", 'a,b\n1,"He said "no" twice"\n', "line 2: a quote.*quoting="),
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
    "utf-16": ('{"text": "é"}\n'.encode("utf-16"), ["é"], {}),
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
    with pytest.raises(rf.DataError, match=r"line 2 has 0.5 in 'a'.*'string'"):
        read("a.jsonl", content)
    rows = read("a.jsonl", content, types={"a": "string"})
    assert [row["a"] for row in rows] == ["n/a", "0.5", '{"b": [true]}', None]


def test_json_lines_are_known_by_their_content(read):
    assert read("export", '{"a": 1}\n') == [{"a": 1}]


def test_given_types_of_json(read):
    content = '{"id": 18446744073709551615, "at": {"t": "2024-01-02 03:04:05"}, "big": 1152921504606846977, '
    content += '"price": 12345678901234567.89}\n{"price": 1}'
    at = pa.struct({"t": pa.timestamp("ms")})
    types = {"id": "uint64", "at": at, "big": "float64", "price": pa.decimal128(20, 2)}
    row, _ = read("a.jsonl", content, types=types)
    assert list(row.values()) == [2**64 - 1, {"t": datetime(2024, 1, 2, 3, 4, 5)}, 2.0**60, Decimal(content[-34:-14])]


@pytest.mark.parametrize("memory", [500, "1GiB"])
@pytest.mark.parametrize(("first", "large"), [(0.5, 2**53 + 1), (1, 2**64 - 1), (1, 10**30)])
def test_nested_integers_are_never_rounded(read, first, large, memory):
    lines = [json.dumps({"meta": {"ids": [value]}}) for value in [first] * 5 + [large]]
    with pytest.raises(rf.DataError, match="line 6.*'meta'.*'string'"):
        read("a.jsonl", "\n".join(lines), memory=memory)
    rows = read("a.jsonl", "\n".join(lines), types={"meta": "string"}, overwrite=True)
    assert json.loads(rows[-1]["meta"]) == {"ids": [large]}


@pytest.mark.parametrize("memory", [500, "1GiB"])
def test_objects_that_are_always_empty_are_null(read, memory):
    records = [{"a": {}, "b": {"c": {}, "d": [{}]}, "e": {}}] * 3 + [{"a": {}, "e": {"f": 1}}]
    rows = read("a.jsonl", "\n".join(map(json.dumps, records)), memory=memory)
    assert rows[0] == {"a": None, "b": {"c": None, "d": [None]}, "e": {"f": None}}
    assert rows[3] == {"a": None, "b": None, "e": {"f": 1}}


def test_data_in_another_format_is_not_left_out(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_text('{"text": "a"}')
    (tmp_path / "in/stats.json").write_text('{"rows": 1}')
    assert reshard(tmp_path / "in", tmp_path / "one").totals == {"rows": 1}
    pq.write_table(pa.table({"text": ["b"]}), tmp_path / "in/b.parquet")
    with pytest.raises(rf.DataError, match="mixes formats"):
        reshard(tmp_path / "in", tmp_path / "two")


@pytest.mark.parametrize("job", [reshard, tokenize])
def test_a_line_beyond_the_limit_is_refused_before_it_is_read(tmp_path, monkeypatch, job):
    monkeypatch.setattr(blocks, "MAX_RECORD_BYTES", 5 << 20)
    # The file is cut short, which a reader that went on to the line's end would report instead.
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}\n{"text": "' + b"a" * (16 << 20), 1)[:-99])
    with pytest.raises(rf.DataError, match="line 2: the record is longer than 5"):
        job(tmp_path / "a.jsonl.gz", tmp_path / "out")
