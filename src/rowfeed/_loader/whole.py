"""Reads all rows of a source, in order, through the loader's pipeline and into arrays that hold them all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

from rowfeed._arrays import Array
from rowfeed._engine.budget import Budget
from rowfeed._engine.pipeline import Pipeline, Run
from rowfeed._engine.recipe import Recipe
from rowfeed._order.plan import EpochPlan, Share
from rowfeed._order.position import Position
from rowfeed._runtime.cores import share_of_cores
from rowfeed._runtime.pages import Bytes
from rowfeed._runtime.tally import Tally

_LEAST_THREAD_BYTES = 6 << 20
_MOST_WINDOW_BYTES, _STEP_BYTES = 64 << 20, 2 << 20

# Called on any thread, with the number of a first row and each key's values from there on.
Visit = Callable[[int, Sequence[Array]], None]


class _Visitor:
    processes, transforms, converts_late, finishes_late, is_slow = 0, False, False, False, False

    def __init__(self, visit: Visit) -> None:
        self.visit = visit
        self.allocate: Callable[[int], Bytes] | None = None
        self.hand_over: Callable[[Any], Any] | None = None

    def finish(self, values: Sequence[Sequence[Any]], run: Run) -> Iterator[None]:
        for step, arrays in enumerate(zip(*values, strict=True), run.first_step):
            self.visit(step * run.plan.share.cut.batch, arrays)
            yield None

    def abandon(self) -> None:
        """No visit waits."""


def read_whole(recipe: Recipe, memory: int, visit: Visit, into: Sequence[Array] = ()) -> None:
    """Visit all rows, using about `memory` bytes. `into`, if given, has an array for each key, which is filled."""
    budget = Budget(memory, 1, max(1, min(share_of_cores(), memory // _LEAST_THREAD_BYTES)), window_need=memory)
    window_rows = max(1, int(min(budget.window * 7 // 8, _MOST_WINDOW_BYTES) / recipe.window_row_bytes))
    batch = max(1, min(int(_STEP_BYTES / recipe.window_row_bytes), window_rows // 8))
    plan = EpochPlan(recipe.identity["rows"], Share.of(0, 1, None, batch, "short"), Position())
    with closing(
        Pipeline(recipe, None, window_rows, plan, _Visitor(visit), budget, Tally(), lambda *_: None, into)
    ) as pipeline:
        done = 0
        while done < plan.steps and (run := pipeline.next_run(plan.steps, read_past_epoch=False)):
            if run.error:
                raise run.error
            done += len(run.steps)
