import pickle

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
    [{}, {"length": 3}, {"length": 3, "side": "left", "keep": "last", "value": 9}, {"mask": "attention_mask"}],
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


def test_tokens_need_text(paths, tokenizer):
    with pytest.raises(ValueError, match="needs text"):
        loader(paths[1], 2, columns=[rf.Tokens("x", tokenizer)])
