"""The first batch in a new process: on an empty cache of kernels, on a full one, and with ranks that start together.

Given another source tree, such as a checkout of the last release, it times both in turn.
"""

import argparse
import os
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

SOURCE = Path(__file__).parents[1] / "src"
FIRST_BATCH = """
import sys, time
from rowfeed import Column, Loader, Stack
start, cpu_start = time.perf_counter(), time.process_time()
columns = {"d": Stack("d*", dtype="float32"), "c": Stack("c*", dtype="int64"), "y": Column("label", dtype="float32")}
next(iter(Loader(sys.argv[1], 4096, columns=columns, shuffle=True, output="numpy")))
print(time.perf_counter() - start, time.process_time() - cpu_start)
"""


def first_batch(source: Path, data: Path, cache: str, ranks: int = 1) -> tuple[float, float]:
    """The seconds until every rank has a batch, and the seconds of CPU that all take together."""
    variables = os.environ | {"PYTHONPATH": str(source), "NUMBA_CACHE_DIR": cache}
    command = [sys.executable, "-c", FIRST_BATCH, data]
    processes = [subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) for _ in range(ranks)]
    waits, cpus = zip(*(map(float, process.communicate()[0].split()) for process in processes), strict=True)
    return max(waits), sum(cpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", nargs="?", type=Path, help="another checkout of rowfeed, or its folder src")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    trees = [SOURCE]
    if options.other:
        trees.append(options.other / "src" if (options.other / "src").is_dir() else options.other)
        if not (trees[-1] / "rowfeed").is_dir():
            parser.error(f"{options.other} holds no rowfeed.")

    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "clicks.parquet")
        pq.write_table(pa.table(workloads.click_log(np.random.default_rng(0), 100_000)), data, row_group_size=10_000)
        # Its shape is [rounds, trees, the clock and the CPU].
        cold = np.array(
            [[first_batch(tree, data, tempfile.mkdtemp(dir=folder)) for tree in trees] for _ in range(options.rounds)]
        )
        wait, cpu = np.median(cold[:, 0], axis=0).tolist()
        report("First batch on an empty cache", wait, "s")
        if options.other:
            report("The same in the other tree", np.median(cold[:, 1, 0]), "s")
            by_clock, by_cpu = (100 * np.median(cold[:, 0] / cold[:, 1], axis=0)).tolist()
            report("This tree's share of that time", by_clock, "%", most=70)
            report("This tree's share of its CPU time", by_cpu, "%")
        cache = tempfile.mkdtemp(dir=folder)
        together = first_batch(SOURCE, data, cache, ranks=4)[1]
        report("CPU time of four ranks that start together, as a multiple of one's", together / cpu, most=1.5)
        warm = statistics.median(first_batch(SOURCE, data, cache)[0] for _ in range(3))
        report("First batch on a full cache", warm, "s", most=1.5)


if __name__ == "__main__":
    main()
