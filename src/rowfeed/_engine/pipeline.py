"""The pipeline: windows are filled, and runs of batches are gathered from them and come out in order.

The consumer's thread does all scheduling, between batches, so there is no coordinator thread and no
state to lock. A task is submitted only when its inputs are complete, so no task waits for a queued one.
A run is several batches in one gather. Where only arrays and strings are left to wrap, the consumer does that as it
hands them over, and the worker never takes the GIL.

`close` may come from any thread, or from a signal handler. It only sets flags and wakes the consumer,
and the memory is freed by whichever of the two is the last to leave the pipeline.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any, Protocol

from rowfeed._arrays import Array
from rowfeed._columns.keys import Oversized
from rowfeed._columns.row_work import RowStage
from rowfeed._core import BufferPool, Gather
from rowfeed._engine.budget import Budget
from rowfeed._engine.gather import Gatherer
from rowfeed._engine.lane import LaneBuffer
from rowfeed._engine.recipe import Recipe
from rowfeed._engine.steps import StepReader, StepRows, ordering_of, sources_read
from rowfeed._engine.stores import Stores
from rowfeed._engine.window import Window
from rowfeed._engine.workspace import Workspace
from rowfeed._errors import DataError
from rowfeed._order import hashing
from rowfeed._order.plan import EpochPlan
from rowfeed._runtime.arguments import size_text
from rowfeed._runtime.pages import Bytes
from rowfeed._runtime.sharing import Crew
from rowfeed._runtime.tally import Tally
from rowfeed._runtime.threads import TaskGroup, ThreadPool

_RUN_BYTES = 16 << 20
_RUN_STEPS = 1024
# With a transform, a run is as many batches as take about this long.
_RUN_SECONDS = 0.004
# Or, in processes, this long. That includes their wait behind other runs.
_PROCESS_RUN_SECONDS = 0.15
_TRAINER_SECONDS = 1.0
_NO_ROW_WORK = RowStage()


@dataclass
class Run:
    """Consecutive steps that one task makes."""

    plan: EpochPlan
    first_step: int  # in the plan
    rows: StepRows
    most_bytes: int
    work: Gather | None = None  # if it was started ahead
    # What the task leaves: the steps up to the first error, and those that it did not get to.
    steps: deque[Any] = field(default_factory=deque)
    error: BaseException | None = None
    rest: "Run | None" = None
    size: int = 0
    seconds: float = 0.0
    masked: Sequence[tuple[int, str]] = ()  # the step in the run, and the key, of each file that was masked


class Finisher(Protocol):
    """Turns gathered values into the steps that a user gets."""

    allocate: Callable[[int], Bytes] | None  # for batches, if the core's own memory will not do
    transforms: bool
    processes: int
    # If set, the consumer's thread calls it with each step, and hands over its result.
    hand_over: Callable[[Any], Any] | None
    # Whether `finish` then has nothing to do, so that the consumer's thread may call that too.
    converts_late: bool
    # Whether that still reads the step's windows.
    finishes_late: bool
    # Whether it has more to do than to wrap arrays.
    is_slow: bool

    def finish(self, values: Sequence[Sequence[Any]], run: Run) -> Iterator[Any]:
        """Yield the run's steps, given each key's value in each of them. Runs on a worker thread."""

    def abandon(self) -> None:
        """Wake the threads that wait in `finish`."""


class Pipeline:
    """Reads the steps of `plan` and of the epochs after it. `on_held` gets the bytes held, and their explanation.

    With `stores`, the order is a full shuffle of their rows, and there are no windows to fill.
    `row_seed` decides the rows' random choices, also where `seed` is None since nothing is shuffled.
    """

    def __init__(
        self,
        recipe: Recipe,
        seed: int | None,
        window_rows: int,
        plan: EpochPlan,
        finisher: Finisher,
        budget: Budget,
        tally: Tally,
        on_held: Callable[[int, Callable[[], str]], None],
        into: Sequence[Array] = (),
        stores: Stores | None = None,
        stripes: Sequence[int] = (),
        row_seed: int = 0,
    ) -> None:
        # Beyond the loader's `threads`, since these only wait. Each process has one run and the next.
        self._waiting_threads = 2 * finisher.processes + 2 if finisher.processes else 0
        self._budget = budget = replace(budget, threads=budget.threads + self._waiting_threads)
        self.plan, self.step = plan, 0  # the next step to schedule
        self._finisher, self._tally, self._on_held = finisher, tally, on_held
        self.pool, self.hand_over = ThreadPool(budget.threads), finisher.hand_over
        self._crew = Crew(self.pool, budget.threads - self._waiting_threads, budget.row_work)
        self._row_seed, self._has_row_work = row_seed, bool(recipe.draft.row_work)
        self._batches = BufferPool(budget.batches, finisher.allocate)
        # Runs that are written into given arrays take no memory, and are bound only by the windows that they hold.
        self._runs_bytes = budget.window if into else budget.batches
        self._gatherer = Gatherer(recipe, self._batches, not finisher.finishes_late, into)
        self._workspace = Workspace(budget, all(source.is_local for source in recipe.sources), tally)
        self._stores, self._is_native = stores, finisher.converts_late and not self._has_row_work
        self._reader: StepReader | None = StepReader(
            ordering_of(recipe, seed, window_rows, stripes), plan.share, partial(self._new_buffer, recipe), stores
        )
        self._reader.add_epoch(plan)
        self._following: EpochPlan | None = None
        self._pending: deque[tuple[Run, TaskGroup]] = deque()
        self._current: Run | None = None  # whose steps are being handed over
        self._run_seconds = _PROCESS_RUN_SECONDS if finisher.processes else _RUN_SECONDS
        # Runs start as single steps, until one shows how large and slow they are.
        self._step_bytes, self._step_seconds = 0.0, self._run_seconds
        # A run holds on to its windows, so it must not be a large part of one, however small its batches are.
        shares = recipe.mixture.weights or [1]
        row_bytes = sum(
            share / sum(shares) * source.window_row_bytes for share, source in zip(shares, recipe.sources, strict=True)
        )
        self._least_step_bytes = row_bytes * plan.share.cut.batch * len(plan.share.lanes)
        self._largest_step = 0
        self._started, self._waited = time.perf_counter(), 0.0
        self._is_in_use = False

    def next_run(self, stop: int, read_past_epoch: bool | None) -> Run | None:
        """Return the next steps, or None if the pipeline is closed. No step from `stop` on is made.

        All steps of the run before must have been handed over. With `read_past_epoch=None`, the next
        epoch is read ahead only if the consumer leaves time for it.
        """
        if self.pool.forked:
            raise RuntimeError("An iterator cannot go on in a forked process. There, go on with loader.steps().")
        self._is_in_use = True
        try:
            return (
                self._next_run(self._reader, stop, read_past_epoch) if self._reader and not self.pool.closed else None
            )
        finally:
            self._is_in_use = False
            if self.pool.closed:
                self._free()

    def begin_next_epoch(self) -> None:
        self.plan, self._following, self.step = self._following or self._add_next_epoch(), None, 0

    def close(self) -> None:
        self.pool.cancel()
        self._finisher.abandon()
        self.pool.close()
        if not self._is_in_use:
            self._free()

    def _free(self) -> None:
        reader, self._reader, current, self._current = self._reader, None, self._current, None
        self._pending.clear()
        if current:
            # An iterator that the user still holds refers to this run.
            current.steps.clear()
            current.rows, current.rest, current.work = replace(current.rows, segments=[], used_up=[]), None, None
        self._workspace.close()
        self._batches.close()
        for buffer in reader.buffers if reader else ():
            buffer.close()

    def _new_buffer(self, recipe: Recipe, number: int) -> LaneBuffer:
        share = recipe.sources[number].window_row_bytes / recipe.window_row_bytes
        sizes = int(self._budget.window * share), int(self._workspace.cache_bytes * share) // self._budget.lanes
        return LaneBuffer(partial(recipe.source, number), self._workspace, self.pool, *sizes, self.plan.share.cut.batch)

    def _add_next_epoch(self) -> EpochPlan:
        following = self.plan.following()
        if reader := self._reader:
            reader.add_epoch(following)
        return following

    def _next_run(self, reader: StepReader, stop: int, read_past_epoch: bool | None) -> Run | None:
        self.pool.resume()
        if self._stores and not self._open_stores(self._stores):
            return None
        if self._current:
            _release(self._current.rows.used_up)
        while (lacking := self._schedule(reader, stop, read_past_epoch)) and not self._pending:
            lacking.advance(starving=not lacking.filled)
            if lacking.filled and not self._wait("windows", lacking.filled):
                return None
        run, made = self._pending[0]
        if not self._wait("batches", made):
            return None
        made.check()
        if self._is_native:
            self._make(run)
        self._largest_step = max(self._largest_step, run.size // max(len(run.steps), 1))
        self._on_held(self._held(reader), partial(self._floor, reader))
        self._current, _ = self._pending.popleft()
        if run.rest:
            self._pending.appendleft(self._start(run.rest))
        if run.steps:
            self._step_bytes = max(run.size / len(run.steps), 0.9 * self._step_bytes, self._least_step_bytes)
            self._step_seconds = run.seconds / len(run.steps)
        if not self._finisher.finishes_late:
            _release(run.rows.used_up)
        if self.pool.size and not run.error:
            self._schedule(reader, stop, read_past_epoch)
            self._workspace.stand_aside()
        return run

    def _open_stores(self, stores: Stores) -> bool:
        """Returns False if the pipeline is closed."""
        if not stores.opened.keys() >= set(sources := sources_read(stores.recipe, self.plan)):
            try:
                self._tally.time("waiting for windows", stores.open, sources, self._budget, self.pool, self._tally)
            except CancelledError:
                return False
        return True

    def _schedule(self, reader: StepReader, stop: int, read_past_epoch: bool | None) -> LaneBuffer | None:
        """Start all fills and runs that there is room for. Returns the buffer that the next run waits for, if any."""
        for buffer in reader.buffers:
            buffer.advance()
        is_drained = not self._following and all(buffer.drained for buffer in reader.buffers)
        if is_drained and (self._has_time_to_spare() if read_past_epoch is None else read_past_epoch):
            self._following = self._add_next_epoch()
            for buffer in reader.buffers:
                buffer.advance()
        threads, step_bytes = self.pool.size, self._step_bytes or self._runs_bytes + 1
        depth = self._waiting_threads or threads + (3 if threads and self._finisher.is_slow else 1)
        run_bytes = min(_RUN_BYTES, self._runs_bytes / depth)
        steps = run_bytes / step_bytes
        if self._finisher.transforms:
            steps = min(steps, self._run_seconds / max(self._step_seconds, 1e-9) if threads else 1)
        steps = max(1, min(int(steps), _RUN_STEPS))
        # However large batches are, each process needs one.
        depth = max(self._finisher.processes + 1, min(depth, int(self._runs_bytes / (steps * step_bytes))))
        while self.step < stop and len(self._pending) < depth:
            rows = reader.take(self.plan, self.step, min(steps, stop - self.step))
            if isinstance(rows, LaneBuffer):
                return rows
            run = Run(self.plan, self.step, rows, int(2 * run_bytes))
            self.step += len(rows.real_rows)
            self._pending.append(self._start(run))
        return None

    def _start(self, run: Run) -> tuple[Run, TaskGroup]:
        made = TaskGroup(self.pool, is_urgent=True)
        if not self._is_native:
            return run, made.add(partial(self._make, run))
        # A row that could not be read is met again when the run's turn has come.
        with suppress(DataError, OSError):
            run.work = self._prepare(run)
            made.add(run.work)
        return run, made

    def _prepare(self, run: Run) -> Gather:
        return self._gatherer.prepare(run.rows, run.first_step * run.plan.share.cut.batch, run.most_bytes)

    def _has_time_to_spare(self) -> bool:
        """Whether a consumer has long been slower than the workers, as a trainer is."""
        elapsed = time.perf_counter() - self._started
        return bool(self.pool.size) and elapsed > _TRAINER_SECONDS and self._waited < elapsed / 4

    def _wait(self, what: str, tasks: TaskGroup) -> bool:
        """Returns False if the pipeline is closed."""
        if not tasks.done:
            start = time.perf_counter()
            self._tally.time(f"waiting for {what}", self.pool.wait, tasks)
            self._waited += time.perf_counter() - start
        return not self.pool.closed

    def _held(self, reader: StepReader) -> int:
        batches = sum([run.size for run, _ in self._pending]) + self._batches.idle_bytes
        batches += self._stores.held if self._stores else 0
        batches += self._crew.take_held() if self._has_row_work else 0
        return batches + self._workspace.take_held() + sum([buffer.held for buffer in reader.buffers])

    def _floor(self, reader: StepReader) -> str:
        """Name the largest thing that cannot be made smaller, and what would help."""
        page, where = self._workspace.largest_page
        rewrite = "Raise memory=, lower threads=, or write the file with smaller pages"
        rows = sum(buffer.floor for buffer in reader.buffers)
        floors = [
            (self._largest_step + rows, "one batch, with its decoded rows,", "Raise memory=, or lower batch_size="),
            (
                self._crew.largest_part,
                "one image or clip, while it is decoded,",
                "Raise memory=, or store smaller ones",
            ),
            (page * 2 * self._workspace.threads, f"a page of {size_text(page)} in {where}, on each thread,", rewrite),
            (
                self._workspace.cursors.floor,
                "PyArrow's reader, with the pages and dictionaries of one column,",
                rewrite,
            ),
        ]
        size, what, repair = max(floors)
        return f"The floor is {what} which takes up to {size_text(size)}. {repair}."

    def _make(self, run: Run) -> None:
        """Gather and finish one run of steps."""
        start = time.perf_counter()
        try:
            steps = self._finisher.finish(self._gather(run), run)
            run.steps.extend(steps if self._is_native else takewhile(lambda _: not self.pool.closed, steps))
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and (self._is_native or not self.pool.size):
                raise
            run.error, run.rest = error, None
        run.seconds = time.perf_counter() - start

    def _row_stage(self, run: Run) -> RowStage:
        return RowStage(self._crew, hashing.key(hashing.ROWS, self._row_seed, run.plan.position.epoch))

    def _gather(self, run: Run) -> list[Sequence[Any]]:
        """Gather the run, or as much of its front as fits and has no fault, so that an error keeps its place."""
        whole = run.rows
        while True:
            try:
                work, run.work = run.work, None
                if not work:
                    work = self._prepare(run)
                    work.run()
                self._tally.add("seconds", "gather", work.seconds)
                stage = self._row_stage(run) if self._has_row_work else _NO_ROW_WORK
                values, run.size = self._tally.time(
                    "gather", self._gatherer.collect, work, run.rows, run.most_bytes, stage
                )
                run.masked = stage.masked
                return values
            except (DataError, OSError, Oversized):
                if len(run.rows.real_rows) == 1:
                    raise
            steps = len(run.rows.real_rows) // 2
            run.rows, rest = whole.split(steps)
            run.rest = Run(run.plan, run.first_step + steps, rest, run.most_bytes)


def _release(used_up: list[tuple[LaneBuffer, Window]]) -> None:
    while used_up:
        buffer, window = used_up.pop()
        buffer.release(window)
