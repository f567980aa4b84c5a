"""Takes the rows of the next steps from stores, in a full shuffle."""

from collections import deque
from collections.abc import Sequence
from functools import partial

import numpy as np

from rowfeed._engine.lane import LaneBuffer, Segment
from rowfeed._engine.steps import StepRows, by_source, lane_sizes, step_bounds
from rowfeed._engine.stores import Stores
from rowfeed._kernels.tables import Array
from rowfeed._order.full import FullEpoch, step_places
from rowfeed._order.plan import EpochPlan


class StoreReader:
    """Does the job of a `StepReader`, and never waits for a window. The stores must be open before `take`."""

    buffers: Sequence[LaneBuffer] = ()

    def __init__(self, stores: Stores, seed: int) -> None:
        self._stores, self._seed = stores, seed
        self._epochs: deque[tuple[EpochPlan, FullEpoch]] = deque(maxlen=2)  # this one and the next

    def add_epoch(self, plan: EpochPlan) -> None:
        recipe = self._stores.recipe
        rows = [int(source.group_rows.sum()) for source in recipe.sources]
        self._epochs.append((plan, FullEpoch(rows, recipe.mixture.weights, self._seed, plan)))

    def take(self, plan: EpochPlan, step: int, steps: int) -> StepRows:
        epoch = next(epoch for its_plan, epoch in self._epochs if its_plan is plan)
        sizes, stores = lane_sizes(plan, step, steps), self._stores.opened
        starts, counts = step_places(plan, step, sizes.sum(axis=1))
        segments = []
        for number, store in enumerate(stores):
            draws = epoch.draws(number, starts, counts)
            rows = int(draws.counts.sum())
            segments.append([Segment(store.view(draws.rows, draws.place), 0, rows)] if rows else [])
        real_rows, room, bounds = step_bounds(plan, sizes)
        mixed = epoch if len(stores) > 1 else None
        return StepRows(segments, partial(_targets, sizes, room, mixed, starts, counts), bounds, real_rows, [])


def _targets(sizes: Array, room: int | None, mixed: FullEpoch | None, starts: Array, counts: Array) -> Array:
    """Return the number in the steps of each source's rows in turn."""
    targets, flat = np.arange(sizes.sum()), sizes.ravel()
    if room and flat.min() < room:
        targets += np.repeat(np.arange(len(flat)) * room - (np.cumsum(flat) - flat), flat)
    return by_source(targets, mixed.sources(starts, counts)) if mixed else targets
