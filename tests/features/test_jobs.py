"""preprocess with column specs."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import assert_same_batch, loader, one_batch, write

import rowfeed as rf

SPECS = {
    "x": rf.Stack(["id", "user.age"], dtype="float32", mean=2, mask=True),
    "site": rf.Category("site", vocabulary=["a", "b"]),
    "seen": rf.Padded("seen"),
    "user": "user",
    "day": "day",
    "row": rf.RowIndex(),
    "near": rf.Sliding("id", [-11, 0, 2], within="day"),
}


def write_day(folder, day):
    ids = range(day * 30, day * 30 + 30)
    table = {
        "id": ids,
        "site": ["abc"[each % 3] for each in ids],
        "seen": [[each] * (each % 4) for each in ids],
        "user": [{"age": each / 2} if each % 5 else None for each in ids],
    }
    write(folder / f"day={day}" / "a.parquet", table, row_group_size=7)


@pytest.fixture
def data(tmp_path):
    for day in range(3):
        write_day(tmp_path / "data", day)
    return tmp_path / "data"


def run(source, output=None, **options):
    return rf.preprocess(source, output, **{"processes": 0, "progress": False, **options})


def sites(batch):
    return {"site": batch["site"]}


@pytest.mark.parametrize("form", ["numpy", "arrow"])
def test_fn_gets_a_loaders_batches(data, form):
    dataset, _ = rf.ParquetDataset(data, where=(pc.field("day") > 0) & (pc.field("id") != 50)).split(0.3, by="id")
    got = []
    run(dataset, fn=got.append, columns=SPECS, batch_size=9, batch_format=form)
    expected = list(loader(dataset, 9, columns=SPECS, output=form))
    for mine, theirs in zip(got, expected, strict=True):
        if form == "numpy":
            assert_same_batch(mine, theirs)
        else:
            assert (mine.schema, str(mine.to_pylist())) == (theirs.schema, str(theirs.to_pylist()))


def test_workers_take_features_as_columns_or_in_fn(data, tmp_path):
    def with_features_in_fn():
        features = rf.Features(data, SPECS)
        return run(data, tmp_path / "b", fn=lambda rows: sites(features(rows)), batch_format="arrow", task_size=50)

    run(
        data,
        tmp_path / "a",
        fn=lambda batch: {"site": batch["site"]},
        columns=rf.Features(data, SPECS),
        keep=["id"],
        processes=1,
    )
    assert [with_features_in_fn().tasks_run for _ in range(2)] == [2, 0]
    for output in "ab":
        assert one_batch(tmp_path / output)["site"].tolist() == [1, 2, 0] * 30


def test_a_changed_spec_makes_the_job_stale(data, tmp_path):
    def with_vocabulary(values):
        return run(data, tmp_path / "out", fn=sites, columns=[rf.Category("site", vocabulary=values)], task_size=50)

    with_vocabulary(["a", "b"])
    assert with_vocabulary(np.array(["a", "b"])).tasks_run == 0
    with pytest.raises(rf.JobError, match=r"other settings: columns was .*site"):
        with_vocabulary(["b", "a"])


def test_an_append_numbers_its_rows_on(data, tmp_path):
    for day in (3, 4):
        write_day(data, day)
        run(data, tmp_path / "out", fn=dict, columns={"row": rf.RowIndex()}, append=True, task_size=50)
    assert one_batch(tmp_path / "out")["row"].tolist() == list(range(150))


@pytest.mark.parametrize("offset", [-1, 1])
def test_an_append_never_cuts_an_episode(data, tmp_path, offset):
    by_day, endless = ({"near": rf.Sliding("id", [offset], within=within)} for within in ("day", None))
    run(data, tmp_path / "days", fn=dict, columns=by_day, append=True)
    run(data, tmp_path / "all", fn=dict, columns=endless, append=True)
    write_day(data, 3)
    run(data, tmp_path / "days", fn=dict, columns=by_day, append=True)
    with pytest.raises(rf.JobError, match=r"day=3.*overwrite=True"):
        run(data, tmp_path / "all", fn=dict, columns=endless, append=True)
    run(data, tmp_path / "all", fn=dict, columns=endless, overwrite=True)
    for output, columns in ("days", by_day), ("all", endless):
        assert_same_batch(one_batch(tmp_path / output), one_batch(data, columns))


def test_a_row_that_fits_no_spec_is_named_or_skipped(tmp_path):
    path = write(tmp_path / "a.parquet", {"site": pa.array([1, 2, 3, None])}, row_group_size=2)
    with pytest.raises(rf.JobError, match=r"a\.parquet, row group 1, row 1, column 'site'"):
        run(path, fn=sites, columns={"site": "site"})
    assert list(run(path, fn=sites, columns={"site": "site"}, on_error="skip").failed) == [3]
