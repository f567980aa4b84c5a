"""Plans an epoch whose batches are cut by the lengths of their rows.

Each pool is sorted by length and cut by the budget, and its batches are shuffled. The batches of all pools are then
dealt to the lanes, each of which gets consecutive ones and so reads few pools. Where they do not come out even,
some are split. The lanes of a mix go through its rounds together, so no row comes again before its source is used up.

After a resize, or with another budget, what is left of each pool is sorted, cut and dealt anew. As with batches of
one size, a few numbers for each change therefore say exactly which rows are used up.

Trainers count on epochs of equal length, but other pools give a few batches more or fewer. So each epoch of a plain
dataset is split up to a little more than the first one needs, and one that needs even more takes the first one's pools.

Saved states stand for this order: any change to it needs a new state version.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from rowfeed._arrays import Array, cut_at, edges_of, numbers_in
from rowfeed._order import hashing
from rowfeed._order.full import StoreDraws
from rowfeed._order.lanes import LengthCut, continued
from rowfeed._order.length_classes import Histogram, batch_sizes, capacities, split_batches
from rowfeed._order.plan import EpochPlan, Share
from rowfeed._order.pools import Pools, shuffled
from rowfeed._order.position import Position
from rowfeed._order.windows import Counts, Part
from rowfeed._runtime.caching import Recent

# A lane reads ahead in its pools, and keeps the batches of the last few: of so many rows, within these bounds.
_KEPT_ROWS, _FEWEST_KEPT, _MOST_KEPT = 1 << 22, 3, 256


class Batches(NamedTuple):
    """Consecutive batches of one pool."""

    edges: Counts  # [batches + 1], among the rows
    sources: Array
    samples: Counts


class Left(NamedTuple):
    """The rows of an epoch that no step has taken."""

    histograms: list[Histogram]  # of each pool
    bits: dict[int, Array]  # for each pool that is partly used: a bit for each row, set if it is left
    given: Counts  # [sources]: how many rows each has given already

    @classmethod
    def whole(cls, pools: Pools) -> "Left":
        return cls(pools.histograms, {}, np.zeros(pools.source_count, np.int64))


def batches_needed(pools: Pools, left: Left, cut: LengthCut) -> Counts:
    """Return [pools]: the fewest batches that hold what is left of each."""
    capacity = capacities(pools.longest, cut.budget, cut.max_rows)
    return np.array([len(batch_sizes(histogram, capacity)) for histogram in left.histograms], np.int64)


def usual_batches(first: Pools, cut: LengthCut) -> int:
    """Return the batches in every epoch of a plain dataset, given the pools of the first."""
    needed = batches_needed(first, Left.whole(first), cut)
    # Each pool's count is off by about one at random. A single pool has the same in every epoch.
    margin = math.isqrt(len(needed)) if len(needed) > 1 and first.seed is not None else 0
    return min(int(needed.sum()) + margin, first.edges.item(-1))


class Deal:
    """What is left of an epoch, cut into at least `least` batches and dealt to the lanes. `key` shuffles them.

    Batches are numbered pool by pool. *Turns* count the batches in order of time: lane by lane in each step.
    """

    def __init__(self, pools: Pools, left: Left, cut: LengthCut, key: int, least: int = 0) -> None:
        self.pools, self._left, self._lanes, self._key = pools, left, cut.lanes, key
        self._capacity, needed = capacities(pools.longest, cut.budget, cut.max_rows), batches_needed(pools, left, cut)
        rows = np.array([histogram.counts.sum() for histogram in left.histograms], np.int64)
        self.rows, total = int(rows.sum()), max(int(needed.sum()), least)
        self.steps = total // cut.lanes if cut.tail == "drop" else -(-total // cut.lanes)
        # With fewer rows than that, the last turns get no batch.
        self.batches = min(max(total, self.steps * cut.lanes), self.rows)
        # Pools are split by their share of the splits that are possible.
        possible = edges_of(rows - needed)
        splits = possible * (self.batches - int(needed.sum())) // max(possible.item(-1), 1)
        self._edges = edges_of(needed) + splits  # [pools + 1], among the batches

    def ranges(self, lane: int, first_step: int, stop_step: int) -> tuple[Counts, Counts, Counts]:
        """Return the pools from which a lane takes its batches in these steps, and its first and stop batch in each."""
        rounds = self._edges[self.pools.rounds]
        # Both are [rounds + 1]: the lane's steps before each round, and the turns that all lower lanes had by then.
        steps_before = -(-(rounds - lane) // self._lanes)
        lower_turns = rounds // self._lanes * lane + np.minimum(rounds % self._lanes, lane)
        # In each round, the lane's batches follow those of the lower lanes.
        first_batches = rounds[:-1] + np.diff(lower_turns)
        step_to_batch = first_batches - steps_before[:-1]
        steps = steps_before.clip(first_step, stop_step)
        starts, stops = steps[:-1] + step_to_batch, steps[1:] + step_to_batch
        has_some = starts < stops
        _, pools, starts, stops = cut_at(self._edges, starts[has_some], stops[has_some])
        return pools, starts - self._edges[pools], stops - self._edges[pools]

    def batches_of(self, pool: int, start: int, stop: int) -> Batches:
        rows = self.pools.rows(pool)
        order, sizes = self._sorted(pool, rows.classes)
        picks = self._picks(pool, order, sizes, np.arange(start, stop))
        chosen = self._shuffle(pool, len(sizes))[start:stop]
        return Batches(edges_of(sizes[chosen]), rows.sources[picks], rows.samples[picks])

    def left_after(self, steps: int) -> Left:
        histograms, bits, given = list(self._left.histograms), dict(self._left.bits), self._left.given.copy()
        is_given = np.zeros(self.batches, bool)
        for lane in range(self._lanes if steps else 0):
            pools, starts, stops = self.ranges(lane, 0, steps)
            is_given[numbers_in(self._edges[pools] + starts, stops - starts)] = True
        given_by_pool = np.diff(edges_of(is_given)[self._edges])
        for pool in np.flatnonzero(given_by_pool).tolist():
            its_given = is_given[self._edges[pool] : self._edges[pool + 1]]
            if its_given.all() and pool not in bits:
                given += self.pools.drawn[:, pool + 1] - self.pools.drawn[:, pool]
                histograms[pool] = Histogram.of(np.empty(0, np.uint16))
                continue
            rows = self.pools.rows(pool)
            is_left = self._is_left(pool, len(rows.classes))
            picks = self._picks(pool, *self._sorted(pool, rows.classes), np.flatnonzero(its_given))
            is_left[picks] = False
            given += np.bincount(rows.sources[picks], minlength=len(given))
            histograms[pool], bits[pool] = Histogram.of(rows.classes[is_left]), np.packbits(is_left)
        return Left(histograms, bits, given)

    def _is_left(self, pool: int, rows: int) -> Array:
        bits = self._left.bits.get(pool)
        return np.ones(rows, bool) if bits is None else np.unpackbits(bits, count=rows).astype(bool)

    def _sorted(self, pool: int, classes: Array) -> tuple[Counts, Counts]:
        """Return the rows that are left of a pool from the longest down, and the sizes of the batches they make."""
        order = np.flatnonzero(self._is_left(pool, len(classes)))
        if self.pools.seed is not None:
            order = order[shuffled(len(order), hashing.key(self._key, pool, 0))]
        sizes = batch_sizes(self._left.histograms[pool], self._capacity)
        count = int(self._edges[pool + 1] - self._edges[pool])
        return order[np.argsort(~classes[order], kind="stable")], split_batches(sizes, count)

    def _shuffle(self, pool: int, count: int) -> Array:
        return np.arange(count) if self.pools.seed is None else shuffled(count, hashing.key(self._key, pool, 1))

    def _picks(self, pool: int, order: Counts, sizes: Counts, batches: Counts) -> Counts:
        """Return the rows of some of a pool's batches, which are numbered after their shuffle."""
        chosen = self._shuffle(pool, len(sizes))[batches]
        return order[numbers_in(edges_of(sizes)[chosen], sizes[chosen])]


class LengthPlan(EpochPlan):
    """The steps from `position` to the end of its epoch, and also their order. A rank has one lane.

    The batch of `share` is a typical one, by which buffers are sized. `deal_of` gives an epoch's deal under some cuts.
    """

    has_equal_epochs = False

    def __init__(
        self,
        rows: int,
        share: Share,
        position: Position,
        cut: LengthCut,
        deal_of: Callable[[Position, tuple[LengthCut, ...]], Deal],
    ) -> None:
        super().__init__(rows, share, position)
        self._length_cuts, self._deal_of = continued(position.length_cuts, cut), deal_of
        self._deal, done = deal_of(position, self._length_cuts), self._length_cuts[-1].steps
        self.steps = self._deal.steps - done
        self._pools, self._starts, self._stops = self._deal.ranges(share.lanes.start, done, self._deal.steps)
        self._first_steps = edges_of(self._stops - self._starts)
        pool_rows = int(np.diff(self._deal.pools.edges).max(initial=1))
        self._recent = Recent[int, Batches](min(max(_KEPT_ROWS // pool_rows, _FEWEST_KEPT), _MOST_KEPT))

    def check(self) -> None:
        deal, cut = self._deal, self._length_cuts[-1]
        if cut.tail == "short" and deal.batches < deal.steps * cut.lanes:
            rows = f"The {deal.rows:,} rows" + (" that are left of this epoch" if self.position.steps else "")
            raise ValueError(
                f"{rows} cannot give {cut.lanes} ranks the same number of batches within the budget, with none empty. "
                "Use tail='pad' to keep every row, or tail='drop'."
            )

    @property
    def why_empty(self) -> str:
        return f"its {self.rows:,} rows make fewer batches than there are ranks"

    def following(self, epochs: int = 1) -> "LengthPlan":
        position = self.position.top_of(self.position.epoch + epochs, just_ended=True)
        return LengthPlan(self._usual_rows, self.share, position, self._length_cuts[-1].after(0), self._deal_of)

    def after(self, steps: int) -> Position:
        if steps in (0, self.steps):
            return super().after(steps)
        *earlier, last = self._length_cuts
        return replace(self.position, length_cuts=(*earlier, last.after(last.steps + steps)), just_ended=False)

    def sizes(self, step: int, steps: int) -> Counts:
        """Return [steps, 1]: the rows in each of these steps, as far as they come from the pool of the first."""
        return np.diff(self._from(step).edges[: steps + 1]).reshape(-1, 1)

    def bounds(self, sizes: Counts) -> tuple[list[int], int | None, list[int]]:
        """Return what `EpochPlan.bounds` does. Only a step that gets no batch is padded, and that to one row."""
        return sizes.ravel().tolist(), None, edges_of(np.maximum(sizes.ravel(), 1)).tolist()

    def parts_by_source(self) -> list[Iterator[Part]]:
        return [self._parts(source) for source in range(self._deal.pools.source_count)]

    def drawn(self, step: int, sizes: Counts) -> Counts:
        """Return [steps, sources]: the rows that each has given from `step` to the end of each step."""
        count = self._deal.pools.source_count
        if count == 1:
            return sizes.cumsum(axis=0)
        cells = np.repeat(np.arange(len(sizes)) * count, sizes.ravel()) + self.sources(step, sizes)
        return np.bincount(cells, minlength=len(sizes) * count).reshape(-1, count).cumsum(axis=0)

    def sources(self, step: int, sizes: Counts) -> Array:
        return self._from(step).sources[: sizes.sum()]

    def draws(self, step: int, sizes: Counts) -> list[list[StoreDraws]]:
        """Return each source's rows in these steps."""
        pools, sources = self._deal.pools, self.sources(step, sizes)
        samples, draws = self._from(step).samples[: len(sources)], [list[StoreDraws]() for _ in pools.drawn]
        for source in np.unique(sources).tolist():
            is_earlier = pools.is_earlier(source, self._pools.item(self._number(step)))
            its_samples = samples[sources == source].astype(np.int32)
            draws[source].append(StoreDraws(its_samples, its_samples.item, is_earlier))
        return draws

    def _parts(self, source: int) -> Iterator[Part]:
        pools = self._deal.pools
        for number in np.flatnonzero(np.diff(pools.drawn[source])[self._pools]).tolist():
            batches, is_earlier = self._batches(number), pools.is_earlier(source, self._pools.item(number))
            samples = batches.samples[batches.sources == source]
            if len(samples):
                yield Part([], None, 0, 0, len(samples), is_earlier, samples)

    def _number(self, step: int) -> int:
        """Return which of the lane's pools has a step."""
        return int(np.searchsorted(self._first_steps, step, "right")) - 1

    def _batches(self, number: int) -> Batches:
        arguments = (each.item(number) for each in (self._pools, self._starts, self._stops))
        return self._recent.get(number, partial(self._deal.batches_of, *arguments))

    def _from(self, step: int) -> Batches:
        """Return the batches from a step to the last that the lane takes from its pool."""
        if (number := self._number(step)) == len(self._pools):
            return Batches(np.zeros(self.steps - step + 1, np.int64), *np.zeros((2, 0), np.int64))
        edges, sources, samples = self._batches(number)
        edges = edges[step - self._first_steps.item(number) :]
        return Batches(edges - edges[0], sources[edges[0] :], samples[edges[0] :])
