"""Makes Python objects and Arrow arrays of strings, given the references to them that a gather has collected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rowfeed import _core
from rowfeed._arrays import NOTHING, Array, int64s
from rowfeed._columns.arrow_keys import validity
from rowfeed._columns.keys import Gathered
from rowfeed._core import ObjectKind
from rowfeed._parquet import types

TEXT_KINDS = (ObjectKind.STRING, ObjectKind.BYTES)
_NOT_UTF8 = "the string is not valid UTF-8."
# What Python adds to each object, roughly.
_OBJECT_BYTES = 64


class Entries(NamedTuple):
    """One level of a column in some rows: values, lists or structs.

    `data` has a number for each, a reference to a string, or for lists the edges of their elements.
    """

    kind: ObjectKind
    data: Array
    valid: Array | None = None
    key: str = ""  # its name in a struct
    children: Sequence["Entries"] = ()


class Strings(NamedTuple):
    """A leaf's strings as they were gathered, to find the row of one that is damaged."""

    column: str
    references: Array
    starts: Array | None = None  # each row's first, unless each row has one

    def check(self, gathered: Gathered, low: int, high: int) -> None:
        """Raise for the first string in these rows that is not UTF-8."""
        for row in range(low, high):
            first, stop = (row, row + 1) if self.starts is None else self.starts[row : row + 2]
            for reference in filter(None, self.references[first:stop].tolist()):
                try:
                    str(_core.read_text(gathered.gather, reference), "utf-8")
                except UnicodeDecodeError:
                    raise gathered.error(row, self.column, _NOT_UTF8) from None


def object_makers(rows: Entries, strings: Sequence[Strings], gathered: Gathered) -> list[Callable[[], list[Any]]]:
    """Return, for each of the gathered batches, a function that makes its objects."""
    maker = _core.ObjectMaker(gathered.gather, _for_core(rows, gathered))

    def make(start: int, stop: int) -> list[Any]:
        try:
            return maker.rows(start, stop)
        except UnicodeDecodeError:
            for each in strings:
                each.check(gathered, start, stop)
            raise

    return [partial(make, *edges) for edges in pairwise(gathered.bounds)]


def _for_core(entries: Entries, gathered: Gathered) -> _core.Entries:
    kind, data, valid, key, children = entries
    if gathered.makes_objects_early:
        text_bytes = int64s(_core.text_edges(gathered.gather, data)).item(-1) if kind in TEXT_KINDS else 0
        gathered.charge(text_bytes + len(data) * _OBJECT_BYTES)
    inner = [_for_core(child, gathered) for child in children]
    return _core.Entries(
        kind, NOTHING if kind == ObjectKind.STRUCT else data, NOTHING if valid is None else valid, key, inner
    )


@dataclass(frozen=True)
class Text:
    """A column of strings or bytes. Rows of padding are empty, not null, which suits transforms."""

    buffer: int
    column: str
    type: pa.DataType
    fill: str | bytes | None

    def objects(self, gathered: Gathered) -> Sequence[Callable[[], list[Any]]]:
        references = self._references(gathered)
        kind = ObjectKind.STRING if types.is_string(self.type) else ObjectKind.BYTES
        return object_makers(Entries(kind, references), [Strings(self.column, references)], gathered)

    def array(self, gathered: Gathered) -> pa.Array:
        references = self._references(gathered)
        return text_array(references, self.type, Strings(self.column, references), gathered)

    def _references(self, gathered: Gathered) -> Array:
        references = gathered.buffers[self.buffer]
        if self.fill is not None:
            fill = self.fill.encode() if isinstance(self.fill, str) else self.fill
            references = np.where(references == 0, gathered.gather.add_text(fill), references)
        if gathered.real is not None:
            references = np.where(gathered.real, references, gathered.gather.add_text(b""))
        return references


def joined(references: Array, gathered: Gathered) -> tuple[Array, memoryview]:
    """Return the offsets and the bytes of an Arrow array of these strings."""
    edges = int64s(_core.text_edges(gathered.gather, references))
    data = gathered.lend(edges.item(-1))
    _core.join_text(gathered.gather, references, data)
    return edges, data


def text_array(references: Array, kind: pa.DataType, strings: Strings, gathered: Gathered) -> pa.Array:
    large = pa.large_string() if types.is_string(kind) else pa.large_binary()
    buffers = [validity(references != 0), *map(pa.py_buffer, joined(references, gathered))]
    array = pa.Array.from_buffers(large, len(references), buffers)
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        strings.check(gathered, 0, gathered.bounds[-1])
        raise
    return array if kind == large else array.cast(kind)
