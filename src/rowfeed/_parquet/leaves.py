"""Decides which column chunks the direct decoder can take, and describes their leaves to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rowfeed import _core
from rowfeed._arrays import Array
from rowfeed._core import DEFINITION_BITS, Marks
from rowfeed._parquet import codecs, types
from rowfeed._parquet.direct import core_type
from rowfeed._parquet.footer import CHUNK
from rowfeed._parquet.index import Index
from rowfeed._parquet.schema import INT32, ColumnPath, FileSchema, count_leaves, stores_as_is

# The way from a column's type to one of its leaves: the name of a struct's field, or None for a list's elements.
InnerPath = tuple[str | None, ...]

# A bit for each. These are PLAIN, both names of the dictionary, and the two for levels and bools.
_COMMON_ENCODINGS = 1 << 0 | 1 << 2 | 1 << 8 | 1 << 3 | 1 << 4
_ENCODING_NAMES = {
    5: "DELTA_BINARY_PACKED",
    6: "DELTA_LENGTH_BYTE_ARRAY",
    7: "DELTA_BYTE_ARRAY",
    9: "BYTE_STREAM_SPLIT",
}
_NUMBER_ENCODINGS, _TEXT_ENCODINGS = _COMMON_ENCODINGS | 1 << 5 | 1 << 9, _COMMON_ENCODINGS | 1 << 6 | 1 << 7

# For tables in memory: by field, the values that the core can copy as they are, each with its first row.
HeldValues = Mapping[int, Sequence[tuple[int, Array]]]


@dataclass(frozen=True)
class LeafRequest:
    """A leaf of a column, and the form in which its values are wanted."""

    path: ColumnPath
    inner: InnerPath
    type: pa.DataType  # of the values, over all files
    dtype: types.Dtype | None  # None for text
    marks: Marks = Marks.NONE
    null_bits: int = 0
    nulls_allowed: bool = True
    inner_shape: tuple[int, ...] = ()  # that the lists inside its lists must have
    categories: _core.Categories | None = None  # if `dtype` is that of their ids
    refusal: str | None = None  # why the direct decoder cannot take it at all
    only_lengths: bool = False

    @property
    def stored(self) -> types.Dtype | None:
        return types.stored_dtype(self.type) if self.categories else self.dtype


class DirectLeaves:
    """The tables from which the direct decoder reads some leaves, in any of the row groups."""

    def __init__(self, index: Index, requests: Sequence[LeafRequest]) -> None:
        self.index = index
        # [schemas, requests]: each leaf's description, its number in the file, and why it cannot be taken.
        self._leaves: list[list[_core.Leaf | None]] = [[None] * len(requests) for _ in index.schemas]
        self.numbers: list[list[int | None]] = [[None] * len(requests) for _ in index.schemas]
        self._refusals = [
            [self._describe(schema, place, request) for place, request in enumerate(requests)]
            for schema in range(len(index.schemas))
        ]
        # [groups, requests]
        self.chunks = np.empty((len(index.rows), len(requests)), CHUNK)
        for place, numbers in enumerate(zip(*self.numbers, strict=True)):
            self.chunks[:, place] = index.leaf_chunks(numbers)
        self._known = np.array(
            [_TEXT_ENCODINGS if each.stored is None else _NUMBER_ENCODINGS for each in requests], int
        )
        self.possible: Array = (
            np.array([[not refusal for refusal in row] for row in self._refusals], bool)[index.schema]
            & np.isin(self.chunks["codec"], codecs.DIRECT)
            & (self.chunks["encodings"] & ~self._known == 0)
            & (not index.in_memory)
        )

    def refusal(self, group: int, place: int) -> str:
        """Say why a chunk is not `possible`."""
        if self.index.in_memory:
            return "the rows are in memory"
        chunk = self.chunks[group, place]
        if refusal := self._refusals[self.index.schema[group]][place]:
            return str(refusal)
        if chunk["codec"] not in codecs.DIRECT:
            return f"{codecs.NAMES[chunk['codec']] if 0 <= chunk['codec'] < 8 else 'unknown'} compression"
        unknown = chunk["encodings"] & ~self._known[place]
        names = [name for number, name in _ENCODING_NAMES.items() if unknown >> number & 1]
        return f"{' and '.join(names) or 'unknown'} encoding"

    def for_core(
        self, blocks: Sequence[_core.Block], group_edges: Array, is_flat: bool = False, held: HeldValues | None = None
    ) -> _core.Table:
        """Return the table of these leaves. If it `is_flat`, each slot of a list counts as a row."""
        arrays = self.chunks, np.ascontiguousarray(self.possible), self.index.schema, group_edges
        return _core.Table(blocks, self._leaves, *arrays, is_flat, self.index.in_memory, codecs.for_core(), held or {})

    def _describe(self, number: int, place: int, request: LeafRequest) -> str | None:
        """Fill in one leaf of one schema, or return why the direct decoder cannot take it."""
        schema = self.index.schemas[number]
        node = schema.nodes.get(request.path)
        if request.refusal or node is None:
            return request.refusal or "the file lacks the column"
        if not (found := _find_leaf(schema, request)):
            return f"its type, {node.type}"
        self.numbers[number][place], kind, level_map = found
        leaf = schema.leaves[found[0]]
        if pa.types.is_temporal(kind) and kind != request.type:
            return "its unit differs from that of another file"
        stored = request.stored
        if (
            pa.types.is_integer(kind)
            and leaf.physical == INT32
            and kind.bit_width < 32
            and stored is not None
            and stored.kind in "iu"
        ):
            # Parquet stores these in four bytes.
            stored = np.dtype(np.int32)
        elif not (request.only_lengths or stores_as_is(leaf, kind, stored)):
            return f"its values, {kind}, must be converted"
        self._leaves[number][place] = _core.Leaf(
            None if stored is None else core_type(stored),
            None if request.dtype is None else core_type(request.dtype),
            (leaf.max_level, leaf.list_levels[0] if leaf.lists else 0, leaf.element_level, leaf.lists),
            request.marks,
            level_map,
            request.null_bits,
            request.nulls_allowed,
            request.inner_shape,
            request.categories,
            request.only_lengths,
        )
        return None


def fits_a_mark(inner: InnerPath) -> bool:
    """Whether both levels of this leaf fit one byte."""
    lists = inner.count(None)
    return 1 + len(inner) + lists < 1 << DEFINITION_BITS and lists < 1 << 8 - DEFINITION_BITS


def _find_leaf(schema: FileSchema, request: LeafRequest) -> tuple[int, pa.DataType, list[int]] | None:
    """Return the leaf's number and type in a file, and the table's definition level for each of the file's.

    The table's levels are those of a schema in which everything may be null, so they are the same for all files.
    """
    node = schema.nodes[request.path]
    kind, number, level, levels, lists = types.storage(node.type), node.leaves.start, 1, list[int](), list[int]()
    for name in request.inner:
        if name is None and types.is_list(kind):
            field, level = kind.value_field, level + 1
            levels.append(level - 1)
            lists.append(len(levels))
        elif name is not None and pa.types.is_struct(kind) and (place := kind.get_field_index(name)) >= 0:
            field = kind.field(place)
            number += sum(count_leaves(kind.field(before).type) for before in range(place))
        else:
            return None
        levels += [level] * field.nullable
        kind, level = field.type, level + 1
    if pa.types.is_nested(kind) or number >= len(schema.leaves):
        return None
    leaf = schema.leaves[number]
    # The levels below the first say that the column itself is null, or a struct that holds it.
    outside = leaf.max_level - len(levels)
    is_as_typed = outside >= 0 and leaf.list_levels == tuple(outside + each for each in lists)
    if leaf.lists != len(lists) or (request.marks == Marks.LEVELS and not is_as_typed):
        return None
    return number, types.plain(kind), [*[0] * outside, *levels, level]
