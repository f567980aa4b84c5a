"""pack="whole" cuts no document that fits, and keeps the loader's guarantees."""

import hashlib
import random
import warnings
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from resuming import assert_resumes_from_every_step, on_ranks
from support import loader
from token_support import numbered, passages_in, rows_in, write_lists, write_megatron

import rowfeed as rf


def whole(path, seq_len, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*longer than seq_len")
        return rf.TokenDataset(path, seq_len, pack="whole", **options)


def row_of(passages, seq_len, shift, label_of, follower):
    """The row that holds these passages. `follower` gives the token after a passage's last in its document."""
    ids, labels, positions = [], [], []
    for passage in passages:
        ids += passage
        positions += range(len(passage))
        targets = [*passage[1:], follower(passage[-1])] if shift else [None, *passage[1:]]
        labels += [-100 if token is None else label_of(token) for token in targets]
    room = seq_len - len(ids)
    positions += range(room)
    return {"input_ids": ids + [0] * room, "labels": labels + [-100] * room, "position_ids": positions}


def test_documents_of_5_6_3_and_1_tokens(store):
    dataset = whole(store([[11, 12, 13, 14, 15], [21, 22, 23, 24, 25, 26], [31, 32, 33], [41]]), 8)
    assert repr(dataset) == "TokenDataset(2 rows, seq_len=8, shift=False, 4 documents, whole, 93.75% filled)"
    assert assert_resumes_from_every_step(lambda: loader(dataset, 2)) == 2 * [
        {
            "input_ids": [[11, 12, 13, 14, 15, 31, 32, 33], [21, 22, 23, 24, 25, 26, 41, 0]],
            "labels": [[-100, 12, 13, 14, 15, -100, 32, 33], [-100, 22, 23, 24, 25, 26, -100, -100]],
            "position_ids": [[0, 1, 2, 3, 4, 0, 1, 2], [0, 1, 2, 3, 4, 5, 0, 0]],
        }
    ]


@pytest.mark.parametrize("seed", range(48))
def test_rows_match_a_plain_model(tmp_path, seed):
    rng = random.Random(seed)
    seq_len, shift, truncates = rng.choice([1, 2, 7, 63, 64, 65, 300]), rng.random() < 0.5, rng.random() < 0.3
    longest = rng.choice([2, seq_len // 3 + 1, seq_len, 4 * seq_len])
    documents = numbered([rng.randint(0, longest) for _ in range(rng.choice([5, 60, 900]))])
    label_of = (lambda token: -100 if token % 3 else -token) if seed % 4 == 3 else int
    edges = sorted([0, *rng.choices(range(len(documents)), k=2), len(documents)])
    for number in range(3):
        some = documents[edges[number] : edges[number + 1]]
        if seed % 2:
            labels = [list(map(label_of, each)) for each in some] if seed % 4 == 3 else None
            write_lists(tmp_path / f"{number}.parquet", some, labels, row_group_size=rng.choice([3, 50, 1000]))
        else:
            write_megatron(tmp_path / str(number), some, "int32")
    dataset = whole(tmp_path, seq_len, shift=shift, too_long="truncate_all" if truncates else "split")
    kept = [each[:seq_len] for each in documents] if truncates else documents
    lasts = {each[-1] for each in kept if each}
    options = {"shuffle": rng.choice([False, True, "full"]), "threads": rng.choice([0, 2])}
    options |= {"window_rows": rng.choice([11, 5000])} if options["shuffle"] is True else {}
    rows = rows_in(loader(dataset, rng.choice([3, 64]), **options))
    assert len(rows) == len(dataset)
    found = [passage for row in rows for passage in passages_in(row)]
    assert sorted(found) == [each[at : at + seq_len] for each in kept for at in range(0, len(each), seq_len)]
    for row in rows:
        assert row == row_of(passages_in(row), seq_len, shift, label_of, lambda n: None if n in lasts else n + 1)


def test_bundles_that_outgrow_a_threads_scratch_and_the_windows(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 6000, 700).tolist()
    documents = numbered(lengths)
    paths = write_megatron(tmp_path / "a", documents, "int32"), write_lists(tmp_path / "b.parquet", documents)
    roomy = rows_in(loader(whole(paths[0], 4096), 16))
    assert sum(len(passage) for row in roomy for passage in passages_in(row)) == sum(lengths)
    for path in paths:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The loader's buffers need")
            assert rows_in(loader(whole(path, 4096), 2, memory="4MiB")) == roomy


@pytest.mark.parametrize(("seq_len", "mean"), [(2048, 300), (2048, 600), (512, 20)])
def test_short_documents_fill_99_percent(tmp_path, seq_len, mean):
    lengths = np.random.default_rng(0).gamma(3, mean / 3, 6000).astype(int).clip(1, seq_len)
    lists = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), np.ones(lengths.sum(), np.uint16))
    assert lengths.sum() / (len(whole(pa.table({"input_ids": lists}), seq_len)) * seq_len) > 0.99


@pytest.mark.parametrize(("seq_len", "frozen"), [(512, (2631, "782970a79b8e7e31")), (4096, (329, "e1f6732360a7a8f7"))])
def test_the_rows_that_saved_states_stand_for(store, seq_len, frozen):
    """If this fails, do not change the digest: other rows need another name for the packing."""
    lengths = [1 + number * 7919 % 211 + 600 * (number % 97 == 0) for number in range(12_000)]
    dataset = whole(store([[number % 60_000 + 1] * length for number, length in enumerate(lengths)]), seq_len)
    (batch,) = loader(dataset, 1 << 20)
    digest = hashlib.sha256(batch["input_ids"].astype("<i8").tobytes()).hexdigest()[:16]
    assert (len(dataset), digest) == frozen


def test_too_long(store):
    path = store(numbered([3, 9, 2, 17]))
    with pytest.warns(
        rf.RowfeedWarning, match="2 of 4 documents are longer than seq_len=8.* 17 tokens. They are split"
    ):
        assert len(rf.TokenDataset(path, 8, pack="whole")) == 4
    with pytest.warns(rf.RowfeedWarning, match="2 of 4 documents .* truncated, which leaves out 10 tokens"):
        assert len(rf.TokenDataset(path, 8, pack="whole", too_long="truncate")) == 3
    with pytest.raises(rf.DataError, match=r"2 of 4 documents .* The first is document 1 of .*tokens.*Raise seq_len"):
        rf.TokenDataset(path, 8, pack="whole", too_long="error")
    with pytest.warns(rf.RowfeedWarning, match="2 of 4 documents .* dropped, which leaves out 26 tokens"):
        dropping = rf.TokenDataset(path, 8, pack="whole", too_long="drop")
    assert [row["input_ids"] for row in rows_in(loader(dropping, 2))] == [[1, 2, 3, 13, 14, 0, 0, 0]]
    assert [found["document"] for found in dropping.documents(0)] == [0, 2]
    with pytest.raises(ValueError, match="seq_len=1,099,511,627,776 is beyond the limit"):
        rf.TokenDataset(path, 2**40, pack="whole")
    assert len(rf.TokenDataset(path, 17, pack="whole", too_long="error")) == 2
    with pytest.raises(ValueError, match="needs pack='whole'"):
        rf.TokenDataset(path, 8, too_long="truncate")


@pytest.mark.parametrize("shuffle", [True, "full"])
def test_each_document_comes_once_through_resizes(store, shuffle):
    documents = numbered(np.random.default_rng(1).integers(1, 30, 400).tolist())
    dataset, state, found = whole(store(documents), 32), None, []
    for world_size, steps in (3, 4), (2, 9), (4, None):
        batches, state = on_ranks(dataset, world_size, 3, state, steps, shuffle=shuffle, tail="pad")
        found += [passage for its in batches for row in rows_in(its) for passage in passages_in(row)]
    assert sorted(found) == documents


def test_hugging_faces_keys_for_the_boundaries(store):
    keys = ["cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"]
    (batch,) = loader(dataset := whole(store(numbered([5, 6, 3])), 8), 2, columns=keys)
    assert rf.MapDataset(dataset, columns=keys, output="numpy")[0]["max_length_q"] == 5
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 5, 8, 14, 16]
    assert (batch["max_length_q"], batch["max_length_k"], type(batch["max_length_q"])) == (6, 6, int)


def test_a_state_of_another_packing_is_refused(store):
    path = store(numbered([4] * 8))
    with pytest.raises(rf.StateError, match="packed to seq_len=8.*packed whole to seq_len=8"):
        loader(whole(path, 8), 1).load_state_dict(loader(rf.TokenDataset(path, 8), 1).state_dict())


def test_a_mix_with_a_stream(store):
    chats, prose = whole(store([[1] * 5, [2] * 6, [3] * 3], "chats"), 8), rf.TokenDataset(store([[9] * 32]), 8)
    mix = rf.Mix({"chats": (chats, 1), "prose": (prose, 1)}, rows=8)
    rows = rows_in(assert_resumes_from_every_step(lambda: loader(mix, 2, shuffle=True), epochs=1))
    assert Counter("".join(map(str, row["input_ids"])) for row in rows) == {"11111333": 2, "22222200": 2, "9" * 8: 4}


def test_no_documents_give_no_rows(store):
    assert list(loader(whole(store([[], []]), 8), 2)) == []


@pytest.mark.parametrize("pack", ["stream", "whole"])
def test_cu_seqlens(store, pack):
    dataset = rf.TokenDataset(store(numbered([5, 6, 3, 1, 8, 2])), 8, pack=pack)
    columns = ["position_ids", "cu_seqlens"]
    batches = [*loader(dataset, 2, columns=columns), rf.MapDataset(dataset, columns=columns, output="numpy")[[2, 0]]]
    for batch in batches:
        positions = batch["position_ids"].ravel()
        assert batch["cu_seqlens"].dtype == np.int32
        assert batch["cu_seqlens"].tolist() == [*np.flatnonzero(positions == 0), len(positions)]
    assert batches[0]["cu_seqlens"].tolist() == {"stream": [0, 5, 8, 11, 14, 15, 16], "whole": [0, 5, 8, 14, 16]}[pack]
    *_, padded = loader(dataset, 5, columns=columns, tail="pad")
    assert padded["cu_seqlens"].tolist()[-2:] == [32, 40]
    with pytest.raises(ValueError, match="cu_seqlens has no value for each row"):
        loader(dataset, 2, columns=columns, output="arrow")
