"""Shuffled, padded batches of whole queries, beside a loop that is written by hand for this data.

The loop reads the next file on a thread and shuffles one file at a time. It needs each query to lie within a file.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import workloads
from measuring import paired, report, seconds

import rowfeed as rf

FILES, FILE_QUERIES, BATCH = 8, 10_000, 128
FEATURES = [f"f{number}" for number in range(32)]

Batch = dict[str, torch.Tensor]


def files() -> list[Path]:
    paths = [workloads.ROOT / "queries" / f"part-{number}.parquet" for number in range(FILES)]
    for number, path in enumerate(paths):
        if not path.exists():
            rng = np.random.default_rng(number)
            queries = np.repeat(np.arange(FILE_QUERIES) + number * FILE_QUERIES, rng.integers(5, 50, FILE_QUERIES))
            table = {"query": queries, "label": rng.integers(5, size=len(queries))}
            table |= {name: rng.random(len(queries), np.float32) for name in FEATURES}
            path.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.table(table), path.with_name(".partial"), row_group_size=50_000)
            path.with_name(".partial").replace(path)
    return paths


def by_hand(paths: list[Path], shuffle: bool = True) -> Iterator[Batch]:
    def read(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        frame = pl.read_parquet(path)
        return frame["query"].to_numpy(), frame.select(FEATURES).to_numpy(order="c"), frame["label"].to_numpy()

    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(read, paths[0])
        for following in [*paths[1:], None]:
            queries, features, labels = ahead.result()
            if following:
                ahead = pool.submit(read, following)
            starts = np.flatnonzero(np.diff(queries, prepend=-1))
            sizes = np.diff(starts, append=len(queries))
            order = np.random.default_rng().permutation(len(starts)) if shuffle else np.arange(len(starts))
            for first in range(0, len(order), BATCH):
                chosen = order[first : first + BATCH]
                places = np.arange(sizes[chosen].max())
                mask = places < sizes[chosen, None]
                rows = (starts[chosen, None] + places) * mask
                batch = {
                    "query": queries[starts[chosen]],
                    "x": features.take(rows, axis=0),
                    "label": labels[rows] * mask,
                }
                batch["x"][~mask] = 0
                yield {key: torch.from_numpy(value) for key, value in (batch | {"x_mask": mask}).items()}


def epoch(batches: Iterable[Batch]) -> None:
    assert sum(len(batch["query"]) for batch in batches) == FILES * FILE_QUERIES


def main() -> None:
    torch.set_num_threads(1)
    paths = files()
    columns = {"query": "query", "x": rf.Padded(rf.Stack(FEATURES)), "label": rf.Padded("label", mask=False)}
    report("Reading the keys of 80,000 queries", seconds(lambda: rf.Groups(paths, "query")), "s")
    groups = rf.Groups(paths, "query")
    with rf.Loader(groups, BATCH, columns=columns) as in_order:
        torch.testing.assert_close(next(iter(in_order)), next(by_hand(paths, shuffle=False)), rtol=0, atol=0)
    with rf.Loader(groups, BATCH, columns=columns, shuffle=True) as loader:
        report("Groups, in thousands of queries a second", len(groups) / seconds(lambda: epoch(loader)) / 1e3)
        ratio = paired(lambda: epoch(by_hand(paths)), lambda: epoch(loader))
        report("Groups, as a multiple of the hand-written loop's speed", ratio, "x", least=1.5)


if __name__ == "__main__":
    main()
