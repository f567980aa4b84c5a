"""Mix, on real files. In these tests, source s has the ids from s * SPAN on."""

import json
import pickle
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from resuming import assert_resumes_from_every_step, ids_by_step, on_ranks, plain, saved
from support import comparable, ids, loader, one_batch, rows_of, write
from tokenizer_support import tiny_tokenizer

import rowfeed as rf

SPAN = 100_000


def numbered(folder, *sizes, row_group_size=16):
    return [
        write(folder / f"{source}.parquet", {"id": source * SPAN + np.arange(size)}, row_group_size=row_group_size)
        for source, size in enumerate(sizes)
    ]


def mix_of(folder, sizes, weights, rows):
    return rf.Mix(zip(numbered(folder, *sizes), weights, strict=True), rows=rows)


def assert_no_early_repeats(steps, sizes):
    counts = [np.zeros(size, int) for size in sizes]
    for step in steps:
        for row in step:
            counts[row // SPAN][row % SPAN] += 1
        assert all(np.ptp(each) <= 1 for each in counts)


@pytest.mark.parametrize("shuffle", [False, True])
def test_every_batch_of_every_rank_has_the_proportions(tmp_path, shuffle):
    mix = mix_of(tmp_path, [500, 70, 900], [0.5, 0.3, 0.2], rows=600)
    batches, _ = on_ranks(mix, 3, 10, steps=50, shuffle=shuffle)
    assert (len(mix), len(loader(mix, 10, rank=0, world_size=3))) == (600, 20)
    assert {tuple(np.bincount(batch["id"] // SPAN)) for its in batches for batch in its} == {(5, 3, 2)}


def test_unshuffled_sources_go_on_in_file_order_across_epochs(tmp_path):
    reader = loader(mix_of(tmp_path, [10, 3], [2, 1], rows=7), 4)
    rows = [row for _ in range(6) for row in ids(reader)]
    assert [row for row in rows if row < SPAN] == [row % 10 for row in range(28)]
    assert [row - SPAN for row in rows if row >= SPAN] == [row % 3 for row in range(14)]


def test_each_pass_has_its_own_order_and_a_short_epoch_is_a_random_sample(tmp_path):
    paths = numbered(tmp_path, 5000, 50, row_group_size=5000)
    rows = np.array(ids(loader(rf.Mix([(paths[0], 1), (paths[1], 1)], rows=400), 64, shuffle=True)))
    passes = (rows[rows >= SPAN] - SPAN).reshape(4, 50)
    assert (np.sort(passes) == np.arange(50)).all()
    assert len(set(map(tuple, passes))) == 4
    assert np.bincount(rows[rows < SPAN] // 1000).min() > 20


@pytest.mark.parametrize("seed", range(4))
def test_no_row_comes_early_through_epochs_and_resizes(tmp_path, seed):
    rng, sizes = random.Random(seed), [300, 41, 7]
    mix, state, steps = mix_of(tmp_path, sizes, [6, 3, 1], rows=170), None, []
    for _ in range(8):
        options = {"shuffle": seed > 0, "tail": "pad", "window_rows": 40, "threads": rng.choice([0, 2])}
        batches, state = on_ranks(mix, rng.randint(1, 4), rng.randint(3, 9), state, rng.randint(2, 12), **options)
        steps += ids_by_step(batches)
        assert len(json.dumps(state)) < 700
    steps += ids_by_step(on_ranks(mix, 2, 8, state, **options)[0])
    assert_no_early_repeats(steps, sizes)
    epochs = state["epoch"] + 1
    assert epochs > 2
    assert Counter(row // SPAN for step in steps for row in step) == {0: 102 * epochs, 1: 51 * epochs, 2: 17 * epochs}


def test_an_epoch_depends_on_its_number_and_not_on_how_it_was_reached(tmp_path):
    mix = mix_of(tmp_path, [300, 41], [3, 1], rows=100)
    _, state = on_ranks(mix, 3, 5, steps=2, shuffle=True)
    resized, fresh = loader(mix, 8, shuffle=True), loader(mix, 8, shuffle=True)
    resized.load_state_dict(state)
    list(resized)
    fresh.set_epoch(1)
    assert ids(resized) == ids(fresh)


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True, "rank": 2, "world_size": 3, "tail": "pad"}, {"shuffle": True, "lanes": 2, "tail": "drop"}],
    ids=str,
)
def test_a_resume_from_every_step_is_exact(tmp_path, options):
    mix = mix_of(tmp_path, [70, 9, 20], [5, 2, 1], rows=37)
    batches = assert_resumes_from_every_step(
        lambda: loader(mix, 4, transform=lambda batch, rng: batch | {"noise": rng.random()}, **options), epochs=2
    )
    assert len({batch["noise"] for batch in batches}) == len(batches)


@pytest.mark.parametrize("tail", ["short", "drop", "pad"])
def test_pinned_lanes_give_the_same_global_batches(tmp_path, tail):
    mix, options = mix_of(tmp_path, [90, 11], [4, 1], rows=101), {"shuffle": True, "lanes": 4, "tail": tail}
    expected = ids_by_step(on_ranks(mix, 4, 3, steps=20, **options)[0])
    assert ids_by_step(on_ranks(mix, 1, 12, steps=20, **options)[0]) == expected
    assert ids_by_step(on_ranks(mix, 2, 6, steps=20, **options)[0]) == expected


def test_a_source_of_one_percent_is_not_lost_on_64_lanes(tmp_path):
    # A lane has 25 rows an epoch, so its share of the rare source is a quarter of a row.
    mix = mix_of(tmp_path, [3000, 40], [0.99, 0.01], rows=1600)
    steps = ids_by_step(on_ranks(mix, 1, 64 * 5, steps=20, lanes=64, shuffle=True)[0])
    rare = np.array(steps).reshape(4, 5, 64, 5) >= SPAN
    assert rare.sum(axis=(1, 2, 3)).tolist() == [16] * 4
    assert set(rare.sum(axis=(2, 3)).flat) <= {3, 4}
    assert rare.sum(axis=(0, 1, 3)).max() <= 2
    assert_no_early_repeats(steps, [3000, 40])


def test_a_tiny_source_in_a_huge_epoch_starts_at_once(tmp_path):
    with loader(mix_of(tmp_path, [1000, 3], [1, 1], rows=10**15), 10, shuffle=True, rank=5, world_size=8) as reader:
        assert len(reader) == 10**15 // 80
        assert Counter(row // SPAN for row in ids(reader.steps(4))) == {0: 20, 1: 20}


def test_a_zero_weight_leaves_a_source_out_even_an_empty_or_different_one(tmp_path):
    first, second, empty = numbered(tmp_path, 30, 20, 0)
    other = write(tmp_path / "other.parquet", {"text": ["a"]})
    with_zeros = rf.Mix([(empty, 0), (first, 0.7), (other, 0.0), (second, 0.3)], rows=50)
    without = rf.Mix([(first, np.int64(7)), (second, Fraction(3))], rows=50)
    loader(with_zeros, 8).load_state_dict(saved(loader(without, 8)))
    assert ids(loader(with_zeros, 8, shuffle=True)) == ids(loader(without, 8, shuffle=True))
    assert ids(loader(rf.Mix([(first, 0), (second, 2)], rows=25), 8)) == [SPAN + row % 20 for row in range(25)]


def test_an_empty_source_is_named(tmp_path):
    first, empty = numbered(tmp_path, 30, 0)
    with pytest.raises(ValueError, match=r"Source 1 of the Mix, .*1\.parquet', is empty"):
        rf.Mix([(first, 1), (empty, 1)], rows=10)
    with pytest.raises(ValueError, match=r"Source 0 .* is empty"):
        rf.Mix([(rf.ParquetDataset(first, where=pc.field("id") < 0), 1)], rows=10)


def test_wrong_arguments(tmp_path):
    (path,) = numbered(tmp_path, 3)
    for sources, rows, error, message in [
        ([], 5, ValueError, "at least one source"),
        ([(path, 0)], 5, ValueError, "at least one source"),
        ([(path, 1), (path, -1)], 5, ValueError, "source 1 .* at least 0"),
        ([(path, float("nan"))], 5, ValueError, "finite"),
        ([(path, float("inf"))], 5, ValueError, "finite"),
        ([(path, "1")], 5, TypeError, "must be a number"),
        ([path, path], 5, TypeError, "pairs"),
        ({path: 1}, 5, TypeError, "pairs"),
        ([(rf.Mix([(path, 1)], rows=1), 1)], 5, TypeError, "is a Mix"),
        ([(tmp_path / "missing", 1)], 5, FileNotFoundError, "missing"),
        ([(path, 1)], 0, ValueError, "rows must be at least 1"),
        ([(path, 1)], 1 << 63, ValueError, "rows must be below"),
        ([(path, 1)], 2.5, TypeError, "rows must be an integer"),
    ]:
        with pytest.raises(error, match=message):
            rf.Mix(sources, rows=rows)


def test_a_state_for_another_mix_shows_both_values(tmp_path):
    a, b = numbered(tmp_path, 30, 20)
    state = saved(loader(rf.Mix([(a, 3), (b, 1)], rows=50), 8))
    for other, message in [
        (rf.Mix([(a, 1), (b, 1)], rows=50), r"'mix of 0\.75 \(all rows\).*this loader's is 'mix of 0\.5 "),
        (rf.Mix([(a, 3), (b, 1)], rows=51), "is 50, and this loader's is 51"),
        (rf.Mix([(b, 3), (a, 1)], rows=50), "fingerprint"),
        ([a, b], "'all rows'"),
    ]:
        with pytest.raises(rf.StateError, match=message):
            loader(other, 8).load_state_dict(state)


def test_many_sources_keep_the_state_small(tmp_path):
    mix = mix_of(tmp_path, [5] * 40, range(1, 41), rows=820)
    reader = pickle.loads(pickle.dumps(loader(mix, 100, shuffle=True)))
    assert Counter(row // SPAN + 1 for row in ids(reader)) == {weight: weight for weight in range(1, 41)}
    assert len(json.dumps(saved(reader))) < 1000
    assert "Mix([(ParquetDataset(5 rows" in repr(reader)


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Two sources with the same columns in other orders and layouts, all their rows by id, and their paths."""
    folder, rng, paths, by_id = tmp_path_factory.mktemp("varied"), random.Random(0), [], {}
    for source, (size, longest, text_type) in enumerate([(40, 3, pa.string()), (9, 7, pa.large_string())]):
        rows = range(source * SPAN, source * SPAN + size)
        columns = {
            "id": pa.array(rows),
            "x": pa.array([row / 2 for row in rows], pa.float32()),
            "maybe": pa.array([None if source and row % 2 else row for row in rows], pa.int32()),
            "list": [[row + at for at in range(rng.randint(0, longest))] for row in rows],
            "text": pa.array([None if row % 5 == 0 else f"row {row}" for row in rows], text_type),
            "chat": [[{"role": str(row)}] * (row % 3) for row in rows],
        }
        by_id |= {row["id"]: row for row in pa.table(columns).to_pylist()}
        paths.append(
            write(folder / f"{source}.parquet", dict(sorted(columns.items(), reverse=source)), row_group_size=7)
        )
    return rf.Mix([(paths[0], 2), (rf.ParquetDataset(paths[1]), 1)], rows=59), by_id, paths


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("tail", ["short", "pad"])
@pytest.mark.parametrize("widths_vary", [False, True])
def test_all_column_specs_stay_with_their_rows(varied, widths_vary, tail, lanes):
    mix, by_id, _ = varied
    columns = {
        "id": "id",
        "text": "text",
        "chat": "chat",
        "row": rf.RowIndex(),
        "stack": rf.Stack(["x", "id"], dtype="float64"),
        "maybe": rf.Column("maybe", mask=True),
        "list": rf.Ragged("list", mask=True),
        "bucket": rf.Category("id", vocabulary=list(by_id)),
        "two": rf.Padded("list", length=2, value=-2),
        **({"right": rf.Padded("list"), "left": rf.Padded("list", side="left", value=-1)} if widths_vary else {}),
    }
    seen = 0
    for batch in list(loader(mix, 4, columns=columns, shuffle=True, tail=tail, lanes=lanes)):
        valid = batch.get("valid", np.ones(len(batch["id"]), bool))
        rows = [by_id[row] for row in batch["id"][valid].tolist()]
        lists, seen = [row["list"] for row in rows], seen + len(rows)
        longest = max(map(len, lists))
        expected = {key: [row[key] for row in rows] for key in ("text", "chat", "maybe", "list")} | {
            "row": [row["id"] % SPAN for row in rows],
            "stack": [[row["x"], row["id"]] for row in rows],
            "bucket": [list(by_id).index(row["id"]) + 1 for row in rows],
            "two": [[*values, None, None][:2] for values in lists],
            "right": [values + [None] * (longest - len(values)) for values in lists],
            "left": [[None] * (longest - len(values)) + values for values in lists],
        }
        for key in columns.keys() - {"id"}:
            assert [value for value, real in zip(rows_of(batch, key), valid, strict=True) if real] == expected[key]
        assert (batch["row"][~valid] == -1).all()
        assert not widths_vary or (batch["left"][~batch["left_mask"]] == -1).all()
    assert seen == 59


@pytest.mark.parametrize("output", ["arrow", "pandas"])
def test_tables_keep_their_types_in_every_batch(varied, output):
    pytest.importorskip("pandas")
    mix, by_id, _ = varied
    batches = list(loader(mix, 1, output=output, shuffle=True))
    assert len({str(batch.schema if output == "arrow" else batch.dtypes["maybe"]) for batch in batches}) == 1
    for batch in batches + list(loader(mix, 16, output=output, shuffle=True)):
        columns = plain(batch)
        assert all(values == [comparable(by_id[row][key]) for row in columns["id"]] for key, values in columns.items())


@pytest.mark.parametrize("output", ["torch", "jax"])
def test_tensors_equal_numpys_arrays(varied, output):
    pytest.importorskip(output)
    columns = ["id", "text", "list"]
    tensors, arrays = (loader(varied[0], 8, columns=iter(columns), output=each) for each in (output, "numpy"))
    assert list(map(plain, tensors)) == list(map(plain, arrays))


@pytest.mark.parametrize("options", [{"side": "left"}, {"length": 6}, {"ragged": True}], ids=str)
def test_text_is_tokenized_as_without_a_mix(varied, options):
    (mix, _, paths), columns = varied, {"id": "id", "tokens": rf.Tokens("text", tiny_tokenizer(), **options)}

    def tokens_by_id(source):
        batches = list(loader(source, 8, columns=columns))
        rows = [[token for token in row if token is not None] for each in batches for row in rows_of(each, "tokens")]
        return dict(zip(ids(batches), rows, strict=True))

    mixed = tokens_by_id(mix)
    assert len(mixed) == 48
    assert mixed.items() <= tokens_by_id(paths).items()


def test_token_datasets(tmp_path):
    tables = [{"input_ids": [[first + row] * 4 for row in range(10)]} for first in (100, 200)]
    first, second = (rf.TokenDataset(write(tmp_path / f"{n}.parquet", table), 4) for n, table in enumerate(tables))
    mix = rf.Mix([(first, 3), (second, 1)], rows=14)
    batches = assert_resumes_from_every_step(lambda: loader(mix, 4, shuffle=True, tail="pad"))
    for batch in batches:
        for tokens, labels, valid in zip(batch["input_ids"], batch["labels"], batch["valid"], strict=True):
            assert labels[1:] == (tokens[1:] if valid else [-100] * 3)
    assert Counter(row[0] // 100 for batch in batches for row in batch["input_ids"]) == {0: 4, 1: 21, 2: 7}
    with pytest.raises(ValueError, match=r"\[rows, 4\] in source 0 and int64 \[rows, 8\] in source 1"):
        loader(rf.Mix([(first, 1), (rf.TokenDataset(tmp_path / "1.parquet", 8), 1)], rows=9), 4)


@pytest.mark.parametrize(
    ("other", "columns", "message"),
    [
        ({"a": [1], "b": [2.5]}, None, r"batch\['b'\] is int64 \[rows\] in source 0 and float64 \[rows\] in source 1"),
        ({"a": [1]}, None, r"batch\['b'\] is int64 \[rows\] in source 0 and missing in source 1.*columns="),
        ({"a": [1], "b": [2], "c": [3]}, None, r"batch\['c'\] is missing in source 0"),
        ({"a": [1]}, ["b"], "In source 1 of the Mix: There is no column 'b'"),
        ({"b": [1], "a": [2]}, {"x": rf.Stack("*")}, r"\['a', 'b'\] in source 0 and \['b', 'a'\] in source 1"),
    ],
)
def test_sources_whose_batches_differ(tmp_path, other, columns, message):
    paths = write(tmp_path / "0.parquet", {"a": [1], "b": [2]}), write(tmp_path / "1.parquet", other)
    mix = rf.Mix([(path, 1) for path in paths], rows=2)
    with pytest.raises(ValueError, match=message):
        loader(mix, 2, columns=columns)
    assert one_batch(mix, [rf.Column("a", dtype="float32")])["a"].tolist() == [1, other["a"][0]]


def test_an_error_comes_at_its_place_and_names_its_file(tmp_path):
    good = write(tmp_path / "good.parquet", {"id": range(100)})
    bad = write(tmp_path / "bad.parquet", {"id": [*range(21), None]})
    reader, seen = loader(rf.Mix([(good, 1), (bad, 1)], rows=100), 4), []
    with pytest.raises(rf.DataError, match=r"bad\.parquet.*null"):
        seen.extend(reader)
    assert ids(seen) == [row // 2 for row in range(40)]


def test_names_leave_the_order_alone_and_appear_in_errors(tmp_path):
    a, b = numbered(tmp_path, 30, 20)
    named, listed = rf.Mix({"web": (a, 3), "code": (b, 1)}, rows=50), rf.Mix([(a, 3), (b, 1)], rows=50)
    assert ids(loader(named, 8, shuffle=True)) == ids(loader(listed, 8, shuffle=True))
    assert repr(named).startswith("Mix({'web': (ParquetDataset(30 rows")
    with pytest.raises(ValueError, match="weight of source 'code'"):
        rf.Mix({"web": (a, 3), "code": (b, -1)}, rows=50)
    with pytest.raises(ValueError, match="In source 'web' of the Mix"):
        loader(named, 8, columns=["absent"])
    with pytest.raises(TypeError, match="names of a Mix's sources must be strings"):
        rf.Mix({3: (a, 1)}, rows=50)


@pytest.mark.parametrize("shuffle", [False, True, "full"])
@pytest.mark.parametrize("output", ["numpy", "arrow"])
def test_source_index_counts_all_sources_as_given_and_marks_padding(tmp_path, shuffle, output):
    a, b, c = numbered(tmp_path, 30, 5, 20)
    mix, columns = rf.Mix({"a": (a, 3), "b": (b, 0), "c": (c, 1)}, rows=51), {"source": rf.SourceIndex(), "id": "id"}
    options = {"shuffle": shuffle, "tail": "pad", "lanes": 2}
    batches = list(loader(mix, 8, columns=columns, output=output, **options))
    source, row, valid = (np.concatenate([batch[key] for batch in batches]) for key in ("source", "id", "valid"))
    assert source.dtype == np.int64
    assert source.tolist() == np.where(valid, row // SPAN, -1).tolist()
    assert set(source) == {-1, 0, 2}
    alone = loader(mix, 8, columns={"source": rf.SourceIndex()}, **options)
    assert np.concatenate([batch["source"] for batch in alone]).tolist() == source.tolist()
    assert next(iter(loader(c, 3, columns=columns)))["source"].tolist() == [0, 0, 0]
