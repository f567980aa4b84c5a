"""Says which rows a window holds, and which of them each of its samples has.

A sample is one row, or a list of ranges of rows. A source's planner gives those ranges in the numbers of its files. A
window then holds each row that any of them has, once and in file order, and knows its samples' ranges by slots.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rowfeed import _core
from rowfeed._arrays import Array, cut_at, edges_of, int64s, numbers_in

# Runs that lie further apart are read apart, as the slices of a plain table are.
_MOST_GAP_ROWS = 1 << 18


class RowRange(NamedTuple):
    """Rows `start` to `stop` of a row group, of which the picked ones go to a window's slots from `slot` on."""

    group: int
    start: int
    stop: int
    slot: int
    picks: Array | None = None  # [runs, 2]: ascending starts and stops, as int64; None for all

    @classmethod
    def of_runs(cls, group: int, runs: Array, slot: int) -> "RowRange":
        return cls(group, runs.item(0), runs.item(-1), slot, runs if len(runs) > 1 else None)

    @classmethod
    def of_rows(cls, group: int, rows: Array, slot: int) -> "RowRange":
        return cls.of_runs(group, int64s(_core.runs_of(rows)).reshape(-1, 2), slot)

    @property
    def runs(self) -> Array:
        return np.array([[self.start, self.stop]]) if self.picks is None else self.picks

    @property
    def rows(self) -> int:
        return self.stop - self.start if self.picks is None else int(self.picks[:, 1].sum() - self.picks[:, 0].sum())

    def numbers(self) -> Array:
        """Return the number of each picked row."""
        starts, stops = self.runs.T
        return numbers_in(starts, stops - starts)

    def split(self, most: int) -> Iterator["RowRange"]:
        """Yield ranges of equal size that each cover at most `most` rows of the row group."""
        count, slot = -(-(self.stop - self.start) // most), self.slot
        if count == 1:
            yield self
            return
        for index in range(count):
            start, stop = (self.start + (self.stop - self.start) * edge // count for edge in (index, index + 1))
            part = RowRange(self.group, start, stop, slot)
            if self.picks is not None:
                # Starts and stops alternate, so a cut at an odd place lies inside a run.
                edges = self.picks.ravel()
                low, high = np.searchsorted(edges, start, "right") // 2, (np.searchsorted(edges, stop) + 1) // 2
                if low >= high:
                    continue
                runs = self.picks[low:high]
                # A view where possible, since a window counts only the picks that it was given.
                is_cut = runs.item(0) < start or runs.item(-1) > stop
                part = RowRange.of_runs(self.group, runs.clip(start, stop) if is_cut else runs, slot)
            yield part
            slot += part.rows


class Samples(NamedTuple):
    """The ranges of some samples. Each has at least one, which may be empty."""

    edges: Array  # [samples + 1], among the ranges
    ranges: Array  # [ranges, 3]: the first row or slot, the number of rows, and 1 if it begins a document
    numbers: Array  # of the samples, in the dataset


class FailedSamples(NamedTuple):
    """Samples `start` to `stop` of a window could not be read."""

    start: int
    stop: int
    error: Exception


@dataclass
class Contents:
    """What a window is to hold."""

    ranges: list[RowRange]  # in the numbers of the files, by ascending slots
    slots: int
    samples: Samples | None = None  # or each slot is one
    failures: list[FailedSamples] = field(default_factory=list)
    # For `Sliding`: each sample's slot unless they count up, how many slots before and after it a sample may show, and
    # for each spec the edges at which that stops.
    own_slots: Array | None = None
    reach: tuple[int, int] = (0, 0)
    run_edges: list[Array] = field(default_factory=list)

    @property
    def size(self) -> int:
        """The bytes of its arrays."""
        arrays = *(each.picks for each in self.ranges), *(self.samples or ()), self.own_slots, *self.run_edges
        return sum(each.nbytes for each in arrays if each is not None)

    def for_core(self, memory: Array | memoryview, blocks: Sequence[int]) -> _core.Window:
        edges, ranges, numbers = self.samples or (None, None, None)
        return _core.Window(memory, blocks, self.slots, edges, ranges, numbers, self.run_edges)

    def origin(self, slot: int) -> tuple[int, int]:
        """Return the row group and the row that a slot holds."""
        held = next(each for each in reversed(self.ranges) if each.slot <= slot)
        before = edges_of(np.diff(held.runs).ravel())
        run = int(np.searchsorted(before, slot - held.slot, "right")) - 1
        return held.group, int(held.runs[run, 0] + slot - held.slot - before[run])

    def first_slot(self, sample: int) -> int:
        if self.samples is not None:
            return int(self.samples.ranges[self.samples.edges[sample], 0])
        return sample if self.own_slots is None else self.own_slots.item(sample)

    def note_failure(self, rows: RowRange, error: Exception) -> None:
        """Give this error to each sample that needs one of these rows."""
        start, stop = rows.slot - self.reach[1], rows.slot + rows.rows + self.reach[0]
        if self.samples is not None:
            firsts, counts, _ = self.samples.ranges.T
            ranges = np.flatnonzero((firsts < stop) & (firsts + counts > start))
            hit = np.unique(np.searchsorted(self.samples.edges, ranges, "right") - 1)
        elif self.own_slots is not None:
            hit = np.flatnonzero((self.own_slots >= start) & (self.own_slots < stop))
        else:
            self.failures.append(FailedSamples(start, stop, error))
            return
        self.failures += [
            FailedSamples(low, high, error) for low, high in int64s(_core.runs_of(hit)).reshape(-1, 2).tolist()
        ]


def contents_of_samples(pieces: Sequence[Samples], group_edges: Array, most_gap: int = _MOST_GAP_ROWS) -> Contents:
    """Place the rows of samples, whose ranges are numbered over all row groups."""
    ranges = np.concatenate([each.ranges for each in pieces])
    edges = edges_of(np.concatenate([np.diff(each.edges) for each in pieces]))
    firsts, counts = ranges[ranges[:, 1] > 0, :2].T
    order = np.argsort(firsts, kind="stable")
    # Join the ranges that touch or overlap into runs. A run begins where no earlier range has reached.
    firsts, reached = firsts[order], np.maximum.accumulate((firsts + counts)[order])
    is_apart = np.append(firsts, np.iinfo(np.int64).max) > np.append(-1, reached)
    starts, stops = firsts[is_apart[:-1]], reached[is_apart[1:]]

    slots = edges_of(stops - starts)
    # Turn each range's first row into its slot. An empty range gets slot 0, and there may be no run at all.
    run = np.maximum(np.searchsorted(starts, ranges[:, 0], "right") - 1, 0)
    rows_into_run = ranges[:, 0] - np.append(starts, 0)[run]
    ranges[:, 0] = np.where(ranges[:, 1] > 0, slots[run] + rows_into_run, 0)
    samples = Samples(edges, ranges, np.concatenate([each.numbers for each in pieces]))
    return Contents(list(_row_ranges(starts, stops, group_edges, most_gap)), slots.item(-1), samples)


def _row_ranges(starts: Array, stops: Array, group_edges: Array, most_gap: int) -> Iterator[RowRange]:
    _, groups, starts, stops = cut_at(group_edges, starts, stops)
    runs, slots = np.column_stack([starts, stops]) - group_edges[groups, None], edges_of(stops - starts)
    is_far = np.diff(groups, prepend=-1) != 0
    is_far[1:] |= starts[1:] - stops[:-1] > most_gap
    firsts = np.flatnonzero(is_far).tolist()
    for first, stop in zip(firsts, [*firsts[1:], len(runs)], strict=False):
        yield RowRange.of_runs(groups.item(first), runs[first:stop], slots.item(first))
