"""Splits by document, and the documents of a packed row."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import loader, write
from token_support import numbered, packed, passages_in, rows_in, write_lists, write_megatron

import rowfeed as rf

both_packs = pytest.mark.parametrize("pack", ["stream", "whole"])


def documents_in(dataset):
    return sorted(passage for row in rows_in(loader(dataset, 64)) for passage in passages_in(row))


def test_both_formats_split_alike_by_whole_documents(tmp_path):
    documents = numbered(np.random.default_rng(0).integers(1, 12, 3000).tolist())
    for number, some in enumerate([documents[:2100], documents[2100:]]):
        write_megatron(tmp_path / "megatron" / str(number), some)
        write_lists(tmp_path / "parquet" / f"{number}.parquet", some, row_group_size=400)
    sides = []
    for path in tmp_path / "megatron", tmp_path / "parquet":
        rest, part = rf.TokenDataset(path, 16, pack="whole").split(0.2, seed=3)
        sides.append([documents_in(each) for each in (rest, part, *part.split(0.5, seed=3))])
        for stream, its_documents in zip(rf.TokenDataset(path, 16).split(0.2, seed=3), sides[-1], strict=False):
            assert rows_in(loader(stream, 64, memory="8MiB")) == packed(its_documents, 16)
        with pytest.raises(rf.StateError, match="split"):
            loader(rest, 1).load_state_dict(loader(part, 1).state_dict())
    rest, part, first_half, second_half = sides[0]
    assert sides[0] == sides[1]
    assert (sorted(rest + part), sorted(first_half + second_half)) == (documents, part)
    assert 520 < len(part) < 680
    assert 240 < len(first_half) < 360


def test_a_new_file_moves_no_document_unless_the_split_is_by_position(store, tmp_path):
    documents = numbered([3] * 400)

    def held_out(**options):
        part = rf.TokenDataset(tmp_path, 3, pack="whole").split(0.2, **options)[1]
        return [each for each in documents_in(part) if each in documents[50:]]

    store(documents[50:], "b")
    before, by_position = held_out(), held_out(by=rf.RowIndex())
    store(documents[:50], "a")
    assert held_out() == before
    assert held_out(by=rf.RowIndex()) != by_position


def test_a_split_that_leaves_a_side_empty_warns(store):
    with pytest.warns(rf.RowfeedWarning, match="too few documents for a fraction of 0.001"):
        rf.TokenDataset(store(numbered([4] * 6)), 8, pack="whole").split(0.001)


@both_packs
@pytest.mark.parametrize("is_split", [False, True])
def test_documents_say_where_each_token_of_a_row_came_from(store, pack, is_split):
    lengths = np.random.default_rng(0).integers(0, 40, 150).tolist()
    documents = numbered(lengths)
    paths = [store(documents[:50], "a"), store(documents[50:], "b")]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*longer than seq_len")
        dataset = rf.TokenDataset(paths, 32, pack=pack)
    dataset = dataset.split(0.4)[0] if is_split else dataset
    by_file = {
        str(path).removesuffix(".parquet"): some for path, some in zip(paths, [documents, documents[50:]], strict=True)
    }
    for batch in loader(dataset, 7, shuffle=True, columns={"ids": "input_ids", "row": rf.RowIndex()}):
        for ids, row in zip(batch["ids"].tolist(), batch["row"], strict=True):
            rebuilt = []
            for found in dataset.documents(row):
                assert found["offset"] == len(rebuilt)
                rebuilt += by_file[found["file"].rpartition(".")[0]][found["document"]][found["start"] : found["stop"]]
            assert rebuilt + [0] * (32 - len(rebuilt)) == ids


def test_a_documents_number_is_its_row_in_the_file_also_under_a_filter(tmp_path):
    path = write(tmp_path / "a.parquet", {"input_ids": numbered([3] * 9), "n": range(9)}, row_group_size=4)
    dataset = rf.TokenDataset(rf.ParquetDataset(path, where=pc.field("n").isin([1, 6, 7])), 4)
    assert dataset.documents(1) == [
        {"file": str(path), "document": 6, "start": 1, "stop": 3, "offset": 0},
        {"file": str(path), "document": 7, "start": 0, "stop": 2, "offset": 2},
    ]
    with pytest.raises(IndexError, match="no row -1: the dataset has 3. RowIndex"):
        dataset.documents(-1)


@both_packs
def test_a_table_in_memory_gives_the_rows_of_its_file(tmp_path, pack):
    table = pa.table({"input_ids": numbered([5, 0, 6, 3, 1, 8, 2])})
    from_table, from_file = (
        rf.TokenDataset(each, 8, pack=pack) for each in (table, write(tmp_path / "a.parquet", table))
    )
    assert rows_in(loader(from_table, 2)) == rows_in(loader(from_file, 2))
    assert from_table.documents(0)[0]["document"] == 0


@pytest.mark.parametrize("shuffle", [True, "full"])
def test_the_source_index_names_each_rows_dataset(store, shuffle):
    mix = rf.Mix([(rf.TokenDataset(store([[n] * 16], str(n)), 4), n % 2 + 1) for n in range(3)], rows=7)
    options = {"shuffle": shuffle, "tail": "pad"}
    (batch,) = loader(mix, 8, columns={"source": rf.SourceIndex(), "ids": "input_ids"}, **options)
    assert batch["source"].tolist() == [*batch["ids"][:7, 0], -1]
    assert next(iter(loader(mix, 8, columns={"s": rf.SourceIndex()}, **options)))["s"].tolist() == [*batch["source"]]
