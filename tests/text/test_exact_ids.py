"""The ids are those of `tokenizers`, whichever library made them."""

import functools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import run_python
from text_support import TINY, break_backend, documents, encoded, expected, tokenize, write_jsonl
from tokenizer_support import BERT, GPT2, SMOLLM, T5, cached_folder, reference
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import rowfeed as rf
from rowfeed._text import backends, checked, pieces
from rowfeed._text import tokenizer as layer
from rowfeed._text.tokenizer import open_tokenizer

opened = functools.cache(open_tokenizer)
ENDS_OF_RANGES = (0x80, 0x800, 0x3000, 0x10000, 0x20000, 0x110000)


def random_unicode(count, seed):
    rng = random.Random(seed)

    def piece():
        code = rng.randrange(rng.choice(ENDS_OF_RANGES))
        common = rng.choice([" ", "a", "1", "'s", "\n", ".", "\t", "the", "\u0301"])
        return common if rng.random() < 0.4 or 0xD800 <= code < 0xE000 else chr(code)

    return ["".join(piece() for _ in range(rng.randrange(12))) for _ in range(count)]


@pytest.fixture
def short_pieces(monkeypatch):
    for module in (pieces, layer):
        monkeypatch.setattr(module, "PIECE_BYTES", 6000)
    monkeypatch.setattr(pieces, "UNBROKEN_BYTES", 1 << 15)


def test_random_unicode(hub_name):
    texts = random_unicode(4000, seed=1)
    assert encoded(opened(hub_name), texts) == expected(texts, reference(hub_name), end=())


def test_passages_of_every_book(hub_name, corpus):
    files = sorted((corpus / "books").glob("*.parquet"))
    books = [book for file in files for book in pq.ParquetFile(file).read(["book_text"])[0].to_pylist()]
    texts = [book[len(book) // 2 :][:15_000] for book in books]
    assert len(texts) > 50
    assert encoded(opened(hub_name), texts) == expected(texts, reference(hub_name), end=())


def test_fast_backends_are_used_where_they_agree():
    chosen = {name: opened(str(cached_folder(name))).backend for name in (GPT2, SMOLLM, BERT, T5)}
    assert chosen == {GPT2: "gigatoken", SMOLLM: "tokie", BERT: "tokie", T5: "tokenizers"}


@pytest.mark.parametrize(
    ("name", "text"), [(GPT2, "\U000323d7's"), (SMOLLM, "a\t's"), (SMOLLM, " Ⅳ\x04"), (BERT, "1 1.\x7f"), (T5, " ")]
)
def test_texts_that_a_library_is_known_to_get_wrong(name, text):
    texts = ["before", text, "", "after"]
    assert expected(texts, reference(name), end=()) == encoded(opened(name), texts)
    assert opened(name).disagreement is None


@pytest.mark.parametrize("text", ["the " + "a" * 20_001, "a" + " " * 70_001 + "b", "中文" * 5001], ids=len)
def test_long_words_which_tokie_would_cut_for_its_threads(text):
    assert expected([text], reference(SMOLLM), end=()) == encoded(opened(SMOLLM), [text])
    assert opened(SMOLLM).backend == "tokie"


@pytest.mark.parametrize("backend", layer.BACKEND_NAMES)
def test_a_backend_can_be_forced(gpt2, backend):
    tokenizer, texts = open_tokenizer(gpt2, backend), random_unicode(300, seed=2)
    assert encoded(tokenizer, texts) == expected(texts, reference(gpt2), end=())
    assert tokenizer.backend == backend


@pytest.mark.parametrize(("backend", "reason"), [("gigatoken", "failed with"), ("tokie", "other ids for ' +'")])
def test_a_forced_backend_must_still_agree(backend, reason):
    with pytest.raises(ValueError, match=f"backend='{backend}' cannot be used.*{reason}"):
        open_tokenizer(cached_folder(T5), backend)


def test_missing_libraries_are_passed_over(monkeypatch):
    for name in backends.BACKENDS:
        monkeypatch.setitem(sys.modules, name, None)
    assert open_tokenizer(TINY).backend == "tokenizers"


def test_a_backend_that_fails_the_probe_is_not_used(monkeypatch):
    break_backend(monkeypatch, "\r\n")
    assert open_tokenizer(TINY).backend == "tokenizers"


@pytest.mark.parametrize("character", ["\x01", "\x7f", "ж", "\U0001f9ff"])
def test_only_documents_with_a_wrong_character_go_to_the_reference(monkeypatch, character):
    break_backend(monkeypatch, character)
    tokenizer, texts = open_tokenizer(TINY), ["", "é the", f"{character}", "", f"中 and {character}", "sing"]
    assert encoded(tokenizer, texts) == expected(texts, end=())
    assert tokenizer.backend == "gigatoken"


@pytest.mark.parametrize("words", [1, 500], ids=["short documents", "long documents"])
def test_the_running_sample_finds_what_no_probe_does(monkeypatch, words):
    break_backend(monkeypatch, "xyzzy")
    tokenizer, texts = open_tokenizer(TINY), ["xyzzy" + " the sing" * words] * 5
    encoded(tokenizer, documents(1000))
    assert tokenizer.backend == "gigatoken"
    with pytest.warns(rf.RowfeedWarning, match="gigatoken disagreed.*xyzzy.*redone"):
        assert encoded(tokenizer, texts) == expected(texts, end=())
    assert tokenizer.backend == "tokenizers"


def test_backends_are_renewed_to_bound_their_caches(monkeypatch):
    monkeypatch.setattr(checked, "_BYTES_PER_LIFE", 1000)
    tokenizer, texts = open_tokenizer(TINY), documents(50)
    first = tokenizer._fast._library
    assert encoded(tokenizer, texts) == expected(texts, end=())
    assert tokenizer._fast._library is not first


def test_threads_share_a_tokenizer():
    tokenizer, batches = open_tokenizer(TINY), [random_unicode(200, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(functools.partial(encoded, tokenizer), batches))
    assert found == [expected(texts, end=()) for texts in batches]


def test_every_way_into_gigatoken(tmp_path):
    """Which is taken depends on whether the process has imported awkward."""
    TINY.save(str(tmp_path / "tokenizer.json"))
    script = """
        import sys, tokenizers
        from rowfeed._text.texts import Texts
        from rowfeed._text.tokenizer import open_tokenizer

        ours, theirs = open_tokenizer(sys.argv[1], "gigatoken"), tokenizers.Tokenizer.from_file(sys.argv[1])
        long = "the weather " * 20_000
        for texts in ([""], ["", ""], ["a b", "", "the"], [long, *["", "é"] * 5], [long, *["", "é"] * 50]):
            ids, offsets = ours.encode(Texts.of(texts))
            found = [ids[start:stop].tolist() for start, stop in zip(offsets, offsets[1:])]
            assert found == [each.ids for each in theirs.encode_batch_fast(texts)] and not ours.disagreement
            print("awkward" in sys.modules, end=" ")
    """
    result = run_python(script, tmp_path / "tokenizer.json")
    assert result.stdout == "False False False False True ", result.stderr


LONG = {
    "words": " ".join(documents(300, seed=3)),
    "no spaces": "中文没有空格。我们继续、一直写下去" * 1000,
    "digits": "".join(f"{number}," for number in range(8000)),
    "added tokens": "the<|endoftext|>a</s>b [SEP]" * 1500,
    "a long word among others": f"{'the sing ' * 600}{'a' * 20_000} {'and a ' * 2000}",
}


@pytest.mark.parametrize("kind", LONG)
def test_long_documents_are_cut_without_a_trace(hub_name, short_pieces, kind):
    tokenizer, texts = opened(hub_name), ["a", LONG[kind], "b"]
    assert len(list(pieces.cut(np.frombuffer(LONG[kind].encode(), np.uint8), tokenizer.reference))) > 2
    assert encoded(tokenizer, texts) == expected(texts, reference(hub_name), end=())


def test_cuts_where_the_start_of_a_text_is_special_and_tokens_span_words(short_pieces):
    tokens = ["▁", "a", "b", "▁a", "▁b", "▁a▁b"]
    model = models.BPE({token: number for number, token in enumerate(tokens)}, [("▁", "a"), ("▁", "b"), ("▁a", "▁b")])
    like_llama = Tokenizer(model)
    like_llama.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    texts = [" ".join(random.Random(0).choices(["a", "b", "ab", "a b"], k=30_000))]
    assert encoded(open_tokenizer(like_llama), texts) == expected(texts, like_llama, end=())


def test_text_with_no_break_is_refused_where_a_cut_could_change_its_ids(short_pieces, tmp_path):
    lines = write_jsonl(tmp_path / "in.jsonl", ["short", "a b " * 9000 + "中" * 30_000])
    with pytest.raises(rf.DataError, match=r"in.jsonl, line 2 has .* no break between words, such as '中+'.*Split"):
        tokenize(lines, tmp_path / "out")
    split = ["中" * 10_000] * 3
    assert encoded(open_tokenizer(TINY), split) == expected(split, TINY, end=())


@pytest.mark.parametrize("character", ["a", " "])
def test_a_million_copies_of_a_character(gpt2, character):
    texts = [character * 1_000_000]
    assert encoded(opened(gpt2), texts) == expected(texts, reference(gpt2), end=())


def test_a_100_mb_document(gpt2):
    sentence, copies = " It was the best of times, naïvely speaking.\nSo.", 2_050_000
    ids, offsets = opened(gpt2).encode(pa.array([sentence.encode() * copies], pa.large_binary()), eos=True)
    assert (ids[:-1].reshape(copies, -1) == np.uint16(reference(gpt2).encode(sentence).ids)).all()
    assert (ids[-1], offsets.tolist()) == (50256, [0, len(ids)])


def test_a_tokenizer_with_no_unknown_token_fails_only_on_unknown_words():
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = open_tokenizer(words)
    assert encoded(tokenizer, ["b a"]) == [[1, 0]]
    with pytest.raises(rf.DataError, match="cannot encode a document"):
        encoded(tokenizer, ["c"])
