"""Decides which column chunks the direct decoder can take, and describes their leaves to it."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rowfeed._kernels import decoder, encodings, hashes, pages
from rowfeed._kernels.footer import CHUNK
from rowfeed._kernels.tables import DEFINITION_BITS, LEVELS, NO_MARKS, Array, address_of
from rowfeed._parquet import codecs, types
from rowfeed._parquet.index import Index
from rowfeed._parquet.schema import ColumnPath, FileSchema, count_leaves, stores_as_is

# The way from a column's type to one of its leaves: the name of a struct's field, or None for a list's elements.
InnerPath = tuple[str | None, ...]

_ENCODINGS = (pages.PLAIN, pages.PLAIN_DICTIONARY, pages.RLE, pages.BIT_PACKED, pages.RLE_DICTIONARY)
_KNOWN_ENCODINGS = sum(1 << encoding for encoding in _ENCODINGS)
_DELTA, _SPLIT = 1 << pages.DELTA_BINARY_PACKED, 1 << pages.BYTE_STREAM_SPLIT
_ENCODING_NAMES = {
    5: "DELTA_BINARY_PACKED",
    6: "DELTA_LENGTH_BYTE_ARRAY",
    7: "DELTA_BYTE_ARRAY",
    9: "BYTE_STREAM_SPLIT",
}


@dataclass(frozen=True)
class LeafRequest:
    """A leaf of a column, and the form in which its values are wanted."""

    path: ColumnPath
    inner: InnerPath
    type: pa.DataType  # of the values, over all files
    dtype: types.Dtype | None  # None for text
    marks: int = NO_MARKS
    null_bits: int = 0
    nulls_allowed: bool = True
    shape: tuple[int, ...] = ()  # that lists of lists must have
    id_table: int = 0  # the address of a category's table, if `dtype` is that of its ids
    refusal: str | None = None  # why the direct decoder cannot take it at all

    @property
    def stored(self) -> types.Dtype | None:
        return types.stored_dtype(self.type) if self.id_table else self.dtype


class DirectLeaves:
    """The tables from which the direct decoder reads some leaves, in any of the row groups."""

    def __init__(self, index: Index, requests: Sequence[LeafRequest]) -> None:
        self.index = index
        self._constants: list[Array] = []  # that `leaves` points at
        self._patterns = [self._pattern(request) for request in requests]
        # [schemas, requests]: each leaf's description, its number in the file, and why it cannot be taken.
        self.leaves = np.zeros((len(index.schemas), len(requests)), decoder.LEAF)
        self.numbers: list[list[int | None]] = [[None] * len(requests) for _ in index.schemas]
        self._refusals = [
            [self._describe(schema, place, request) for place, request in enumerate(requests)]
            for schema in range(len(index.schemas))
        ]
        # [groups, requests]
        self.chunks = np.empty((len(index.rows), len(requests)), CHUNK)
        for place, numbers in enumerate(zip(*self.numbers, strict=True)):
            self.chunks[:, place] = index.leaf_chunks(numbers)
        is_number = [each.dtype is not None and each.dtype.kind != "b" and not each.id_table for each in requests]
        self._known = np.where(is_number, _KNOWN_ENCODINGS | _DELTA | _SPLIT, _KNOWN_ENCODINGS)
        self.possible: Array = (
            np.array([[not refusal for refusal in row] for row in self._refusals], bool)[index.schema]
            & np.isin(self.chunks["codec"], codecs.DIRECT)
            & (self.chunks["encodings"] & ~self._known == 0)
            & (not index.in_memory)
        )
        self.uses_heap = any(request.inner or request.dtype is None or request.marks == LEVELS for request in requests)
        self._codecs: Array | None = None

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

    def codecs(self) -> Array:
        """Return each codec's two C functions. The first call compiles what these chunks need, and only that."""
        if self._codecs is None:
            used = np.bitwise_or.reduce(self.chunks["encodings"] * self.possible, axis=0)
            for name, bit, make in (
                ("delta", _DELTA, encodings.delta_decoder),
                ("split", _SPLIT, encodings.split_decoder),
            ):
                for place in np.flatnonzero(used & bit).tolist():
                    self.leaves[name][:, place] = make(int(self.leaves["width"][:, place].max())).address
            table = np.zeros((len(codecs.NAMES), 2), np.int64)
            for codec in np.unique(self.chunks["codec"][self.possible]).tolist():
                table[codec] = codecs.decompressors(codec)
            self._codecs = table
        return self._codecs

    def _describe(self, number: int, place: int, request: LeafRequest) -> str | None:
        """Fill in one leaf of one schema, or return why the direct decoder cannot take it."""
        schema = self.index.schemas[number]
        node = schema.nodes.get(request.path)
        if request.refusal or node is None:
            return request.refusal or "the file lacks the column"
        if sys.byteorder != "little":
            return "a big-endian machine"
        if not (found := _find_leaf(schema, request)):
            return f"its type, {node.type}"
        self.numbers[number][place], kind, level_map = found
        leaf = schema.leaves[found[0]]
        if pa.types.is_temporal(kind) and kind != request.type:
            return "its unit differs from that of another file"
        if not stores_as_is(leaf, kind, request.stored):
            return f"its values, {kind}, must be converted"
        row, dtype, stored = self.leaves[number, place], request.dtype, request.stored
        row["kind"] = decoder.TEXT if dtype is None else decoder.BOOL if dtype.kind == "b" else decoder.NUMBER
        row["width"], row["stored_width"] = (
            8 if dtype is None else dtype.itemsize,
            0 if stored is None else stored.itemsize,
        )
        row["max_level"], row["element_level"], row["depth"] = leaf.max_level, leaf.element_level, leaf.lists
        row["list_level"] = leaf.list_levels[0] if leaf.lists else 0
        row["null_bits"], row["nulls_allowed"], row["marks"] = request.null_bits, request.nulls_allowed, request.marks
        row["pattern"], row["pattern_size"] = address_of(self._patterns[place]), len(self._patterns[place])
        if request.marks == LEVELS:
            self._constants.append(np.array(level_map + [0] * (256 - len(level_map)), np.uint8))
            row["level_map"] = address_of(self._constants[-1])
        if request.id_table:
            finder = hashes.id_finder("text" if stored is None else stored.str[1:], int(row["width"]))
            row["find_ids"], row["id_table"] = finder.address, request.id_table
        return None

    @staticmethod
    def _pattern(request: LeafRequest) -> Array:
        """Return the repetition levels of a row of the request's shape."""
        levels = np.full(request.shape or 0, len(request.shape), np.uint8)
        for depth in reversed(range(len(request.shape))):
            levels.reshape(-1)[:: math.prod(request.shape[depth:])] = depth
        return levels.reshape(-1)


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
    if leaf.lists != len(lists) or (request.marks == LEVELS and not is_as_typed):
        return None
    return number, types.plain(kind), [*[0] * outside, *levels, level]
