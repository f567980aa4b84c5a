"""Fields, which are columns as a window holds them, and the blocks that they are laid out in.

Scalars lie in bands: row-major matrices of at most one cache line a row. A gather then pays one
miss per band, not one per column, and threads that fill different bands share no memory. Each list
or text field is a block of spans, which point at its values.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pyarrow as pa

from rowfeed._datasets.catalog import SourceColumn
from rowfeed._datasets.table import FileTable
from rowfeed._kernels.tables import SPAN_BYTES
from rowfeed._parquet import types
from rowfeed._parquet.direct import DirectColumns, Request

SCALAR, LIST, TEXT, OBJECT = "scalar", "list", "text", "object"
BAND_BYTES = 64


@dataclass(frozen=True)
class Field:
    column: SourceColumn | None  # None for the row index
    form: str
    dtype: types.Dtype | None = None  # of a scalar or a list's elements
    null_bits: int = 0  # what stands in for a null
    nulls_allowed: bool = True
    presence: bool = False  # a byte beside each value says whether it is there
    # Makes this field's values from the column's. Only PyArrow can then read it, unless the direct
    # decoder gets the same from a category's table at this address.
    prepare: Callable[[pa.Array], pa.Array] | None = None
    id_table: int = 0

    @property
    def name(self) -> str:
        return self.column.name if self.column else "RowIndex()"

    @property
    def width(self) -> int:
        return 1 if self.dtype is None else self.dtype.itemsize


class Block:
    """Fields that are decoded together. Its presence bytes, if any, are the window's next block."""

    def __init__(self, number: int, fields: list[Field], table: FileTable) -> None:
        self.number, self.fields = number, fields
        self.form, self.width = fields[0].form, fields[0].width
        self.presence = any(field.presence for field in fields)
        self.stride = {SCALAR: self.width * len(fields), OBJECT: 0}.get(self.form, SPAN_BYTES)
        self.presence_stride = len(fields) if self.presence and self.form == SCALAR else 0
        self.direct = DirectColumns(table.index, [_request(field) for field in fields])


def lay_out(fields: Iterable[Field], table: FileTable) -> list[Block]:
    """Blocks for the fields. Neighbours stay neighbours, so that a Stack is copied in runs."""
    groups: list[list[Field]] = []
    open_bands: dict[int, list[Field]] = {}
    for field in dict.fromkeys(fields):
        band = open_bands.get(field.width) if field.form == SCALAR else None
        if band is None or len(band) * field.width == BAND_BYTES:
            groups.append(band := [])
            if field.form == SCALAR:
                open_bands[field.width] = band
        band.append(field)
    return [Block(2 * number, group, table) for number, group in enumerate(groups)]


def _request(field: Field) -> Request:
    column, refusal = field.column, None
    if column is None or column.by_file is not None:
        refusal = "it is not stored in the files"
    elif (field.prepare and not field.id_table) or field.form == OBJECT:
        refusal = f"its values, {column.type}, must be converted"
    kind = column.type if column else pa.int64()
    kind = types.plain(kind.value_type if types.is_list(kind) else kind)
    # A category's null is the id 0, whatever the field's rule.
    null_bits = -1 if field.form == TEXT else 0 if field.id_table else field.null_bits
    return Request(
        column.path if column else (),
        kind,
        field.dtype,
        field.form == LIST,
        null_bits,
        field.nulls_allowed or bool(field.id_table),
        refusal,
        field.id_table,
    )
