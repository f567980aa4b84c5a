"""Writes Parquet in the layout that the loader reads fastest."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from rowfeed._errors import DataError
from rowfeed._parquet import types

SUFFIX = ".parquet"
COMPRESSIONS = ("snappy", "zstd", "lz4", "gzip", "none")
# A shuffle window takes eight row groups or more, and two windows must fit the loader's memory.
ROW_GROUP_BYTES = 8 << 20
# What PyArrow before 26 says when it writes a null list that has elements, and when it reads one of fixed size.
_NULL_LIST_ERRORS = ("non-zero length null components", "Expected all lists to be of size")


def write_parquet(file: BinaryIO, schema: pa.Schema, row_groups: Iterable[pa.Table], compression: str) -> int:
    """Write the row groups, and return the number of rows."""
    rows = 0
    encoded = [path for field in schema for path in _dictionary_columns(field.name, field.type)]
    try:
        with pq.ParquetWriter(
            pa.PythonFile(file, "w"), schema, compression=compression, use_dictionary=encoded
        ) as writer:
            for group in row_groups:
                # Pages end where chunks do, so the bytes would depend on how the rows were read.
                writer.write_table(group.combine_chunks(), row_group_size=len(group))
                rows += len(group)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        if int(pa.__version__.split(".")[0]) < 26 and any(words in str(error) for words in _NULL_LIST_ERRORS):
            raise DataError(
                f"A column has None among its arrays or lists, in a form that PyArrow {pa.__version__} "
                'cannot keep in Parquet. Run `pip install "pyarrow>=26"`, and then the job again.'
            ) from None
        raise DataError(f"Parquet cannot store these columns: {error}") from None
    return rows


def regrouped(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Yield the same rows in tables of this many, and a last of fewer."""
    held: list[pa.Table] = []
    room = rows
    for table in tables:
        while len(table):
            held.append(table.slice(0, min(room, len(table))))
            table, room = table.slice(len(held[-1])), room - len(held[-1])
            if not room:
                yield pa.concat_tables(held)
                held, room = [], rows
    if held:
        yield pa.concat_tables(held)


def serialized(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _dictionary_columns(path: str, kind: pa.DataType, in_list: bool = False) -> Iterator[str]:
    """Name the columns worth a dictionary. Floats and token ids seldom repeat enough, and decode faster plain."""
    kind = getattr(kind, "storage_type", kind)
    if types.is_list(kind):
        yield from _dictionary_columns(f"{path}.list.element", kind.value_type, in_list=True)
    elif pa.types.is_struct(kind):
        for field in kind:
            yield from _dictionary_columns(f"{path}.{field.name}", field.type, in_list)
    elif pa.types.is_integer(kind):
        # Without a dictionary, Parquet takes four bytes for a pixel.
        if not in_list or kind.bit_width == 8:
            yield path
    elif pa.types.is_dictionary(kind) or types.is_text(kind):
        yield path
