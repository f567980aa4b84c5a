"""`rowfeed.preprocess`."""

import os
import posixpath
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from rowfeed._datasets.job_output import Record
from rowfeed._jobs.assignment import get_worker_assignment
from rowfeed._jobs.fingerprints import dataset_fingerprints, fingerprint
from rowfeed._jobs.folder import Place
from rowfeed._jobs.inputs import column_names, list_inputs
from rowfeed._jobs.job import Job, Receipt, Summary, Task
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.parquet_parts import SUFFIX
from rowfeed._jobs.preprocess.parts import Widening, schema_of, schema_text
from rowfeed._jobs.preprocess.work import ItemPass, Pass
from rowfeed._jobs.runner import run_job
from rowfeed._runtime.arguments import flag, one_of, whole_number
from rowfeed._storage.listing import PathLike
from rowfeed._storage.locate import locate

# The default tasks follow from these, so a change makes unfinished jobs start over.
_TASKS, _MOST_TASKS = 128, 16_384
_ITEMS_PER_TASK, _BYTES_PER_TASK = 1024, 64 << 20
_ITEMS_PER_BATCH, _ROWS_PER_BATCH = 64, 1024

# Code that runs in this process may change its own counters and caches, which does not make it another job.
# For the fingerprints that such a run left behind, these are the ones that it started with.
_before_running: dict[str, dict[str, str]] = {}


def preprocess(
    dataset: Any,
    output: PathLike | None = None,
    *,
    fn: Callable[..., Any] | None = None,
    setup: Callable[[], Any] | None = None,
    batch_size: int | None = None,
    columns: Sequence[str] | None = None,
    keep: Sequence[str] | Literal[True] | None = None,
    batch_format: str = "numpy",
    checkpoint: PathLike | None = None,
    task_size: int | None = None,
    on_error: str = "raise",
    seed: int = 0,
    allow_changes: bool = False,
    processes: int | None = None,
    worker_id: int = 0,
    num_workers: int = 1,
    engine: str = "local",
    ray_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    progress: bool = True,
    filesystem: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Summary:
    """Make one parallel pass over a map-style dataset or Parquet. Run it again to resume.

    Args:
        dataset: An object with `__len__` and `__getitem__`; or Parquet, as paths or a `ParquetDataset`.
        output: A folder for the items, or for what `fn` returns, as Parquet. Without one, nothing is written.
        fn: For Parquet: takes a batch, and returns columns of any length.
        setup: Runs once in each worker. Its result is the second argument of `fn`.
        batch_size: Rows for each call of `fn`, or indices for each call of `__getitems__`.
        columns: The columns that `fn` gets. The default is all.
        keep: Input columns to write beside those of `fn`, or True for all.
        batch_format: What `fn` gets: "numpy" (a dict), "arrow" or "pandas".
        checkpoint: A folder for the receipts, which make a pass with no `output` resumable.
        task_size: Items or rows in a task: the most that a killed worker loses.
        on_error: "raise" stops at an item that fails. "skip" records it in the summary's `failed`.
        seed: Seeds the global generators of `random`, NumPy and torch, anew for each task.
        allow_changes: Keep finished work although the code or the dataset's attributes have changed.
        processes: How many. The default is one for each core, and 0 runs the job in this process.
        worker_id: Which of `num_workers` calls this is, where you start several, on any machines.
        engine: "local", or "ray" to run the tasks on a cluster, each with `ray_options`.
        overwrite: Delete the job's earlier work, and start over.
    """
    options = JobOptions(
        processes=processes,
        worker_id=worker_id,
        num_workers=num_workers,
        engine=engine,
        ray_options=ray_options,
        overwrite=overwrite,
        progress=progress,
        filesystem=filesystem,
        storage_options=storage_options,
    )
    common: dict[str, Any] = {
        "batch_size": None if batch_size is None else whole_number("batch_size", batch_size, minimum=1),
        "task_size": None if task_size is None else whole_number("task_size", task_size, minimum=1),
        "writes": output is not None,
        "skips_errors": one_of("on_error", on_error, ("raise", "skip")) == "skip",
        "seed": whole_number("seed", seed),
    }
    if _is_parquet(dataset, has_fn=fn is not None):
        job = _row_job(dataset, output, options, fn, setup, columns, keep, batch_format, **common)
    else:
        given = {"fn": fn, "setup": setup, "columns": columns, "keep": keep}
        if misplaced := [name for name, value in given.items() if value is not None]:
            raise ValueError(f"{misplaced[0]} is for Parquet. A map-style dataset does its work in __getitem__.")
        job = _item_job(dataset, **common)
    job.allow_changes = flag("allow_changes", allow_changes)
    return job.run(output, checkpoint, options)


class _Preprocess(Job):
    kind = "preprocess"
    shown_counts = ("failed",)

    def __init__(
        self, work: Pass, size: int, task_size: int, inputs: Record, fingerprints: Callable[[], dict[str, str]]
    ) -> None:
        self.worker, self.inputs = work.start, inputs
        self.suffixes = (SUFFIX,) if work.writes else ()
        self.settings = {
            "output": work.writes,
            "task_size": task_size,
            "batch_size": work.batch_size,
            "seed": work.seed,
        }
        self._items, self._task_size, self._fingerprints = range(size), task_size, fingerprints
        self._by_schema: dict[str, Receipt] = {}
        self._output: Place | None = None

    def run(self, output: PathLike | None, checkpoint: PathLike | None, options: JobOptions) -> Summary:
        if output is None and checkpoint is None:
            return self._run_unrecorded(options)
        if output is not None:
            self._output = locate(output, options.filesystem, options.storage_options)
        code = self._fingerprints()
        self.code = code = _before_running.get(str(code), code)
        try:
            return run_job(self, output, options, checkpoint)
        finally:
            if options.processes == 0 and (after := self._fingerprints()) != code:
                _before_running[str(after)] = code

    def _run_unrecorded(self, options: JobOptions) -> Summary:
        """With no receipts to agree on, a worker's share can be exactly the items that are assigned to it."""
        self._items = range(*get_worker_assignment(len(self._items), options.worker_id, options.num_workers))
        summary = run_job(self, None, replace(options, worker_id=0, num_workers=1))
        return replace(summary, complete=options.num_workers == 1)

    def tasks(self) -> list[Task]:
        spans = (self._items[start : start + self._task_size] for start in range(0, len(self._items), self._task_size))
        return [Task({"start": span.start, "stop": span.stop}, len(span)) for span in spans]

    def review(self, receipt: Receipt) -> None:
        # Types that no schema can join should not wait for the end of the job to be noticed.
        if receipt.files and self._by_schema.setdefault(receipt.details["schema"], receipt) is receipt:
            schema_of([next(iter(self._by_schema.values())), receipt])

    def revisions(self, receipts: Sequence[Receipt]) -> Iterator[tuple[int, Task]]:
        if self._output is None:
            return
        store, folder = self._output
        schema = schema_of(receipts)
        for receipt in receipts:
            for name in receipt.files if receipt.details["schema"] != schema_text(schema) else ():
                widening = Widening(store, posixpath.join(folder, name), receipt, schema)
                yield receipt.task, Task(receipt.input, 0, widening)

    def details(self, receipts: Sequence[Receipt]) -> Record:
        return {"failed": [each for receipt in receipts for each in receipt.details["failed"]]}


def _is_parquet(dataset: Any, has_fn: bool) -> bool:
    # Its module is slow to import, and there can be no instance before that.
    opened = getattr(sys.modules.get("rowfeed._datasets.dataset"), "ParquetDataset", str)
    if isinstance(dataset, (str, os.PathLike, opened)):
        return True
    if isinstance(dataset, list | tuple) and all(isinstance(path, str | os.PathLike) for path in dataset):
        return has_fn or (bool(dataset) and all(os.fspath(path).endswith(SUFFIX) for path in dataset))
    return False


def _item_job(dataset: Any, batch_size: int | None, task_size: int | None, **common: Any) -> _Preprocess:
    if not (hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")) or isinstance(dataset, dict):
        advice = " Make an instance of it." if isinstance(dataset, type) else ""
        raise TypeError(
            "preprocess takes Parquet, or a map-style dataset with __len__ and __getitem__, "
            f"not a {type(dataset).__name__}.{advice}"
        )
    size = len(dataset)
    task_size = task_size or _task_size(size, max(_ITEMS_PER_TASK, size // _MOST_TASKS), batch_size)
    work = ItemPass(dataset=dataset, batch_size=batch_size or _ITEMS_PER_BATCH, **common)
    job = _Preprocess(work, size, task_size, {"items": size}, lambda: dataset_fingerprints(dataset))
    job.unit = "items"
    return job


def _row_job(
    source: Any,
    output: PathLike | None,
    options: JobOptions,
    fn: Any,
    setup: Any,
    columns: Any,
    keep: Any,
    batch_format: str,
    batch_size: int | None,
    task_size: int | None,
    **common: Any,
) -> _Preprocess:
    from rowfeed._datasets.dataset import ParquetDataset
    from rowfeed._jobs.preprocess.from_arrow import BATCH_FORMATS
    from rowfeed._jobs.preprocess.rows import RowPass
    from rowfeed._jobs.row_ranges import RowRanges

    if not callable(fn):
        raise TypeError(f"Parquet needs fn, a function of a batch, not {fn!r}. To rewrite it as it is, use reshard.")
    if setup is not None and not callable(setup):
        raise TypeError(f"setup must be a function with no arguments, not {setup!r}.")
    if keep and output is None:
        raise ValueError("keep needs an output to write the columns to.")
    batch_format = one_of("batch_format", batch_format, BATCH_FORMATS)
    is_open = isinstance(source, ParquetDataset)
    dataset = source if is_open else ParquetDataset._listed(list_inputs(source, output, options))
    columns = dataset.schema.names if columns is None else column_names("columns", columns)
    keep = dataset.schema.names if keep is True else column_names("keep", keep) if keep else []
    ranges = RowRanges(dataset, list(dict.fromkeys(columns + keep)))
    most_rows = max(1, int(_BYTES_PER_TASK / ranges.row_bytes().max(initial=1)))
    task_size = task_size or _task_size(ranges.rows, most_rows, batch_size)
    work = RowPass(
        source=ranges,
        columns=columns,
        keep=keep,
        fn=fn,
        setup=setup,
        batch_format=batch_format,
        batch_size=batch_size or min(_ROWS_PER_BATCH, most_rows),
        step=max(1, most_rows // 8),
        **common,
    )
    job = _Preprocess(
        work, ranges.rows, task_size, ranges.identity(), lambda: {"fn": fingerprint(fn), "setup": fingerprint(setup)}
    )
    job.settings |= {"columns": columns, "keep": keep, "batch_format": batch_format}
    return job


def _task_size(size: int, most: int, batch_size: int | None) -> int:
    """Small enough to spread a small dataset, and a whole number of batches."""
    rows, batch = max(1, min(-(-size // _TASKS), most)), batch_size or 1
    return -(-rows // batch) * batch
