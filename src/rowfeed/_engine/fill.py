"""Fills a lane's windows with the rows of a source."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise, zip_longest

import numpy as np

from rowfeed import _core
from rowfeed._arrays import Array
from rowfeed._engine.forecast import DecodeCall, Forecast
from rowfeed._engine.ranges import Contents, RowRange
from rowfeed._engine.source import Source
from rowfeed._engine.workspace import Workspace
from rowfeed._errors import DataError
from rowfeed._parquet.direct import core_file, raise_if_final
from rowfeed._runtime.threads import TaskGroup

# Passing over this much costs about as much as a range of its own does.
_MOST_GAP_BYTES = 256 << 10
# Ranges are joined only if there are this many. Fewer cost little, and while they stay apart a failure hits only one.
_MANY_RANGES = 64


class Filler:
    """Fills one lane's windows, one after the other."""

    def __init__(self, source: Source, workspace: Workspace, cache_bytes: int) -> None:
        self._source, self._workspace, self._tally = source, workspace, workspace.tally
        self._blocks, self._fields = source.program.blocks, source.program.fields
        self._bookmarks, self._fallback = _core.Bookmarks(source.table, cache_bytes), source.fallback(workspace.cursors)
        # Megatron's files are no columns.
        self._names = tuple(field.name for field in self._fields) if source.leaves else ()
        self._forecast = None
        if source.leaves and not source.is_local:
            self._forecast = Forecast(
                source.leaves, source.stored_rows, self._blocks, self._bookmarks, workspace.prefetcher
            )
        band_bytes = max((block.stride + block.marks_stride for block in self._blocks if not block.is_list), default=1)
        self._most_rows = max(1, workspace.scratch_bytes // band_bytes)
        self._most_gap_rows = _MOST_GAP_BYTES / source.window_row_bytes

    @property
    def held(self) -> int:
        """The bytes that it keeps from one window to the next."""
        return self._bookmarks.held

    def start(
        self,
        contents: Contents,
        ranges: Sequence[RowRange],
        arena: _core.Arena,
        blocks: Sequence[int],
        tasks: TaskGroup,
    ) -> _core.Fill:
        """Add the tasks that decode some of a window's ranges. They raise `Full` to ask for a smaller window."""
        forecast, file_of = self._forecast, self._source.file_of
        joined, ranges = _joined(ranges, self._most_gap_rows), list[RowRange]()
        for whole in joined:
            most_rows = min(self._most_rows, forecast.most_rows(whole.group)) if forecast else self._most_rows
            ranges += whole.split(most_rows)
        self._fallback.keep_only({each.group for each in ranges if each.start})
        self._tally.add("decoder", (self._names, None), len(ranges))
        files = {id(file): file for file in map(file_of, dict.fromkeys(each.group for each in ranges))}
        numbers = {key: number for number, key in enumerate(files)}
        fill = _core.Fill(
            self._bookmarks,
            self._workspace.decoders,
            arena,
            blocks,
            ranges,
            [numbers[id(file_of(each.group))] for each in ranges],
            [core_file(file) for file in files.values()],
            partial(self._read_left_chunk, contents, ranges, arena, blocks),
        )
        if forecast:
            for calls in forecast.calls(ranges, self._workspace.threads):
                tasks.add(partial(self._follow, fill, ranges, deque(calls), tasks), after=calls[0].ticket.arrived)
        else:
            tasks.add(fill)
        return fill

    def note_done(self, fill: _core.Fill) -> None:
        self._tally.add("seconds", "decode", fill.seconds)
        self._tally.add("bytes", "read", fill.bytes_read)
        size, group, field = fill.largest_page
        if size > self._workspace.largest_page[0]:
            self._workspace.largest_page = size, f"column {self._names[field]!r} of {self._source.file_of(group)}"

    def close(self) -> None:
        self._fallback.keep_only(())

    def _follow(self, fill: _core.Fill, ranges: Sequence[RowRange], calls: deque[DecodeCall], tasks: TaskGroup) -> None:
        """Decode what has arrived of remote files, and give the thread back until the next bytes have."""
        assert self._forecast
        try:
            call = calls.popleft()
            with call.ticket.in_use():
                for number, block in call.work:
                    fill.decode_now(number, block)
            self._forecast.learn([ranges[number] for number, _ in call.work], call.ticket.reads)
        except BaseException:
            self._workspace.prefetcher.release(call.ticket for call in calls)
            raise
        if calls:
            tasks.add(partial(self._follow, fill, ranges, calls, tasks), after=calls[0].ticket.arrived)

    def _read_left_chunk(
        self,
        contents: Contents,
        ranges: Sequence[RowRange],
        arena: _core.Arena,
        blocks: Sequence[int],
        number: int,
        field_number: int,
        problem: _core.Problem,
        message: str,
    ) -> tuple[Array, Array] | None:
        """Give the fallback a chunk that the direct decoder has left, or else note its failure."""
        rows, field, leaves = ranges[number], self._fields[field_number], self._source.leaves
        block = self._source.program.block_of[field]
        try:
            if leaves:
                self._tally.add("decoder", ((field.name,), None), -1)
                with leaves.index.naming(rows.group, field.name):
                    raise_if_final(problem, message, self._source.file_of(rows.group))
                self._tally.add("decoder", ((field.name,), message or leaves.refusal(rows.group, field_number)), 1)
            else:
                self._tally.add("bytes", "read", rows.rows * field.width)
            return self._fallback.read(rows, block, field, arena, blocks[block.number])
        except (DataError, OSError) as error:
            contents.note_failure(rows, error)
            return None


def _joined(ranges: Sequence[RowRange], most_gap_rows: float) -> Iterator[RowRange]:
    """Make one range of those that lie close, as stripes do. The fallback runs Python for each range of each column."""
    # The stripes of several parts alternate, and are read in one sweep only if they stay apart.
    places = ((each.group, each.start) for each in ranges)
    if len(ranges) < _MANY_RANGES or any(following < each for each, following in pairwise(places)):
        yield from ranges
        return
    first = 0
    for stop, (each, following) in enumerate(zip_longest(ranges, ranges[1:]), 1):
        is_near = following and following.group == each.group and 0 <= following.start - each.stop <= most_gap_rows
        if is_near and following.slot == each.slot + each.rows:
            continue
        near, first = ranges[first:stop], stop
        if len(near) == 1:
            yield each
        else:
            yield RowRange.of_runs(each.group, np.concatenate([part.runs for part in near]), near[0].slot)
