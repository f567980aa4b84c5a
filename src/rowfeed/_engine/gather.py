"""Gathers the rows of some steps from their windows into batches. There is one way for all sources and lanes."""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rowfeed._columns.keys import Gathered
from rowfeed._engine.recipe import Recipe
from rowfeed._engine.steps import StepRows
from rowfeed._engine.window import DecodedRows
from rowfeed._errors import DataError
from rowfeed._kernels import gather as kernels
from rowfeed._kernels.tables import Array, address_of
from rowfeed._runtime.buffers import BufferPool
from rowfeed._runtime.turns import end_turn


class Gatherer:
    """Any thread may use it. With `into`, which has an array for each key, the batches are slices of those."""

    def __init__(self, recipe: Recipe, pool: BufferPool, makes_objects_early: bool, into: Sequence[Array] = ()) -> None:
        self._recipe, self._pool, self._early, self._into = recipe, pool, makes_objects_early, into
        self._buffers = buffers = recipe.draft.buffers
        # Buffers with the same layout share the starts of the first of them.
        self._leaders = [buffer.layout and [each.layout for each in buffers].index(buffer.layout) for buffer in buffers]
        self._row_bytes = [buffer.row_width * buffer.dtype.itemsize for buffer in buffers]
        self._stages, self._scratch_bytes = list[int](), max(source.program.scratch_bytes for source in recipe.sources)
        for buffer, size in zip(buffers, self._row_bytes, strict=True):
            self._stages.append(self._scratch_bytes)
            size = kernels.STAGED_ROW_BYTES if buffer.layout else size
            self._scratch_bytes += kernels.STAGE_HEADER + kernels.BLOCK_ROWS * size * (size <= kernels.STAGED_ROW_BYTES)

    def gather(self, rows: StepRows, first_row: int, most_bytes: float) -> tuple[list[Sequence[Any]], int]:
        """Return each key's value in each step, and the bytes that they take.

        `first_row` is the steps' place in `into`. Several steps that take over `most_bytes` raise `Oversized`.
        """
        recipe, count, real = self._recipe, rows.bounds[-1], None
        tables = _segment_tables(rows)
        if len(rows.targets) < count:
            real = np.zeros(count, bool)
            real[rows.targets] = True
        starts = {
            leader: self._lay_out(leader, tables, rows.bounds) for leader in set(self._leaders) if leader is not None
        }
        error, layouts = partial(self._error, rows), [starts.get(leader) for leader in self._leaders]  # type: ignore[arg-type]
        sources = partial(rows.sources, recipe.mixture.positions)
        gathered = Gathered(rows.bounds, real, error, self._pool, most_bytes, self._early, [], layouts, sources)
        places, table = [array[first_row : first_row + count].reshape(-1) for array in self._into], list[int]()
        for number, (buffer, its_starts) in enumerate(zip(self._buffers, layouts, strict=True)):
            size = (
                count * self._row_bytes[number] if its_starts is None else its_starts.item(-1) * buffer.dtype.itemsize
            )
            if places and places[number].dtype == buffer.dtype:
                values, start = places[number], address_of(places[number])
            else:
                values, start = gathered.lend(size, buffer.dtype)
            gathered.buffers.append(values)
            edges = 0 if its_starts is None else address_of(its_starts)
            table += start, values.itemsize, self._row_bytes[number], edges, self._stages[number], 0
        scratch, buffers = np.empty(self._scratch_bytes, np.uint8), _table(table, kernels.BUFFER)
        for source, numbers, segments in zip(recipe.sources, recipe.buffer_numbers, tables, strict=True):
            if len(segments) and (fault := source.program.run(segments, buffers.take(numbers), scratch)):
                _, window, position = found = _found(rows, fault.row)
                explained = fault.explain(window.memory, window.blocks, int(window.order[position]))
                raise self._error_at(found, *explained)
        if real is not None:
            self._blank_padding(gathered, ~real)
        for finish in recipe.draft.afterwards:
            end_turn()
            finish(gathered)
        for place, values in zip(places, gathered.buffers, strict=False):
            if place is not values:
                place[:] = values
        return [key.batches(gathered) for key in recipe.keys.values()], gathered.size

    def _lay_out(self, buffer: int, tables: Sequence[Array], bounds: list[int]) -> Array:
        layout = self._buffers[buffer].layout
        assert layout
        starts = np.full(bounds[-1] + 1, layout.least, np.int64)
        for source, numbers, segments in zip(self._recipe.sources, self._recipe.buffer_numbers, tables, strict=True):
            kernels.measure_lists(segments, source.program.length_blocks[numbers.index(buffer)], starts[1:])
        kernels.lay_out(np.array(bounds), layout.padded, layout.multiple_of, layout.max_length, starts)
        return starts

    def _blank_padding(self, gathered: Gathered, padding: Array) -> None:
        for buffer, values, starts in zip(self._buffers, gathered.buffers, gathered.starts, strict=True):
            if starts is not None:
                values[np.repeat(padding, np.diff(starts))] = buffer.blank
            elif buffer.row_width:
                values.reshape(-1, buffer.row_width)[padding] = buffer.blank

    def _error(self, rows: StepRows, row: int, column: str, problem: str) -> DataError:
        return self._error_at(_found(rows, row), column, problem, 0)

    def _error_at(self, found: tuple[int, DecodedRows, int], column: str, problem: str, place: int) -> DataError:
        number, window, position = found
        source = self._recipe.source(number, window.is_earlier)
        return source.error(*window.origin(int(window.order[position])), place, column, problem)


def _found(rows: StepRows, row: int) -> tuple[int, DecodedRows, int]:
    found = rows.locate(row)
    assert found
    return found


def _segment_tables(rows: StepRows) -> list[Array]:
    """Return each source's segments as kernels take them. Raises the error of any row that could not be read."""
    tables, targets = [], address_of(rows.targets)
    for segments in rows.segments:
        numbers: list[int] = []
        for window, start, stop in segments:
            window.raise_failure(start, stop)
            arena, blocks, order = window.addresses
            numbers += arena, blocks, order + 4 * start, targets, stop - start
            targets += 8 * (stop - start)
        tables.append(_table(numbers, kernels.SEGMENT))
    return tables


def _table(numbers: list[int], record: np.dtype[Any]) -> Array:
    return np.frombuffer(array("q", numbers), record) if numbers else np.empty(0, record)
