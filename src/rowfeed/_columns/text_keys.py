"""Makes Python objects and Arrow arrays of strings, given their addresses in windows."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rowfeed._columns.arrow_keys import validity
from rowfeed._columns.keys import Gathered
from rowfeed._kernels import objects
from rowfeed._kernels.tables import Array, address_of
from rowfeed._kernels.text import join_text, measure_text
from rowfeed._parquet import types

_BYTE = np.dtype(np.uint8)
_NOT_UTF8 = "the string is not valid UTF-8."
# What Python adds to each object, roughly.
_OBJECT_BYTES = 64


class Entries(NamedTuple):
    """One level of a column in some rows: values, lists or structs. `_kernels/objects.py` explains its fields."""

    kind: int
    data: Array
    valid: Array | None = None
    key: str | None = None
    children: Sequence["Entries"] = ()


class Strings(NamedTuple):
    """A leaf's strings as they were gathered, to find the row of one that is damaged."""

    column: str
    addresses: Array
    starts: Array | None = None  # each row's first, unless each row has one

    def check(self, gathered: Gathered, low: int, high: int) -> None:
        """Raise for the first string in these rows that is not UTF-8."""
        for row in range(low, high):
            first, stop = (row, row + 1) if self.starts is None else self.starts[row : row + 2]
            for address in filter(None, self.addresses[first:stop].tolist()):
                try:
                    ctypes.string_at(address + 4, ctypes.c_uint32.from_address(address).value).decode()
                except UnicodeDecodeError:
                    raise gathered.error(row, self.column, _NOT_UTF8) from None


class ObjectMaker:
    """Makes the objects of any one of the gathered batches."""

    def __init__(self, rows: Entries, strings: Sequence[Strings], gathered: Gathered) -> None:
        self._strings, self._gathered, self._make = strings, gathered, objects.object_maker()
        # The table of nodes holds only the addresses of these.
        self._batches = Entries(objects.LIST, np.array(gathered.bounds, np.int64), children=[rows])
        self._nodes = np.array(self._describe(self._batches), np.int64)
        self._address = address_of(self._nodes)

    def batches(self) -> Sequence[Callable[[], list[Any]]]:
        return [partial(self._batch, number) for number in range(len(self._gathered.bounds) - 1)]

    def _batch(self, number: int) -> list[Any]:
        try:
            made: list[Any] = self._make(self._address, number)
        except UnicodeDecodeError:
            for strings in self._strings:
                strings.check(self._gathered, *self._gathered.bounds[number : number + 2])
            raise
        return made

    def _describe(self, entries: Entries) -> list[int]:
        kind, data, valid, key, children = entries
        if self._gathered.makes_objects_early:
            text_bytes = int(_edges(data)[-1]) if kind <= objects.BYTES else 0
            self._gathered.charge(text_bytes + len(data) * _OBJECT_BYTES)
        inner = [number for child in children for number in self._describe(child)]
        marks = 0 if valid is None else address_of(valid)
        return [kind, address_of(data), marks, objects.NODE_BYTES + 8 * len(inner), id(key), len(data), *inner]


@dataclass(frozen=True)
class Text:
    """A column of strings or bytes. Rows of padding are empty, not null, which suits transforms."""

    buffer: int
    column: str
    type: pa.DataType
    fill: str | bytes | None

    def objects(self, gathered: Gathered) -> Sequence[Callable[[], list[Any]]]:
        addresses, kind = self._addresses(gathered), objects.STRING if types.is_string(self.type) else objects.BYTES
        return ObjectMaker(Entries(kind, addresses), [Strings(self.column, addresses)], gathered).batches()

    def array(self, gathered: Gathered) -> pa.Array:
        addresses = self._addresses(gathered)
        return text_array(addresses, self.type, Strings(self.column, addresses), gathered)

    def _addresses(self, gathered: Gathered) -> Array:
        addresses = gathered.buffers[self.buffer]
        for rows, text in (None if self.fill is None else addresses == 0, self.fill), (_padding(gathered), b""):
            if rows is not None:
                data = text.encode() if isinstance(text, str) else text or b""
                gathered.buffers.append(np.frombuffer(bytearray(len(data).to_bytes(4, "little") + data), _BYTE))
                addresses = np.where(rows, address_of(gathered.buffers[-1]), addresses)
        return addresses


def joined(addresses: Array, gathered: Gathered) -> tuple[Array, Array]:
    """Return the offsets and the bytes of an Arrow array of these strings."""
    edges = _edges(addresses)
    data, start = gathered.lend(int(edges[-1]), _BYTE)
    join_text(addresses, edges, start)
    return edges, data


def text_array(addresses: Array, kind: pa.DataType, strings: Strings, gathered: Gathered) -> pa.Array:
    large = pa.large_string() if types.is_string(kind) else pa.large_binary()
    buffers = [validity(addresses != 0), *map(pa.py_buffer, joined(addresses, gathered))]
    array = pa.Array.from_buffers(large, len(addresses), buffers)
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        strings.check(gathered, 0, gathered.bounds[-1])
        raise
    return array if kind == large else array.cast(kind)


def _edges(addresses: Array) -> Array:
    edges = np.empty(len(addresses) + 1, np.int64)
    measure_text(addresses, edges)
    return edges


def _padding(gathered: Gathered) -> Array | None:
    return None if gathered.real is None else ~gathered.real
