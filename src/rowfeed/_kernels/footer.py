"""Reads a footer's row groups into a table.

PyArrow's metadata objects cost microseconds a chunk to visit, with the GIL held, and hundreds of
bytes a chunk to keep. Structs are indexed by the field numbers of parquet.thrift.
"""

import numpy as np

from rowfeed._kernels.compiler import kernel
from rowfeed._kernels.tables import Array, Damaged, record
from rowfeed._kernels.thrift import BINARY, STRUCT, integer, items, read_struct, skip, varint

CHUNK = record(
    "start",
    "data_start",  # of the pages after the dictionary; unchecked, so only a hint
    "size",
    "raw_size",  # of its pages, once decompressed
    "values",  # including nulls, and one for each empty list
    "nulls",  # -1 if the writer did not say
    "codec",
    "encodings",  # a bit for each
    "offset_index",  # where the page index lies, or -1
    "offset_index_size",
)
ELEMENT = record("physical", "repetition", "children")
FIELDS = 18
_MAX_COUNT = 1 << 40


@kernel
def outline(data: Array, found: Array) -> tuple[int, int, int, int, int, int, int]:
    """Returns the schema's start, end and length, the row groups' start and number, and the start
    and end of the Arrow schema that some writers add."""
    end, top, pair = len(data), found[:FIELDS], found[FIELDS : 2 * FIELDS]
    if read_struct(data, 0, end, top) > end:
        raise Damaged("it is not valid Thrift")
    elements, _, schema_end = items(data, top[2], end)
    for _ in range(elements):
        schema_end = skip(data, schema_end, end, STRUCT, 0)
    groups, _, groups_at = items(data, top[4], end)
    if schema_end > end or groups_at > end:
        raise Damaged("it lacks a schema or row groups")
    pairs, _, at = items(data, top[5], end)
    arrow_start = arrow_end = 0
    for _ in range(pairs):
        at = read_struct(data, at, end, pair)
        if pair[1] >= 0 and pair[2] >= 0:
            size, name = varint(data, pair[1], end)
            # "ARROW:schema", told from other keys by its length and its ends.
            if size == 12 and name + size <= end and data[name] == 65 and data[name + 11] == 97:
                arrow_start, arrow_end = pair[2], min(end, skip(data, pair[2], end, BINARY, 0))
    return top[2], schema_end, elements, groups_at, groups, arrow_start, arrow_end


@kernel
def read_tables(
    data: Array, found: Array, schema_at: int, at: int, data_size: int, elements: Array, rows: Array, chunks: Array
) -> None:
    """Fill `elements`, `rows[group]` and `chunks[group, leaf]`."""
    end = len(data)
    group, column = found[:FIELDS], found[FIELDS : 2 * FIELDS]
    meta, statistics = found[2 * FIELDS : 3 * FIELDS], found[3 * FIELDS :]
    _, _, schema_at = items(data, schema_at, end)
    for index in range(len(elements)):
        schema_at = read_struct(data, schema_at, end, group)
        element = elements[index]
        element["physical"], element["repetition"], element["children"] = group[1], group[3], group[5]
    for index in range(len(rows)):
        at = read_struct(data, at, end, group)
        leaves, _, inner = items(data, group[1], end)
        if leaves != chunks.shape[1] or group[3] < 0:
            raise Damaged("a row group does not match the schema")
        rows[index] = group[3]
        for leaf in range(leaves):
            inner = read_struct(data, inner, end, column)
            if read_struct(data, column[3], end, meta) > end:
                raise Damaged("a column's metadata is missing or encrypted")
            if column[1] >= 0 and varint(data, column[1], end)[0] > 0:
                raise Damaged("it describes other files, as a _metadata file does")
            chunk = chunks[index, leaf]
            # Some writers give an absent dictionary page the offset 0.
            chunk["start"] = meta[11] if meta[11] > 0 and (meta[11] < meta[9] or meta[9] <= 0) else meta[9]
            chunk["data_start"] = meta[9]
            chunk["codec"], chunk["values"], chunk["raw_size"], chunk["size"] = meta[4], meta[5], meta[6], meta[7]
            chunk["offset_index"], chunk["offset_index_size"] = column[4], column[5]
            read_struct(data, meta[12], end, statistics)
            chunk["nulls"] = statistics[3]
            if rows[index] and not (chunk["start"] >= 0 and 0 <= meta[7] <= data_size - chunk["start"]):
                raise Damaged("a column chunk lies outside the file, which may have lost bytes")
            if rows[index] and not (rows[index] <= meta[5] <= _MAX_COUNT and 0 <= meta[6] <= _MAX_COUNT):
                raise Damaged("a column chunk has an impossible size or number of values")
            count, _, listed = items(data, meta[2], end)
            chunk["encodings"] = 0
            for _ in range(count):
                encoding, listed = integer(data, listed, end)
                chunk["encodings"] |= 1 << (encoding & 31)


def new_field_buffer() -> Array:
    return np.empty(4 * FIELDS, np.int64)
