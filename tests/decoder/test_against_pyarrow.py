"""The direct decoder and PyArrow give the same values. `make test` also runs these with bounds checks."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from random_files import CODECS, pick, random_file
from support import loader, rows_of, write

import rowfeed as rf
from rowfeed._parquet import codecs

# Random files have long runs of one value.


def as_numbers(array):
    kind = array.type
    if isinstance(kind, pa.ListType | pa.LargeListType) and pa.types.is_temporal(kind.value_type):
        return array.cast(pa.list_(pa.type_for_alias(f"int{kind.value_type.bit_width}")))
    return array.cast(pa.type_for_alias(f"int{kind.bit_width}")) if pa.types.is_temporal(kind) else array


def nan_as_null(value):
    """A mask is false for NaN too."""
    if isinstance(value, list):
        return list(map(nan_as_null, value))
    return None if value != value else value


def assert_reads_as_pyarrow(path, decoder, batch_size=100, world_size=1, **options):
    """Returns the reasons that the loader gives for leaving the direct decoder."""
    table = pq.read_table(path)
    columns = {
        field.name: rf.Ragged(field.name, mask=True, row_mask=True)
        if isinstance(field.type, pa.ListType | pa.LargeListType)
        else rf.Column(field.name, mask=True)
        for field in table.schema
    }
    found, order, reasons = {name: [] for name in columns}, [], set()
    for rank in range(world_size):
        ranks = {"rank": rank, "world_size": world_size}
        batches = loader(path, batch_size, columns=columns | {"row": rf.RowIndex()}, **ranks, **options)
        for batch in batches:
            order += batch["row"].tolist()
            for name in columns:
                found[name] += rows_of(batch, name)
        for name in columns:
            counts = batches.stats()["decoders"][name]
            assert {which for which in ("direct", "pyarrow") if counts[which]} == {decoder}, (name, counts)
            reasons.update(counts["reasons"])
    assert sorted(order) == list(range(len(table)))
    for name in columns:
        assert found[name] == nan_as_null(as_numbers(table[name]).take(order).to_pylist()), name
    return reasons


@pytest.mark.parametrize("seed", range(150))
def test_both_decoders_give_pyarrows_values(tmp_path, monkeypatch, seed):
    path = random_file(tmp_path / "data.parquet", seed)
    rng = np.random.default_rng([seed, 1])
    rows = pq.read_metadata(path).num_rows
    options = {
        "shuffle": bool(rng.random() < 0.7),
        "window_rows": pick(rng, [None, 90]),
        "world_size": pick(rng, [1, 3]) if rows > 3 else 1,
        # This small a budget cuts row groups in the middle of pages.
        "memory": pick(rng, ["1GiB", "2MiB"]),
        "threads": pick(rng, [0, 2]),
    }
    assert_reads_as_pyarrow(path, "direct", **options)
    monkeypatch.setattr(codecs, "DIRECT", ())
    assert_reads_as_pyarrow(path, "pyarrow", **options)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("codec", CODECS)
def test_large_pages_are_entered_in_the_middle(tmp_path, codec, version):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 12, 12_000)
    elements = pa.array(rng.zipf(1.3, lengths.sum()) % 50_000, mask=rng.random(lengths.sum()) < 0.1)
    columns = {
        "list": pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()].astype("int32"), elements),
        "number": pa.array(rng.random(12_000), mask=lengths == 3),
        "text": [str(number) * 3 for number in rng.integers(0, 4000, 12_000)],
    }
    options = {"compression": codec, "data_page_version": version, "dictionary_pagesize_limit": 20_000}
    path = write(tmp_path / "data.parquet", columns, data_page_size=100_000, **options)
    assert_reads_as_pyarrow(path, "direct", batch_size=1000, world_size=5, shuffle=True, window_rows=1000)


@pytest.mark.parametrize("bits", [*range(1, 19)])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_dictionary_indices_of_every_width(tmp_path, bits, dtype):
    values = np.random.default_rng(bits).permutation(np.arange(300 + (1 << bits)) % (1 << bits)).astype(dtype)
    path = write(tmp_path / "data.parquet", {"x": values}, dictionary_pagesize_limit=1 << 24)
    assert np.array_equal(np.concatenate([batch["x"] for batch in loader(path, 1 << 16)]), values)


@pytest.mark.parametrize(
    ("values", "options", "reason"),
    [
        ([1, None, 3], {"compression": "brotli"}, "brotli compression"),
        ([[1], None, [], [None, 4]], {"compression": "brotli"}, "brotli compression"),
    ],
)
def test_anything_else_falls_back_and_says_why(tmp_path, values, options, reason):
    path = write(tmp_path / "data.parquet", {"x": values}, **options)
    assert assert_reads_as_pyarrow(path, "pyarrow") == {reason}


def test_each_chunk_takes_its_own_decoder(tmp_path):
    write(tmp_path / "1.parquet", {"a": [1, 2], "b": [3, 4]}, compression={"a": "brotli", "b": "zstd"})
    write(tmp_path / "2.parquet", {"a": [5], "b": [6]})
    batches = loader(tmp_path, 8, columns={"x": rf.Stack("*")})
    assert [batch["x"].tolist() for batch in batches] == [[[1, 3], [2, 4], [5, 6]]]
    assert batches.stats()["decoders"] == {
        "a": {"direct": 1, "pyarrow": 1, "reasons": ["brotli compression"]},
        "b": {"direct": 2, "pyarrow": 0, "reasons": []},
    }


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("writer", ["polars", "duckdb"])
def test_other_writers(tmp_path, writer, seed):
    import duckdb
    import polars

    table = pq.read_table(random_file(tmp_path / "source.parquet", seed, columns=12))
    ordinary = ("int", "uint", "float", "double", "bool", "string")
    table = table.select(
        [f.name for f in table.schema if str(getattr(f.type, "value_type", f.type)).startswith(ordinary)]
    )
    path, codec = tmp_path / "data.parquet", ["zstd", "snappy", "gzip"][seed % 3]
    if writer == "polars":
        polars.from_arrow(table).write_parquet(path, compression=codec, data_page_size=500)
    else:
        with duckdb.connect() as connection:
            connection.from_arrow(table).write_parquet(str(path), compression=codec)
    assert_reads_as_pyarrow(path, "direct", shuffle=True, window_rows=200)


def test_empty_pages_are_passed_over(tmp_path):
    """PyArrow writes such pages at this page size, and its own reader then loses rows."""
    rows = [[1, 2, 3], [], [4], [5, 6]]
    path = write(tmp_path / "data.parquet", {"x": rows}, data_page_size=1, write_batch_size=5, row_group_size=1)
    assert [row for batch in loader(path, 3) for row in rows_of(batch, "x")] == rows


@pytest.mark.parametrize("bits", [0, 1, 7, 31, 32, 57, 58, 63, 64])
def test_deltas_of_every_width(tmp_path, bits):
    steps = np.random.default_rng(bits).integers(0, 1 << bits, 1000, dtype="uint64").cumsum()
    columns = {"long": steps.view("int64"), "short": steps.astype("uint32")}
    path = write(tmp_path / "data.parquet", columns, column_encoding="DELTA_BINARY_PACKED", use_dictionary=False)
    assert_reads_as_pyarrow(path, "direct", world_size=3)


@pytest.mark.parametrize("seed", range(20))
def test_both_decoders_give_the_same_category_ids(tmp_path, monkeypatch, seed):
    path = random_file(tmp_path / "data.parquet", seed, columns=12, use_dictionary=seed % 3 > 0, column_encoding=None)
    columns = {}
    for name, array in zip(pq.read_schema(path).names, pq.read_table(path).columns, strict=True):
        values = pc.list_flatten(array) if pa.types.is_list(array.type) else array
        if pa.types.is_integer(values.type) or values.type in (pa.string(), pa.binary()):
            half = values.drop_null().unique()[::2]
            columns[name] = rf.Category(name, vocabulary=half if seed % 4 else None, buckets=None if seed % 2 else 99)

    def read(decoder):
        options = {"columns": columns, "shuffle": True, "rank": 1, "world_size": 2, "tail": "pad"}
        batches = loader(path, 100, **options)
        found = [{key: values.tolist() for key, values in batch.items()} for batch in batches]
        other = "pyarrow" if decoder == "direct" else "direct"
        assert not any(counts[other] for counts in batches.stats()["decoders"].values())
        return found

    direct = read("direct")
    monkeypatch.setattr(codecs, "DIRECT", ())
    assert direct == read("pyarrow")
