"""Helpers for the tests of tokenizing."""

import json
import random
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizer_support import tiny_tokenizer

import rowfeed as rf
from rowfeed._jobs.tokenize import lines, parquet, records, sources, spans
from rowfeed._text import backends
from rowfeed._text.texts import Encoded

TINY = tiny_tokenizer()
WORDS = [
    "the",
    "and",
    "sing",
    "a",
    "weather",
    "naïve",
    "中文",
    "Привет",
    "🙂",
    "1984",
    "it's",
    '"so"',
    "\\",
    "\n",
    "\t",
]


def documents(count, seed=0, words=30):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, words))) for _ in range(count)]


def expected(texts, tokenizer=TINY, end=(0,)):
    return [[*encoding.ids, *end] for encoding in tokenizer.encode_batch_fast(texts)]


def encoded(tokenizer, texts, eos=False):
    ids, offsets = tokenizer.encode(texts if isinstance(texts, pa.Array | pa.ChunkedArray) else pa.array(texts), eos)
    assert (ids.dtype, offsets.dtype, offsets[-1]) == (tokenizer.dtype, np.int64, len(ids))
    return [ids[start:stop].tolist() for start, stop in pairwise(offsets)]


def tokenize(source, output, tokenizer=TINY, **options):
    return rf.tokenize(source, output, tokenizer, **{"progress": False, **options})


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = (json.dumps({"id": row, "text": text}, ensure_ascii=row % 2) for row, text in enumerate(texts))
    path.write_bytes("".join(f"{row}\n" for row in rows).encode())
    return path


def read_ids(folder):
    """Each document's ids, read as the docs describe the formats and with no code of rowfeed's."""
    rows = [
        row for path in sorted(folder.glob("*.parquet")) for row in pq.ParquetFile(path).read()["input_ids"].to_pylist()
    ]
    for path in sorted(folder.glob("*.idx")):
        index = path.read_bytes()
        lengths = np.frombuffer(index, "<i4", int.from_bytes(index[18:26], "little"), 34)
        tokens = np.fromfile(path.with_suffix(".bin"), {8: "<u2", 4: "<i4"}[index[17]])
        assert lengths.sum() == len(tokens)
        rows += [part.tolist() for part in np.split(tokens, np.cumsum(lengths)[:-1])]
    return rows


def read_table(folder):
    return pa.concat_tables(pq.ParquetFile(path).read() for path in sorted(folder.glob("*.parquet")))


def all_bytes(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def small_parts(monkeypatch):
    """A few kilobytes of text make several parts, of several blocks."""
    monkeypatch.setattr(spans, "_MIN_PART_BYTES", 4000)
    for module in (lines, parquet, records, sources, spans):
        monkeypatch.setattr(module, "BLOCK_BYTES", 1500)


def break_backend(monkeypatch, marker):
    """Leave gigatoken as the only fast back end, and make it give wrong ids for text that holds `marker`."""

    class Broken(backends.Gigatoken):
        def encode(self, texts):
            right = super().encode(texts)
            ids = right.ids.copy()
            ids[np.repeat([marker in text for text in texts.to_strings()], np.diff(right.offsets))] ^= 1
            return Encoded(ids, right.offsets)

    monkeypatch.setitem(backends.BACKENDS, "gigatoken", Broken)
    for name in ("tokie", "fastokens"):
        monkeypatch.delitem(backends.BACKENDS, name)
