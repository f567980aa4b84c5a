"""Plain Parquet files, read by PyArrow alone: importing the loader's kernels takes as long as 100 MB of text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from rowfeed._errors import DataError, printable
from rowfeed._jobs.tokenize.records import Place
from rowfeed._jobs.tokenize.spans import BLOCK_BYTES, Batch, Block, Columns, part_bytes, runs
from rowfeed._storage.file_object import FileObject
from rowfeed._storage.files import StoredFile
from rowfeed._text.texts import Texts, holds_text

# A footer does not show how large repeated documents are once they are decoded.
_MAX_BLOCK_ROWS = 1 << 13


@dataclass(frozen=True)
class RowGroups:
    file: StoredFile
    groups: list[int]
    first_row: int
    rows: int
    size: int

    def blocks(self, columns: Columns) -> Iterator[Block]:
        done = 0
        with _opened(self.file) as reader:
            for rows in reader.iter_batches(
                block_rows(self.rows, self.size), self.groups, columns.names, use_threads=False
            ):
                parse = partial(arrow_batch, rows, partial(self._place, done))
                yield Block(parse, rows.nbytes, self.size * len(rows) // self.rows)
                done += len(rows)
        if done != self.rows:
            raise DataError(f"{self.file} holds fewer rows than its footer says. Restore the file, or leave it out.")

    def _place(self, done: int, row: int) -> str:
        return f"{self.file}, row {self.first_row + done + row:,}"


def plain_spans(files: Sequence[StoredFile], columns: Columns) -> tuple[list[RowGroups], Columns] | None:
    """None if the files lack a column, or differ in its type. It then takes a ParquetDataset to read them."""
    names = columns.names
    found: list[pa.DataType] | None = None
    groups: list[list[tuple[int, int, int]]] = []  # for each file and row group: its number, rows and bytes
    for file in files:
        with _opened(file) as reader:
            schema = reader.schema_arrow
            if any(schema.names.count(name) != 1 for name in names):
                return None
            kinds = [schema.field(name).type for name in names]
            if kinds != (found := found or kinds):
                return None
            groups.append(list(_row_groups(reader, names)))
    assert found
    columns = with_arrow_types(str(files[0]), pa.schema(dict(zip(names, found, strict=True))), columns)
    size = part_bytes(sum(size for of_file in groups for _, _, size in of_file))
    spans = []
    for file, of_file in zip(files, groups, strict=True):
        first_row = 0
        for run in runs(of_file, lambda group: group[2], lambda _: size):
            numbers, rows, sizes = zip(*run, strict=True)
            spans.append(RowGroups(file, list(numbers), first_row, sum(rows), sum(sizes)))
            first_row += sum(rows)
    return spans, columns


def block_rows(rows: int, size: int) -> int:
    return min(max(BLOCK_BYTES * rows // max(size, 1), 1), _MAX_BLOCK_ROWS)


def with_arrow_types(place: str, schema: pa.Schema, columns: Columns) -> Columns:
    if not holds_text(kind := schema.field(columns.text).type):
        raise DataError(
            f"The column {columns.text!r} of {place} holds {printable(str(kind))}, not text. Check column= (--column)."
        )
    if columns.schema is not None:
        return columns
    return replace(columns, schema=pa.schema((name, schema.field(name).type) for name in columns.keep))


def arrow_batch(rows: pa.RecordBatch | pa.Table, place: Place, columns: Columns) -> Batch:
    texts = rows.column(columns.text)
    try:
        kept = [_cast(rows.column(field.name), field.type) for field in columns.schema or ()]
    except pa.ArrowException as error:
        raise DataError(f"From {place(0)} on, a kept column does not fit its type: {printable(str(error))}") from None
    return Batch(Texts.from_arrow(texts), texts.null_count, kept, place)


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    return array if array.type == kind else array.cast(kind)


def _row_groups(reader: pq.ParquetFile, names: Sequence[str]) -> Iterator[tuple[int, int, int]]:
    leaves = [leaf for leaf, path in enumerate(reader.reader.column_paths) if path[0] in names]
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        if group.num_rows:
            size = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
            yield number, group.num_rows, max(size, 8 * group.num_rows)


@contextmanager
def _opened(file: StoredFile) -> Iterator[pq.ParquetFile]:
    with FileObject(file) as source:
        try:
            yield pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise DataError(
                f"{file} cannot be read as Parquet: {printable(str(error).strip())} Restore the file, or leave it out."
            ) from error
