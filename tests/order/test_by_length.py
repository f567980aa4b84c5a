"""Batches by length, against the lengths that NumPy has drawn."""

import json
import pickle
import random
from collections import Counter
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
import pytest
from resuming import assert_resumes_from_every_step, ids_by_step, on_ranks, real_ids, saved
from support import ids, loader, write

import rowfeed as rf

COLUMNS = {"id": "id", "tokens": rf.Padded("tokens")}


def lognormal(rows, seed=0, median=20, sigma=0.7, most=200):
    return np.minimum(np.random.default_rng(seed).lognormal(np.log(median), sigma, rows), most).astype(int)


def table_of(lengths, first=0):
    """Each list repeats its row's id."""
    numbers = np.arange(first, first + len(lengths))
    tokens = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), np.repeat(numbers, lengths).astype("int32"))
    return pa.table({"id": numbers, "tokens": tokens, "seconds": np.float32(lengths) / 7, "count": lengths})


def all_ids(*jobs):
    return [row for by_rank in jobs for step in ids_by_step(by_rank) for row in step]


def check_budget(batches, lengths, by_length):
    for batch in batches:
        rows = real_ids(batch)
        assert len(rows) * max(lengths[rows], default=0) <= by_length.budget
        assert len(rows) <= (by_length.max_rows or len(rows))
        assert len(batch["id"]) == len(rows) or (len(batch["id"]), rows) == (1, [])


@pytest.mark.parametrize("seed", range(24))
def test_any_resizes_give_each_row_once_within_the_budget(tmp_path, seed):
    rng = random.Random(seed)
    lengths = lognormal(rng.choice([1, 7, 90, 600]), seed, sigma=rng.choice([0, 0.3, 1.2]))
    table, wanted = table_of(lengths), np.arange(len(lengths))
    source = rng.choice([table, write(tmp_path / "a.parquet", table, row_group_size=rng.choice([11, 64, 1000]))])
    if rng.random() < 0.3:
        source, wanted = rf.ParquetDataset(source, where=pc.field("count") != 20), wanted[lengths != 20]
    elif rng.random() < 0.3 and len(lengths) > 50:
        source = rf.ParquetDataset(source).split(0.3, by="id")[0]
        wanted = ids(loader(source, 100))
    column = rng.choice(["tokens", "seconds", "count"])
    measured, scale = (table["seconds"].to_numpy().astype(float), 1 / 6.9) if column == "seconds" else (lengths, 1)
    options = {"columns": COLUMNS, "shuffle": rng.choice([False, True, True, "full"]), "seed": seed}
    if options["shuffle"] != "full":
        options |= rng.choice([{}, {"window_rows": 50}])
    state, seen, epoch = None, [], 0
    while not epoch:
        by_length = rf.ByLength(column, rng.choice([200, 333, 900]) * scale, max_rows=rng.choice([None, 1, 6]))
        world, job = rng.choice([1, 2, 3, 5]), options | {"tail": rng.choice(["short", "pad"])}
        try:
            whole, _ = on_ranks(source, world, by_length, state, **job)
        except ValueError as error:
            if "tail='pad'" not in str(error) or job["tail"] == "pad":
                raise
            continue
        assert sorted(seen + all_ids(whole)) == list(wanted)
        for batches in whole:
            check_budget(batches, measured, by_length)
            assert job["tail"] == "pad" or all(len(batch["id"]) for batch in batches)
            for batch in batches:
                rows = real_ids(batch)
                assert batch["tokens"].sum(axis=1)[: len(rows)].tolist() == (lengths[rows] * rows).tolist()
        if not whole[0]:
            break
        steps = rng.randint(1, len(whole[0]))
        some, state = on_ranks(source, world, by_length, state, steps, **job, threads=rng.choice([0, 2]))
        assert ids_by_step(some) == ids_by_step(whole)[:steps]
        seen, epoch = seen + all_ids(some), state["epoch"]
        assert len(json.dumps(state)) < 1000


@pytest.mark.parametrize("seed", range(6))
def test_a_mix_keeps_its_shares_and_uses_up_each_source_before_it_repeats_a_row(tmp_path, seed):
    rng, sizes, weights = random.Random(seed), [400, 45, 130], [3, 2, 1]
    lengths, firsts = lognormal(sum(sizes), seed), np.cumsum([0, *sizes])
    paths = [
        write(tmp_path / f"{low}.parquet", table_of(lengths[low:high], low), row_group_size=16)
        for low, high in pairwise(firsts)
    ]
    mix, shuffle = rf.Mix(list(zip(paths, weights, strict=True)), rows=420), [False, True, "full"][seed % 3]
    options = {"columns": COLUMNS, "shuffle": shuffle, "tail": "pad"}
    options |= {} if shuffle == "full" else {"window_rows": rng.choice([20, 1000])}
    state, counts = None, np.zeros(len(lengths), int)
    while not state or state["epoch"] < 2:
        by_length, world = rf.ByLength("tokens", rng.choice([200, 500])), rng.choice([1, 2, 4])
        with loader(mix, by_length, rank=0, world_size=world, **options) as probe:
            before = 0
            if state:
                probe.load_state_dict(state)
                before = sum(int(cut.rpartition(":")[2]) for cut in state["cuts"].split())
            given = [each["rows"] for each in probe.stats()["sources"].values()]
            assert given == np.add.reduceat(counts, firsts[:-1]).tolist()
            steps = min(len(probe) - before, rng.randint(1, 25))
        batches, state = on_ranks(mix, world, by_length, state, steps, **options)
        check_budget(chain(*batches), lengths, by_length)
        for rows in ids_by_step(batches):
            np.add.at(counts, rows, 1)
            assert all(np.ptp(counts[low:high]) <= 1 for low, high in pairwise(firsts))
    assert np.add.reduceat(counts, firsts[:-1]).tolist() == [420, 280, 140]


@pytest.mark.parametrize("shuffle", [False, True, "full"])
@pytest.mark.parametrize("is_mix", [False, True])
def test_it_resumes_from_every_step_with_the_same_random_numbers(shuffle, is_mix):
    def noisy(batch, rng):
        return batch | {"noise": rng.random()}

    source = table_of(lognormal(70))
    source = rf.Mix([(source, 2), (table_of(lognormal(20, 1), 70), 1)], rows=75) if is_mix else source
    options = {"columns": ["id"], "shuffle": shuffle, "transform": noisy, "rank": 1, "world_size": 2, "threads": 0}
    options |= {} if shuffle == "full" else {"window_rows": 30}
    batches = assert_resumes_from_every_step(lambda: loader(source, rf.ByLength("tokens", 250), **options))
    assert len({batch["noise"] for batch in batches}) == len(batches)


@pytest.mark.parametrize(("shuffle", "world"), [(True, 1), (True, 8), (False, 3), ("full", 4)])
def test_lognormal_lengths_are_padded_little_and_fill_the_budget(tmp_path, shuffle, world):
    lengths = lognormal(20_000, median=200, sigma=0.8, most=4096)
    path = write(tmp_path / "a.parquet", {"id": np.arange(len(lengths)), "count": lengths}, row_group_size=500)
    window = {} if shuffle == "full" else {"window_rows": 5000}
    by_rank, _ = on_ranks(path, world, rf.ByLength("count", 8192), shuffle=shuffle, **window)
    batches = [batch["count"] for batches in by_rank for batch in batches]
    assert lengths.sum() / sum(len(batch) * batch.max() for batch in batches) > 0.95
    assert lengths.sum() / (8192 * len(batches)) > 0.89


@pytest.mark.parametrize("options", [{"shuffle": True}, {"shuffle": True, "window_rows": 300}, {"shuffle": "full"}])
def test_epochs_have_one_length_and_other_batches(tmp_path, options):
    table = pa.table({"id": np.arange(3000), "seconds": np.random.default_rng(0).lognormal(1, 0.6, 3000)})
    with loader(write(tmp_path / "a.parquet", table, row_group_size=37), rf.ByLength("seconds", 60), **options) as its:
        steps, epochs = len(its), []
        for _ in range(12):
            told, batches = len(its), list(its)
            assert told == len(batches) == steps
            assert sorted(ids(batches)) == list(range(3000))
            longest = [batch["seconds"].max() for batch in batches]
            assert abs(np.corrcoef(longest, np.arange(steps))[0, 1]) < 0.3
            epochs.append({frozenset(batch["id"].tolist()) for batch in batches})
    assert all(len(one & other) < steps / 10 for one, other in pairwise(epochs))


def test_equal_lengths_fill_the_budget_exactly_and_empty_rows_do_not_pile_up():
    sizes = [len(batch["n"]) for batch in loader(pa.table({"n": [1001] * 80}), rf.ByLength("n", 8008))]
    assert sizes == [8] * 10
    table = pa.table({"id": range(90), "tokens": [[1, 2]] * 10 + [[], None] * 40})
    assert [len(batch["id"]) for batch in loader(table, rf.ByLength("tokens", 20), columns=COLUMNS)] == [10] * 9


def test_dropping_the_tail_leaves_out_less_than_a_step():
    table, by_length = table_of(lognormal(500)), rf.ByLength("tokens", 400)
    (alone,), _ = on_ranks(table, 1, by_length, columns=["id"], shuffle=True)
    by_rank, _ = on_ranks(table, 8, by_length, columns=["id"], shuffle=True, tail="drop")
    kept = Counter(tuple(batch["id"]) for batches in by_rank for batch in batches)
    assert len(kept) == len(alone) // 8 * 8 < len(alone)
    assert kept <= Counter(tuple(batch["id"]) for batch in alone)
    with pytest.warns(rf.RowfeedWarning, match="fewer batches than there are ranks"):
        assert not list(loader(table, by_length, columns=["id"], rank=0, world_size=100, tail="drop"))


@pytest.mark.parametrize("is_mix", [False, True])
def test_a_skip_passes_over_epochs(is_mix):
    source = table_of(lognormal(300))
    source = rf.Mix([(source, 1), (table_of(lognormal(40, 1), 300), 1)], rows=100) if is_mix else source
    reader, skipper = (loader(source, rf.ByLength("tokens", 400), columns=["id"], shuffle=True) for _ in range(2))
    batches = list(reader.steps(75))
    skipper.skip(70)
    assert ids(pickle.loads(pickle.dumps(skipper)).steps(5)) == ids(skipper.steps(5)) == ids(batches[70:])


@pytest.mark.parametrize(
    "values",
    [
        pa.array([["a"] * n for n in (3, 1, 3, 1, 1)]),
        pa.array([[[1.0, 2.0]] * n for n in (3, 1, 3, 1, 1)], pa.large_list(pa.list_(pa.float32(), 2))),
        pa.array([[{"x": 1, "y": "a"}] * n for n in (3, 1, 3, 1, 1)]),
        pa.array([3, 1, 3, 1, 1], pa.uint8()),
        pa.array([3, 1, 3, 1, 1], pa.decimal128(5, 2)),
        pa.array([3, 1, 3, 1, 1]).dictionary_encode(),
    ],
    ids=lambda values: str(values.type),
)
def test_the_kinds_of_length(tmp_path, values):
    table = pa.table({"id": range(5), "outer": pa.StructArray.from_arrays([values], ["inner"])})
    remote = rf.ParquetDataset(str(write(tmp_path / "a.parquet", table)), filesystem=pyarrow.fs.LocalFileSystem())
    for source in table, tmp_path, remote:
        batches = loader(source, rf.ByLength("outer.inner", 3), columns=["id"])
        assert [batch["id"].tolist() for batch in batches] == [[0], [2], [1, 3, 4]]


def test_a_field_of_a_list_of_structs_has_the_lists_length():
    table = pa.table({"id": range(5), "objects": [[{"box": [1.0, 2.0]}] * n for n in (3, 1, 3, 1, 1)]})
    batches = loader(table, rf.ByLength("objects.box", 3), columns=["id"])
    assert [batch["id"].tolist() for batch in batches] == [[0], [2], [1, 3, 4]]


def test_data_ten_times_the_memory_stays_within_it(tmp_path):
    lengths = lognormal(30_000, median=300, most=4096)
    path = write(tmp_path / "a.parquet", table_of(lengths), row_group_size=500, data_page_size=1 << 14)
    assert 4 * lengths.sum() > 10 * (4 << 20)
    with loader(path, rf.ByLength("tokens", 4096), columns=COLUMNS, shuffle=True, memory="4MiB") as its:
        shapes = [(batch["id"], batch["tokens"].size) for batch in its]
        assert its.stats()["peak_buffer_bytes"] <= 4 << 20
    assert sorted(np.concatenate([rows for rows, _ in shapes])) == list(range(30_000))


def test_sorted_labels_are_mixed_and_a_resume_with_other_columns_keeps_the_order(tmp_path):
    table = table_of(lognormal(4000)).append_column("label", pa.array(np.arange(4000) // 200))
    path = write(tmp_path / "a.parquet", table, row_group_size=50)
    for source in path, rf.Mix([(path, 1)], rows=8000):
        options = {"shuffle": True, "window_rows": 400}
        first, state = on_ranks(source, 2, rf.ByLength("count", 1500), None, 5, columns=["id", "label"], **options)
        assert len({label for batch in first[0][:3] for label in batch["label"]}) > 15
        rest, _ = on_ranks(source, 3, rf.ByLength("count", 1500), state, columns=["id"], **options)
        counts = np.bincount(all_ids(first, rest))
        assert counts.tolist() == [1 if source is path else 2] * 4000


@pytest.mark.parametrize("shuffle", [False, True, "full"])
def test_new_files_join_in_the_next_epoch(tmp_path, shuffle):
    write(tmp_path / "b.parquet", table_of(lognormal(200)), row_group_size=20)
    options = {"columns": ["id"], "shuffle": shuffle, "on_change": "continue"}
    by_length = rf.ByLength("tokens", 400)
    first, state = on_ranks(tmp_path, 2, by_length, None, 2, **options)
    write(tmp_path / "a.parquet", table_of(lognormal(100, 1, median=50), 200))
    second, state = on_ranks(tmp_path, 1, by_length, state, 3, **options)
    rest, state = on_ranks(tmp_path, 3, by_length, state, **options)
    assert sorted(all_ids(first, second, rest)) == list(range(200))
    assert sorted(all_ids(on_ranks(tmp_path, 2, by_length, state, **options)[0])) == list(range(300))


@pytest.mark.parametrize("shuffle", [True, "full"])
def test_a_mix_changes_between_epochs(tmp_path, shuffle):
    write(tmp_path / "a/1.parquet", table_of(lognormal(100)), row_group_size=20)
    other, by_length = write(tmp_path / "b.parquet", table_of(lognormal(500, 1), 1000)), rf.ByLength("tokens", 400)
    options = {"columns": ["id"], "shuffle": shuffle, "on_change": "continue"}
    old = rf.Mix({"a": (tmp_path / "a", 1), "b": (other, 1)}, rows=120)
    first, state = on_ranks(old, 2, by_length, None, 1, **options)
    write(tmp_path / "a/2.parquet", table_of(lognormal(50, 2), 100))
    new = rf.Mix({"a": (tmp_path / "a", 19), "b": (other, 5)}, rows=240)
    with pytest.raises(rf.StateError, match="only between epochs"):
        on_ranks(new, 2, by_length, state, **options)
    rest, state = on_ranks(old, 2, by_length, state, **options)
    second, state = on_ranks(new, 1, by_length, state, 2, **options)
    last, _ = on_ranks(new, 3, by_length, state, **options)
    counts = np.bincount(all_ids(first, rest, second, last))
    assert counts[:150].tolist() == [2] * 100 + [1] * 50
    assert (counts[1000:].max(), counts[1000:].sum()) == (1, 110)


def test_a_row_that_fits_no_batch_is_named_with_a_repair_that_works(tmp_path):
    table = table_of(np.array([5, 5, 5, 30, 5])).append_column("odd", pa.array([1, None, 1, -1, np.nan]))
    path = write(tmp_path / "a.parquet", table, row_group_size=2)
    for column, problem, kept in [("tokens", "row group 1.*length, 30, is above", 4), ("odd", "null or NaN", 2)]:
        with pytest.raises(rf.DataError, match=f"a.parquet.*{problem}") as caught:
            loader(path, rf.ByLength(column, 29), columns=["id"])
        where = eval(str(caught.value).partition("where=")[2].removesuffix(")."), {"pc": pc})
        assert len(ids(loader(rf.ParquetDataset(path, where=where), rf.ByLength(column, 29), columns=["id"]))) == kept


def test_what_has_no_meaning_is_refused():
    table = table_of(lognormal(50)).append_column("text", pa.array(["a"] * 50))
    by_length = rf.ByLength("tokens", 400)
    for make, error, message in [
        (lambda: rf.ByLength("a", 0), ValueError, "above 0"),
        (lambda: rf.ByLength("a", float("nan")), ValueError, "above 0"),
        (lambda: rf.ByLength("a", "4k"), TypeError, "must be a number"),
        (lambda: rf.ByLength(4096, "a"), TypeError, "name of a column"),
        (lambda: rf.ByLength("a", 9, max_rows=0), ValueError, "at least 1"),
        (lambda: loader(table, rf.ByLength("token", 9), columns=["id"]), ValueError, "Did you mean 'tokens'"),
        (lambda: loader(table, rf.ByLength("text", 9), columns=["id"]), ValueError, "lists or of numbers"),
        (lambda: len(loader(table, by_length, columns=["id"], lanes=4)), ValueError, "Leave out lanes="),
        (lambda: loader(rf.TokenDataset(table, 8, column="tokens"), by_length), ValueError, "TokenDataset"),
        (lambda: loader(rf.Mix([(table, 1)], rows=10**12), by_length, columns=["id"]), ValueError, "limit"),
        (lambda: len(loader(rf.Mix([(table, 1)], rows=10**9), by_length, columns=["id"])), ValueError, "limit"),
        (lambda: next(iter(loader(table, by_length, columns=["id"], rank=0, world_size=51))), ValueError, "'pad'"),
    ]:
        with pytest.raises(error, match=message):
            make()


def test_the_kind_of_batch_changes_only_between_epochs():
    table, sizes = table_of(lognormal(50)), [8, rf.ByLength("tokens", 300), rf.ByLength("count", 300)]
    for before, after in pairwise([*sizes, 8]):
        first, second = (loader(table, size, columns=["id"]) for size in (before, after))
        next(iter(first))
        with pytest.raises(rf.StateError, match="Finish epoch 0 as it began"):
            second.load_state_dict(saved(first))
        list(first)
        second.load_state_dict(saved(first))
        assert (second.epoch, sorted(ids(second))) == (1, list(range(50)))


@pytest.mark.parametrize("shuffle", [False, True, "full"])
def test_groups_count_their_rows_and_sliding_windows_keep_their_neighbours(tmp_path, shuffle):
    sizes = lognormal(150, median=6) + 1
    queries = np.repeat(np.arange(150), sizes)
    table = {"id": queries, "item": np.arange(len(queries)), "size": sizes[queries]}
    path, by_length = write(tmp_path / "a.parquet", table, row_group_size=50), rf.ByLength("item", 64)
    columns = {"id": "id", "item": rf.Padded("item")}
    by_rank, _ = on_ranks(rf.Groups(path, "id"), 3, by_length, columns=columns, shuffle=shuffle)
    assert sorted(all_ids(by_rank)) == list(range(150))
    for batch in chain(*by_rank):
        assert batch["item"].size <= 64
        items = batch["item"][batch["item_mask"]]
        assert queries[items].tolist() == np.repeat(batch["id"], sizes[batch["id"]]).tolist()
    with pytest.raises(rf.DataError, match=f"Raise the budget to {sizes.max()},"):
        loader(rf.Groups(path, "id"), rf.ByLength("item", 9), columns=columns)
    columns = {"id": "item", "near": rf.Sliding("item", [-1, 1])}
    for batch in loader(path, rf.ByLength("size", 500), columns=columns, shuffle=shuffle):
        assert batch["near"].tolist() == np.add.outer(batch["id"], [-1, 1]).clip(0, len(queries) - 1).tolist()
