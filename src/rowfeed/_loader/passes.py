"""A loader's position, and the passes that move it.

The position moves when a batch is handed over, never when one is made. Trainers peek, leave passes
early, stop by `len()` without asking for more, and set epochs that are current or just over; the
rules here are those under which none of that loses or repeats a row.
"""

from collections.abc import Callable, Generator, Iterator
from typing import Any

from rowfeed._engine.pipeline import Pipeline
from rowfeed._errors import warn
from rowfeed._loader.statistics import Statistics
from rowfeed._order.plan import EpochPlan
from rowfeed._order.position import Position

# Gives a pipeline from a position. It may use the one that is paused there, if any.
PipelineFrom = Callable[[Position, Pipeline | None], Pipeline]

# A peek and a sanity check are normal. More restarts than that are likely a mistake.
_RESTARTS_BEFORE_WARNING = 3


class Passes:
    def __init__(self, statistics: Statistics, shuffle: bool) -> None:
        self._statistics = statistics
        self._pass_start = Position()
        # The position is `_steps` steps into `_plan`, or without a plan the start of the pass.
        self._plan: EpochPlan | None = None
        self._steps = 0
        self._pipeline: Pipeline | None = None
        self._iterator_token: object | None = None  # stands for the one iterator that may go on
        self._ended_epoch_may_be_set = self._next_pass_is_empty = False
        self._restarts, self._may_warn_of_restarts = 0, shuffle
        self._has_ended_an_epoch = False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pipeline": None, "_iterator_token": None}

    @property
    def position(self) -> Position:
        return self._plan.after(self._steps) if self._plan else self._pass_start

    def set_epoch(self, epoch: int) -> None:
        current = self.position.epoch
        # A trainer that saved in the last step of an epoch comes back to that epoch.
        self._next_pass_is_empty = self._ended_epoch_may_be_set and epoch == current - 1
        if not self._next_pass_is_empty:
            self._ended_epoch_may_be_set = False
            if epoch != current:
                self.load(self.position.top_of(epoch))

    def load(self, position: Position) -> None:
        self.halt()
        self._start_passes_at(position)
        self._ended_epoch_may_be_set, self._next_pass_is_empty = position.just_ended, False

    def skip(self, plan: EpochPlan, steps: int) -> None:
        """Move on by some steps from the start of this plan. An iterator that is under way goes on from there."""
        plan.check()
        while steps and steps >= plan.steps:
            steps, plan = steps - plan.steps, plan.following()
            if steps:
                plan.check()
                if not plan.steps:
                    _explain_empty_epoch(plan, one_epoch=False)
                epochs, steps = divmod(steps, plan.steps) if plan.has_equal_epochs else (0, steps)
                plan = plan.following(epochs) if epochs else plan
        self._close_pipeline()
        self._start_passes_at(plan.after(steps))
        # A loop over epochs that comes back to the one that the skip ended must not begin it again.
        self._ended_epoch_may_be_set, self._next_pass_is_empty = self.position.just_ended, False

    def halt(self) -> None:
        """End the current pass and its threads, and free its buffers."""
        self._iterator_token = None
        self._statistics.stop()
        self._close_pipeline()

    def one_pass(self, pipeline_from: PipelineFrom) -> Iterator[Any]:
        if self._next_pass_is_empty:
            self._next_pass_is_empty = self._ended_epoch_may_be_set = False
            return
        if self.position != self._pass_start:
            self._count_restart()
        yield from self._read(pipeline_from, self._pass_start, None, one_epoch=True)

    def steps(self, pipeline_from: PipelineFrom, count: int | None) -> Iterator[Any]:
        if count != 0:
            yield from self._read(pipeline_from, self.position, count, one_epoch=False)

    def _close_pipeline(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        self._statistics.expect_masked(())
        if pipeline:
            pipeline.close()

    def _start_passes_at(self, position: Position) -> None:
        self._pass_start, self._plan, self._restarts = position, None, 0

    def _count_restart(self) -> None:
        self._restarts += 1
        if self._may_warn_of_restarts and self._restarts == _RESTARTS_BEFORE_WARNING:
            self._may_warn_of_restarts = False
            warn(
                f"Epoch {self._pass_start.epoch} keeps being left early and restarted, so it gives the same first "
                "batches. To go on from the last batch, use loader.steps(n); for a new order, call set_epoch()."
            )

    def _open(self, pipeline_from: PipelineFrom, position: Position) -> Pipeline:
        last = self._pipeline
        if not last or self._iterator_token or last.pool.forked or last.plan.after(last.step) != position:
            self.halt()
        pipeline = pipeline_from(position, self._pipeline)
        if pipeline is not self._pipeline:
            self.halt()
        self._pipeline = pipeline
        return pipeline

    def _read(self, pipeline_from: PipelineFrom, start: Position, steps: int | None, one_epoch: bool) -> Iterator[Any]:
        pipeline = self._open(pipeline_from, start)
        self._iterator_token = token = object()
        self._ended_epoch_may_be_set = self._next_pass_is_empty = False
        self._statistics.start()
        # The next epoch is read ahead for those who have shown that they will want it, or who leave time for it.
        read_past_epoch = True if not one_epoch or self._has_ended_an_epoch else None
        try:
            while self._iterator_token is token:
                if self._pipeline is not pipeline:  # after a skip
                    if one_epoch and self.position.epoch != start.epoch:
                        return
                    self._pipeline = pipeline = pipeline_from(self.position, None)
                    self._ended_epoch_may_be_set = False
                self._plan, self._steps = plan, _ = pipeline.plan, pipeline.step
                plan.check()
                count = min(plan.steps - pipeline.step, plan.steps if steps is None else steps)
                is_last, given = one_epoch or steps == count, 0
                if count:
                    given = yield from self._hand_over(pipeline, count, is_last, read_past_epoch)
                else:
                    _explain_empty_epoch(plan, one_epoch)
                    self._end_steps(pipeline, is_last)
                if is_last and given == count:
                    return
                if given < count and self._pipeline is pipeline:  # the interpreter is exiting
                    break
                steps = None if steps is None else steps - given
            raise _superseded()
        finally:
            if self._iterator_token is token:
                self.halt()

    def _hand_over(
        self, pipeline: Pipeline, count: int, is_last: bool, read_past_epoch: bool | None
    ) -> Generator[Any, None, int]:
        """Yield these steps, or fewer if the pipeline is closed meanwhile, and return how many there were."""
        statistics, finish, stop = self._statistics, pipeline.hand_over, pipeline.step + count
        given = 0
        while run := pipeline.next_run(stop, read_past_epoch):
            take = run.steps.popleft
            if run.masked:
                statistics.expect_masked(run.masked)
            for rows in run.rows.real_rows[: len(run.steps)]:
                try:
                    step = take()
                except IndexError:  # the pipeline has just been closed
                    break
                # In a list, so that this frame does not keep the batch alive.
                step = [finish(step) if finish else step]
                if self._pipeline is not pipeline:
                    break
                given += 1
                self._steps += 1
                statistics.rows += rows
                statistics.batches += 1
                # Trainers that count steps never ask for more, so all is settled before the last.
                if self._steps == stop:
                    self._end_steps(pipeline, is_last)
                    yield step.pop()
                    return given
                yield step.pop()
            if self._pipeline is not pipeline:
                break
            if run.error:
                raise run.error
        return given

    def _end_steps(self, pipeline: Pipeline, is_last: bool) -> None:
        if pipeline.step == pipeline.plan.steps:
            self._start_passes_at(pipeline.plan.end)
            self._has_ended_an_epoch = True
            pipeline.begin_next_epoch()
        if is_last:
            self._iterator_token = None
            self._statistics.stop()
            pipeline.pool.pause()


def _explain_empty_epoch(plan: EpochPlan, one_epoch: bool) -> None:
    if plan.position.steps:
        return
    why = f"{plan.why_empty}, and tail='drop'"
    if not one_epoch:
        raise ValueError(f"The loader has no batches to give: {why if plan.rows else 'the dataset has no rows'}.")
    if plan.rows:
        warn(f"The epoch is empty: {why}.")


def _superseded() -> RuntimeError:
    return RuntimeError(
        "This iterator cannot go on: its loader was closed, moved to another position, or iterated again. "
        "A loader has one position; for two at once, make two loaders."
    )
