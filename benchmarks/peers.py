"""Each loader of the comparison. All give the same torch tensors.

An entry takes the files and does what is needed once, such as starting Ray or writing an index. It returns
a function of (batch size, shuffle) that opens the files and makes a loader, and that one loader runs all timed epochs.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import workloads
from by_hand import Batch, batches_of, padding_picker, picker, polars_loop
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import rowfeed as rf

Opener = Callable[[int, bool], Iterable[Batch]]
CORES = len(os.sched_getaffinity(0))


class Epochs:
    """Runs `epoch` for each pass."""

    def __init__(self, epoch: Callable[[], Iterator[Batch]]) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Batch]:
        return self.epoch()


def tensors(table: pa.Table | pa.RecordBatch) -> Batch:
    """One batch, with no detour through Polars, whose cost for each call would count against the loader."""
    columns = {name: whole(column) for name, column in zip(table.column_names, table.columns, strict=True)}
    arrays = {"id": columns["id"].to_numpy().copy()}
    if "input_ids" in columns:
        arrays = padding_picker(columns["input_ids"], arrays["id"])(slice(None))
    elif "emb" in columns:
        arrays["emb"] = columns["emb"].flatten().to_numpy().reshape(len(table), -1)
        arrays["label"] = columns["label"].to_numpy()
    else:
        for key, letter, dtype in (("dense", "d", np.float32), ("cat", "c", np.int64)):
            members = [column.to_numpy() for name, column in columns.items() if name.startswith(letter)]
            arrays[key] = np.array(members).T.astype(dtype, order="C")
        arrays["label"] = columns["label"].to_numpy().astype(np.float32)
    return {key: torch.from_numpy(values) for key, values in arrays.items()}


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


class PerWorker(IterableDataset):
    def __init__(self, batches: Callable[[int], Iterator[Batch]]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Batch]:
        return self.batches(get_worker_info().id)


def in_workers(batches: Callable[[int], Iterator[Batch]], workers: int) -> DataLoader:
    return DataLoader(PerWorker(batches), batch_size=None, num_workers=workers, persistent_workers=True)


def rowfeed(name: str, files: list[Path]) -> Opener:
    return lambda batch_size, shuffle: rf.Loader(files, batch_size, columns=workloads.columns(name), shuffle=shuffle)


def by_hand(name: str, files: list[Path]) -> Opener:
    return lambda batch_size, shuffle: Epochs(partial(polars_loop, files, batch_size, shuffle))


def pyarrow_dataloader(name: str, files: list[Path]) -> Opener:
    """A worker for each core, each shuffling one row group at a time and sending whole batches."""

    def batches(batch_size: int, shuffle: bool, worker: int) -> Iterator[Batch]:
        for file in map(pq.ParquetFile, files[worker::CORES]):
            for group in range(file.num_row_groups):
                table = file.read_row_group(group, use_threads=False)
                for batch in batches_of(picker(pl.from_arrow(table)), len(table), batch_size, shuffle):
                    # A view would send its whole row group.
                    yield batch if shuffle else {key: values.clone() for key, values in batch.items()}

    return lambda batch_size, shuffle: in_workers(partial(batches, batch_size, shuffle), CORES)


def hugging_face(name: str, files: list[Path]) -> Opener:
    """Streaming Arrow batches with a buffer of 10,000 rows. In a DataLoader's workers it is no faster."""
    import datasets

    def opened(batch_size: int, shuffle: bool) -> Epochs:
        stream = datasets.load_dataset("parquet", data_files=list(map(str, files)), split="train", streaming=True)
        stream = stream.with_format("arrow")
        stream = stream.shuffle(seed=0, buffer_size=10_000) if shuffle else stream
        return Epochs(lambda: map(tensors, stream.iter(batch_size)))

    return opened


def ray_data(name: str, files: list[Path]) -> Opener:
    """Shuffled files and a local shuffle buffer, which its guide advises for speed."""
    import ray

    ray.init(include_dashboard=False, resources={"TPU": 0}, log_to_driver=False, ignore_reinit_error=True)
    ray.data.DataContext.get_current().enable_progress_bars = False

    def opened(batch_size: int, shuffle: bool) -> Epochs:
        dataset = ray.data.read_parquet(list(map(str, files)), shuffle="files" if shuffle else None)
        buffer = max(10_000, 16 * batch_size) if shuffle else None
        options = {"batch_size": batch_size, "local_shuffle_buffer_size": buffer, "prefetch_batches": 4}
        return Epochs(lambda: map(tensors, dataset.iter_batches(batch_format="pyarrow", **options)))

    return opened


def lit_data(name: str, files: list[Path]) -> Opener:
    """Its Parquet loader, which gives single rows, under its StreamingDataLoader."""
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    folder = tempfile.mkdtemp()
    for file in files:
        Path(folder, file.name).symlink_to(file)
    litdata.index_parquet_dataset(folder, cache_dir=folder)

    # It refuses forked workers. A fork server starts them almost as quickly.
    multiprocessing.set_forkserver_preload(["peers", "litdata"])
    options = {"multiprocessing_context": "forkserver", "collate_fn": partial(collate, pq.read_schema(files[0]))}

    def opened(batch_size: int, shuffle: bool) -> DataLoader:
        dataset = litdata.StreamingDataset(folder, item_loader=ParquetLoader(low_memory=not shuffle), shuffle=shuffle)
        return litdata.StreamingDataLoader(dataset, batch_size=batch_size, num_workers=CORES, **options)

    return opened


def collate(schema: pa.Schema, rows: list[dict[str, Any]]) -> Batch:
    return tensors(pa.Table.from_pylist(rows, schema))


def daft_frame(name: str, files: list[Path]) -> Opener:
    """Its shuffle is a sort of the whole dataset, so it mixes best and holds most."""
    import daft

    def epoch(batch_size: int, shuffle: bool) -> Iterator[Batch]:
        frame = daft.read_parquet(list(map(str, files)))
        for part in (frame.shuffle() if shuffle else frame).to_arrow_iter():
            yield from batches_of(picker(pl.from_arrow(part)), len(part), batch_size, shuffle=False)

    return lambda *arguments: Epochs(partial(epoch, *arguments))


def bare_decode(name: str, files: list[Path]) -> Opener:
    """Not a loader: PyArrow decodes row groups on all cores, and nothing is made of them."""

    def decode(task: tuple[Path, int]) -> Batch:
        table = pq.ParquetFile(task[0]).read_row_group(task[1], use_threads=False)
        return {"id": torch.from_numpy(table["id"].to_numpy())}

    def epoch() -> Iterator[Batch]:
        groups = [(file, group) for file in files for group in range(pq.read_metadata(file).num_row_groups)]
        with ThreadPoolExecutor(CORES) as pool:
            yield from pool.map(decode, groups)

    return lambda *_: Epochs(epoch)


def memory_copy(name: str, files: list[Path]) -> Opener:
    """Not a loader: all cores copy as many bytes as an epoch's batches have."""
    epoch_bytes, ids = 0, []
    for batch in rowfeed(name, files)(workloads.WORKLOADS[name].batch_size, False):
        epoch_bytes += sum(values.nbytes for values in batch.values())
        ids.append(batch["id"].clone())
    every_id, pairs = torch.cat(ids), np.ones((CORES, 2, 128 << 20), np.uint8)

    def copy(pair: np.ndarray) -> None:
        for left in range(epoch_bytes // CORES, 0, -pair.shape[1]):
            pair[0, :left] = pair[1, :left]

    def epoch() -> Iterator[Batch]:
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(copy, pairs))
        yield {"id": every_id}

    return lambda *_: Epochs(epoch)


LOADERS = {
    "rowfeed": rowfeed,
    "Polars loop, by hand": by_hand,
    "PyArrow in DataLoader": pyarrow_dataloader,
    "Hugging Face streaming": hugging_face,
    "Ray Data": ray_data,
    "LitData": lit_data,
    "Daft": daft_frame,
}
LIMITS = {"PyArrow's bare decode": bare_decode, "Memory copy of the output": memory_copy}
