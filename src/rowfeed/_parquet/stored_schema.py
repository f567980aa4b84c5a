"""Rewrites the Arrow schema that some writers add to a footer, so that PyArrow reads only plain types.

Left as it is, that schema makes PyArrow build whichever extension types the process has registered.
An unrelated import would then change batches, and another library would parse what the file holds.
"""

import base64
import functools

import pyarrow as pa

from rowfeed._parquet import types
from rowfeed._parquet.flatbuffers import FlatTable

_EXTENSION = b"ARROW:extension:name"
# Of the same length, so that it can take the key's place in a serialized schema.
_FORMER_EXTENSION = b"ARROW:extension:gone"
_TENSOR = b"arrow.fixed_shape_tensor"
# In Arrow's Schema.fbs: the places of a Field's members, and the kind of an integer type.
_TYPE_KIND, _TYPE, _CHILDREN, _INTEGER = 2, 3, 5, 2


@functools.lru_cache(maxsize=8)
def with_plain_types(value: bytes) -> bytes:
    """Rewrite the footer's value for "ARROW:schema", which is a Thrift string: a varint length, then Base64."""
    start = next((at + 1 for at, byte in enumerate(value) if byte < 0x80), 0)
    serialized = base64.b64decode(value[start:] + b"==")
    plain = serialized.replace(_EXTENSION, _FORMER_EXTENSION)
    try:
        schema = pa.ipc.read_schema(pa.py_buffer(plain))
    except pa.ArrowNotImplementedError:
        plain = _without_wide_integers(plain)
        schema = pa.ipc.read_schema(pa.py_buffer(plain))
    if plain == serialized and all(types.plain_form(kind) == kind for kind in schema.types):
        return value
    text = base64.b64encode(pa.schema(map(_plain_field, schema), schema.metadata).serialize())
    groups = [len(text) >> shift & 0x7F for shift in range(0, len(text).bit_length(), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]]) + text


def _without_wide_integers(serialized: bytes) -> bytes:
    """Call Polars' 128-bit integers 64-bit ones. PyArrow then reads them as the 16 bytes that Parquet stores."""
    result, fields = bytearray(serialized), FlatTable.schema_in(serialized).tables(1)
    while fields:
        field = fields.pop()
        fields += field.tables(_CHILDREN)
        if field.number(_TYPE_KIND, "B") == _INTEGER and (at := field.table(_TYPE).offset(0)):
            result[at] = min(result[at], 64)
    return bytes(result)


def _plain_field(field: pa.Field) -> pa.Field:
    metadata = dict(field.metadata or {})
    if metadata.pop(_FORMER_EXTENSION, None) == _TENSOR:
        # It is built into Arrow, and its shape is part of the data.
        return field.with_metadata(metadata | {_EXTENSION: _TENSOR})
    return pa.field(field.name, types.plain_form(types.with_fields(field.type, _plain_field)), field.nullable)
