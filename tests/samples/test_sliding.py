import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from resuming import assert_resumes_from_every_step, ids_by_step, on_ranks
from s3_support import same_batches
from support import loader, one_batch, write

import rowfeed as rf


def episodes(seed, rows=500):
    rng = np.random.default_rng(seed)
    return pa.table(
        {
            "id": np.arange(rows),
            "episode": (rng.random(rows) < 0.06).cumsum() % 3,
            "action": pa.FixedSizeListArray.from_arrays(rng.random(3 * rows, "float32"), 3),
            "reward": rng.random(rows),
        }
    )


def neighbours(episode, offsets):
    """For each row, the rows that it shows, and whether each is the one asked for."""
    edges = np.r_[0, np.flatnonzero(np.diff(episode)) + 1, len(episode)]
    rows = np.arange(len(episode))
    run, wanted = np.searchsorted(edges, rows, "right"), rows[:, None] + np.array(offsets)
    found = wanted.clip(edges[run - 1, None], edges[run, None] - 1)
    return found, found == wanted


@pytest.mark.parametrize("seed", range(24))
def test_against_numpy(tmp_path, seed):
    rng, table = np.random.default_rng(seed), episodes(seed)
    cuts = [0, *sorted(rng.integers(500, size=3)), 500]
    for number in range(4):
        part = table[cuts[number] : cuts[number + 1]]
        write(tmp_path / f"{number}.parquet", part, row_group_size=int(rng.integers(3, 60)), data_page_size=128)
    dataset = rf.ParquetDataset(table if seed % 5 == 4 else tmp_path)
    if seed % 2:
        dataset = rf.ParquetDataset(dataset, where=pc.field("reward") > 0.2).split(0.3)[0]
    kept = dataset.head(500)
    ids, action = kept["id"].to_numpy(), np.array(kept["action"].to_pylist(), "float32")
    near, far = (rng.integers(-size, size, rng.integers(1, 6)).tolist() for size in (6, 80))
    columns = {
        "id": "id",
        "action": rf.Sliding("action", near, within="episode"),
        "stack": rf.Sliding(rf.Stack(["id", "action"]), [1, 2], within=["episode"], dtype="float32"),
        "far": rf.Sliding("id", far if seed % 4 else [0]),
    }
    expected = {
        "action": (action, *neighbours(kept["episode"], near)),
        "stack": (np.column_stack([ids, action]).astype("float32"), *neighbours(kept["episode"], [1, 2])),
        "far": (ids, *neighbours(np.zeros(len(ids)), columns["far"].offsets)),
    }
    shuffle, world_size = [False, True, "full", True][seed // 2 % 4], int(rng.integers(1, 4))
    options = {"columns": columns, "shuffle": shuffle, "tail": rng.choice(["short", "pad"]), "threads": seed % 3}
    options |= {"window_rows": 64} if shuffle is True else {}
    options |= {"lanes": 6} if seed % 3 == 0 else {}
    before, state = on_ranks(dataset, world_size, 12, steps=3, **options)
    after, _ = on_ranks(dataset, 4 - world_size, 18, state, **options)
    assert sorted(row for step in ids_by_step(before) + ids_by_step(after) for row in step) == ids.tolist()

    for batch in (batch for rank in before + after for batch in rank):
        valid = batch.get("valid", np.ones(len(batch["id"]), bool))
        rows = np.searchsorted(ids, batch["id"][valid])
        for key, (values, found, mask) in expected.items():
            np.testing.assert_array_equal(batch[key][valid], values[found[rows]], strict=True)
            np.testing.assert_array_equal(batch[f"{key}_mask"][valid], mask[rows], strict=True)
            assert not batch[key][~valid].any()
            assert not batch[f"{key}_mask"][~valid].any()


def test_resumes_from_every_step(tmp_path):
    path, columns = write(tmp_path / "a.parquet", episodes(0, 90), row_group_size=8), [rf.Sliding("id", [-2, 3])]
    assert_resumes_from_every_step(lambda: loader(path, 16, columns=columns, shuffle=True, window_rows=32))


def test_tables_map_dataset_and_store(tmp_path):
    path = write(tmp_path / "a.parquet", {"e": list("aab"), "x": [1, 2, 3]})
    columns = [rf.Sliding("x", range(2), within="e")]
    expected = {"x": [[1, 2], [2, 2], [3, 3]], "x_mask": [[True, True], [True, False], [True, False]]}
    assert one_batch(path, columns, output="arrow").to_pydict() == expected
    assert {key: value.tolist() for key, value in rf.MapDataset(path, columns=columns)[:].items()} == expected

    path = write(tmp_path / "b.parquet", {"e": np.arange(300_000) // 7, "x": np.arange(300_000)})
    for _ in range(2):
        rows = rf.MapDataset(path, columns=columns, memory="2MiB", store=tmp_path / "store")
        assert rows[[5, 6]]["x"].tolist() == [[5, 6], [6, 6]]
    assert list((tmp_path / "store").glob("*.rows"))


def test_each_source_of_a_mix_has_its_own_neighbours():
    mix = rf.Mix([({"id": np.arange(5)}, 1), ({"id": np.arange(100, 130)}, 1)], rows=60)
    for batch in loader(mix, 7, columns={"id": "id", "next": rf.Sliding("id", [1])}, shuffle=True):
        is_last = np.isin(batch["id"], [4, 129])
        assert batch["next"][:, 0].tolist() == np.where(is_last, batch["id"], batch["id"] + 1).tolist()
        assert batch["next_mask"][:, 0].tolist() == (~is_last).tolist()


def test_a_fault_is_named_where_it_lies(tmp_path):
    path = write(tmp_path / "a.parquet", {"x": [0, 1, 2, None]}, row_group_size=3)
    with loader(path, 1, columns=[rf.Sliding("x", [1])]) as batches:
        assert [batch["x"].item() for batch in batches.steps(2)] == [1, 2]
        with pytest.raises(rf.DataError, match=r"a\.parquet, row group 1, row 0, column 'x': it holds a null"):
            next(batches.steps(1))
    assert one_batch(path, {"x": rf.Sliding(rf.Stack(["x"], fill=9), [1])})["x"].ravel().tolist() == [1, 2, 9, 9]


def test_long_stretches_of_vectors_with_a_few_odd_ones(tmp_path):
    values = np.arange(3 * 2000.0).reshape(-1, 3)
    lists = [None if row == 700 else each for row, each in enumerate(values.tolist())]
    values[700] = np.nan
    path, columns = write(tmp_path / "a.parquet", {"x": lists}, data_page_size=4096), [rf.Sliding("x", range(-2, 3))]
    found, _ = neighbours(np.zeros(2000), range(-2, 3))
    np.testing.assert_array_equal(one_batch(path, columns)["x"], values[found], strict=True)
    # Together, these two take as much room as they should.
    lists[1500:1502] = [1.0, 2], [3.0, 4, 5, 6]
    with pytest.raises(rf.DataError, match="row 1500, column 'x': the list has 2 values, not 3"):
        one_batch(write(path, {"x": lists}), columns)


def test_remote_files_give_the_same_batches(tmp_path, s3):
    write(tmp_path / "data" / "a.parquet", episodes(0, 3000), row_group_size=250, data_page_size=512)
    remote = rf.ParquetDataset(s3.upload(tmp_path / "data", "data"), storage_options=s3.options)
    columns = [rf.Sliding("action", [-9, 0, 9], within="episode")]
    options = {"columns": columns, "shuffle": True, "window_rows": 400, "rank": 1, "world_size": 2}
    same_batches(loader(tmp_path / "data", 50, **options), loader(remote, 50, **options))


def test_a_damaged_neighbour_is_an_error(tmp_path):
    path = write(tmp_path / "a.parquet", {"x": np.arange(20)}, row_group_size=10, use_dictionary=False)
    start, data = pq.read_metadata(path).row_group(1).column(0).data_page_offset, bytearray(path.read_bytes())
    data[start : start + 8] = b"\xff" * 8
    path.write_bytes(data)
    with loader(path, 1, columns=[rf.Sliding("x", [2])], rank=0, world_size=2) as batches:
        assert [batch["x"].item() for batch in batches.steps(8)] == list(range(2, 10))
        with pytest.raises(rf.DataError, match=r"row group 1, column 'x'"):
            next(batches.steps(1))


def test_bad_arguments():
    for offsets in (3, "12", [0.5], {1, 2}):
        with pytest.raises(TypeError, match="offset"):
            rf.Sliding("x", offsets)
    for offsets in ([], range(10**12), [1 << 62]):
        with pytest.raises(ValueError, match="offset"):
            rf.Sliding("x", offsets)
    with pytest.raises(ValueError, match="no column 'episod'"):
        one_batch(episodes(0), [rf.Sliding("id", [0], within="episod")])
    with pytest.raises(ValueError, match="use Category"):
        one_batch(pa.table({"t": ["a"]}), [rf.Sliding("t", [0])])


def test_sorted_data_of_ten_times_the_memory(tmp_path):
    rows, memory = 330_000, 4 << 20
    vectors = pa.FixedSizeListArray.from_arrays(np.zeros(32 * rows, "float32"), 32)
    table = {"id": np.arange(rows), "label": np.arange(rows) * 4 // rows, "x": vectors}
    columns = {"id": rf.Sliding("id", [0, 3]), "label": "label", "x": rf.Sliding("x", [-1, 0])}
    path = write(tmp_path / "a.parquet", table, row_group_size=10_000)
    with loader(path, 100, columns=columns, shuffle=True, memory=memory) as batches:
        seen, means = zip(*((batch["id"].copy(), batch["label"].mean()) for batch in batches), strict=True)
        assert batches.stats()["peak_buffer_bytes"] <= memory
    own, later = np.concatenate(seen).T
    assert np.array_equal(np.sort(own), np.arange(rows))
    assert np.array_equal(later, np.minimum(own + 3, rows - 1))
    assert np.std(means) < 1.3 * np.std(range(4)) / 10
