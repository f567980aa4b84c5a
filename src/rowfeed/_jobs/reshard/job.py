"""Runs `reshard` as a job that writes the files and, before it, one for the first pass of each sort."""

import math
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from rowfeed._errors import JobError, warn
from rowfeed._jobs.folder import SCRATCH, JobFolder, Place
from rowfeed._jobs.job import Create, InputFiles, Job, Receipt, Result, Task, Work
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.parquet_parts import ROW_GROUP_BYTES, SUFFIX, regrouped, write_parquet
from rowfeed._jobs.reshard import shuffle
from rowfeed._jobs.reshard.inputs import Input, Shape, task_rows
from rowfeed._jobs.reshard.orders import Order, Shuffled, key_column, orders_for
from rowfeed._jobs.row_ranges import RowRanges
from rowfeed._jobs.runner import Runner
from rowfeed._runtime.arguments import size_text
from rowfeed._storage.files import StoredFile
from rowfeed._tables.files.job_output import JOB, Record, read_manifest

_FILE_BYTES = 128 << 20
_COLUMN_CHUNK_BYTES = 128 << 10  # smaller ones make a wide table slow to read
_CHUNK_BYTES, _PIECE_BYTES = 32 << 20, 256 << 10
_COPIES = 4  # of its chunk, that a task may hold at its peak
_SORT_BYTES = 32  # for each row: keys and their order
_MANY_CHUNKS = 2048


@dataclass(frozen=True)
class ReshardSettings:
    seed: int | None  # None for no shuffle
    memory: int
    file_rows: int | None
    row_group_rows: int | None
    compression: str
    columns: list[str] | None
    group_by: tuple[str, ...]
    unique: tuple[str, ...]


@dataclass(frozen=True)
class _Sizes:
    chunk_bytes: int  # what a task holds at a time
    step_rows: int  # read at a time
    group_rows: int
    file_rows: int

    @classmethod
    def of(cls, shape: Shape, settings: ReshardSettings, holds_files: bool) -> "_Sizes":
        # A shuffle has (bytes / chunk)² pieces, so chunks grow with the data to keep each piece worth a read.
        chunk = min(settings.memory // (2 * _COPIES) + 1, max(_CHUNK_BYTES, math.isqrt(shape.bytes * _PIECE_BYTES)))

        def rows_in(size: int) -> int:
            return max(1, size * max(shape.rows, 1) // max(shape.bytes, 1))

        group_bytes = min(chunk // 2, max(ROW_GROUP_BYTES, _COLUMN_CHUNK_BYTES * len(shape.schema)))
        # A small dataset still needs enough row groups to mix well, and enough files to share among workers.
        group = settings.row_group_rows or min(rows_in(group_bytes), max(1024, shape.rows // 64))
        least = min(1 << 16, rows_in(ROW_GROUP_BYTES))
        file = min(rows_in(chunk if holds_files else _FILE_BYTES), max(least, shape.rows // 16))
        file = settings.file_rows or max(1, file // group) * group
        held_rows = file if holds_files else min(group, file)
        held = held_rows * shape.bytes // max(shape.rows, 1)
        return cls(max(chunk, held), rows_in(chunk // 4), group, file)


class Reshard(Job):
    kind = "reshard"
    suffixes = (SUFFIX,)
    on_threads = True

    def __init__(
        self, source: Input, output: Place, settings: ReshardSettings, recorded: Record, options: JobOptions
    ) -> None:
        self.inputs, self.settings = source.identity, recorded
        self.input_files = InputFiles(source.files)
        self._source, self._output, self._given, self._options = source, output, settings, options
        # Faults in the input show before the folder is touched, so that the arguments that repair them are accepted.
        if options.overwrite or not output[0].find(posixpath.join(output[1], JOB)):
            self.total = source.shape.rows
            for name in (*settings.group_by, *settings.unique):
                key_column(pa.Table.from_batches([], source.shape.schema), name)

    def released_inputs(self) -> Record | None:
        return self._source.ranges.released_identity() if self._source.ranges else None

    def tasks(self) -> Iterable[Task]:
        source, settings = self._source, self._given
        shape = source.shape
        orders = orders_for(shape.rows, settings.seed, settings.group_by, settings.unique) if shape.rows else []
        sizes = _Sizes.of(shape, settings, holds_files=source.ranges is None and not orders)
        self.total, self.most_workers = shape.rows, max(1, settings.memory // (_COPIES * sizes.chunk_bytes))
        # Keys that are read but not written come last.
        written = pa.schema(list(shape.schema)[: len(settings.columns or shape.schema)], shape.schema.metadata)
        write, begun = _Write(written, sizes, settings.compression), self._finished_json_task()
        if not orders:
            self.worker = partial(_work, _copy, write, source.ranges)
            if begun:
                # All tasks but the last have the same number of rows.
                file_rows = begun.input["start"] // begun.task if begun.task else max(begun.input["stop"], 1)
                return source.by_rows(file_rows)
            return source.by_rows(sizes.file_rows)
        files = begun.input["of"] if begun else -(-shape.rows // sizes.file_rows)
        # Narrow rows take less memory than their keys do.
        sort_bytes = _SORT_BYTES * max(order.word_count for order in orders) * shape.rows
        chunk_bytes = sizes.chunk_bytes * shape.bytes // (shape.bytes + sort_bytes // 2) + 1
        per_file = min(-(-shape.bytes // (files * chunk_bytes)), sizes.file_rows)
        if shape.bytes // chunk_bytes > _MANY_CHUNKS and chunk_bytes**2 // shape.bytes < _PIECE_BYTES // 16:
            warn(f"Sorting {size_text(shape.bytes)} in {size_text(settings.memory)} is slow. Give it more memory.")
        buckets, step = files * per_file, sizes.step_rows
        tasks: Callable[[], Iterable[Task]] = partial(source.by_bytes, chunk_bytes)
        scatter = partial(_scatter, source.ranges, step)
        for number, order in enumerate(orders):
            job = _Scatter(self, number, tasks, buckets, partial(_work, scatter, order, buckets))
            # The first release cut JSON Lines into other chunks, which must not be taken for these.
            is_released = isinstance(order, Shuffled) and self.inputs.get("format") != "jsonl"
            chunks = self._run_pass(job, SCRATCH if is_released else posixpath.join(SCRATCH, str(number)))
            done = _Buckets(chunks, order, buckets, step, 3 * sizes.chunk_bytes // 2)
            tasks, scatter = partial(_shares, shape.rows, buckets), partial(_scatter_again, done, shape.schema)
        self.worker = partial(_work, _gather, write, done)
        return _shares(shape.rows, files)

    def _finished_json_task(self) -> Receipt | None:
        """Return the receipt of any finished task, if the input is JSON Lines.

        It shows how the begun job cuts its rows into files. That cannot be worked out again, since it depends on the
        parser's buffers.
        """
        if self.inputs.get("format") != "jsonl":
            return None
        folder = JobFolder(self._output)
        folder.claim(self, overwrite=False)
        return next(iter(folder.finished_tasks().values()), None)

    def _run_pass(self, job: Job, folder: str) -> list[StoredFile]:
        store, scratch = self._output[0], posixpath.join(self._output[1], folder)
        Runner(job, JobFolder((store, scratch)), replace(self._options, overwrite=False), alone_if_need_be=True).run()
        if not (manifest := read_manifest(store, scratch)):
            raise JobError("The job's temporary files were removed while it ran. Run it again.")
        found = {posixpath.basename(file.path): file for file in store.walk(scratch)}
        return [found[name] for part in manifest["parts"] for name in part["files"]]


class _Scatter(Job):
    kind = "shuffle"
    suffixes = (".pieces",)
    on_threads = True

    def __init__(
        self, parent: Job, number: int, tasks: Callable[[], Iterable[Task]], buckets: int, worker: Callable[[], Work]
    ) -> None:
        self.inputs, self.settings = parent.inputs, {**parent.settings, "buckets": buckets}
        self.total, self.most_workers = parent.total, parent.most_workers
        self.label, self.worker = f"reshard, pass {number + 1}", worker
        self._parent, self._tasks = parent, tasks

    def released_inputs(self) -> Record | None:
        return self._parent.released_inputs()

    def tasks(self) -> Iterable[Task]:
        return self._tasks()


@dataclass(frozen=True)
class _Buckets:
    """What the first pass of a sort has written."""

    chunks: Sequence[StoredFile]
    order: Order
    count: int
    step_rows: int
    most_bytes: int

    def rows_of(self, share: Task, schema: pa.Schema) -> Iterator[pa.Table]:
        each = self.count // share.input["of"]
        wanted = range(share.input["file"] * each, (share.input["file"] + 1) * each)
        return shuffle.gather(self.chunks, self.order, wanted, self.count, schema, self.step_rows, self.most_bytes)


def _shares(rows: int, count: int) -> list[Task]:
    return [Task({"file": n, "of": count}, rows * (n + 1) // count - rows * n // count) for n in range(count)]


@dataclass(frozen=True)
class _Write:
    schema: pa.Schema
    sizes: _Sizes
    compression: str

    def __call__(self, tables: Iterable[pa.Table], create: Create) -> Result:
        groups = regrouped(tables, self.sizes.group_rows)
        return Result({"rows": write_parquet(create(SUFFIX), self.schema, groups, self.compression)})


def _work(function: Callable[..., Result], *arguments: object) -> Work:
    """Make a worker's work. Unlike a lambda, a partial of this can be pickled."""
    return partial(function, *arguments)


def _copy(write: _Write, ranges: RowRanges | None, task: Task, create: Create) -> Result:
    return write(task_rows(ranges, task, write.sizes.step_rows), create)


def _scatter(ranges: RowRanges | None, step: int, order: Order, buckets: int, task: Task, create: Create) -> Result:
    rows = np.arange(task.input["start"], task.input["stop"])
    shuffle.scatter(task_rows(ranges, task, step), rows, order, buckets, create(".pieces"))
    return Result({"rows": task.size})


def _scatter_again(
    earlier: _Buckets, schema: pa.Schema, order: Order, buckets: int, task: Task, create: Create
) -> Result:
    # The first word is the row's number in the input.
    if tables := list(earlier.rows_of(task, schema.append(pa.field("key", pa.int64())))):
        rows = np.concatenate([table.column(-1).to_numpy() for table in tables])
        popped = (tables.pop(0).remove_column(len(schema)) for _ in range(len(tables)))
        shuffle.scatter(popped, rows, order, buckets, create(".pieces"))
    return Result()


def _gather(write: _Write, buckets: _Buckets, task: Task, create: Create) -> Result:
    tables = buckets.rows_of(task, write.schema)
    first = list(islice(tables, 1))
    # Few keys leave most shares empty, and those get no file.
    return write(chain(first, tables), create) if first or isinstance(buckets.order, Shuffled) else Result({"rows": 0})
