"""From text, through `tokenize` and a store or a Mix, to rows and a falling loss."""

import re
import runpy
import sys
from collections import Counter

import pytest
from resuming import assert_resumes_from_every_step
from support import ROOT, loader, write
from token_support import packed, rows_in, write_lists, write_megatron
from tokenizer_support import save_tokenizer, tiny_tokenizer

import rowfeed as rf

TEXTS = [f"the rain in {number} " * (number % 5) for number in range(40)]
DOCUMENTS = [[*encoding.ids, 0] for encoding in tiny_tokenizer().encode_batch(TEXTS)]

both_formats = pytest.mark.parametrize("format", ["megatron", "parquet"])


@pytest.fixture
def tokenized(tmp_path, tiny_folder, format):
    def run(texts=TEXTS):
        rf.tokenize(texts, tmp_path / "tokens", tiny_folder, format=format)
        return tmp_path / "tokens"

    return run


@both_formats
def test_the_output_of_tokenize(tokenized):
    assert rows_in(loader(rf.TokenDataset(tokenized(), 16), 5)) == packed(DOCUMENTS, 16)


@both_formats
def test_unfinished_output_is_refused(tokenized):
    folder = tokenized()
    (folder / "_manifest.json").unlink()
    for path in folder, folder / "part-*":
        with pytest.raises(rf.DataError, match="unfinished"):
            rf.TokenDataset(path, 16)


@both_formats
def test_the_output_for_no_text_has_no_rows(tokenized):
    assert list(loader(rf.TokenDataset(tokenized([]), 16), 5)) == []


def test_an_empty_folder_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no token files"):
        rf.TokenDataset(tmp_path, 16)


@both_formats
def test_an_object_store_gives_the_same_batches_and_state(tokenized, format, s3):
    url = s3.upload(folder := tokenized(), "tokens")
    here = loader(rf.TokenDataset(folder, 16), 25, shuffle=True)
    state, expected = here.state_dict(), rows_in(here)
    for path in [url, f"{url}/part-00000000"] if format == "megatron" else [url]:
        there = loader(rf.TokenDataset(path, 16, storage_options=s3.options), 25, shuffle=True)
        there.load_state_dict(state)
        assert rows_in(there) == expected


def test_a_split_by_document(tmp_path):
    path = write(tmp_path / "a.parquet", {"input_ids": DOCUMENTS, "id": range(len(DOCUMENTS))}, row_group_size=7)
    for part in rf.ParquetDataset(path).split(0.3, by="id"):
        chosen = [DOCUMENTS[number] for batch in loader(part, 99, columns=["id"]) for number in batch["id"]]
        assert 0 < len(chosen) < len(DOCUMENTS)
        assert rows_in(loader(rf.TokenDataset(part, 16), 5)) == packed(chosen, 16)


def test_a_mix_of_both_formats_keeps_its_proportions_and_resumes(tmp_path):
    prose, chat = [[1] * 5, [1] * 6, [1] * 21], [[2] * 7, [2] * 9]
    labels = [[-100] * 4 + document[4:] for document in chat]
    sources = write_megatron(tmp_path / "prose", prose), write_lists(tmp_path / "chat.parquet", chat, labels)
    weights = zip(sources, (3, 1), strict=True)
    mix = rf.Mix([(rf.TokenDataset(path, 8, too_long="split"), weight) for path, weight in weights], rows=16)
    batches = assert_resumes_from_every_step(lambda: loader(mix, 4, shuffle=True))
    assert all(sorted(row[0] for row in batch["input_ids"]) == [1, 1, 1, 2] for batch in batches)
    expected = packed(prose, 8) * 6 + packed(chat, 8, labels=labels) * 4
    assert Counter(map(str, rows_in(batches))) == Counter(map(str, expected))


@both_formats
def test_sources_of_different_tokenizers_are_refused(tmp_path, tiny_folder, format):
    other = tiny_tokenizer()
    other.add_tokens(["rain"])
    for name, tokenizer in ("a", tiny_folder), ("b", tiny_folder), ("c", save_tokenizer(tmp_path / "other", other)):
        rf.tokenize(TEXTS, tmp_path / name, tokenizer, format=format)
    rf.TokenDataset([tmp_path / "a", tmp_path / "b"], 16)
    unlike = [tmp_path / "a", tmp_path / "c"]
    with pytest.raises(rf.DataError, match=r"/a \(.*/c \(.* different tokenizers"):
        rf.TokenDataset(unlike, 16)
    with pytest.raises(rf.DataError, match="different tokenizers"):
        rf.Mix([(rf.TokenDataset(path, 16).split(0)[0], 1) for path in unlike], rows=4)
    assert len(rf.TokenDataset(unlike, 16, check_tokenizer=False))
    assert len(rf.Mix([(rf.TokenDataset(path, 16, check_tokenizer=False), 1) for path in unlike], rows=4)) == 4
    if format == "parquet":
        with pytest.raises(rf.DataError, match="different tokenizers"):
            loader(unlike, 4)
        with pytest.raises(rf.DataError, match="different tokenizers"):
            rf.Mix([(path, 1) for path in unlike], rows=4)


@pytest.fixture
def example():
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield runpy.run_path(str(ROOT / "examples" / "language_model.py"))
    torch.set_num_threads(threads)


def test_the_example_learns(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["language_model.py", "--steps=40"])
    example["main"]()
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", capsys.readouterr().out)]
    assert len(losses) == 4
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("packing", [{"seq_len": 16}, {"seq_len": 13, "pack": "whole"}], ids=str)
def test_packed_rows_have_the_loss_of_their_documents_by_themselves(example, tmp_path, packing):
    import torch

    documents, model = [[5, 6, 7, 8, 9], [10, 11, 12, 13, 14, 15], [16, 17, 18, 19, 20]], example["tiny_model"](32)
    (batch,) = rf.Loader(rf.TokenDataset(write_megatron(tmp_path / "a", documents), **packing), 2)
    alone = [model(ids, labels=ids).loss * (ids.numel() - 1) for ids in map(torch.tensor, zip(documents))]
    assert model(**batch).loss.item() == pytest.approx(sum(alone).item() / 13, rel=1e-5)
