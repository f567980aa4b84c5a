"""Says which source's rows fill a rank's steps, where each lane reads its own windows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowfeed._order.interleaving import Integers, Interleaving
from rowfeed._order.mixing import MixEpoch
from rowfeed._order.plan import EpochPlan
from rowfeed._order.quotas import Proportions
from rowfeed._order.windows import Counts, Part


class Ordering(NamedTuple):
    """All that an order follows from, beside the position. `MixEpoch` describes these."""

    proportions: Proportions
    group_rows: Sequence[Counts]
    earlier: Mapping[int, Counts]
    seed: int | None
    window_rows: int
    stripes: Sequence[int]


class LaneOrder:
    """The order of a plan's epoch. `sizes` are those that the plan gives for the steps from `step` on."""

    def __init__(self, ordering: Ordering, plan: EpochPlan) -> None:
        proportions, group_rows, earlier, seed, window_rows, stripes = ordering
        self._plan, self._lanes, self._sources = plan, plan.share.lanes, range(len(group_rows))
        self._interleaving: Interleaving | None = None
        if proportions.weights is None:
            cycle = proportions.quotas(plan.position)[0].cycle
            groups = earlier[0] if cycle.files else group_rows[0]
            its_stripes = plan.position.stripes_of(cycle, stripes[0] if stripes else 0)
            self._parts = plan.parts(groups, seed, window_rows, bool(cycle.files), its_stripes)
        else:
            epoch = MixEpoch(proportions, group_rows, earlier, seed, window_rows, plan, stripes)
            self._parts = [epoch.parts(source, lane) for source in self._sources for lane in self._lanes]
            self._interleaving = epoch.interleaving

    def parts_by_source(self) -> list[Iterator[Part]]:
        """Return, source by source and in each lane by lane, the rows that are yet to come."""
        return self._parts

    def drawn(self, step: int, sizes: Counts) -> Counts:
        """Return [steps, sources * lanes]: the rows that each has given from `step` to the end of each step."""
        drawn: Counts = sizes.cumsum(axis=0)
        if not self._interleaving:
            return drawn
        firsts, mine = self._firsts(self._interleaving, step), slice(self._lanes.start, self._lanes.stop)
        edges = np.vstack([firsts, firsts + drawn.astype(firsts.dtype)])
        counts = np.hstack([self._interleaving.drawn(source, edges, mine) for source in self._sources])
        return np.asarray(counts[1:] - counts[0], np.int64)

    def sources(self, step: int, sizes: Counts) -> NDArray[np.int32]:
        """Return the source of each row of a mix, lane by lane."""
        interleaving = self._interleaving
        assert interleaving
        ranges = zip(self._lanes, self._firsts(interleaving, step).tolist(), sizes.sum(axis=0).tolist(), strict=True)
        return np.concatenate([interleaving.sources(lane, first, first + count) for lane, first, count in ranges])

    def _firsts(self, interleaving: Interleaving, step: int) -> Integers:
        return np.array([self._plan.taken(lane, step) for lane in self._lanes], interleaving.sizes.dtype)
