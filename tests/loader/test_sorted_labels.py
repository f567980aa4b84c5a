"""`shuffle=True` mixes sorted data as a full shuffle does, and leaves the order of other data alone."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from resuming import assert_resumes_from_every_step, ids_by_step, on_ranks, saved
from support import ids, loader, run_python, write
from web_support import FolderServer

import rowfeed as rf

ROWS = np.arange(40_000)
MIXED = np.random.default_rng(0).permutation(ROWS)
CHANCE = np.random.default_rng(1).random(len(ROWS))
OPTIONS = {"shuffle": True, "window_rows": 4000}
SORTED = {
    "two": ("label", (ROWS >= 20_000).astype("int8")),
    "hundred": ("digit", ROWS // 400),
    "ramp": ("price", ROWS / 7),
    "counting target": ("target", ROWS),
    "rare at the end": ("is_fraud", ROWS >= 39_600),
    "text": ("species", np.array(["cat", "dog", "emu"])[ROWS // 14_000]),
    "one class a group": ("kind", np.random.default_rng(2).integers(2, size=160)[ROWS // 250]),
    "few ids": ("topic_id", ROWS // 4000),
    "ids in no order": ("store_id", np.random.default_rng(3).permutation(80)[ROWS // 500]),
    "months in no order": ("month", np.random.default_rng(4).permutation(12)[ROWS // 3400]),
    "sorted again and again": ("grade", ROWS % 5000 // 500),
    "drift": ("clicked", CHANCE < 0.2 + ROWS / 100_000),
}


def spread(values, batches):
    """How far batches stray from the dataset, over how far a uniform shuffle's do. Many values count by deciles."""
    distinct, codes = np.unique(values, return_inverse=True)
    codes = codes * 10 // len(distinct) if len(distinct) > 100 else codes
    shares = np.bincount(codes) / len(codes)
    found = [(np.bincount(codes[batch["id"]], minlength=len(shares)), len(batch["id"]) * shares) for batch in batches]
    return (np.mean([((counts - usual) ** 2 / usual).sum() for counts, usual in found]) / (len(shares) - 1)) ** 0.5


def assert_well_mixed(source, values, world_size=2, **options):
    batches, _ = on_ranks(source, world_size, 256, **OPTIONS | options)
    assert max(spread(values, its) for its in batches) < 1.35
    return [row for its in batches for row in ids(its)]


@pytest.mark.parametrize("row_group_size", [250, 40_000])
@pytest.mark.parametrize("case", SORTED)
def test_sorted_data_is_mixed_on_every_rank(tmp_path, case, row_group_size):
    name, values = SORTED[case]
    columns = {"id": ROWS, name: values, "noise": MIXED % 50}
    path = write(tmp_path / "a.parquet", columns, row_group_size=row_group_size, write_statistics=False)
    assert sorted(assert_well_mixed(path, values)) == ROWS.tolist()


def test_every_kind_of_source_and_share(tmp_path):
    labels = ROWS // 4000
    table = pa.table({"id": ROWS, "word": pa.array(labels).cast("string").dictionary_encode()})
    path = write(tmp_path / "a.parquet", table, row_group_size=2000)
    assert_well_mixed(table, labels)
    assert_well_mixed(path, labels, columns={"id": "id", "word": rf.Category("word", buckets=99)})
    assert_well_mixed(path, labels, world_size=4, window_rows=None)
    assert_well_mixed(path, labels, lanes=4)
    assert_well_mixed(rf.ParquetDataset(path, where=pc.bit_wise_and(pc.field("id"), 3) > 0), labels)
    assert_well_mixed(rf.ParquetDataset(path).split(0.3, by="id")[0], labels)
    assert_well_mixed(rf.Mix([(path, 1), (table, 2)], rows=30_000), labels)
    with FolderServer(tmp_path) as server:
        assert assert_well_mixed(f"{server.url}/a.parquet", labels) == assert_well_mixed(path, labels)


def test_a_partition_key_can_be_the_label(tmp_path):
    for label in range(20):
        write(tmp_path / f"kind={label}" / "a.parquet", {"id": ROWS[label == ROWS // 2000]})
    assert_well_mixed(tmp_path, ROWS // 2000)


def test_one_positive_in_a_thousand_reaches_every_rank(tmp_path):
    path = write(tmp_path / "a.parquet", {"fraud": np.arange(2_000_000) >= 1_998_000}, write_statistics=False)
    batches, _ = on_ranks(path, 4, 100_000, shuffle=True)
    assert all(60 < batch["fraud"].sum() < 140 for its in batches for batch in its)


def test_the_footers_show_a_rare_class_in_the_middle_of_a_wide_table(tmp_path):
    is_rare = ROWS // 100 == 201
    columns = {"id": ROWS, **{f"c{number}": np.zeros(len(ROWS), bool) for number in range(70)}, "fraud": is_rare}
    assert_well_mixed(write(tmp_path / "a.parquet", columns, row_group_size=100), is_rare, world_size=1)


@pytest.mark.parametrize("row_group_size", [250, 40_000])
def test_ids_times_and_mixed_data_keep_their_order(tmp_path, row_group_size):
    columns = {
        "id": ROWS,
        "number": ROWS % 10_000,
        "user": ROWS // 8,
        "session_id": ROWS // 400,
        "seen": 1_700_000_000 + ROWS // 400,
        "clock": 1.7e9 + ROWS / 3,
        "when": pa.array(ROWS // 400, pa.timestamp("s")),
        "day": ROWS // 4000,
        "event_time": ROWS + 50 * CHANCE,
        "shipped": np.datetime_as_string(np.datetime64("2024-01-01") + ROWS // 4000),
        "name": [f"row {row:05}" for row in ROWS],
        "label": MIXED % 1000,
        "y": np.where(CHANCE < 0.1, np.nan, CHANCE),
        "rare": MIXED < 40,
        "constant": np.ones_like(ROWS),
        "turns": ROWS % 10,
    }
    path = write(tmp_path / "a.parquet", columns, row_group_size=row_group_size)
    versions = {name: loader(path, 50, columns=[name], **OPTIONS).state_dict()["version"] for name in columns}
    assert versions == dict.fromkeys(columns, 2)
    assert ids(loader(path, 999, **OPTIONS)) == ids(loader(path, 999, columns=["id"], **OPTIONS))


def write_sorted(path, rows):
    return write(path, {"id": rows, "label": np.arange(len(rows)) * 2 // len(rows)}, row_group_size=100)


@pytest.mark.parametrize("is_mix", [False, True])
def test_resuming_from_every_step(tmp_path, is_mix):
    path = write_sorted(tmp_path / "a.parquet", ROWS[:600])
    other = write(tmp_path / "b.parquet", {"id": ROWS[:200], "label": MIXED[:200] % 2})
    source = rf.Mix([(path, 3), (other, 1)], rows=1000) if is_mix else path
    assert_resumes_from_every_step(lambda: loader(source, 100, shuffle=True, window_rows=128, rank=1, world_size=2))


def test_a_begun_epoch_keeps_its_order_and_the_next_has_the_one_that_its_columns_need(tmp_path):
    path, labels = write_sorted(tmp_path / "a.parquet", ROWS), ROWS // 20_000
    for first, second in (["id"], ["id", "label"]), (["id", "label"], ["id"]):
        unbroken, resumed, fresh = (loader(path, 250, columns=names, **OPTIONS) for names in (first, second, second))
        list(unbroken.steps(9))
        resumed.load_state_dict(saved(unbroken))
        assert ids(resumed) == ids(unbroken.steps(151))
        fresh.set_epoch(1)
        assert ids(batches := list(resumed)) == ids(fresh)
        assert (spread(labels, batches) < 1.35) == ("label" in second)


def test_a_run_that_fits_one_window_stays_mixed_on_more_ranks(tmp_path):
    path = write_sorted(tmp_path / "a.parquet", ROWS)
    for steps in 10, 160:
        before, state = on_ranks(path, 1, 250, steps=steps, shuffle=True)
        after, _ = on_ranks(path, 2, 250, state, shuffle=True)
        assert max(spread(ROWS // 20_000, its) for its in after) < 1.35
        assert sorted(sum(ids_by_step(after), ids(before[0]) if steps < 160 else [])) == ROWS.tolist()


def test_files_that_make_the_data_sorted_are_mixed_from_the_next_epoch_on(tmp_path):
    options = {**OPTIONS, "on_change": "continue"}
    write(tmp_path / "label=0" / "a.parquet", {"id": ROWS[:20_000]}, row_group_size=1000)
    before, state = on_ranks(tmp_path, 2, 250, steps=7, **options)
    write(tmp_path / "label=1" / "a.parquet", {"id": ROWS[20_000:]}, row_group_size=1000)
    after, state = on_ranks(tmp_path, 3, 250, state, **options)
    assert sorted(row for its in before + after for row in ids(its)) == ROWS[:20_000].tolist()
    assert sorted(assert_well_mixed(tmp_path, ROWS // 20_000, state=state, **options)) == ROWS.tolist()


def test_a_large_mix_keeps_its_stripes_in_a_small_state(tmp_path):
    paths = [write_sorted(tmp_path / f"{number}.parquet", ROWS[number * 400 :][:400]) for number in range(20)]
    mix = rf.Mix([(path, 1) for path in paths], rows=8000)
    before, state = on_ranks(mix, 2, 500, steps=3, shuffle=True, window_rows=128)
    assert len(str(state)) < 1000
    after, _ = on_ranks(mix, 1, 500, state, shuffle=True, window_rows=128, columns=["id"])
    assert sorted(row for its in before + after for row in ids(its)) == ROWS[:8000].tolist()


def test_a_store_that_fails_on_one_rank_does_not_give_it_another_order(tmp_path):
    write_sorted(tmp_path / "a.parquet", ROWS)
    with FolderServer(tmp_path) as server:
        dataset = rf.ParquetDataset(f"{server.url}/a.parquet", storage_options={"timeout": 2, "max_retries": 0})
        shuffled = loader(dataset, 250, **OPTIONS)
        server.stall()
        with pytest.raises(rf.DataError, match=r"a\.parquet"):
            shuffled.state_dict()
        server.stalls = False
        assert spread(ROWS // 20_000, shuffled) < 1.35


@pytest.mark.parametrize("where", [None, pc.field("noise") > 9], ids=["all", "filtered"])
def test_pyarrow_reads_a_windows_stripes_together(tmp_path, where):
    columns = {"id": ROWS, "label": ROWS // 400, "noise": MIXED % 50, "tags": MIXED.reshape(-1, 1).tolist()}
    batches = {}
    for codec in ("snappy", "brotli"):
        path = write(tmp_path / f"{codec}.parquet", columns, row_group_size=20_000, compression=codec)
        batches[codec] = list(feed := loader(rf.ParquetDataset(path, where=where), 500, shuffle=True, memory="2MiB"))
    assert ids(batches["brotli"]) == ids(batches["snappy"])
    assert all((batch["tags"].ravel() == MIXED[batch["id"]]).all() for batch in batches["brotli"])
    # A few windows meet two row groups each, in hundreds of stripes.
    assert 0 < feed.stats()["decoders"]["label"]["pyarrow"] < 150


def test_looking_for_an_order_does_not_import_pandas(tmp_path):
    path = write(tmp_path / "a.parquet", {"label": ROWS // 400, "x": CHANCE}, row_group_size=500)
    program = f"""
import sys, rowfeed
batch = next(iter(rowfeed.Loader({str(path)!r}, 1000, output="numpy", **{OPTIONS})))
print(len(set(batch["label"])) > 90, "pandas" in sys.modules)
"""
    assert run_python(program).stdout == "True False\n"
