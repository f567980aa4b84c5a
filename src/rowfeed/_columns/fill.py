"""Fills windows: deals their blocks out as tasks, each chunk to the decoder that can take it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import numpy as np
import pyarrow as pa

from rowfeed._columns import arrow_values
from rowfeed._columns.fields import BAND_BYTES, LIST, OBJECT, SCALAR, TEXT, Block, Field
from rowfeed._columns.window import Stretch, Window
from rowfeed._errors import DataError
from rowfeed._kernels import rows as kernels
from rowfeed._kernels.memory import SLACK
from rowfeed._kernels.tables import SPAN_BYTES, Array, NeedsRoom, Unsupported
from rowfeed._order.windows import Piece
from rowfeed._parquet.direct import Bookmarks, Decoder
from rowfeed._runtime.buffers import reserve
from rowfeed._runtime.tally import Tally
from rowfeed._runtime.threads import Task
from rowfeed._sources.dataset import ParquetDataset
from rowfeed._sources.table import ColumnReader, cast

_INTEGERS = {1: np.uint8, 2: np.uint16, 4: np.int32, 8: np.int64}
_FILES_PER_TASK = 16


class Workspace:
    """One thread's memory for decoding."""

    def __init__(self) -> None:
        self.decoder = Decoder(reserve)
        self.stage = reserve(kernels.STAGE_ROWS * BAND_BYTES)
        self._scratch = reserve(0)

    @property
    def held(self) -> int:
        return self.decoder.held + len(self._scratch)

    def scratch(self, size: int) -> Array:
        if len(self._scratch) < size + SLACK:
            self._scratch = reserve(size + SLACK)
        return self._scratch


class Workspaces:
    """A workspace for each task that runs at one time."""

    def __init__(self, scratch_bytes: int) -> None:
        self.scratch_bytes = scratch_bytes
        self._idle: list[Workspace] = []
        self._all: list[Workspace] = []

    @property
    def held(self) -> int:
        return sum(workspace.held for workspace in self._all)

    def run(self, task: Callable[[Workspace], None]) -> None:
        try:
            workspace = self._idle.pop()
        except IndexError:
            self._all.append(workspace := Workspace())
        try:
            task(workspace)
        finally:
            self._idle.append(workspace)


class Filler:
    """Fills one lane's windows, one after the other, and remembers where each stopped reading."""

    def __init__(self, dataset: ParquetDataset, blocks: Sequence[Block], workspaces: Workspaces, tally: Tally) -> None:
        self._dataset, self._blocks, self._workspaces, self._tally = dataset, blocks, workspaces, tally
        self._index = dataset._table.index
        self._reader = ColumnReader(dataset._table)
        self._bookmarks: Bookmarks = {}

    def stages(self, window: Window) -> Iterator[Sequence[Task]]:
        window.allocate([stride for block in self._blocks for stride in (block.stride, block.presence_stride)])
        pieces, shuffles = self._tally.time("shuffle", window.arrange)
        slots = np.cumsum([0, *(piece.rows if picks is None else len(picks) for piece, picks in pieces)]).tolist()
        window.stretches = [self._stretch(*piece, slot) for piece, slot in zip(pieces, slots, strict=False)]
        self._forget_all_but({stretch.group for stretch in window.stretches})
        tasks = [
            partial(self._tally.time, "decode", self._workspaces.run, partial(self._fill, window, block, bundles))
            for block in self._blocks
            for bundles in self._deal(block, window.stretches)
        ]
        yield [*(partial(self._tally.time, "shuffle", shuffle) for shuffle in shuffles), *tasks]

    def close(self) -> None:
        self._forget_all_but(set())

    def _stretch(self, piece: Piece, picks: Array | None, slot: int) -> Stretch:
        selected = self._dataset._selected(*piece)
        if selected is not None:
            return Stretch.of(piece.group, selected if picks is None else selected[picks], slot)
        return Stretch(*piece, slot) if picks is None else Stretch.of(piece.group, picks + piece.start, slot)

    def _forget_all_but(self, groups: set[int]) -> None:
        self._reader.keep_only(groups)
        files = set(self._index.file[list(groups)].tolist())
        self._bookmarks = {key: mark for key, mark in self._bookmarks.items() if key[0] in files}

    def _deal(self, block: Block, stretches: Sequence[Stretch]) -> list[list[list[Stretch]]]:
        """Tasks, each a list of bundles: stretches with adjoining slots, for one call of a kernel."""
        most = self._workspaces.scratch_bytes // (BAND_BYTES + block.presence_stride if block.form == SCALAR else 64)
        bundles: list[list[Stretch]] = []
        load, files = 0.0, set[int]()
        for stretch in (part for whole in stretches for part in whole.split(max(most, 1))):
            share = (stretch.stop - stretch.start) / max(most, 1)
            if block.form != SCALAR:
                share = max(share, self._heap_size(block, stretch) / self._workspaces.scratch_bytes)
            files.add(self._index.file[stretch.group])
            if not bundles or load + share > 1 or len(files) > _FILES_PER_TASK:
                bundles.append([])
                load, files = 0.0, {self._index.file[stretch.group]}
            bundles[-1].append(stretch)
            load += share
        if block.form == SCALAR and block.direct.possible[[stretch.group for stretch in stretches]].all():
            return [[bundle] for bundle in bundles]
        # Finding a place in a list is slow, and in PyArrow's reader impossible, so a row group's
        # bundles follow each other in one task.
        tasks: list[list[list[Stretch]]] = []
        task_of: dict[int, list[list[Stretch]]] = {}
        for bundle in bundles:
            task = next((task_of[stretch.group] for stretch in bundle if stretch.group in task_of), None)
            if task is None:
                tasks.append(task := [])
            task.append(bundle)
            task_of.update(dict.fromkeys((stretch.group for stretch in bundle), task))
        return tasks

    def _fill(self, window: Window, block: Block, bundles: list[list[Stretch]], workspace: Workspace) -> None:
        fill = {SCALAR: self._fill_band, OBJECT: self._fill_objects}.get(block.form, self._fill_spans)
        for bundle in bundles:
            fill(window, block, bundle, workspace)

    def _fill_band(self, window: Window, block: Block, bundle: list[Stretch], workspace: Workspace) -> None:
        """Decode each column by itself into scratch, then transpose them into the band."""
        width, count = block.width, len(block.fields)
        edges = np.cumsum([0, *(stretch.stop - stretch.start for stretch in bundle)])
        # An odd number of cache lines between columns keeps them out of each other's cache sets.
        stride, marks_stride = (((int(edges[-1]) * size + 63) // 64 | 1) * 64 for size in (width, 1))
        marks_start = count * stride
        scratch = workspace.scratch(marks_start + block.presence_stride * marks_stride)
        jobs = self._jobs(block, bundle)
        jobs["out"] = edges[:-1, None] * width + np.arange(count) * stride
        jobs["presence"] = marks_start + edges[:-1, None] + np.arange(count) * marks_stride if block.presence else -1
        for row, column in self._decode(window, block, bundle, jobs, scratch, workspace):
            stretch, field, job = bundle[row], block.fields[column], jobs[row, column]
            values = scratch[job["out"] :][: (stretch.stop - stretch.start) * width].view(field.dtype or np.uint8)
            with self._failures_of(window, stretch, field):
                for places, array in self._read(stretch, field):
                    values[places], marks = arrow_values.numbers(array, field)
                    if block.presence:
                        scratch[job["presence"] :][places] = marks
        slot, rows = bundle[0].slot, sum(stretch.rows for stretch in bundle)
        picks = None
        if rows < edges[-1]:
            picks = np.concatenate([_offsets(stretch) + edge for stretch, edge in zip(bundle, edges, strict=False)])
        matrices = [(block.number, scratch, stride, width), (block.number + 1, scratch[marks_start:], marks_stride, 1)]
        for number, columns, apart, size in matrices[: 1 + block.presence]:
            if picks is not None:
                kernels.compact(columns, apart, count, picks, _INTEGERS[size])
            band = window.arena.bytes[window.blocks[number] + slot * count * size :]
            kernels.transpose(band, columns, apart, count, rows, workspace.stage, _INTEGERS[size])

    def _fill_spans(self, window: Window, block: Block, bundle: list[Stretch], workspace: Workspace) -> None:
        """Lists and text go straight to the window where their size is known well enough."""
        straight, staged = list[Stretch](), list[Stretch]()
        for stretch in bundle:
            known = block.form == LIST or stretch.rows == self._index.rows[stretch.group]
            fits = stretch.picks is None and known and block.direct.possible[stretch.group, 0]
            (straight if fits else staged).append(stretch)
        if straight:
            jobs = self._jobs(block, straight)
            for job, stretch in zip(jobs[:, 0], straight, strict=True):
                size = self._heap_size(block, stretch)
                job["out"] = window.blocks[block.number] + stretch.slot * SPAN_BYTES
                job["heap"], job["heap_size"] = window.arena.claim(size), size
                job["presence"] = window.arena.claim(size // block.width) if block.presence else -1
            staged += [
                straight[row] for row, _ in self._decode(window, block, straight, jobs, window.arena.bytes, workspace)
            ]
        for whole in staged:
            parts = -(-self._heap_size(block, whole) // self._workspaces.scratch_bytes)
            for stretch in whole.split(max(1, (whole.stop - whole.start) // max(parts, 1))):
                self._stage_spans(window, block, stretch, workspace)

    def _stage_spans(self, window: Window, block: Block, stretch: Stretch, workspace: Workspace) -> None:
        """Decode outside the window, then copy in only what is needed."""
        field, size = block.fields[0], self._heap_size(block, stretch)
        spans_size, failures = (stretch.stop - stretch.start) * SPAN_BYTES, len(window.failures)
        while True:
            jobs = self._jobs(block, [stretch])
            job = jobs[0, 0]
            marks_size = size // block.width if block.presence else 0
            job["heap"], job["heap_size"] = marks_size, size
            job["presence"], job["out"] = 0 if block.presence else -1, (marks_size + size + 7) // 8 * 8
            scratch = workspace.scratch(job["out"] + spans_size)
            left = self._decode(window, block, [stretch], jobs, scratch, workspace)
            if job["heap_used"] <= size:
                break
            size = max(2 * size, int(job["heap_used"]))
        if not left:
            if not any(failed is stretch for failed, _ in window.failures[failures:]):
                spans = scratch[job["out"] :][:spans_size].view(np.int64).reshape(-1, 3)
                spans = spans if stretch.picks is None else spans[_offsets(stretch)]
                _store_spans(window, block, stretch.slot, scratch[: marks_size + job["heap_used"]], spans)
            return
        slot = stretch.slot
        with self._failures_of(window, stretch, field):
            for _, array in self._read(stretch, field):
                data, spans = arrow_values.text(array) if block.form == TEXT else arrow_values.lists(array, field)
                _store_spans(window, block, slot, data, spans)
                slot += len(array)

    def _fill_objects(self, window: Window, block: Block, bundle: list[Stretch], workspace: Workspace) -> None:
        field = block.fields[0]
        assert field.column
        for stretch in bundle:
            self._tally.add("decoder", (field.name, block.direct.refusal(stretch.group, 0)), 1)
            slot = stretch.slot
            with self._failures_of(window, stretch, field):
                for _, array in self._read(stretch, field):
                    array = array if array.type == field.column.type else cast(array, field.column.type)
                    window.arena.count(array.nbytes)
                    window.objects.setdefault(field, {})[slot] = array
                    slot += len(array)

    def _heap_size(self, block: Block, stretch: Stretch) -> int:
        """Room for a stretch's values: enough for a whole chunk, and a guess for a part of one."""
        chunk = block.direct.chunks[stretch.group, 0]
        size = int(chunk["values"]) * block.width if block.form == LIST else int(chunk["raw_size"])
        share = (stretch.stop - stretch.start) / int(self._index.rows[stretch.group])
        return min(size, int(size * share * 1.1) + 4096)

    def _jobs(self, block: Block, bundle: Sequence[Stretch]) -> Array:
        groups, starts, stops = np.array([(stretch.group, stretch.start, stretch.stop) for stretch in bundle]).T
        return block.direct.jobs(groups, starts, stops, self._bookmarks)

    def _decode(
        self, window: Window, block: Block, bundle: Sequence[Stretch], jobs: Array, target: Array, workspace: Workspace
    ) -> list[tuple[int, int]]:
        """Run the [stretches, fields] jobs that the direct decoder can take, and return the others."""
        possible = block.direct.possible[[stretch.group for stretch in bundle]]
        reasons = {
            (row, column): block.direct.refusal(bundle[row].group, column)
            for row, column in np.argwhere(~possible).tolist()
        }
        left = list(reasons)
        with ExitStack() as opened:
            handles = {}
            for row, stretch in enumerate(bundle):
                number = int(self._index.file[stretch.group])
                if number not in handles and possible[row].any():
                    try:
                        file = self._index.files[number]
                        handles[number] = opened.enter_context(closing(file.store.open(file)))
                    except (OSError, DataError) as error:
                        window.failures.append((stretch, error))
                        possible[row] = False
            chosen = jobs[possible]
            problems = workspace.decoder.run(chosen, target, handles, self._bookmarks)
        jobs["heap_used"][possible] = chosen["heap_used"]
        decoded = possible.sum(axis=0).tolist()
        for number, problem in problems.items():
            row, column = np.argwhere(possible)[number].tolist()
            decoded[column] -= 1
            if isinstance(problem, Unsupported):
                reasons[row, column] = str(problem)
            if isinstance(problem, Unsupported | NeedsRoom):
                left.append((row, column))
            else:
                window.failures.append(
                    (bundle[row], self._index.error(bundle[row].group, block.fields[column].name, str(problem)))
                )
        for field, count in zip(block.fields, decoded, strict=True):
            self._tally.add("decoder", (field.name, None), count)
        for (_, column), reason in reasons.items():
            self._tally.add("decoder", (block.fields[column].name, reason), 1)
        self._tally.add("bytes", "read", workspace.decoder.take_bytes_read())
        return left

    def _read(self, stretch: Stretch, field: Field) -> Iterator[tuple[Array | slice, pa.Array]]:
        """The picked rows through PyArrow, in arrays, each with its rows' offsets in the stretch."""
        if field.column is None:
            first = self._index.first_row[stretch.group]
            arrays = iter([pa.array(np.arange(first + stretch.start, first + stretch.stop))])
        else:
            arrays = self._reader.read(stretch.group, field.column, stretch.start, stretch.stop)
        done, offsets = 0, None if stretch.picks is None else _offsets(stretch)
        for array in arrays:
            start, done = done, done + len(array)
            places: Array | slice = slice(start, done)
            if offsets is not None:
                places = offsets[np.searchsorted(offsets, start) : np.searchsorted(offsets, done)]
                array = array.take(places - start)
            if len(array):
                yield places, field.prepare(array) if field.prepare else array

    @contextmanager
    def _failures_of(self, window: Window, stretch: Stretch, field: Field) -> Iterator[None]:
        try:
            yield
        except (DataError, pa.ArrowException) as error:
            failure = self._index.error(stretch.group, field.name, str(error))
            failure.__cause__ = error.__cause__
            window.failures.append((stretch, failure))


def _offsets(stretch: Stretch) -> Array:
    return np.arange(stretch.rows) if stretch.picks is None else stretch.picks - stretch.start


def _store_spans(window: Window, block: Block, slot: int, data: Array, spans: Array) -> None:
    """Copy into the window the rows that `spans` find in `data`."""
    arena, start = window.arena, int(window.blocks[block.number]) + slot * SPAN_BYTES
    values = int(np.maximum(spans[:, 1], 0).sum())
    if values * (block.width + block.presence) < len(data):
        heap, marks = arena.claim(values * block.width), arena.claim(values) if block.presence else -1
        data = data if data.flags.writeable else data.copy()
        kernels.copy_lists(arena.bytes, start, heap, marks, data, np.ascontiguousarray(spans), block.width)
        return
    # All of it is needed, or rows share their bytes, as those from a dictionary do.
    heap = arena.claim(len(data))
    arena.bytes[heap : heap + len(data)] = data
    stored = arena.bytes[start : start + len(spans) * SPAN_BYTES].view(np.int64).reshape(-1, 3)
    np.add(spans, [heap, 0, heap if block.presence else 0], out=stored)
