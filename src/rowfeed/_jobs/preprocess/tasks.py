"""The job of `preprocess`: how its items or rows become tasks, and their files one dataset."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rowfeed._jobs.assignment import get_worker_assignment
from rowfeed._jobs.folder import Place
from rowfeed._jobs.input_files import selection_files
from rowfeed._jobs.job import Job, Receipt, Summary, Task
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.parquet_parts import SUFFIX
from rowfeed._jobs.preprocess.parts import Widening, schema_of, schema_text
from rowfeed._jobs.preprocess.work import ItemWork, RangeWork
from rowfeed._jobs.runner import run_job
from rowfeed._runtime.arguments import whole_number
from rowfeed._tables.files.job_output import Record

if TYPE_CHECKING:
    from rowfeed._jobs.row_ranges import RowRanges
    from rowfeed._tables.selection import Selection

# The default tasks follow from these, so a change must leave jobs that have begun with their own.
_TASKS, _MOST_TASKS = 128, 16_384
_ITEMS_PER_TASK, _BYTES_PER_TASK = 1024, 64 << 20
_ITEMS_PER_BATCH, _ROWS_PER_BATCH = 64, 1024
_LEAST_ROWS_PER_BATCH = 64


class PreprocessJob(Job):
    kind = "preprocess"
    shown_counts = ("failed",)
    sizes = ("task_size", "batch_size")
    output: Place | None = None
    ranges: "RowRanges | None" = None  # of Parquet input
    former_task_size: int | None = None  # the default that an earlier rowfeed would have chosen
    # Sizes that the user left open, in a job on only some of a dataset's files. The defaults may depend on the rest.
    open_sizes: tuple[str, ...] = ()

    def __init__(self, work: RangeWork, size: int, task_size: int, inputs: Record, roots: Mapping[str, Any]) -> None:
        self.worker, self.inputs = work.start, inputs
        self.roots = roots  # the user's objects that the work runs, by name
        self.suffixes = (SUFFIX,) if work.writes else ()
        self.settings = {
            "output": work.writes,
            "task_size": task_size,
            "batch_size": work.batch_size,
            "seed": work.seed,
        }
        self._work, self._items = work, range(size)
        self._earlier: list[Receipt] = []  # of the output that this job appends to, one for each schema
        self._by_schema: dict[str, Receipt] = {}

    def run_unrecorded(self, options: JobOptions) -> Summary:
        """Run with no receipts. A worker's share can then be exactly the items that are assigned to it."""
        self._items = range(*get_worker_assignment(len(self._items), options.worker_id, options.num_workers))
        summary = run_job(self, None, replace(options, worker_id=0, num_workers=1))
        return replace(summary, complete=options.num_workers == 1)

    def released_inputs(self) -> Record | None:
        return self.ranges.released_identity() if self.ranges else None

    def resume(self, settings: Record) -> None:
        if self.former_task_size and settings.get("task_size") == self.former_task_size:
            self.settings["task_size"] = self.former_task_size
        for name in self.open_sizes:
            self.settings[name] = whole_number(f"The recorded {name}", settings.get(name), minimum=1)
        self._work.batch_size = self.settings["batch_size"]

    def follow(self, earlier: Sequence[Receipt]) -> None:
        self._work.first = sum(each.counts["items"] + each.counts["failed"] for each in earlier)
        with_rows = (each for each in earlier if each.details.get("schema") and each.counts["rows"])
        self._by_schema = {each.details["schema"]: each for each in with_rows}
        self._earlier = list(self._by_schema.values())

    def tasks(self) -> list[Task]:
        if self.code:
            self._work.scope = self.code.scope(self.input_files.files if self.input_files else ())
        step = self.settings["task_size"]
        spans = (self._items[start : start + step] for start in range(0, len(self._items), step))
        return [Task({"start": span.start, "stop": span.stop}, len(span)) for span in spans]

    def review(self, receipt: Receipt) -> None:
        # Types that no schema can join should not wait for the end of the job to be noticed.
        if receipt.files and self._by_schema.setdefault(receipt.details["schema"], receipt) is receipt:
            schema_of([next(iter(self._by_schema.values())), receipt])

    def revisions(self, receipts: Sequence[Receipt]) -> Iterator[tuple[int, Task]]:
        if self.output is None:
            return
        store, folder = self.output
        schema = schema_of([*self._earlier, *receipts])
        for receipt in receipts:
            if receipt.details["schema"] == schema_text(schema):
                continue
            for name in receipt.files:
                widening = Widening(store, posixpath.join(folder, name), receipt, schema)
                yield receipt.task, Task(receipt.input, 0, widening)

    def details(self, receipts: Sequence[Receipt]) -> Record:
        return {"failed": [each for receipt in receipts for each in receipt.details.get("failed", ())]}


def item_job(dataset: Any, batch_size: int | None, task_size: int | None, **common: Any) -> PreprocessJob:
    size = len(dataset)
    task_size = task_size or _task_size(size, max(_ITEMS_PER_TASK, size // _MOST_TASKS), batch_size or 1)
    work = ItemWork(dataset=dataset, batch_size=batch_size or _ITEMS_PER_BATCH, **common)
    job = PreprocessJob(work, size, task_size, {"items": size}, {"dataset": dataset})
    job.unit = "items"
    return job


def row_job(selection: "Selection", batch_size: int | None, task_size: int | None, **common: Any) -> PreprocessJob:
    from rowfeed._jobs.preprocess.rows import RowWork
    from rowfeed._jobs.row_ranges import RowRanges

    def job_for(some: "Selection") -> Job:
        if common["specs"]:
            common["specs"].check_append(selection, some)
        part = row_job(some, batch_size, task_size, **common)
        part.output, part.code, part.allow_changes = job.output, job.code, job.allow_changes
        part.open_sizes = open_sizes
        return part

    given = {"task_size": task_size, "batch_size": batch_size}
    open_sizes = tuple(name for name, size in given.items() if size is None)
    ranges = RowRanges(selection, list(dict.fromkeys(common["columns"] + common["keep"])))
    most_rows = max(1, int(_BYTES_PER_TASK / ranges.row_bytes().max(initial=1)))
    rows_per_call = batch_size or min(_ROWS_PER_BATCH, most_rows)
    work = RowWork(source=ranges, batch_size=rows_per_call, step=max(1, most_rows // 8), **common)
    default = _task_size(ranges.rows, most_rows, batch_size or min(_LEAST_ROWS_PER_BATCH, most_rows))
    job = PreprocessJob(
        work, ranges.rows, task_size or default, ranges.identity(), {"fn": work.fn, "setup": work.setup}
    )
    job.former_task_size = None if task_size else _task_size(ranges.rows, most_rows, batch_size or 1)
    job.settings |= {name: common[name] for name in ("columns", "keep", "batch_format")}
    if specs := common["specs"]:
        job.settings["columns"] = specs.settings
    job.ranges, job.input_files = ranges, selection_files(selection, job_for)
    if selection.table.listed:  # the filter left out whole files
        job.open_sizes = open_sizes
    return job


def _task_size(size: int, most: int, multiple_of: int) -> int:
    """Choose a size that spreads a small dataset over many workers."""
    rows = max(1, min(-(-size // _TASKS), most))
    return -(-rows // multiple_of) * multiple_of
