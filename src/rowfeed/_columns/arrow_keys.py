"""Keys whose values are Arrow arrays: the columns of tables, and types that only PyArrow can hold."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._columns.fields import ROW_SHIFT
from rowfeed._columns.keys import Gathered
from rowfeed._kernels.tables import Array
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


def number_array(values: int, marks: int | None, kind: pa.DataType, gathered: Gathered) -> pa.Array:
    return numbers_as_array(gathered.buffers[values], None if marks is None else gathered.buffers[marks], kind)


def list_array(
    values: int, marks: int | None, row_marks: int | None, kind: pa.DataType, gathered: Gathered
) -> pa.Array:
    """Make lists of numbers. `kind` is a list type, or the elements' type for a large list of them."""
    element = kind.value_type if types.is_list(kind) else kind
    mask = None if row_marks is None else pa.array(~gathered.buffers[row_marks])
    elements = number_array(values, marks, element, gathered)
    array = pa.LargeListArray.from_arrays(gathered.starts_of(values), elements, mask=mask)
    return array.cast(kind) if types.is_list(kind) else array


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
    addresses = values & (1 << ROW_SHIFT) - 1
    order = np.argsort(addresses, kind="stable")
    addresses, rows = addresses[order], values[order] >> ROW_SHIFT
    edges, taken = [0, *(np.flatnonzero(np.diff(addresses)) + 1).tolist(), len(order)], []
    for low, high in pairwise(edges):
        if address := int(addresses[low]):
            held = pa.foreign_buffer(address + 8, ctypes.c_int64.from_address(address).value)
            options = pa.ipc.IpcReadOptions(use_threads=False)
            taken.append(_detached(pa.ipc.open_stream(held, options=options).read_next_batch()[0].take(rows[low:high])))
        else:
            taken.append(pa.nulls(high - low, kind))
        gathered.charge(2 * taken[-1].nbytes)
    joined = pa.concat_arrays([array if array.type == kind else array.cast(kind) for array in taken])
    return joined.take(np.argsort(order))


def _detached(array: pa.Array) -> pa.Array:
    """Copy what `take` leaves in the window, which will be overwritten: dictionaries, at any depth."""
    if "dictionary" not in str(array.type):
        return array
    return pa.ipc.open_stream(serialized(array)).read_next_batch()[0]
