"""Megatron's files: finding them, agreeing with megatron-core, and refusing damaged ones."""

import io
import os
import struct
import warnings

import numpy as np
import pytest
from support import loader
from token_support import packed, rows_in, write_lists, write_megatron

import rowfeed as rf
from rowfeed._text import megatron

DOCUMENTS = [[1, 2, 3], [], [4, 5, 6, 7, 8]]
FROZEN_INDEX = bytes.fromhex(
    "4d4d494449445800 00 0100000000000000 08 0300000000000000 0400000000000000"  # the header
    "03000000 00000000 05000000"  # lengths
    "0000000000000000 0600000000000000 0600000000000000"  # offsets
    "0000000000000000 0100000000000000 0200000000000000 0300000000000000"  # boundaries
)


@pytest.fixture(scope="module")
def indexed_dataset():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of optional GPU libraries
        return pytest.importorskip("megatron.core.datasets.indexed_dataset")


def rows_at(path, seq_len=4):
    return rows_in(loader(rf.TokenDataset(path, seq_len), 3))


def test_the_index_format_is_frozen():
    megatron.write_index(file := io.BytesIO(), [3, 0, 5], "uint16")
    assert file.getvalue() == FROZEN_INDEX


def test_what_an_index_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="uint32"):
        megatron.write_index(io.BytesIO(), [1], "uint32")
    with pytest.raises(rf.DataError, match="2,147,483,648 tokens"):
        megatron.write_index(io.BytesIO(), [1 << 31], "int32")


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_megatron_core_reads_our_files(indexed_dataset, tmp_path, dtype):
    theirs = indexed_dataset.IndexedDataset(str(write_megatron(tmp_path / "a", DOCUMENTS, dtype)))
    assert [theirs[number].tolist() for number in range(len(theirs))] == DOCUMENTS


@pytest.mark.parametrize("multimodal", [False, True])
def test_documents_of_several_sequences_from_megatron_core(indexed_dataset, tmp_path, monkeypatch, multimodal):
    monkeypatch.setattr(megatron, "_ENTRIES_PER_READ", 8)
    monkeypatch.setattr(megatron, "DOCUMENTS_PER_LANDMARK", 4)
    rng, documents = np.random.default_rng(0), []
    builder = indexed_dataset.IndexedDatasetBuilder(str(tmp_path / "a.bin"), np.int32, multimodal)
    for sentences in [*rng.choice([0, 1, 2, 20], 70), 0, 0]:
        lengths = rng.integers(0, 4, sentences).tolist()
        documents.append(rng.integers(0, 100_000, sum(lengths)).tolist())
        builder.add_document(documents[-1], lengths, [0] * sentences)
    builder.finalize(str(tmp_path / "a.idx"))
    assert rows_at(tmp_path / "a") == packed(documents, 4)


def test_sequences_are_documents_where_no_document_was_ended(tmp_path):
    write_megatron(tmp_path / "a", DOCUMENTS)
    (tmp_path / "a.idx").write_bytes(FROZEN_INDEX[:26] + struct.pack("<Q", 1) + FROZEN_INDEX[34:-24])
    assert rows_at(tmp_path) == packed(DOCUMENTS, 4)


def test_many_documents_and_long_runs_of_empty_ones(tmp_path):
    documents = [[]] * 3000 + [[number % 9] * (number % 3) for number in range(70_000)] + [[]] * 3000 + [[1] * 999]
    assert rows_at(write_megatron(tmp_path / "a", documents), 500) == packed(documents, 500)


@pytest.mark.parametrize("path", ["set.v2", "set.v2.bin", "set.v2.idx", ".", "*.bin", "*.idx", "set*"])
def test_ways_to_name_a_pair(tmp_path, path):
    write_megatron(tmp_path / "set.v2", DOCUMENTS)
    (tmp_path / "README.md").write_text("Not data.")
    assert rows_at(tmp_path / path) == packed(DOCUMENTS, 4)


def test_a_folder_is_in_natural_order_and_a_list_in_its_own(tmp_path):
    two, ten = write_megatron(tmp_path / "part-2", [[2] * 3]), write_megatron(tmp_path / "part-10", [[10] * 5])
    assert rows_at(tmp_path) == packed([[2] * 3, [10] * 5], 4)
    assert rows_at(iter([ten, str(two), ten])) == packed([[10] * 5, [2] * 3, [10] * 5], 4)


@pytest.mark.parametrize("ending", [".bin", ".idx"])
@pytest.mark.parametrize("path", ["a", "."])
def test_half_a_pair_is_an_error(tmp_path, ending, path):
    write_megatron(tmp_path / "a", DOCUMENTS)
    os.remove(tmp_path / f"a{ending}")
    with pytest.raises(FileNotFoundError, match=f"no .*a{ending} beside"):
        rf.TokenDataset(tmp_path / path, 4)


def test_wrong_arguments(tmp_path):
    pair, lists = write_megatron(tmp_path / "a", DOCUMENTS), write_lists(tmp_path / "b.parquet", DOCUMENTS)
    with pytest.raises(FileNotFoundError, match=r"no file or folder .*absent\."):
        rf.TokenDataset(tmp_path / "absent", 4)
    with pytest.raises(ValueError, match=r"b\.parquet.*use a Mix"):
        rf.TokenDataset([pair, lists], 4)
    with pytest.raises(ValueError, match="seq_len must be at least 1"):
        rf.TokenDataset(pair, 0)
    with pytest.raises(ValueError, match="no columns"):
        rf.TokenDataset(pair, 4, column="text")
    with pytest.raises(ValueError, match="empty"):
        rf.TokenDataset([], 4)
    with pytest.raises(TypeError, match="path"):
        rf.TokenDataset(None, 4)


def test_no_damage_to_an_index_crashes_or_changes_a_token(tmp_path):
    write_megatron(tmp_path / "a", DOCUMENTS)
    damaged = [FROZEN_INDEX[:size] for size in range(len(FROZEN_INDEX))] + [FROZEN_INDEX + b"\0"]
    for at, byte in enumerate(FROZEN_INDEX):
        damaged += [FROZEN_INDEX[:at] + bytes([byte ^ bits]) + FROZEN_INDEX[at + 1 :] for bits in (1, 0x80, 0xFF)]
    accepted = 0
    for index in damaged:
        (tmp_path / "a.idx").write_bytes(index)
        try:
            dataset = rf.TokenDataset(tmp_path / "a", 4)
        except rf.DataError as error:
            message = str(error)
        else:
            accepted += 1
            assert next(iter(loader(dataset, 2)))["input_ids"].tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
            continue
        assert "a.idx" in message or "a.bin" in message
    # A boundary that moves and stays in order makes another valid index.
    assert accepted == 2


@pytest.mark.parametrize("size", [0, 15, 18])
def test_tokens_that_do_not_match_their_index(tmp_path, size):
    os.truncate(f"{write_megatron(tmp_path / 'a', DOCUMENTS)}.bin", size)
    with pytest.raises(rf.DataError, match=rf"a\.bin has {size} bytes.* 8 tokens"):
        rf.TokenDataset(tmp_path, 4)


def test_a_file_that_changes_fails_at_its_place(tmp_path):
    paths = [write_megatron(tmp_path / name, DOCUMENTS) for name in "ab"]
    batches = iter(loader(rf.TokenDataset(paths, 4), 2))
    os.truncate(tmp_path / "b.bin", 4)
    assert rows_in([next(batches)]) == packed(DOCUMENTS, 4)
    with pytest.raises(rf.DataError, match=r"b\.bin has changed"):
        next(batches)
