"""Structs and lists of any depth, held as their leaves and put together again for each run of batches.

As in Parquet, a leaf has a slot for each value, null and empty list. A slot's repetition level says at which
depth a list goes on, and its definition level how far down its path exists. Everything here may be null, so
a column is present from level 1 on, and each step into a struct adds one level and each into a list two.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._arrays import Array, edges_of
from rowfeed._columns import copies
from rowfeed._columns.arrow_keys import numbers_as_array, validity, wrong_list_size
from rowfeed._columns.fields import NUMBERS, OFFSET, TEXT, Field
from rowfeed._columns.keys import Gathered
from rowfeed._columns.program import Draft
from rowfeed._columns.text_keys import TEXT_KINDS, Entries, Strings, object_makers, text_array
from rowfeed._core import DEFINITION_BITS, Marks, ObjectKind
from rowfeed._parquet import types
from rowfeed._parquet.leaves import DirectLeaves, InnerPath, fits_a_mark
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.table import FileTable

_DEFINITION_MASK = (1 << DEFINITION_BITS) - 1
# By the kind of a NumPy type: the Python object, and the type that it is made from.
_OBJECTS = {
    "i": (ObjectKind.INTEGER, "i8"),
    "u": (ObjectKind.UNSIGNED, "u8"),
    "f": (ObjectKind.FLOAT, "f8"),
    "b": (ObjectKind.BOOLEAN, "i8"),
}
_MISMATCH = "its fields do not have the same lists and nulls. Restore the file, or leave it out."


@dataclass(frozen=True)
class Tree:
    """A nested column, with the buffers of each leaf's values and marks."""

    column: SourceColumn
    leaves: dict[InnerPath, tuple[int, int]]

    def objects(self, gathered: Gathered) -> Sequence[Callable[[], list[Any]]]:
        strings = [
            self._strings(path, gathered)
            for path, kind in _leaves(self.column.type)
            if types.is_string(types.plain(kind))
        ]
        return object_makers(self._entries(gathered, self.column.type), strings, gathered)

    def array(self, gathered: Gathered) -> pa.Array:
        return self._array(gathered, self._entries(gathered, self.column.type), self.column.type, ())

    def _entries(self, gathered: Gathered, kind: pa.DataType, path: InnerPath = (), key: str = "") -> Entries:
        """Find the entries of the node at `path`: one for each row, or for each element of the list around it."""
        depth, level = path.count(None), 1 + len(path) + path.count(None)
        # A slot is an entry here only if it is an element of the innermost list, which it is from this level on.
        floor = 0
        if depth:
            steps_into_list = len(path) - path[::-1].index(None)
            floor = steps_into_list + depth
        (values, marks), *others = [buffers for leaf, buffers in self.leaves.items() if leaf[: len(path)] == path]
        levels = gathered.buffers[marks]
        definitions = levels & _DEFINITION_MASK
        chosen = (levels >> DEFINITION_BITS <= depth) & (definitions >= floor)
        every = chosen.all()
        present = (definitions if every else definitions[chosen]) >= level
        valid = None if present.all() else present
        if pa.types.is_struct(kind):
            outline = _outline(levels, depth, level)
            if any(not np.array_equal(outline, _outline(gathered.buffers[other], depth, level)) for _, other in others):
                raise gathered.error(
                    self._first_mismatch(gathered, marks, others, depth, level), self.column.name, _MISMATCH
                )
            children = [self._entries(gathered, field.type, (*path, field.name), field.name) for field in kind]
            return Entries(ObjectKind.STRUCT, present, valid, key, children)
        if types.is_list(kind):
            is_element = (levels >> DEFINITION_BITS <= depth + 1) & (definitions > level)
            before = edges_of(is_element)
            edges = np.append(before[:-1][chosen], before[-1])
            if pa.types.is_fixed_size_list(kind) and (is_wrong := present & (np.diff(edges) != kind.list_size)).any():
                slot = np.flatnonzero(chosen)[is_wrong.argmax()]
                row = int(np.searchsorted(gathered.starts_of(marks), slot, "right")) - 1
                raise gathered.error(row, self.column.name, wrong_list_size(kind))
            return Entries(
                ObjectKind.LIST, edges, valid, key, [self._entries(gathered, kind.value_type, (*path, None))]
            )
        data, dtype = gathered.buffers[values], types.number_dtype(kind)
        text = ObjectKind.STRING if types.is_string(types.plain(kind)) else ObjectKind.BYTES
        return Entries(text if dtype is None else _OBJECTS[dtype.kind][0], data if every else data[chosen], valid, key)

    def _array(self, gathered: Gathered, entries: Entries, kind: pa.DataType, path: InnerPath) -> pa.Array:
        if entries.kind == ObjectKind.STRUCT:
            pairs = zip(entries.children, kind, strict=True)
            children = [self._array(gathered, child, field.type, (*path, field.name)) for child, field in pairs]
            return pa.Array.from_buffers(kind, len(entries.data), [validity(entries.valid)], children=children)
        if entries.kind == ObjectKind.LIST:
            elements = self._array(gathered, entries.children[0], kind.value_type, (*path, None))
            edges = pa.array(entries.data, pa.int64() if pa.types.is_large_list(kind) else pa.int32()).buffers()[1]
            return pa.Array.from_buffers(
                kind, len(entries.data) - 1, [validity(entries.valid), edges], children=[elements]
            )
        if entries.kind in TEXT_KINDS:
            return text_array(entries.data, kind, self._strings(path, gathered), gathered)
        return numbers_as_array(entries.data, entries.valid, kind)

    def _strings(self, path: InnerPath, gathered: Gathered) -> Strings:
        values = self.leaves[path][0]
        return Strings(self.column.name, gathered.buffers[values], gathered.starts_of(values))

    @staticmethod
    def _first_mismatch(gathered: Gathered, marks: int, others: list[tuple[int, int]], depth: int, level: int) -> int:
        def outline(buffer: int, row: int) -> bytes:
            start, stop = gathered.starts_of(buffer)[row : row + 2]
            return _outline(gathered.buffers[buffer][start:stop], depth, level).tobytes()

        rows = range(gathered.bounds[-1])
        return next(row for row in rows if any(outline(marks, row) != outline(other, row) for _, other in others))


def add_leaves(draft: Draft, table: FileTable, column: SourceColumn, as_table: bool) -> Tree | None:
    """Add a column's leaves to the draft, unless some chunk or type needs PyArrow."""
    if column.whole or not pa.types.is_nested(column.type) or not _is_plain(column.type, as_table):
        return None
    leaves = dict(_leaves(column.type))
    fields = []
    for path, kind in leaves.items():
        stored = types.stored_dtype(kind)
        holds = TEXT if stored is None else NUMBERS
        fields.append(Field(column, OFFSET if stored is None else stored, holds, True, marks=Marks.LEVELS, inner=path))
    if not all(map(fits_a_mark, leaves)):
        return None
    possible = DirectLeaves(table.index, [field.request(Marks.LEVELS) for field in fields]).possible
    if not (table.index.in_memory or possible[table.index.rows > 0].all()):
        return None
    buffers = {}
    for field, kind in zip(fields, leaves.values(), strict=True):
        dtype = types.number_dtype(kind)
        if dtype is None:
            dtype = OFFSET
        elif not as_table:
            dtype = np.dtype(_OBJECTS[dtype.kind][1])
        buffers[field.inner] = copies.leaf_buffers(draft, field, dtype)
    return Tree(column, buffers)


def _outline(levels: Array, depth: int, level: int) -> Array:
    """Return what a leaf's levels say of a struct that holds it, which all of the struct's leaves must agree on."""
    levels = levels[levels >> DEFINITION_BITS <= depth]
    outline: Array = levels & ~np.uint8(_DEFINITION_MASK) | np.minimum(levels & _DEFINITION_MASK, level)
    return outline


def _leaves(kind: pa.DataType, path: InnerPath = ()) -> Iterator[tuple[InnerPath, pa.DataType]]:
    if types.is_list(kind):
        yield from _leaves(kind.value_type, (*path, None))
    elif pa.types.is_struct(kind):
        for field in kind:
            yield from _leaves(field.type, (*path, field.name))
    else:
        yield path, kind


def _is_plain(kind: pa.DataType, as_table: bool) -> bool:
    """Whether this module can make all that the type holds, as Arrow arrays or else as Python objects."""
    if types.is_list(kind):
        return not (as_table and pa.types.is_fixed_size_list(kind)) and _is_plain(kind.value_type, as_table)
    if pa.types.is_struct(kind):
        is_named = 0 < kind.num_fields == len({field.name for field in kind})
        return is_named and all(_is_plain(field.type, as_table) for field in kind)
    if pa.types.is_dictionary(kind):
        return not as_table and _is_plain(kind.value_type, as_table)
    if pa.types.is_temporal(kind) or kind == pa.float16():
        return as_table and types.number_dtype(kind) is not None
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return bool(is_number or (types.is_text(kind) and not pa.types.is_fixed_size_binary(kind)))
