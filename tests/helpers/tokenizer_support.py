"""Tokenizers for tests."""

import functools
import json
from pathlib import Path

import pytest
from fetch_tokenizers import NAMES
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

GPT2, SMOLLM, BERT, T5 = NAMES
END = "<|endoftext|>"
START = "<s>"

_MERGES = "Ġ t,h e,Ġ a,i n,Ġt he,r e,o n,e r,Ġ s,Ġ w,a t,n d,Ġa nd,o u,Ġ o,in g,l l,Ġ Ġ,Ċ Ċ,a a,aa aa"


def tiny_tokenizer(start_token=False):
    """A byte-level BPE like GPT-2's, with under 300 ids, which no library's version changes. END has id 0."""
    merges = [tuple(pair.split()) for pair in _MERGES.split(",")]
    tokens = [END, START, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END, START])
    if start_token:
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{START} $A", special_tokens=[(START, 1)])
    return tokenizer


def save_tokenizer(folder, tokenizer=None, **config):
    """A folder such as `save_pretrained` writes, of the tiny tokenizer unless another is given."""
    folder.mkdir(parents=True, exist_ok=True)
    (tokenizer or tiny_tokenizer()).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, **config}))
    return folder


@functools.cache
def cached_folder(name):
    """Where a Hub tokenizer's files lie. Skips the test if they were not fetched."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(name, "tokenizer.json")
    if not isinstance(path, str):
        pytest.skip(f"{name} is not cached: run tests/helpers/fetch_tokenizers.py")
    return Path(path).parent


@functools.cache
def reference(name):
    """A Hub tokenizer as a `tokenizers.Tokenizer`, which tests share and must not change."""
    return Tokenizer.from_file(str(cached_folder(name) / "tokenizer.json"))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tiny-tokenizer"))


@pytest.fixture(scope="session")
def gpt2():
    """GPT-2's Hub name, once it is known to be cached."""
    cached_folder(GPT2)
    return GPT2


@pytest.fixture(scope="session", params=NAMES)
def hub_name(request):
    """Each of the real tokenizers' names in turn."""
    cached_folder(request.param)
    return request.param
