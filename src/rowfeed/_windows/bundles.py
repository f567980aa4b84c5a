"""Decodes bundles into a window, each chunk by the decoder that can take it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pyarrow as pa

from rowfeed._datasets.table import ColumnReader, FileTable, cast
from rowfeed._errors import DataError
from rowfeed._kernels import rows as kernels
from rowfeed._kernels.bands import INTEGERS, MOVE_BYTES, transposer
from rowfeed._kernels.tables import SPAN_BYTES, Array, NeedsRoom, Unsupported, address_of
from rowfeed._parquet.direct import Bookmarks
from rowfeed._runtime.tally import Tally
from rowfeed._runtime.turns import end_turn
from rowfeed._windows import arrow_values
from rowfeed._windows.bands import lay_out_bands
from rowfeed._windows.dealing import Bundle, heap_size
from rowfeed._windows.fields import LIST, OBJECT, SCALAR, TEXT, Block, Field
from rowfeed._windows.window import Stretch, Window
from rowfeed._windows.workspaces import Workspace, Workspaces


class BundleDecoder:
    """For one lane. It remembers where it stopped in each chunk, so that the next window goes on there."""

    def __init__(self, table: FileTable, workspaces: Workspaces, tally: Tally) -> None:
        self._index, self._scratch_bytes, self._tally = table.index, workspaces.scratch_bytes, tally
        self._reader = ColumnReader(table, workspaces.cursors)
        self.bookmarks: Bookmarks = {}

    def keep_only(self, groups: set[int]) -> None:
        """Forget the places in all other row groups."""
        self._reader.keep_only(groups)
        if marks := self.bookmarks:
            chunks = (
                (int(self._index.file[group]), start)
                for group in groups
                for start in self._index.chunks_of(group)["start"].tolist()
            )
            self.bookmarks = {chunk: marks[chunk] for chunk in chunks if chunk in marks}

    def fill(self, window: Window, block: Block, bundles: Sequence[Bundle], workspace: Workspace) -> None:
        fill = {SCALAR: self._fill_band, OBJECT: self._fill_objects}.get(block.form, self._fill_spans)
        for bundle in bundles:
            fill(window, block, bundle, workspace)

    def _fill_band(self, window: Window, block: Block, bundle: Bundle, workspace: Workspace) -> None:
        """Decode each column by itself into scratch, then transpose them into the band."""
        width, jobs = block.width, self.jobs(block, bundle)
        (moves,), size = lay_out_bands(window, block, [bundle], jobs)
        scratch = workspace.scratch(size)
        for row, column in self._decode(window, block, bundle, jobs, scratch, workspace):
            stretch, field, job = bundle[row], block.fields[column], jobs[row, column]
            values = scratch[job["out"] :][: (stretch.stop - stretch.start) * width].view(field.dtype or np.uint8)
            with self._failures_of(window, stretch, field):
                for places, array in self._read(stretch, field):
                    values[places], marks = arrow_values.numbers(array, field)
                    if block.presence:
                        scratch[job["presence"] :][places] = marks
        picks = None
        if any(stretch.picks is not None for stretch in bundle):
            edges = np.cumsum([0, *(stretch.stop - stretch.start for stretch in bundle)])
            picks = np.concatenate([_offsets(stretch) + edge for stretch, edge in zip(bundle, edges, strict=False)])
        for number, (move, its_width) in enumerate(zip(moves, (width, 1), strict=False)):
            if picks is not None:
                kernels.compact(scratch[move["source"] :], move["stride"], move["count"], picks, INTEGERS[its_width])
            transposer(its_width).ctypes(address_of(moves) + number * MOVE_BYTES, address_of(scratch), 0, 0)

    def _fill_spans(self, window: Window, block: Block, bundle: Bundle, workspace: Workspace) -> None:
        """Lists and text go straight to the window where their size is known well enough."""
        straight, staged = list[Stretch](), list[Stretch]()
        for stretch in bundle:
            known = block.form == LIST or stretch.rows == self._index.rows[stretch.group]
            fits = stretch.picks is None and known and block.direct.possible[stretch.group, 0]
            (straight if fits else staged).append(stretch)
        if straight:
            jobs = self.jobs(block, straight)
            place_lists(window, block, straight, [heap_size(self._index, block, each) for each in straight], jobs)
            staged += [
                straight[row] for row, _ in self._decode(window, block, straight, jobs, window.arena.bytes, workspace)
            ]
        for whole in staged:
            parts = -(-heap_size(self._index, block, whole) // self._scratch_bytes)
            for stretch in whole.split(max(1, (whole.stop - whole.start) // max(parts, 1))):
                self._stage_spans(window, block, stretch, workspace)

    def _stage_spans(self, window: Window, block: Block, stretch: Stretch, workspace: Workspace) -> None:
        """Decode outside the window, then copy in only what is needed."""
        field, size = block.fields[0], heap_size(self._index, block, stretch)
        spans_size, failures = (stretch.stop - stretch.start) * SPAN_BYTES, len(window.failures)
        while True:
            jobs = self.jobs(block, [stretch])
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

    def _fill_objects(self, window: Window, block: Block, bundle: Bundle, workspace: Workspace) -> None:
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

    def jobs(self, block: Block, bundle: Sequence[Stretch]) -> Array:
        groups, starts, stops = np.array([(stretch.group, stretch.start, stretch.stop) for stretch in bundle]).T
        return block.direct.jobs(groups, starts, stops, self.bookmarks)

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
                        failure = self._index.error(stretch.group, block.fields[0].name, _unreadable(error))
                        window.failures.append((stretch, failure))
                        possible[row] = False
            chosen = jobs[possible]
            problems = workspace.decoder.run(chosen, target, handles, self.bookmarks)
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
        end_turn()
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


def place_lists(window: Window, block: Block, stretches: Sequence[Stretch], sizes: list[int], jobs: Array) -> None:
    """Give the [stretches, 1] jobs their spans in the window, and heaps of these sizes."""
    jobs, arena = jobs[:, 0], window.arena
    jobs["out"] = [int(window.blocks[block.number]) + stretch.slot * SPAN_BYTES for stretch in stretches]
    jobs["heap"], jobs["heap_size"] = [arena.claim(size) for size in sizes], sizes
    jobs["presence"] = [arena.claim(size // block.width) for size in sizes] if block.presence else -1


def _unreadable(error: Exception) -> str:
    return str(error) if isinstance(error, DataError) else f"it cannot be read: {error}. Restore the file."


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
