"""The Parquet files of `preprocess`, whose schema is not known until the user's code has run.

Each task writes the narrowest schema that holds its own rows, and notes it in its receipt. When all are
done, any file with a narrower schema than the whole dataset's is written again.
"""

import base64
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from rowfeed._errors import JobError, printable
from rowfeed._jobs.job import Create, Receipt, Result
from rowfeed._jobs.parquet_parts import ROW_GROUP_BYTES, SUFFIX, serialized, write_parquet
from rowfeed._parquet.widening import common_schema, conform
from rowfeed._storage.files import Store, read_file

_HELD_ROW_GROUPS = 8  # a task's further row groups wait in a temporary file


def write_part(create: Create, tables: Iterable[pa.Table], even_if_empty: bool) -> tuple[int, str | None]:
    """Write a task's file, and return the number of rows and the schema as text, or None if there is no file."""
    with ExitStack() as stack:
        held, schemas, empty = list[pa.Table](), list[pa.Schema](), list[pa.Schema]()
        spill, sizes = None, list[int]()
        for group in _row_groups(tables, empty):
            schemas.append(group.schema)
            if len(held) < _HELD_ROW_GROUPS:
                held.append(group)
            else:
                spill = spill or stack.enter_context(tempfile.TemporaryFile())
                sizes.append(spill.write(serialized(group)))
        if not schemas and not (even_if_empty and empty):
            return 0, None
        schema = common_schema(schemas or empty)
        groups = (conform(group, schema) for part in (held, _read_back(spill, sizes)) for group in part)
        return write_parquet(create(SUFFIX), schema, groups, "snappy"), schema_text(schema)


@dataclass(frozen=True)
class Widening:
    """The payload of a task that writes its file again, with the whole dataset's schema."""

    store: Store
    path: str
    receipt: Receipt
    schema: pa.Schema

    def run(self, create: Create) -> Result:
        file = self.store.find(self.path)
        if file is None:
            raise JobError(f"{printable(self.path)} was removed while the job ran. Run the job again.")
        old = pq.ParquetFile(pa.BufferReader(read_file(file)))
        groups = (conform(old.read_row_group(number), self.schema) for number in range(old.num_row_groups))
        write_parquet(create(SUFFIX), self.schema, groups, "snappy")
        return Result(self.receipt.counts, {**self.receipt.details, "schema": schema_text(self.schema)})


def schema_of(receipts: Sequence[Receipt]) -> pa.Schema:
    # Types inferred from no rows are guesses.
    with_rows = [receipt for receipt in receipts if receipt.files and receipt.counts["rows"]]
    texts = dict.fromkeys(receipt.details["schema"] for receipt in with_rows or receipts if receipt.files)
    return common_schema(pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text))) for text in texts)


def schema_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def _row_groups(tables: Iterable[pa.Table], empty: list[pa.Schema]) -> Iterator[pa.Table]:
    """Join small tables, and cut large ones. Note the schema of the first that has columns but no rows."""
    held, size = list[pa.Table](), 0
    for table in tables:
        if not len(table):
            if table.num_columns and not empty:
                empty.append(table.schema)
            continue
        row_bytes = table.nbytes // len(table) + 1
        step = max(ROW_GROUP_BYTES // row_bytes, 1)
        for start in range(0, len(table), step):
            held.append(table.slice(start, step))
            size += len(held[-1]) * row_bytes
            if size + row_bytes > ROW_GROUP_BYTES:
                yield _joined(held)
                held, size = [], 0
    if held:
        yield _joined(held)


def _joined(tables: Sequence[pa.Table]) -> pa.Table:
    schema = common_schema(dict.fromkeys(table.schema for table in tables))
    return pa.concat_tables(conform(table, schema) for table in tables)


def _read_back(spill: IO[bytes] | None, sizes: Sequence[int]) -> Iterator[pa.Table]:
    if spill:
        spill.seek(0)
        for size in sizes:
            yield pa.ipc.open_stream(spill.read(size)).read_all()
