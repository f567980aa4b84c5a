"""Says which rows stand at an epoch's places, in a full shuffle.

A step is the next places of the epoch, and each lane takes its part of them in turn. So what all ranks
have given is always a start of the epoch, whatever resizes there were.

A source's draws are numbered from the first epoch on, and each cycle of them is one permutation of its rows.
A plain dataset has one cycle in each epoch. The sources of a mix are interleaved as for one lane.

Saved states stand for this order: any change to it needs a new state version.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowfeed._core import Permutation
from rowfeed._order import hashing
from rowfeed._order.interleaving import Integers, Interleaving
from rowfeed._order.plan import EpochPlan
from rowfeed._order.quotas import Proportions
from rowfeed._order.windows import Counts

# Rows are numbered as int32.
MAX_SHUFFLED_ROWS = 1 << 31


class StoreDraws(NamedTuple):
    """Some of one source's samples, in the order in which they are served."""

    samples: NDArray[np.int32] | Permutation
    place: Callable[[int], int]  # of each in the epoch
    is_earlier: bool


@dataclass(frozen=True)
class DrawRanges:
    """Ranges of one source's draws, which are counted from the start of one of its cycles."""

    source_rows: int
    state: int  # of that cycle's permutation
    starts: Counts
    counts: Counts
    first_place: int  # what a draw's number is added to, to give a place that no other row of the epoch has
    is_earlier: bool  # the rows are those that the source had before it gained files

    def rows(self) -> Permutation:
        """Return the source's row for each draw, as the core will work it out."""
        return Permutation(self.source_rows, self.state, self.starts.tolist(), self.counts.tolist())

    def place(self, position: int) -> int:
        ends = np.cumsum(self.counts)
        at = int(np.searchsorted(ends, position, "right"))
        return self.first_place + int(self.starts[at] + self.counts[at] - ends[at]) + position


class FullEpoch:
    """The order of a plan's epoch. `sizes` are those that the plan gives for the steps from `step` on."""

    def __init__(self, proportions: Proportions, seed: int, plan: EpochPlan) -> None:
        self._source_rows, self.quotas = proportions.source_rows, proportions.quotas(plan.position)
        self._plan, totals = plan, [quota.total for quota in self.quotas]
        self._bases = list(accumulate(totals, initial=0))
        self._interleaving = Interleaving([plan.rows], totals, plan.position.epoch)
        seeds = [
            hashing.key(hashing.SOURCE, seed, each.cycle.slot) if proportions.weights else seed for each in self.quotas
        ]
        self._keys = [hashing.key(hashing.FULL, each) for each in seeds]

    def draws(self, step: int, sizes: Counts) -> list[list[StoreDraws]]:
        """Return each source's rows in these steps."""
        places = step_places(self._plan, step, sizes.sum(axis=1))
        return [
            [StoreDraws(each.rows(), each.place, each.is_earlier) for each in self.draws_among(source, *places)]
            for source in range(len(self.quotas))
        ]

    def draws_among(self, source: int, starts: Counts, counts: Counts) -> list[DrawRanges]:
        """Return a source's draws among `counts[i]` places from each of the ascending `starts[i]` on.

        Those from its earlier files, if there are any, come first and apart from the others.
        """
        edges = np.array([starts, starts + counts], self._interleaving.sizes.dtype)
        drawn, quota = self._interleaving.drawn(source, edges, 0), self.quotas[source]
        end = min(quota.cycle.repeats_stop, quota.stop) - quota.first
        parts = [np.minimum(drawn, end), np.maximum(drawn, end)] if quota.cycle.files else [drawn]
        return [self._ranges(source, low, high) for low, high in parts if (high > low).any()]

    def _ranges(self, source: int, low: Integers, high: Integers) -> DrawRanges:
        quota = self.quotas[source]
        cycle = quota.cycle.containing(quota.first + int(low[0]), self._source_rows[source])
        shift = quota.first - cycle.start
        return DrawRanges(
            cycle.rows,
            hashing.advanced(self._keys[source], cycle.number),
            (low + shift).astype(np.int64),
            (high - low).astype(np.int64),
            self._bases[source] - shift,
            bool(cycle.files),
        )

    def sources(self, step: int, sizes: Counts) -> NDArray[np.int32]:
        """Return the source of each row, step by step."""
        starts, counts = step_places(self._plan, step, sizes.sum(axis=1))
        ranges = zip(starts.tolist(), (starts + counts).tolist(), strict=True)
        return np.concatenate([self._interleaving.sources(0, start, stop) for start, stop in ranges])


def step_places(plan: EpochPlan, step: int, counts: Counts) -> tuple[Counts, Counts]:
    """Return the starts and sizes of the ranges of places that this rank takes, in steps of `counts` rows."""
    cut, lanes = plan.share.cut, plan.share.lanes
    if len(lanes) == cut.lanes:
        return np.array([plan.given(step)]), counts.sum(keepdims=True)
    # Only an epoch's last two steps can be short.
    full = max(0, min(len(counts), plan.steps - 2 - step))
    first = plan.given(step) + lanes.start * cut.batch
    starts = [*range(first, first + full * cut.lanes * cut.batch, cut.lanes * cut.batch)]
    starts += [plan.given(each, lanes.start) for each in range(step + full, step + len(counts))]
    return np.array(starts), counts
