"""Makes the batch of some rows in memory: it writes them into a small window, and runs the loader's gather on that."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed import _core
from rowfeed._arrays import Array
from rowfeed._columns.categories import CategoryIds
from rowfeed._columns.fields import ARROW, Field
from rowfeed._columns.row_work import RowStage
from rowfeed._engine.fallback import store_column
from rowfeed._engine.gather import Gatherer
from rowfeed._engine.lane import Segment
from rowfeed._engine.ranges import Contents, Samples
from rowfeed._engine.recipe import Recipe
from rowfeed._engine.steps import StepRows
from rowfeed._errors import DataError
from rowfeed._loader.outputs import converter
from rowfeed._parquet import types
from rowfeed._parquet.direct import core_type
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.groups import GroupedRows
from rowfeed._tables.key_runs import run_starts
from rowfeed._tables.scan import computable
from rowfeed._tables.table import field_of

_IDLE_BYTES, _LEAST_ARENA_BYTES = 1 << 20, 64 << 10

# Gives a column's values in all of the rows.
ReadColumn = Callable[[SourceColumn], pa.Array]
# Gives the row group of the row in a slot, and its number there.
Origin = Callable[[int], tuple[int, int]]
_Fill = Callable[[_core.Arena, list[int]], None]


class _GivenRows:
    """A window whose samples are served in their order."""

    is_earlier, place = False, int

    def __init__(self, arena: _core.Arena, blocks: list[int], contents: Contents, origin: Origin) -> None:
        self.memory, self.origin, self.first_slot = arena.memory, origin, contents.first_slot
        self.for_core = contents.for_core(self.memory, blocks)

    def served(self, start: int, stop: int) -> Array:
        return np.arange(start, stop, dtype=np.int32)


class BatchMaker:
    """Serves a recipe of one table. It keeps nothing from call to call, so any number of threads may use it.

    Without a `seed`, it makes no random choice.
    """

    def __init__(self, recipe: Recipe, output: str, seed: int | None = None) -> None:
        self._program = program = recipe.sources[0].program
        (rows,), self._seed = recipe.mixture.sources.values(), seed
        self._by = rows.keys if isinstance(rows, GroupedRows) else ()
        self._gatherer = Gatherer(recipe, _core.BufferPool(_IDLE_BYTES), makes_objects_early=False)
        self._convert, self._row_bytes = converter(output, recipe.keys), sum(program.strides)
        inputs = [_input(field, home) for field, home in program.homes().items()]
        self._writer = _core.DictWriter([each for each in inputs if each])
        self._unusual = [number for number, each in enumerate(inputs) if not each]

    def from_arrays(self, read: ReadColumn, positions: Array, origin: Origin, served: range | None = None) -> Any:
        """Return the batch of the rows whose `RowIndex` is `positions`. Those not `served` are only neighbours."""
        fill = partial(self._store, self._program.fields, read, positions)
        return self._batch(self._contents(len(positions), read), fill, origin, served)

    def from_dicts(self, rows: tuple[Any, ...], read: ReadColumn, origin: Origin) -> Any:
        """The core takes the plain values of these rows, and `read` is asked for the columns that it leaves."""

        def fill(arena: _core.Arena, blocks: list[int]) -> None:
            if left := self._writer.write(rows, arena, blocks) + self._unusual:
                fields = [self._program.fields[number] for number in left]
                self._store(fields, read, np.arange(len(rows)), arena, blocks)

        return self._batch(self._contents(len(rows), read), fill, origin, None)

    def _contents(self, count: int, read: ReadColumn) -> Contents:
        """Find the groups and the episodes among the rows."""
        contents = Contents([], count)
        contents.run_edges = [_run_edges(count, list(map(read, each.within))) for each in self._program.draft.reaches]
        if self._by and count:
            keys = list(map(read, self._by))
            edges = _run_edges(count, keys)
            firsts, sizes = edges[:-1], np.diff(edges)
            if len(set(zip(*(key.take(firsts).to_pylist() for key in keys), strict=True))) < len(firsts):
                raise DataError(f"A value of {self._by[0].name!r} comes again. Put each group's rows together.")
            ranges = np.column_stack([firsts, sizes, np.zeros_like(sizes)])
            contents.samples = Samples(np.arange(len(edges)), ranges, np.arange(len(firsts)))
        return contents

    def _batch(self, contents: Contents, fill: _Fill, origin: Origin, served: range | None) -> Any:
        # Only the part of an arena that is written takes memory.
        size = _LEAST_ARENA_BYTES + 8 * contents.slots * self._row_bytes
        while True:
            arena = _core.Arena(size)
            try:
                blocks = [arena.claim(stride * contents.slots) for stride in self._program.strides]
                fill(arena, blocks)
                break
            except _core.Full:
                size *= 4
        served = served or range(len(contents.samples.numbers) if contents.samples else contents.slots)
        segment = Segment(_GivenRows(arena, blocks, contents, origin), served.start, served.stop)
        rows = StepRows([[segment]], lambda: None, [0, len(served)], [len(served)], [])
        stage = None if self._seed is None else RowStage(seed=self._seed)
        return self._convert([steps[0] for steps in self._gatherer.gather(rows, stage)])

    def _store(
        self, fields: Iterable[Field], read: ReadColumn, positions: Array, arena: _core.Arena, blocks: Sequence[int]
    ) -> None:
        for field in fields:
            if not (column := field.column):
                array = pa.array(positions)
            else:
                array = field_of(read(column.whole), column) if column.whole else read(column)
            try:
                store_column(arena, blocks, self._program.block_of[field], field, array)
            except DataError as error:
                raise DataError(f"Column {field.name!r}: {error}") from None


def _run_edges(count: int, keys: Sequence[pa.Array]) -> Array:
    return np.append(run_starts(list(map(computable, keys))) if keys and count else 0, count)


def _input(field: Field, home: _core.Field) -> _core.Input | None:
    """Describe a field to the core, if it is a plain number or text, or a list of them, or their ids."""
    column = field.column
    ids = field.prepare if isinstance(field.prepare, CategoryIds) else None
    if not column or column.whole or field.holds == ARROW or field.marks == _core.Marks.LEVELS or field.prepare != ids:
        return None
    kind = column.type.value_type if field.is_list and types.is_list(column.type) else column.type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    if not (is_number or kind in (pa.string(), pa.binary())):
        return None
    number = core_type(np.dtype(kind.to_pandas_dtype())) if is_number else None
    lookup, is_strict = (ids.lookup, ids.is_strict) if ids else (None, False)
    return _core.Input(column.path, home, number, kind == pa.binary(), field.null_bits, lookup, is_strict)
