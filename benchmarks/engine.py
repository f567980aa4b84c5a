"""What the Loader costs: its start, its shuffle, its threads, its share of the GIL, and a busy trainer's time."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import workloads
from measuring import apart, paired, report, resident, seconds

import rowfeed as rf

FIRST_BATCH = """
import sys, time
start = time.perf_counter()
from rowfeed import Column, Loader, Stack
imported = time.perf_counter()
import torch
ready = time.perf_counter()
columns = {"d": Stack("d*", dtype="float32"), "c": Stack("c*", dtype="int64"), "y": Column("label", dtype="float32")}
next(iter(Loader(sys.argv[1], 4096, columns=columns | {"id": "id"}, shuffle=True)))
print(imported - start, time.perf_counter() - ready)
"""


def open_loader(name: str, **options: Any) -> rf.Loader:
    options = {"columns": workloads.columns(name), "shuffle": True} | options
    return rf.Loader(workloads.folder(name), workloads.WORKLOADS[name].batch_size, **options)


def epochs(name: str, count: int = 1, **options: Any) -> None:
    with open_loader(name, **options) as loader:
        for _ in loader.steps(count * len(loader)):
            pass


def start() -> None:
    command = [sys.executable, "-c", FIRST_BATCH, workloads.folder("clicks")]
    _, *outputs = (subprocess.run(command, capture_output=True, check=True).stdout for _ in range(4))
    imports, batches = map(statistics.median, zip(*(map(float, output.split()) for output in outputs), strict=True))
    report("Importing Loader", imports, "s", most=0.7)
    report("First batch of clicks", batches, "s", most=0.5)


def growth_over_three_epochs() -> int:
    rf.Loader  # noqa: B018
    before = resident()
    epochs("vectors", 3)
    return resident("VmHWM") - before


def memory() -> None:
    growth = apart(growth_over_three_epochs)
    report("Peak memory above the imports, three epochs of vectors", growth / 1e6, "MB", most=round(2**30 / 1e6) + 150)


def shuffle() -> None:
    for name in workloads.WORKLOADS:
        epochs(name)
        ratio = paired(lambda name=name: epochs(name), lambda name=name: epochs(name, shuffle=False), rounds=7)
        report(f"Cost of shuffling {name}", 100 * (ratio - 1), "%", most=15)


def threads() -> None:
    """Doubles the threads up to this machine's cores."""
    cores = len(os.sched_getaffinity(0))
    for name in workloads.WORKLOADS:
        for count in sorted({2**power for power in range(1, cores.bit_length())} | {cores}):
            ratio = paired(partial(epochs, name, 3, threads=1), partial(epochs, name, 3, threads=count))
            report(f"{count} threads over one, on {name}", ratio, "times", least=1.7 if count == 2 else None)


def gil() -> None:
    """py-spy samples whether any thread holds the GIL, and the process counts its CPU time.

    With one worker on two cores, a thread that holds the GIL is also running.
    """
    rate, spy = 500, Path(sys.executable).with_name("py-spy")
    for name in workloads.WORKLOADS:
        program = f"import engine, time; engine.epochs({name!r}); print(flush=True); input()\n"
        program += (
            f"start = time.process_time(); engine.epochs({name!r}, 8, threads=1); print(time.process_time() - start)\n"
        )
        program += "import os, sys; sys.stdout.flush(); os._exit(0)"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parent, **pipes) as child,
            tempfile.NamedTemporaryFile("r") as stacks,
        ):
            child.stdout.readline()
            record = f"record --gil --nonblocking --format raw --rate {rate} --pid {child.pid} --output".split()
            with subprocess.Popen([spy, *record, stacks.name], stderr=subprocess.DEVNULL, **pipes) as sampler:
                sampler.stdout.readline()
                cpu_seconds = float(child.communicate("\n")[0])
                summary = sampler.communicate()[0]
        # A stack that changed while it was read counts as an error, and its thread held the GIL too.
        samples = sum(int(summary.split(word)[1].split()[0]) for word in ("Samples:", "Errors:"))
        target = None if name == "tokens" else 3  # whose batches are small
        report(
            f"Share of the CPU time that holds the GIL, on {name}", 100 * samples / rate / cpu_seconds, "%", most=target
        )


def train(batches: Iterable[object]) -> tuple[float, float]:
    """About 2 ms of pure Python for each step. Returns the whole time, and that in the steps."""
    start = time.perf_counter()
    in_steps = sum(seconds(lambda: sum(number for number in range(60_000))) for _ in batches)
    return time.perf_counter() - start, in_steps


def busy() -> None:
    slowdowns, pauses = [], []
    for _ in range(5):
        with open_loader("clicks", threads=1, memory="512MiB") as loader:
            next(batches := iter(loader))
            whole, in_steps = train(batches)
        slowdowns.append(whole / train(range(len(loader) - 1))[0] - 1)
        pauses.append(whole / in_steps - 1)
    report("A trainer that runs only Python is slowed by", 100 * statistics.median(slowdowns), "%", most=5)
    report("  Its time between steps, over that in them", 100 * statistics.median(pauses), "%")


def stalls() -> None:
    """A consumer at no more than half the loader's speed, over the edges of windows and of epochs."""
    for name in workloads.WORKLOADS:
        with open_loader(name) as loader:
            pause, waits = max(2, 2 * seconds(lambda name=name: epochs(name))) / len(loader), []
            for _ in range(3):
                asked = time.perf_counter()
                for _ in loader:
                    waits.append(time.perf_counter() - asked)
                    time.sleep(pause)
                    asked = time.perf_counter()
        report(f"Longest wait for a batch of {name} after the first, in three epochs", 1000 * np.max(waits[1:]), "ms")


def main() -> None:
    parts = {part.__name__: part for part in (start, memory, shuffle, threads, gil, busy, stalls)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts)
    torch.set_num_threads(1)
    for name in parser.parse_args().only or parts:
        parts[name]()


if __name__ == "__main__":
    main()
