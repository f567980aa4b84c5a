"""Reads any column through PyArrow, which is also the reference for the direct decoder."""

import threading
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from rowfeed._arrays import Array
from rowfeed._errors import DataError
from rowfeed._parquet import int96, types
from rowfeed._parquet.footer import read_arrow_metadata
from rowfeed._parquet.index import Index
from rowfeed._parquet.page_watch import BUFFER_BYTES, EXPANDING_ENCODINGS, PageWatch, WatchedFile
from rowfeed._parquet.schema import BYTE_ARRAY, INT96, ColumnPath
from rowfeed._storage.files import ByteRange

_STEP_BYTES = 1 << 20
_MAX_STEP_ROWS = 1 << 16
_DELTA_ENCODINGS = 1 << 6 | 1 << 7
# Measured: what PyArrow holds for each leaf of an open file's schema, and for each chunk of a parsed footer.
_SCHEMA_LEAF_BYTES = 600
_FOOTER_CHUNK_BYTES = 800
_KEPT_FOOTERS = 16
_TOO_FEW_ROWS = "its pages hold fewer rows than its footer says. Restore the file, or leave it out."


class Allowance:
    """The memory of PyArrow's readers. Cursors that wait for their next read are closed beyond `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # The most that one cursor has needed, for its largest pages, its dictionaries and one step.
        self.floor = 0
        # Threads only add and remove keys, which needs no lock.
        self.sizes: dict[object, int] = {}

    @property
    def used(self) -> int:
        """The bytes of all cursors, whether they read or wait, and of the parsed footers."""
        return sum(list(self.sizes.values()))


class _OpenFile(NamedTuple):
    file: int
    encoded: list[int]  # the leaves whose text stays dictionary-encoded
    int96_unit: str
    source: WatchedFile
    reader: pq.ParquetReader


class ArrowReader:
    """Reads columns on any thread. PyArrow cannot start within a chunk, so a read that stops there keeps its cursor."""

    def __init__(self, index: Index, allowance: Allowance, frozen_steps: bool = False) -> None:
        self._cursor_type = _FrozenCursor if frozen_steps else _Cursor
        self._index, self.allowance = index, allowance
        self._cursors: dict[tuple[int, ColumnPath], _Cursor] = {}
        self._footers: dict[int, pq.FileMetaData] = {}  # by file, oldest first
        self._footers_lock, self._footers_key = threading.Lock(), object()
        # Opening a file costs time for each of its columns, so the next column takes over the reader.
        self._spare: list[_OpenFile] = []

    def read(self, group: int, path: ColumnPath, start: int, stop: int) -> Generator[pa.Array, None, None]:
        """Yield these rows in arrays of moderate size. Text may come dictionary-encoded."""
        # A cursor is out of the dict while it is used, so two threads never share one.
        cursor, allowance = self._take_out((group, path)), self.allowance
        try:
            with _as_data_error():
                if not cursor or cursor.row > start:
                    cursor = self._cursor_type(self._index, group, path, self)
                while cursor.row < stop:
                    wanted = cursor.row >= start
                    array = cursor.take((stop if wanted else start) - cursor.row)
                    allowance.sizes[cursor] = size = cursor.held + cursor.reserved
                    allowance.floor = max(allowance.floor, size)
                    if wanted:
                        yield array
        finally:
            allowance.sizes.pop(cursor, None)
            # Thousands of cursors may wait, and a process has only so many descriptors.
            if cursor and self._index.file_of(group).store.is_local:
                cursor.rest()
        # Beyond the allowance, a cursor stays only if starting over would cost more than it holds.
        size = cursor.held
        if stop < self._index.rows[group] and (size < cursor.passed or allowance.used + size <= allowance.limit):
            if self._cursors.setdefault((group, path), cursor) is cursor:
                allowance.sizes[cursor] = size
        else:
            cursor.rest()
            self._spare.append(cursor.opened)

    def read_groups(self, groups: Sequence[int], path: ColumnPath) -> list[pa.Array]:
        """Read whole row groups of one file in one call. They must be small, and the column must not be INT96."""
        index = self._index
        leaves = list(index.schemas[index.schema[groups[0]]].nodes[path].leaves)
        chunks = index.chunks_of(groups)[:, leaves].ravel()
        with _as_data_error():
            opened = self.open(int(index.file[groups[0]]), [], index.int96_unit)
            opened.source.rest(_byte_ranges(chunks))
            try:
                opened.source.fetch_together(_byte_ranges(chunks))
                table = opened.reader.read_row_groups(index.number_in_file[groups].tolist(), leaves, use_threads=False)
            finally:
                opened.source.rest()
            self._spare.append(opened)
            if len(table) != index.rows[groups].sum():
                raise DataError(_TOO_FEW_ROWS)
            return [_checked_field(chunk, path) for chunk in table.column(0).chunks]

    def keep_only(self, groups: Collection[int]) -> None:
        """Close the cursors of all other row groups."""
        for key in list(self._cursors):
            if key[0] not in groups:
                self._take_out(key)
        self._spare.clear()

    def close_cursor(self, group: int, path: ColumnPath) -> None:
        self._take_out((group, path))

    def open(self, file: int, encoded: list[int], int96_unit: str) -> _OpenFile:
        try:
            spare = self._spare.pop()
        except IndexError:
            spare = None
        if spare and (spare.file, spare.encoded, spare.int96_unit) == (file, encoded, int96_unit):
            spare.source.watches = ()
            return spare
        source, reader = WatchedFile(self._index.files[file]), pq.ParquetReader()
        reader.open(
            source,
            metadata=self.footer(file),
            pre_buffer=False,
            buffer_size=BUFFER_BYTES,
            page_checksum_verification=True,
            read_dictionary=encoded or None,
            coerce_int96_timestamp_unit=int96_unit,
            arrow_extensions_enabled=False,
        )
        return _OpenFile(file, encoded, int96_unit, source, reader)

    def footer(self, file: int) -> pq.FileMetaData:
        """Return a file's footer as PyArrow parses it. The latest few are kept, as far as the allowance goes."""
        if (footer := self._footers.get(file)) is not None:
            return footer
        footer = read_arrow_metadata(self._index.files[file])
        with self._footers_lock:
            self._footers[file] = footer
            while True:
                size = sum(each.num_row_groups * each.num_columns for each in self._footers.values())
                self.allowance.sizes[self._footers_key] = size * _FOOTER_CHUNK_BYTES
                # Two stay in any case, since threads work on both sides of the end of a file.
                fits = len(self._footers) <= _KEPT_FOOTERS and self.allowance.used <= self.allowance.limit
                if fits or len(self._footers) <= 2:
                    return footer
                del self._footers[next(iter(self._footers))]

    def _take_out(self, key: tuple[int, ColumnPath]) -> "_Cursor | None":
        cursor = self._cursors.pop(key, None)
        self.allowance.sizes.pop(cursor, None)
        return cursor


class _Cursor:
    """A place in one column of one row group, which only moves forward."""

    def __init__(self, index: Index, group: int, path: ColumnPath, files: ArrowReader) -> None:
        self.row, self._path, rows = 0, path, int(index.rows[group])
        schema = index.schemas[index.schema[group]]
        numbers, chunks = list(schema.nodes[path].leaves), index.chunks_in(group, path)
        leaves = [schema.leaves[number] for number in numbers]
        self._row_bytes = max(int(chunks["raw_size"].sum()), 8 * int(chunks["values"].sum())) / rows
        self._step_rows = self._rows_in_a_step(self._row_bytes)
        self._schema_bytes = len(schema.leaves) * _SCHEMA_LEAF_BYTES
        # Decoded, a dictionary's strings can be thousands of times their size in the file.
        is_text = len(leaves) == 1 and leaves[0].physical == BYTE_ARRAY and not leaves[0].lists
        stays_encoded = is_text and not chunks["encodings"][0] & _DELTA_ENCODINGS and self._row_bytes < 16
        self._may_expand = not stays_encoded and any(
            leaf.physical == BYTE_ARRAY and used & (EXPANDING_ENCODINGS | _DELTA_ENCODINGS)
            for leaf, used in zip(leaves, chunks["encodings"].tolist(), strict=True)
        )
        self._watches = [
            PageWatch(leaf, chunk, rows, stays_encoded or pa.types.is_dictionary(kind))
            for leaf, chunk, kind in zip(leaves, chunks, types.leaf_types(schema.nodes[path].type), strict=True)
        ]
        file, units = int(index.file[group]), [index.int96_unit]
        if any(leaf.physical == INT96 for leaf in leaves):
            self._writer = files.footer(file).created_by or ""
            units = int96.units_to_read(index.int96_unit, self._writer)
        self._files = [files.open(file, numbers if stays_encoded else [], unit) for unit in units]
        self.opened = self._files[0]
        self.opened.source.watches = self._watches
        for each in self._files:
            each.source.rest(_byte_ranges(chunks))
        self._group, self._leaves = int(index.number_in_file[group]), numbers
        self._batches: list[Iterator[pa.RecordBatch]] = []
        self._rest = pa.nulls(0)

    @property
    def held(self) -> int:
        pages = sum(watch.held for watch in self._watches)
        return len(self._files) * (self._schema_bytes + pages) + int(self._rest.get_total_buffer_size())

    @property
    def reserved(self) -> int:
        return sum(watch.reserved for watch in self._watches)

    @property
    def passed(self) -> float:
        """About how many bytes were decoded to get here."""
        return self.row * self._row_bytes

    def rest(self) -> None:
        """Give up descriptors and read-ahead until the next step."""
        for each in self._files:
            each.source.rest()

    def take(self, most: int) -> pa.Array:
        """Return the next rows: at least one, and at most `most`."""
        if not len(self._rest):
            self._rest = _checked_field(self._step(most), self._path)
        array, self._rest = self._rest[:most], self._rest[most:]
        self.row += len(array)
        return array

    def _step(self, wanted: int) -> pa.Array:
        """Decode about a megabyte. Cautious calls are joined, so that the caller's cost for each array stays small."""
        arrays, rows, size = list[pa.Array](), 0, 0
        while rows < min(wanted, self._step_rows) and size < _STEP_BYTES:
            safe_rows = min(watch.step_rows(self.row + rows) for watch in self._watches)
            arrays.append(self._decode(int(min(self._step_rows, safe_rows))))
            if pa.types.is_dictionary(arrays[0].type):
                return arrays[0]
            rows, size = rows + len(arrays[-1]), size + arrays[-1].get_total_buffer_size()
        if self._may_expand:
            self._step_rows = self._rows_in_a_step(max(size / rows, self._row_bytes))
        return pa.concat_arrays(arrays) if len(arrays) > 1 else arrays[0]

    def _decode(self, rows: int) -> pa.Array:
        arrays = []
        self._batches = self._batches or [
            each.reader.iter_batches(rows, [self._group], self._leaves, use_threads=False) for each in self._files
        ]
        for each, batches in zip(self._files, self._batches, strict=True):
            each.reader.set_batch_size(rows)
            if not (batch := next(batches, None)):
                raise DataError(_TOO_FEW_ROWS)
            arrays.append(batch.column(0))
        if len(arrays) > 1:
            int96.reconcile(arrays[0], arrays[1], self._writer)
        return arrays[0]

    @staticmethod
    def _rows_in_a_step(row_bytes: float) -> int:
        return int(min(max(_STEP_BYTES / max(row_bytes, 1), 1), _MAX_STEP_ROWS))


class _FrozenCursor(_Cursor):
    """Takes steps that must never change: jobs cut their tasks by the size in memory of a sample's arrays."""

    def _step(self, wanted: int) -> pa.Array:
        array = self._decode(min(self._step_rows, 16) if self._may_expand and not self.row else self._step_rows)
        if self._may_expand:
            row_bytes = max(array.get_total_buffer_size() / len(array), self._row_bytes)
            self._step_rows = min(self._rows_in_a_step(row_bytes), 16 * len(array))
        return array


def _byte_ranges(chunks: Array) -> list[ByteRange]:
    return [(start, start + size) for start, size in chunks[["start", "size"]].tolist()]


@contextmanager
def _as_data_error() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"PyArrow cannot read it: {str(error).strip()}") from error


def _checked_field(array: pa.Array, path: ColumnPath) -> pa.Array:
    """Return the field at `path` of a top-level column."""
    for name in path[1:]:
        array = array.flatten()[array.type.get_field_index(name)]
    # Damaged pages can give dictionary indices that point anywhere.
    array.validate(full=pa.types.is_dictionary(array.type))
    return array
