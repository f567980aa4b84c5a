"""Every kind of source gives its documents, in order."""

import bz2
import codecs
import gzip
import json
import lzma

import cramjam
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import write
from text_support import documents, expected, read_ids, read_table, tokenize, write_jsonl

import rowfeed as rf

pytestmark = pytest.mark.usefixtures("small_parts")
TEXTS = [*documents(150), "long " * 3000, "", *documents(20, seed=1)]


def ids_of(source, tmp_path, **options):
    tokenize(source, tmp_path / "out", **{"backend": "tokenizers", "overwrite": True, **options})
    return read_ids(tmp_path / "out")


def zstd(data):
    return bytes(cramjam.zstd.compress(data))


FORMS = {
    "plain": bytes,
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "a bom on each line": lambda data: data.replace(b"\n", b"\n" + codecs.BOM_UTF8),
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n\n"),
    "spaces": lambda data: data.replace(b"\n", b" \n \t\r\n "),
    "no last newline": bytes.rstrip,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "gzip": gzip.compress,
    "gzip members": lambda data: gzip.compress(data[:999]) + gzip.compress(data[999:]),
    "zstd frames": lambda data: zstd(data[:999]) + zstd(data[999:]),
    "zstd, bom and crlf": lambda data: zstd(codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n")),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
}


@pytest.mark.parametrize("form", FORMS)
def test_json_lines_however_they_were_saved(tmp_path, form):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    path.write_bytes(FORMS[form](path.read_bytes()))
    assert ids_of(path, tmp_path) == expected(TEXTS)


@pytest.mark.parametrize("width", [97, 98, 99, 100, 101])
def test_lines_that_end_on_and_beside_a_parts_edge(tmp_path, width):
    texts = [f"{number:0{width}}" for number in range(200)]
    (tmp_path / "a.txt").write_text("\n".join(texts))
    assert ids_of(tmp_path / "a.txt", tmp_path, lines=True) == expected(texts)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "is not valid JSON: Unterminated string starting at column 10"),
        (b'{"text": "a"}, {"text": "b"}', "is not valid JSON: Extra data"),
        (b'{"text":\n"a"}', "is not valid JSON"),
        (b'{"Text": "a"}', "has no column 'text', only Text. Did you mean 'Text'"),
        (b'{"text": 5}', "has a value of type int"),
        (b'["a"]', "holds a list"),
        (b"null", "holds null"),
        (b'{"text": "caf\xe9"}', "is not valid UTF-8: it has the byte 0xE9 at 3, after 'caf'"),
        (b'{"text": "\\ud83d"}', "is not valid UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, compress, line, message):
    good = b'{"text": "the weather is fine, and we sing"}\n\n'
    (tmp_path / "a.jsonl").write_bytes(compress(good * 200 + line + b"\n" + good * 5))
    with pytest.raises(rf.DataError, match=rf"a\.jsonl, line 401 {message}"):
        ids_of(tmp_path / "a.jsonl", tmp_path)


@pytest.mark.parametrize("compress", [gzip.compress, zstd, lzma.compress, bz2.compress])
def test_a_compressed_file_that_is_cut_short_or_damaged(tmp_path, compress):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    whole = compress(path.read_bytes())
    for data in (whole[:-20], whole[:12] + b"\xff" * 50 + whole[62:]):
        path.write_bytes(data)
        with pytest.raises(rf.DataError, match=r"a\.jsonl is damaged or cut short"):
            ids_of(path, tmp_path)


def test_nulls_and_invalid_text_in_every_source(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": null}\n{"text": ""}\n{"text": "a\xe9"}\n{"text": "\\ud83db"}')
    parquet = write(tmp_path / "a.parquet", {"text": [None, b"", b"a\xe9", b"\xffb"]})
    for source, place in [
        (tmp_path / "a.jsonl", "line 3"),
        (parquet, "row 2"),
        ([None, "", b"a\xe9", "\ud83db"], "Item 2"),
    ]:
        with pytest.raises(rf.DataError, match=f"{place} is not valid UTF-8.*invalid_utf8='replace'"):
            ids_of(source, tmp_path)
        totals = tokenize(source, tmp_path / "out", invalid_utf8="replace").totals
        assert read_ids(tmp_path / "out") == expected(["", "", "a\ufffd", "\ufffdb"])
        assert (totals["documents"], totals["nulls"], totals["repaired"]) == (4, 1, 2)


@pytest.mark.parametrize("group_rows", [3, 20, 1000])
@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())])
def test_parquet(tmp_path, group_rows, kind):
    for name, texts in (("2", TEXTS[:140]), ("5", []), ("10", TEXTS[140:])):
        write(tmp_path / f"in/{name}.parquet", {"body": pa.array(texts, kind)}, row_group_size=group_rows)
    (tmp_path / "in/README.md").write_text("About the data")
    assert ids_of(tmp_path / "in", tmp_path, column="body") == expected(TEXTS)
    assert len(list((tmp_path / "out").glob("*.bin"))) > 2


def test_parquet_with_partitions_structs_and_other_schemas(tmp_path):
    write(tmp_path / "in/lang=de/a.parquet", {"doc": [{"text": text} for text in TEXTS], "n": [1] * len(TEXTS)})
    write(tmp_path / "in/lang=en/a.parquet", {"doc": [{"text": "the"}]})
    found = ids_of(tmp_path / "in", tmp_path, column="doc.text", format="parquet", keep=["lang", "n"])
    assert found == expected([*TEXTS, "the"])
    assert read_table(tmp_path / "out").drop_columns("input_ids")[-2:].to_pydict() == {
        "lang": ["de", "en"],
        "n": [1, None],
    }


def test_a_filtered_dataset(tmp_path):
    path = write(tmp_path / "a.parquet", {"text": TEXTS, "id": range(len(TEXTS))}, row_group_size=50)
    dataset = rf.ParquetDataset(path, where=pc.field("id") >= 70)
    assert ids_of(dataset, tmp_path) == expected(TEXTS[70:])


def test_deleted_rows_of_a_delta_table_stay_out(tmp_path):
    from deltalake import write_deltalake

    for text in ("old", "new"):
        write_deltalake(tmp_path / "in", pa.table({"text": [text]}), mode="overwrite")
    assert ids_of(tmp_path / "in", tmp_path) == expected(["new"])


def test_wrong_parquet(tmp_path):
    path = write(tmp_path / "a.parquet", {"texts": ["a"], "n": [1]})
    with pytest.raises(rf.DataError, match=r"no column 'text'.*Did you mean 'texts'.*column="):
        ids_of(path, tmp_path)
    with pytest.raises(rf.DataError, match="holds int64, not text"):
        ids_of(path, tmp_path, column="n")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(rf.DataError, match=r"a\.parquet is cut short"):
        ids_of(path, tmp_path)


def test_text_files(tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    files = {"1.txt": b"\xef\xbb\xbfone\r\n\r\ntwo\r\n", "2.txt": b"", "10.txt.gz": gzip.compress(b"ten")}
    for name, data in {**files, "sub/a.txt": "é\n".encode("utf-16")}.items():
        (tmp_path / "in" / name).write_bytes(data)
    assert ids_of(tmp_path / "in", tmp_path) == expected(["one\r\n\r\ntwo\r\n", "", "ten", "é\n"])
    ids_of(tmp_path / "in", tmp_path, lines=True, format="parquet", keep=["path", "text"])
    assert read_table(tmp_path / "out").to_pydict() == {
        "path": ["1.txt", "1.txt", "10.txt.gz", "sub/a.txt"],
        "text": ["one", "two", "ten", "é"],
        "input_ids": expected(["one", "two", "ten", "é"]),
    }


def test_which_files_of_a_folder_are_read(tmp_path):
    write_jsonl(tmp_path / "in/no-suffix", ["a"])
    write_jsonl(tmp_path / "in/z.jsonl", ["b"])
    (tmp_path / "in/stats.json").write_text("{}")
    with pytest.warns(rf.RowfeedWarning, match=r"Only the JSON Lines files.*1 other.*stats\.json"):
        assert ids_of(tmp_path / "in", tmp_path) == expected(["a", "b"])
    (tmp_path / "in/notes.txt").write_text("c")
    (tmp_path / "in/table.csv").write_text("text\nd")
    with pytest.raises(rf.DataError, match=r"also 2 other.*notes\.txt.*pattern"):
        ids_of(tmp_path / "in", tmp_path)
    assert ids_of(tmp_path / "in/*.txt", tmp_path) == expected(["c"])
    with pytest.raises(rf.DataError, match="not Parquet, JSON Lines or text"):
        ids_of(tmp_path / "in/table.csv", tmp_path)
    with pytest.raises(ValueError, match="is JSON Lines, but"):
        ids_of([tmp_path / "in/z.jsonl", tmp_path / "in/notes.txt"], tmp_path)


def test_a_list_of_strings_is_paths_or_documents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_jsonl(tmp_path / "in/a.jsonl", ["a"])
    assert ids_of([str(path), "in", "in/*"], tmp_path) == expected(["a"] * 3)
    assert ids_of(path.parent.glob("*"), tmp_path) == expected(["a"])
    for texts in (["in", "the", "."], ["http://example.com"], ["Open the file notes.txt"], [""], ["."], []):
        assert ids_of(texts, tmp_path) == expected(texts)
    for paths in ([str(path), "gone"], ["gone.jsonl"]):
        with pytest.raises(FileNotFoundError, match="gone"):
            ids_of(paths, tmp_path)


class MapStyle:
    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, index):
        return {"text": TEXTS[index % len(TEXTS)], "other": object()}


def one_dict_filled_again():
    item = {}
    for item["text"] in TEXTS:
        yield item


@pytest.mark.parametrize(
    "make",
    [
        lambda: TEXTS,
        lambda: iter(TEXTS),
        one_dict_filled_again,
        MapStyle,
        lambda: pa.array(TEXTS),
        lambda: pa.table({"text": TEXTS}),
        lambda: pa.table({"text": TEXTS}).to_reader(),
        lambda: pa.table({"text": TEXTS}).to_pandas(),
        lambda: pa.table({"text": TEXTS}).to_pandas()["text"],
        lambda: {"text": TEXTS},
    ],
)
def test_iterables(tmp_path, make):
    assert ids_of(make(), tmp_path) == expected(TEXTS)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ({"train": pa.table({"text": ["a"]})}, TypeError, "Pass one of its values: it has train"),
        ({"a"}, TypeError, "order changes"),
        (5, TypeError, "source must be"),
        (["a", ["b"]], rf.DataError, "Item 1 has a value of type list"),
        ([{"body": "a"}], rf.DataError, "Item 0 has no column 'text', only body"),
    ],
)
def test_wrong_sources_leave_nothing_behind(tmp_path, source, error, message):
    with pytest.raises(error, match=message):
        ids_of(source, tmp_path)
    assert not (tmp_path / "out").exists()


def test_kept_columns_have_one_type_in_all_parts(tmp_path):
    rows = [
        {"text": text, "n": row, "day": "2020-01-02", "note": None, "meta": {"a": [row]}}
        for row, text in enumerate(TEXTS)
    ]
    rows[-1]["note"] = "late"
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for source in (rows, tmp_path / "a.jsonl", write(tmp_path / "a.parquet", pa.Table.from_pylist(rows))):
        assert ids_of(source, tmp_path, format="parquet", keep=list(rows[0])) == expected(TEXTS)
        assert read_table(tmp_path / "out").drop_columns("input_ids").to_pylist() == rows


@pytest.mark.parametrize(
    ("early", "late", "kind"),
    [(1, 0.5, pa.float64()), ({"a": 1}, {"a": 1, "b": 2}, pa.struct({"a": pa.int8(), "b": pa.int8()}))],
)
def test_a_later_value_that_does_not_fit_is_never_changed(tmp_path, early, late, kind):
    rows = [{"text": "a", "x": late if row == 300 else early} for row in range(310)]
    with pytest.raises(rf.DataError, match=r"Item 300 has a value in 'x' that does not fit.*Schema"):
        ids_of(rows, tmp_path, format="parquet", keep="x")
    ids_of(rows, tmp_path, format="parquet", keep=pa.schema({"x": kind}))
    assert read_table(tmp_path / "out")["x"][300].as_py() == late


@pytest.mark.parametrize("lines", [False, True])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_text_in_another_encoding(tmp_path, encoding, lines):
    texts = [f"café № {number}".replace("№", "€") for number in range(900)]
    (tmp_path / "a.txt").write_bytes("\n".join(texts).encode(encoding))
    found = ids_of(tmp_path / "a.txt", tmp_path, encoding=encoding, lines=lines)
    assert found == expected(texts if lines else ["\n".join(texts)])
    with pytest.raises(rf.JobError, match="encoding"):
        tokenize(tmp_path / "a.txt", tmp_path / "out", encoding="latin-1", lines=lines)


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.txt", b""), ("a.jsonl", b"\xef\xbb\xbf\r\n"), ("a.jsonl.gz", gzip.compress(b"", mtime=0)), ("a.parquet", b"")],
)
def test_files_with_no_documents_are_no_complete_job(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    if name == "a.parquet":
        pq.write_table(pa.table({"text": pa.array([], pa.string())}), tmp_path / name)
    with pytest.raises(rf.DataError, match="is empty"):
        ids_of(tmp_path / name, tmp_path)
    assert not (tmp_path / "out").exists()


def test_a_kept_object_may_be_always_empty(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "meta": {}}\n')
    ids_of(tmp_path / "a.jsonl", tmp_path, format="parquet", keep=["meta"])
    assert read_table(tmp_path / "out")["meta"].to_pylist() == [None]
