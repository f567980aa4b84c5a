"""The supply of a Mix: a feed for each lane and source."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rowfeed._columns.mixed_rows import MixedRows
from rowfeed._kernels.tables import Array
from rowfeed._loader.feed import Feed
from rowfeed._loader.supply import NewFeed, Taken, UsedUp, places_of, rows_of, step_bounds
from rowfeed._order.deals import Deal
from rowfeed._order.mixing import MixEpoch
from rowfeed._order.plan import EpochPlan, Share
from rowfeed._runtime.buffers import BufferPool
from rowfeed._windows.window import Segment


class MixedSupply:
    def __init__(self, rows: MixedRows, seed: int | None, window_rows: int) -> None:
        self._rows, self._seed, self._window_rows = rows, seed, window_rows
        self._feeds: list[list[Feed]] = []  # [sources, lanes]
        self._deals: deque[tuple[EpochPlan, Deal]] = deque(maxlen=2)  # of this epoch and the next

    def open(self, share: Share, new_feed: NewFeed) -> list[Feed]:
        self._feeds = [
            [new_feed(rows, rows.window_row_bytes / self._rows.window_row_bytes) for _ in share.lanes]
            for rows in self._rows.sources
        ]
        return [feed for feeds in self._feeds for feed in feeds]

    def add_epoch(self, plan: EpochPlan) -> None:
        group_rows = [rows.group_rows for rows in self._rows.sources]
        epoch = MixEpoch(group_rows, self._rows.weights, self._seed, self._window_rows, plan)
        self._deals.append((plan, epoch.deal))
        for source, feeds in enumerate(self._feeds):
            for lane, feed in zip(plan.share.lanes, feeds, strict=True):
                feed.add_epoch(epoch.parts(source, lane))

    def take(self, plan: EpochPlan, step: int, steps: int) -> Taken | None:
        edges, drawn = self._draws(plan, step, steps)
        steps = int((drawn <= self._available()[:, None]).all(axis=(0, 2)).sum()) - 1
        if not steps:
            return None
        cut, lanes, edges = plan.share.cut, plan.share.lanes, edges[: steps + 1]
        sizes = np.diff(edges, axis=0).astype(np.int64)
        real_rows = sizes.sum(axis=1).tolist()
        bounds = step_bounds(cut, len(lanes), real_rows)
        # The first source gives the padding, which only an epoch's last step has.
        padding = cut.batch - sizes if cut.tail == "pad" else np.zeros_like(sizes)
        counts = np.diff(drawn[:, : steps + 1], axis=1)
        if len(lanes) == 1:
            # One lane's steps adjoin, so they are taken at once.
            sizes, padding, counts = (each.sum(axis=-2, keepdims=True) for each in (sizes, padding, counts))

        deal = self._deal(plan)
        sources = np.zeros(bounds[-1], np.int32)
        starts = (np.cumsum(sizes + padding).reshape(sizes.shape) - sizes - padding).T.tolist()
        for lane, firsts, its_sizes, low, high in zip(lanes, starts, sizes.T.tolist(), *edges[[0, -1]], strict=True):
            own, done = deal.sources(lane, int(low), int(high)), 0
            for first, size in zip(firsts, its_sizes, strict=True):
                sources[first : first + size] = own[done : done + size]
                done += size

        taken = MixedTaken(self._rows, [[] for _ in self._feeds], sources, bounds, real_rows, [])
        for source, (feeds, segments) in enumerate(zip(self._feeds, taken.segments, strict=True)):
            for turn, blanks in zip(counts[source].tolist(), padding.tolist(), strict=True):
                for feed, count, blank in zip(feeds, turn, blanks, strict=True):
                    taken.used_up += [(feed, window) for window in feed.take(count, segments)]
                    if blank and not source:
                        segments.append(Segment(None, 0, blank))
        return taken

    def lacking(self, plan: EpochPlan, step: int) -> Feed | None:
        for source, lane in np.argwhere(self._draws(plan, step, 1)[1][:, 1] > self._available()).tolist():
            return self._feeds[source][lane]
        return None

    def _deal(self, plan: EpochPlan) -> Deal:
        return next(deal for its_plan, deal in self._deals if its_plan is plan)

    def _available(self) -> Array:
        return np.array([[feed.available for feed in feeds] for feeds in self._feeds])

    def _draws(self, plan: EpochPlan, step: int, steps: int) -> tuple[Array, Array]:
        """[steps + 1, lanes]: the row at which each step begins. And each source's draws from `step` to there."""
        deal, lanes = self._deal(plan), plan.share.lanes
        sizes = [[plan.taken(lane, step), *plan.lane_rows(lane, step, step + steps)] for lane in lanes]
        edges = np.cumsum(np.array(sizes, deal.sizes.dtype).T, axis=0)
        mine = slice(lanes.start, lanes.stop)
        drawn = np.array([deal.drawn(source, edges, mine) for source in range(len(self._feeds))])
        return edges, (drawn - drawn[:, :1]).astype(np.int64)


@dataclass
class MixedTaken:
    rows: MixedRows
    segments: list[list[Segment]]  # of each source
    sources: Array  # [rows]
    bounds: list[int]
    real_rows: list[int]
    used_up: UsedUp

    def gather(self, pool: BufferPool) -> tuple[list[Sequence[Any]], int]:
        return self.rows.gather(self.segments, self.sources, self.bounds, pool)

    def only(self, step: int) -> Taken:
        low, high = self.bounds[step : step + 2]
        before, after = (np.bincount(self.sources[:row], minlength=len(self.segments)).tolist() for row in (low, high))
        segments = list(map(rows_of, self.segments, before, after))
        return MixedTaken(self.rows, segments, self.sources[low:high], [0, high - low], [self.real_rows[step]], [])

    def first_places(self) -> list[int | None]:
        firsts = np.array(self.bounds[:-1])
        owners = self.sources[firsts]
        places = {}
        for source in set(owners.tolist()):
            own_rows = np.searchsorted(np.flatnonzero(self.sources == source), firsts[owners == source])
            places[source] = places_of(self.segments[source], own_rows.tolist())
        return [next(places[source]) for source in owners.tolist()]
