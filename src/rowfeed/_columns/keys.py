"""The keys of a batch: how each is cut from the buffers that a gather has filled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from rowfeed._kernels.tables import Array
from rowfeed._parquet import types
from rowfeed._windows.fields import Field
from rowfeed._windows.window import Segment


@dataclass(frozen=True)
class Gathered:
    """The rows of several consecutive batches."""

    segments: Sequence[Segment]
    bounds: list[int]  # batch i is rows bounds[i] to bounds[i + 1]
    buffers: list[Array]  # flat
    starts: list[Array | None]  # for a buffer whose rows vary in width, where each begins
    arrow_sizes: list[int] = field(default_factory=list)


class Key(Protocol):
    def batches(self, gathered: Gathered) -> Sequence[Any]:
        """This key's value in each batch: a NumPy array, or an Arrow array for anything else."""


class BadText(Exception):
    """A string is not UTF-8. The arguments are its buffer and its row."""


@dataclass(frozen=True)
class Dense:
    buffer: int
    dtype: types.Dtype
    shape: tuple[int, ...] = ()

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        bounds = gathered.bounds
        rows = gathered.buffers[self.buffer].astype(self.dtype, copy=False).reshape(bounds[-1], *self.shape)
        count, size = len(bounds) - 1, bounds[1]
        if count > 16 and bounds == list(range(0, count * size + 1, size)):
            return list(rows.reshape(count, size, *self.shape))  # quicker than slicing
        return [rows[start:stop] for start, stop in pairwise(bounds)]

    def __str__(self) -> str:
        return f"{self.dtype} [{', '.join(['rows', *map(str, self.shape)])}]"


@dataclass(frozen=True)
class Varying:
    """Lists, either padded to their batch's longest or end to end."""

    buffer: int
    dtype: types.Dtype
    padded: bool
    # For joining the batches of several sources: how rows are padded, or the key of their offsets.
    blank: Any = 0
    pad_left: bool = False
    offsets: str = ""

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        values = gathered.buffers[self.buffer].astype(self.dtype, copy=False)
        edges = _starts(gathered, self.buffer)[gathered.bounds].tolist()
        if not self.padded:
            return [values[start:stop] for start, stop in pairwise(edges)]
        return [
            values[start:stop].reshape(last - first, (stop - start) // (last - first))
            for (start, stop), (first, last) in zip(pairwise(edges), pairwise(gathered.bounds), strict=True)
        ]

    def __str__(self) -> str:
        return f"{self.dtype} {'[rows, longest]' if self.padded else '[values]'}"


@dataclass(frozen=True)
class Offsets:
    buffer: int
    dtype: types.Dtype

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        starts = _starts(gathered, self.buffer)
        return [
            (starts[start : stop + 1] - starts[start]).astype(self.dtype, copy=False)
            for start, stop in pairwise(gathered.bounds)
        ]

    def __str__(self) -> str:
        return f"{self.dtype} [rows + 1]"


@dataclass(frozen=True)
class Valid:
    """False for the rows that pad the tail."""

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        real = real_rows(gathered)
        return [real[start:stop] for start, stop in pairwise(gathered.bounds)]

    def __str__(self) -> str:
        return "bool [rows]"


@dataclass(frozen=True)
class ArrowKey:
    """A key whose value is an Arrow array, which `build` makes for all rows at once."""

    build: Callable[[Gathered], pa.Array]
    description: str
    may_have_nulls: bool = False

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        array = self.build(gathered)
        gathered.arrow_sizes.append(array.nbytes)
        return [array.slice(start, stop - start) for start, stop in pairwise(gathered.bounds)]

    def __str__(self) -> str:
        return self.description


def real_rows(gathered: Gathered) -> Array:
    """[rows] of bool: false for those that pad the tail."""
    sizes = [segment.stop - segment.start for segment in gathered.segments]
    return np.repeat([segment.window is not None for segment in gathered.segments], sizes)


def text_array(data: int, marks: int, kind: pa.DataType, fill: Any, gathered: Gathered) -> pa.Array:
    """Strings or bytes. Rows of padding are empty, not null, which suits transforms."""
    starts, valid = _starts(gathered, data), gathered.buffers[marks] | ~real_rows(gathered)
    buffers = [_validity(valid), pa.py_buffer(starts), pa.py_buffer(gathered.buffers[data])]
    large = pa.large_string() if types.is_string(types.plain(kind)) else pa.large_binary()
    array = pa.Array.from_buffers(large, len(valid), buffers)
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        for row, value in enumerate(array.view(pa.large_binary()).to_pylist()):
            if value and value.decode(errors="replace").encode() != value:
                raise BadText(data, row) from None
        raise
    array = array if fill is None else array.fill_null(fill)
    return array if kind == large else array.cast(kind)


def number_array(values: int, marks: int | None, kind: pa.DataType, gathered: Gathered) -> pa.Array:
    numbers = gathered.buffers[values]
    data = np.packbits(numbers, bitorder="little") if numbers.dtype.kind == "b" else numbers
    validity = None if marks is None else _validity(gathered.buffers[marks])
    return pa.Array.from_buffers(kind, len(numbers), [validity, pa.py_buffer(data)])


def list_array(
    values: int, marks: int | None, row_marks: int | None, kind: pa.DataType, gathered: Gathered
) -> pa.Array:
    """Lists of numbers. `kind` is a list type, or the elements' type for a large list of them."""
    element = kind.value_type if types.is_list(kind) else kind
    mask = None if row_marks is None else pa.array(~gathered.buffers[row_marks])
    elements = number_array(values, marks, element, gathered)
    array = pa.LargeListArray.from_arrays(_starts(gathered, values), elements, mask=mask)
    return array.cast(kind) if types.is_list(kind) else array


def object_array(field: Field, kind: pa.DataType, gathered: Gathered) -> pa.Array:
    """Values of any type, taken from the arrays that their windows hold."""
    taken, rows, done = [], [], 0
    for window, start, stop in gathered.segments:
        if window is None:
            taken.append(pa.nulls(stop - start, kind))
            rows.append(np.arange(done, done + stop - start))
        else:
            arrays, slots = window.objects[field], window.order[start:stop]
            firsts, by_slot = sorted(arrays), np.argsort(slots)
            edges = [*np.searchsorted(slots[by_slot], firsts).tolist(), len(slots)]
            for first, (low, high) in zip(firsts, pairwise(edges), strict=True):
                if low < high:
                    taken.append(arrays[first].take(slots[by_slot[low:high]] - first))
            rows.append(by_slot + done)
        done += stop - start
    return pa.concat_arrays(taken).take(np.argsort(np.concatenate(rows)))


def _starts(gathered: Gathered, buffer: int) -> Array:
    starts = gathered.starts[buffer]
    assert starts is not None
    return starts


def _validity(marks: Array) -> pa.Buffer | None:
    return None if marks.all() else pa.py_buffer(np.packbits(marks, bitorder="little"))
