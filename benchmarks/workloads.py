"""Three seeded datasets of the kinds that people train on, written once and kept.

They lie under $ROWFEED_BENCH_DATA, or else in the temporary folder. All have an int64 column `id`.
"""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Workload:
    make: Callable[[np.random.Generator, int], dict[str, Any]]
    file_rows: int
    group_rows: int
    batch_size: int

    @property
    def rows(self) -> int:
        return FILES * self.file_rows


WORKLOADS = {
    "clicks": Workload(click_log, 1_000_000, 125_000, 4096),
    "vectors": Workload(embeddings, 40_000, 10_000, 2048),
    "tokens": Workload(token_lists, 40_000, 10_000, 64),
}


def folder(name: str) -> Path:
    workload = WORKLOADS[name]
    return written(name, workload, lambda table, path: pq.write_table(table, path, row_group_size=workload.group_rows))


def written(name: str, workload: Workload, write: Callable[[pa.Table, Path], None]) -> Path:
    """The folder `name`, after writing the files that it lacks."""
    (ROOT / name).mkdir(parents=True, exist_ok=True)
    for number in range(FILES):
        path, rows = ROOT / name / f"part-{number}.parquet", workload.file_rows
        if not path.exists():
            table = workload.make(np.random.default_rng(number), rows)
            write(pa.table(table | {"id": np.arange(number * rows, (number + 1) * rows)}), path.with_suffix(".tmp"))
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
    }[name] | {"id": "id"}
