"""What the benchmarks share: timing, peak memory, new processes, and lines of a report."""

import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def paired(first: Callable[[], Any], second: Callable[[], Any], rounds: int = 5) -> float:
    """The median of how many times as long the first takes, when the two are run in turn."""
    return statistics.median(seconds(first) / seconds(second) for _ in range(rounds))


def second_core_gain(work: Callable[[], Any], rounds: int = 3) -> float:
    """How much more two forked processes do than one, with nothing to share. No pool can scale better."""

    def at_once(count: int) -> None:
        processes = [multiprocessing.get_context("fork").Process(target=work) for _ in range(count)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()

    return 2 * paired(lambda: at_once(1), lambda: at_once(2), rounds)


def resident(field: str = "VmRSS") -> int:
    """This process's memory in bytes, on Linux. "VmHWM" is its peak."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def apart(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a function of the running script in a new process, which has nothing warm and nothing allocated."""
    script = Path(sys.argv[0]).resolve()
    call = f"{script.stem}.{function.__name__}(*json.loads(sys.argv[2]))"
    program = f"import json, sys; sys.path.insert(0, sys.argv[1]); import {script.stem}; print(json.dumps({call}))"
    command = [sys.executable, "-c", program, str(script.parent), json.dumps(arguments, default=str)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout.splitlines()[-1])


def report(what: str, value: float, unit: str = "", *, least: float | None = None, most: float | None = None) -> None:
    missed = (least is not None and value < least) or (most is not None and value > most)
    target = f"target at least {least:g}" if least is not None else "" if most is None else f"target at most {most:g}"
    print(f"{what:<72}{value:>9.{2 if abs(value) < 100 else 0}f} {unit:<7}{target}{'   MISSED' * missed}", flush=True)
