"""Coverage and equal steps, on real files."""

import random

import numpy as np
import pytest
from resuming import ids_by_step, on_ranks, real_ids
from support import ids, loader, write, write_ids

import rowfeed as rf

LAYOUTS = {
    "5 rows": ([[5]], 2, 2),
    "files of 1 and 9 rows": ([[1], [9]], 2, 2),
    "fewer files than ranks": ([[20], [13]], 5, 3),
    "empty files and row groups": ([[], [0, 4, 0], [0], [11, 1]], 3, 2),
    "one giant row group": ([[1], [1000], [2]], 7, 16),
}


def all_ids(batches_by_rank):
    return [row for step in ids_by_step(batches_by_rank) for row in step]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("tail", ["short", "drop", "pad"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_take_equal_steps_and_each_row_once(tmp_path, layout, tail, shuffle):
    files, world_size, batch_size = LAYOUTS[layout]
    source, rows = write_ids(tmp_path, *files), sum(map(sum, files))
    batches, _ = on_ranks(source, world_size, batch_size, tail=tail, shuffle=shuffle)
    seen, sizes = all_ids(batches), {len(batch["id"]) for its in batches for batch in its}
    assert len(batches[0]) == len(loader(source, batch_size, tail=tail, rank=world_size - 1, world_size=world_size))
    assert len(set(seen)) == len(seen) == (rows - rows % (world_size * batch_size) if tail == "drop" else rows)
    assert sizes <= set(range(1, batch_size + 1)) if tail == "short" else sizes == {batch_size}


def test_a_rank_that_would_run_out_early_keeps_a_row_for_the_last_step(tmp_path):
    batches, _ = on_ranks(write_ids(tmp_path, [5]), 2, 2)
    assert [[batch["id"].tolist() for batch in its] for its in batches] == [[[0, 1], [2]], [[3], [4]]]


@pytest.mark.parametrize(("rows", "world_size", "batch_size"), [(3, 4, 2), (5, 2, 1)])
def test_rows_that_cannot_be_split_name_the_padded_tail(tmp_path, rows, world_size, batch_size):
    source = write_ids(tmp_path, [rows])
    for rank in range(world_size):
        with pytest.raises(ValueError, match="tail='pad'"):
            next(iter(loader(source, batch_size, rank=rank, world_size=world_size)))
    assert sorted(all_ids(on_ranks(source, world_size, batch_size, tail="pad")[0])) == list(range(rows))


@pytest.mark.parametrize("batch_size", [1, 2, 4, 10, 11, 32])
def test_21_padded_rows_on_2_ranks(tmp_path, batch_size):
    columns = {"id": "id", "row": rf.RowIndex()}
    batches, _ = on_ranks(write_ids(tmp_path, [21]), 2, batch_size, tail="pad", shuffle=True, columns=columns)
    assert len(batches[0]) == -(-11 // batch_size)
    assert sorted(all_ids(batches)) == list(range(21))
    for batch in batches[0] + batches[1]:
        assert batch["valid"].dtype == bool
        assert batch["row"].tolist() == np.where(batch["valid"], batch["id"], -1).tolist()


def test_a_dropped_tail_that_is_the_whole_epoch_is_not_silent(tmp_path):
    small = loader(write_ids(tmp_path, [3]), 4, tail="drop")
    assert len(small) == 0
    with pytest.raises(ValueError, match="no batches"):
        next(small.steps())
    assert small.epoch == 0
    with pytest.warns(rf.RowfeedWarning, match="epoch is empty"):
        assert list(small) == []
    assert small.epoch == 1


def test_a_dataset_without_rows_has_empty_epochs(tmp_path):
    empty = loader(write_ids(tmp_path, [0]), 4, shuffle=True, rank=1, world_size=2)
    assert (len(empty), list(empty), list(empty), empty.epoch) == (0, [], [], 2)
    with pytest.raises(ValueError, match="no rows"):
        next(empty.steps(1))


def test_a_dropped_tail_is_other_rows_in_each_epoch(tmp_path):
    dropping = loader(write_ids(tmp_path, [10, 9]), 4, tail="drop", shuffle=True)
    assert {row for _ in range(5) for row in ids(dropping)} == set(range(19))


@pytest.mark.parametrize("power", [1, 3, 6, 8, 12, 16])
def test_lengths_at_and_beside_powers_of_two(tmp_path, power):
    for rows in range(2**power - 1, 2**power + 2):
        source = write_ids(tmp_path / str(rows), [rows])
        for world_size, window_rows in (1, None), (2, 2 ** (power - 1)):
            options = {"shuffle": True, "tail": "pad", "window_rows": window_rows}
            batches, _ = on_ranks(source, world_size, 2 ** (power - 1), **options)
            assert sorted(all_ids(batches)) == list(range(rows))


def test_unshuffled_lanes_are_contiguous_and_in_file_order(tmp_path):
    batches, _ = on_ranks(write_ids(tmp_path, [7, 3], [12], [1, 8]), 3, 4)
    assert list(map(ids, batches)) == [list(range(11)), list(range(11, 21)), list(range(21, 31))]


@pytest.mark.parametrize("tail", ["short", "drop", "pad"])
def test_pinned_lanes_give_the_same_global_batches_on_any_world_size(tmp_path, tail):
    source, options = write_ids(tmp_path, [9] * 20, [37]), {"shuffle": True, "lanes": 6, "tail": tail}
    expected = ids_by_step(on_ranks(source, 1, 12, **options)[0])
    for world_size in 2, 3, 6:
        assert ids_by_step(on_ranks(source, world_size, 12 // world_size, **options)[0]) == expected
    before, state = on_ranks(source, 3, 4, steps=5, **options)
    assert ids_by_step(before) + ids_by_step(on_ranks(source, 2, 6, state, **options)[0]) == expected


@pytest.mark.parametrize(
    ("lanes", "batch_size", "message"),
    [(3, 6, "multiple of the world size"), (8, 6, "divide the global batch"), (1 << 21, 1 << 21, "at most")],
)
def test_lanes_that_do_not_divide(tmp_path, lanes, batch_size, message):
    with pytest.raises(ValueError, match=message):
        loader(write_ids(tmp_path, [99]), batch_size, lanes=lanes, rank=0, world_size=2)


def test_the_rank_is_found_at_first_use(tmp_path, monkeypatch):
    early = loader(write_ids(tmp_path, [12]), 2)
    iterator = iter(early)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert (len(early), ids(iterator)) == (2, [8, 9, 10, 11])


@pytest.mark.parametrize("seed", range(6))
def test_no_row_is_lost_or_repeated_through_resizes(tmp_path, seed):
    rng = random.Random(seed)
    files = [[rng.choice([0, 1, 7, 30, 200]) for _ in range(rng.randrange(9))] for _ in range(4)] + [[400]]
    source, seen, state = rf.ParquetDataset(write_ids(tmp_path, *files)), [], None
    options = {"shuffle": seed > 0, "window_rows": rng.choice([None, 13, 150])}
    for _ in range(5):
        tail = rng.choice(["short", "drop", "pad"])
        batches, state = on_ranks(source, rng.randint(1, 5), rng.randint(2, 5), state, 3, tail=tail, **options)
        seen += all_ids(batches)
    batches, state = on_ranks(source, 3, 16, state, tail="pad", threads=2, **options)
    assert sorted(seen + all_ids(batches)) == list(range(len(source)))
    assert (state["epoch"], state["cuts"]) == (1, "")


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_one_batch_and_then_another_world_size(tmp_path, before, after, shuffle):
    source = write_ids(tmp_path, [6, 5], [9])
    first, state = on_ranks(source, before, 3, steps=1, shuffle=shuffle)
    rest, _ = on_ranks(source, after, 3, state, shuffle=shuffle)
    assert sorted(all_ids(first) + all_ids(rest)) == list(range(20))


def test_the_length_counts_steps_done_and_to_come_after_a_resize(tmp_path):
    source = write_ids(tmp_path, [100])
    resized = loader(source, 5, rank=1, world_size=4)
    resized.load_state_dict(on_ranks(source, 1, 10, steps=4)[1])
    assert len(resized) == 4 + 3
    assert [len(resized) for _ in resized] == [7, 7, 5]


def test_a_remainder_too_small_for_the_new_ranks_names_the_padded_tail(tmp_path):
    source = write_ids(tmp_path, [10])
    _, state = on_ranks(source, 1, 4, steps=2)
    with pytest.raises(ValueError, match=r"2 rows that are left.*tail='pad'"):
        on_ranks(source, 3, 4, state)
    assert [real_ids(its[0]) for its in on_ranks(source, 3, 4, state, tail="pad")[0]] == [[8], [9], []]
    assert on_ranks(source, 3, 4, state, tail="drop")[1]["epoch"] == 1


@pytest.fixture(scope="module", params=[128, 1], ids=["many row groups", "one giant row group"])
def noise(request, tmp_path_factory):
    rows, rng = 1 << 19, np.random.default_rng(0)
    columns = {"id": np.arange(rows), "x": rng.random(rows), "y": rng.random(rows)}
    options = {"row_group_size": rows // request.param, "data_page_size": 32768, "use_dictionary": False}
    return rf.ParquetDataset(write(tmp_path_factory.mktemp("noise") / "noise.parquet", columns, **options))


def bytes_read(source, state=None, **options):
    with loader(source, 1024, **options) as reader:
        if state:
            reader.load_state_dict(state)
        assert sum(1 for _ in reader)
        return reader.stats()["bytes_read"]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("world_size", [3, 8])
def test_each_rank_reads_about_its_share_of_the_bytes(noise, world_size, shuffle):
    share = bytes_read(noise) / world_size
    assert share > 16 * len(noise) / world_size
    for rank in range(world_size):
        assert 0.9 < bytes_read(noise, rank=rank, world_size=world_size, shuffle=shuffle) / share < 1.3


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_resume_does_not_read_again_what_was_handed_over(noise, shuffle):
    options = {"shuffle": shuffle, "window_rows": len(noise) // 16}
    _, state = on_ranks(noise, 1, 1024, steps=500, **options)
    assert bytes_read(noise, state, **options) < bytes_read(noise, **options) / 10
