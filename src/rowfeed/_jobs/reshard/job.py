"""Runs `reshard` as two jobs: one that writes the files and, before it, one that makes the shuffle's first pass."""

import math
import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from rowfeed._datasets.job_output import JOB, Record, read_manifest
from rowfeed._errors import JobError, warn
from rowfeed._jobs.folder import SCRATCH, JobFolder, Place
from rowfeed._jobs.job import Create, InputFiles, Job, Result, Task, Work
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.parquet_parts import ROW_GROUP_BYTES, SUFFIX, regrouped, write_parquet
from rowfeed._jobs.reshard import shuffle
from rowfeed._jobs.reshard.inputs import Input, Shape, task_rows
from rowfeed._jobs.row_ranges import RowRanges
from rowfeed._jobs.runner import Runner
from rowfeed._runtime.arguments import size_text
from rowfeed._storage.files import StoredFile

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
        held = max(min(group, file), file * holds_files) * shape.bytes // max(shape.rows, 1)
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

    def released_inputs(self) -> Record | None:
        return self._source.ranges.released_identity() if self._source.ranges else None

    def tasks(self) -> Iterable[Task]:
        source, settings = self._source, self._given
        shape = source.shape
        shuffles = settings.seed is not None and shape.rows > 0
        sizes = _Sizes.of(shape, settings, holds_files=source.ranges is None and not shuffles)
        self.total, self.most_workers = shape.rows, max(1, settings.memory // (_COPIES * sizes.chunk_bytes))
        write = _Write(shape.schema, sizes, settings.compression)
        if not shuffles:
            self.worker = partial(_work, _copy, write, source.ranges)
            return source.by_rows(sizes.file_rows)
        files = -(-shape.rows // sizes.file_rows)
        # Narrow rows take less memory than their keys do.
        chunk_bytes = sizes.chunk_bytes * shape.bytes // (shape.bytes + _SORT_BYTES * shape.rows // 2) + 1
        per_file = min(-(-shape.bytes // (files * chunk_bytes)), sizes.file_rows)
        if shape.bytes // chunk_bytes > _MANY_CHUNKS and chunk_bytes**2 // shape.bytes < _PIECE_BYTES // 16:
            warn(f"Shuffling {size_text(shape.bytes)} in {size_text(settings.memory)} is slow. Give it more memory.")
        chunks = self._first_pass(chunk_bytes, files * per_file, sizes.step_rows)
        self.worker = partial(_work, _gather, write, chunks, files, per_file)
        shares = (shape.rows * (number + 1) // files - shape.rows * number // files for number in range(files))
        return [Task({"file": number, "of": files}, rows) for number, rows in enumerate(shares)]

    def _first_pass(self, chunk_bytes: int, buckets: int, step: int) -> list[StoredFile]:
        store, scratch = self._output[0], posixpath.join(self._output[1], SCRATCH)
        job = _Scatter(self, self._source, chunk_bytes, buckets)
        job.worker = partial(_work, _scatter, self._source.ranges, step, self._given.seed, buckets)
        Runner(job, JobFolder((store, scratch)), replace(self._options, overwrite=False), alone_if_need_be=True).run()
        if not (manifest := read_manifest(store, scratch)):
            raise JobError("The shuffle's temporary files were removed while it ran. Run it again.")
        found = {posixpath.basename(file.path): file for file in store.walk(scratch)}
        return [found[name] for part in manifest["parts"] for name in part["files"]]


class _Scatter(Job):
    kind = "shuffle"
    label = "reshard, first pass"
    suffixes = (".pieces",)
    on_threads = True

    def __init__(self, parent: Job, source: Input, chunk_bytes: int, buckets: int) -> None:
        self.inputs, self.settings = parent.inputs, {**parent.settings, "buckets": buckets}
        self.total, self.most_workers = parent.total, parent.most_workers
        self._parent, self._source, self._chunk_bytes = parent, source, chunk_bytes

    def released_inputs(self) -> Record | None:
        return self._parent.released_inputs()

    def tasks(self) -> Iterable[Task]:
        return self._source.by_bytes(self._chunk_bytes)


@dataclass(frozen=True)
class _Write:
    schema: pa.Schema
    sizes: _Sizes
    compression: str

    def __call__(self, tables: Iterable[pa.Table], create: Create) -> Result:
        groups = regrouped(tables, self.sizes.group_rows)
        return Result({"rows": write_parquet(create(SUFFIX), self.schema, groups, self.compression)})


def _work(function: Callable[..., Result], *arguments: object) -> Work:
    return partial(function, *arguments)


def _copy(write: _Write, ranges: RowRanges | None, task: Task, create: Create) -> Result:
    return write(task_rows(ranges, task, write.sizes.step_rows), create)


def _scatter(ranges: RowRanges | None, step: int, seed: int, buckets: int, task: Task, create: Create) -> Result:
    shuffle.scatter(task_rows(ranges, task, step), task.input["start"], seed, buckets, create(".pieces"))
    return Result({"rows": task.size})


def _gather(
    write: _Write, chunks: Sequence[StoredFile], files: int, per_file: int, task: Task, create: Create
) -> Result:
    wanted = range(task.input["file"] * per_file, (task.input["file"] + 1) * per_file)
    return write(shuffle.gather(chunks, wanted, files * per_file, write.schema, write.sizes.step_rows), create)
