"""The keys of a batch: how each is cut from the buffers that a gather has filled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from rowfeed._arrays import Array
from rowfeed._core import BufferPool, Gather
from rowfeed._errors import DataError
from rowfeed._parquet.bfloat16 import name_of
from rowfeed._parquet.types import Dtype


class Oversized(Exception):
    """The batches of a run take more memory than was expected of them, so fewer should be made at once."""


@dataclass
class Gathered:
    """The rows of several consecutive batches."""

    gather: Gather  # which knows the strings that the buffers refer to
    bounds: list[int]  # batch i is rows bounds[i] to bounds[i + 1]
    real: Array | None  # false for the rows that pad the tail; None if there are none
    # Makes the error for a row, a column's name and a problem, and in a group for a place there. It also keeps the
    # rows' windows alive.
    error: Callable[..., DataError]
    pool: BufferPool
    most_bytes: float
    makes_objects_early: bool  # Python objects are made before their batches are asked for, so they count
    buffers: list[Array]  # flat
    starts: list[Array | None]  # for a buffer whose rows vary in width, where each begins
    sources: Callable[[], Array]  # finds each row's source, which is -1 for padding
    windows: Callable[[], Iterator[tuple[memoryview, Array]]]  # yields the memory of each, with its rows
    size: int = 0

    def real_rows(self) -> Array:
        return np.ones(self.bounds[-1], bool) if self.real is None else self.real

    def starts_of(self, buffer: int) -> Array:
        starts = self.starts[buffer]
        assert starts is not None
        return starts

    def charge(self, size: int) -> None:
        """Count memory that is about to be taken."""
        self.size += size
        if self.size > self.most_bytes and len(self.bounds) > 2:
            raise Oversized

    def lend(self, size: int) -> memoryview:
        self.charge(size)
        return self.pool.lend(size)


class Key(Protocol):
    def batches(self, gathered: Gathered) -> Sequence[Any]:
        """Return this key's value in each batch."""


@dataclass(frozen=True)
class Dense:
    """An array whose rows all have one shape."""

    buffer: int
    dtype: Dtype
    shape: tuple[int, ...] = ()

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        values, bounds = gathered.buffers[self.buffer], gathered.bounds
        rows = values.reshape(bounds[-1], *self.shape) if self.shape else values
        return [rows] if len(bounds) == 2 else _cut(rows, bounds)

    def __str__(self) -> str:
        return f"{name_of(self.dtype)} [{', '.join(['rows', *map(str, self.shape)])}]"


@dataclass(frozen=True)
class Varying:
    """Lists, either padded to their batch's longest or end to end."""

    buffer: int
    dtype: Dtype
    padded: bool

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        values, bounds = gathered.buffers[self.buffer], np.array(gathered.bounds)
        edges = gathered.starts_of(self.buffer)[bounds]
        if not self.padded:
            return [values[start:stop] for start, stop in pairwise(edges.tolist())]
        rows, dtype = bounds[1:] - bounds[:-1], self.dtype
        shapes = zip(rows.tolist(), ((edges[1:] - edges[:-1]) // np.maximum(rows, 1)).tolist(), strict=True)
        # This is twice as fast as a slice and a reshape.
        return [
            np.ndarray(shape, dtype, values, offset)
            for shape, offset in zip(shapes, (edges * dtype.itemsize).tolist(), strict=False)
        ]

    def __str__(self) -> str:
        return f"{name_of(self.dtype)} {'[rows, longest]' if self.padded else '[values]'}"


@dataclass(frozen=True)
class Offsets:
    """Where each list starts among those that lie end to end."""

    buffer: int
    dtype: Dtype

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        starts = gathered.starts_of(self.buffer)
        return [
            (starts[start : stop + 1] - starts[start]).astype(self.dtype, copy=False)
            for start, stop in pairwise(gathered.bounds)
        ]

    def __str__(self) -> str:
        return f"{self.dtype} [rows + 1]"


@dataclass(frozen=True)
class Present:
    """A bool for each row. It is false for a null string in `buffer`, or without one for a row of padding."""

    buffer: int | None = None

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        marks = gathered.real_rows().copy() if self.buffer is None else gathered.buffers[self.buffer] != 0
        return _cut(marks, gathered.bounds)

    def __str__(self) -> str:
        return "bool [rows]"


@dataclass(frozen=True)
class RowSources:
    """The number of each row's source. No window holds it."""

    dtype: Dtype

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        gathered.charge(gathered.bounds[-1] * self.dtype.itemsize)
        return _cut(gathered.sources().astype(self.dtype, copy=False), gathered.bounds)

    def __str__(self) -> str:
        return f"{self.dtype} [rows]"


@dataclass(frozen=True)
class ObjectKey:
    """A list of Python objects. Its value is a function that makes them, while the rows' windows are still held."""

    batches: Callable[[Gathered], Sequence[Callable[[], list[Any]]]]
    description: str
    is_by_row: bool = True  # or else one object stands for the whole batch

    def __str__(self) -> str:
        return self.description


def _cut(rows: Array, bounds: list[int]) -> Sequence[Array]:
    count, size = len(bounds) - 1, bounds[1]
    if count > 8 and bounds == list(range(0, count * size + 1, size)):
        return list(rows.reshape(count, size, *rows.shape[1:]))  # quicker than slicing
    return [rows[start:stop] for start, stop in pairwise(bounds)]
