"""Says which rows a window must hold where a table's sample needs more than one: a group's, or a row's neighbours.

Rows are counted over those that the selection has, so one that a filter or a split left out is never among them.
"""

from collections.abc import Sequence

import numpy as np

from rowfeed._arrays import Array, edges_of, numbers_in
from rowfeed._columns.program import Reach
from rowfeed._engine.ranges import Contents, RowRange, Samples, contents_of_samples
from rowfeed._tables.groups import GroupedRows
from rowfeed._tables.key_runs import run_edges
from rowfeed._tables.selection import Selection


class GroupPlanner:
    # For a sample's range and its order, and for working them out.
    sample_bytes = 96

    def __init__(self, groups: GroupedRows) -> None:
        self._groups, self.rows_per_sample = groups, groups.mean_size

    def contents(self, planned: Sequence[RowRange], most_gap: int) -> Contents:
        groups = self._groups
        numbers = np.concatenate([piece.numbers() + groups.group_starts[piece.group] for piece in planned])
        return _holding(groups.edges[numbers], groups.edges[numbers + 1], groups.selection, most_gap)


class NeighbourPlanner:
    """A window also holds the few rows beside each of its pieces. They are no samples."""

    sample_bytes = 4

    def __init__(self, selection: Selection, reaches: Sequence[Reach]) -> None:
        self._selection, self._reaches = selection, reaches
        edges = {within: run_edges(selection, within) for within in {reach.within for reach in reaches}}
        self._edges = [edges[reach.within] for reach in reaches]
        self._before, self._after = max(each.before for each in reaches), max(each.after for each in reaches)
        # Each row group brings the rows beside it, as far as its first and last run go on.
        rows = max(selection.edges.item(-1), 1)
        beside = min(self._before + self._after, 2 * rows / max(min(map(len, self._edges)) - 1, 1))
        self.rows_per_sample = 1 + beside * max(int(np.count_nonzero(selection.group_rows)) - 1, 0) / rows

    def contents(self, planned: Sequence[RowRange], most_gap: int) -> Contents:
        firsts = self._selection.edges
        starts, stops = np.concatenate(
            [self._without_small_gaps(piece.runs) + firsts[piece.group] for piece in planned]
        ).T
        lows, highs = starts, stops
        for reach, edges in zip(self._reaches, self._edges, strict=True):
            lows = np.minimum(lows, np.maximum(starts - reach.before, edges[edges.searchsorted(starts, "right") - 1]))
            highs = np.maximum(highs, np.minimum(stops + reach.after, edges[edges.searchsorted(stops)]))
        contents = _holding(lows, highs, self._selection, most_gap)
        contents.samples, contents.reach = None, (self._before, self._after)

        starts, stops = np.concatenate([held.runs + firsts[held.group] for held in contents.ranges]).T
        shifts = edges_of(stops - starts)[:-1] - starts  # from a row to its slot
        for edges in self._edges:
            first = np.asarray(np.searchsorted(edges, starts))
            counts = np.searchsorted(edges, stops, "right") - first
            slots = edges[numbers_in(first, counts)] + np.repeat(shifts, counts)
            contents.run_edges.append(np.unique(np.concatenate([[0, contents.slots], slots])))

        count = planned[-1].slot + planned[-1].rows
        extents = np.array([np.add((piece.start, piece.stop), firsts[piece.group]) for piece in planned])
        if contents.slots != count or np.any(extents[1:, 0] < extents[:-1, 1]):
            contents.own_slots = np.empty(count, np.int32)
            for piece in planned:
                runs = piece.runs + firsts[piece.group]
                slots = runs[:, 0] + shifts[starts.searchsorted(runs[:, 0], "right") - 1]
                contents.own_slots[piece.slot :][: piece.rows] = numbers_in(slots, runs[:, 1] - runs[:, 0])
        return contents

    def _without_small_gaps(self, runs: Array) -> Array:
        """Join the runs whose neighbours fill the gap between them anyway."""
        is_apart = runs[1:, 0] - runs[:-1, 1] > self._before + self._after
        return np.column_stack([runs[np.append(True, is_apart), 0], runs[np.append(is_apart, True), 1]])


def _holding(starts: Array, stops: Array, selection: Selection, most_gap: int) -> Contents:
    """Return the contents of a window whose samples are these runs of rows."""
    count = len(starts)
    ranges = np.column_stack([starts, stops - starts, np.zeros(count, np.int64)])
    return contents_of_samples([Samples(np.arange(count + 1), ranges, np.arange(count))], selection.edges, most_gap)
