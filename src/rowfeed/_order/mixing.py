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

A change of the mix cuts a stage of the epoch short, and its lanes leave gaps in each source's cycle. The
position keeps such a stage, and its arithmetic is done again to find the gaps. Later draws take them first,
within the windows that the stage had. Once an epoch starts beyond all gaps, the stage is forgotten.

Saved states stand for this order: any change to it needs a new state version.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from weakref import WeakValueDictionary

import numpy as np

from rowfeed._order import hashing
from rowfeed._order.interleaving import Integers, Interleaving
from rowfeed._order.lanes import Cut, Range, cut_sizes, within
from rowfeed._order.plan import EpochPlan
from rowfeed._order.position import Cycle
from rowfeed._order.quotas import Proportions, Quota, has_gaps
from rowfeed._order.stripes import epoch_order
from rowfeed._order.windows import Counts, EpochOrder, Part
from rowfeed._runtime.caching import cached_property

# Places key the random numbers of transforms. Those in gaps lie beyond an epoch's own, so that no two rows share one.
_GAP_PLACES = 1 << 48


class MixEpoch:
    """What is left of an epoch, from its plan's position. No seed means no shuffle.

    `earlier` has the row groups of those sources that are to end a cycle on fewer files than they have now.
    `stripes` has those that each source's data needs, if any does.
    """

    def __init__(
        self,
        proportions: Proportions,
        group_rows: Sequence[Counts],
        earlier: Mapping[int, Counts],
        seed: int | None,
        window_rows: int,
        plan: EpochPlan,
        stripes: Sequence[int] = (),
    ) -> None:
        position, quotas = plan.position, proportions.quotas(plan.position)
        draws = _draws([(quota.first, quota.total) for quota in quotas], plan.cuts, position.epoch)
        self.interleaving = draws[0][-1].interleaving
        bases = accumulate((quota.total for quota in quotas), initial=0)
        self._sources = [
            _SourceOrder(
                group_rows[source],
                earlier.get(source),
                seed,
                window_rows,
                quota,
                base,
                draws[source],
                partial(position.stripes_of, usual=stripes[source] if stripes else 0),
            )
            for source, (quota, base) in enumerate(zip(quotas, bases, strict=False))
        ]
        gapped = {
            cycle.slot: order
            for cycle, quota, order in zip(position.cycles, quotas, self._sources, strict=False)
            if cycle.number == quota.cycle.number and has_gaps(position.stages, cycle, quota.first)
        }
        for stage in position.stages if gapped else ():
            draws = _draws([(quota.first or 0, quota.total) for quota in stage.quotas], stage.cuts, stage.epoch)
            for quota, its_draws in zip(stage.quotas, draws, strict=True):
                if quota.slot in gapped and quota.first is not None:
                    gapped[quota.slot].replay((quota.first, quota.first + quota.total), its_draws)

    def parts(self, source: int, lane: int) -> Iterator[Part]:
        """The rows of a source that a lane has yet to give."""
        return self._sources[source].parts(lane)


def _draws(quotas: Sequence[tuple[int, int]], cuts: Sequence[Cut], epoch: int) -> list[list["_Draws"]]:
    """Return each source's draws under each cut, given its first draw and their number."""
    left, draws = [total for _, total in quotas], [list[_Draws]() for _ in quotas]
    for cut, rows in zip(cuts, cut_sizes(sum(left), cuts), strict=True):
        interleaving = Interleaving.of(cut, left, epoch)
        now, end = (interleaving.taken(cut, rows, steps) for steps in (cut.steps, cut.total_steps(rows)))
        for source, (first, total) in enumerate(quotas):
            made, planned = interleaving.drawn(source, now), interleaving.drawn(source, end)
            draws[source].append(_Draws(interleaving, source, first + total - left[source], made, planned))
            left[source] -= int(made.sum())
    return draws


@dataclass(frozen=True)
class _Draws:
    """One source's draws under one cut. Draws are numbered in order of time, from the first epoch on."""

    interleaving: Interleaving
    source: int
    first: int
    made: Integers  # [lanes]: by the plan's position
    planned: Integers  # [lanes]: by the cut's last step

    @cached_property
    def _totals(self) -> Integers:
        """[lanes]: how many each would make if it gave all its rows."""
        return self._among(self.interleaving.sizes)

    def before(self, draw: int) -> Integers:
        """[lanes]: how many each makes before this draw."""
        sizes, total = self.interleaving.sizes, int(self._totals.sum())
        count = min(max(draw - self.first, 0), total)
        if len(sizes) == 1 or not count:
            return np.full_like(sizes, count)
        after = cache(lambda rounds: self._among(np.minimum(sizes, rounds)))
        rounds = _least(lambda rounds: after(rounds).sum() >= count, guess=count * int(sizes[0]) // total)
        low, high = after(rounds - 1), after(rounds)
        # Within a round, the lanes draw in turn.
        return np.where(np.cumsum(high - low) <= count - low.sum(), high, low)

    def number(self, lane: int, index: int) -> int:
        """The number of a lane's own draw `index`."""
        sizes = self.interleaving.sizes
        if len(sizes) == 1:
            return self.first + index
        size = int(sizes[lane])
        rounds = _least(
            lambda rounds: self.interleaving.drawn(self.source, min(rounds, size), lane) > index,
            guess=index * size // int(self._totals[lane]),
        )
        rows = np.full_like(sizes, rounds - 1)
        rows[:lane] += 1
        return self.first + int(self._among(rows).sum())

    def _among(self, rows: Integers) -> Integers:
        """[lanes]: each one's draws among so many of its rows."""
        drawn: Integers = self.interleaving.drawn(self.source, rows)
        return drawn


def _least(holds: Callable[[int], bool], guess: int) -> int:
    """Return the least number for which `holds` is true. It must be false for 0, and stay true once it is.

    The search widens from `guess`, so a near one makes it quick.
    """
    reach = 1
    while not holds(guess + reach) or holds(max(guess - reach, 0)):
        reach *= 4
    known_false, known_true = max(guess - reach, 0), guess + reach
    return bisect_left(range(known_true), True, known_false + 1, key=holds)


@dataclass(frozen=True)
class _CycleShare:
    """What one epoch has of one cycle."""

    order: EpochOrder
    lane_edges: list[int]
    places: list[Range]  # that the last cut found
    left: list[Range]  # for each lane, among those places
    to_come: list[Range]  # the same, without the rows that the tail drops


@dataclass(frozen=True)
class _Gaps:
    """The places that stages have left of a cycle. Its draws from `first` on take them in turn."""

    places: list[Range]
    first: int
    lane_edges: list[int]

    def of_draws(self, start: int, stop: int) -> list[Range]:
        return within(self.places, [(start - self.first, stop - self.first)])


class _SourceOrder:
    def __init__(
        self,
        group_rows: Counts,
        earlier_group_rows: Counts | None,
        seed: int | None,
        window_rows: int,
        quota: Quota,
        base: int,
        draws: list[_Draws],
        stripes_of: Callable[[Cycle], int],
    ) -> None:
        self._stripes_of = stripes_of
        self._group_rows, self._earlier_group_rows, self._window_rows = group_rows, earlier_group_rows, window_rows
        self._seed = None if seed is None else hashing.key(hashing.SOURCE, seed, quota.cycle.slot)
        self._rows, self._quota, self._base, self._draws = int(group_rows.sum()), quota, base, draws
        self._gaps: _Gaps | None = None  # in the quota's first cycle
        # Shared by this rank's lanes, while any of them is in that cycle.
        self._shares: WeakValueDictionary[int, _CycleShare] = WeakValueDictionary()

    def replay(self, quota: Range, draws: list[_Draws]) -> None:
        """Work out which places of the current cycle a stage has left. Its draws count from that cycle's start."""
        cycle, gaps = replace(self._quota.cycle, start=0), self._gaps
        share, stop = self._share(cycle, quota, draws, gaps), min(quota[1], cycle.rows)
        beyond_stage = gaps.of_draws(stop, cycle.rows) if gaps else [(stop, cycle.rows)]
        places = within(share.places, share.left) + beyond_stage
        # Beyond the stage, each set is a lane. Any later epoch can start in it, whatever the stage's lanes were.
        sets = share.order.sets(0, cycle.rows) if self._seed is not None else ()
        edges = share.lane_edges + [end for _, end in sets if end > share.lane_edges[-1]]
        self._gaps = _Gaps(places, cycle.rows - sum(high - low for low, high in places), edges)

    def parts(self, lane: int) -> Iterator[Part]:
        draws, quota = self._draws[-1], self._quota
        index = int(draws.made[lane])
        while index < draws.planned[lane]:
            cycle = quota.cycle.containing(draws.number(lane, index), self._rows)
            gaps = self._gaps if cycle is quota.cycle else None
            share = self._shares.get(cycle.number)
            if share is None:
                share = self._shares[cycle.number] = self._share(cycle, (quota.first, quota.stop), self._draws, gaps)
            shift = _GAP_PLACES * (cycle.slot + 1) if gaps else self._base + cycle.start - quota.first
            for part in share.order.parts(within(share.places, [share.to_come[lane]]), share.lane_edges):
                index += part.rows
                yield replace(part, first_place=part.first_place + shift)

    def _share(self, cycle: Cycle, quota: Range, all_draws: list[_Draws], gaps: _Gaps | None) -> _CycleShare:
        groups = self._earlier_group_rows if cycle.files else self._group_rows
        assert groups is not None
        stripes, origin = self._stripes_of(cycle), cycle.start
        order = epoch_order(groups, self._seed, cycle.number, self._window_rows, bool(cycle.files), stripes)
        low, high = max(quota[0], origin), min(quota[1], cycle.stop)
        places = gaps.of_draws(low - origin, high - origin) if gaps else [(low - origin, high - origin)]
        left = [(0, high - low)]
        lane_edges = gaps.lane_edges if gaps else []
        # Each cut joins what the one before has left, and divides it among its own lanes.
        for draws in all_draws:
            if draws is not all_draws[-1] and draws.first + draws.made.sum() <= low:
                continue
            places, start, stop = within(places, left), draws.before(low), draws.before(high)
            ends = np.cumsum(stop - start)
            starts = ends - (stop - np.maximum(draws.made, start))
            lane_edges = lane_edges or self._lane_edges(order, cycle.rows, low - origin, (low - origin + ends).tolist())
            left = list(zip(starts.tolist(), ends.tolist(), strict=True))
        dropped = np.maximum(stop - all_draws[-1].planned, 0)
        to_come = list(zip(starts.tolist(), (ends - dropped).tolist(), strict=True))
        return _CycleShare(order, lane_edges, places, left, to_come)

    def _lane_edges(self, order: EpochOrder, rows: int, start: int, lane_ends: list[int]) -> list[int]:
        """Return the places that no window may cross. The sets in which the epoch starts or ends are kept whole."""
        stop = lane_ends[-1]
        if self._seed is None or stop - start == rows:
            return sorted({start, *lane_ends})
        sets = [0, *(end for _, end in order.sets(0, rows))]
        # The nearest edges of sets around the epoch's places, and the nearest among them.
        outer = sets[bisect_right(sets, start) - 1], sets[bisect_left(sets, stop)]
        low, high = sets[bisect_left(sets, start)], sets[bisect_right(sets, stop) - 1]
        return sorted({*outer, low, high, *(end for end in lane_ends if low < end < high)})
