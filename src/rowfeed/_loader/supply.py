"""Takes the rows of a stream's next steps from the feeds of its lanes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

from rowfeed._columns.rows import Rows
from rowfeed._loader.feed import Feed
from rowfeed._order.lanes import Cut
from rowfeed._order.plan import EpochPlan, Share
from rowfeed._runtime.buffers import BufferPool
from rowfeed._windows.window import Segment, Window

# From a source, and its share of a lane's memory.
NewFeed = Callable[[Rows, float], Feed]
UsedUp = list[tuple[Feed, Window]]


class Taken(Protocol):
    """The rows of consecutive steps. Its methods run on a worker."""

    real_rows: list[int]  # in each step, without padding
    used_up: UsedUp  # windows that can be released after these steps

    def gather(self, pool: BufferPool) -> tuple[list[Sequence[Any]], int]:
        """Each key's values in each step, and the bytes they take."""

    def only(self, step: int) -> "Taken": ...

    def first_places(self) -> list[int | None]:
        """The place in the epoch of each step's first row, or None if that is padding."""


class Supply(Protocol):
    def open(self, share: Share, new_feed: NewFeed) -> list[Feed]: ...

    def add_epoch(self, plan: EpochPlan) -> None: ...

    def take(self, plan: EpochPlan, step: int, steps: int) -> Taken | None:
        """As many of the steps from `step` on as the filled windows allow."""

    def lacking(self, plan: EpochPlan, step: int) -> Feed | None:
        """A feed that has too few rows for this step."""


class PlainSupply:
    """One source, with a feed for each lane."""

    def __init__(self, rows: Rows, seed: int | None, window_rows: int) -> None:
        self._rows, self._seed, self._window_rows = rows, seed, window_rows
        self._feeds: list[Feed] = []

    def open(self, share: Share, new_feed: NewFeed) -> list[Feed]:
        self._feeds = [new_feed(self._rows, 1) for _ in share.lanes]
        return self._feeds

    def add_epoch(self, plan: EpochPlan) -> None:
        by_lane = plan.parts(self._rows.group_rows, self._seed, self._window_rows)
        for feed, parts in zip(self._feeds, by_lane, strict=True):
            feed.add_epoch(parts)

    def take(self, plan: EpochPlan, step: int, steps: int) -> Taken | None:
        cut = plan.share.cut
        sizes = [plan.lane_rows(lane, step, step + steps) for lane in plan.share.lanes]
        for feed, rows in zip(self._feeds, sizes, strict=True):
            if sum(rows) > feed.available:
                steps = min(steps, sum(total <= feed.available for total in accumulate(rows)))
        if not steps:
            return None
        turns = list(zip(*sizes, strict=True))[:steps]
        real_rows = list(map(sum, turns))
        taken = PlainTaken(self._rows, [], step_bounds(cut, len(sizes), real_rows), real_rows, [])
        full = cut.batch
        if len(sizes) == 1:
            # One lane's steps adjoin, so they are taken at once. Only an epoch's last step has padding.
            turns, full = [(sum(real_rows),)], taken.bounds[-1]
        for turn in turns:
            for feed, count in zip(self._feeds, turn, strict=True):
                taken.used_up += [(feed, window) for window in feed.take(count, taken.segments)]
                if count < full and cut.tail == "pad":
                    taken.segments.append(Segment(None, 0, full - count))
        return taken

    def lacking(self, plan: EpochPlan, step: int) -> Feed | None:
        for lane, feed in zip(plan.share.lanes, self._feeds, strict=True):
            if feed.available < plan.lane_rows(lane, step, step + 1)[0]:
                return feed
        return None


@dataclass
class PlainTaken:
    rows: Rows
    segments: list[Segment]
    bounds: list[int]
    real_rows: list[int]
    used_up: UsedUp

    def gather(self, pool: BufferPool) -> tuple[list[Sequence[Any]], int]:
        return self.rows.gather(self.segments, self.bounds, pool)

    def only(self, step: int) -> Taken:
        low, high = self.bounds[step : step + 2]
        return PlainTaken(self.rows, rows_of(self.segments, low, high), [0, high - low], [self.real_rows[step]], [])

    def first_places(self) -> list[int | None]:
        return list(places_of(self.segments, self.bounds[:-1]))


def step_bounds(cut: Cut, lanes: int, real_rows: list[int]) -> list[int]:
    """Where each step begins among the rows of all, padding included."""
    return list(accumulate([cut.batch * lanes] * len(real_rows) if cut.tail == "pad" else real_rows, initial=0))


def rows_of(segments: Sequence[Segment], low: int, high: int) -> list[Segment]:
    """Rows `low` to `high` of the segments."""
    result = []
    for window, start, stop in segments:
        if max(low, 0) < min(high, stop - start):
            result.append(Segment(window, start + max(low, 0), min(start + high, stop)))
        low, high = low - (stop - start), high - (stop - start)
    return result


def places_of(segments: Sequence[Segment], rows: Sequence[int]) -> Iterator[int | None]:
    """The places in the epoch of these rows of the segments, which ascend."""
    remaining, passed = iter(segments), 0
    for row in rows:
        while passed <= row:
            window, start, stop = next(remaining)
            passed += stop - start
        yield window.place(stop - (passed - row)) if window else None
