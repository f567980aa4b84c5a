"""The pipeline: windows are filled, runs of batches are gathered from them, and come out in order.

The consumer's thread does all scheduling, between batches, so there is no coordinator thread and no
state to lock. A task is submitted only when its inputs are complete, so no task waits for another.
A run is several batches in one native call: each return to Python may wait milliseconds for the GIL.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rowfeed._columns.rows import Rows
from rowfeed._errors import DataError
from rowfeed._loader.budget import Budget
from rowfeed._loader.delivery import Delivery
from rowfeed._loader.feed import Feed
from rowfeed._loader.supply import Supply, Taken
from rowfeed._order.plan import EpochPlan
from rowfeed._runtime.buffers import BufferPool
from rowfeed._runtime.tally import Tally
from rowfeed._runtime.threads import ThreadPool
from rowfeed._windows.workspaces import Workspaces

_RUN_BYTES = 16 << 20
_RUN_STEPS = 256
# With a transform, a run is as many batches as take about this long.
_RUN_SECONDS = 0.004
# Or, in processes, this long. That includes their wait behind other runs.
_PROCESS_RUN_SECONDS = 0.15
_TRAINER_SECONDS = 1.0


@dataclass
class Run:
    """Consecutive batches that one task makes."""

    epoch: int
    first_step: int  # in its epoch
    first_spare_place: int  # keys the random numbers of a batch that is all padding
    taken: Taken
    # What the task leaves: the steps up to the first error.
    steps: deque[Any] = field(default_factory=deque)
    error: BaseException | None = None
    size: int = 0
    seconds: float = 0.0


class Stream:
    def __init__(
        self,
        supply: Supply,
        plan: EpochPlan,
        delivery: Delivery,
        budget: Budget,
        tally: Tally,
        on_held: Callable[[int], None],
    ) -> None:
        delivery.open()
        budget = replace(budget, threads=budget.threads + delivery.waiting_threads)
        self.plan, self.step = plan, 0  # the next step to plan
        self._supply, self._delivery, self._budget = supply, delivery, budget
        self._tally, self._on_held = tally, on_held
        self.pool, self.hand_over = ThreadPool(budget.threads), delivery.hand_over
        self._buffers = BufferPool(budget.batches, delivery.allocate)
        self._workspaces: dict[Rows, Workspaces] = {}
        self._feeds = supply.open(plan.share, self._new_feed)
        self._following: EpochPlan | None = None
        supply.add_epoch(plan)
        self._pending: deque[tuple[Run, Future[None]]] = deque()
        self._run_seconds = _PROCESS_RUN_SECONDS if delivery.processes else _RUN_SECONDS
        # Runs start as single steps, until one shows how large and slow they are.
        self._step_bytes, self._step_seconds = 0.0, self._run_seconds
        self._started, self._waited = time.perf_counter(), 0.0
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
                self._wait("batches", made)
            made.result()
            self._on_held(self._held())
            self._pending.popleft()
            if run.steps:
                self._step_bytes = max(run.size / len(run.steps), 0.9 * self._step_bytes, 1)
                self._step_seconds = run.seconds / len(run.steps)
            for feed, window in run.taken.used_up:
                feed.release(window)
            if self.pool.size and not run.error:
                self._schedule(stop, read_past_epoch)
            yield run

    def begin_next_epoch(self) -> None:
        self.plan, self._following, self.step = self._following or self._add_next_epoch(), None, 0

    def close(self) -> None:
        self._closed = True
        self._delivery.abandon()
        self.pool.close()
        self._buffers.close()
        self._pending.clear()
        for feed in self._feeds:
            feed.close()
        self._feeds.clear()

    def _new_feed(self, rows: Rows, share_of_memory: float) -> Feed:
        budget = replace(self._budget, memory=int(self._budget.memory * share_of_memory))
        # A workspace remembers pages by their file's number, so sources cannot share one.
        if rows not in self._workspaces:
            self._workspaces[rows] = Workspaces(budget.scratch, budget.fetch, budget.threads)
        filler = rows.filler(self._workspaces[rows], self._tally)
        return Feed(filler, self.pool, budget.window, rows.window_row_bytes, self.plan.share.cut.batch)

    def _add_next_epoch(self) -> EpochPlan:
        following = self.plan.following()
        self._supply.add_epoch(following)
        return following

    def _schedule(self, stop: int, read_past_epoch: bool) -> None:
        for feed in self._feeds:
            feed.advance()
        is_drained = not self._following and all(feed.drained for feed in self._feeds)
        if is_drained and (read_past_epoch or self._has_time_to_spare()):
            self._following = self._add_next_epoch()
            for feed in self._feeds:
                feed.advance()
        threads, step_bytes = self.pool.size, self._step_bytes or self._budget.batches + 1
        depth = self._delivery.waiting_threads or threads + (3 if threads and self._delivery.has_more_to_do else 1)
        steps = min(_RUN_BYTES, self._budget.batches / depth) / step_bytes
        if self._delivery.transforms:
            steps = min(steps, self._run_seconds / max(self._step_seconds, 1e-9) if threads else 1)
        steps = max(1, min(int(steps), _RUN_STEPS))
        # However large batches are, each process needs one.
        depth = max(self._delivery.processes + 1, min(depth, int(self._budget.batches / (steps * step_bytes))))
        while self.step < stop and len(self._pending) < depth:
            plan = self.plan
            if not (taken := self._supply.take(plan, self.step, min(steps, stop - self.step))):
                return
            run = Run(plan.position.epoch, plan.position.steps + self.step, plan.rows + plan.share.lanes[0], taken)
            self.step += len(taken.real_rows)
            self._pending.append((run, self.pool.submit(partial(self._make, run))))

    def _has_time_to_spare(self) -> bool:
        """Whether a consumer has long been slower than the workers, as a trainer is."""
        elapsed = time.perf_counter() - self._started
        return bool(self.pool.size) and elapsed > _TRAINER_SECONDS and self._waited < elapsed / 4

    def _wait(self, what: str, future: Future[None]) -> None:
        start = time.perf_counter()
        self._tally.time(f"waiting for {what}", self.pool.wait, future)
        self._waited += time.perf_counter() - start

    def _wait_for_rows(self) -> None:
        if feed := self._supply.lacking(self.plan, self.step):
            feed.advance(starving=not feed.filled)
            if feed.filled:
                self._wait("windows", feed.filled)

    def _held(self) -> int:
        batches = sum(run.size for run, _ in self._pending) + self._buffers.idle_bytes
        return batches + sum(each.held for each in self._workspaces.values()) + sum(feed.held for feed in self._feeds)

    def _make(self, run: Run) -> None:
        """On a worker."""
        start = time.perf_counter()
        try:
            if self._make_steps(run, run.taken):
                # Go batch by batch, so that the fault comes at its place in the order.
                faults = (self._make_steps(run, run.taken.only(step)) for step in range(len(run.taken.real_rows)))
                run.error = next(filter(None, faults), None)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and not self.pool.size:
                raise
            run.error = error
        run.seconds = time.perf_counter() - start

    def _make_steps(self, run: Run, taken: Taken) -> Exception | None:
        """A fault in the data is returned, to tell it from an error of a transform, which must not run twice."""
        try:
            values, size = self._tally.time("gather", taken.gather, self._buffers)
        except (DataError, OSError) as fault:
            return fault
        run.size += size
        batches = self._tally.time("convert", self._delivery.convert, values)
        if not self._delivery.has_more_to_do:
            run.steps += batches
            return None
        places = [run.first_spare_place if place is None else place for place in taken.first_places()]
        for step in self._delivery.finish(batches, run.epoch, places, run.first_step + len(run.steps)):
            run.steps.append(step)
            if self._closed:
                break
        return None
