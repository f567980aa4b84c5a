"""Fields, which are columns as a window holds them, and the blocks that they are laid out in.

Scalars lie in bands: row-major matrices of at most one cache line a row. A gather then pays one miss
per band, not one per column, and threads that fill different bands share no memory. A list field is a
block of spans, which point at its values in the window's heap. A string is a scalar: the offset of its
bytes in that heap. So a window holds no address and no Python object.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed import _core
from rowfeed._core import SPAN_BYTES, Marks
from rowfeed._parquet import types
from rowfeed._parquet.leaves import InnerPath, LeafRequest
from rowfeed._tables.catalog import SourceColumn

# What a field's values are. An ARROW value is the offset of a serialized array, with its row there above ROW_SHIFT.
NUMBERS, TEXT, ARROW = "numbers", "text", "arrow"
ROW_SHIFT, MOST_ARROW_ROWS = 48, 1 << 15
OFFSET = np.dtype(np.int64)
BAND_BYTES = 64


@dataclass(frozen=True)
class Field:
    column: SourceColumn | None  # None for the row index
    dtype: types.Dtype  # of a scalar or a list's elements
    holds: str = NUMBERS
    is_list: bool = False
    null_bits: int = 0  # what stands in for a null
    nulls_allowed: bool = True
    marks: Marks = Marks.NONE
    inner: InnerPath = ()  # with LEVELS, which leaf of a nested column this is
    # Makes this field's values from the column's. The direct decoder gets the same from `categories`,
    # or from the `shape` of lists of lists. It cannot do anything else.
    prepare: Callable[[pa.Array], pa.Array] | None = None
    categories: _core.Categories | None = None
    shape: tuple[int, ...] = ()
    is_flat: bool = False  # each value of its lists is a row, and it has a band to itself

    @property
    def name(self) -> str:
        return self.column.name if self.column else "RowIndex()"

    @property
    def width(self) -> int:
        return self.dtype.itemsize

    @property
    def description(self) -> list[Any]:
        """All that decides what a window holds of its column, as JSON."""
        column = self.column and [self.column.path + self.column.field_path, str(self.column.type)]
        # Only a category's ids do not follow from the column's type and the shape.
        ids = getattr(self.prepare, "digest", None)
        nulls = self.null_bits, self.nulls_allowed, int(self.marks)
        return [column, self.dtype.str, self.holds, self.is_list, *nulls, self.inner, self.shape, ids]

    def request(self, marks: Marks) -> LeafRequest:
        """Say what the direct decoder is to make of this field, in a block that has these marks."""
        column, refusal = self.column, None
        if column is None or column.by_file is not None:
            refusal = "it is not stored in the files"
        elif (self.prepare and not (self.categories or self.shape)) or self.holds == ARROW:
            refusal = f"its values, {column.type}, must be converted"
        inner = self.inner
        if marks != Marks.LEVELS:
            # The path goes through one list for each dimension.
            depth = len(self.shape) or (1 if self.is_list else 0)
            inner = (None,) * depth
        kind = types.storage(column.type) if column else pa.int64()
        for name in () if refusal else inner:
            kind = kind.value_type if name is None else kind.field(name).type
        # A category's null is the id 0, whatever the field's rule.
        nulls = (0, True) if self.categories else (self.null_bits, self.nulls_allowed)
        dtype = None if self.holds == TEXT else self.dtype
        path = column.path if column else ()
        if column and column.whole:
            inner = (None, *column.field_path, *inner[1:])
        return LeafRequest(
            path, inner, types.plain(kind), dtype, marks, *nulls, self.shape[1:], self.categories, refusal
        )


class Block:
    """Fields that are decoded together. The marks of scalars are a band of their own, with the next number."""

    def __init__(self, number: int, first_field: int, fields: list[Field]) -> None:
        self.number, self.first_field, self.fields = number, first_field, fields
        self.is_list, self.width = fields[0].is_list, fields[0].width
        self.marks = max(field.marks for field in fields)
        self.stride = SPAN_BYTES if self.is_list else self.width * len(fields)
        self.marks_stride = len(fields) if self.marks and not self.is_list else 0

    def for_core(self) -> _core.Block:
        return _core.Block(self.first_field, len(self.fields), self.width, self.is_list, bool(self.marks))


def lay_out(fields: Iterable[Field]) -> list[Block]:
    """Put the fields into blocks. Neighbours stay neighbours, so that a Stack is copied in few pieces."""
    groups: list[list[Field]] = []
    open_bands: dict[tuple[int, bool], list[Field]] = {}
    for field in dict.fromkeys(fields):
        # Text may take long to decode, so it gets tasks of its own.
        kind = field.width, field.holds == NUMBERS
        band = None if field.is_list or field.is_flat else open_bands.get(kind)
        if band is None or len(band) * field.width == BAND_BYTES:
            band = []
            groups.append(band)
            if not (field.is_list or field.is_flat):
                open_bands[kind] = band
        band.append(field)
    firsts = np.cumsum([0, *map(len, groups)]).tolist()
    return [Block(2 * number, firsts[number], group) for number, group in enumerate(groups)]
