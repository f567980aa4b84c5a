"""What a TokenDataset's rows hold, and that the loader's guarantees cover them."""

import pickle
import random
import warnings

import numpy as np
import pytest
from resuming import assert_resumes_from_every_step, saved
from support import loader, loader_threads
from token_support import KEYS, packed, rows_in, write_lists, write_megatron

import rowfeed as rf

DOCUMENTS = [[11, 12, 13, 14, 15], [21, 22, 23, 24, 25, 26], [31, 32, 33, 34, 35]]
WITH_INDEX = {key: key for key in KEYS} | {"row": rf.RowIndex()}


def some_documents(count, longest, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 1 << 16, length).tolist() for length in rng.integers(0, longest, count)]


@pytest.mark.parametrize(
    ("shift", "labels"),
    [
        (False, [[-100, 12, 13, 14, 15, -100, 22, 23], [24, 25, 26, -100, 32, 33, 34, 35]]),
        (True, [[12, 13, 14, 15, -100, 22, 23, 24], [25, 26, -100, 32, 33, 34, 35, -100]]),
    ],
)
def test_documents_of_5_6_and_5_tokens_with_a_resume_after_each_row(store, shift, labels):
    dataset = rf.TokenDataset(store(DOCUMENTS), 8, shift=shift)
    assert assert_resumes_from_every_step(lambda: loader(dataset, 1)) == 2 * [
        {
            "input_ids": [[11, 12, 13, 14, 15, 21, 22, 23]],
            "labels": labels[:1],
            "position_ids": [[0, 1, 2, 3, 4, 0, 1, 2]],
        },
        {
            "input_ids": [[24, 25, 26, 31, 32, 33, 34, 35]],
            "labels": labels[1:],
            "position_ids": [[0, 1, 2, 0, 1, 2, 3, 4]],
        },
    ]


@pytest.mark.parametrize("seed", range(60))
def test_rows_match_a_plain_model(tmp_path, seed):
    rng = random.Random(seed)
    seq_len, shift = rng.choice([1, 2, 7, 8, 63, 64, 65, 128, 300]), rng.random() < 0.5
    is_parquet, has_labels, longest = seed % 2, seed % 4 == 3, rng.choice([2, 10, 2 * seq_len, 5 * seq_len])
    documents, labels = [], []
    for number in range(rng.randint(1, 4)):
        dtype = rng.choice(["uint8", "int16", "uint16", "int32", "int64"])
        count = rng.choice([0, 1, 30, 80]) if number else 12 * seq_len // longest + 20
        values = range(np.iinfo(dtype).max - 200, np.iinfo(dtype).max + 1)
        some = [rng.choices(values, k=rng.randint(0, longest)) for _ in range(count)]
        its_labels = [[rng.choice([-100, 5, token]) for token in document] for document in some]
        if is_parquet:
            options = {"row_group_size": rng.choice([3, 20, 1000]), "write_statistics": rng.random() < 0.5}
            write_lists(tmp_path / f"{number}.parquet", some, its_labels if has_labels else None, dtype, **options)
        else:
            write_megatron(tmp_path / str(number), some, dtype)
        documents, labels = documents + some, labels + its_labels
    expected = packed(documents, seq_len, shift, labels if has_labels else None)
    dataset = rf.TokenDataset(tmp_path, seq_len, shift=shift, too_long="split")
    assert len(dataset) == len(expected)

    options = {"threads": rng.choice([0, 2]), "memory": rng.choice(["1GiB", 40_000]), "columns": WITH_INDEX}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rf.RowfeedWarning)  # of small memory, which forces partial windows
        assert rows_in(loader(dataset, rng.randint(1, 9), **options)) == expected
        options |= {"shuffle": True, "seed": seed, "window_rows": rng.choice([None, 9, 500]), "tail": "pad"}
        ranks = rng.randint(1, 3)
        batches = [
            batch for rank in range(ranks) for batch in loader(dataset, 4, rank=rank, world_size=ranks, **options)
        ]
    rows = sorted((row for row in rows_in(batches, [*KEYS, "row"]) if row["row"] >= 0), key=lambda row: row["row"])
    assert rows == [row | {"row": number} for number, row in enumerate(expected)]


def test_the_last_tokens_get_a_padded_row(store):
    dataset = rf.TokenDataset(store(DOCUMENTS), 7, shift=True)
    assert repr(dataset) == "TokenDataset(3 rows, seq_len=7, shift=True, 3 documents, 16 tokens)"
    *_, full, last = rows_in(loader(dataset, 2))
    assert full["labels"] == [24, 25, 26, -100, 32, 33, 34]
    assert (last["input_ids"], last["labels"]) == ([34, 35, 0, 0, 0, 0, 0], [35, *[-100] * 6])
    assert [(each["document"], each["start"], each["stop"]) for each in dataset.documents(2)] == [(2, 3, 5)]


def test_fewer_tokens_than_a_row_give_one_row(store):
    assert rows_in(loader(rf.TokenDataset(store(DOCUMENTS), 17), 1, shuffle=True)) == packed(DOCUMENTS, 17)


def test_shuffled_epochs_differ_and_resume_from_every_step(store):
    dataset = rf.TokenDataset(store(some_documents(60, 12)), 8)
    batches = assert_resumes_from_every_step(lambda: loader(dataset, 7, shuffle=True, window_rows=16, threads=0))
    first, second = (rows_in(half) for half in (batches[: len(batches) // 2], batches[len(batches) // 2 :]))
    assert first != second
    assert sorted(map(str, first)) == sorted(map(str, second))


def test_a_resize_loses_and_repeats_no_row(store):
    dataset = rf.TokenDataset(store(some_documents(300, 20)), 8)
    seen, state = [], None
    for ranks, steps in (2, 9), (5, 4), (3, None):
        for rank in range(ranks):
            with loader(dataset, 4, shuffle=True, rank=rank, world_size=ranks, columns={"row": rf.RowIndex()}) as one:
                if state:
                    one.load_state_dict(state)
                seen += [row for batch in (one.steps(steps) if steps else one) for row in batch["row"].tolist()]
        state = saved(one)
    assert sorted(seen) == list(range(len(dataset)))


@pytest.mark.parametrize(
    ("name", "first_rows"), [("megatron", [150, 367, 539, 55, 237, 597]), ("parquet", [320, 728, 394, 754, 31, 672])]
)
def test_the_shuffled_order_is_frozen(tmp_path, name, first_rows):
    documents = [[7] * (number % 50) for number in range(2000)]
    documents[-1] = documents[-1][:9]  # so that all rows are full
    path = write_megatron(tmp_path / "a", documents)
    if name == "parquet":
        path = write_lists(tmp_path / "a.parquet", documents, row_group_size=100)
    one = loader(rf.TokenDataset(path, 64), 6, shuffle=True, seed=3, memory="512KiB", columns={"row": rf.RowIndex()})
    assert next(iter(one))["row"].tolist() == first_rows


def test_a_state_for_another_seq_len_shows_both(store):
    path = store(DOCUMENTS)
    state = loader(rf.TokenDataset(path, 8), 1).state_dict()
    with pytest.raises(rf.StateError, match=r"seq_len=8.*seq_len=7"):
        loader(rf.TokenDataset(path, 7), 1).load_state_dict(state)


def test_a_state_goes_on_with_another_shift_and_other_columns(store):
    path = store(some_documents(30, 20))
    first = loader(rf.TokenDataset(path, 8), 2, shuffle=True)
    list(first.steps(3))
    resumed = loader(rf.TokenDataset(path, 8, shift=True), 2, shuffle=True, columns={"x": "input_ids"})
    resumed.load_state_dict(first.state_dict())
    expected = [batch["input_ids"].tolist() for batch in first.steps(5)]
    assert [batch["x"].tolist() for batch in resumed.steps(5)] == expected


def test_a_state_follows_moved_files_but_not_other_tokens(store):
    state = loader(rf.TokenDataset(store(DOCUMENTS, "here/a"), 8), 1).state_dict()
    loader(rf.TokenDataset(store(DOCUMENTS, "there/a"), 8), 1).load_state_dict(state)
    others = [[token + 1 for token in document] for document in DOCUMENTS]
    with pytest.raises(rf.StateError, match="fingerprint"):
        loader(rf.TokenDataset(store(others, "other/a"), 8), 1).load_state_dict(state)


def test_tails(store):
    dataset = rf.TokenDataset(store(DOCUMENTS), 6)
    assert [len(batch["labels"]) for batch in loader(dataset, 2)] == [2, 1]
    assert [len(batch["labels"]) for batch in loader(dataset, 2, tail="drop")] == [2]
    _, last = loader(dataset, 2, tail="pad", columns=WITH_INDEX)
    assert rows_in([last], list(last))[1] == {
        "input_ids": [0] * 6,
        "labels": [-100] * 6,
        "position_ids": [0] * 6,
        "row": -1,
        "valid": False,
    }


@pytest.mark.parametrize("output", ["torch", "jax", "arrow", "pandas"])
def test_outputs(tmp_path, output):
    (batch,) = loader(rf.TokenDataset(write_megatron(tmp_path / "a", DOCUMENTS), 8), 2, output=output)
    if output in ("arrow", "pandas"):
        batch = batch.to_pydict() if output == "arrow" else {key: np.stack(batch[key]) for key in batch}
    assert list(batch) == list(KEYS)
    assert {np.asarray(batch[key]).dtype.name for key in KEYS} == {"int32" if output == "jax" else "int64"}
    assert rows_in([batch]) == packed(DOCUMENTS, 8)


def test_columns_choose_rename_and_cast(store):
    dataset = rf.TokenDataset(store(DOCUMENTS), 8, shift=True)
    assert list(next(iter(loader(dataset, 2, columns=["labels"])))) == ["labels"]
    columns = {"x": "input_ids", "again": "input_ids", "y": rf.Column("labels", dtype="int32")}
    one = loader(dataset, 2, columns=columns)
    assert "y: int32 [rows, 8]" in repr(one)
    (batch,) = one
    batch["again"][:] = 0
    assert batch["x"].tolist() == [row["input_ids"] for row in packed(DOCUMENTS, 8)]
    assert batch["y"].tolist() == [row["labels"] for row in packed(DOCUMENTS, 8, shift=True)]
    assert batch["y"].dtype == np.int32


def test_a_cast_that_changes_a_token_is_an_error_at_its_place(store):
    dataset = rf.TokenDataset(store([[1, 2, 3, 300]]), 2)
    batches = iter(loader(dataset, 1, columns=[rf.Column("input_ids", dtype="uint8")]))
    assert next(batches)["input_ids"].tolist() == [[1, 2]]
    with pytest.raises(rf.DataError, match=r"tokens\.(bin|parquet).* uint8 would change the value 300"):
        next(batches)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["label"], "Did you mean 'labels'"),
        (["labels", "labels"], "Two columns"),
        ({"x": rf.Padded("input_ids")}, "takes names"),
        ({"x": rf.Column("labels", mask=True)}, "takes names"),
    ],
)
def test_wrong_columns(tmp_path, columns, message):
    with pytest.raises(ValueError, match=message):
        loader(rf.TokenDataset(write_megatron(tmp_path / "a", DOCUMENTS), 8), 1, columns=columns)


def test_held_batches_stay_and_buffers_keep_to_the_budget(store):
    documents = some_documents(1500, 1000)
    dataset = rf.TokenDataset(store(documents), 256)
    with loader(dataset, 4, shuffle=True, memory="1MiB", threads=2, columns=WITH_INDEX) as one:
        held = [(batch["row"][0], batch["input_ids"][0]) for step, batch in enumerate(one) if step % 7 == 0]
        assert 0 < one.stats()["peak_buffer_bytes"] <= 1 << 20
    stream = np.concatenate([*documents, [0] * 256])
    assert all((tokens == stream[row * 256 :][:256]).all() for row, tokens in held)
    assert not loader_threads()


def test_datasets_and_loaders_pickle(store):
    dataset = rf.TokenDataset(store(DOCUMENTS), 8)
    one = loader(dataset, 1)
    next(one.steps(1))
    assert rows_in(pickle.loads(pickle.dumps(one)).steps(1)) == packed(DOCUMENTS, 8)[1:]
