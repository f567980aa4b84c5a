"""The first batch of the first run ever, once NumPy and PyArrow are imported: a new copy of rowfeed, with no cache."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import workloads
from measuring import report

import rowfeed._core

FIRST_BATCH = """
import sys, time, numpy, pyarrow
start = time.perf_counter()
from rowfeed import Column, Loader, Stack
columns = {"d": Stack("d*", dtype="float32"), "c": Stack("c*", dtype="int64"), "y": Column("label", dtype="float32")}
next(iter(Loader(sys.argv[1], 4096, columns=columns, shuffle=True, output="numpy")))
print(time.perf_counter() - start)
"""


def first_batch(data: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # As pip installs it.
        shutil.copytree(Path(rowfeed._core.__file__).parent, Path(folder, "rowfeed"))
        compileall.compile_dir(folder, quiet=1)
        variables = os.environ | {"PYTHONPATH": folder, "XDG_CACHE_HOME": folder}
        return float(subprocess.check_output([sys.executable, "-c", FIRST_BATCH, data], env=variables))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "clicks.parquet")
        pq.write_table(pa.table(workloads.click_log(np.random.default_rng(0), 100_000)), path, row_group_size=10_000)
        report("First batch of the first run", statistics.median(first_batch(path) for _ in range(5)), "s", most=0.5)
