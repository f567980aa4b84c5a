"""Parquet columns of tokens, with their labels."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import loader, write
from token_support import packed, rows_in, write_lists

import rowfeed as rf
from rowfeed._parquet import codecs, fallback

DOCUMENTS = [[1, 2, 3], [], [4, 5, 6, 7, 8]]
LABELS = [[-100, -100, 3], [], [-100, 5, -100, 7, 8]]


def rows_at(path, **options):
    return rows_in(loader(rf.TokenDataset(path, 4, too_long="split", **options), 3))


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({}, [[-100, -100, 3, -100], [5, -100, 7, 8]]),
        ({"shift": True}, [[-100, 3, -100, 5], [-100, 7, 8, -100]]),
        ({"labels": None}, [[-100, 2, 3, -100], [5, 6, 7, 8]]),
    ],
)
def test_loss_masks_are_kept(tmp_path, options, labels):
    path = write_lists(tmp_path / "chat.parquet", DOCUMENTS, LABELS)
    assert [row["labels"] for row in rows_at(path, **options)] == labels


@pytest.mark.parametrize("kind", [pa.list_(pa.uint32()), pa.large_list(pa.uint64()), pa.list_(pa.int16(), 3)])
def test_list_types(tmp_path, kind):
    documents = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert rows_at(write(tmp_path / "a.parquet", {"input_ids": pa.array(documents, kind)})) == packed(documents, 4)


@pytest.mark.parametrize("writer", ["pyarrow", "polars", "duckdb"])
def test_null_and_empty_lists_add_no_tokens(tmp_path, writer):
    table, path = pa.table({"input_ids": [None, *DOCUMENTS, None, []]}), tmp_path / "a.parquet"
    if writer == "pyarrow":
        pq.write_table(table, path)
    else:
        pytest.importorskip(writer).from_arrow(table).write_parquet(str(path))
    assert rows_at(path) == packed(DOCUMENTS, 4)


def test_finding_the_columns(tmp_path):
    path = write(tmp_path / "a.parquet", {"ids": DOCUMENTS, "special_tokens_mask": DOCUMENTS, "labels": [0, 1, 0]})
    assert rows_at(path) == packed(DOCUMENTS, 4)
    path = write(tmp_path / "b.parquet", {"ids": DOCUMENTS, "targets": LABELS, "text": list("abc")})
    assert rows_at(path, column="ids", labels="targets") == packed(DOCUMENTS, 4, labels=LABELS)
    with pytest.raises(ValueError, match=r"Choose one of \['ids', 'targets'\]"):
        rows_at(path)
    with pytest.raises(ValueError, match="Did you mean 'targets'"):
        rows_at(path, column="ids", labels="target")
    with pytest.raises(ValueError, match=r"rowfeed\.tokenize"):
        rows_at(path, column="text")
    with pytest.raises(ValueError, match=r"rowfeed\.tokenize"):
        rows_at(write(tmp_path / "c.parquet", {"text": ["raw"]}))


@pytest.mark.parametrize(
    ("documents", "labels", "dtype", "message"),
    [
        ([[1, 2], [3, None, 4]], [[1, 2], [3, 4, 5]], "int32", "row 1, column 'input_ids': the list holds a null"),
        ([[1, 2], [3, 4]], [[1, 2], [None, 4]], "int32", "row 1, column 'labels': the list holds a null"),
        ([[1, 2], [3, 4]], [[1, 2], [3]], "int32", "row 1, column 'labels': it has 1 labels for 2 tokens"),
        ([[1, 2], [3, 4]], [None, [3, 4]], "int32", "row 0, column 'labels': it has 0 labels for 2 tokens"),
        ([[1, 2], [3, 1 << 63]], [[1, 2], [3, 4]], "uint64", "row 1, column 'input_ids': a token does not fit"),
    ],
)
def test_bad_lists_fail_at_their_place(tmp_path, documents, labels, dtype, message):
    write_lists(tmp_path / "a.parquet", DOCUMENTS, LABELS, dtype)
    write_lists(tmp_path / "b.parquet", documents, labels, dtype)
    batches = iter(loader(rf.TokenDataset(tmp_path, 4, too_long="split"), 2))
    assert rows_in([next(batches)]) == packed(DOCUMENTS, 4, labels=LABELS)
    with pytest.raises(rf.DataError, match=f"b.parquet, row group 0, {message}"):
        next(batches)


def test_a_damaged_page_names_its_file(tmp_path):
    path = write_lists(tmp_path / "a.parquet", [list(range(1000))])
    path.write_bytes(path.read_bytes()[:4] + b"\xff" * 100 + path.read_bytes()[104:])
    with pytest.raises(rf.DataError, match=r"a\.parquet, row group 0, column 'input_ids'"):
        rows_at(path)


@pytest.mark.filterwarnings("ignore:.*The floor is PyArrow's reader")
@pytest.mark.parametrize(("codec", "decoder"), [("snappy", "direct"), ("brotli", "pyarrow")])
def test_one_large_row_group_is_decoded_once_over_many_windows(tmp_path, monkeypatch, codec, decoder):
    tokens = np.arange(600_000, dtype=np.int32)
    lists = pa.ListArray.from_arrays(np.arange(0, len(tokens) + 1, 300, dtype=np.int32), tokens)
    options = {"compression": codec, "compression_level": 1 if codec == "brotli" else None, "use_dictionary": False}
    path = write(tmp_path / "a.parquet", {"input_ids": lists, "labels": lists}, data_page_size=10_000, **options)
    opened, open_cursor = [], fallback._Cursor.__init__
    monkeypatch.setattr(fallback._Cursor, "__init__", lambda *given: opened.append(given[3]) or open_cursor(*given))
    batches = list(reader := loader(rf.TokenDataset(path, 200), 10, shuffle=True, memory="2MiB", threads=1))
    ids, labels = (np.concatenate([batch[key] for batch in batches]) for key in ("input_ids", "labels"))
    assert (np.sort(ids, axis=0).ravel() == tokens).all()
    assert (labels == np.where(ids % 300, ids, -100)).all()
    # PyArrow reads the tokens once more, for their lengths. A cursor beyond the budget is closed only while it has
    # passed fewer bytes than it holds, which here is in the first window.
    assert len(opened) <= (9 if decoder == "pyarrow" else 0)
    assert reader.stats()["decoders"]["input_ids"][decoder] > 10
    assert reader.stats()["bytes_read"] < 1.5 * path.stat().st_size


@pytest.mark.parametrize("seed", range(25))
def test_both_decoders_give_the_same_rows(tmp_path, monkeypatch, seed):
    """Empty and null documents and a split leave slots in the pages that are no tokens."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(rng.choice([0, 1]), rng.choice([3, 60, 400]), 600)
    offsets, absent = np.r_[0, lengths.cumsum()].astype("int32"), pa.array((lengths == 0) & (rng.random(600) < 0.5))
    tokens = rng.integers(50_000, size=offsets[-1]).astype(rng.choice(["uint16", "int32", "uint64"]))
    columns = {"input_ids": tokens} | ({"labels": rng.integers(-100, 99, len(tokens))} if seed % 2 else {})
    lists = {name: pa.ListArray.from_arrays(offsets, values, mask=absent) for name, values in columns.items()}
    path = write(tmp_path / "a.parquet", lists, row_group_size=250, data_page_size=2000, write_statistics=seed % 5 > 0)

    def read(decoder):
        documents = rf.ParquetDataset(path).split(0.5)[0] if seed % 3 == 0 else path
        options = {"shuffle": seed % 4 > 0, "memory": "256KiB", "rank": 1, "world_size": 2, "tail": "pad"}
        batches = loader(rf.TokenDataset(documents, 7, too_long="split"), 16, threads=0, **options)
        with warnings.catch_warnings(action="ignore", category=rf.RowfeedWarning):
            found = [{key: values.tolist() for key, values in batch.items()} for batch in batches]
        assert not batches.stats()["decoders"]["input_ids"]["pyarrow" if decoder == "direct" else "direct"]
        return found

    direct = read("direct")
    monkeypatch.setattr(codecs, "DIRECT", ())
    assert direct == read("pyarrow")
