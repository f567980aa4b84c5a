"""What a tokenizer argument may be, and what follows from it."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from text_support import TINY, documents, encoded, expected
from tokenizer_support import BERT, END, GPT2, SMOLLM, START, T5, cached_folder, save_tokenizer, tiny_tokenizer
from tokenizers import Tokenizer, models, processors

import rowfeed as rf
from rowfeed._text.tokenizer import open_tokenizer

TEXTS = [*documents(5), ""]


def test_every_form_gives_the_same_ids(tmp_path):
    from transformers import PreTrainedTokenizerFast

    folder = save_tokenizer(tmp_path)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tiny_tokenizer(), eos_token=END, model_max_length=3)
    wrapped("a call leaves its truncation behind", truncation=True)
    copy = pickle.loads(pickle.dumps(open_tokenizer(folder)))
    for spec in (folder, str(folder), folder / "tokenizer.json", TINY, wrapped, copy):
        assert encoded(open_tokenizer(spec), TEXTS, eos=True) == expected(TEXTS)


@pytest.mark.parametrize(
    ("name", "eos_id", "ids"),
    [(GPT2, 50256, [64, 50256]), (SMOLLM, 2, [81, 2]), (T5, 1, [3, 9, 1]), (BERT, None, None)],
)
def test_end_tokens_of_real_tokenizers(name, eos_id, ids):
    cached_folder(name)
    tokenizer = open_tokenizer(name, "tokenizers")
    assert tokenizer.eos_id == eos_id
    if ids:
        assert encoded(tokenizer, ["a"], eos=True) == [ids]
        assert encoded(tokenizer, ["a", "a"], eos=True) == [ids, ids]
    else:
        with pytest.raises(ValueError, match=r"names no end token.*eos=False"):
            encoded(tokenizer, ["a"], eos=True)
        assert encoded(open_tokenizer(tokenizer, eos_token="[SEP]"), ["a"], eos=True) == [[101, 1037, 102]]


def test_the_start_token_stays_and_the_end_token_comes_once():
    tokenizer = tiny_tokenizer(start_token=True)
    wanted = [[1, *ids] for ids in expected(TEXTS)]
    assert encoded(open_tokenizer(tokenizer), TEXTS, eos=True) == wanted
    both = [(START, 1), (END, 0)]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{START} $A {END}", special_tokens=both)
    assert encoded(open_tokenizer(tokenizer), TEXTS, eos=True) == encoded(open_tokenizer(tokenizer), TEXTS) == wanted


@pytest.mark.parametrize(
    ("file", "settings", "eos_id"),
    [
        ("tokenizer_config.json", {"eos_token": {"content": START}}, 1),
        ("tokenizer_config.json", {"eos_token": None}, None),
        ("special_tokens_map.json", {"eos_token": START}, 1),
        ("config.json", {"eos_token_id": [1, 0]}, 1),
        ("config.json", {"eos_token_id": 50256}, None),
        ("config.json", {}, 0),
    ],
)
def test_where_the_end_token_is_found(tmp_path, file, settings, eos_id):
    TINY.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / file).write_text(json.dumps(settings))
    assert open_tokenizer(tmp_path).eos_id == eos_id


def test_two_likely_end_tokens_are_not_guessed_between():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens(["</s>"])
    assert open_tokenizer(tokenizer).eos_id is None


def test_truncation_and_padding_are_ignored_and_left_as_they_are():
    tokenizer = tiny_tokenizer()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4, pad_id=1)
    opened = open_tokenizer(tokenizer)
    assert encoded(opened, TEXTS, eos=True) == expected(TEXTS)
    assert (opened.backend, tokenizer.truncation["max_length"]) == ("gigatoken", 4)


def test_an_object_that_splits_special_tokens():
    tokenizer, texts = tiny_tokenizer(), [f"a{END}b"]
    tokenizer.encode_special_tokens = True
    assert encoded(open_tokenizer(tokenizer), texts) == expected(texts, tokenizer, end=()) != expected(texts, end=())


def test_width_follows_the_largest_id():
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(1 << 16)}, "0"))
    assert open_tokenizer(tokenizer, "tokenizers").dtype == np.uint16
    tokenizer.add_special_tokens([END])
    assert encoded(open_tokenizer(tokenizer, "tokenizers"), ["65535"], eos=True) == [[65535, 65536]]
    sparse = Tokenizer(models.WordLevel({"a": 0, "b": 70_000}, "a"))
    assert encoded(open_tokenizer(sparse), ["b"]) == [[70_000]]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()])
def test_arrow_types_slices_and_nulls(kind):
    tokenizer, array = open_tokenizer(TINY), pa.array(["skipped", "the é", None, "", "a"], kind)
    wanted = expected(["the é", "", "", "a"])
    assert encoded(tokenizer, array[1:], eos=True) == wanted
    assert encoded(tokenizer, array[3:], eos=True) == wanted[2:]
    assert encoded(tokenizer, pa.chunked_array([array[1:2], array[2:]]), eos=True) == wanted
    assert encoded(tokenizer, array[:0]) == encoded(tokenizer, pa.chunked_array([], kind)) == []


def test_other_arrays():
    tokenizer = open_tokenizer(TINY)
    assert encoded(tokenizer, pa.array(["a", None, "a"]).dictionary_encode(), eos=True) == expected(["a", "", "a"])
    assert encoded(tokenizer, pa.nulls(2), eos=True) == [[0], [0]]
    with pytest.raises(TypeError, match="int64"):
        encoded(tokenizer, [1])
    with pytest.warns(rf.RowfeedWarning, match="not valid UTF-8"):
        assert encoded(tokenizer, [b"a\xc3", b"\xa9b"]) == expected(["a\ufffd", "\ufffdb"], end=())


def test_wrong_arguments(tmp_path):
    (tmp_path / "vocab.json").write_text("{}")
    for spec, error, message in [
        (tmp_path, FileNotFoundError, "holds no tokenizer.json"),
        (str(tmp_path / "gone"), FileNotFoundError, "no tokenizer file or folder"),
        ("nobody/nothing", FileNotFoundError, "Hugging Face Hub"),
        (tmp_path / "vocab.json", ValueError, "not a valid tokenizer.json"),
        ("", ValueError, "empty"),
        (str.split, TypeError, "must be a Hub name"),
    ]:
        with pytest.raises(error, match=message):
            open_tokenizer(spec)
    with pytest.raises(ValueError, match="Did you mean 'tokie'"):
        open_tokenizer(TINY, "toki")
    with pytest.raises(ValueError, match="not in the vocabulary"):
        open_tokenizer(TINY, eos_token="<end>")
