"""A FileDataLoader's DataFrames: from Parquet through the Loader, or cut from whole files."""

import importlib
from collections import defaultdict
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._columns.specs import Column, RowIndex, Spec, Stack
from rowfeed._errors import DataError
from rowfeed._loader.loader import Loader
from rowfeed._loader.outputs import framework
from rowfeed._tables.dataset import ParquetDataset, selection_of
from rowfeed.torch._frame_index import FrameIndex

Frames = Generator[Any, None, None]

_MEMORY = 256 << 20
# Making a DataFrame from Arrow costs far more than slicing one, so small batches are made together.
_CHUNK_BYTES = 4 << 20
# The key of the rows' positions, which no column is likely to have as its name.
_POSITION = "\0position"


def import_pandas() -> Any:
    return framework("pandas", "FileDataLoader")


class ParquetFrames:
    """Reads one rank's batches as DataFrames, in file order."""

    def __init__(self, dataset: ParquetDataset, batch_size: int, index: FrameIndex | None, **options: Any) -> None:
        self._dataset, self._batch_size, self._index = dataset, batch_size, index
        table = selection_of(dataset).table
        columns = table.catalog.visible
        extents = [table.extent(column) for column in columns]
        batch_bytes = max(1, batch_size * sum(extent.bytes for extent in extents) // table.rows)
        self._names = [column.name for column in columns]
        self._options: dict[str, Any] = options | {"memory": max(_MEMORY, 32 * batch_bytes)}
        # Ranks have equal steps only if the Loader cuts the batches.
        self._chunk_size = batch_size * (max(1, _CHUNK_BYTES // batch_bytes) if options["world_size"] == 1 else 1)

        # pandas keeps a frame as one matrix for each type, which is just what a Stack gathers.
        self._places: dict[str, list[int]] = defaultdict(list)
        self._from_blocks = None
        with suppress(ImportError):  # before pandas 3
            self._from_blocks = importlib.import_module("pandas.api.internals").create_dataframe_from_blocks
        for place, (column, extent) in enumerate(zip(columns, extents, strict=True)):
            is_whole = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
            if column.absence or not (pa.types.is_floating(column.type) or (is_whole and not extent.may_have_nulls)):
                self._from_blocks = None
            self._places[str(column.type)].append(place)
        self._counter = self._loader(batch_size)

    def __len__(self) -> int:
        return len(self._counter)

    def read(self) -> Frames:
        with closing(self._frames_and_positions()) as pairs:
            yield from self._index.label(pairs) if self._index else (frame for frame, _ in pairs)

    def _frames_and_positions(self) -> Generator[tuple[Any, Any], None, None]:
        if self._from_blocks is None:
            with self._loader(self._chunk_size) as loader:
                for frame in loader if self._chunk_size == self._batch_size else full_batches(loader, self._batch_size):
                    yield frame, frame.pop(_POSITION).to_numpy() if self._index else None
            return
        pandas = import_pandas()
        names, rows = pandas.Index(self._names), pandas.RangeIndex(self._batch_size)
        places = [(key, np.array(its_places)) for key, its_places in self._places.items()]
        with self._loader(self._batch_size) as loader:
            for batch in loader:
                blocks = [(batch[key].T, its_places) for key, its_places in places]
                # An index has a name that can be set, so each frame gets its own.
                frame = self._from_blocks(blocks, index=rows[: blocks[0][0].shape[1]], columns=names.view())
                yield frame, batch.get(_POSITION)

    def _loader(self, batch_size: int) -> Loader:
        columns: dict[str, str | Spec]
        if self._from_blocks is None:
            columns, output = {name: name for name in self._names}, "pandas"
        else:
            columns = {key: Stack([Column(self._names[at]) for at in places]) for key, places in self._places.items()}
            output = "numpy"
        if self._index:
            columns[_POSITION] = RowIndex()
        return Loader(self._dataset, batch_size, columns=columns, output=output, **self._options)


def checked_frames(paths: Iterable[Any], results: Iterable[Any]) -> Frames:
    """Yield what `file_reader` gave for each path as a DataFrame, and check that all have the same columns."""
    pandas, first_path, names = import_pandas(), None, None
    for path, frame in zip(paths, results, strict=True):
        if not isinstance(frame, pandas.DataFrame):
            if not hasattr(frame, "__arrow_c_stream__"):
                kind = type(frame).__name__
                raise TypeError(f"file_reader must give a DataFrame or an Arrow table, but gave a {kind} for {path!r}.")
            frame = pa.table(frame).to_pandas(integer_object_nulls=True)
        if not len(frame):
            continue
        if names is None:
            first_path, names = path, frame.columns
        if len(odd := names.symmetric_difference(frame.columns, sort=False)):
            raise DataError(
                f"Column {odd[0]!r} is in only one of {first_path!r} and {path!r}. "
                "Let file_reader give the same columns for every file."
            )
        yield frame if frame.columns.equals(names) else frame[names]


def full_batches(frames: Iterable[Any], size: int, keep_index: bool = False) -> Frames:
    """Yield the rows of the frames, `size` at a time."""
    pandas = import_pandas()
    pieces, rows, numbers = list[Any](), 0, pandas.RangeIndex(size)

    def batch() -> Any:
        frame = pieces[0] if len(pieces) == 1 else pandas.concat(pieces)
        # An index that means something stays.
        if not keep_index and isinstance(pieces[0].index, pandas.RangeIndex) and frame.index.name is None:
            frame.index = numbers[:rows]
        return frame

    for frame in frames:
        start, stop = 0, len(frame)
        while start < stop:
            taken = min(size - rows, stop - start)
            pieces.append(frame.iloc[start : start + taken])
            start, rows = start + taken, rows + taken
            if rows == size:
                yield batch()
                pieces, rows = [], 0
    if pieces:
        yield batch()
