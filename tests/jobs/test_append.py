"""`append=True` does only the new files, and neither a kill nor a reader sees it half done."""

import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from job_support import column, contents, preprocess, snapshots
from support import ids, loader, write

import rowfeed as rf
from rowfeed._jobs.row_ranges import RowRanges
from rowfeed._storage.listing import list_paths
from rowfeed._tables.files.job_output import finished_files

FROZEN = Path(__file__).parent / "frozen"


def checked(batch):
    if (batch["id"] < 0).any():
        raise ValueError("a bad id")
    return batch


def append(source, out, **options):
    return preprocess(source, out, **{"fn": checked, "task_size": 2, "append": True, **options})


def add(folder, name, values):
    return write(folder / f"{name}.parquet", {"id": values})


def read(out):
    return ids(loader(out, 100))


@pytest.fixture
def grown(tmp_path):
    """A finished job on 0 to 2, and a new file of 3 to 6 whose name sorts first."""
    source, out = add(tmp_path / "in", "m", [0, 1, 2]).parent, tmp_path / "out"
    append(source, out, append=False)
    add(source, "a", [3, 4, 5, 6])
    return source, out


def test_only_new_files_are_done_and_old_parts_stay(grown):
    source, out = grown
    before = {name: content for name, content in contents(out).items() if name != "_manifest.json"}
    with pytest.raises(rf.JobError, match="other inputs.*append=True"):
        append(source, out, append=False)
    summary = append(source, out)
    assert (summary.complete, summary.tasks_run, summary.tasks_skipped, summary.totals["rows"]) == (True, 2, 2, 7)
    add(source, "b", pa.array([], pa.int64()))
    assert append(source, out).complete
    add(source / "sub", "m", [7])
    with pytest.raises(rf.JobError, match=r"1 file\(s\) are new.*append=True"):
        append(source, out, append=False)
    assert append(source, out).tasks_run == 1
    assert before.items() <= contents(out).items()
    assert read(out) == column(out) == list(range(8))
    moved = shutil.move(source, source.with_name("moved"))
    for flag in (True, False):
        summary = append(moved, out, append=flag)
        assert (summary.complete, summary.tasks_run, summary.tasks_skipped) == (True, 0, 5)
    append(moved, out, append=False, overwrite=True)
    append(moved, out.with_name("fresh"))
    assert contents(out) == contents(out.with_name("fresh"))


def test_a_kill_at_any_moment_loses_nothing_and_shows_nothing(tmp_path, grown):
    source, out = grown
    with snapshots(out, tmp_path / "killed") as copies:
        append(source, out)
    assert len(copies) == 6
    for copy in copies:
        assert read(copy) == [0, 1, 2]
        done = len(list(copy.glob("part-*")))
        summaries = [append(source, copy, worker_id=worker, num_workers=2) for worker in (1, 0)]
        assert sum(summary.tasks_run for summary in summaries) == 4 - done
        assert contents(copy) == contents(out)


def test_a_reader_that_lists_the_folder_as_an_append_ends_sees_all_of_it(grown):
    source, out = grown
    append(source, out, num_workers=2)
    (listing,) = list_paths(out)
    append(source, out)
    assert [Path(file.path) for file in finished_files(listing).files] == sorted(out.glob("part-*"))


def test_files_that_arrive_during_an_append_make_the_next(grown):
    source, out = grown
    assert not append(source, out, num_workers=2).complete
    add(source, "0", [7])
    assert append(source, out).tasks_run == 2
    assert read(out) == list(range(8))


def test_an_unfinished_append_keeps_its_sizes_when_larger_rows_arrive(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    for number, size in enumerate([1, 1, 1 << 20]):
        write(source / f"{number}.parquet", {"id": range(number * 65, number * 65 + 65), "x": [b"x" * size] * 65})
        append(source, out, fn=lambda batch: {"id": batch["id"]}, task_size=None, num_workers=1 + number % 2)
    assert read(out) == list(range(195))


def test_an_append_that_stopped_at_a_bad_file_goes_on_when_that_is_mended(grown):
    source, out = grown
    add(source, "b", [7, 8, -1])
    with pytest.raises(rf.JobError, match="a bad id"):
        append(source, out)
    (source / "b.parquet").unlink()
    append(source, out)
    assert read(out) == column(out) == list(range(7))


def test_skipped_rows_are_numbered_on_from_the_old_ones(grown):
    source, out = grown
    add(source, "b", [-1, 7])
    assert list(append(source, out, on_error="skip").failed) == [7]
    add(source, "c", [8, -1])
    assert list(append(source, out, on_error="skip").failed) == [7, 10]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda source: add(source, "m", [0, 2, 1]), {}, "m.parquet has changed"),
        (lambda source: (source / "m.parquet").unlink(), {}, "m.parquet is missing"),
        (len, {"seed": 1}, "seed was 0, and is now 1"),
        (len, {"fn": dict}, "fn changed"),
    ],
)
def test_any_other_change_is_refused_and_harms_nothing(grown, change, options, message):
    source, out = grown
    before = contents(out)
    if not options:
        change(source)
    with pytest.raises(rf.JobError, match=message):
        append(source, out, **options)
    assert contents(out) == before


def test_a_filtered_dataset_of_partitions_grows_but_its_filter_may_not_change(tmp_path):
    def odd(paths, mask=1):
        return rf.ParquetDataset(paths, where=pc.bit_wise_and(pc.field("id"), mask) == mask)

    paths = [add(tmp_path / f"day={day}", "a", range(day * 4, day * 4 + 4)) for day in range(2)]
    append(odd(paths[1:]), tmp_path / "out", columns=["id"])
    with pytest.raises(rf.JobError, match="selection was"):
        append(odd(paths, 2), tmp_path / "out", columns=["id"])
    append(odd(paths), tmp_path / "out", columns=["id"])
    assert read(tmp_path / "out") == [5, 7, 1, 3]


def test_a_record_of_the_files_that_a_filter_leaves_out_is_accepted(tmp_path, monkeypatch):
    for day in range(2):
        add(tmp_path / f"in/day={day}", "a", range(4))
    dataset = rf.ParquetDataset(tmp_path / "in", where=pc.field("day") == 1)
    with monkeypatch.context() as patch:
        patch.setattr(RowRanges, "identity", RowRanges.released_identity)
        append(dataset, tmp_path / "out", append=False, num_workers=2)
    assert append(dataset, tmp_path / "out", append=False).tasks_run == 1


def test_new_parts_get_the_types_of_the_old_or_the_append_fails(tmp_path):
    def fn(batch):
        return {"x": [{0: 0.5, 1: None, 2: "text"}[row] for row in batch["id"]]}

    for row in range(2):
        append(add(tmp_path / "in", row, [row]).parent, tmp_path / "out", fn=fn)
    with pytest.raises(rf.DataError, match="Column 'x'"):
        append(add(tmp_path / "in", 2, [2]).parent, tmp_path / "out", fn=fn)
    assert pq.read_schema(tmp_path / "out/part-00001.parquet").types == [pa.float64()]
    assert len(rf.ParquetDataset(tmp_path / "out")) == 2


@pytest.mark.parametrize("lost", ["part-00000.parquet", "part-00003.parquet", "_manifest.json"])
def test_a_rerun_repairs_a_grown_folder(tmp_path, grown, lost):
    source, out = grown
    append(source, out)
    whole = contents(out)
    (out / lost).unlink()
    with snapshots(out, tmp_path / "killed") as copies:
        assert append(source, out).tasks_run == lost.startswith("part")
    assert contents(out) == whole
    for copy in copies:
        with pytest.raises(rf.DataError):
            read(copy)


def test_a_job_with_no_list_of_files_and_no_receipts_can_grow(grown):
    source, out = grown
    for name in ("_inputs", "_receipts"):
        shutil.rmtree(out / name)
    os.utime(source / "a.parquet", (0, 0))
    with pytest.raises(rf.JobError, match="no list of its input files.*just those files"):
        append(source, out)
    assert append(source / "m.parquet", shutil.copytree(out, out.with_name("copy"))).tasks_run == 0
    os.utime(source / "a.parquet")
    for folder in (out, out.with_name("copy")):
        assert append(source, folder).tasks_run == 2
        assert read(folder) == list(range(7))


def test_someone_elses_part_is_not_replaced_and_items_cannot_be_appended(grown):
    source, out = grown
    add(out, "part-00002", [9])
    with pytest.raises(rf.JobError, match="never overwritten"):
        append(source, out)
    with pytest.raises(ValueError, match="needs files"):
        preprocess([1], out, append=True)


def test_a_frozen_append_is_finished(tmp_path):
    out = shutil.copytree(FROZEN / "append-1" / "out", tmp_path / "out")
    assert read(out) == [0, 1]
    assert append(FROZEN / "append-1" / "in", out, fn=dict).tasks_run == 1
    assert read(out) == [0, 1, 2, 3, 4]


def test_an_append_in_an_object_store(s3, grown):
    source, _ = grown
    append(source / "m.parquet", s3.url("grown"), storage_options=s3.options)
    assert append(source, s3.url("grown"), storage_options=s3.options).tasks_run == 2
    assert read(rf.ParquetDataset(s3.url("grown"), storage_options=s3.options)) == list(range(7))
