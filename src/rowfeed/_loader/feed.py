"""Keeps one lane supplied with decoded rows: one window is served while the next is filled."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

from rowfeed._columns.rows import WindowFiller
from rowfeed._order.windows import Part
from rowfeed._runtime.buffers import Arena, Full
from rowfeed._runtime.pages import spare
from rowfeed._runtime.threads import ThreadPool
from rowfeed._windows.window import Segment, Window

# After the gathers, which the consumer may be waiting for.
_PRIORITY = 1
_WINDOWS = 2
# Small windows are filled together up to this size, since each fill has a fixed cost.
_WORTH_FILLING = 32 << 20
# But each part is planned in Python, and tiny ones would delay the first batch.
_MOST_PARTS = 64


class Feed:
    """Only the consumer's thread calls it."""

    def __init__(self, filler: WindowFiller, pool: ThreadPool, window_bytes: int, row_bytes: float, batch: int) -> None:
        self._filler, self._pool = filler, pool
        self._window_bytes, self._row_bytes, self._batch = window_bytes, row_bytes, batch
        self._most_rows = self._expected_rows = max(batch, int(window_bytes / row_bytes))
        self._slack, self._most_windows = 2, _WINDOWS
        # For each epoch: the parts that were looked at or put back, and the rest.
        self._epochs: deque[tuple[deque[Part], Iterator[Part]]] = deque()
        self._filling: Window | None = None
        self.filled: Future[None] | None = None
        self._ready: deque[Window] = deque()
        self._served = 0  # of the first ready window
        self.available = 0
        self._arenas: list[Arena] = []
        self._idle: list[Arena] = []

    @property
    def held(self) -> int:
        return sum(arena.held for arena in self._arenas)

    @property
    def drained(self) -> bool:
        """Whether all parts that it was given are filled."""
        return not self._epochs

    def add_epoch(self, parts: Iterator[Part]) -> None:
        self._epochs.append((deque(), parts))

    def advance(self, starving: bool = False) -> None:
        """Take in a window that has been filled, and start the next if there is room."""
        if self._filling and self.filled and self.filled.done():
            window, filled, self._filling, self.filled = self._filling, self.filled, None, None
            if isinstance(filled.exception(), Full):
                self._try_smaller(window)
            else:
                filled.result()
                self._ready.append(window)
                self.available += window.rows
                if window.arena.held * self._most_rows < self._window_bytes // 4 * window.rows:
                    # The rows that were larger than expected have passed.
                    self._most_rows = min(2 * self._most_rows, self._expected_rows)
        if self._filling:
            return
        while self._epochs and not self._next_part():
            self._epochs.popleft()
        if self._epochs and (self._idle or len(self._arenas) < self._most_windows or starving):
            parts = self._next_parts()
            self._filling = Window(parts, self._arena_for(sum(part.rows for part in parts)))
            self.filled = self._pool.submit_stages(self._filler.stages(self._filling), _PRIORITY)

    def take(self, rows: int, segments: list[Segment]) -> list[Window]:
        """Add the next rows to `segments`. Returns the windows that this uses up."""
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
        """Take back a window that no gather will read again."""
        window.objects.clear()
        window.arena.reset()
        self._idle.append(window.arena)

    def close(self) -> None:
        self._filler.close()
        while self._arenas:
            spare(self._arenas.pop().bytes)

    def _next_part(self) -> Part | None:
        seen, rest = self._epochs[0]
        if not seen and (part := next(rest, None)):
            seen.append(part)
        return seen[0] if seen else None

    def _next_parts(self) -> list[Part]:
        """At least a batch, so that a batch never needs a third window."""
        seen, parts, rows = self._epochs[0][0], list[Part](), 0
        worth_filling = min(self._most_rows * 3 // 4, _WORTH_FILLING / self._row_bytes)
        while part := self._next_part():
            if rows >= self._batch and (rows + part.rows > worth_filling or len(parts) >= _MOST_PARTS):
                break
            seen.popleft()
            if rows + part.rows > self._most_rows:
                # Fill it in passes of equal size.
                passes = -(-part.rows // self._most_rows)
                size = max(-(-part.rows // passes), self._batch - rows)
                part, rest = part.split(min(size, self._most_rows - rows))
                seen.appendleft(rest)
            parts.append(part)
            rows += part.rows
        return parts

    def _try_smaller(self, window: Window) -> None:
        """The footers understated these rows. Give them more room, or fill fewer at a time."""
        if window.arena.capacity < self._window_bytes:
            self._slack *= 4
        elif window.rows > self._batch:
            self._most_rows = max(self._batch, window.rows // 2)
        else:
            # One batch is more than the budget. That is the floor, so nothing is read ahead beside it.
            self._window_bytes, self._most_windows = 2 * window.arena.capacity, 1
        self._epochs[0][0].extendleft(reversed(window.parts))
        # It has touched pages that the next try may not need.
        window.objects.clear()
        self._arenas.remove(window.arena)

    def _arena_for(self, rows: int) -> Arena:
        wanted = min(self._window_bytes, int(rows * self._row_bytes + (1 << 16)) * self._slack)
        if self._idle:
            arena = self._idle.pop()
            if arena.capacity >= min(wanted, self._window_bytes if self._slack > 2 else wanted * 3 // 4):
                return arena
            self._arenas.remove(arena)
        self._arenas.append(arena := Arena(wanted))
        return arena
