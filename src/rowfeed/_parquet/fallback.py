"""Reads any column through PyArrow, which is also the reference for the direct decoder."""

import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from rowfeed._errors import DataError
from rowfeed._parquet.footer import read_arrow_metadata
from rowfeed._parquet.index import Index
from rowfeed._parquet.schema import BYTE_ARRAY, ColumnPath
from rowfeed._storage.file_object import FileObject

_STEP_BYTES = 1 << 20
_MAX_STEP_ROWS = 1 << 16
_FIRST_STEP_ROWS = 16
_BUFFER_BYTES = 1 << 18
_DELTA_ENCODINGS = 1 << 6 | 1 << 7
_DICTIONARY_ENCODINGS = 1 << 2 | 1 << 8
# Measured: what PyArrow holds for each leaf that it reads, at most, and for each in the file's schema.
_PAGE_AND_DICTIONARY_BYTES = 2 << 20
_SCHEMA_LEAF_BYTES = 600


class Allowance:
    """The memory of cursors that wait for their next read."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # Threads only add and remove keys, which needs no lock.
        self.sizes: dict[object, int] = {}

    @property
    def used(self) -> int:
        return sum(list(self.sizes.values()))


class _Opened(NamedTuple):
    file: int
    encoded: list[int]  # the leaves whose text stays dictionary-encoded
    source: FileObject
    reader: pq.ParquetReader


class ArrowReader:
    """PyArrow cannot start in the middle of a chunk, so a read that stops there keeps its cursor."""

    def __init__(self, index: Index, allowance: Allowance) -> None:
        self._index, self.allowance = index, allowance
        self._cursors: dict[tuple[int, ColumnPath], _Cursor] = {}
        self._metadata = functools.lru_cache(maxsize=16)(read_arrow_metadata)
        # Opening a file costs time for each of its columns, so the next column takes over the reader.
        self._spare: list[_Opened] = []

    def read(self, group: int, path: ColumnPath, start: int, stop: int) -> Iterator[pa.Array]:
        """These rows, in arrays of moderate size. Text may come dictionary-encoded."""
        # A cursor is out of the dict while it is used, so two threads never share one.
        cursor = self._take_out((group, path))
        try:
            if not cursor or cursor.row > start:
                cursor = _Cursor(self._index, group, path, self)
            while cursor.row < stop:
                wanted = cursor.row >= start
                array = cursor.take((stop if wanted else start) - cursor.row)
                if wanted:
                    yield array
        except DataError:
            raise
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise DataError(f"PyArrow cannot read it: {str(error).strip()}") from error
        finally:
            # Thousands of cursors may wait, and a process has only so many descriptors.
            if cursor and self._index.file_of(group).store.is_local:
                cursor.opened.source.rest()
        # Beyond the allowance, a cursor stays only if starting over would cost more than it holds.
        size = cursor.held
        if stop < self._index.rows[group] and (
            size < cursor.passed or self.allowance.used + size <= self.allowance.limit
        ):
            if self._cursors.setdefault((group, path), cursor) is cursor:
                self.allowance.sizes[cursor] = size
        else:
            cursor.opened.source.rest()
            self._spare.append(cursor.opened)

    def keep_only(self, groups: Collection[int]) -> None:
        for key in list(self._cursors):
            if key[0] not in groups:
                self._take_out(key)
        self._spare.clear()

    def open(self, file: int, encoded: list[int]) -> _Opened:
        try:
            spare = self._spare.pop()
        except IndexError:
            spare = None
        if spare and (spare.file, spare.encoded) == (file, encoded):
            return spare
        source, reader = FileObject(self._index.files[file]), pq.ParquetReader()
        reader.open(
            source,
            metadata=self._metadata(self._index.files[file]),
            pre_buffer=False,
            buffer_size=_BUFFER_BYTES,
            page_checksum_verification=True,
            read_dictionary=encoded or None,
            arrow_extensions_enabled=True,
        )
        return _Opened(file, encoded, source, reader)

    def _take_out(self, key: tuple[int, ColumnPath]) -> "_Cursor | None":
        cursor = self._cursors.pop(key, None)
        self.allowance.sizes.pop(cursor, None)
        return cursor


class _Cursor:
    def __init__(self, index: Index, group: int, path: ColumnPath, files: ArrowReader) -> None:
        self.row, self._path = 0, path
        schema = index.schemas[index.schema[group]]
        leaves, chunks = list(schema.nodes[path].leaves), index.chunks_in(group, path)
        sizes, raw_sizes, encodings = (chunks[name].tolist() for name in ("size", "raw_size", "encodings"))
        self._row_bytes = max(sum(raw_sizes), 8 * int(chunks["values"].sum())) / int(index.rows[group])
        self._fixed_bytes = len(schema.leaves) * _SCHEMA_LEAF_BYTES + sum(
            min(size, _BUFFER_BYTES) + min(raw_size, _PAGE_AND_DICTIONARY_BYTES)
            for size, raw_size in zip(sizes, raw_sizes, strict=True)
        )
        # Decoded, a dictionary's strings can be thousands of times their size in the file. Plain text
        # stays encoded. For the rest, steps start small and follow the sizes that come out.
        only = schema.leaves[leaves[0]]
        is_text = len(leaves) == 1 and only.physical == BYTE_ARRAY and not only.lists
        stays_encoded = is_text and not encodings[0] & _DELTA_ENCODINGS and self._row_bytes < 16
        self._may_expand = not stays_encoded and any(
            schema.leaves[leaf].physical == BYTE_ARRAY and used & (_DICTIONARY_ENCODINGS | _DELTA_ENCODINGS)
            for leaf, used in zip(leaves, encodings, strict=True)
        )
        self.opened = files.open(int(index.file[group]), leaves if stays_encoded else [])
        self.opened.source.rest(
            [(start, start + size) for start, size in zip(chunks["start"].tolist(), sizes, strict=True)]
        )
        step = _step_rows(self._row_bytes)
        self._batches = self.opened.reader.iter_batches(
            min(step, _FIRST_STEP_ROWS) if self._may_expand else step,
            [int(index.number_in_file[group])],
            column_indices=leaves,
            use_threads=False,
        )
        self._rest = pa.nulls(0)

    @property
    def held(self) -> int:
        return self._fixed_bytes + int(self._rest.get_total_buffer_size())

    @property
    def passed(self) -> float:
        """About how many bytes were decoded to get here."""
        return self.row * self._row_bytes

    def take(self, most: int) -> pa.Array:
        while not len(self._rest):
            batch = next(self._batches, None)
            if batch is None:
                raise DataError("its pages hold fewer rows than its footer says. Restore the file, or leave it out.")
            if self._may_expand and len(batch):
                step = _step_rows(max(batch.get_total_buffer_size() / len(batch), self._row_bytes))
                self.opened.reader.set_batch_size(min(step, 16 * len(batch)))
            self._rest = batch.column(0)
            for name in self._path[1:]:
                self._rest = self._rest.flatten()[self._rest.type.get_field_index(name)]
            # Damaged pages can give dictionary indices that point anywhere.
            self._rest.validate(full=pa.types.is_dictionary(self._rest.type))
        array, self._rest = self._rest[:most], self._rest[most:]
        self.row += len(array)
        return array


def _step_rows(row_bytes: float) -> int:
    return int(min(max(_STEP_BYTES / max(row_bytes, 1), 1), _MAX_STEP_ROWS))
