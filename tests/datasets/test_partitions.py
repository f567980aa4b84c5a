"""Filters on partition keys: dates, and files that are never opened."""

import datetime as dt
import os
import pickle

import pyarrow.compute as pc
import pytest
from support import ids, loader, one_batch, write

import rowfeed as rf
from rowfeed._storage.local import LocalStore
from rowfeed._tables.dataset import selection_of

DAY = pc.field("day")


def write_days(folder, days, name="0.parquet"):
    return [
        write(folder / f"day={day}" / name, {"id": range(10 * number, 10 * number + 10)}, row_group_size=4)
        for number, day in enumerate(days)
    ]


@pytest.mark.parametrize("form", ["2024-0{}-01", "20240{}01", "2024-0{}-01 00%3A00%3A00"])
def test_a_key_compares_with_dates_and_keeps_its_type(tmp_path, form):
    write_days(tmp_path, [form.format(1), form.format(2), "__HIVE_DEFAULT_PARTITION__"])
    for where in (
        dt.date(2024, 1, 15) < DAY,
        (pc.scalar(dt.datetime(2024, 1, 1, 6)) < DAY) & (pc.field("id") > 3),
        DAY.isin([dt.date(2024, 2, 1)]),
        pc.month(DAY) == 2,
    ):
        dataset = rf.ParquetDataset(tmp_path, where=where)
        assert ids(loader(dataset, 99, columns=["id"])) == list(range(10, 20)), where
        assert dataset.schema.field("day") == rf.ParquetDataset(tmp_path).schema.field("day")
    assert len(rf.ParquetDataset(tmp_path, where=(dt.date(2024, 1, 2) > DAY) | (pc.field("id") == 11))) == 11


def test_a_key_that_is_no_date_is_explained(tmp_path):
    write_days(tmp_path, ["2024-01-01", "later"])
    with pytest.raises(ValueError, match="'day' is string"):
        rf.ParquetDataset(tmp_path, where=dt.date(2024, 1, 15) < DAY)


@pytest.mark.parametrize("name", ["0.parquet", "000000_0"])
def test_excluded_files_are_not_opened(tmp_path, monkeypatch, name):
    paths, opened, real_open = write_days(tmp_path, [1, 2, 3], name), set(), LocalStore.open
    monkeypatch.setattr(LocalStore, "open", lambda *given: opened.add(given[1].path) or real_open(*given))
    where = (DAY == 2) & (pc.field("id") > 12)
    first = loader(rf.ParquetDataset(tmp_path, where=where), 2, shuffle=True)
    start, state = ids(first.steps(1)), first.state_dict()
    for path in (paths[0], paths[2]):
        os.truncate(path, 100)
    dataset = pickle.loads(pickle.dumps(rf.ParquetDataset(tmp_path, where=where)))
    second = loader(dataset, 2, shuffle=True)
    second.load_state_dict(state)
    assert sorted(start + ids(second)) == list(range(13, 20))
    assert opened == set(dataset.files) == {str(paths[1])}
    nothing = rf.ParquetDataset(tmp_path, where=DAY == 9)
    assert (len(nothing), nothing.schema.names) == (0, ["id", "day"])
    with pytest.raises(rf.DataError, match=r"day=1.*cut short.*RowIndex and a split by it"):
        dataset.split(0.5, by=rf.RowIndex())
    assert sum(map(len, dataset.split(0.5))) == 7


def test_positions_still_count_the_excluded_files(tmp_path):
    write_days(tmp_path, [1, 2, 3, 4])
    dataset = pickle.loads(pickle.dumps(rf.ParquetDataset(tmp_path, where=DAY.isin([2, 4]))))
    kept = [*range(10, 20), *range(30, 40)]
    assert one_batch(dataset, {"row": rf.RowIndex()})["row"].tolist() == kept
    for by in None, rf.RowIndex():
        held_out = ids(loader(rf.ParquetDataset(tmp_path).split(0.5, by=by)[1], 99))
        assert ids(loader(dataset.split(0.5, by=by)[1], 99)) == [row for row in held_out if row in kept]


def test_the_unpruned_selection_has_the_identity_of_all_files(tmp_path):
    write_days(tmp_path, [1, 2, 3])
    whole = selection_of(tmp_path).where(DAY == 2).split(0.5, None, 3)[0].split(0.5, "id", 0)[1]
    pruned = selection_of(rf.ParquetDataset(tmp_path, where=DAY == 2).split(0.5, seed=3)[0].split(0.5, by="id")[1])
    assert pruned.unpruned().identity == whole.identity != pruned.identity


def test_columns_in_the_files_win_over_what_folders_suggest(tmp_path):
    write(tmp_path / "a/day=1/0.parquet", {"id": [0], "day": [1]})
    write(tmp_path / "a/day=2/0.parquet", {"id": [1], "day": [1]})
    assert len(rf.ParquetDataset(tmp_path / "a", where=DAY == 1)) == 2
    write(tmp_path / "b/day=1/0.parquet", {"id": [0]})
    write(tmp_path / "b/day=2/0.parquet", {"id": [1], "newer": [1]})
    assert len(rf.ParquetDataset(tmp_path / "b", where=(DAY == 1) & pc.field("newer").is_null())) == 1


def test_a_pattern_that_takes_in_a_key_is_refused(tmp_path):
    write(tmp_path / "day=20240301/0.parquet", {"d0": [1.0], "d1": [2.0]})
    with pytest.raises(ValueError, match="exclude='day'"):
        one_batch(tmp_path, {"x": rf.Stack("d*")})
    assert one_batch(tmp_path, {"x": rf.Stack(["d*", "day"])})["x"].tolist() == [[1, 2, 20240301]]
    assert one_batch(tmp_path, {"x": rf.Stack("d*", exclude="day")})["x"].shape == (1, 2)
    assert one_batch(tmp_path, {"x": rf.Stack(["d?", "day"])})["x"].shape == (1, 3)
