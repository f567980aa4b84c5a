import pickle

import numpy as np
import pyarrow as pa
import pytest
from support import loader, one_batch, rows_of, write
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import rowfeed as rf

TEXTS = ["a b c", "", None, "c", "b b a a c"]
IDS = [[1, 3, 4, 5], [1], [1], [1, 5], [1, 4, 4, 3, 3, 5]]


@pytest.fixture(scope="module")
def tokenizer():
    made = Tokenizer(models.WordLevel({"?": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4, "c": 5}, "?"))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    made.add_special_tokens(["<s>", "</s>"])
    return made


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """The texts, and their ids as a list column."""
    folder = tmp_path_factory.mktemp("texts")
    return write(folder / "text.parquet", {"x": TEXTS}), write(folder / "ids.parquet", {"x": IDS})


def as_lists(batches):
    return [{key: (values.dtype, values.tolist()) for key, values in batch.items()} for batch in batches]


@pytest.mark.parametrize("tail", ["short", "pad"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"length": 3},
        {"length": 3, "side": "left", "keep": "last", "value": 9},
        {"mask": "attention_mask"},
        {"multiple_of": 4, "max_length": 5, "side": "left"},
    ],
)
def test_tokens_equal_padded_ids(paths, tokenizer, options, tail):
    tokens = loader(paths[0], 2, columns=[rf.Tokens("x", tokenizer, **options)], tail=tail)
    assert as_lists(tokens) == as_lists(loader(paths[1], 2, columns=[rf.Padded("x", **options)], tail=tail))


def test_ragged_tokens(paths, tokenizer):
    tokens = loader(paths[0], 2, columns=[rf.Tokens("x", tokenizer, ragged=True)], tail="pad")
    expected = as_lists(loader(paths[1], 2, columns=[rf.Ragged("x")], tail="pad"))
    assert as_lists(tokens) == as_lists(pickle.loads(pickle.dumps(tokens))) == expected
    cut = rf.Tokens("x", tokenizer, ragged=True, length=2, keep="last", eos=True)
    assert rows_of(one_batch(paths[0], [cut]), "x") == [[row[-1], 2] for row in IDS]
    assert one_batch(paths[0], [rf.Tokens("x", tokenizer, ragged=True)], output="arrow")["x"].to_pylist() == IDS


@pytest.mark.parametrize(("keep", "side"), [("first", "right"), ("last", "left"), ("last", "right")])
def test_max_length_cuts_as_transformers_does(tmp_path, hub_name, keep, side):
    transformers = pytest.importorskip("transformers")
    cut_side = "right" if keep == "first" else "left"
    theirs = transformers.AutoTokenizer.from_pretrained(hub_name, padding_side=side, truncation_side=cut_side)
    theirs.pad_token = theirs.pad_token or theirs.eos_token
    words = "It is a truth universally acknowledged, that naïve tokenizers cut too much".split()  # noqa: SIM905
    texts = [" ".join(words[:count]) for count in (0, 1, 2, 3, 12, 5, 9, 7, 10, 11)]
    path = write(tmp_path / "text.parquet", {"x": texts})
    for special in (True, False):
        options = {"side": side, "keep": keep, "value": theirs.pad_token_id, "special_tokens": special}
        spec = rf.Tokens("x", theirs, max_length=12, multiple_of=4, mask="attention_mask", **options)
        for number, batch in enumerate(loader(path, 2, columns={"input_ids": spec})):
            options = {"max_length": 12, "pad_to_multiple_of": 4, "add_special_tokens": special}
            expected = theirs(texts[2 * number : 2 * number + 2], padding=True, truncation=True, **options)
            assert batch["input_ids"].tolist() == expected["input_ids"]
            assert batch["attention_mask"].tolist() == expected["attention_mask"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 3, 2], [1, 2], [1, 2], [1, 5, 2], [1, 4, 2]]),
        ({"keep": "last"}, [[1, 5, 2], [1, 2], [1, 2], [1, 5, 2], [1, 5, 2]]),
        ({"special_tokens": False}, [[3, 4, 2], [2], [2], [5, 2], [4, 4, 2]]),
    ],
)
def test_max_length_keeps_the_end_token(paths, tokenizer, options, expected):
    spec = rf.Tokens("x", tokenizer, ragged=True, max_length=3, eos=True, **options)
    (batch,) = loader(paths[0], 6, columns=[spec], tail="pad")
    assert rows_of(batch, "x") == [*expected, []]


@pytest.mark.parametrize("output", ["numpy", "torch", "jax", "arrow", "pandas"])
def test_widths_in_a_mix_with_every_output(tmp_path, tokenizer, output):
    pytest.importorskip(output.replace("arrow", "pyarrow"))
    sources = []
    for name, kind, lengths in (("short", pa.int16(), [0, 1, 2, 3]), ("long", pa.int64(), [1, 2, 4, 9])):
        lists = pa.array([[1] + [3] * length for length in lengths], pa.list_(kind))
        columns = {"length": lengths, "text": ["a " * length for length in lengths], "ids": lists}
        sources.append((write(tmp_path / f"{name}.parquet", columns), 1))
    options = {"max_length": 7, "multiple_of": 3, "mask": False}
    columns = ["length", rf.Tokens("text", tokenizer, **options), rf.Padded("ids", dtype="int32", **options)]
    widths = []
    for batch in loader(rf.Mix(sources, rows=8), 2, columns=columns, output=output):
        batch = batch.to_pydict() if output == "arrow" else batch
        lengths, text, ids = ([np.asarray(row).tolist() for row in batch[key]] for key in ("length", "text", "ids"))
        widths.append(len(ids[0]))
        assert text == ids == [([1] + [3] * length + [0] * 7)[: widths[-1]] for length in lengths]
    assert widths == [3, 3, 6, 7]


def test_sizes_that_contradict_each_other(paths, tokenizer):
    with pytest.raises(ValueError, match="either length=, or those"):
        rf.Padded("x", length=4, max_length=4)
    with pytest.raises(ValueError, match="either length=, or those"):
        rf.Tokens("x", tokenizer, length=4, multiple_of=2)
    with pytest.raises(ValueError, match="takes no multiple_of"):
        rf.Tokens("x", tokenizer, ragged=True, multiple_of=2)
    with pytest.raises(ValueError, match="multiple_of"):
        rf.Padded("x", multiple_of=0)
    with pytest.raises(ValueError, match="no room for text beside 2 special"):
        loader(paths[0], 2, columns=[rf.Tokens("x", tokenizer, max_length=2, eos=True)])


def test_tokens_need_text(paths, tokenizer):
    with pytest.raises(ValueError, match="needs text"):
        loader(paths[1], 2, columns=[rf.Tokens("x", tokenizer)])
