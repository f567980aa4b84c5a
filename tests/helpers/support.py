"""Helpers that tests share."""

import math
import subprocess
import sys
import textwrap
import threading
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rowfeed as rf

ROOT = Path(__file__).parents[2]
IS_OLD_PYARROW = int(pa.__version__.split(".")[0]) < 26


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(columns if isinstance(columns, pa.Table) else pa.table(columns), path, **options)
    return path


def write_ids(folder, *files):
    """Each file is a list of its row groups' sizes. The column `id` counts the rows of all."""
    folder.mkdir(parents=True, exist_ok=True)
    schema, done = pa.schema([("id", pa.int64())]), 0
    for number, sizes in enumerate(files):
        with pq.ParquetWriter(folder / f"part-{number}.parquet", schema) as writer:
            for size in sizes:
                writer.write_table(pa.table({"id": np.arange(done, done + size)}), row_group_size=max(size, 1))
                done += size
    return folder


def loader(source, batch_size, **options):
    """A loader with NumPy output, unless another is asked for."""
    return rf.Loader(source, batch_size, **{"output": "numpy", **options})


def one_batch(source, columns=None, **options):
    (batch,) = loader(source, 1 << 20, columns=columns, **options)
    return batch


def ids(batches):
    return [row for batch in batches for row in batch["id"].tolist()]


def rows_of(batch, key):
    """A key's rows as Python values, with None where a mask says so."""
    values = batch[key]
    if isinstance(values, list):
        return values
    with np.errstate(invalid="ignore"):  # signalling NaNs
        values = np.where(batch[f"{key}_mask"], values.astype(object), None) if f"{key}_mask" in batch else values
    rows = values.tolist()
    if f"{key}_offsets" in batch:
        rows = [rows[start:stop] for start, stop in pairwise(batch[f"{key}_offsets"].tolist())]
    if f"{key}_row_mask" in batch:
        rows = [row if present else None for row, present in zip(rows, batch[f"{key}_row_mask"], strict=True)]
    return rows


def comparable(value):
    """The value with "nan" for each NaN, which is not equal to itself."""
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return "nan" if isinstance(value, float) and math.isnan(value) else value


def assert_same_batch(got, expected):
    """The keys, their order, and the types, shapes and bits of arrays must be the same."""

    def exactly(value):
        return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else comparable(value)

    assert list(got) == list(expected)
    for key in expected:
        assert exactly(got[key]) == exactly(expected[key]), (key, got[key], expected[key])


def assert_uniform(counts, cells):
    counts = np.array([*counts, *[0] * (cells - len(counts))])
    chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(chi_square - (cells - 1)) < 4 * (2 * (cells - 1)) ** 0.5


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("rowfeed")]


def run_python(script, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
