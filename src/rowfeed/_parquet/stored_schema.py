"""Rewrites the Arrow schema that some writers add to a footer, so that PyArrow reads only plain types.

Left as it is, that schema makes PyArrow build whichever extension types the process has registered.
An unrelated import would then change batches, and another library would parse what the file holds.
"""

import base64
import functools

import pyarrow as pa

from rowfeed._parquet import types

_EXTENSION = b"ARROW:extension:name"
# Of the same length, so that it can take the key's place in a serialized schema.
_FORMER_EXTENSION = b"ARROW:extension:gone"
_TENSOR = b"arrow.fixed_shape_tensor"


@functools.lru_cache(maxsize=8)
def with_plain_types(value: bytes) -> bytes:
    """Rewrite the footer's value for "ARROW:schema", which is a Thrift string: a varint length, then Base64."""
    start = next((at + 1 for at, byte in enumerate(value) if byte < 0x80), 0)
    serialized = base64.b64decode(value[start:] + b"==")
    schema = pa.ipc.read_schema(pa.py_buffer(serialized.replace(_EXTENSION, _FORMER_EXTENSION)))
    if _EXTENSION not in serialized and all(types.plain_form(kind) == kind for kind in schema.types):
        return value
    text = base64.b64encode(pa.schema(map(_plain_field, schema), schema.metadata).serialize())
    groups = [len(text) >> shift & 0x7F for shift in range(0, len(text).bit_length(), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]]) + text


def _plain_field(field: pa.Field) -> pa.Field:
    metadata = dict(field.metadata or {})
    if metadata.pop(_FORMER_EXTENSION, None) == _TENSOR:
        # It is built into Arrow, and its shape is part of the data.
        return field.with_metadata(metadata | {_EXTENSION: _TENSOR})
    return pa.field(field.name, types.plain_form(types.with_fields(field.type, _plain_field)), field.nullable)
