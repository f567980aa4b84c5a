"""The pipeline: windows are filled, runs of batches are gathered from them, and come out in order.

The consumer's thread does all scheduling, between batches, so there is no coordinator thread and no
state to lock. A task is submitted only when its inputs are complete, so no task waits for another.
A run is several batches in one native call: each return to Python may wait milliseconds for the GIL.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from rowfeed._columns.fill import Workspaces
from rowfeed._columns.rows import Rows
from rowfeed._columns.window import Segment, Window
from rowfeed._errors import DataError
from rowfeed._loader.budget import Budget
from rowfeed._loader.delivery import Delivery
from rowfeed._loader.feed import Feed
from rowfeed._order.plan import EpochPlan
from rowfeed._runtime.buffers import BufferPool
from rowfeed._runtime.tally import Tally
from rowfeed._runtime.threads import ThreadPool

_RUN_BYTES = 8 << 20
_RUN_STEPS = 256
# With a transform, a run is as many batches as take about this long.
_RUN_SECONDS = 0.004


@dataclass
class Run:
    """Consecutive batches that one task makes."""

    epoch: int
    first_step: int  # in its epoch
    first_spare_place: int  # keys the random numbers of a batch that is all padding
    segments: list[Segment] = field(default_factory=list)
    bounds: list[int] = field(default_factory=list)
    real_rows: list[int] = field(default_factory=list)  # in each step, without padding
    used_up: list[tuple[Feed, Window]] = field(default_factory=list)
    # What the task leaves: the steps up to the first error.
    steps: deque[Any] = field(default_factory=deque)
    error: BaseException | None = None
    size: int = 0
    seconds: float = 0.0


class Stream:
    def __init__(
        self,
        rows: Rows,
        plan: EpochPlan,
        delivery: Delivery,
        budget: Budget,
        tally: Tally,
        on_held: Callable[[int], None],
    ) -> None:
        self.plan, self.step = plan, 0  # the next step to plan
        self._rows, self._delivery, self._budget, self._tally, self._on_held = rows, delivery, budget, tally, on_held
        self.pool, self.hand_over = ThreadPool(budget.threads + delivery.waiting_threads), delivery.hand_over
        self._buffers = BufferPool(budget.batches, delivery.allocate)
        self._workspaces = Workspaces(budget.scratch)
        self._feeds = [
            Feed(
                rows.filler(self._workspaces, tally),
                self.pool,
                budget.window,
                rows.window_row_bytes,
                plan.share.cut.batch,
            )
            for _ in plan.share.lanes
        ]
        self._following: EpochPlan | None = None
        self._add_epoch(plan)
        self._pending: deque[tuple[Run, Future[None]]] = deque()
        # Runs start as single steps, until one shows how large and slow they are.
        self._step_bytes, self._step_seconds = 0.0, _RUN_SECONDS
        self._closed = False

    def runs(self, steps: int, read_past_epoch: bool) -> Iterator[Run]:
        """The next `steps` steps, which lie in one epoch. No batch beyond them is made."""
        stop = self.step + steps
        while self.step < stop or self._pending:
            if self.pool.forked:
                raise RuntimeError("An iterator cannot go on in a forked process. There, go on with loader.steps().")
            self.pool.resume()
            self._schedule(stop, read_past_epoch)
            if not self._pending:
                self._wait_for_rows()
                continue
            run, made = self._pending[0]
            if not made.done():
                self._tally.time("waiting for batches", self.pool.wait, made)
            made.result()
            self._on_held(self._held())
            self._pending.popleft()
            if run.steps:
                self._step_bytes = max(run.size / len(run.steps), 0.9 * self._step_bytes, 1)
                self._step_seconds = run.seconds / len(run.steps)
            for feed, window in run.used_up:
                feed.release(window)
            if self.pool.size and not run.error:
                self._schedule(stop, read_past_epoch)
            yield run

    def begin_next_epoch(self) -> None:
        if not self._following:
            self._add_epoch(self.plan.following())
        assert self._following
        self.plan, self._following, self.step = self._following, None, 0

    def close(self) -> None:
        self._closed = True
        self.pool.close()
        self._buffers.close()
        self._pending.clear()
        for feed in self._feeds:
            feed.close()
        self._feeds = []

    def _add_epoch(self, plan: EpochPlan) -> None:
        self._following = None if plan is self.plan else plan
        for lane, feed in zip(plan.share.lanes, self._feeds, strict=True):
            feed.add_epoch(plan.parts(lane))

    def _schedule(self, stop: int, read_past_epoch: bool) -> None:
        for feed in self._feeds:
            feed.advance()
        if read_past_epoch and not self._following and all(feed.drained for feed in self._feeds):
            self._add_epoch(self.plan.following())
            for feed in self._feeds:
                feed.advance()
        threads, step_bytes = self.pool.size, self._step_bytes or self._budget.batches + 1
        depth = threads + 3 if threads else 1
        steps = min(_RUN_BYTES, self._budget.batches / depth) / step_bytes
        if self._delivery.transforms:
            steps = min(steps, _RUN_SECONDS / max(self._step_seconds, 1e-9) if threads else 1)
        steps = max(1, min(int(steps), _RUN_STEPS))
        depth = max(1, min(depth, int(self._budget.batches / (steps * step_bytes))))
        while self.step < stop and len(self._pending) < depth and (run := self._plan_run(min(steps, stop - self.step))):
            self._pending.append((run, self.pool.submit(partial(self._make, run))))

    def _plan_run(self, steps: int) -> Run | None:
        """As many of the next steps as the filled windows allow."""
        share = self.plan.share
        sizes = [self.plan.lane_rows(lane, self.step, self.step + steps) for lane in share.lanes]
        for feed, rows in zip(self._feeds, sizes, strict=True):
            if sum(rows) > feed.available:
                steps = min(steps, sum(total <= feed.available for total in accumulate(rows)))
        if not steps:
            return None
        sizes = [rows[:steps] for rows in sizes]
        run = Run(
            self.plan.position.epoch,
            self.plan.position.steps + self.step,
            self.plan.rows + share.lanes[0],
            real_rows=list(map(sum, zip(*sizes, strict=True))),
        )
        padded = share.cut.tail == "pad"
        totals = [share.cut.batch * len(sizes)] * steps if padded else run.real_rows
        run.bounds = list(accumulate(totals, initial=0))
        # One lane's steps adjoin, so they are taken at once. Only an epoch's last step has padding.
        turns = (
            [([sum(sizes[0])], run.bounds[-1])]
            if len(sizes) == 1
            else [(rows, share.cut.batch) for rows in zip(*sizes, strict=True)]
        )
        for turn, full in turns:
            for feed, rows_taken in zip(self._feeds, turn, strict=True):
                run.used_up += [(feed, window) for window in feed.take(rows_taken, run.segments)]
                if padded and rows_taken < full:
                    run.segments.append(Segment(None, 0, full - rows_taken))
        self.step += steps
        return run

    def _wait_for_rows(self) -> None:
        for lane, feed in zip(self.plan.share.lanes, self._feeds, strict=True):
            if feed.available < self.plan.lane_rows(lane, self.step, self.step + 1)[0]:
                feed.advance(starving=not feed.filled)
                if feed.filled:
                    self._tally.time("waiting for windows", self.pool.wait, feed.filled)
                return

    def _held(self) -> int:
        batches = sum(run.size for run, _ in self._pending) + self._buffers.idle_bytes
        return batches + self._workspaces.held + sum(feed.held for feed in self._feeds)

    def _make(self, run: Run) -> None:
        """On a worker."""
        start = time.perf_counter()
        try:
            try:
                self._make_steps(run, run.segments, run.bounds)
            except _GatherFailed:
                # Go batch by batch, so that the error comes at its place in the order.
                for low, high in pairwise(run.bounds):
                    self._make_steps(run, _cut(run.segments, low, high), [0, high - low])
        except _GatherFailed as failure:
            run.error = failure.__cause__
        except Exception as error:
            run.error = error
        run.seconds = time.perf_counter() - start

    def _make_steps(self, run: Run, segments: list[Segment], bounds: list[int]) -> None:
        try:
            values, size = self._tally.time("gather", self._rows.gather, segments, bounds, self._buffers)
        except (DataError, OSError) as error:
            raise _GatherFailed from error
        run.size += size
        batches = self._tally.time("convert", self._delivery.convert, values)
        if not self._delivery.has_more_to_do:
            run.steps += batches
            return
        firsts = [_cut(segments, first_row, first_row + 1)[0] for first_row in bounds[:-1]]
        places = [window.place(start) if window else run.first_spare_place for window, start, _ in firsts]
        for step in self._delivery.finish(batches, run.epoch, places, run.first_step + len(run.steps)):
            run.steps.append(step)
            if self._closed:
                return


class _GatherFailed(Exception):
    """Tells a fault in the data from the same exception out of a transform, which must not run twice."""


def _cut(segments: list[Segment], low: int, high: int) -> list[Segment]:
    """Rows `low` to `high` of the segments."""
    result = []
    for window, start, stop in segments:
        if max(low, 0) < min(high, stop - start):
            result.append(Segment(window, start + max(low, 0), min(start + high, stop)))
        low, high = low - (stop - start), high - (stop - start)
    return result
