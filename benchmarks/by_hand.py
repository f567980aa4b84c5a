"""The fastest hand-written loop that we know, and the tensors that every loader must make of a workload."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import torch

Batch = dict[str, torch.Tensor | list[object]]
Rows = np.ndarray | slice
Picker = Callable[[Rows], dict[str, np.ndarray]]


def picker(frame: pl.DataFrame) -> Picker:
    """Turn a frame into row-major arrays once, so that a batch is one `take` for each key."""
    arrays = {"id": frame["id"].to_numpy()}
    if "input_ids" in frame:
        return padding_picker(frame["input_ids"].rechunk().to_arrow(), arrays["id"])
    for name in {"text", "messages", "image"}.intersection(frame.columns):
        objects = frame[name].struct.field("bytes") if name == "image" else frame[name]
        return lambda rows, name=name, objects=objects: {name: objects[rows].to_list(), "id": arrays["id"][rows]}
    if "x" in frame:
        arrays["x"] = frame["x"].rechunk().to_arrow().flatten().flatten().to_numpy().reshape(len(frame), 16, 32)
    elif "s0" in frame:
        arrays["dense"] = frame.select(pl.col(r"^d\d+$").fill_null(0).cast(pl.Float32)).to_numpy(order="c")
        arrays["hashed"] = frame.select((pl.col(r"^s\d+$").hash() % 100_000).cast(pl.Int32)).to_numpy(order="c")
    elif "emb" in frame:
        flat = frame["emb"].rechunk().to_arrow().flatten().to_numpy()
        arrays |= {"emb": flat.reshape(len(frame), -1), "label": frame["label"].to_numpy()}
    else:
        arrays["dense"] = frame.select(pl.col(r"^d\d+$").cast(pl.Float32)).to_numpy(order="c")
        arrays["cat"] = frame.select(pl.col(r"^c\d+$").fill_null(0)).to_numpy(order="c")
        arrays["label"] = frame["label"].to_numpy().astype(np.float32)

    def pick(rows: Rows) -> dict[str, np.ndarray]:
        batch = {
            key: all_rows[rows] if isinstance(rows, slice) else all_rows.take(rows, 0)
            for key, all_rows in arrays.items()
        }
        for key in batch.keys() & {"cat", "hashed"}:
            batch[key] = batch[key].astype(np.int64, copy=False)
        return batch

    return pick


def padding_picker(lists: pa.Array, ids: np.ndarray) -> Picker:
    tokens, edges = lists.values.to_numpy(), lists.offsets.to_numpy()
    sizes = np.diff(edges).astype(np.int16)

    def pick(rows: Rows) -> dict[str, np.ndarray]:
        chosen = sizes[rows]
        mask = chosen[:, None] > np.arange(chosen.max(), dtype=np.int16)
        matrix = np.zeros(mask.shape, np.int64)
        for line, first, size in zip(matrix, edges[:-1][rows].tolist(), chosen.tolist(), strict=True):
            line[:size] = tokens[first : first + size]
        return {"input_ids": matrix, "input_ids_mask": mask, "id": ids[rows]}

    return pick


def batches_of(pick: Picker, rows: int, batch_size: int, shuffle: bool) -> Iterator[Batch]:
    order = np.random.default_rng().permutation(rows) if shuffle else None
    for start in range(0, rows, batch_size):
        chosen = slice(start, start + batch_size)
        batch = pick(chosen if order is None else order[chosen])
        yield {key: values if isinstance(values, list) else torch.from_numpy(values) for key, values in batch.items()}


def polars_loop(files: Sequence[Path], batch_size: int, shuffle: bool, where: pl.Expr | None = None) -> Iterator[Batch]:
    """Serves one file while a thread reads the next. It has no ranks, no resume and no bound on memory."""

    def read(file: Path) -> tuple[Picker, int]:
        frame = pl.read_parquet(file) if where is None else pl.scan_parquet(file).filter(where).collect()
        return picker(frame), len(frame)

    with ThreadPoolExecutor(1) as reader:
        reading = [reader.submit(read, file) for file in files[:1]]
        for number in range(1, len(files) + 1):
            pick, rows = reading.pop().result()
            reading += [reader.submit(read, file) for file in files[number : number + 1]]
            yield from batches_of(pick, rows, batch_size, shuffle)
