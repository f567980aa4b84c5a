"""Gathers the samples of some steps from their windows into batches. There is one way for all sources and lanes."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from rowfeed import _core
from rowfeed._arrays import Array, int64s
from rowfeed._columns.keys import Gathered, Oversized
from rowfeed._columns.row_work import RowStage
from rowfeed._engine.recipe import Recipe
from rowfeed._engine.steps import StepRows
from rowfeed._errors import DataError


class Gatherer:
    """Any thread may use it. With `into`, which has an array for each key, the batches are slices of those."""

    def __init__(
        self, recipe: Recipe, pool: _core.BufferPool, makes_objects_early: bool, into: Sequence[Array] = ()
    ) -> None:
        self._recipe, self._pool, self._early, self._into = recipe, pool, makes_objects_early, into
        self._dtypes = [buffer.dtype for buffer in recipe.draft.buffers]
        pairs = zip(recipe.sources, recipe.buffer_numbers, strict=True)
        programs = [source.program.for_core(numbers) for source, numbers in pairs]
        self._for_core = _core.Recipe([buffer.for_core() for buffer in recipe.draft.buffers], programs)

    def gather(self, rows: StepRows, stage: RowStage | None = None) -> list[Sequence[Any]]:
        """Return each key's value in each step, however much memory they take."""
        work = self.prepare(rows, 0, sys.maxsize)
        work.run()
        return self.collect(work, rows, sys.maxsize, stage or RowStage())[0]

    def prepare(self, rows: StepRows, first_row: int, most_bytes: int) -> _core.Gather:
        """Return the core's part of the work, or raise the error of a row that could not be read.

        `first_row` is the steps' place in `into`.
        """
        segments = [
            [(window.for_core, window.served(start, stop)) for window, start, stop in each] for each in rows.segments
        ]
        into = [array[first_row : first_row + rows.bounds[-1]] for array in self._into]
        return _core.Gather(self._for_core, segments, rows.bounds, rows.targets, self._pool, most_bytes, into)

    def collect(
        self, work: _core.Gather, rows: StepRows, most_bytes: int, stage: RowStage
    ) -> tuple[list[Sequence[Any]], int]:
        """Return each key's value in each step, and the bytes that they take, once the work is done.

        Several steps that take over `most_bytes` raise `Oversized`.
        """
        recipe = self._recipe
        if work.is_oversized:
            raise Oversized
        if fault := work.fault:
            number, window = rows.windows()[fault.segment]
            source = recipe.source(number, window.is_earlier)
            raise source.explain(fault, recipe.draft.buffers[fault.buffer], *window.origin(fault.slot))
        taken = work.take_buffers()
        gathered = Gathered(
            work,
            rows.bounds,
            rows.real(),
            partial(self._error, rows),
            self._pool,
            most_bytes,
            self._early,
            [np.frombuffer(data, dtype) for (data, _), dtype in zip(taken, self._dtypes, strict=True)],
            [None if starts is None else int64s(starts) for _, starts in taken],
            partial(rows.sources, recipe.mixture.positions),
            partial(_windows, rows),
            work.size,
        )
        for row_work in recipe.draft.row_work:
            row_work(gathered, stage)
        return [key.batches(gathered) for key in recipe.keys.values()], gathered.size

    def _error(self, rows: StepRows, row: int, column: str, problem: str, place: int = 0) -> DataError:
        found = rows.locate(row)
        assert found
        number, window, position = found
        group, its_row = window.origin(window.first_slot(position) + place)
        return self._recipe.source(number, window.is_earlier).error(group, its_row, column, problem)


def _windows(rows: StepRows) -> Iterator[tuple[memoryview, Array]]:
    targets, done = rows.all_targets(), 0
    for window, start, stop in (segment for each in rows.segments for segment in each):
        yield window.memory, targets[done : done + stop - start]
        done += stop - start
