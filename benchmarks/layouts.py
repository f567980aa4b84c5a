"""rowfeed's lead over the hand-written loop on each kind of data, and on other writers, codecs and layouts.

One loader serves all epochs of a race, as in training.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import workloads
from by_hand import Batch, picker, polars_loop

import rowfeed as rf

KINDS = workloads.WORKLOADS | workloads.OTHER_KINDS


def with_nulls(table: pa.Table) -> pa.Table:
    rng, columns = np.random.default_rng(0), dict(zip(table.column_names, table.columns, strict=True))
    for name in table.drop_columns(["label", "id"]).column_names:
        columns[name] = pa.array(columns[name].to_numpy(), mask=rng.random(len(table)) < 0.1)
    return pa.table(columns)


def with_64_bits(table: pa.Table) -> pa.Table:
    return table.cast(pa.schema({f.name: pa.float64() if f.type == pa.float32() else pa.int64() for f in table.schema}))


def write_with_duckdb(table: pa.Table, path: Path) -> None:
    with duckdb.connect() as connection:
        connection.from_arrow(table).write_parquet(str(path))


def write_with_polars(table: pa.Table, path: Path) -> None:
    pl.from_arrow(table).write_parquet(path)


@dataclass(frozen=True)
class Case:
    base: str
    label: str = "plain"
    changes: dict[str, Any] = field(default_factory=dict)  # to the workload
    convert: Callable[[pa.Table], pa.Table] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # of PyArrow's writer
    writer: Callable[[pa.Table, Path], None] | None = None
    source: Callable[[list[Path]], Any] = list
    where: pl.Expr | None = None  # the loop's form of a filter that `source` has
    lanes: int | None = None

    @property
    def workload(self) -> workloads.Workload:
        return replace(KINDS[self.base], **self.changes)

    def table(self, file: int) -> pa.Table:
        if "make" in self.changes:
            return self.workload.table(file)
        # Reading the rows is much quicker than drawing them again.
        table = pq.read_table(Case(self.base).files()[file]).combine_chunks()
        return self.convert(table) if self.convert else table

    def files(self) -> list[Path]:
        if set(self.changes) <= {"batch_size"} and not (self.convert or self.options or self.writer):
            return sorted(workloads.folder(self.base).glob("*.parquet"))
        write = self.writer or partial(pq.write_table, row_group_size=self.workload.group_rows, **self.options)
        name = f"{self.base}-{self.label.replace(' ', '_')}"
        return sorted(workloads.written(name, self.table, write).glob("*.parquet"))


ENCODINGS = {f"d{n}": "BYTE_STREAM_SPLIT" for n in range(13)} | {f"c{n}": "DELTA_BINARY_PACKED" for n in range(26)}
CASES = [
    *(Case(base) for base in KINDS),
    Case(
        "clicks",
        "filtered",
        source=partial(rf.ParquetDataset, where=pc.field("label") == 0),
        where=pl.col("label") == 0,
    ),
    Case("clicks", "in 64 lanes", lanes=64),
    Case("tokens", "a mix of two sources", source=lambda files: rf.Mix([(files[:4], 1), (files[4:], 1)], rows=320_000)),
    *(Case(base, "from Polars", writer=write_with_polars) for base in KINDS),
    *(Case(base, "from DuckDB", writer=write_with_duckdb) for base in KINDS),
    *(Case(base, "zstd", options={"compression": "zstd"}) for base in KINDS),
    *(Case(base, "batches of 32", {"batch_size": 32}) for base in workloads.WORKLOADS),
    Case("clicks", "a tenth null", convert=with_nulls),
    Case("clicks", "int64 and float64", convert=with_64_bits),
    Case("clicks", "delta and byte split", options={"use_dictionary": False, "column_encoding": ENCODINGS}),
    Case("clicks", "row groups of 2000", {"group_rows": 2000}),
    Case("clicks", "row groups of a million", {"group_rows": 1_000_000}),
    Case("clicks", "8 columns", {"make": partial(workloads.click_log, counts=2, ids=4)}),
    Case("clicks", "202 columns", {"make": partial(workloads.click_log, counts=100, ids=100), "file_rows": 250_000}),
    Case("vectors", "64 wide", {"make": partial(workloads.embeddings, width=64), "file_rows": 400_000}),
]


def rows_per_second(batches: Iterable[Batch]) -> tuple[int, float]:
    start = time.perf_counter()
    rows = sum(batch["id"].shape[0] for batch in batches)
    return rows, rows / (time.perf_counter() - start)


def race(case: Case, rounds: int) -> None:
    files, size, columns = case.files(), case.workload.batch_size, workloads.columns(case.base)
    if "cat" in columns:
        columns["cat"] = replace(columns["cat"], fill=0)
    # This shows that both make the same batches. Polars has another hash.
    batch = next(iter(rf.Loader(files[0], size, columns=columns, shuffle=True)))
    for key, values in picker(pl.read_parquet(files[0]))(batch["id"].numpy()).items():
        if isinstance(values, list):
            assert batch[key] == values, key
        elif key != "hashed":
            np.testing.assert_array_equal(batch[key].numpy(), values, strict=True)
    with rf.Loader(case.source(files), size, columns=columns, shuffle=True, lanes=case.lanes) as loader:
        rows_per_second(loader)  # brings the files into the page cache
        pairs = []
        for _ in range(rounds):
            (rows, ours), (same, theirs) = map(rows_per_second, (loader, polars_loop(files, size, True, case.where)))
            assert rows == same
            pairs.append((ours, theirs))
    rates = " | ".join(f"{statistics.median(side) / 1000:,.0f}" for side in zip(*pairs, strict=True))
    print(f"| `{case.base}`, {case.label} | {rates} | {statistics.median(a / b for a, b in pairs):.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold all of these")
    parser.add_argument("--rounds", type=int, default=3, help="0 only writes the files")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    cases = [case for case in CASES if all(word in f"{case.base} {case.label}" for word in options.words)]
    for case in cases:
        case.files()
    print("| Data | rowfeed, k rows/s | By hand, k rows/s | Ratio |\n|---|--:|--:|--:|")
    for case in cases if options.rounds else ():
        race(case, options.rounds)


if __name__ == "__main__":
    main()
