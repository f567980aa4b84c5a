"""shuffle="full": one permutation of all rows in each epoch.

Seeds are fixed, so the statistics cannot fail by chance. Their bounds are about four standard deviations.
"""

import math
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from resuming import assert_resumes_from_every_step, ids_by_step, on_ranks, plain, saved
from support import assert_uniform, ids, loader, write, write_ids
from token_support import packed, rows_in, write_lists, write_megatron

import rowfeed as rf
from rowfeed._order.full import FullEpoch
from rowfeed._order.plan import EpochPlan, Share
from rowfeed._order.position import Position
from rowfeed._order.quotas import Proportions

FULL = {"shuffle": "full"}


def epochs(rows, count, seed=0, start=0, places=None):
    """[count, places]: the order of the first epochs, without any file."""
    plan = EpochPlan(rows, Share.of(0, 1, None, 1, "short"), Position())
    starts, counts = start + np.arange(count) * rows, np.full(count, places or rows)
    (draws,) = FullEpoch(Proportions(rows, [rows], None), seed, plan).draws_among(0, starts, counts)
    return np.frombuffer(draws.rows().evaluate(), np.int32).reshape(count, -1).astype(np.int64)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return rf.ParquetDataset(write_ids(tmp_path_factory.mktemp("ids"), [40, 0, 7], [1], [55]))


def test_each_epoch_is_a_permutation():
    for rows in [*range(1, 300), 1023, 1024, 1025, 65_535, 65_536, 65_537]:
        assert (np.sort(epochs(rows, 2), axis=1) == np.arange(rows)).all()


@pytest.mark.parametrize("rows", [2, 3, 4, 5, 6, 7])
def test_all_orders_of_a_few_rows_are_equally_likely(rows):
    orders = epochs(rows, 30 * max(math.factorial(rows), 100))
    assert_uniform(np.unique(orders @ rows ** np.arange(rows), return_counts=True)[1], math.factorial(rows))


@pytest.mark.parametrize("rows", [15, 16, 17, 63, 64, 65, 257, 1021])
def test_two_places_hold_any_two_rows_equally_often(rows):
    orders = epochs(rows, min(8 * rows * rows, 400_000), places=min(rows, 33))
    for other in (1, 4, min(rows - 1, 32)):
        assert_uniform(np.bincount((orders[:, other] - orders[:, 0]) % rows)[1:], rows - 1)
        assert_uniform(np.bincount(orders[:, other]), rows)


@pytest.mark.parametrize("rows", [8, 16, 17, 256, 300])
def test_odd_and_even_permutations_are_equally_likely(rows):
    inversions = [np.triu(order[:, None] > order).sum() for order in epochs(rows, 600)]
    assert_uniform(np.bincount(np.array(inversions) % 2), 2)


@pytest.mark.parametrize("rows", [65_536, 1_000_003, 2**31 - 1, 2**31])
def test_a_row_says_nothing_of_its_neighbours_or_of_the_next_epoch(rows):
    order, following = epochs(rows, 2, start=rows - 60_000, places=60_000)
    assert 0 <= order.min() <= order.max() < rows
    assert len(np.unique(order)) == len(order)
    for first, second in (order[:-1], order[1:]), (order[:-256], order[256:]), (order, following):
        assert_uniform(np.bincount(first * 16 // rows * 16 + second * 16 // rows), 256)
        assert_uniform(np.bincount(first % 16 * 16 + second % 16), 256)


def test_the_order_is_frozen():
    """Saved states stand for these."""
    assert epochs(10, 2).tolist() == [[9, 6, 3, 4, 7, 5, 8, 1, 0, 2], [0, 1, 3, 2, 9, 6, 4, 5, 8, 7]]
    assert epochs(1000, 1, seed=7, places=4).tolist() == [[753, 560, 802, 457]]
    assert epochs(2**31, 1, seed=-1, places=3).tolist() == [[1203270590, 2094504113, 1167017780]]


def test_the_order_follows_from_the_seed_the_epoch_and_the_row_count_alone(source, tmp_path):
    expected = epochs(103, 2, seed=3).ravel().tolist()
    for files, options in (source, {"threads": 0}), (write_ids(tmp_path, [103]), {"threads": 3, "memory": "1MiB"}):
        with loader(files, 10, seed=3, **FULL, **options) as shuffled:
            assert ids(shuffled) + ids(shuffled) == expected
    assert ids(loader(source, 10, seed=4, **FULL)) != expected[:103]


@pytest.mark.parametrize("tail", ["short", "drop", "pad"])
def test_every_world_size_gets_the_same_global_batches(source, tail):
    order = epochs(103, 1)[0].tolist()
    expected = [order[start : start + 12] for start in range(0, 96 if tail == "drop" else 103, 12)]
    for world_size, lanes in (1, None), (2, None), (3, None), (6, None), (2, 6):
        batches, _ = on_ranks(source, world_size, 12 // world_size, tail=tail, lanes=lanes, **FULL)
        assert ids_by_step(batches) == expected


@pytest.mark.parametrize("seed", range(12))
def test_resizes_go_on_with_the_same_order(source, seed):
    rng, state, seen = random.Random(seed), None, []
    while not state or not state["epoch"]:
        world_size, batch_size = rng.randint(1, 5), rng.randint(2, 7)
        tail = rng.choice(["short", "pad"]) if len(seen) < 70 else "pad"
        steps = rng.randint(1, 2) if len(seen) < 33 else None
        batches, state = on_ranks(source, world_size, batch_size, state, steps, tail=tail, **FULL)
        seen += [row for step in ids_by_step(batches) for row in step]
    assert seen == epochs(103, 1)[0].tolist()


def test_it_resumes_from_every_step_with_a_transforms_random_numbers(source):
    def noisy(batch, rng):
        return {**batch, "noise": rng.random(1)}

    for data in source, rf.Mix([(source, 1), (source.split(0.2, seed=0)[1], 2)], rows=90):
        options = {"transform": noisy, "rank": 1, "world_size": 2, "tail": "pad", **FULL}
        batches = assert_resumes_from_every_step(lambda data=data, options=options: loader(data, 12, **options))
        assert len({batch["noise"][0] for batch in batches}) == len(batches)


def test_a_state_belongs_to_one_kind_of_shuffle(source):
    with pytest.raises(rf.StateError, match=r"shuffle is True, and this loader's is 'full'"):
        loader(source, 4, **FULL).load_state_dict(saved(loader(source, 4, shuffle=True)))


@pytest.mark.parametrize("rows", [150, 10**15])
def test_a_mix_keeps_its_shares_and_uses_up_each_source_before_a_row_comes_again(tmp_path, rows):
    parts = [write(tmp_path / f"{n}.parquet", {"id": np.arange(size) + 100 * n}) for n, size in enumerate([70, 9, 1])]
    mix = rf.Mix(list(zip(parts, [6, 3, 1], strict=True)), rows=rows)
    steps = ids_by_step(on_ranks(mix, 3, 10, steps=12, **FULL)[0])
    assert steps == ids_by_step(on_ranks(mix, 1, 30, steps=12, **FULL)[0])
    assert all(Counter(row // 100 for row in step) == {0: 18, 1: 9, 2: 3} for step in steps)
    for number, size in enumerate([70, 9]):
        drawn = [row % 100 for step in steps for row in step if row // 100 == number]
        cycles = [drawn[start : start + size] for start in range(0, len(drawn) - size + 1, size)]
        assert all(sorted(cycle) == list(range(size)) for cycle in cycles)
        assert cycles[0] != cycles[1]


@pytest.mark.parametrize("output", ["numpy", "arrow"])
def test_every_kind_of_column_gives_the_rows_that_it_gives_in_order(tmp_path, output):
    rows = np.arange(300)
    table = {
        "id": rows,
        "holes": pa.array(rows, mask=rows % 7 == 0),
        "word": [f"w{row % 11}" for row in rows],
        "list": [list(range(row % 5)) for row in rows],
        "chat": [[{"role": "user", "content": str(row)}] * (row % 3) for row in rows],
        "map": pa.array([[(str(row), row)] for row in rows], pa.map_(pa.string(), pa.int64())),
    }
    dataset = rf.ParquetDataset(write(tmp_path / "a.parquet", table, row_group_size=64), where=pc.field("id") != 70)
    columns = {name: name for name in table} | {"row": rf.RowIndex(), "category": rf.Category("word", buckets=5)}
    columns |= {"padded": rf.Padded("list"), "stack": rf.Stack(["id", "id"], dtype="float32")}
    rest, _ = dataset.split(0.1, seed=0)
    options = {"columns": columns, "nulls": "mask", "output": output}
    in_order = [plain(batch) for batch in loader(rest, 1, **options)]
    assert [plain(batch) for batch in loader(rest, 1, **options, **FULL)] == [
        in_order[row] for row in epochs(len(rest), 1)[0]
    ]


@pytest.mark.parametrize("write_tokens", [write_lists, write_megatron])
def test_packed_tokens(tmp_path, write_tokens):
    documents = [list(range(1, 1 + length)) for length in range(1, 30)]
    write_tokens(tmp_path / ("a.parquet" if write_tokens is write_lists else "a"), documents)
    expected = packed(documents, 8)
    found = rows_in(loader(rf.TokenDataset(tmp_path, seq_len=8), 5, **FULL))
    assert found == [expected[row] for row in epochs(len(expected), 1)[0]]


def test_an_error_names_the_row_in_its_file_and_keeps_its_place(tmp_path):
    path = write(tmp_path / "a.parquet", {"id": [*range(57), 1000, *range(58, 100)]}, row_group_size=25)
    dataset, seen = rf.ParquetDataset(path, where=pc.field("id") != 51), []
    with pytest.raises(rf.DataError, match=r"a\.parquet, row group 2, row 7, column 'id'"):
        seen.extend(loader(dataset, 3, columns={"id": rf.Column("id", dtype="int8")}, **FULL))
    assert len(seen) == epochs(99, 1)[0].tolist().index(56) // 3


def test_no_rows(tmp_path):
    assert list(loader(write_ids(tmp_path, [0]), 4, **FULL)) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": "ful"}, "True or False, or 'full'"),
        ({"shuffle": "full", "window_rows": 10}, "takes no window_rows"),
        ({"shuffle": True, "store": "rows"}, "needs shuffle='full'"),
        ({"shuffle": "full", "store": "s3://bucket/rows"}, "on this machine"),
        ({"shuffle": "full", "store": True}, "path of a folder"),
    ],
)
def test_bad_arguments(source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loader(source, 4, **options)
