"""Takes the rows of the next steps from the buffers of all sources and lanes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np

from rowfeed._arrays import Array
from rowfeed._engine.lane import LaneBuffer, Segment
from rowfeed._engine.recipe import Recipe
from rowfeed._engine.window import DecodedRows, Window
from rowfeed._order.interleaving import Interleaving
from rowfeed._order.mixing import MixEpoch
from rowfeed._order.plan import EpochPlan, Share
from rowfeed._runtime.caching import cached_property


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
        return [found and found[1].place(found[2]) for found in self._locate(np.array(self.bounds[:-1]))]

    def split(self, steps: int) -> tuple["StepRows", "StepRows"]:
        edge, done, targets = self.bounds[steps], 0, self.all_targets()
        before: list[list[Segment]] = [[] for _ in self.segments]
        after: list[list[Segment]] = [[] for _ in self.segments]
        for source, segments in enumerate(self.segments):
            for window, start, stop in segments:
                middle = start + int(np.searchsorted(targets[done : done + stop - start], edge))
                before[source] += [Segment(window, start, middle)] * (start < middle)
                after[source] += [Segment(window, middle, stop)] * (middle < stop)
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
        for number, at in zip(
            numbers[rows].tolist(), np.searchsorted(ends, numbers[rows], "right").tolist(), strict=True
        ):
            if number < 0:
                yield None
            else:
                source, (window, _, stop) = segments[at]
                yield source, window, stop - (int(ends[at]) - number)


class StepReader:
    """Has a buffer for each source and lane. Only the consumer's thread calls it."""

    def __init__(
        self,
        recipe: Recipe,
        seed: int | None,
        window_rows: int,
        share: Share,
        new_buffer: Callable[[int], LaneBuffer],
        stripes: Sequence[int],
    ) -> None:
        self._stripes = stripes or [0] * len(recipe.sources)
        self._recipe, self._seed, self._window_rows, self._share = recipe, seed, window_rows, share
        # Source by source, and in each lane by lane.
        self.buffers = [new_buffer(number) for number in range(len(recipe.sources)) for _ in share.lanes]
        # Of this epoch and the next.
        self._interleavings: deque[tuple[EpochPlan, Interleaving | None]] = deque(maxlen=2)

    def add_epoch(self, plan: EpochPlan) -> None:
        recipe, proportions, interleaving = self._recipe, self._recipe.mixture.proportions, None
        if proportions.weights is None:
            cycle = proportions.quotas(plan.position)[0].cycle
            is_earlier, stripes = bool(cycle.files), plan.position.stripes_of(cycle, self._stripes[0])
            parts = plan.parts(
                recipe.source(0, is_earlier).group_rows, self._seed, self._window_rows, is_earlier, stripes
            )
        else:
            groups = [source.group_rows for source in recipe.sources]
            earlier = {number: source.group_rows for number, source in recipe.earlier.items()}
            epoch = MixEpoch(proportions, groups, earlier, self._seed, self._window_rows, plan, self._stripes)
            parts = [epoch.parts(source, lane) for source in range(len(groups)) for lane in self._share.lanes]
            interleaving = epoch.interleaving
        self._interleavings.append((plan, interleaving))
        for buffer, its_parts in zip(self.buffers, parts, strict=True):
            buffer.add_epoch(its_parts)

    def take(self, plan: EpochPlan, step: int, steps: int) -> StepRows | LaneBuffer:
        """Take as many of these steps as the filled windows allow, or else return a buffer that lacks rows."""
        lanes, sizes = self._share.lanes, lane_sizes(plan, step, steps)
        interleaving = next(interleaving for its_plan, interleaving in self._interleavings if its_plan is plan)
        # [steps, buffers]: the rows that each has given by the end of each step.
        drawn, firsts = sizes.cumsum(axis=0), None
        if interleaving:
            firsts = np.array([plan.taken(lane, step) for lane in lanes], interleaving.sizes.dtype)
            edges, mine = np.vstack([firsts, firsts + drawn.astype(firsts.dtype)]), slice(lanes.start, lanes.stop)
            drawn = np.hstack([interleaving.drawn(source, edges, mine) for source in range(len(self._recipe.sources))])
            drawn = (drawn[1:] - drawn[0]).astype(np.int64)
        lacks = drawn > [buffer.available for buffer in self.buffers]
        if lacks[-1].any():
            steps, lacking = divmod(int(lacks.argmax()), len(self.buffers))
            if not steps:
                return self.buffers[lacking]
        sizes = sizes[:steps]
        real_rows, room, bounds = step_bounds(plan, sizes)
        taken = StepRows(
            [[] for _ in self._recipe.sources],
            partial(_targets, sizes, room, interleaving, lanes, firsts),
            bounds,
            real_rows,
            [],
        )
        for number, (buffer, count) in enumerate(zip(self.buffers, drawn[steps - 1].tolist(), strict=True)):
            taken.used_up += [(buffer, window) for window in buffer.take(count, taken.segments[number // len(lanes)])]
        return taken


def lane_sizes(plan: EpochPlan, step: int, steps: int) -> Array:
    """Return [steps, lanes]: the rows that each of this rank's lanes gives in these steps."""
    sizes = np.full((steps, len(plan.share.lanes)), min(plan.share.cut.batch, plan.rows))
    # Only an epoch's last two steps can be short.
    if step + steps > plan.steps - 2:
        sizes.T[:] = [plan.lane_rows(lane, step, step + steps) for lane in plan.share.lanes]
    return sizes


def step_bounds(plan: EpochPlan, sizes: Array) -> tuple[list[int], int | None, list[int]]:
    """Return each step's rows, the size to which a lane's rows are padded, and the steps' bounds."""
    cut, (steps, lanes) = plan.share.cut, sizes.shape
    real_rows, room = sizes.sum(axis=1).tolist(), cut.batch if cut.tail == "pad" else None
    return real_rows, room, list(accumulate([room * lanes] * steps if room else real_rows, initial=0))


def by_source(targets: Array, sources: Array) -> Array:
    """Return the targets of each source's rows in turn."""
    # NumPy sorts narrow integers by radix.
    return targets[np.argsort(sources.astype(np.min_scalar_type(sources.max(initial=0))), kind="stable")]


def _targets(
    sizes: Array, room: int | None, interleaving: Interleaving | None, lanes: Sequence[int], firsts: Array | None
) -> Array | None:
    """Return the number in the steps of each buffer's rows in turn. A step has each lane's rows in turn."""
    is_padded = room is not None and sizes.min() < room
    if len(lanes) == 1 and interleaving is None and not is_padded:
        return None
    targets = np.arange(sizes.sum())
    if len(lanes) > 1 or is_padded:
        rooms, by_lane = np.full_like(sizes, room) if room else sizes, sizes.T.ravel()
        starts = (np.cumsum(rooms).reshape(sizes.shape) - rooms).T.ravel()
        targets += np.repeat(starts - (np.cumsum(by_lane) - by_lane), by_lane)
    if interleaving is None or firsts is None:
        return targets
    ranges = zip(lanes, firsts.tolist(), sizes.sum(axis=0).tolist(), strict=True)
    sources = np.concatenate([interleaving.sources(lane, first, first + count) for lane, first, count in ranges])
    return by_source(targets, sources)
