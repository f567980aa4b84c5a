"""Divides an epoch into *pools*: the rows that are sorted by length together.

A pool is consecutive places of the order that a single lane would have, so no world size changes it. Where windows
are shuffled, it is one window. In a mix, a pool also ends wherever a source is used up, or a row would be sorted next
to itself. The pools between two such ends are a *round*, in which no row comes twice.

Saved states stand for these pools: any change to them needs a new state version.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rowfeed import _core
from rowfeed._arrays import NOTHING, Array, edges_of, numbers_in
from rowfeed._order.full import FullEpoch
from rowfeed._order.interleaving import Interleaving
from rowfeed._order.lane_order import LaneOrder, Ordering
from rowfeed._order.length_classes import Histogram, LengthIndex
from rowfeed._order.plan import EpochPlan, Share
from rowfeed._order.position import Position
from rowfeed._order.windows import Counts, Part
from rowfeed._runtime.caching import Recent

ONE_LANE = Share.of(0, 1, None, 1, "pad")
# A full shuffle has no windows, and needs no memory for a pool's rows.
_FULL_POOL_ROWS = 1 << 18
# Each round is planned in Python.
_MOST_ROUNDS = 1 << 16


class PoolRows(NamedTuple):
    """A pool's rows, source by source."""

    sources: Array
    samples: Counts  # each one's number in its source
    classes: Array


class Pools:
    """The pools of the epoch that starts at `position`. `index_of` takes a source and `is_earlier`."""

    def __init__(
        self, ordering: Ordering, position: Position, is_full: bool, index_of: Callable[[int, bool], LengthIndex]
    ) -> None:
        proportions, plan = ordering.proportions, EpochPlan(ordering.proportions.rows, ONE_LANE, position)
        self.seed, self._index_of, self._quotas = ordering.seed, index_of, proportions.quotas(position)
        self.source_count = len(self._quotas)
        interleaving = Interleaving([plan.rows], [quota.total for quota in self._quotas], position.epoch)
        weights, ends = proportions.weights, self._round_ends(interleaving, proportions.source_rows)
        self._full = FullEpoch(proportions, ordering.seed or 0, plan) if is_full else None
        parts_by_source = [] if is_full else LaneOrder(ordering, plan).parts_by_source()
        self._streams = [_WindowStream(parts, ordering, source) for source, parts in enumerate(parts_by_source)]
        if weights is None and ordering.seed is not None and not is_full:
            self.edges = np.array(self._streams[0].edges)
        else:
            # Each source has windows of its own, and the one with the most weight fills them.
            size = ordering.window_rows * sum(weights) // max(weights) if weights else ordering.window_rows
            self.edges = _divided(ends, _FULL_POOL_ROWS if is_full else size)
        self.rounds = np.searchsorted(self.edges, ends)  # [rounds + 1], among the pools
        places = self.edges.astype(interleaving.sizes.dtype)
        # [sources, pools + 1]
        self.drawn = np.array([interleaving.drawn(source, places, 0) for source in range(self.source_count)], np.int64)
        # A mix's earlier rows are among its present ones.
        indexes = [index_of(source, not weights and self.is_earlier(source, 0)) for source in range(self.source_count)]
        self.longest = np.max([index.longest for index in indexes], axis=0)
        self.histograms = [Histogram.of(self.rows(pool).classes) for pool in range(len(self.edges) - 1)]

    def is_earlier(self, source: int, pool: int) -> bool:
        """Whether a pool has the rows that a source had before it gained files."""
        quota = self._quotas[source]
        return bool(quota.cycle.files) and quota.first + self.drawn.item(source, pool) < quota.cycle.stop

    def rows(self, pool: int) -> PoolRows:
        counts = self.drawn[:, pool + 1] - self.drawn[:, pool]
        samples = {source: self._samples(source, pool) for source in np.flatnonzero(counts).tolist()}
        classes = [
            self._index_of(source, self.is_earlier(source, pool)).classes[each] for source, each in samples.items()
        ]
        sources = np.repeat(np.arange(self.source_count, dtype=np.min_scalar_type(self.source_count)), counts)
        return PoolRows(sources, np.concatenate([*samples.values()], dtype=np.int64), np.concatenate(classes))

    def _samples(self, source: int, pool: int) -> Array:
        if not self._full:
            return self._streams[source].samples(*self.drawn[source, pool : pool + 2].tolist())
        (draws,) = self._full.draws_among(source, self.edges[pool : pool + 1], np.diff(self.edges[pool : pool + 2]))
        return np.frombuffer(draws.rows().evaluate(), np.int32)

    def _round_ends(self, interleaving: Interleaving, source_rows: Iterable[int]) -> Counts:
        """Return 0, the places at which some source begins a cycle, and the epoch's rows."""
        rows = int(interleaving.sizes[0])
        firsts = [
            range(quota.cycle.stop - quota.first, quota.total, max(size, 1))
            for quota, size in zip(self._quotas, source_rows, strict=True)
        ]
        if (count := sum(map(len, firsts))) > _MOST_ROUNDS:
            raise ValueError(
                f"An epoch of this Mix uses up its sources {count:,} times, beyond the limit of {_MOST_ROUNDS:,} for "
                "ByLength. Lower its rows=, or the weights of its small sources."
            )
        ends = [np.array([0, rows])]
        for source, draws in enumerate(firsts):
            # Bisect for the last place before which the source has made no more than these draws.
            wanted = np.array(draws, interleaving.sizes.dtype)
            places = np.zeros_like(wanted)
            for bit in reversed(range(rows.bit_length() if draws else 0)):
                further = np.minimum(places + (1 << bit), rows)
                places = np.where(interleaving.drawn(source, further, 0) <= wanted, further, places)
            ends.append(places.astype(np.int64))
        return np.unique(np.concatenate(ends))


class _WindowStream:
    """The samples that one lane draws from a source in an epoch."""

    def __init__(self, parts: Iterable[Part], ordering: Ordering, source: int) -> None:
        self._parts, earlier = list(parts), ordering.earlier.get(source, NOTHING)
        self.edges: list[int] = edges_of(np.array([part.rows for part in self._parts], np.int64)).tolist()
        self._group_edges = {False: edges_of(ordering.group_rows[source]), True: edges_of(earlier)}
        self._shuffled = Recent[int, Counts](3)

    def samples(self, start: int, stop: int) -> Counts:
        """Return the samples of draws `start` to `stop`. Their order is repeatable, but need not be the draws'."""
        found = []
        for number in range(bisect_right(self.edges, start) - 1, bisect_right(self.edges, stop - 1)):
            part, before = self._parts[number], self.edges[number]
            low, high = part.start + max(start - before, 0), part.start + min(stop - before, part.rows)
            if part.key is None or high - low == part.window_rows:
                found.append(self._stored(part)[low:high])
            else:
                found.append(self._shuffled.get(number, self._served, part, part.key)[low:high])
        return np.concatenate(found)

    def _stored(self, part: Part) -> Counts:
        groups, starts, stops = np.array(part.pieces).T
        return numbers_in(self._group_edges[part.is_earlier][groups] + starts, stops - starts)

    def _served(self, part: Part, key: int) -> Counts:
        return self._stored(part)[shuffled(part.window_rows, key)]


def shuffled(count: int, key: int) -> Array:
    """Return the numbers below `count` in the order of a window's shuffle."""
    order = np.empty(count, np.int32)
    _core.Shuffle(order, 0, key).run()
    return order


def _divided(ends: Counts, most: int) -> Counts:
    """Return the edges of equal pools of at most so many rows, between each end and the next."""
    edges = [0]
    for start, stop in pairwise(ends.tolist()):
        count = -(-(stop - start) // most)
        edges += [start + (stop - start) * (pool + 1) // count for pool in range(count)]
    return np.array(edges)
