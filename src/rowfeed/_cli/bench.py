"""`rowfeed bench`: how fast a dataset streams, and which stage limits it."""

import argparse
import functools
import resource
import time
from collections.abc import Iterator
from contextlib import closing

from rowfeed._cli.source_flags import Report, add_source_flags, aligned, open_source, show
from rowfeed._loader.internals import Internals
from rowfeed._loader.loader import Loader
from rowfeed._loader.outputs import OUTPUTS
from rowfeed._runtime.arguments import counted, size_text
from rowfeed._runtime.progress import Progress
from rowfeed._tables.dataset import selection_of

_SECONDS_BETWEEN_UPDATES = 0.1
_REMEDIES = {
    "read": "Threads mostly wait for bytes. Choose fewer columns, or move or cache the data nearer.",
    "decode": "Choose fewer columns, give more threads, or see what `rowfeed inspect` advises.",
    "shuffle": "Rows are so narrow that ordering them is most of the work. Give more threads.",
    "gather": "Copying rows into batches is bound by memory. Give more threads, or larger batches.",
    "convert": "Making Python objects holds the GIL. Give larger batches, or use Stack, Category or output='arrow'.",
    "hand-over": "The loop that takes the batches is busy. Give larger batches.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_flags(parser)
    parser.add_argument("--batch-size", type=int, default=4096, metavar="N", help="rows a batch (default: 4096)")
    parser.add_argument("--shuffle", action=argparse.BooleanOptionalAction, default=True, help="(default: shuffle)")
    parser.add_argument("--output", choices=OUTPUTS, default="numpy", help="the kind of batch (default: numpy)")
    parser.add_argument("--threads", type=int, metavar="N", help="(default: one for each core)")
    parser.add_argument("--memory", default="1GiB", metavar="SIZE", help="the loader's budget (default: 1GiB)")
    parser.add_argument("--seconds", type=float, default=30, help="stop then, if the epoch is not over (default: 30)")
    parser.add_argument("--quiet", action="store_true", help="show no progress")


def run(options: argparse.Namespace) -> int:
    if not options.seconds > 0:
        raise ValueError(f"--seconds must be positive, not {options.seconds:g}.")
    started = time.perf_counter()
    dataset, names = open_source(options)
    opened = time.perf_counter()
    if not len(dataset):
        raise ValueError("The dataset has no rows to stream.")
    settings = {name: getattr(options, name) for name in ("batch_size", "shuffle", "output", "threads", "memory")}
    new_loader = functools.partial(Loader, dataset, columns=names, nulls="mask", world_size=1, **settings)
    # The first batch imports modules, which would count as decoding.
    with new_loader() as loader:
        next(iter(loader))
    first_batch_seconds = time.perf_counter() - opened

    progress = Progress("streaming", "rows", len(dataset), 0, (), on=not options.quiet)
    with new_loader() as loader, closing(progress):
        before = _usage()
        _stream(loader, options.seconds, progress)
        used = {name: value - before[name] for name, value in _usage().items()}
    stats = loader.stats()
    is_far = used["disk"] > 0 or not selection_of(dataset).table.index.is_local
    stage = _limit(stats, used, is_far, has_threads=options.threads != 0)
    report = {
        **settings,
        **stats,
        "complete": stats["rows"] == len(dataset),
        "open_seconds": opened - started,
        "first_batch_seconds": first_batch_seconds,
        "cpu_seconds": used["process"],
        "limited_by": stage,
        "advice": _REMEDIES[stage],
    }
    show(report, options, _lines)
    return 0


def _stream(loader: Loader, seconds: float, progress: Progress) -> None:
    started = shown_at = time.perf_counter()
    shown = 0
    for batches, _ in enumerate(loader, 1):
        if (now := time.perf_counter()) - started >= seconds:
            break
        # Only the last batch is short, and the count is put right after it.
        if now - shown_at >= _SECONDS_BETWEEN_UPDATES and batches < len(loader):
            progress.advance(batches * Internals(loader).batch_rows - shown, {})
            shown, shown_at = batches * Internals(loader).batch_rows, now
    progress.advance(loader.stats()["rows"] - shown, {})


def _usage() -> dict[str, float]:
    """Return the CPU seconds of the process and of this thread, and blocks read from a disk."""
    blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    return {"process": time.process_time(), "thread": time.thread_time(), "disk": blocks}


def _limit(stats: Report, used: dict[str, float], is_far: bool, has_threads: bool) -> str:
    stages: dict[str, float] = stats["stage_seconds"]
    if has_threads and used["thread"] > stats["seconds"] / 2:
        return "hand-over"
    # A thread that waits for bytes does so within a stage, but uses no CPU.
    if is_far and used["process"] < max(sum(stages.values()), stats["seconds"]) / 2:
        return "read"
    return max((stage for stage in stages if stage in _REMEDIES), key=stages.__getitem__)


def _lines(report: Report) -> Iterator[str]:
    part = "" if report["complete"] else ", part of an epoch"
    order = "shuffled" if report["shuffle"] else "in order"
    yield (
        f"{report['rows_per_second']:,.0f} rows/s: {counted(report['rows'], 'row')} in {report['seconds']:.3g} s"
        f"{part}, {order}, in {report['output']} batches of {report['batch_size']:,}"
    )
    yield (
        f"Opening took {report['open_seconds']:.2f} s, and the first batch {report['first_batch_seconds']:.2f} s. "
        f"Buffers peaked at {size_text(report['peak_buffer_bytes'])}."
    )
    stages = {stage: seconds for stage, seconds in report["stage_seconds"].items() if seconds}
    rows = [(stage, f"{seconds:.3f}", f"{seconds / sum(stages.values()):.0%}") for stage, seconds in stages.items()]
    yield from ("", *aligned([("stage", "thread seconds", "share"), *rows]), "")
    yield f"Limited by {report['limited_by']}. {report['advice']}"
