"""Keeps one lane supplied with one source's decoded rows: one window is served while the next is filled."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from rowfeed._core import Arena, Fill, Full, Shuffle
from rowfeed._engine.fill import Filler
from rowfeed._engine.source import Source
from rowfeed._engine.window import PICKED_ROW_BYTES, DecodedRows, Window
from rowfeed._engine.workspace import Workspace
from rowfeed._order.windows import Part
from rowfeed._runtime.threads import TaskGroup, ThreadPool

_WINDOWS = 2
# An arena is this many times as large as its rows are expected to be, until one overflows.
_FIRST_SLACK = 2
# Small parts are filled together up to this size, since each fill has a fixed cost.
_WORTH_FILLING = 32 << 20
# But each part is planned in Python, and tiny ones would delay the first batch. So the first fills take few.
_MOST_PARTS = 64


class Segment(NamedTuple):
    """Positions `start` to `stop` of a window's order."""

    window: DecodedRows
    start: int
    stop: int


class LaneBuffer:
    """Only the consumer's thread calls it. `batch` is the most rows that a step takes from it, or usually does.

    `source_of` gives the source, as it was before it gained files or as it is.
    """

    def __init__(
        self,
        source_of: Callable[[bool], Source],
        workspace: Workspace,
        pool: ThreadPool,
        window_bytes: int,
        cache_bytes: int,
        batch: int,
    ) -> None:
        source, self._reads_earlier = source_of(False), False
        self._source_of, self._workspace, self._cache_bytes = source_of, workspace, cache_bytes
        self._filler = Filler(source, workspace, cache_bytes)
        self._pool, self._tally = pool, workspace.tally
        self._window_bytes, self._row_bytes, self._batch = window_bytes, source.window_row_bytes, batch
        self._most_rows = self._expected_rows = max(batch, int(window_bytes / self._row_bytes))
        self._slack, self._most_windows, self._most_parts = _FIRST_SLACK, _WINDOWS, 1
        # For each epoch: the parts that were looked at or put back, and the rest.
        self._epochs: deque[tuple[deque[Part], Iterator[Part]]] = deque()
        self._filling: Window | None = None
        self.filled: TaskGroup | None = None
        self._work: list[Shuffle | Fill] = []  # of that window
        self._ready: deque[Window] = deque()
        self._served = 0  # of the first ready window
        self.available = 0
        self._arenas: list[Arena] = []
        self._idle: list[Arena] = []
        self.held = 0
        # The most that a window has taken beyond the budget, for no more rows than one batch.
        self.floor = 0

    @property
    def drained(self) -> bool:
        """Whether all parts that it was given are filled."""
        return not self._epochs

    def add_epoch(self, parts: Iterator[Part]) -> None:
        self._epochs.append((deque(), parts))

    def advance(self, starving: bool = False) -> None:
        """Take in a window that has been filled, and start the next if there is room."""
        if self._filling and self.filled:
            if not self.filled.done:
                return
            window, filled, self._filling, self.filled = self._filling, self.filled, None, None
            self._take_in(window, filled)
        has_room = self._idle or len(self._arenas) < self._most_windows or starving
        # With no room, all that is left to do is to find out whether there is another part.
        if not has_room and self._epochs and self._epochs[0][0]:
            return
        while self._epochs and not self._next_part():
            self._epochs.popleft()
        if self._epochs and has_room:
            parts = self._next_parts()
            if parts[0].is_earlier != self._reads_earlier:
                self._filler.close()
                self._reads_earlier = parts[0].is_earlier
                self._filler = Filler(self._source_of(self._reads_earlier), self._workspace, self._cache_bytes)
            self._filling = Window(parts, self._arena_for(parts))
            self.filled = TaskGroup(self._pool)
            self.filled.add(partial(self._plan, self._filling, self.filled, self._workspace.expect_plan()))

    def take(self, rows: int, segments: list[Segment]) -> list[Window]:
        """Add the next rows to `segments`, and return the windows that this uses up."""
        used_up = []
        self.available -= rows
        while rows:
            window, start = self._ready[0], self._served
            self._served = min(start + rows, window.rows)
            segments.append(Segment(window, start, self._served))
            rows -= self._served - start
            if self._served == window.rows:
                used_up.append(self._ready.popleft())
                self._served = 0
        return used_up

    def release(self, window: Window) -> None:
        """Take back a window that nothing will read again."""
        if len(self._arenas) > self._most_windows:
            self._arenas.remove(window.arena)
            self._count()
        else:
            window.arena.reset()
            self._idle.append(window.arena)

    def close(self) -> None:
        self._filler.close()
        self._work = []

    def _plan(self, window: Window, tasks: TaskGroup, when_done: Callable[[], None]) -> None:
        """Add the tasks that fill a window. Runs on a worker thread."""
        source = self._source_of(window.is_earlier)
        planned, shuffles = self._tally.time("shuffle", window.arrange, source.group_rows)
        contents = self._tally.time("decode", source.contents, planned)
        window.hold(contents, source.program.strides)
        for shuffle in shuffles:
            tasks.add(shuffle)
        self._work = [*shuffles, self._filler.start(contents, contents.ranges, window.arena, window.blocks, tasks)]
        when_done()

    def _take_in(self, window: Window, filled: TaskGroup) -> None:
        while self._work:
            work = self._work.pop()
            if isinstance(work, Fill):
                self._filler.note_done(work)
            else:
                self._tally.add("seconds", "shuffle", work.seconds)
        try:
            filled.check()
        except Full:
            self._try_smaller(window)
        else:
            self._ready.append(window)
            self.available += window.rows
            if self._most_windows == 1:
                self.floor = max(self.floor, window.arena.used)
            if window.arena.used * self._most_rows < self._window_bytes // 4 * window.rows:
                # The rows that were larger than expected have passed.
                self._most_rows = min(2 * self._most_rows, self._expected_rows)
        self._count()

    def _count(self) -> None:
        self.held = sum([arena.held for arena in self._arenas]) + self._filler.held

    def _next_part(self) -> Part | None:
        seen, rest = self._epochs[0]
        if not seen and (part := next(rest, None)):
            seen.append(part)
        return seen[0] if seen else None

    def _next_parts(self) -> list[Part]:
        """Choose at least a batch of rows, so that a batch never needs a third window."""
        seen, parts, rows = self._epochs[0][0], list[Part](), 0
        worth_filling = min(self._most_rows * 3 // 4, _WORTH_FILLING / self._row_bytes)
        while part := self._next_part():
            if rows >= self._batch and (rows + part.rows > worth_filling or len(parts) >= self._most_parts):
                break
            if parts and part.is_earlier != parts[0].is_earlier:
                break
            seen.popleft()
            most = self._most_rows
            if part.key is not None and (part.rows < part.window_rows or rows + part.rows > most):
                most = max(self._batch, int(most * self._row_bytes / (self._row_bytes + PICKED_ROW_BYTES)))
            if rows + part.rows > most:
                # Fill it in rounds of equal size.
                rounds = -(-part.rows // most)
                size = max(-(-part.rows // rounds), self._batch - rows)
                part, rest = part.split(max(1, min(size, most - rows)))
                if rest.rows > 0:
                    seen.appendleft(rest)
            parts.append(part)
            rows += part.rows
        self._most_parts = min(2 * self._most_parts, _MOST_PARTS)
        return parts

    def _try_smaller(self, window: Window) -> None:
        """The footers understated these rows. Give them more room, or fill fewer at a time."""
        if window.arena.capacity < self._window_bytes:
            self._slack *= 4
        elif window.rows > self._batch:
            self._most_rows = max(self._batch, window.rows // 2)
        else:
            # One batch is more than the budget. That is the floor, so nothing is read ahead beside it.
            self._window_bytes, self._most_windows = max(2 * window.arena.capacity, 1 << 12), 1
        self._epochs[0][0].extendleft(reversed(window.parts))
        # It has touched pages that the next try may not need.
        self._arenas.remove(window.arena)

    def _arena_for(self, parts: list[Part]) -> Arena:
        is_picked = any(part.key is not None and part.rows < part.window_rows for part in parts)
        row_bytes = self._row_bytes + PICKED_ROW_BYTES if is_picked else self._row_bytes
        size = sum(part.rows for part in parts) * row_bytes
        wanted = min(self._window_bytes, int(size + (1 << 16)) * self._slack)
        if self._idle:
            arena = self._idle.pop()
            # A slightly smaller arena will do, unless a window has overflowed before.
            enough = wanted if self._slack > _FIRST_SLACK else wanted * 3 // 4
            if arena.capacity >= enough:
                return arena
            self._arenas.remove(arena)
        arena = Arena(wanted)
        self._arenas.append(arena)
        return arena
