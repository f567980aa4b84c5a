"""Takes the rows of the next steps from the buffers of all sources and lanes, or from the sources' stores."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from rowfeed._arrays import Array
from rowfeed._engine.lane import LaneBuffer, Segment
from rowfeed._engine.recipe import Recipe
from rowfeed._engine.source import Source
from rowfeed._engine.store import StoreView
from rowfeed._engine.stores import Stores
from rowfeed._engine.window import DecodedRows, Window
from rowfeed._order.full import FullEpoch, StoreDraws
from rowfeed._order.lane_order import LaneOrder, Ordering
from rowfeed._order.length_plan import LengthPlan
from rowfeed._order.plan import EpochPlan, Share
from rowfeed._runtime.caching import cached_property

Order = LaneOrder | FullEpoch | LengthPlan


@dataclass
class StepRows:
    """The rows of consecutive steps: where they lie in windows, and where they go in the steps' batches."""

    segments: list[list[Segment]]  # of each source
    find_targets: Callable[[], Array | None]
    bounds: list[int]  # step i is rows bounds[i] to bounds[i + 1], padding included
    real_rows: list[int]  # in each step, without padding
    used_up: list[tuple[LaneBuffer, Window]]  # windows that no later step reads

    @cached_property
    def targets(self) -> Array | None:
        """For the rows of all segments in turn, their numbers in the steps, or None if those count up from 0."""
        return self.find_targets()

    def all_targets(self) -> Array:
        return np.arange(sum(self.real_rows)) if self.targets is None else self.targets

    def real(self) -> Array | None:
        """Return whether each row is not padding, or None if there is none."""
        if sum(self.real_rows) == self.bounds[-1]:
            return None
        real = np.zeros(self.bounds[-1], bool)
        real[self.all_targets()] = True
        return real

    def windows(self) -> list[tuple[int, DecodedRows]]:
        """Return the source and the window of each segment."""
        return [(source, segment.window) for source, each in enumerate(self.segments) for segment in each]

    def locate(self, row: int) -> tuple[int, DecodedRows, int] | None:
        """Return the source of a row of the steps, its window and its position there, or None for padding."""
        return next(self._locate(np.array([row])))

    def sources(self, numbers: Sequence[int]) -> Array:
        """Return each row's source, given each source's number. It is -1 for padding."""
        result = np.full(self.bounds[-1], -1, np.int64)
        counts = [sum(stop - start for _, start, stop in segments) for segments in self.segments]
        result[self.all_targets()] = np.repeat(numbers, counts)
        return result

    def first_places(self) -> list[int | None]:
        """Return the place in the epoch of each step's first row, or None if that is padding."""
        located = self._locate(np.array(self.bounds[:-1]))
        return [None if found is None else found[1].place(found[2]) for found in located]

    def split(self, steps: int) -> tuple["StepRows", "StepRows"]:
        edge, done, targets = self.bounds[steps], 0, self.all_targets()
        before: list[list[Segment]] = [[] for _ in self.segments]
        after: list[list[Segment]] = [[] for _ in self.segments]
        for source, segments in enumerate(self.segments):
            for window, start, stop in segments:
                middle = start + int(np.searchsorted(targets[done : done + stop - start], edge))
                if start < middle:
                    before[source].append(Segment(window, start, middle))
                if middle < stop:
                    after[source].append(Segment(window, middle, stop))
                done += stop - start
        early, late = targets[targets < edge], targets[targets >= edge] - edge
        bounds = [bound - edge for bound in self.bounds[steps:]]
        return (
            StepRows(before, lambda: early, self.bounds[: steps + 1], self.real_rows[:steps], []),
            StepRows(after, lambda: late, bounds, self.real_rows[steps:], self.used_up),
        )

    def _locate(self, rows: Array) -> Iterator[tuple[int, DecodedRows, int] | None]:
        segments = [(source, segment) for source, each in enumerate(self.segments) for segment in each]
        ends = np.cumsum([stop - start for _, (_, start, stop) in segments])
        numbers = np.full(self.bounds[-1], -1)
        numbers[self.all_targets()] = np.arange(sum(self.real_rows))
        wanted = numbers[rows]
        for number, at in zip(wanted.tolist(), np.searchsorted(ends, wanted, "right").tolist(), strict=True):
            if number < 0:
                yield None
            else:
                source, (window, _, stop) = segments[at]
                yield source, window, stop - (int(ends[at]) - number)


class StepReader:
    """Has a buffer for each source and lane. Only the consumer's thread calls it.

    With `stores` it has none, and never waits for a window. They must be open before `take`.
    """

    def __init__(
        self, ordering: Ordering, share: Share, new_buffer: Callable[[int], LaneBuffer], stores: Stores | None
    ) -> None:
        self._ordering, self._stores, self._sources = ordering, stores, range(len(ordering.group_rows))
        # Source by source, and in each lane by lane.
        self.buffers = [] if stores else [new_buffer(number) for number in self._sources for _ in share.lanes]
        self._orders: deque[tuple[EpochPlan, Order]] = deque(maxlen=2)  # of this epoch and the next

    def add_epoch(self, plan: EpochPlan) -> None:
        order: Order
        if isinstance(plan, LengthPlan):
            order = plan
        elif self._stores:
            order = FullEpoch(self._ordering.proportions, self._ordering.seed or 0, plan)
        else:
            order = LaneOrder(self._ordering, plan)
        self._orders.append((plan, order))
        if self.buffers:
            assert not isinstance(order, FullEpoch)
            for buffer, parts in zip(self.buffers, order.parts_by_source(), strict=True):
                buffer.add_epoch(parts)

    def take(self, plan: EpochPlan, step: int, steps: int) -> StepRows | LaneBuffer:
        """Take as many of these steps as the filled windows allow, or else return a buffer that lacks rows."""
        order, sizes = next(order for its_plan, order in self._orders if its_plan is plan), plan.sizes(step, steps)
        used_up = list[tuple[LaneBuffer, Window]]()
        if self._stores:
            assert not isinstance(order, LaneOrder)
            by_source = enumerate(order.draws(step, sizes))
            segments = [[_in_store(self._stores, source, each) for each in draws] for source, draws in by_source]
        else:
            assert not isinstance(order, FullEpoch)
            drawn = order.drawn(step, sizes)
            lacks = drawn > [buffer.available for buffer in self.buffers]
            if lacks[-1].any():
                # `lacks` is [steps, buffers], so this is the first step that lacks rows, and a buffer that it needs.
                steps, lacking = divmod(int(lacks.argmax()), len(self.buffers))
                if not steps:
                    return self.buffers[lacking]
                sizes = sizes[:steps]
            segments, lanes = [[] for _ in self._sources], sizes.shape[1]
            for number, (buffer, count) in enumerate(zip(self.buffers, drawn[len(sizes) - 1].tolist(), strict=True)):
                used_up += [(buffer, window) for window in buffer.take(count, segments[number // lanes])]
        real_rows, room, bounds = plan.bounds(sizes)
        sources = partial(order.sources, step, sizes) if len(segments) > 1 else None
        # A store gives its rows step by step, as one lane would.
        targets = partial(_targets, sizes.reshape(-1, 1) if self._stores else sizes, room, sources)
        return StepRows(segments, targets, bounds, real_rows, used_up)


def ordering_of(recipe: Recipe, seed: int | None, window_rows: int, stripes: Sequence[int]) -> Ordering:
    groups = [source.group_rows for source in recipe.sources]
    earlier = {number: source.group_rows for number, source in recipe.earlier.items()}
    return Ordering(recipe.mixture.proportions, groups, earlier, seed, window_rows, stripes)


def sources_read(recipe: Recipe, plan: EpochPlan) -> list[Source]:
    """Return the sources that a plan's epoch draws from."""
    quotas = recipe.mixture.proportions.quotas(plan.position) if recipe.earlier else ()
    earlier = [recipe.earlier[number] for number, quota in enumerate(quotas) if quota.cycle.files]
    return earlier if earlier and recipe.mixture.weights is None else earlier + recipe.sources


def _in_store(stores: Stores, source: int, draws: StoreDraws) -> Segment:
    store = stores.opened[stores.recipe.source(source, draws.is_earlier)]
    return Segment(StoreView(store, *draws), 0, len(draws.samples))


def _targets(sizes: Array, room: int | None, find_sources: Callable[[], Array] | None) -> Array | None:
    """Return where each row goes in the steps' batches, or None if the rows go there in the order that they have.

    Rows are taken source by source, and in each source lane by lane. A batch has the rows of each lane in turn.
    """
    is_in_order = sizes.shape[1] == 1 and (room is None or sizes.min() == room)
    if is_in_order and not find_sources:
        return None
    targets = np.arange(sizes.sum())
    if not is_in_order:
        rooms = np.full_like(sizes, room) if room else sizes
        by_lane = sizes.T.ravel()
        starts = (np.cumsum(rooms).reshape(sizes.shape) - rooms).T.ravel()
        targets += np.repeat(starts - (np.cumsum(by_lane) - by_lane), by_lane)
    if not find_sources:
        return targets
    sources = find_sources()
    # NumPy sorts narrow integers by radix.
    return targets[np.argsort(sources.astype(np.min_scalar_type(sources.max(initial=0))), kind="stable")]
