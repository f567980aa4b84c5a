"""Reads any column through PyArrow, which is also the reference for the direct decoder."""

import functools
import io
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rowfeed._errors import DataError
from rowfeed._parquet.footer import read_arrow_metadata
from rowfeed._parquet.index import Index
from rowfeed._parquet.schema import BYTE_ARRAY, ColumnPath
from rowfeed._storage.files import StoredFile

_STEP_BYTES = 1 << 20
_MAX_STEP_ROWS = 1 << 16


class ArrowReader:
    """PyArrow cannot start in the middle of a chunk, so a read that stops there keeps its cursor."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._cursors: dict[tuple[int, ColumnPath], _Cursor] = {}
        self._metadata = functools.lru_cache(maxsize=16)(read_arrow_metadata)

    def read(self, group: int, path: ColumnPath, start: int, stop: int) -> Iterator[pa.Array]:
        """These rows, in arrays of moderate size. Text may come dictionary-encoded."""
        # A cursor is out of the dict while it is used, so two threads never share one.
        cursor = self._cursors.pop((group, path), None)
        try:
            if cursor and cursor.row > start:
                cursor.close()
                cursor = None
            cursor = cursor or _Cursor(self._index, group, path, self._metadata(self._index.file_of(group)))
            while cursor.row < stop:
                wanted = cursor.row >= start
                array = cursor.take((stop if wanted else start) - cursor.row)
                if wanted:
                    yield array
            if stop < self._index.rows[group]:
                kept = self._cursors.setdefault((group, path), cursor)
                cursor = None if kept is cursor else cursor
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise DataError(f"PyArrow cannot read it: {str(error).strip()}") from error
        finally:
            if cursor:
                cursor.close()

    def keep_only(self, groups: Collection[int]) -> None:
        for key in list(self._cursors):
            if key[0] not in groups and (cursor := self._cursors.pop(key, None)):
                cursor.close()


class _Cursor:
    def __init__(self, index: Index, group: int, path: ColumnPath, metadata: pq.FileMetaData) -> None:
        self.row, self._path = 0, path
        schema = index.schemas[index.schema[group]]
        leaves, chunks = list(schema.nodes[path].leaves), index.chunks_in(group, path)
        row_bytes = max(int(chunks["raw_size"].sum()), 8 * int(chunks["values"].sum())) / int(index.rows[group])
        # Decoded, a dictionary's strings can be thousands of times their size in the file.
        only = schema.leaves[leaves[0]]
        is_text = len(leaves) == 1 and only.physical == BYTE_ARRAY and not only.lists
        all_indices = is_text and not chunks["encodings"][0] & _DELTA_ENCODINGS
        self._source = _Source(index.file_of(group))
        try:
            self._file = pq.ParquetFile(
                self._source,
                metadata=metadata,
                pre_buffer=False,
                buffer_size=1 << 18,
                page_checksum_verification=True,
                read_dictionary=leaves if all_indices and row_bytes < 16 else None,
            )
            rows = int(min(max(_STEP_BYTES / max(row_bytes, 1), 1), _MAX_STEP_ROWS))
            self._batches = self._file.reader.iter_batches(
                rows, [int(index.number_in_file[group])], column_indices=leaves, use_threads=False
            )
        except BaseException:
            self._source.close()
            raise
        self._rest = pa.nulls(0)

    def take(self, most: int) -> pa.Array:
        while not len(self._rest):
            batch = next(self._batches, None)
            if batch is None:
                raise DataError("its pages hold fewer rows than its footer says. Restore the file, or leave it out.")
            self._rest = batch.column(0)
            for name in self._path[1:]:
                self._rest = self._rest.flatten()[self._rest.type.get_field_index(name)]
            # Damaged pages can give dictionary indices that point anywhere.
            self._rest.validate(full=pa.types.is_dictionary(self._rest.type))
        array, self._rest = self._rest[:most], self._rest[most:]
        self.row += len(array)
        return array

    def close(self) -> None:
        self._source.close()


_DELTA_ENCODINGS = 1 << 6 | 1 << 7


class _Source(io.RawIOBase):
    """A stored file, as the file object that PyArrow wants."""

    def __init__(self, file: StoredFile) -> None:
        self._handle = None
        self._handle, self._size, self._at = file.store.open(file), file.size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        assert self._handle
        count = self._handle.read_into(memoryview(buffer).cast("B"), self._at)
        self._at += count
        return count

    def close(self) -> None:
        if self._handle and not self.closed:
            self._handle.close()
        super().close()
