"""Takes the rows of the next steps from stores, in a full shuffle."""

from collections import deque
from collections.abc import Sequence
from functools import partial

import numpy as np

from rowfeed._arrays import Array
from rowfeed._engine.lane import LaneBuffer, Segment
from rowfeed._engine.source import Source
from rowfeed._engine.steps import StepRows, by_source, lane_sizes, step_bounds
from rowfeed._engine.store import StoreView
from rowfeed._engine.stores import Stores
from rowfeed._order.full import DrawRanges, FullEpoch, step_places
from rowfeed._order.plan import EpochPlan


class StoreReader:
    """Does the job of a `StepReader`, and never waits for a window. The stores must be open before `take`."""

    buffers: Sequence[LaneBuffer] = ()

    def __init__(self, stores: Stores, seed: int) -> None:
        self._stores, self._seed = stores, seed
        self._epochs: deque[tuple[EpochPlan, FullEpoch]] = deque(maxlen=2)  # this one and the next

    def add_epoch(self, plan: EpochPlan) -> None:
        self._epochs.append((plan, FullEpoch(self._stores.recipe.mixture.proportions, self._seed, plan)))

    def sources_of(self, plan: EpochPlan) -> list[Source]:
        """Return those whose stores this epoch reads."""
        recipe, quotas = self._stores.recipe, self._epoch(plan).quotas
        earlier = [recipe.earlier[number] for number, quota in enumerate(quotas) if quota.cycle.files]
        return earlier if earlier and recipe.mixture.weights is None else earlier + recipe.sources

    def take(self, plan: EpochPlan, step: int, steps: int) -> StepRows:
        epoch, sizes, recipe = self._epoch(plan), lane_sizes(plan, step, steps), self._stores.recipe
        starts, counts = step_places(plan, step, sizes.sum(axis=1))
        segments = [
            [self._segment(number, draws) for draws in epoch.draws(number, starts, counts)]
            for number in range(len(recipe.sources))
        ]
        real_rows, room, bounds = step_bounds(plan, sizes)
        mixed = epoch if len(segments) > 1 else None
        return StepRows(segments, partial(_targets, sizes, room, mixed, starts, counts), bounds, real_rows, [])

    def _epoch(self, plan: EpochPlan) -> FullEpoch:
        return next(epoch for its_plan, epoch in self._epochs if its_plan is plan)

    def _segment(self, number: int, draws: DrawRanges) -> Segment:
        store = self._stores.opened[self._stores.recipe.source(number, draws.is_earlier)]
        return Segment(StoreView(store, draws.rows(), draws.place, draws.is_earlier), 0, int(draws.counts.sum()))


def _targets(sizes: Array, room: int | None, mixed: FullEpoch | None, starts: Array, counts: Array) -> Array | None:
    """Return the number in the steps of each source's rows in turn."""
    flat = sizes.ravel()
    if not mixed and not (room and flat.min() < room):
        return None
    targets = np.arange(flat.sum())
    if room and flat.min() < room:
        targets += np.repeat(np.arange(len(flat)) * room - (np.cumsum(flat) - flat), flat)
    return by_source(targets, mixed.sources(starts, counts)) if mixed else targets
