"""Seeded datasets of the kinds that people train on, written once and kept.

They lie under $ROWFEED_BENCH_DATA, or else in the temporary folder. All have an int64 column `id`.
"""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rowfeed as rf

ROOT = Path(os.environ.get("ROWFEED_BENCH_DATA") or Path(tempfile.gettempdir(), "rowfeed-bench"))
FILES = 8


def click_log(rng: np.random.Generator, rows: int, counts: int = 13, ids: int = 26) -> dict[str, Any]:
    """Like Criteo's: a rare label, heavy-tailed counts, and hashed ids from tens to millions of values."""
    table = {"label": rng.binomial(1, 0.03, rows).astype(np.int32)}
    for number in range(counts):
        table[f"d{number}"] = np.log(1 + np.minimum(rng.zipf(1.6, rows), 1_000_000), dtype=np.float32)
    for number in range(ids):
        values = 10 ** (1, 2, 3, 4, 5, 7)[number % 6]
        popularity_rank = rng.zipf(1.15, rows) % (1 << 31)
        table[f"c{number}"] = (popularity_rank * 1_000_003 % values).astype(np.int32)
    return table


def embeddings(rng: np.random.Generator, rows: int, width: int = 768) -> dict[str, Any]:
    flat = pa.array(rng.standard_normal(rows * width, np.float32))
    lists = pa.FixedSizeListArray.from_arrays(flat, width).cast(pa.list_(pa.float32()))
    return {"label": rng.integers(1000, size=rows), "emb": lists}


def token_lists(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    """Documents of about 450 tokens, from a vocabulary of GPT-2's size."""
    ends = np.cumsum(np.clip(rng.lognormal(5.8, 0.8, rows), 8, 2048).astype(np.int32), dtype=np.int32)
    tokens = np.remainder(rng.zipf(1.2, int(ends[-1])), 50_257).astype(np.int32)
    return {"input_ids": pa.ListArray.from_arrays(np.insert(ends, 0, 0), tokens)}


def raw_click_log(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    """Counts and hexadecimal ids as strings, both with nulls."""
    table = {
        f"d{n}": pa.array(np.minimum(rng.zipf(1.6, rows), 10**6).astype(np.int32), mask=rng.random(rows) < 0.2)
        for n in range(13)
    }
    names = pa.array(np.char.mod("%08x", np.random.default_rng(0).integers(1 << 32, size=10**6)))
    for number in range(26):
        ranks = rng.zipf(1.15, rows) % 10 ** (1 + number % 6)
        table[f"s{number}"] = names.take(pa.array(ranks, mask=rng.random(rows) < 0.05))
    return table


def prose(rng: np.random.Generator, lengths: np.ndarray) -> list[str]:
    """Texts of about these lengths, from made-up words with Zipf's frequencies. A few words are not ASCII."""
    spelling = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlcumwfgypbvké"))
    shares = 0.85 ** np.arange(len(letters))
    words = np.array(
        ["".join(spelling.choice(letters, size, p=shares / shares.sum())) for size in spelling.integers(2, 10, 5000)]
    )
    source = " ".join(words[rng.zipf(1.2, 2_000_000) % len(words)])
    starts = rng.integers(len(source) - lengths.max(), size=len(lengths))
    return [source[start : start + length] for start, length in zip(starts.tolist(), lengths.tolist(), strict=True)]


def documents(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    return {"text": prose(rng, np.clip(rng.lognormal(7.6, 0.9, rows), 50, 60_000).astype(int))}


def conversations(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    """One to three exchanges between a user and an assistant."""
    turns = 2 * rng.integers(1, 4, rows)
    contents = iter(prose(rng, rng.integers(50, 1200, turns.sum())))
    roles = ("user", "assistant")
    return {
        "messages": [[{"role": roles[turn % 2], "content": next(contents)} for turn in range(count)] for count in turns]
    }


def encoded_images(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    """About 50 kB each of bytes that do not compress, in the struct that Hugging Face uses."""
    data = [rng.bytes(int(size)) for size in rng.lognormal(10.7, 0.5, rows)]
    return {"image": pa.StructArray.from_arrays([data, [f"{row}.jpg" for row in range(rows)]], ["bytes", "path"])}


def matrices(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    """Lists of 16 lists of 32 floats."""
    values = pa.array(rng.random(rows * 16 * 32, np.float32))
    for size in 32, 16:
        values = pa.FixedSizeListArray.from_arrays(values, size).cast(pa.list_(values.type))
    return {"x": values}


@dataclass(frozen=True)
class Workload:
    make: Callable[[np.random.Generator, int], dict[str, Any]]
    file_rows: int
    group_rows: int
    batch_size: int

    @property
    def rows(self) -> int:
        return FILES * self.file_rows

    def table(self, file: int) -> pa.Table:
        ids = np.arange(file * self.file_rows, (file + 1) * self.file_rows)
        return pa.table(self.make(np.random.default_rng(file), self.file_rows) | {"id": ids})


WORKLOADS = {
    "clicks": Workload(click_log, 1_000_000, 125_000, 4096),
    "vectors": Workload(embeddings, 40_000, 10_000, 2048),
    "tokens": Workload(token_lists, 40_000, 10_000, 64),
}
# Only the hand-written loop is raced on these.
OTHER_KINDS = {
    "categories": Workload(raw_click_log, 400_000, 100_000, 4096),
    "text": Workload(documents, 20_000, 1000, 64),
    "chat": Workload(conversations, 15_000, 1000, 64),
    "images": Workload(encoded_images, 1500, 100, 64),
    "nested": Workload(matrices, 20_000, 5000, 256),
}


def folder(name: str) -> Path:
    workload = (WORKLOADS | OTHER_KINDS)[name]
    return written(name, workload.table, partial(pq.write_table, row_group_size=workload.group_rows))


def written(name: str, table: Callable[[int], pa.Table], write: Callable[[pa.Table, Path], None]) -> Path:
    """The folder `name`, after writing the files that it lacks."""
    (ROOT / name).mkdir(parents=True, exist_ok=True)
    for number in range(FILES):
        path = ROOT / name / f"part-{number}.parquet"
        if not path.exists():
            write(table(number), path.with_suffix(".tmp"))
            path.with_suffix(".tmp").replace(path)
    return ROOT / name


def columns(name: str) -> dict[str, Any]:
    """The Loader's `columns` for a workload."""
    return {
        "clicks": {
            "dense": rf.Stack("d*", dtype="float32"),
            "cat": rf.Stack("c*", dtype="int64"),
            "label": rf.Column("label", dtype="float32"),
        },
        "vectors": {"emb": "emb", "label": "label"},
        "tokens": {"input_ids": rf.Padded("input_ids", dtype="int64")},
        "categories": {
            "dense": rf.Stack("d*", dtype="float32", fill=0),
            "hashed": rf.Stack([rf.Category(f"s{number}", buckets=100_000) for number in range(26)]),
        },
        "text": {"text": "text"},
        "chat": {"messages": "messages"},
        "images": {"image": "image.bytes"},
        "nested": {"x": rf.Column("x", shape=(16, 32))},
    }[name] | {"id": "id"}
