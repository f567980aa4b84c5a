import inspect
import itertools

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import loader, rows_of, write

import rowfeed as rf

ROWS = 6000
GIANT = {"use_dictionary": False, "data_page_size": 1 << 30}
# Older versions of PyArrow do not limit a page's rows.
if "max_rows_per_page" in inspect.signature(pq.write_table).parameters:
    GIANT["max_rows_per_page"] = 1 << 30


def lists(nulls):
    rng = np.random.default_rng(0)
    edges = np.cumsum([0, *rng.integers(0, 400, ROWS)], dtype=np.int32)
    values = pa.array(rng.zipf(1.3, edges[-1]) % 5000, mask=rng.random(edges[-1]) < 0.1 * nulls)
    rows = pa.array(np.arange(ROWS), mask=rng.random(ROWS) < 0.1 * nulls)
    return pa.table({"x": pa.ListArray.from_arrays(edges, values).take(rows)})


def write_giant(path, table, writer):
    if writer != "duckdb":
        return write(path, table, data_page_version=writer, **GIANT)
    with duckdb.connect() as connection:
        connection.register("source", table)
        connection.execute("COPY source TO ? (DICTIONARY_SIZE_LIMIT 0)", [str(path)])
    return path


def read(path, spec, **options):
    batches, found = loader(path, 500, columns={"x": spec, "row": rf.RowIndex()}, shuffle=True, **options), {}
    for batch in batches:
        found |= zip(batch["row"].tolist(), rows_of(batch, "x"), strict=True)
    assert batches.stats()["decoders"]["x"]["pyarrow"] == 0
    return found, batches.stats()


@pytest.mark.parametrize("nulls", [False, True])
@pytest.mark.parametrize("writer", ["duckdb", "1.0", "2.0"])
def test_slices_of_a_giant_page_are_right_and_do_not_read_it_again(tmp_path, monkeypatch, writer, nulls):
    monkeypatch.setattr("rowfeed._engine.lane._WORTH_FILLING", 0)  # so that each slice is a window, as large ones are
    path = write_giant(tmp_path / "a.parquet", table := lists(nulls), writer)
    spec, expected = rf.Ragged("x", mask=True, row_mask=True), dict(enumerate(table["x"].to_pylist()))
    found, stats = read(path, spec, window_rows=ROWS // 12)
    assert found == expected
    # Each of the twelve slices reads the levels again, and those are large where there are nulls.
    assert nulls or stats["bytes_read"] < 5 * path.stat().st_size
    assert read(path, spec, rank=2, world_size=3)[0] == {row: expected[row] for row in range(ROWS * 2 // 3, ROWS)}


def texts(nested, nulls):
    """About 4 MB of strings: empty, short, and longer than a block of snappy."""
    rng = np.random.default_rng(0)
    sizes = rng.choice([0, 5, 300, 2000, 100_000], ROWS * 2, p=[0.1, 0.5, 0.3, 0.099, 0.001])
    values = pa.array([rng.bytes(size // 2).hex() for size in sizes], mask=rng.random(len(sizes)) < 0.1 * nulls)
    if nested:
        edges = np.sort([0, len(values), *rng.integers(len(values), size=ROWS - 1)])
        values = pa.ListArray.from_arrays(edges, pa.StructArray.from_arrays([values], ["content"]))
    return pa.table({"x": values})


def read_objects(source, **options):
    batches = loader(source, 500, columns={"x": "x", "row": rf.RowIndex()}, shuffle=True, **options)
    found = {row: value for batch in batches for row, value in zip(batch["row"].tolist(), batch["x"], strict=True)}
    return found, batches.stats()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("writer", "nulls"), [("duckdb", False), ("duckdb", True), ("1.0", True), ("2.0", True)])
def test_slices_of_a_giant_page_of_text(tmp_path, monkeypatch, writer, nulls, nested):
    monkeypatch.setattr("rowfeed._engine.lane._WORTH_FILLING", 0)
    path = write_giant(tmp_path / "a.parquet", table := texts(nested, nulls), writer)
    expected = dict(enumerate(table["x"].to_pylist()))
    found, stats = read_objects(path, window_rows=len(table) // 12)
    assert found == expected
    assert {name for name, counts in stats["decoders"].items() if counts["pyarrow"]} == {"RowIndex()"}
    assert stats["bytes_read"] < 4 * path.stat().st_size
    last_third = range(len(table) * 2 // 3, len(table))
    assert read_objects(path, rank=2, world_size=3)[0] == {row: expected[row] for row in last_third}
    halves = [read_objects(half, window_rows=1000)[0] for half in rf.ParquetDataset(path).split(0.5)]
    assert halves[0] | halves[1] == expected


@pytest.mark.parametrize(
    ("encoding", "codec", "has_checksum"),
    [
        *itertools.product(["DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"], ["none", "snappy", "zstd"], [False]),
        ("PLAIN", "zstd", False),
        ("PLAIN", "zstd", True),
        ("PLAIN", "snappy", True),
    ],
)
def test_a_page_as_large_as_memory_is_read_about_once(tmp_path, encoding, codec, has_checksum):
    letters = np.random.default_rng(0).integers(ord("a"), ord("z"), 400_000 * 40, np.uint8)
    values = pa.array(letters.view("S40"))
    options = {"column_encoding": encoding, "compression": codec, "write_page_checksum": has_checksum}
    path = write(tmp_path / "a.parquet", {"x": values}, **options, **GIANT)
    # Threads would read ahead into the next epoch.
    batches = loader(path, 1000, output="arrow", memory="16MiB", threads=0)
    assert pa.chunked_array(batch["x"] for batch in batches).cast(values.type) == pa.chunked_array([values])
    assert batches.stats()["decoders"]["x"]["pyarrow"] == 0
    # A checksum is verified before the first value is used.
    assert batches.stats()["bytes_read"] < (1.5 + has_checksum) * path.stat().st_size


@pytest.mark.parametrize("codec", ["snappy", "none"])
def test_scalars(tmp_path, codec):
    values = pa.array(np.arange(400_000) // 3, mask=np.arange(400_000) % 7 == 0)
    path = write(tmp_path / "a.parquet", {"x": values}, compression=codec, **GIANT)
    found, _ = read(path, rf.Column("x", mask=True), window_rows=90_000)
    assert found == dict(enumerate(values.to_pylist()))


@pytest.mark.parametrize("is_text", [False, True])
def test_snappy_that_is_not_in_blocks_is_read_whole(tmp_path, is_text):
    rng = np.random.default_rng(0)
    values = pa.array([rng.bytes(100_000) for _ in range(30)] if is_text else rng.integers(1 << 62, size=300_000))
    schema = pa.schema([pa.field("x", values.type, nullable=False)])
    path = write(tmp_path / "a.parquet", pa.table({"x": values}, schema), data_page_version="1.0", **GIANT)
    # Each block is one literal of 65,536 bytes. Make two literals of the first three.
    data, literal = bytearray(path.read_bytes()), b"\xf4\xff\xff"
    first = data.index(literal + ((100_000).to_bytes(4, "little") if is_text else values.buffers()[1][:8]))
    block = data[first + 3 : first + 3 + 65_536] + data[first + 6 + 65_536 : first + 6 + 2 * 65_536]
    third = data.index(literal, first + 6 + 2 * 65_536)
    block += data[third + 3 : third + 3 + 65_536]
    # Three tags of three bytes become one of four and one of five.
    joined = b"\xf8" + (70_000 - 1).to_bytes(3, "little") + block[:70_000]
    joined += b"\xfc" + (len(block) - 70_000 - 1).to_bytes(4, "little") + block[70_000:]
    data[first : first + len(joined)] = joined
    path.write_bytes(data)
    found = read_objects(path, rank=0, world_size=2) if is_text else read(path, "x", window_rows=100_000)
    assert found[0] == dict(enumerate(values.to_pylist()[: 15 if is_text else None]))


@pytest.mark.parametrize(("is_text", "codec"), [(False, "snappy"), (True, "snappy"), (True, "none")])
def test_damage_gives_values_or_a_data_error(tmp_path, is_text, codec):
    table = texts(nested=True, nulls=True) if is_text else lists(nulls=False)[:2000]
    path = write(tmp_path / "a.parquet", table, data_page_version="1.0", compression=codec, **GIANT)
    columns = ["x"] if is_text else [rf.Ragged("x", mask=True)]
    data, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(cases := 60 if is_text else 150):
        at = int(rng.integers(4, rng.choice([60, 9000, len(data) - 2000])))
        path.write_bytes(data[:at] + rng.bytes(3) + data[at + 3 :])
        try:
            list(loader(path, 500, columns=columns, shuffle=True, window_rows=700, threads=0))
        except rf.DataError:
            refused += 1
    assert 5 < refused < cases
