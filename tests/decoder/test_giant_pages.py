import duckdb
import numpy as np
import pyarrow as pa
import pytest
from support import loader, rows_of, write

import rowfeed as rf

ROWS = 6000
GIANT = {"use_dictionary": False, "data_page_size": 1 << 30, "max_rows_per_page": 1 << 30}


def lists(nulls):
    rng = np.random.default_rng(0)
    edges = np.cumsum([0, *rng.integers(0, 400, ROWS)], dtype=np.int32)
    values = pa.array(rng.zipf(1.3, edges[-1]) % 5000, mask=rng.random(edges[-1]) < 0.1 * nulls)
    return pa.table({"x": pa.ListArray.from_arrays(edges, values, mask=pa.array(rng.random(ROWS) < 0.1 * nulls))})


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
    table, path = lists(nulls), tmp_path / "a.parquet"
    if writer == "duckdb":
        with duckdb.connect() as connection:
            connection.register("lists", table)
            connection.execute("COPY lists TO ? (DICTIONARY_SIZE_LIMIT 0)", [str(path)])
    else:
        write(path, table, data_page_version=writer, **GIANT)
    spec, expected = rf.Ragged("x", mask=True, row_mask=True), dict(enumerate(table["x"].to_pylist()))
    found, stats = read(path, spec, window_rows=ROWS // 12)
    assert found == expected
    # Each of the twelve slices reads the levels again, and those are large where there are nulls.
    assert nulls or stats["bytes_read"] < 5 * path.stat().st_size
    assert read(path, spec, rank=2, world_size=3)[0] == {row: expected[row] for row in range(ROWS * 2 // 3, ROWS)}


def test_scalars(tmp_path):
    values = pa.array(np.arange(400_000) // 3, mask=np.arange(400_000) % 7 == 0)
    found, _ = read(
        write(tmp_path / "a.parquet", {"x": values}, **GIANT), rf.Column("x", mask=True), window_rows=90_000
    )
    assert found == dict(enumerate(values.to_pylist()))


def test_snappy_that_is_not_in_blocks_is_read_whole(tmp_path):
    values = np.random.default_rng(0).integers(1 << 62, size=300_000)
    schema = pa.schema([pa.field("x", pa.int64(), nullable=False)])
    path = write(tmp_path / "a.parquet", pa.table({"x": values}, schema), data_page_version="1.0", **GIANT)
    # Each block is one literal of 65,536 bytes. Make two literals of the first three.
    data, literal = bytearray(path.read_bytes()), b"\xf4\xff\xff"
    first = data.index(literal + values[:1].tobytes())
    block = data[first + 3 : first + 3 + 65_536] + data[first + 6 + 65_536 : first + 6 + 2 * 65_536]
    third = data.index(literal, first + 6 + 2 * 65_536)
    block += data[third + 3 : third + 3 + 65_536]
    # Three tags of three bytes become one of four and one of five.
    joined = b"\xf8" + (70_000 - 1).to_bytes(3, "little") + block[:70_000]
    joined += b"\xfc" + (len(block) - 70_000 - 1).to_bytes(4, "little") + block[70_000:]
    data[first : first + len(joined)] = joined
    path.write_bytes(data)
    assert read(path, "x", window_rows=100_000)[0] == dict(enumerate(values.tolist()))


def test_damage_gives_values_or_a_data_error(tmp_path):
    path = write(tmp_path / "a.parquet", lists(nulls=False)[:2000], data_page_version="1.0", **GIANT)
    data, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(150):
        at = int(rng.integers(4, rng.choice([60, 9000, len(data) - 2000])))
        path.write_bytes(data[:at] + rng.bytes(3) + data[at + 3 :])
        try:
            list(loader(path, 500, columns=[rf.Ragged("x", mask=True)], shuffle=True, window_rows=700, threads=0))
        except rf.DataError:
            refused += 1
    assert 10 < refused < 150
