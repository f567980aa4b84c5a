import pickle
import shutil
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import ids, loader, one_batch, write, write_ids

import rowfeed as rf


def values(dataset, name):
    return pa.concat_tables(loader(dataset, 1 << 16, columns=[name], output="arrow"))[name].to_pylist()


@pytest.fixture
def visits(tmp_path):
    users = np.random.default_rng(0).integers(1000, size=6000)
    columns = {
        "id": np.arange(6000),
        "user": pa.array(users, mask=users < 5),
        "name": pa.array(users.astype(str), mask=users < 5),
        "score": users / 7,
        "uuid": pa.array([uuid.UUID(int=user).bytes for user in users.tolist()], pa.uuid()),
        "day": np.arange(6000) % 3,
        "tags": [[1]] * 6000,
    }
    return write(tmp_path / "visits.parquet", columns, row_group_size=700)


@pytest.mark.parametrize("by", [None, "user", "name", "score", "uuid", ["user", "day"]], ids=str)
def test_sides_are_disjoint_and_complete_and_keep_values_together(visits, by):
    sides = rest, part = rf.ParquetDataset(visits).split(0.2, by=by, seed=1)
    assert sorted(values(rest, "id") + values(part, "id")) == list(range(6000))
    assert [len(side) for side in sides] == [len(values(side, "id")) for side in sides]
    assert 0.16 < len(part) / 6000 < 0.24
    names = [by] if isinstance(by, str) else by or ["id"]
    keys = [set(zip(*(values(side, name) for name in names), strict=True)) for side in sides]
    assert not keys[0] & keys[1]


def test_a_values_side_depends_only_on_it_and_the_seed(tmp_path):
    def held_out(name, keys, seed=0, **options):
        path = write(tmp_path / name, {"key": keys}, **options)
        return sorted(values(rf.ParquetDataset(path).split(0.3, by="key", seed=seed)[1], "key"))

    # Frozen: users' held-out sets must never change.
    numbers, letters = list(range(20)), list("abcdefghijklmnopqrst")
    assert (
        held_out("a", numbers)
        == held_out("b", pa.array(numbers[::-1], pa.int8()), row_group_size=3)
        == [2, 6, 8, 11, 14, 18]
    )
    assert held_out("c", letters) == held_out("d", pa.array(letters[::-1]).dictionary_encode()) == list("abefkl")
    assert values(rf.ParquetDataset(tmp_path / "a").split(0.3, by=rf.RowIndex())[1], "key") == held_out("a", numbers)
    assert held_out("e", numbers, seed=1) != held_out("a", numbers)


def held_out_ids(source, **options):
    return set(values(rf.ParquetDataset(source).split(0.3, **options)[1], "id"))


def test_whole_floats_and_nan_go_where_integers_and_null_do():
    keys = [*range(-300, 300), None, -(2**63), 2**62]
    expected = held_out_ids(pa.table({"id": range(603), "key": keys}), by="key")
    for kind in np.float32, np.float64:
        assert held_out_ids(pa.table({"id": range(603), "key": np.array(keys, kind)}), by="key") == expected
    large = [2**63 + 2048 * number for number in range(50)]
    tables = [pa.table({"id": range(50), "key": np.array(large, kind)}) for kind in (np.uint64, np.float64)]
    assert held_out_ids(tables[0], by="key") == held_out_ids(tables[1], by="key")


def test_the_default_split_is_frozen(tmp_path):
    path = write(tmp_path / "day=1/part-0.parquet", {"id": range(20)})
    assert sorted(held_out_ids(path)) == [0, 4, 5, 7, 9, 11, 12, 14, 15, 16]


def test_no_other_file_or_way_to_list_it_moves_a_row(tmp_path):
    names = ["day=1/part-0.parquet", "day=2/part-0.parquet", "a/b/x.parquet", "y.parquet"]
    files = [write(tmp_path / "d" / name, {"id": np.arange(200) + 200 * at}) for at, name in enumerate(names)]
    before = held_out_ids(tmp_path / "d")
    in_each = [frozenset(row % 200 for row in before if row // 200 == at) for at in range(4)]
    assert len(set(in_each)) == 4
    assert before == held_out_ids(files[::-1]) == held_out_ids(files + files)
    assert before == set().union(*map(held_out_ids, files))
    assert held_out_ids(tmp_path / "d/day=2") == before & set(range(200, 400))
    write(files[0], {"id": np.arange(200), "new": np.ones(200)}, row_group_size=7)
    write(tmp_path / "d/0.parquet", {"id": np.arange(77) + 800})
    elsewhere = write(tmp_path / "e/f/0.parquet", {"id": np.arange(33) + 900})
    assert held_out_ids([elsewhere, shutil.move(tmp_path / "d", tmp_path / "moved")]) & set(range(800)) == before


def test_small_files_of_one_name_cannot_be_split_by_file_and_row(tmp_path):
    for number in range(200):
        write(tmp_path / f"{number}/data.parquet", {"id": [number]})
    with pytest.raises(ValueError, match="200 files are named 'data'"):
        held_out_ids(tmp_path)
    assert 40 < len(held_out_ids(tmp_path, by=rf.RowIndex())) < 80


def test_a_table_in_memory_is_split_by_position():
    table = pa.table({"id": range(50)})
    assert held_out_ids(table) == held_out_ids(table, by=rf.RowIndex())


def test_a_split_of_a_split_with_the_same_seed(visits):
    rest, test = rf.ParquetDataset(visits, where=pc.field("day") > 0).split(0.2, by="user")
    train, validation = pickle.loads(pickle.dumps(rest)).split(0.2, by="user")
    assert 0.15 < len(validation) / len(rest) < 0.25
    found = [row for side in (train, validation, test) for row in values(side, "id")]
    assert sorted(found) == [row for row in range(6000) if row % 3]


def test_one_side_can_be_narrowed_further(visits):
    training, _ = rf.ParquetDataset(visits, where=pc.field("id") >= 100).split(0.2, by="user")
    narrowed = pickle.loads(pickle.dumps(rf.ParquetDataset(training, where=pc.field("day") == 1)))
    assert values(narrowed, "id") == [row for row in values(training, "id") if row % 3 == 1]
    assert len(rf.ParquetDataset(training)) == len(training)
    with pytest.raises(ValueError, match="Give cache= to the first"):
        rf.ParquetDataset(training, cache="folder")


def test_by_a_partition_key(tmp_path):
    for site in range(12):
        write(tmp_path / f"site={site}/0.parquet", {"id": [2 * site, 2 * site + 1]})
    rest, part = rf.ParquetDataset(tmp_path).split(0.3, by="site")
    as_column = rf.ParquetDataset(write(tmp_path / "flat", {"site": np.arange(24) // 2})).split(0.3, by="site")
    assert [values(side, "site") for side in (rest, part)] == [values(side, "site") for side in as_column]


def test_a_state_belongs_to_its_side_and_seed(visits):
    dataset = rf.ParquetDataset(visits)

    def reader(side, seed=0):
        return loader(dataset.split(0.5, by="user", seed=seed)[side], 100, columns=["id"], shuffle=True)

    first, second = reader(0), reader(0)
    start = ids(first.steps(3))
    second.load_state_dict(first.state_dict())
    assert start + ids(second) == ids(reader(0))
    for other in (reader(1), reader(0, seed=1), loader(dataset, 100, columns=["id"], shuffle=True)):
        with pytest.raises(rf.StateError, match=r"split\(0.5, by=\['user'\], seed=0\)\[0\]"):
            other.load_state_dict(first.state_dict())


def test_row_index_counts_the_rows_of_the_files(tmp_path):
    _, part = rf.ParquetDataset(write_ids(tmp_path, [50, 70_000], [30])).split(0.5)
    batch = one_batch(part, {"id": "id", "row": rf.RowIndex()}, shuffle=True)
    assert batch["id"].tolist() == batch["row"].tolist()


def test_an_empty_side_is_a_warning_unless_it_was_asked_for(tmp_path):
    dataset = rf.ParquetDataset(write(tmp_path / "0.parquet", {"user": [1] * 9}))
    assert [list(map(len, dataset.split(fraction, by="user"))) for fraction in (0, 1)] == [[9, 0], [0, 9]]
    with pytest.warns(UserWarning, match="too few values of 'user'"):
        dataset.split(0.5, by="user")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fraction": 20}, ValueError, "from 0 to 1"),
        ({"fraction": float("nan")}, ValueError, "from 0 to 1"),
        ({"fraction": "0.2"}, TypeError, "fraction must be a number"),
        ({"by": "usr"}, ValueError, "Did you mean 'user'"),
        ({"by": "tags"}, ValueError, "holds list"),
        ({"by": {"user", "day"}}, TypeError, "list of names"),
        ({"by": []}, TypeError, "list of names"),
        ({"seed": 0.5}, TypeError, "seed must be an integer"),
    ],
)
def test_wrong_arguments(visits, arguments, error, message):
    with pytest.raises(error, match=message):
        rf.ParquetDataset(visits).split(**{"fraction": 0.2, **arguments})
