"""shuffle="full", MapDataset and store=, beside NumPy, and Hugging Face under a DataLoader. Linux only."""

import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")

import datasets
import polars as pl
import torch
import workloads
from by_hand import Batch, batches_of, picker
from measuring import apart, report, resident
from peers import CORES, tensors
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import rowfeed as rf

MIB = 1 << 20
SECONDS = 2.0


def rate(batches: Iterable[Batch], seconds: float = SECONDS) -> float:
    """Rows a second after the first batch, for an epoch or for so many seconds."""
    iterator, rows = iter(batches), 0
    next(iterator)
    start = time.perf_counter()
    for batch in iterator:
        rows += batch["id"].shape[0]
        if time.perf_counter() > start + seconds:
            break
    return rows / (time.perf_counter() - start)


def pad(rows: list[dict[str, torch.Tensor]]) -> Batch:
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "id": torch.stack([row["id"] for row in rows])}


def under_dataloader(rows: Any, batch_size: int, whole_batches: bool, collate: Any) -> float:
    """The better of no workers and one for each core."""
    options = {"batch_size": batch_size, "shuffle": True}
    if whole_batches:
        options = {"batch_size": None, "sampler": BatchSampler(RandomSampler(rows), batch_size, drop_last=False)}
    return max(rate(DataLoader(rows, num_workers=count, collate_fn=collate, **options)) for count in (0, CORES))


def race(name: str) -> None:
    folder, size, columns = workloads.folder(name), workloads.WORKLOADS[name].batch_size, workloads.columns(name)
    frame = pl.read_parquet(folder / "*.parquet")
    pick, count = picker(frame), len(frame)
    with rf.Loader(folder, size, columns=columns, shuffle="full", memory="4GiB") as loader:
        rate(loader)
        pairs = [(rate(loader), rate(batches_of(pick, count, size, shuffle=True))) for _ in range(5)]
    full, numpy = map(statistics.median, zip(*pairs, strict=True))
    del frame, pick

    with tempfile.TemporaryDirectory() as cache:
        theirs = datasets.Dataset.from_parquet(str(folder / "*.parquet"), cache_dir=cache)
        # Row by row, as its docs show, both give the same plain columns.
        collate = pad if name == "tokens" else None
        plain = {"input_ids": rf.Ragged("input_ids", dtype="int64"), "id": "id"} if name == "tokens" else None
        by_row = [
            under_dataloader(rows, size, False, collate)
            for rows in (rf.MapDataset(folder, columns=plain, memory="4GiB"), theirs.with_format("torch"))
        ]
        by_batch = [
            under_dataloader(rf.MapDataset(folder, columns=columns, memory="4GiB"), size, True, None),
            under_dataloader(theirs.with_format("arrow"), size, True, tensors),
        ]
    print(f"| `{name}` |", *(f"{each / 1000:,.0f} |" for each in (full, numpy, *by_row, *by_batch)), flush=True)
    report("  A full shuffle over NumPy", statistics.median(a / b for a, b in pairs), "times", least=2)
    report("  A full shuffle over Hugging Face at its best", full / max(by_row[1], by_batch[1]), "times", least=5)
    report("  MapDataset over Hugging Face, row by row", by_row[0] / by_row[1], "times", least=1)
    report("  MapDataset over Hugging Face, in whole batches", by_batch[0] / by_batch[1], "times", least=1)


def from_store(name: str, store: str, memory_mib: int) -> dict[str, float]:
    """Build a store and read it, and then read it again after taking it out of the page cache."""
    size, before, peak = workloads.WORKLOADS[name].batch_size, resident("RssAnon"), 0
    options = {"columns": workloads.columns(name), "shuffle": "full", "memory": memory_mib * MIB, "store": store}
    with rf.Loader(workloads.folder(name), size, **options) as loader:
        start = time.perf_counter()
        next(iter(loader))
        building = time.perf_counter() - start
        for _ in loader:
            peak = max(peak, resident("RssAnon") - before)
        cached = statistics.median(rate(loader) for _ in range(3))
    with next(Path(store).glob("*.rows")).open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        store_bytes = os.fstat(file.fileno()).st_size
    with rf.Loader(workloads.folder(name), size, **options) as loader:
        start = time.perf_counter()
        cold = sum(len(batch["id"]) for batch in loader) / (time.perf_counter() - start)
    return {"size": store_bytes / MIB, "building": building, "peak": peak / MIB, "cached": cached, "cold": cold}


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    print("| k rows/s | Full shuffle | NumPy | MapDataset by row | HF by row | MapDataset by batch | HF by batch |")
    for name in workloads.WORKLOADS:
        race(name)
    for name, memory_mib in ("clicks", 128), ("vectors", 92):
        with tempfile.TemporaryDirectory(dir=workloads.ROOT) as store:
            result = apart(from_store, name, store, memory_mib)
        print(f"A store of {name}, {result['size']:,.0f} MiB, with memory={memory_mib} MiB")
        report("  Building it", result["building"], "s")
        report("  The process's own memory, above the imports", result["peak"], "MiB", most=memory_mib)
        report("  From the page cache", result["cached"] / 1000, "k rows/s")
        report("  An epoch that starts with it on the disk", result["cold"] / 1000, "k rows/s")


if __name__ == "__main__":
    main()
