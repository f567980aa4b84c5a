"""Cuts an epoch into lanes and steps, again after each resize.

An epoch's rows have places 0 to N - 1. They are cut into equal lanes, and each step takes a batch
from the front of every lane. When the lanes, the batch or the tail change, what is left of the old
lanes is joined and cut anew. So a few numbers per change say exactly which places are used up, and
ranks agree on them without a message.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeVar

TAILS = ("short", "drop", "pad")

Range = tuple[int, int]


@dataclass(frozen=True)
class Cut:
    """One way to cut rows, and the steps that were taken with it."""

    lanes: int
    batch: int  # rows per lane and step
    tail: str
    steps: int = 0

    def after(self, steps: int) -> "Cut":
        return replace(self, steps=steps)

    def lane_start(self, rows: int, lane: int) -> int:
        size, longer = divmod(rows, self.lanes)
        return lane * size + min(lane, longer)

    def lane_size(self, rows: int, lane: int) -> int:
        size, longer = divmod(rows, self.lanes)
        return size + 1 if lane < longer else size

    def total_steps(self, rows: int) -> int:
        if self.tail == "drop":
            return rows // (self.lanes * self.batch)
        return -(-rows // (self.lanes * self.batch))

    def leaves_a_batch_empty(self, rows: int) -> bool:
        return self.tail == "short" and rows // self.lanes < self.total_steps(rows)

    def taken(self, rows: int, lane: int, steps: int) -> int:
        """The rows that a lane has given after `steps` steps."""
        size = self.lane_size(rows, lane)
        if self.tail == "short" and steps < self.total_steps(rows):
            # A lane that would run out a step early keeps one row, so that no batch is empty.
            size -= 1
        return max(0, min(steps * self.batch, size))

    def taken_before(self, rows: int, lane: int, steps: int) -> int:
        """The rows that all lanes before this one have given after `steps` steps."""
        longer = min(rows % self.lanes, lane)
        return longer * self.taken(rows, 0, steps) + (lane - longer) * self.taken(rows, self.lanes - 1, steps)

    def left(self, rows: int) -> int:
        """The rows that all lanes together have not given."""
        return rows - self.taken_before(rows, self.lanes, self.steps)

    def ranges_left(self, rows: int) -> Iterator[Range]:
        for lane in range(self.lanes):
            yield self.lane_start(rows, lane) + self.taken(rows, lane, self.steps), self.lane_start(rows, lane + 1)


@dataclass(frozen=True)
class LengthCut:
    """One way to cut rows into batches by their lengths, and the steps that were taken with it."""

    lanes: int
    column: str  # a hash of its name
    budget: float
    max_rows: int | None
    tail: str
    steps: int = 0

    def after(self, steps: int) -> "LengthCut":
        return replace(self, steps=steps)


AnyCut = TypeVar("AnyCut", bound=Cut | LengthCut)


def continued(cuts: tuple[AnyCut, ...], wanted: AnyCut) -> tuple[AnyCut, ...]:
    """The cuts so far, ending with the one that is to be used from here."""
    return cuts if cuts and cuts[-1].after(0) == wanted else (*cuts, wanted)


def cut_sizes(rows: int, cuts: Sequence[Cut]) -> list[int]:
    """The rows that each cut divides."""
    return list(accumulate(cuts[:-1], lambda size, cut: cut.left(size), initial=rows))


def places_to_come(rows: int, cuts: Sequence[Cut], lane: int) -> list[Range]:
    """The places that a lane of the last cut has yet to give, in order."""
    *earlier, (last, size) = zip(cuts, cut_sizes(rows, cuts), strict=True)
    start = last.lane_start(size, lane)
    ranges = [(start + last.taken(size, lane, last.steps), start + last.taken(size, lane, last.total_steps(size)))]
    for cut, size in reversed(earlier):
        ranges = within(cut.ranges_left(size), ranges)
    return [(start, stop) for start, stop in ranges if start < stop]


def within(outer: Iterable[Range], inner: Iterable[Range]) -> list[Range]:
    """Lay the `outer` ranges end to end, and return what the ascending `inner` ranges select of them."""
    result, remaining = [], iter(outer)
    # `passed` is the length of the outer ranges so far, and `shift` leads from there into the latest of them.
    passed = shift = 0
    for start, stop in inner:
        while start < stop:
            while passed <= start:
                low, high = next(remaining)
                passed, shift = passed + high - low, low - passed
            result.append((start + shift, min(stop, passed) + shift))
            start = passed
    return result
