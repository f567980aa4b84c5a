import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from resuming import assert_resumes_from_every_step, ids_by_step, on_ranks, saved
from s3_support import same_batches
from support import comparable, ids, loader, one_batch, rows_of, write
from tokenizer_support import tiny_tokenizer

import rowfeed as rf


def queries(seed, groups=120):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 9, groups)
    sizes[groups // 2] = 70  # longer than a row group
    rows = int(sizes.sum())
    return pa.table(
        {
            "id": np.repeat(rng.permutation(groups), sizes),
            "row": np.arange(rows),
            "score": pa.array(rng.random(rows, "float32"), mask=rng.random(rows) < 0.1),
            "vector": pa.FixedSizeListArray.from_arrays(rng.integers(9, size=3 * rows), 3),
            "text": [None if row % 7 == 0 else f"t{row}" for row in range(rows)],
            "list": [list(range(row % 4)) for row in range(rows)],
            "nested": [[{"a": row, "b": "x"}] * (row % 3) for row in range(rows)],
            "map": pa.array([[("k", row)] for row in range(rows)], pa.map_(pa.string(), pa.int64())),
        }
    )


def in_files(folder, table, seed=0):
    rng = np.random.default_rng(seed)
    cuts = [0, *sorted(rng.integers(len(table), size=3)), len(table)]
    for number in range(4):
        part = table[cuts[number] : cuts[number + 1]]
        write(folder / f"{number}.parquet", part, row_group_size=int(rng.integers(10, 60)), data_page_size=128)
    return folder


def by_id(table):
    groups = {}
    for row in table.to_pylist():
        groups.setdefault(row["id"], []).append(row)
    return groups


@pytest.mark.parametrize("seed", range(18))
def test_against_python_lists(tmp_path, seed):
    rng, table = np.random.default_rng(seed), queries(seed)
    dataset = rf.ParquetDataset(table if seed % 5 == 4 else in_files(tmp_path, table, seed))
    if seed % 2:
        dataset = rf.ParquetDataset(dataset, where=pc.field("score") > 0.3).split(0.2, by="id")[0]
    expected, groups = by_id(dataset.head(len(dataset))), rf.Groups(dataset, "id")
    assert len(groups) == len(expected)
    columns = {name: name for name in table.column_names} | {
        "padded": rf.Padded("score"),
        "stack": rf.Padded(rf.Stack(["row", "vector"]), max_length=5, keep="last"),
        "first": rf.RowIndex(),
    }
    shuffle, world_size = [False, True, "full"][seed % 3], int(rng.integers(1, 4))
    options = {"shuffle": shuffle, "tail": rng.choice(["short", "pad"]), "threads": seed % 4 // 2 * 2}
    options |= {"window_rows": 24} if shuffle is True else {}
    options |= {"columns": columns, "lanes": 6} if seed % 4 == 0 else {"columns": columns}
    before, state = on_ranks(groups, world_size, 6, steps=2, **options)
    after, _ = on_ranks(pickle.loads(pickle.dumps(groups)), 4 - world_size, 12, state, **options)
    assert sorted(row for step in ids_by_step(before) + ids_by_step(after) for row in step) == sorted(expected)

    for batch in (batch for rank in before + after for batch in rank):
        valid = batch.get("valid", [True] * len(batch["id"]))
        rows = [expected[key] if is_real else [] for key, is_real in zip(batch["id"], valid, strict=True)]
        for name in ("row", "vector", "text", "list", "nested", "map"):
            assert rows_of(batch, name) == [[row[name] for row in group] for group in rows], name
        scores = [[row["score"] for row in group] for group in rows]
        assert comparable(rows_of(batch, "score")) == [["nan" if s is None else s for s in each] for each in scores]
        width = max(1, *map(len, rows))
        assert rows_of(batch, "padded") == [each + [None] * (width - len(each)) for each in scores]
        for stack, mask, group in zip(batch["stack"], batch["stack_mask"], rows, strict=True):
            assert stack[mask].tolist() == [[row["row"], *row["vector"]] for row in group[-5:]]
            assert not stack[~mask].any()
        assert batch["first"].tolist() == [group[0]["row"] if group else -1 for group in rows]


@pytest.mark.parametrize("shuffle", [True, "full"])
def test_resumes_from_every_step(tmp_path, shuffle):
    groups = rf.Groups(in_files(tmp_path, queries(0, 40)), "id")
    options = {"window_rows": 16} if shuffle is True else {}
    assert_resumes_from_every_step(lambda: loader(groups, 9, columns=["id", "row"], shuffle=shuffle, **options))


def test_every_output_and_map_dataset(tmp_path):
    table = queries(1, 20)
    groups, expected = rf.Groups(in_files(tmp_path, table), "id"), by_id(table)
    lists = [
        {name: key if name == "id" else [row[name] for row in rows] for name in table.column_names}
        for key, rows in expected.items()
    ]
    assert one_batch(groups, output="arrow").to_pylist() == lists
    assert one_batch(groups, output="pandas")["row"].map(list).tolist() == [each["row"] for each in lists]
    assert one_batch(groups, ["row"], output="torch")["row"].tolist() == list(range(len(table)))
    rows = rf.MapDataset(groups, output="numpy")
    assert len(rows) == 20
    assert (rows[7]["text"], rows[7]["vector"].tolist()) == (lists[7]["text"], lists[7]["vector"])
    padded = rf.MapDataset(groups, columns=[rf.Padded("row")], output="numpy")[[3, 1]]
    assert padded["row"][padded["row_mask"]].tolist() == lists[3]["row"] + lists[1]["row"]


def test_remote_files_give_the_same_batches(tmp_path, s3):
    folder = in_files(tmp_path / "data", queries(0).select(["id", "row", "vector", "text"]))
    remote = rf.ParquetDataset(s3.upload(folder, "data"), storage_options=s3.options)
    options = {"shuffle": True, "window_rows": 20, "rank": 1, "world_size": 2}
    same_batches(loader(rf.Groups(folder, "id"), 5, **options), loader(rf.Groups(remote, "id"), 5, **options))


def test_tokens_come_for_the_rows_of_all_groups():
    table, tokenizer = pa.table({"q": [1, 1, 2], "t": ["the and", "in", None]}), tiny_tokenizer()
    columns = {"padded": rf.Tokens("t", tokenizer), "ragged": rf.Tokens("t", tokenizer, ragged=True)}
    batch = next(iter(loader(rf.Groups(table, "q"), 3, columns=columns, tail="pad")))
    for key, expected in one_batch(table, columns).items():
        np.testing.assert_array_equal(batch[key], expected, strict=True)
    assert batch["padded_offsets"].tolist() == batch["ragged_group_offsets"].tolist() == [0, 2, 3, 3]


def test_keys_of_any_kind():
    table = pa.table({"a": ["x", "x", None, None, "y", "y"], "b": [1.0, 2, np.nan, None, 2, 2], "v": range(6)})
    batch = one_batch(rf.Groups(table, "a"), ["a", "v"])
    assert (batch["a"], rows_of(batch, "v")) == (["x", None, "y"], [[0, 1], [2, 3], [4, 5]])
    assert rows_of(one_batch(rf.Groups(table, ["a", "b"])), "v") == [[0], [1], [2, 3], [4, 5]]
    assert one_batch(rf.Groups(table, "a"), [rf.Column("v", dtype="int8")])["v"].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert len(rf.Groups(table[:0], "a")) == 0


def test_a_key_that_comes_again_and_its_repair(tmp_path):
    write(tmp_path / "in" / "a.parquet", {"q": ["a", "a", "b"], "v": [0, 1, 2]})
    write(tmp_path / "in" / "b.parquet", {"q": ["b", "a"], "v": [3, 4]})
    with pytest.raises(rf.DataError, match=r"b\.parquet, row group 0, row 1, column 'q'.*a\.parquet.*group_by='q'"):
        rf.Groups(tmp_path / "in", "q")
    assert len(rf.Groups(rf.ParquetDataset(tmp_path / "in", where=pc.field("v") < 4), "q")) == 2
    rf.reshard(tmp_path / "in", tmp_path / "out", group_by="q", processes=0)
    assert sorted(rows_of(one_batch(rf.Groups(tmp_path / "out", "q")), "v")) == [[0, 1, 4], [2, 3]]


def test_keys_that_share_a_hash_are_told_apart(monkeypatch):
    monkeypatch.setattr("rowfeed._tables.key_runs.hash_values", lambda keys: np.zeros(len(keys), np.uint64))
    assert len(rf.Groups({"q": np.array([1, 2, 2, 3])}, "q")) == 3


def test_errors_name_the_row_within_a_group(tmp_path):
    text = pa.array([b"a", b"b", b"\xff"]).view(pa.string())
    groups = rf.Groups(
        write(tmp_path / "a.parquet", {"q": [1, 1, 1], "n": [1, 2, None], "t": text}, row_group_size=2), "q"
    )
    for name in "nt":
        with pytest.raises(rf.DataError, match=rf"a\.parquet, row group 1, row 0, column '{name}'"):
            one_batch(groups, [name])


def test_what_has_no_meaning_is_refused():
    table = queries(0, 10)
    groups = rf.Groups(table, "id")
    for spec, message in [
        (rf.Stack(["row", "score"]), "Padded or Ragged"),
        (rf.Column("row"), "Ragged or Padded"),
        (rf.Sliding("row", [0]), "samples of one row"),
        (rf.Padded("text"), "Category"),
    ]:
        with pytest.raises(ValueError, match=message):
            one_batch(groups, {"x": spec})
    with pytest.raises(ValueError, match="is Groups, but source 1 is not"):
        one_batch(rf.Mix([(groups, 1), (pa.table({"row": [[1]]}), 1)], rows=4), ["row"])
    with pytest.raises(ValueError, match="by takes strings"):
        rf.Groups(table, "list")
    with pytest.raises(TypeError, match="not a Groups"):
        rf.preprocess(groups, fn=len)
    with pytest.raises(rf.StateError):
        loader(groups, 2).load_state_dict(saved(loader(rf.Groups(table, "row"), 2)))


def test_a_mix_of_groups(tmp_path):
    tables = [queries(seed, 30).select(["id", "row", "text"]) for seed in range(2)]
    mix = rf.Mix([(rf.Groups(table, "id"), weight) for table, weight in zip(tables, (1, 2), strict=True)], rows=90)
    expected, counts = list(map(by_id, tables)), [0, 0]
    for batch in loader(mix, 8, columns={"id": "id", "t": "text", "s": rf.SourceIndex(), "r": "row"}, shuffle=True):
        for source, key, texts, rows in zip(batch["s"], batch["id"], batch["t"], rows_of(batch, "r"), strict=True):
            assert list(zip(texts, rows, strict=True)) == [(row["text"], row["row"]) for row in expected[source][key]]
            counts[source] += 1
    assert counts == [30, 60]


def test_goes_on_after_new_files(tmp_path):
    write(tmp_path / "a.parquet", {"id": np.arange(60) // 3, "v": np.arange(60)})
    with loader(rf.Groups(tmp_path, "id"), 4, shuffle=True) as first:
        seen, state = ids(first.steps(2)), saved(first)
    write(tmp_path / "b.parquet", {"id": np.arange(60, 90) // 3, "v": np.arange(30)})
    with loader(rf.Groups(tmp_path, "id"), 4, shuffle=True, on_change="continue") as later:
        later.load_state_dict(state)
        assert sorted(seen + ids(later)) == list(range(20))
        assert sorted(ids(later)) == list(range(30))


def test_sorted_data_of_ten_times_the_memory(tmp_path):
    rows, memory = 330_000, 4 << 20
    vectors = pa.FixedSizeListArray.from_arrays(np.zeros(32 * rows, "float32"), 32)
    table = {"id": np.arange(rows) // 10, "label": np.arange(rows) * 4 // rows, "x": vectors}
    groups = rf.Groups(write(tmp_path / "a.parquet", table, row_group_size=10_000), "id")
    with loader(groups, 100, shuffle=True, memory=memory) as batches:
        seen, means = zip(*((batch["id"].copy(), batch["label"].mean()) for batch in batches), strict=True)
        assert batches.stats()["peak_buffer_bytes"] <= memory
    assert np.array_equal(np.sort(np.concatenate(seen)), np.arange(rows // 10))
    assert np.std(means) < 1.3 * np.std(range(4)) / 10
