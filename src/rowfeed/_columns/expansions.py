"""Keys in which a sample has several rows: the elements of its lists, its neighbours, or the rows of its group.

No copy or key is written for these. A spec is resolved as it is for single rows, and what that has added to the draft
is then moved into an expansion, which runs it on all rows of each sample. The expansion's own buffer is the mask, and
its entries are the rows of the buffers inside.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed import _core
from rowfeed._arrays import Array, numbers_in
from rowfeed._columns.arrow_keys import ArrowKey, rows_as_array
from rowfeed._columns.keys import Dense, Gathered, Key, ObjectKey, Present, Varying
from rowfeed._columns.program import Buffer, Copy, Draft, Homes, Layout
from rowfeed._columns.row_work import RowStage, RowWork
from rowfeed._core import RowsOf
from rowfeed._errors import DataError

_BOOL = np.dtype(bool)


@dataclass(frozen=True)
class _Expanded:
    buffer: int
    of: RowsOf
    copies: Sequence[Copy]
    offsets: Sequence[int]
    runs: int

    def for_core(self, homes: Homes) -> _core.Copy:
        program = _core.Program([copy.for_core(homes) for copy in self.copies])
        return _core.copy_expanded(homes.buffers[self.buffer], self.of, program, self.offsets, self.runs)


class Expansion:
    """Calls `add`, and makes what that adds to a draft run on several rows of each sample.

    The keys that it added are taken out again, into `inner_keys`. They are for single rows, and `outer` adapts them.
    """

    def __init__(
        self,
        draft: Draft,
        of: RowsOf,
        layout: Layout,
        add: Callable[[], None],
        offsets: Sequence[int] = (),
        runs: int = 0,
    ) -> None:
        self.layout, self.buffer = layout, draft.add_buffer(Buffer(_BOOL, layout=layout))
        self.mask = Dense(self.buffer, _BOOL)  # false for padding
        before = draft.copies, draft.keys, draft.row_work
        draft.copies, draft.keys, draft.row_work = [], {}, []
        add()
        copies, self.inner_keys, row_work = draft.copies, draft.keys, draft.row_work
        draft.copies, draft.keys, draft.row_work = before
        draft.copies.append(_Expanded(self.buffer, of, copies, offsets, runs))
        draft.row_work += [partial(self._work_on_rows, each) for each in row_work]
        inner = slice(self.buffer + 1, None)
        draft.buffers[inner] = [replace(each, rows_from=self.buffer, rows_of=of) for each in draft.buffers[inner]]

    def outer(self, key: Key, as_table: bool) -> Key:
        """Return a key that has, for each sample, what `key` has for its rows."""
        if isinstance(key, Dense) and self.layout.length:
            return replace(key, shape=(self.layout.length, *key.shape))
        if isinstance(key, Dense) and (self.layout.is_padded or not as_table):
            return _VaryingRows(key.buffer, key.dtype, self.layout.is_padded, key.shape, self.buffer)
        if isinstance(key, ObjectKey):
            return ObjectKey(partial(self._object_lists, key), f"list of {key}")
        if isinstance(key, ArrowKey) or (as_table and isinstance(key, Dense | Present)):
            return ArrowKey(partial(self._arrow_lists, key), f"list of {key}")
        if as_table:
            raise ValueError(f"A table cannot hold {key} for each row of a group. Give another output=.")
        return _EndToEnd(self, key)

    @contextmanager
    def rows(self, gathered: Gathered) -> Iterator[Gathered]:
        """Show the rows of all samples as if each were a sample."""
        starts = gathered.starts_of(self.buffer)

        def error(row: int, column: str, problem: str) -> DataError:
            sample = int(np.searchsorted(starts, row, "right")) - 1
            return gathered.error(sample, column, problem, row - starts.item(sample))

        def windows() -> Iterator[tuple[memoryview, Array]]:
            for memory, samples in gathered.windows():
                yield memory, numbers_in(starts[samples], starts[samples + 1] - starts[samples])

        def sources() -> Array:
            return np.repeat(gathered.sources(), np.diff(starts))

        bounds = starts[gathered.bounds].tolist()
        inner = replace(gathered, bounds=bounds, real=None, error=error, sources=sources, windows=windows)
        yield inner
        gathered.size = inner.size

    def _work_on_rows(self, work: RowWork, gathered: Gathered, stage: RowStage) -> None:
        with self.rows(gathered) as inner:
            work(inner, stage)

    def _object_lists(self, key: ObjectKey, gathered: Gathered) -> Sequence[Callable[[], list[Any]]]:
        starts = gathered.starts_of(self.buffer)

        def lists(make: Callable[[], list[Any]], first: int, stop: int) -> list[Any]:
            objects = make()
            return [objects[low:high] for low, high in pairwise((starts[first : stop + 1] - starts[first]).tolist())]

        with self.rows(gathered) as inner:
            makers = key.batches(inner)
        return [partial(lists, make, *bounds) for make, bounds in zip(makers, pairwise(gathered.bounds), strict=True)]

    def _arrow_lists(self, key: Key, gathered: Gathered) -> pa.Array:
        with self.rows(gathered) as inner:
            if isinstance(key, ArrowKey):
                values = key.build(inner)
            else:
                values = rows_as_array(key.batches(replace(inner, bounds=[0, inner.bounds[-1]]))[0])
        return pa.LargeListArray.from_arrays(gathered.starts_of(self.buffer), values)


@dataclass(frozen=True)
class _VaryingRows(Varying):
    """Lists whose entries have this shape, and are those of the buffer `rows_from`."""

    shape: tuple[int, ...]
    rows_from: int

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        edges = gathered.starts_of(self.rows_from)[gathered.bounds].tolist()
        rows = gathered.buffers[self.buffer].reshape(edges[-1], *self.shape)
        batches = [rows[start:stop] for start, stop in pairwise(edges)]
        if not self.padded:
            return batches
        sizes = np.diff(gathered.bounds).tolist()
        return [
            each.reshape(size, len(each) // max(size, 1), *self.shape)
            for each, size in zip(batches, sizes, strict=True)
        ]

    def __str__(self) -> str:
        return super().__str__().removesuffix("]") + "".join(f", {size}" for size in self.shape) + "]"


@dataclass(frozen=True)
class _EndToEnd:
    """Any key, for the rows of all of a batch's samples in turn."""

    expansion: Expansion
    key: Key

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        with self.expansion.rows(gathered) as inner:
            return self.key.batches(inner)

    def __str__(self) -> str:
        return f"{self.key} for the rows of all groups"
