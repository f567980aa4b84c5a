"""How well rows are mixed, what the order depends on, and the random numbers of transforms.

Seeds are fixed, so the statistics cannot fail by chance. Their bounds are about four standard deviations.
"""

from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
from resuming import on_ranks
from support import assert_uniform, ids, loader, write, write_ids

import rowfeed as rf
from rowfeed._order import hashing


@pytest.fixture(scope="module")
def groups(tmp_path_factory):
    """64 row groups of 250 rows."""
    return rf.ParquetDataset(write_ids(tmp_path_factory.mktemp("ids"), *[[250] * 16] * 4))


def order(source, epoch=0, batch_size=1000, **options):
    shuffled = loader(source, batch_size, **{"shuffle": True, **options})
    shuffled.set_epoch(epoch)
    return np.array(ids(shuffled))


def test_all_orders_of_a_window_are_equally_likely(tmp_path):
    shuffled = loader(write_ids(tmp_path, [4]), 4, shuffle=True, threads=0)
    assert_uniform(Counter(tuple(batch["id"]) for batch in shuffled.steps(720)).values(), 24)


def test_all_orders_of_row_groups_are_equally_likely():
    keys = [hashing.key(hashing.GROUPS, seed, epoch) for seed in range(60) for epoch in range(60)]
    assert len(set(keys)) == len(keys)
    assert_uniform(Counter(tuple(hashing.permutation(key, 5)) for key in keys).values(), 120)


def test_a_rows_place_says_nothing_of_its_place_in_the_files_or_of_its_neighbour(groups):
    rows = order(groups)
    for first, second in (np.arange(len(rows)), rows), (rows[:-1], rows[1:]), (rows, order(groups, epoch=1)):
        assert_uniform(np.bincount(first // 1000 * 16 + second // 1000), 256)
        assert_uniform(np.bincount(first % 16 * 16 + second % 16), 256)
    assert np.mean(np.diff(rows) > 0) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("window_rows", [200, 2000])
def test_each_batch_draws_evenly_from_eight_row_groups_however_small_the_window(groups, window_rows):
    batches = order(groups, window_rows=window_rows).reshape(-1, 200) // 250
    for batch in batches:
        shares = Counter(batch.tolist()).values()
        assert len(shares) == 8
        assert 8 <= min(shares) <= max(shares) <= 44
    assert np.mean(batches[:, 1:] == batches[:, :-1]) == pytest.approx(1 / 8, abs=0.012)


def test_a_rank_gets_other_row_groups_in_each_epoch(groups):
    seen = Counter(row // 250 for epoch in range(32) for row in order(groups, epoch, rank=3, world_size=4))
    assert len(seen) == 64
    assert max(seen.values()) < 18 * 250


def test_seed_0_in_epoch_1_differs_from_seed_1_in_epoch_0(groups):
    assert np.mean(order(groups, epoch=1, seed=0) == order(groups, epoch=0, seed=1)) < 0.001


def test_ranks_shuffle_their_windows_differently(groups):
    first, second = (order(groups, rank=rank, world_size=2) % 250 for rank in (0, 1))
    assert np.mean(first == second) < 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 0},
        {"threads": 5},
        {"batch_size": 37},
        {"memory": "8MiB"},
        {"columns": {"id": rf.RowIndex()}},
        {"columns": {"id": rf.Column("id", dtype="float32")}},
    ],
    ids=str,
)
def test_only_the_window_and_the_lanes_shape_the_order(groups, options):
    fixed = {"window_rows": 900, "rank": 1, "world_size": 3}
    assert order(groups, **fixed, **options).tolist() == order(groups, **fixed).tolist()


def test_the_decoder_does_not_shape_the_order(tmp_path):
    table = pq.read_table(write_ids(tmp_path / "plain", [300] * 10))
    options = {"column_encoding": "DELTA_BINARY_PACKED", "use_dictionary": False, "compression": "brotli"}
    other = write(tmp_path / "other.parquet", table, row_group_size=300, **options)
    assert order(other, window_rows=500).tolist() == order(tmp_path / "plain", window_rows=500).tolist()


@pytest.mark.filterwarnings("ignore:The loader's buffers need")
def test_a_window_beyond_the_memory_is_slower_but_the_same(tmp_path):
    source = write_ids(tmp_path, [20_000] * 3)
    with pytest.warns(rf.RowfeedWarning, match="several passes|buffers need") as warnings:
        squeezed = order(source, window_rows=60_000, memory="1MiB")
    assert "several passes" in str(warnings[0].message)
    assert squeezed.tolist() == order(source, window_rows=60_000).tolist()


def test_memory_too_small_to_mix_is_not_silent(groups):
    with pytest.warns(rf.RowfeedWarning, match="too small to mix|buffers need") as warnings:
        assert sorted(order(groups, memory="32KiB")) == list(range(len(groups)))
    assert "too small to mix" in str(warnings[0].message)


def draws(source, world_size=1, batch_size=4, steps=None, **options):
    """A random number for each step of each rank, by the id of its first row."""

    def draw(batch, rng):
        assert isinstance(rng, np.random.Generator)
        return int(batch["id"][0]), int(rng.integers(1 << 62))

    batches, _ = on_ranks(source, world_size, batch_size, steps=steps, transform=draw, **options)
    return [step for its in batches for step in its]


@pytest.mark.parametrize("shuffle", [False, True])
def test_rng_is_keyed_by_the_place_of_the_first_row(tmp_path, shuffle):
    source, options = write_ids(tmp_path, [8] * 12), {"shuffle": shuffle, "window_rows": 20}
    by_row = dict(draws(source, **options))
    assert dict(draws(source, threads=3, **options)) == by_row
    assert dict(draws(source, batch_size=8, **options)).items() <= by_row.items()
    assert set(dict(draws(source, world_size=2, **options)).values()) == set(by_row.values())


def test_rng_differs_by_seed_epoch_rank_and_step(tmp_path):
    # The last step of three of the ranks is all padding.
    source, options = write_ids(tmp_path, [17]), {"steps": 6, "tail": "pad"}
    numbers = [number for seed in (0, 1) for _, number in draws(source, 4, 2, seed=seed, **options)]
    assert len(set(numbers)) == len(numbers) == 48
