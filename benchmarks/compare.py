"""rowfeed beside other loaders: rows/s, time to the first batch and peak memory. Linux only.

Each measurement has its own process, which warms up first. One loader then runs all timed epochs, as in training,
and every row must arrive once. An epoch that would take minutes is cut short, and its start then does not count.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import workloads
from by_hand import Batch
from chart import draw
from peers import LIMITS, LOADERS

OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
LONGEST_EPOCH_SECONDS = 30  # after the first batch


class MemoryWatch:
    """The peak rise of the machine's anonymous and shared memory, which counts workers and what they share once."""

    def __init__(self) -> None:
        self.start = self.peak = self.in_use()
        threading.Thread(target=self.watch, daemon=True).start()

    def watch(self) -> None:
        while True:
            self.peak = max(self.peak, self.in_use())
            time.sleep(0.05)

    def in_use(self) -> int:
        lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
        return sum(int(line[1]) << 10 for line in lines if line[0] in ("AnonPages:", "Shmem:"))


def run_epoch(batches: Iterable[Batch], seconds: float) -> tuple[np.ndarray, float, float]:
    """The ids, the time to the first batch, and the whole time. Stops `seconds` after the first batch."""
    ids, start, first = [], time.perf_counter(), 0.0
    for batch in batches:
        ids.append(batch["id"].numpy().copy())
        elapsed = time.perf_counter() - start
        first = first or elapsed
        if elapsed > first + seconds:
            break
    return np.concatenate(ids), first, elapsed


def measure(loader: str, name: str, shuffle: bool) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    workload, files = workloads.WORKLOADS[name], sorted(workloads.folder(name).glob("*.parquet"))
    for file in files:
        file.read_bytes()  # into the page cache
    memory = MemoryWatch()
    opened, firsts, times = (LOADERS | LIMITS)[loader](name, files), [], []
    run_epoch(opened(workload.batch_size, shuffle), seconds=1)
    gc.collect()
    start = time.perf_counter()
    batches = opened(workload.batch_size, shuffle)
    opening = time.perf_counter() - start
    while len(times) < 5 and sum(times) < 4:
        ids, first, seconds = run_epoch(batches, LONGEST_EPOCH_SECONDS)
        firsts.append(first)
        times.append(seconds)
    peak = memory.peak - memory.start
    is_cut = seconds > first + LONGEST_EPOCH_SECONDS
    assert len(np.unique(ids)) == len(ids), f"{loader} repeated rows"
    assert is_cut or np.array_equal(np.sort(ids), np.arange(workload.rows)), f"{loader} lost rows"
    rate = len(ids) / (seconds - first if is_cut else statistics.median(times))
    return {"rows_per_second": rate, "is_cut": is_cut, "first_batch": opening + firsts[0], "peak_bytes": peak}


def measure_apart(loader: str, name: str, shuffle: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as home:
        # With this file in place, Ray does not ask which cloud it is in.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        places = {"HOME": home, "TMPDIR": home, "HF_HOME": home, "ROWFEED_BENCH_DATA": str(workloads.ROOT)}
        command = [sys.executable, __file__, "--one", json.dumps([loader, name, shuffle, f"{home}/result"])]
        ended = subprocess.run(command, env=os.environ | OFFLINE | places, capture_output=True, text=True)
        if ended.returncode:
            sys.exit(f"{loader} failed on {name}:\n{ended.stderr[-3000:]}")
        return json.loads(Path(home, "result").read_text())


def rate(result: dict[str, Any]) -> str:
    return f"{result['rows_per_second'] / 1000:,.0f}{'*' * result['is_cut']}"


def compare(name: str, loaders: list[str]) -> dict[str, float]:
    """Prints a Markdown table, and returns the shuffled rates."""
    workloads.folder(name)
    print(f"\n| `{name}` | Shuffled, k rows/s | In order, k rows/s | First batch, s | Peak memory, MB |")
    print("|---|--:|--:|--:|--:|")
    rates = {}
    for loader in loaders:
        in_order = measure_apart(loader, name, shuffle=False)
        if loader in LIMITS:
            print(f"| *{loader}* | | {rate(in_order)} | | |", flush=True)
            continue
        shuffled = measure_apart(loader, name, shuffle=True)
        rates[loader] = shuffled["rows_per_second"]
        rest = f"{shuffled['first_batch']:.2f} | {shuffled['peak_bytes'] / 1e6:,.0f}"
        print(f"| {loader} | {rate(shuffled)} | {rate(in_order)} | {rest} |", flush=True)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=workloads.WORKLOADS)
    parser.add_argument("--loader", action="append", choices=LOADERS | LIMITS)
    parser.add_argument("--chart", type=Path, help="write the shuffled rates to this SVG file")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        *case, result = options.one
        Path(result).write_text(json.dumps(measure(*case)))
        return
    rates = {
        name: compare(name, options.loader or [*LOADERS, *LIMITS]) for name in options.workload or workloads.WORKLOADS
    }
    if options.chart:
        draw(rates, options.chart)


if __name__ == "__main__":
    main()
