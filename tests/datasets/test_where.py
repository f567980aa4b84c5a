"""`where` selects the rows that PyArrow selects, and reads no more than it must."""

import datetime
import decimal
import functools
import json
import operator
import pickle
import random
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import ids, loader, loader_threads, one_batch, write, write_ids

import rowfeed as rf
from rowfeed._tables import selection
from rowfeed._tables.filters import long_sets

field = pc.field
NAN = float("nan")
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
# Each column's type and values, in ascending order.
VALUES = {
    "i8": (pa.int8(), [-128, -1, 0, 1, 127]),
    "i64": (pa.int64(), [-(2**63), -5, 2**53, 2**53 + 1, 2**63 - 1]),
    "u32": (pa.uint32(), [0, 7, 2**31 - 1, 2**31, 2**32 - 1]),
    "u64": (pa.uint64(), [0, 7, 2**63 - 1, 2**63, 2**64 - 1]),
    "f32": (pa.float32(), [-np.inf, -0.0, 0.0, 0.1, NAN]),
    "f64": (pa.float64(), [-2.5, NAN, 0.0, 0.1, np.inf]),
    "flag": (pa.bool_(), [False, False, True, True, True]),
    "text": (pa.string(), ["", "a", "az", "aé", "日本"]),
    "long": (pa.large_string(), ["a" * 100, "a" * 100 + "b", "a" * 5000, "z" * 70 + "é", "é" * 90]),
    "raw": (pa.binary(), [b"\0", b"\x7f", b"\x80", b"\xff", b"\xff\xff\xff"]),
    "day": (pa.date32(), [datetime.date(year, 1, 1) for year in (1960, 1970, 2000, 2020, 2030)]),
    "time": (pa.timestamp("ms", "UTC"), [-1, 0, 1, 10**12, 10**12 + 1]),
    "money": (pa.decimal128(9, 2), [decimal.Decimal(text) for text in ("-3.50", "-0.01", "0", "1.28", "2.56")]),
    "part": (pa.string(), ["a", "b", "c", "d", None]),
}


def selected(source, where, **options):
    dataset = rf.ParquetDataset(source, where=where)
    rows = ids(loader(dataset, 1000, columns=["id"], threads=0, **options))
    assert len(rows) == len(dataset)
    return rows


def ruin(path, column, groups):
    """Overwrite pages, so that reading them fails."""
    metadata, data = pq.read_metadata(path), bytearray(path.read_bytes())
    for group in groups:
        chunk = metadata.row_group(group).column(metadata.schema.names.index(column))
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        data[start : start + chunk.total_compressed_size] = b"\xff" * chunk.total_compressed_size
    path.write_bytes(data)


def random_table(rng, first_id, part):
    """Row groups of three rows from a narrow range each, so that statistics decide many."""

    def group(values):
        start = rng.randrange(len(values))
        choices = rng.choice([values[start : start + 1], values[start : start + 2], [values[start], None], [None]])
        return rng.choices(choices, k=3)

    columns = {
        name: pa.array([value for _ in range(6) for value in group(values)], kind)
        for name, (kind, values) in VALUES.items()
    }
    return pa.table(columns | {"id": np.arange(first_id, first_id + 18), "part": pa.array([part] * 18, pa.string())})


def random_filter(rng, depth):
    if depth:
        left, right = random_filter(rng, depth - 1), random_filter(rng, rng.randrange(depth))
        return rng.choice([left & right, left | right, ~left, ~(left & right), ~(left | right)])
    name, (kind, values) = rng.choice(list(VALUES.items()))
    value, compare = pa.scalar(rng.choice(values), kind), rng.choice(COMPARISONS)
    return rng.choice(
        [
            *[compare(field(name), value), compare(pc.scalar(value), field(name))] * 3,
            field(name).isin(pa.array(rng.sample([*values, None], 2), kind)),
            field(name).is_null(nan_is_null=rng.random() < 0.5),
            field(name).is_valid(),
            rng.choice([field("flag"), field("f32") == 0.1, field("u32") > -1, field("i8") < 0.5]),
            rng.choice([pc.starts_with(field("part"), "a"), field("f64").is_nan(), field("i8") < field("u32")]),
        ]
    )


@pytest.mark.parametrize("seed", range(3))
def test_random_filters_select_what_pyarrow_selects(tmp_path, seed):
    rng, tables = random.Random(seed), []
    for part in VALUES["part"][1]:
        tables.append(table := random_table(rng, 18 * len(tables), part))
        folder = tmp_path / f"part={part or '__HIVE_DEFAULT_PARTITION__'}"
        write(folder / "0.parquet", table.drop_columns("part"), row_group_size=3, write_statistics=part != "d")
    whole = pa.concat_tables(tables)
    for number in range(60):
        where = random_filter(rng, number % 3)
        assert sorted(selected(tmp_path, where)) == whole.filter(where)["id"].to_pylist(), where


def test_statistics_of_real_writers_prune_nothing_that_matches(corpus):
    for path in sorted([*corpus.glob("parquet-testing/*.parquet"), *corpus.glob("wild/*.parquet")]):
        table = pq.ParquetFile(path).read()
        kinds = (pa.types.is_integer, pa.types.is_string, pa.types.is_binary, pa.types.is_float64, pa.types.is_date32)
        for name in [each.name for each in table.schema if any(kind(each.type) for kind in kinds)][:3]:
            low, high = pc.min_max(table[name]).values()
            for where in (field(name) <= low, ~(field(name) < high), field(name).is_null()):
                expected = len(table.select([name]).filter(where))
                assert len(rf.ParquetDataset(path, where=where)) == expected, (path.name, where)


@pytest.mark.parametrize("writer", ["duckdb", "polars"])
def test_statistics_that_cut_strings_short(tmp_path, writer):
    texts = [letter * 300 + ending for letter in "aé" for ending in ("", "a", "é", "\U0010ffff")]
    table, path = pa.table({"id": range(8), "text": texts}), tmp_path / "0.parquet"
    if writer == "duckdb":
        with closing(pytest.importorskip("duckdb").connect()) as database:
            database.from_arrow(table).write_parquet(str(path))
    else:
        pytest.importorskip("polars").from_arrow(table).write_parquet(path, row_group_size=2)
    for number, text in enumerate(texts):
        assert selected(path, field("text") == text) == [number]
        assert selected(path, field("text") >= text) == list(range(number, 8))


def test_nan_hides_from_statistics(tmp_path):
    path = write(tmp_path / "0.parquet", {"id": [0, 1, 2], "x": [1.0, NAN, 1.0]})
    assert selected(path, field("x") != 1.0) == selected(path, ~(field("x") < 5)) == [1]
    assert selected(path, field("x") > 0) == selected(path, field("x") == 1.0) == [0, 2]


def test_types_that_arrow_cannot_compare_by_itself(tmp_path):
    columns = {
        "id": [0, 1, 2],
        "hash": pa.array([3, 9, 2**64 - 1], pa.uint64()),
        "half": pa.array(np.array([0.5, 1, 2], np.float16)),
        "view": pa.array(["a", "b", "c"], pa.string_view()),
        "kind": pa.array(["a", "b", "c"]).dictionary_encode(),
    }
    path = write(tmp_path / "0.parquet", columns)
    for where in (field("hash") > 5, field("half") > 0.5, field("view") != "a", field("kind").isin(["b", "c"])):
        assert selected(path, where) == [1, 2], where


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        (field("id") >= 25, 15),
        ((field("id") > 21) & (field("id") < 24) | (field("id") < 10), 12),
        (field("id").isin([22, 23, 99]), 2),
        (field("name") == "c", 10),
        (field("name").isin(["c", "x"]), 10),
        (field("day") > datetime.date(1970, 1, 26), 14),
        (field("name").is_valid(), 40),
        (field("id") != 22, 39),
    ],
    ids=str,
)
def test_row_groups_that_statistics_settle_are_not_read(tmp_path, where, rows):
    days = pa.array(range(40), pa.int32()).cast(pa.date32())
    columns = {"id": range(40), "name": [letter for letter in "abcd" for _ in range(10)], "day": days}
    path = write(tmp_path / "0.parquet", columns, row_group_size=10)
    for name in columns:
        ruin(path, name, [0, 1, 3])
    assert len(rf.ParquetDataset(path, where=where)) == rows


def test_partitions_that_are_left_out_are_not_read(tmp_path):
    for number, country in enumerate(["de", "dk", "fr"]):
        columns = {"id": range(4 * number, 4 * number + 4)}
        path = write(tmp_path / f"country={country}/n={number}/0.parquet", columns, write_statistics=False)
    ruin(path, "id", [0])
    assert selected(tmp_path, pc.starts_with(field("country"), "d") & (field("id") > 2)) == [3, 4, 5, 6, 7]
    assert selected(tmp_path, field("n").cast(pa.string()) == "1") == [4, 5, 6, 7]
    with pytest.raises(rf.DataError, match=r"country=fr.*row group 0, column 'id'"):
        rf.ParquetDataset(tmp_path, where=field("id") > 2)


def test_files_that_differ(tmp_path):
    write(tmp_path / "0.parquet", {"id": [0, 1], "x": pa.array([1, 5], pa.int8())})
    write(tmp_path / "1.parquet", {"x": [2**40, 0], "id": [2, 3]})
    write(tmp_path / "2.parquet", {"id": [4], "x": pa.nulls(1)})
    write(tmp_path / "3.parquet", {"id": [5]})
    assert selected(tmp_path, field("x") > 2) == [1, 2]
    assert selected(tmp_path, field("x").is_null()) == [4, 5]


def test_structs_and_lists(tmp_path):
    columns = {"id": [0, 1, 2], "meta": [{"n": 1, "s": "a"}, None, {"n": None, "s": "b"}], "tokens": [[], None, [1, 2]]}
    path = write(tmp_path / "0.parquet", columns, row_group_size=1)
    assert selected(path, field("meta", "n") == 1) == selected(path, field("meta.n") == 1) == [0]
    assert selected(path, field("meta").is_valid() & field("meta", "n").is_null()) == [2]
    assert selected(path, field("tokens").is_null()) == [1]
    assert selected(path, pc.list_value_length(field("tokens")) > 1) == [2]


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_share_the_selected_rows_of_large_row_groups(tmp_path, shuffle):
    numbers = np.arange(200_003)
    columns = {
        "id": numbers,
        "text": numbers.astype(str),
        "pair": pa.FixedSizeListArray.from_arrays(numbers.repeat(2), 2),
    }
    path = write(tmp_path / "0.parquet", columns, row_group_size=150_001)
    where = (pc.bit_wise_and(field("id"), 7) == 3) & ((field("id") < 60_000) | (field("id") > 140_000))
    dataset, found, steps = rf.ParquetDataset(path, where=where), [], set()
    for rank in range(3):
        columns = {"id": "id", "text": "text", "pair": "pair", "row": rf.RowIndex()}
        batches = list(
            loader(dataset, 700, columns=columns, shuffle=shuffle, window_rows=2000, rank=rank, world_size=3)
        )
        for batch in batches:
            assert batch["id"].tolist() == batch["row"].tolist() == batch["pair"][:, 1].tolist()
            assert batch["id"].tolist() == list(map(int, batch["text"]))
        found += ids(batches)
        steps.add(len(batches))
    assert len(steps) == 1
    assert sorted(found) == pq.read_table(path).filter(where)["id"].to_pylist()


def test_nothing_is_held_for_each_row(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "_KEPT_BYTES", 0)
    folder, where = write_ids(tmp_path, [4096] * 40), pc.bit_wise_and(field("id"), 1) == 1
    dataset = rf.ParquetDataset(folder, where=where)
    assert ids(loader(dataset, 9999)) == list(range(1, 40 * 4096, 2))
    assert len(dataset._selection._kept) == 16
    assert len(pickle.dumps(dataset)) < len(pickle.dumps(rf.ParquetDataset(folder))) + 4000
    assert ids(loader(pickle.loads(pickle.dumps(dataset)), 9999)) == list(range(1, 40 * 4096, 2))
    assert not loader_threads()


def test_a_state_belongs_to_its_filter(tmp_path):
    folder = write_ids(tmp_path, [30, 30], [40])

    def reader(where):
        return loader(rf.ParquetDataset(folder, where=where), 8, shuffle=True)

    whole, first = ids(reader(field("id") >= 50)), reader(field("id") >= 50)
    start = ids(first.steps(2))
    second = reader(field("id") >= 50)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert start + ids(second) == whole
    with pytest.raises(rf.StateError, match=r"id >= 50.*id < 50"):
        reader(field("id") < 50).load_state_dict(first.state_dict())

    # Long sets that differ only in the middle, where PyArrow's own text leaves them out.
    values = [*range(1000, 3000), *range(50)]
    state = reader(field("id").isin(values)).state_dict()
    assert len(json.dumps(state)) < 1000
    reader(field("id").isin(values[::-1])).load_state_dict(state)
    with pytest.raises(rf.StateError, match="filter"):
        reader(field("id").isin([*values[:-30], 77, *values[-29:]])).load_state_dict(state)


def test_the_name_of_a_filter_is_frozen(tmp_path):
    where = (field("id") > 3) & ~field("id").isin([9, 5])
    state = loader(rf.ParquetDataset(write_ids(tmp_path, [4, 8]), where=where), 2).state_dict()
    assert state["selection"] == "where ((id > 3) & invert(is_in(id, [5, 9]))) [09127835a102]"


def test_a_long_chain_of_conditions(tmp_path):
    where = functools.reduce(operator.or_, (field("id") == 3 * number for number in range(600)))
    assert selected(write_ids(tmp_path, [5, 5]), where) == [0, 3, 6, 9]


def test_no_rows_and_all_rows(tmp_path):
    folder = write_ids(tmp_path, [5, 0, 5], [0])
    assert selected(folder, field("id") < 0) == selected(folder, pc.scalar(False)) == []
    assert selected(folder, pc.scalar(True)) == list(range(10))
    assert one_batch(rf.ParquetDataset(folder, where=field("id") == 7))["id"].tolist() == [7]


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        ("id > 3", TypeError, "pyarrow.compute expression"),
        ([("id", ">", 3)], TypeError, "filters_to_expression"),
        (field("idd") > 3, ValueError, "Did you mean 'id'"),
        (field("id") == "3", ValueError, "'id' is int64"),
        (field("id") + 1, ValueError, "must be a condition"),
        (field(0) > 3, ValueError, "by its name"),
        (pc.scalar(1) / field("id") > 3, rf.DataError, r"part-0.parquet, row group 0, column 'id'.*divide by zero"),
    ],
    ids=str,
)
def test_a_wrong_filter_is_explained(tmp_path, where, error, message):
    with pytest.raises(error, match=message):
        rf.ParquetDataset(write_ids(tmp_path, [5]), where=where)


LISTED = [*range(-5, 9000, 3), 4, 4]


@pytest.mark.parametrize(
    "where",
    [
        pc.field("n").isin(LISTED),
        ~pc.field("n").isin([*LISTED, None]) & (pc.field("id") > 9),
        pc.is_in(pc.field("n"), value_set=pa.array([*LISTED, None]), skip_nulls=True),
        pc.field("small").isin(LISTED),
        pc.field("n").isin([number / 2 for number in LISTED]),
        pc.field("x").isin([*(number / 4 for number in LISTED), float("nan")]),
        pc.field("word").isin([f"w{number}" for number in LISTED]) | pc.field("n").isin([1]),
        pc.utf8_upper(pc.field("word")).isin([f"W{number}" for number in LISTED]),
        pc.field("n").cast(pa.string()).isin([str(number) for number in LISTED]),
        pc.field("n").isin(LISTED) & (pc.field("x").cast(pa.int64(), safe=False) != 2),
        pc.utf8_slice_codeunits(pc.field("word"), 1).cast(pa.int32()).isin(LISTED),
        pc.round(pc.field("x"), round_mode="half_up").isin([float(number) for number in LISTED]),
    ],
    ids=range(12),
)
def test_a_long_list_keeps_the_rows_that_pyarrow_does(tmp_path, monkeypatch, where):
    evaluated, evaluate = [], long_sets.evaluate
    monkeypatch.setattr(long_sets, "evaluate", lambda part, rows: evaluated.append(part) or evaluate(part, rows))
    numbers = np.random.default_rng(0).integers(-9, 120, 600)
    columns = {
        "id": np.arange(600),
        "n": pa.array(numbers, mask=numbers % 11 == 0),
        "small": numbers.astype("int8"),
        "x": np.where(numbers % 7, numbers / 2, np.nan).astype("float32"),
        "word": [f"w{number}" for number in numbers],
    }
    table = pa.table(columns)
    write(tmp_path / "0.parquet", table[:3])
    write(tmp_path / "1.parquet", table[3:], row_group_size=100)
    dataset = pickle.loads(pickle.dumps(rf.ParquetDataset(tmp_path, where=where)))
    assert ids(loader(dataset, 99, columns=["id"])) == table.filter(where)["id"].to_pylist()
    assert max(len(pickle.dumps(part)) for part in evaluated) < 0.6 * len(pickle.dumps(where))
