"""Keys whose values are Arrow arrays: the columns of tables, and types that only PyArrow can hold."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._arrays import Array
from rowfeed._columns.fields import ROW_SHIFT
from rowfeed._columns.keys import Gathered
from rowfeed._parquet import types


@dataclass(frozen=True)
class ArrowKey:
    """A key whose value is an Arrow array, which `build` makes for all rows at once."""

    build: Callable[[Gathered], pa.Array]
    description: str
    may_have_nulls: bool = False

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        array = self.build(gathered)
        return [array.slice(start, stop - start) for start, stop in pairwise(gathered.bounds)]

    def __str__(self) -> str:
        return self.description


def validity(marks: Array | None) -> pa.Buffer | None:
    return None if marks is None or marks.all() else pa.py_buffer(np.packbits(marks, bitorder="little"))


def numbers_as_array(numbers: Array, marks: Array | None, kind: pa.DataType) -> pa.Array:
    data = np.packbits(numbers, bitorder="little") if numbers.dtype.kind == "b" else numbers
    return pa.Array.from_buffers(kind, len(numbers), [validity(marks), pa.py_buffer(data)])


def rows_as_array(rows: Array) -> pa.Array:
    """Return an array's rows as numbers, or as lists of fixed sizes."""
    array = pa.array(rows.reshape(-1))
    for axis in reversed(range(1, rows.ndim)):
        kind = pa.list_(array.type, rows.shape[axis])
        array = pa.Array.from_buffers(kind, math.prod(rows.shape[:axis]), [None], children=[array])
    return array


def number_array(values: int, marks: int | None, kind: pa.DataType, gathered: Gathered) -> pa.Array:
    return numbers_as_array(gathered.buffers[values], None if marks is None else gathered.buffers[marks], kind)


def list_array(
    values: int, marks: int | None, row_marks: int | None, kind: pa.DataType, column: str, gathered: Gathered
) -> pa.Array:
    """Make lists of numbers. `kind` is a list type, or the elements' type for a large list of them."""
    element = kind.value_type if types.is_list(kind) else kind
    mask = None if row_marks is None else pa.array(~gathered.buffers[row_marks])
    elements = number_array(values, marks, element, gathered)
    array = pa.LargeListArray.from_arrays(gathered.starts_of(values), elements, mask=mask)
    if pa.types.is_fixed_size_list(kind):
        is_wrong = array.value_lengths().fill_null(kind.list_size).to_numpy() != kind.list_size
        if is_wrong.any():
            raise gathered.error(int(is_wrong.argmax()), column, wrong_list_size(kind))
    return array.cast(kind) if types.is_list(kind) else array


def wrong_list_size(kind: pa.DataType) -> str:
    return f"the list lacks the {kind.list_size} values of its type. Restore the file, or leave it out."


def serialized(array: pa.Array) -> pa.Buffer:
    """Return the bytes that a window holds of an array."""
    batch, sink = pa.record_batch([array], names=[""]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(use_threads=False)) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def stored_array(buffer: int, kind: pa.DataType, gathered: Gathered) -> pa.Array:
    """Take values of any type from the serialized arrays that their windows hold, each after its int64 size."""
    values = gathered.buffers[buffer]
    if not len(values):
        return pa.nulls(0, kind)
    taken, places = [], []
    offset_bits = (1 << ROW_SHIFT) - 1
    for memory, rows in gathered.windows():
        offsets = values[rows] & offset_bits
        order = np.argsort(offsets, kind="stable")
        for some in np.split(rows[order], np.flatnonzero(np.diff(offsets[order])) + 1) if len(rows) else ():
            start = values.item(some[0]) & offset_bits
            held = memory[start + 8 :][: int.from_bytes(memory[start : start + 8], "little")]
            stream = pa.ipc.open_stream(pa.py_buffer(held), options=pa.ipc.IpcReadOptions(use_threads=False))
            taken.append(_detached(stream.read_next_batch()[0].take(values[some] >> ROW_SHIFT)))
            places.append(some)
            gathered.charge(2 * taken[-1].nbytes)
    places.append(np.flatnonzero(~gathered.real_rows()))
    taken.append(pa.nulls(len(places[-1]), kind))
    joined = pa.concat_arrays([array if array.type == kind else array.cast(kind) for array in taken])
    return joined.take(np.argsort(np.concatenate(places)))


def _detached(array: pa.Array) -> pa.Array:
    """Copy what `take` leaves in the window, which will be overwritten: dictionaries, at any depth."""
    if "dictionary" not in str(array.type):
        return array
    return pa.ipc.open_stream(serialized(array)).read_next_batch()[0]
