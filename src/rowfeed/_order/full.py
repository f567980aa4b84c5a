"""Says which rows stand at an epoch's places, in a full shuffle.

A step is the next places of the epoch, and each lane takes its part of them in turn. So what all ranks
have given is always a start of the epoch, whatever resizes there were.

A source's draws are numbered from the first epoch on, and each cycle of them is one permutation of its rows.
A plain dataset has one cycle in each epoch. The sources of a mix are interleaved as for one lane.

Saved states stand for this order: any change to it needs a new state version.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from rowfeed._kernels.permutation import permute
from rowfeed._order import hashing
from rowfeed._order.interleaving import Interleaving, quotas
from rowfeed._order.plan import EpochPlan
from rowfeed._order.windows import Counts
from rowfeed._runtime.turns import own_flag

# Rows are numbered as int32.
MAX_SHUFFLED_ROWS = 1 << 31


@dataclass(frozen=True)
class DrawRanges:
    """Ranges of one source's draws, which are counted from the start of one of its cycles."""

    source_rows: int
    state: int  # of that cycle's permutation
    starts: Counts
    counts: Counts
    first_place: int  # what a draw's number is added to, to give a place that no other row of the epoch has

    def rows(self) -> NDArray[np.int32]:
        """Return the source's row for each draw."""
        rows = np.empty(self.counts.sum(), np.int32)
        permute(rows, self.starts, self.counts, self.source_rows, np.uint64(self.state), own_flag())
        return rows

    def place(self, position: int) -> int:
        ends = np.cumsum(self.counts)
        at = int(np.searchsorted(ends, position, "right"))
        return self.first_place + int(self.starts[at] + self.counts[at] - ends[at]) + position


class FullEpoch:
    """The order of a plan's epoch, for sources with these numbers of rows. A plain dataset has no weights."""

    def __init__(self, source_rows: Sequence[int], weights: Sequence[int] | None, seed: int, plan: EpochPlan) -> None:
        self._source_rows, epoch = source_rows, plan.position.epoch
        self._firsts, lasts = (quotas(weights or [1], each * plan.rows) for each in (epoch, epoch + 1))
        totals = [last - first for first, last in zip(self._firsts, lasts, strict=True)]
        self._bases = list(accumulate(totals, initial=0))
        self._interleaving = Interleaving([plan.rows], totals, epoch)
        seeds = [hashing.key(hashing.SOURCE, seed, source) for source in range(len(weights))] if weights else [seed]
        self._keys = [hashing.key(hashing.FULL, each) for each in seeds]

    def draws(self, source: int, starts: Counts, counts: Counts) -> DrawRanges:
        """Return a source's draws among `counts[i]` places from each of the ascending `starts[i]` on."""
        edges = np.array([starts, starts + counts], self._interleaving.sizes.dtype)
        low, high = self._interleaving.drawn(source, edges, 0)
        cycle, offset = divmod(self._firsts[source] + int(low[0]), self._source_rows[source])
        shift = offset - int(low[0])
        return DrawRanges(
            self._source_rows[source],
            hashing.advanced(self._keys[source], cycle),
            (low + shift).astype(np.int64),
            (high - low).astype(np.int64),
            self._bases[source] - shift,
        )

    def sources(self, starts: Counts, counts: Counts) -> NDArray[np.int32]:
        """Return the source of each of these places."""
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
