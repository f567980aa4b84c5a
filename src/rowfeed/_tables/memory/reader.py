"""Reads the rows of a table in memory where they lie. Only the few that are asked for are ever copied."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowfeed._arrays import Array
from rowfeed._errors import printable
from rowfeed._parquet import types
from rowfeed._parquet.index import Index
from rowfeed._parquet.schema import ColumnPath
from rowfeed._parquet.widening import cast
from rowfeed._runtime.caching import cached_property
from rowfeed._tables.matching import with_wide_codes
from rowfeed._tables.memory.frames import is_instance

# One `take` costs about as much as this many slices of one row.
_ROWS_WORTH_A_TAKE = 16
_STEP_BYTES = 4 << 20


class MemoryRows:
    """The columns of a user's table, and the order of its rows if it has one apart from them."""

    def __init__(self, source: Any) -> None:
        self.problems: dict[str, str] = {}  # by name: why a column cannot be read
        self._frame = self._indices = None
        self.left_out: Collection[str] = ()  # the columns that a Hugging Face dataset's format hides
        if is_instance(source, "datasets.Dataset"):
            self.left_out = _left_out_by_format(source)
            # These two pickle as the names of their files, if they are memory-mapped.
            self._data, self._indices = source.data, source._indices
        elif is_instance(source, "pandas.DataFrame"):
            # Arrow shares a frame's numbers. While this view lives, pandas 3 copies them before it writes to them.
            self._frame = source.copy(deep=False)
            self._data = self._from_pandas(self._frame)
        elif is_instance(source, "polars.DataFrame"):
            source = self._without_polars_types(source)
            self._data = pa.table(source)
        elif isinstance(source, Mapping):
            self._data = _from_arrays(source)
        else:
            self._data = source if isinstance(source, pa.Table) else pa.Table.from_batches([source])
        # Polars holds text as views, and writes it as large strings.
        schema = source.clear().to_arrow().schema if is_instance(source, "polars.DataFrame") else self._table.schema
        self._places = [place for place, field in enumerate(schema) if self._can_be_stored(field)]
        self.schema = pa.schema([_plain(schema.field(place)) for place in self._places], schema.metadata)
        self.count = len(self._table if self.order is None else self.order)

    def __getstate__(self) -> dict[str, Any]:
        made_again = ("_table", "order", "_chunked")
        return {name: value for name, value in vars(self).items() if name not in made_again} | {"_frame": None}

    @cached_property
    def order(self) -> Array | None:
        """[rows]: each row's place in the columns, after Hugging Face's `select`, `filter` or `shuffle`."""
        return None if self._indices is None else self._indices.column(0).to_numpy().view(np.int64)

    def column(self, number: int) -> "ChunkedColumn":
        if number not in self._chunked:
            self._chunked[number] = ChunkedColumn(self._table.column(self._places[number]))
        return self._chunked[number]

    def read(self, number: int, kind: pa.DataType, rows: range) -> pa.Array:
        """Return some rows of a column as one array of type `kind`, whose dictionaries may have wider codes."""
        column = self.column(number)
        if self.order is not None:
            return column.take(self.order[rows.start : rows.stop : rows.step], kind)
        if rows.step > 1:
            return column.take(np.array(rows), kind)
        return _joined(column.values[rows.start : rows.stop].chunks, kind)

    @cached_property
    def _table(self) -> pa.Table:
        return self._data if isinstance(self._data, pa.Table) else self._data.table

    @cached_property
    def _chunked(self) -> dict[int, "ChunkedColumn"]:
        return {}

    def _from_pandas(self, frame: Any) -> pa.Table:
        errors = (pa.ArrowException, TypeError, OverflowError)
        try:
            return pa.Table.from_pandas(frame, nthreads=1)
        except errors:
            pass
        # A column that Arrow cannot hold is no fault until it is read.
        for name in frame.columns:
            try:
                pa.Table.from_pandas(frame[[name]], preserve_index=False)
            except errors as error:
                self._refuse(str(name), error.args[0])
        return pa.Table.from_pandas(frame[[name for name in frame.columns if str(name) not in self.problems]])

    def _without_polars_types(self, frame: Any) -> Any:
        """Drop the columns that Arrow cannot hold, such as Int128. They are no fault until they are read."""
        empty = frame.clear()
        for name, kind in frame.schema.items():
            try:
                if kind.is_object():
                    self._refuse(name, "it holds Python objects")
                else:
                    empty[name].to_frame().to_arrow()
            except pa.ArrowException:
                self._refuse(name, f"Arrow has no type like {kind}")
        return frame.drop(list(self.problems))

    def _can_be_stored(self, field: pa.Field) -> bool:
        try:
            pq.ParquetWriter(pa.MockOutputStream(), pa.schema([_plain(field)])).close()
        except (pa.ArrowException, OSError):
            self._refuse(field.name, f"Parquet has no type like {field.type}")
            return False
        return True

    def _refuse(self, name: str, reason: str) -> None:
        self.problems[name] = (
            f"Column {name!r} of the table cannot be read: {printable(str(reason))}. "
            "Convert it to one plain type, or leave it out of columns=."
        )


class MemoryReader:
    """Reads tables in memory as `ArrowReader` reads files. It can start anywhere, so it has no cursors."""

    def __init__(self, index: Index, tables: Sequence[MemoryRows]) -> None:
        self._index, self._tables = index, tables

    def read(self, group: int, path: ColumnPath, start: int, stop: int) -> Iterator[pa.Array]:
        """Yield these rows in arrays of moderate size."""
        index, table = self._index, self._tables[self._index.file[group]]
        number, kind = table.schema.get_field_index(path[0]), index.schemas[index.schema[group]].nodes[path[:1]].type
        first, size = index.first_row_in_file(group), int(index.chunks_in(group, path[:1])["raw_size"].sum())
        step = max(1, int(index.rows[group]) * _STEP_BYTES // max(size, 1))
        for at in range(start, stop, step):
            array = table.read(number, kind, range(first + at, first + min(at + step, stop)))
            for name in path[1:]:
                array = array.flatten()[array.type.get_field_index(name)]
            yield array

    def read_groups(self, groups: Sequence[int], path: ColumnPath) -> list[pa.Array]:
        return [array for group in groups for array in self.read(group, path, 0, int(self._index.rows[group]))]

    def footer(self, file: int) -> None:
        """There is none."""

    def keep_only(self, groups: Collection[int]) -> None:
        """There is nothing to close."""

    def close_cursor(self, group: int, path: ColumnPath) -> None:
        """There is nothing to close."""


class ChunkedColumn:
    """Takes rows from a chunked array. Arrow's own `take` would first join all of its chunks."""

    def __init__(self, values: pa.ChunkedArray) -> None:
        self.values = values

    @cached_property
    def chunks(self) -> list[pa.Array]:
        return [chunk for chunk in self.values.chunks if len(chunk)]

    @cached_property
    def edges(self) -> Array:
        """[chunks + 1]: the first row of each."""
        return np.cumsum([0, *map(len, self.chunks)])

    def by_chunk(self, rows: Array) -> Iterator[tuple[pa.Array, Array, Array]]:
        """Yield each chunk that has some of these rows, with their numbers in it and their places in `rows`."""
        numbers = self._chunk_numbers(rows)
        # NumPy sorts narrow integers by radix.
        order = np.argsort(numbers.astype(np.min_scalar_type(len(self.chunks))), kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(rows) else ():
            number = numbers[places[0]]
            yield self.chunks[number], rows[places] - self.edges[number], places

    def take(self, rows: Array, kind: pa.DataType) -> pa.Array:
        numbers = self._chunk_numbers(rows)
        within = rows - self.edges[numbers]
        if self._as_one_array:
            memory, starts = self._as_one_array
            values = pa.py_buffer(memory[starts[numbers] + within])
            return _joined([pa.Array.from_buffers(self.values.type, len(rows), [None, values])], kind)
        # Arrow has no `take` for views.
        has_views = types.plain_form(self.values.type) != self.values.type
        if has_views or len(rows) < _ROWS_WORTH_A_TAKE * len(self.chunks):
            pairs = zip(numbers.tolist(), within.tolist(), strict=True)
            return _joined([self.chunks[number].slice(row, 1) for number, row in pairs], kind)
        pieces, done, inverse = [], 0, np.empty(len(rows), np.int64)
        for chunk, its_rows, places in self.by_chunk(rows):
            pieces.append(chunk.take(its_rows))
            inverse[places], done = np.arange(done, done + len(places)), done + len(places)
        return _joined(pieces, kind) if len(pieces) == 1 else _joined(pieces, kind).take(inverse)

    def _chunk_numbers(self, rows: Array) -> Array:
        return np.searchsorted(self.edges, rows, side="right") - 1

    @cached_property
    def _as_one_array(self) -> tuple[Array, Array] | None:
        """For plain numbers: a view that reaches from the lowest chunk to the highest, and each chunk's start in it.

        The memory between the chunks is not ours, and is never touched.
        """
        kind = self.values.type
        if not pa.types.is_primitive(kind) or self.values.null_count or kind.bit_width not in (8, 16, 32, 64):
            return None
        width = kind.byte_width
        addresses = np.array([chunk.buffers()[1].address + chunk.offset * width for chunk in self.chunks])
        starts, misaligned = np.divmod(addresses - addresses.min(), width)
        if misaligned.any():
            return None
        size = int((starts + np.diff(self.edges)).max()) * width
        return np.frombuffer(pa.foreign_buffer(int(addresses.min()), size, self.values), f"u{width}"), starts


def _left_out_by_format(dataset: Any) -> set[str]:
    """Return the columns that `with_format` hides. A format that changes values is refused."""
    form = dataset.format
    if form["type"] == "custom" or form["format_kwargs"]:
        what = "a transform" if form["type"] == "custom" else f"the format options {sorted(form['format_kwargs'])}"
        raise ValueError(
            f"The Hugging Face dataset has {what}, but rowfeed reads its stored rows. Give dataset.with_format(None), "
            "and do that work in dataset.map(), or in the loader's columns= or transform=."
        )
    return set() if form["output_all_columns"] else set(dataset.column_names) - set(form["columns"])


def _from_arrays(columns: Mapping[str, Any]) -> pa.Table:
    """Return a dict's arrays as a table. One of several dimensions becomes a column of tensors."""
    arrays = {}
    for name, values in columns.items():
        if not isinstance(name, str):
            raise TypeError(f"The keys of a dict of arrays must be strings, not {name!r}.")
        try:
            if getattr(values, "ndim", 1) > 1:
                dense = np.asanyarray(values)
                values = pa.FixedSizeListArray.from_arrays(pa.array(dense.reshape(-1)), math.prod(dense.shape[1:]))
                if dense.ndim > 2:
                    kind = pa.fixed_shape_tensor(values.type.value_type, dense.shape[1:])
                    values = pa.ExtensionArray.from_storage(kind, values)
            elif hasattr(values, "__dlpack__") and not isinstance(values, pa.Array):
                values = np.asanyarray(values)
            arrays[name] = pa.table({name: values}).column(0)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise ValueError(f"source[{name!r}] cannot be a column: {printable(str(error))}") from None
    if len(lengths := {len(array): name for name, array in arrays.items()}) > 1:
        found = " and ".join(f"{name!r} has {length:,}" for length, name in lengths.items())
        raise ValueError(f"The arrays of a dict must have one number of rows, but {found}.")
    return pa.table(arrays)


def _plain(field: pa.Field) -> pa.Field:
    return pa.field(field.name, types.plain_form(field.type), field.nullable)


def _joined(pieces: list[pa.Array], kind: pa.DataType) -> pa.Array:
    if not pieces:
        return pa.nulls(0, kind)
    # Pieces may each have their own dictionary, so more codes are needed for all of them.
    kind = with_wide_codes(kind) if len(pieces) > 1 else kind
    if pieces[0].type != kind or pa.types.is_dictionary(kind):
        pieces = [_converted(piece, kind) for piece in pieces]
    return pieces[0] if len(pieces) == 1 else pa.concat_arrays(pieces)


def _converted(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if isinstance(array, pa.ExtensionArray) and array.type != kind:
        array = array.storage
    if pa.types.is_dictionary(array.type) and (array.dictionary.null_count or not pa.types.is_dictionary(kind)):
        array = cast(array.dictionary, types.plain(kind)).take(array.indices)
    return cast(array, kind)
