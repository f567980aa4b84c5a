"""Cuts an epoch into lanes and steps, again after each resize.

An epoch's rows have places 0 to N - 1. They are cut into equal lanes, and each step takes a batch
from the front of every lane. When the lanes, the batch or the tail change, what is left of the old
lanes is joined and cut anew. So a few numbers per change say exactly which places are used up, and
ranks agree on them without a message.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
        return rows // self.lanes + (lane < rows % self.lanes)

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

    def left(self, rows: int) -> int:
        """The rows that all lanes together have not given."""
        longer = rows % self.lanes
        given_by_longer = longer * self.taken(rows, 0, self.steps)
        return rows - given_by_longer - (self.lanes - longer) * self.taken(rows, self.lanes - 1, self.steps)


def rows_left(rows: int, cuts: Sequence[Cut]) -> int:
    for cut in cuts:
        rows = cut.left(rows)
    return rows


def continued(cuts: tuple[Cut, ...], wanted: Cut) -> tuple[Cut, ...]:
    """The cuts so far, ending with the one that is to be used from here."""
    return cuts if cuts and cuts[-1].after(0) == wanted else (*cuts, wanted)


def places_to_come(rows: int, cuts: Sequence[Cut], lane: int) -> list[Range]:
    """The places that a lane of the last cut has yet to give, in order."""
    sizes = [rows]
    for cut in cuts[:-1]:
        sizes.append(cut.left(sizes[-1]))
    last, size = cuts[-1], sizes[-1]
    start = last.lane_start(size, lane)
    ranges = [(start + last.taken(size, lane, last.steps), start + last.taken(size, lane, last.total_steps(size)))]
    for cut, size in zip(reversed(cuts[:-1]), reversed(sizes[:-1]), strict=True):
        ranges = _before_cut(ranges, cut, size)
    return [(start, stop) for start, stop in ranges if start < stop]


def _before_cut(ranges: list[Range], cut: Cut, rows: int) -> list[Range]:
    """Turn ascending ranges of the rows that `cut` left into ranges of the rows that it cut."""
    result = []
    lane = passed = 0
    for start, stop in ranges:
        while start < stop:
            taken = cut.taken(rows, lane, cut.steps)
            left = cut.lane_size(rows, lane) - taken
            if start >= passed + left:
                lane, passed = lane + 1, passed + left
                continue
            end, shift = min(stop, passed + left), cut.lane_start(rows, lane) + taken - passed
            result.append((start + shift, end + shift))
            start = end
    return result
