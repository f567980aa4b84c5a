"""Divides Parquet into spans. The rows come from the one reader that datasets have.

Whole files are divided at their row groups, and a dataset, whose filter may leave any number of rows in a row
group, by its rows. Jobs that have begun depend on the edges and sizes that both ways give, so they may not change.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa

from rowfeed._errors import DataError, printable
from rowfeed._jobs.input_files import selection_files
from rowfeed._jobs.job import InputFiles, Job
from rowfeed._jobs.parquet_parts import regrouped
from rowfeed._jobs.row_ranges import RowRanges
from rowfeed._jobs.tokenize.chat_tables import FieldPath, chats_in_table
from rowfeed._jobs.tokenize.records import Place, missing_column
from rowfeed._jobs.tokenize.spans import BLOCK_BYTES, Batch, Columns, DocumentBlock, TextSource, part_bytes, runs
from rowfeed._parquet import types
from rowfeed._parquet.schema import FileSchema
from rowfeed._storage.files import StoredFile
from rowfeed._tables.files.job_output import Record
from rowfeed._tables.selection import Selection
from rowfeed._text.texts import Texts, holds_text

DATASET = "Parquet dataset"
# A footer does not show how large repeated documents are once they are decoded.
_MAX_BLOCK_ROWS = 1 << 13


@dataclass(frozen=True)
class RowSpan:
    start: int
    stop: int
    size: int
    first_in_file: int | None = None  # the number of its first row, if it is whole row groups of one file

    def blocks(self, columns: Columns) -> Iterator[DocumentBlock]:
        ranges, start, rows = columns.ranges, self.start, self.stop - self.start
        assert ranges
        step = min(max(BLOCK_BYTES * rows // max(self.size, 1), 1), _MAX_BLOCK_ROWS)
        tables = ranges.read(start, self.stop, step)
        for table in tables if self.first_in_file is None else regrouped(tables, step):
            if self.first_in_file is None:
                place, nbytes = partial(_place_in_dataset, ranges.place(start), start), table.nbytes
            else:
                file = ranges.selection.table.index.file_of(ranges.selection.group_of(start))
                place = partial(_place_in_file, file, self.first_in_file + start - self.start)
                nbytes = sum(map(_decoded_bytes, table.columns))
            index = ranges.selection.table.index
            schema = index.schemas[index.schema[ranges.selection.group_of(start)]]
            as_json = set(_json_fields(schema, table.column_names))
            yield DocumentBlock(partial(_batch, table, as_json, place), nbytes, self.size * len(table) // rows)
            start += len(table)


def dataset_source(selection: Selection, columns: Columns) -> TextSource:
    """Return the documents of a dataset, in spans of about equal size."""
    columns = _opened(selection, columns)
    ranges = columns.ranges
    assert ranges
    row_bytes = ranges.row_bytes()
    total = int(np.dot(row_bytes, selection.group_rows))
    cuts = ranges.cuts(row_bytes, part_bytes(total))
    spans = [RowSpan(start, stop, min(total, part_bytes(total))) for start, stop in pairwise(cuts)]

    def input_files(job_for: Callable[[TextSource], Job]) -> InputFiles:
        return selection_files(selection, lambda some: job_for(dataset_source(some, columns)))

    return TextSource(columns, {"source": DATASET, **ranges.identity()}, spans, input_files=input_files)


def files_source(
    selection: Selection, columns: Columns, identify: Callable[[Sequence[StoredFile]], Record]
) -> TextSource:
    """Return the documents of whole files, in spans of row groups."""
    columns, index = _opened(selection, columns), selection.table.index
    assert columns.ranges
    paths = [column.path for column in columns.ranges.columns]
    sizes = {
        group: max(sum(int(index.chunks_in(group, path)["raw_size"].sum()) for path in paths), 8 * int(rows))
        for group, rows in enumerate(selection.group_rows)
        if rows
    }
    span_bytes, spans = part_bytes(sum(sizes.values())), list[RowSpan]()
    for _, groups in groupby(sizes, index.file.__getitem__):
        first = 0
        for run in runs(groups, sizes.__getitem__, lambda _: span_bytes):
            start, stop = int(selection.edges[run[0]]), int(selection.edges[run[-1] + 1])
            spans.append(RowSpan(start, stop, sum(sizes[group] for group in run), first))
            first += stop - start

    def input_files(job_for: Callable[[TextSource], Job]) -> InputFiles:
        def job_for_files(files: Sequence[StoredFile]) -> Job:
            identity = identify(files)
            narrow = selection_files(selection, lambda some: job_for(files_source(some, columns, lambda _: identity)))
            assert narrow.job_for
            return narrow.job_for(files)

        return InputFiles(index.files, job_for_files)

    return TextSource(columns, identify(index.files), spans, input_files=input_files)


def _opened(selection: Selection, columns: Columns) -> Columns:
    """Check the columns, and return them with a reader and the kept ones' types."""
    catalog, place = selection.table.catalog, str(selection.table.index.files[0])
    present = [column.name for column in catalog.top_level]
    for name in columns.names(present):
        try:
            catalog.find(name)
        except ValueError:
            raise missing_column(place, name, present, columns) from None
    ranges = RowRanges(selection, columns.names(present))
    if not columns.is_chat and not holds_text(kind := ranges.schema.field(columns.text).type):
        raise DataError(
            f"The column {columns.text!r} of {place} holds {printable(str(kind))}, not text. Check column= (--column)."
        )
    kept = pa.schema((name, ranges.schema.field(name).type) for name in columns.keep)
    return replace(columns, ranges=ranges, schema=kept if columns.schema is None else columns.schema)


def _batch(rows: pa.Table, as_json: set[FieldPath], place: Place, columns: Columns) -> Batch:
    try:
        kept = [_cast(rows[field.name].combine_chunks(), field.type) for field in columns.schema or ()]
    except pa.ArrowException as error:
        raise DataError(f"From {place(0)} on, a kept column does not fit its type: {printable(str(error))}") from None
    if not columns.is_chat:
        return Batch(Texts.from_arrow(rows[columns.text]), rows[columns.text].null_count, kept, place)
    chats = rows.select(columns.document_columns(rows.column_names))
    return Batch(Texts.of([]), 0, kept, place, chats_in_table(chats, as_json))


def _json_fields(schema: FileSchema, names: Sequence[str]) -> Iterator[FieldPath]:
    """Yield the paths at which these columns of a file hold JSON text."""
    for name in names:
        if node := schema.nodes.get((name,)):
            paths = zip(_leaf_paths((name,), node.type), node.leaves, strict=True)
            yield from (path for path, leaf in paths if leaf in schema.json_leaves)


def _leaf_paths(path: FieldPath, kind: pa.DataType) -> Iterator[FieldPath]:
    kind = types.storage(kind)
    if not pa.types.is_nested(kind):
        yield path
    for field in map(kind.field, range(kind.num_fields)):
        yield from _leaf_paths((*path, field.name) if pa.types.is_struct(kind) else path, field.type)


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    return array if array.type == kind else array.cast(kind)


def _decoded_bytes(column: pa.ChunkedArray) -> int:
    """Return the size that PyArrow gives these values if it decodes them in one step. Receipts hold it."""
    joined = pa.concat_arrays(column.chunks)
    return int(joined.nbytes) + _dropped_bitmaps(joined, column.chunk(0))


def _dropped_bitmaps(joined: pa.Array, piece: pa.Array) -> int:
    """Return the size of the validity bitmaps that PyArrow gives numbers with no nulls, and that joining drops."""
    if pa.types.is_struct(joined.type):
        return sum(_dropped_bitmaps(joined.field(n), piece.field(n)) for n in range(joined.type.num_fields))
    if types.is_list(joined.type):
        return _dropped_bitmaps(joined.values, piece.values)
    had_one = pa.types.is_primitive(joined.type) and piece.buffers()[0] is not None
    return -(-len(joined) // 8) if had_one and not joined.null_count else 0


def _place_in_dataset(group: str, start: int, row: int) -> str:
    return f"Row {start + row:,} of the dataset, in {group},"


def _place_in_file(file: StoredFile, start: int, row: int) -> str:
    return f"{file}, row {start + row:,}"
