"""Says which of a source's rows a lane gives, in an epoch of a mix.

Each source runs through its rows in cycles of its own, without regard to epochs. An epoch takes the
source's next `quota` places, and its lanes draw them. Put the draws in order of time: every lane's first
row, then every lane's second, and so on. What all ranks have given after any step is a start of that order.

The first draws in that order finish the current cycle, the next ones make up the following cycle, and
so on. Each cycle is cut among the lanes by how many of its draws they make. So all lanes finish a
cycle together, and no row comes again before its source is used up. After a resize, what is left of
a cycle is joined and cut again, as in a plain epoch.

An epoch uses up exactly its quota, so the next one starts from its number alone, whatever resizes
there were. For that, the row at which an epoch ends must not depend on the lanes: the set of row groups
in which it lies is shuffled as for one lane. All other sets are cut first, and decoded only once.

Saved states stand for this order: any change to it needs a new state version.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from weakref import WeakValueDictionary

import numpy as np

from rowfeed._order import hashing
from rowfeed._order.interleaving import Integers, Interleaving, quotas
from rowfeed._order.lanes import Cut, Range, cut_sizes, within
from rowfeed._order.plan import EpochPlan
from rowfeed._order.windows import Counts, EpochOrder, Part


class MixEpoch:
    """What is left of an epoch, from its plan's position. No seed means no shuffle."""

    def __init__(
        self, group_rows: Sequence[Counts], weights: Sequence[int], seed: int | None, window_rows: int, plan: EpochPlan
    ) -> None:
        epoch = plan.position.epoch
        firsts, lasts = quotas(weights, epoch * plan.rows), quotas(weights, (epoch + 1) * plan.rows)
        left = [last - first for first, last in zip(firsts, lasts, strict=True)]
        bases = list(accumulate(left, initial=0))
        draws: list[list[_Draws]] = [[] for _ in weights]
        for cut, rows in zip(plan.cuts, cut_sizes(plan.rows, plan.cuts), strict=True):
            self.interleaving = Interleaving([cut.lane_size(rows, lane) for lane in range(cut.lanes)], left, epoch)
            now, end = (_taken(self.interleaving, cut, rows, steps) for steps in (cut.steps, cut.total_steps(rows)))
            for source, its_draws in enumerate(draws):
                made, planned = self.interleaving.drawn(source, now), self.interleaving.drawn(source, end)
                its_draws.append(_Draws(self.interleaving, source, lasts[source] - left[source], made, planned))
                left[source] -= int(made.sum())
        seeds = [None if seed is None else hashing.key(hashing.SOURCE, seed, source) for source in range(len(weights))]
        self._sources = [
            _SourceOrder(group_rows[s], seeds[s], window_rows, (firsts[s], lasts[s]), bases[s], draws[s])
            for s in range(len(weights))
        ]

    def parts(self, source: int, lane: int) -> Iterator[Part]:
        """The rows of a source that a lane has yet to give."""
        return self._sources[source].parts(lane)


@dataclass(frozen=True)
class _Draws:
    """One source's draws under one cut. Draws are numbered in order of time, from the first epoch on."""

    interleaving: Interleaving
    source: int
    first: int
    made: Integers  # [lanes]: by the plan's position
    planned: Integers  # [lanes]: by the cut's last step

    def before(self, draw: int) -> Integers:
        """[lanes]: how many each makes before this draw."""
        count, sizes = max(draw - self.first, 0), self.interleaving.sizes
        if len(sizes) == 1:
            return np.array([count], sizes.dtype)
        return self._by(bisect_left(range(int(sizes.sum())), count, key=lambda time: self._by(time).sum()))

    def number(self, lane: int, index: int) -> int:
        """The number of a lane's own draw `index`."""
        lanes, size = len(self.interleaving.sizes), self.interleaving.sizes[lane]
        if lanes == 1:
            return self.first + index
        row = bisect_right(range(size), index, key=lambda row: self.interleaving.drawn(self.source, row + 1, lane))
        return self.first + int(self._by(row * lanes + lane).sum())

    def _by(self, time: int) -> Integers:
        """[lanes]: each one's draws, when all lanes together have given `time` rows."""
        rounds, ahead = divmod(time, len(self.interleaving.sizes))
        rows = np.full_like(self.interleaving.sizes, rounds)
        rows[:ahead] += 1
        drawn: Integers = self.interleaving.drawn(self.source, rows)
        return drawn


@dataclass(frozen=True)
class _CycleShare:
    """What one epoch has of one cycle."""

    order: EpochOrder
    lane_edges: list[int]
    places: list[Range]  # that the last cut found
    to_come: list[Range]  # for each lane, among those places


class _SourceOrder:
    def __init__(
        self, group_rows: Counts, seed: int | None, window_rows: int, quota: Range, base: int, draws: list[_Draws]
    ) -> None:
        self._group_rows, self._seed, self._window_rows = group_rows, seed, window_rows
        self._rows, self._quota, self._base, self._draws = int(group_rows.sum()), quota, base, draws
        # Shared by this rank's lanes, while any of them is in that cycle.
        self._shares: WeakValueDictionary[int, _CycleShare] = WeakValueDictionary()

    def parts(self, lane: int) -> Iterator[Part]:
        draws = self._draws[-1]
        index = int(draws.made[lane])
        while index < draws.planned[lane]:
            number = draws.number(lane, index) // self._rows
            share = self._shares.get(number) or self._shares.setdefault(number, self._share(number))
            # Places key the random numbers of transforms, so no two rows of an epoch may share one.
            shift = self._base + number * self._rows - self._quota[0]
            for part in share.order.parts(within(share.places, [share.to_come[lane]]), share.lane_edges):
                index += part.rows
                yield replace(part, first_place=part.first_place + shift)

    def _share(self, number: int) -> _CycleShare:
        order, origin = EpochOrder(self._group_rows, self._seed, number, self._window_rows), number * self._rows
        low, high = max(self._quota[0], origin), min(self._quota[1], origin + self._rows)
        places, left, lane_edges = [(low - origin, high - origin)], [(0, high - low)], list[int]()
        for draws in self._draws:
            if draws is not self._draws[-1] and draws.first + draws.made.sum() <= low:
                continue
            places, start, stop = within(places, left), draws.before(low), draws.before(high)
            ends = np.cumsum(stop - start)
            starts = ends - (stop - np.maximum(draws.made, start))
            lane_edges = lane_edges or self._lane_edges(order, low - origin, (low - origin + ends).tolist())
            left = list(zip(starts.tolist(), ends.tolist(), strict=True))
        dropped = np.maximum(stop - self._draws[-1].planned, 0)
        return _CycleShare(
            order, lane_edges, places, list(zip(starts.tolist(), (ends - dropped).tolist(), strict=True))
        )

    def _lane_edges(self, order: EpochOrder, start: int, lane_ends: list[int]) -> list[int]:
        """Where windows may not cross. The sets in which the epoch starts or ends are kept whole."""
        stop = lane_ends[-1]
        if self._seed is None or stop - start == self._rows:
            return sorted({start, *lane_ends})
        sets = [0, *(end for _, end in order.sets(0, self._rows))]
        outer = sets[bisect_right(sets, start) - 1], sets[bisect_left(sets, stop)]
        low, high = sets[bisect_left(sets, start)], sets[bisect_right(sets, stop) - 1]
        return sorted({*outer, low, high, *(end for end in lane_ends if low < end < high)})


def _taken(interleaving: Interleaving, cut: Cut, rows: int, steps: int) -> Integers:
    return np.array([cut.taken(rows, lane, steps) for lane in range(cut.lanes)], interleaving.sizes.dtype)
