"""Gives a FileDataLoader's frames the index that `pandas.read_parquet` would give their rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowfeed._arrays import Array
from rowfeed._loader.outputs import framework
from rowfeed._parquet.schema import pandas_indexes
from rowfeed._storage.file_object import FileObject
from rowfeed._storage.listing import Listing
from rowfeed._tables.selection import Selection


class _FileIndex(NamedTuple):
    labels: Any  # a pandas index, with one label for each row of the file
    columns: frozenset[str]  # the columns that store it


class FrameIndex:
    """Looks up rows' labels. pandas numbers the rows of a folder straight through, and those of a file from its own."""

    def __init__(self, selection: Selection, listings: Sequence[Listing]) -> None:
        index = selection.table.index
        self._index, self._files, self._memory_rows = index, index.files, selection.table.memory_rows
        sizes = np.bincount(index.file, index.rows, len(index.files)).astype(np.int64)
        # For each file that shares a folder with others, the number of its first row there.
        self._start_in_folder: dict[int, int] = {}
        number = 0
        for listing in listings:
            first, unseen = number, {file.path for file in listing.files}
            while number < len(self._files) and self._files[number].path in unseen:
                unseen.remove(self._files[number].path)
                number += 1
            if number - first > 1:
                starts = np.cumsum(sizes[first:number]) - sizes[first:number]
                self._start_in_folder.update(enumerate(starts.tolist(), first))

    def label(self, batches: Iterable[tuple[Any, Array]]) -> Iterator[Any]:
        """Yield each frame with its index, given its rows' positions. Only the latest files' labels are held."""
        index, held = self._index, dict[int, _FileIndex]()
        for frame, positions in batches:
            files = index.file[np.searchsorted(index.first_row, positions, side="right") - 1]
            in_file = positions - index.first_row[np.searchsorted(index.file, files)]
            held = {number: held.get(number) or self._read(number) for number in np.unique(files).tolist()}
            parts = [held[number].labels.take(in_file[files == number]) for number in held]
            frame.index = parts[0].append(parts[1:]) if len(parts) > 1 else parts[0]
            stored = frozenset.intersection(*(each.columns for each in held.values())).intersection(frame.columns)
            yield frame.drop(columns=list(stored)) if stored else frame

    def _read(self, number: int) -> _FileIndex:
        pandas = framework("pandas", "FileDataLoader")
        if self._memory_rows:
            held = self._memory_rows[number]
            schema, rows = held.schema, held.count
            names = [name for name in pandas_indexes(schema) if name in schema.names]
            arrays = [held.read(schema.names.index(name), schema.field(name).type, range(rows)) for name in names]
            table = pa.table(arrays, names=names, metadata=schema.metadata)
        else:
            with FileObject(self._files[number]) as opened:
                parquet = pq.ParquetFile(opened)
                table = parquet.read(columns=[], use_pandas_metadata=True, use_threads=False)
            schema, rows = parquet.schema_arrow, parquet.metadata.num_rows
        if table.num_columns:
            return _FileIndex(table.to_pandas(use_threads=False).index, frozenset(table.column_names))
        start = self._start_in_folder.get(number)
        saved = (schema.pandas_metadata or {}).get("index_columns", ())
        for each in saved if start is None else ():
            # A range is only described. A tool that changed the rows may have left the description behind.
            if isinstance(each, dict) and len(span := range(each["start"], each["stop"], each["step"])) == rows:
                return _FileIndex(pandas.RangeIndex(span, name=each["name"]), frozenset())
        return _FileIndex(pandas.RangeIndex(rows) + (start or 0), frozenset())
