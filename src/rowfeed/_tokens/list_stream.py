"""A Parquet column of lists of integers as a stream of tokens. Each row is a document."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._arrays import Array, cut_at, edges_of, numbers_in
from rowfeed._core import Marks
from rowfeed._errors import DataError
from rowfeed._parquet import types
from rowfeed._parquet.fallback import Allowance
from rowfeed._parquet.leaves import DirectLeaves, LeafRequest
from rowfeed._runtime.caching import cached_property
from rowfeed._storage.files import StoredFile
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.filters import bitmaps
from rowfeed._tables.filters.split_keys import SplitKey
from rowfeed._tables.list_lengths import ListLengths
from rowfeed._tables.memory.as_files import contents_of
from rowfeed._tables.scan import map_reads
from rowfeed._tables.selection import Selection
from rowfeed._tables.table import ColumnReader
from rowfeed._tokens.columns import ColumnNames, TokenColumns
from rowfeed._tokens.stream import Stretches

# The stretches of the latest row groups are kept, since a large one is read in many slices.
_KEPT_GROUPS = 32


class _Documents(NamedTuple):
    """The selected documents of a row group."""

    slots: Array  # of each one's first value
    lengths: Array  # with any padding


class ListStream:
    """Each row group is a unit. As in Parquet, a list has a slot for each value, or one if it has none."""

    is_seekable = False

    def __init__(self, rows: Selection, names: ColumnNames) -> None:
        self.rows, self._index, self._names = rows, rows.table.index, names
        self.columns = columns = TokenColumns.find(rows, names)
        self.has_labels, self.dtype = columns.has_labels, columns.dtype
        self.documents, self.files = int(rows.group_rows.sum()), self._index.files
        self.fingerprint, self.selection = rows.table.fingerprint, f"{columns.text} of {rows.text}"
        self.rules_text, self.sides = f"{columns.tokens.name!a} of {rows.rules_text}", rows.sides
        self.unit_slots: Array = np.where(self._index.rows > 0, self._index.chunks(columns.tokens.path)["values"], 0)
        # Of all rows in the row groups that needed them, in the narrowest type that holds them.
        self._lengths: dict[int, Array] = {}
        self._kept: dict[int, Stretches] = {}  # oldest first

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("leaves", "_length_reader")}

    @cached_property
    def leaves(self) -> DirectLeaves:
        """The columns that a window holds, with a row for each slot."""
        kinds = {column.path: column.type.value_type for column in self.columns.gathered}
        requests = [
            LeafRequest(path, (None,), kind, types.stored_dtype(kind), Marks.LEVELS) for path, kind in kinds.items()
        ]
        leaves = DirectLeaves(self._index, requests)
        # Where the columns' slots differ, PyArrow finds the row at fault.
        leaves.possible &= (leaves.chunks["values"] == self.unit_slots[:, None]).all(axis=1, keepdims=True)
        return leaves

    @cached_property
    def unit_tokens(self) -> Array:
        """A footer counts each empty list as a null value, so most files need not be read for this."""
        chunks, selected = self._index.chunks(self.columns.tokens.path), self.rows.group_rows
        counts: Array = np.where(selected > 0, chunks["values"] - chunks["nulls"], 0)
        unknown = (chunks["nulls"] < 0) | (counts <= 0) | (selected != self._index.rows) | bool(self.columns.padding)
        groups = np.flatnonzero(unknown & (selected > 0)).tolist()
        counts[groups] = [lengths.sum() for lengths in map_reads(self.rows.table, self._token_counts, groups)]
        return counts

    @property
    def signatures(self) -> list[tuple[str, bytes]]:
        return self.rows.signatures

    @property
    def description(self) -> dict[str, Any]:
        columns = self.columns.all
        return {**contents_of(self.rows.table, columns), "columns": [column.name for column in columns]}

    def all_lengths(self) -> Iterator[Array]:
        groups, counts = np.flatnonzero(self.rows.group_rows).tolist(), np.zeros(len(self._index.rows), np.int64)
        for group, lengths in zip(groups, map_reads(self.rows.table, self._token_counts, groups), strict=True):
            counts[group] = lengths.sum()
            yield lengths
        # This saves reading them all again.
        self.unit_tokens = counts

    def is_plain(self, unit: int) -> bool:
        return bool(self.unit_tokens[unit] == self.unit_slots[unit])

    def stretches(self, unit: int, start: int, stop: int) -> Stretches:
        kept = self._kept.pop(unit, None)
        edges, slots, documents = self._kept[unit] = kept or self._stretches(unit)
        for old in list(self._kept)[:-_KEPT_GROUPS]:
            self._kept.pop(old, None)
        if edges[-1] != self.unit_tokens[unit]:
            raise self.first_fault(unit)
        first, last = documents[np.searchsorted(edges, [start, stop - 1], "right") - 1]
        low, high = np.searchsorted(documents, [first, last + 1])
        return Stretches(edges[low : high + 1], slots[low:high], documents[low:high])

    def origin(self, unit: int, document: int) -> tuple[StoredFile, int]:
        earlier = self._index.rows[unit - self._index.number_in_file[unit] : unit]
        return self._index.file_of(unit), int(earlier.sum()) + self._row_of(unit, document)

    def split(self, fraction: float, by: SplitKey, seed: int) -> tuple["ListStream", "ListStream"]:
        rest, part = self.rows.split(fraction, by, seed)
        return ListStream(rest, self._names), ListStream(part, self._names)

    def among(self, files: Sequence[int]) -> "ListStream":
        return ListStream(self.rows.among(files), self._names)

    def unpruned(self) -> "ListStream":
        rows = self.rows.unpruned()
        return self if rows is self.rows else ListStream(rows, self._names._replace(tokens=self.columns.tokens.name))

    def name(self, unit: int) -> str:
        return f"{self._index.file_of(unit)}, row group {self._index.number_in_file[unit]}"

    def documents_in(self, group: int) -> _Documents:
        if group not in self._lengths:
            found = np.maximum(self._length_reader.read(group, int(self._index.rows[group])), 0)
            self._lengths[group] = found.astype(np.min_scalar_type(found.max(initial=0)))
        lengths, bitmap = self._lengths[group].astype(np.int64), self.rows.bitmap(group)
        selected = bitmaps.unpack(bitmap.bits, 0, len(lengths)) if bitmap else slice(None)
        return _Documents(edges_of(np.maximum(lengths, 1))[:-1][selected], lengths[selected])

    def values(
        self, group: int, column: SourceColumn, lengths: Array, first: int, reader: ColumnReader
    ) -> Iterator[tuple[Array, Array]]:
        """Yield the lengths and values of selected documents from `first` on, which must have these lengths."""
        start, done = self.rows.edges.item(group) + first, 0
        for table in self.rows.read(range(start, start + len(lengths)), [column], reader=reader):
            for lists in table.column(0).chunks:
                expected = lengths[done : done + len(lists)]
                yield expected, self._checked_values(group, column, lists, first + done, expected)
                done += len(lists)

    def first_fault(self, group: int) -> DataError:
        """Find out through PyArrow what is wrong with a row group's lists."""
        try:
            for column in self.columns.all:
                for _ in self.values(group, column, self.documents_in(group).lengths, 0, ColumnReader(self.rows.table)):
                    pass
        except DataError as error:
            return error
        tokens = self.unit_tokens[group]
        problem = f"its lists do not hold the {tokens:,} tokens that its footer counts. Write the file again."
        return self._index.error(group, self.columns.tokens.name, problem)

    @cached_property
    def _length_reader(self) -> ListLengths:
        return ListLengths(self.rows.table, self.columns.tokens)

    def _token_counts(self, group: int) -> Array:
        """Return the number of tokens in each selected document."""
        if not self.columns.padding:
            return self.documents_in(group).lengths
        edges, _, documents = self._stretches(group)
        return np.bincount(documents, np.diff(edges), self.rows.group_rows[group]).astype(np.int64)

    def _stretches(self, group: int) -> Stretches:
        slots, lengths = self.documents_in(group)
        # The starts and stops of the tokens, among the values of all these documents.
        edges = edges_of(lengths)
        runs, done = list[Array](), 0
        if self.columns.padding:
            for _, mask in self.values(group, self.columns.padding, lengths, 0, ColumnReader(self.rows.table)):
                runs.append(np.flatnonzero(np.diff(mask != 0, prepend=False, append=False)) + done)
                done += len(mask)
        elif edges[-1]:
            runs.append(edges[[0, -1]])
        run_starts, run_stops = np.concatenate([edges[:0], *runs]).reshape(-1, 2).T
        _, documents, starts, stops = cut_at(edges, run_starts, run_stops)
        return Stretches(edges_of(stops - starts), slots[documents] + starts - edges[documents], documents)

    def _row_of(self, group: int, selected_row: int) -> int:
        rows = self.rows.selected(group, selected_row, selected_row + 1)
        return selected_row if rows is None else int(rows[0])

    def _error(self, group: int, column: SourceColumn, problem: str, selected_row: int) -> DataError:
        return self._index.error(group, column.name, problem, self._row_of(group, selected_row))

    def _checked_values(self, group: int, column: SourceColumn, lists: pa.Array, first: int, lengths: Array) -> Array:
        """Return the values of lists that must have these lengths, and of which `first` came before."""
        counts = _lengths(lists)
        if (counts != lengths).any():
            place = int(np.argmax(counts != lengths))
            raise self._error(
                group, column, self.columns.mismatch(column, counts[place], lengths[place]), first + place
            )
        values = lists.flatten()
        unfit, problem = None, ""
        if values.null_count:
            unfit, problem = values.is_null(), "the list holds a null, which is no token. Remove it."
        elif values.type == pa.uint64():
            unfit, problem = pc.greater(values, pa.scalar((1 << 63) - 1, pa.uint64())), "a token does not fit int64."
        if unfit is not None and (place := pc.index(unfit, True).as_py()) >= 0:
            row = first + int(np.searchsorted(np.cumsum(_lengths(lists)), place, side="right"))
            raise self._error(group, column, problem, row)
        result: Array = values.to_numpy(zero_copy_only=False)
        return result


class ValueReader:
    """Reads slots through PyArrow, for one lane."""

    def __init__(self, stream: ListStream, allowance: Allowance) -> None:
        self._stream, self._reader = stream, ColumnReader(stream.rows.table, allowance)
        # By row group and column: the last document that was read, and its values. The next read may start in it.
        self._last: dict[tuple[int, SourceColumn], tuple[int, Array]] = {}

    def read(self, group: int, column: SourceColumn, runs: Array) -> tuple[Array, Array]:
        """Return the values in these runs of slots, and the places of those that start a list."""
        slots, lengths = self._stream.documents_in(group)
        _, documents, starts, stops = cut_at(np.append(slots, runs.item(-1)).clip(max=runs.item(-1)), *runs.T)
        first, stop = documents.item(0), documents.item(-1) + 1
        known, values = self._last.pop((group, column), (-1, lengths[:0]))
        parts, unread = ([values], first + 1) if known == first else ([], first)
        parts += [each for _, each in self._stream.values(group, column, lengths[unread:stop], unread, self._reader)]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        edges = edges_of(lengths[first:stop])
        if stops[-1] < slots[stop - 1] + lengths[stop - 1]:
            self._last[group, column] = stop - 1, values if first == stop - 1 else values[edges[-2] :].copy()
        places, counts = edges[documents - first] + starts - slots[documents], stops - starts
        if np.array_equal(places[1:], (places + counts)[:-1]):
            values = values[places[0] : places[-1] + counts[-1]]
        else:
            values = values[numbers_in(places, counts)]
        return values, edges_of(counts)[:-1][starts == slots[documents]]

    def keep_only(self, groups: Collection[int]) -> None:
        self._reader.keep_only(groups)
        self._last = {key: last for key, last in self._last.copy().items() if key[0] in groups}


def _lengths(lists: pa.Array) -> Array:
    lengths: Array = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    return lengths
