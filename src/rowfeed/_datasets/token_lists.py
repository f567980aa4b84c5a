"""A Parquet column of lists of integers as a stream of tokens. Each row is a document."""

from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._datasets import bitmaps
from rowfeed._datasets.catalog import SourceColumn
from rowfeed._datasets.memory_tables import contents_of
from rowfeed._datasets.scan import map_reads
from rowfeed._datasets.selection import Selection
from rowfeed._datasets.split_keys import SplitKey
from rowfeed._datasets.table import ColumnReader
from rowfeed._datasets.token_columns import ColumnNames, TokenColumns
from rowfeed._datasets.token_pages import SlotReader, token_leaves
from rowfeed._datasets.token_stream import DocumentLengths, Excerpt, Reading
from rowfeed._errors import DataError
from rowfeed._kernels.decoder import CURSOR
from rowfeed._kernels.tables import Array
from rowfeed._parquet.direct import Decoder
from rowfeed._parquet.fallback import Allowance
from rowfeed._parquet.leaves import DirectLeaves
from rowfeed._runtime.arena import Arena
from rowfeed._runtime.tally import Tally
from rowfeed._storage.files import StoredFile

# For a dictionary and a page, while a row group's tokens are counted.
_COUNTING_CACHE_BYTES = 4 << 20


class _Documents(NamedTuple):
    """Consecutive documents of a row group."""

    first_token: int
    values: list[Array]  # of each column, for each token
    starts: Array  # [documents], among these tokens


class ListStream:
    """Each row group is a unit."""

    is_seekable = False

    def __init__(self, rows: Selection, names: ColumnNames) -> None:
        self.rows, self._index, self._names = rows, rows.table.index, names
        self.columns = columns = TokenColumns.find(rows, names)
        self.has_labels, self.dtype, self.fields = columns.has_labels, columns.dtype, len(columns.all)
        self.documents, self.files = int(rows.group_rows.sum()), self._index.files
        self.fingerprint, self.selection = rows.table.fingerprint, f"{columns.text} of {rows.text}"
        self.rules_text, self.sides = f"{columns.tokens.name!a} of {rows.rules_text}", rows.sides

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "leaves"}

    @cached_property
    def leaves(self) -> DirectLeaves:
        return token_leaves(self.rows, self.columns.all)

    @cached_property
    def unit_tokens(self) -> Array:
        """A footer counts each empty list as a null value, so most files need not be read for this."""
        chunks, selected = self._index.chunks(self.columns.tokens.path), self.rows.group_rows
        counts: Array = np.where(selected > 0, chunks["values"] - chunks["nulls"], 0)
        unknown = (chunks["nulls"] < 0) | (counts <= 0) | (selected != self._index.rows) | bool(self.columns.padding)
        groups = np.flatnonzero(unknown & (selected > 0)).tolist()
        counts[groups] = [lengths.sum() for lengths in self._lengths_in(groups)]
        return counts

    @property
    def signatures(self) -> list[tuple[str, bytes]]:
        return self.rows.signatures

    @property
    def description(self) -> dict[str, Any]:
        columns = self.columns.all
        return {**contents_of(self.rows.table, columns), "columns": [column.name for column in columns]}

    def reader(self, allowance: Allowance) -> "_ListReader":
        return _ListReader(self, ColumnReader(self.rows.table, allowance))

    def all_lengths(self) -> Iterator[Array]:
        groups, counts = np.flatnonzero(self.rows.group_rows).tolist(), np.zeros(len(self._index.rows), np.int64)
        for group, lengths in zip(groups, self._lengths_in(groups), strict=True):
            counts[group] = lengths.sum()
            yield lengths
        # This saves reading them all again.
        self.unit_tokens = counts

    def lengths_from(self, unit: int, start: int) -> Iterator[DocumentLengths]:
        return (DocumentLengths(0, 0, lengths) for lengths in self._lengths_in([unit]))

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

    def documents_of(self, group: int, reader: ColumnReader) -> Generator[_Documents, None, None]:
        """Yield a row group's selected documents through PyArrow, in chunks of moderate size."""
        first_token, expected, columns = 0, self.unit_tokens[group], self.columns
        for first, lists in self._lists(group, columns.all, reader):
            lengths = _lengths(lists[0])
            values = [self._values(group, *each, first, lengths) for each in zip(columns.all, lists, strict=True)]
            if columns.padding:
                is_token = values[-1] != 0
                values, lengths = [each[is_token] for each in values], _true_in_each(is_token, lengths)
            if first_token + len(values[0]) > expected:
                break
            yield _Documents(first_token, values, np.cumsum(lengths) - lengths)
            first_token += len(values[0])
        # No reader asks for more once it has the last token.
        problem = f"its lists do not hold the {expected:,} tokens that its footer counts. Write the file again."
        raise self._index.error(group, columns.tokens.name, problem)

    def _lengths_in(self, groups: Sequence[int]) -> Iterator[Array]:
        """Yield, for each of these row groups, the lengths of its selected documents. This decodes one column."""
        column, has_padding = self.columns.padding or self.columns.tokens, bool(self.columns.padding)
        direct = SlotReader(self.rows, [column], token_leaves(self.rows, [column]), has_padding)
        reader, idle = ColumnReader(self.rows.table), list[Decoder]()

        def through_arrow(lists: pa.Array) -> Array:
            lengths = _lengths(lists)
            if not has_padding:
                return lengths
            return _true_in_each(lists.flatten().cast(pa.bool_()).fill_null(False).to_numpy(False), lengths)

        def lengths_of(group: int) -> Array:
            try:
                decoder = idle.pop()
            except IndexError:
                decoder = Decoder()
            lengths = direct.lengths(
                group, Reading(decoder, np.zeros(1, CURSOR), Arena(_COUNTING_CACHE_BYTES), Tally())
            )
            idle.append(decoder)
            if lengths is None:
                return np.concatenate([through_arrow(lists) for _, (lists,) in self._lists(group, [column], reader)])
            bitmap = self.rows.bitmap(group)
            return lengths[bitmaps.unpack(bitmap.bits, 0, len(lengths))] if bitmap else lengths

        return map_reads(self.rows.table, lengths_of, groups)

    def _lists(
        self, group: int, columns: list[SourceColumn], reader: ColumnReader
    ) -> Iterator[tuple[int, list[pa.Array]]]:
        """Yield some selected rows' lists in each column, with how many of the row group's came before them."""
        done, (start, stop) = 0, self.rows.edges[group : group + 2].tolist()
        for table in self.rows.read(range(start, stop), columns, reader=reader):
            yield (
                done,
                [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns],
            )
            done += len(table)

    def _row_of(self, group: int, selected_row: int) -> int:
        rows = self.rows.selected(group, selected_row, selected_row + 1)
        return selected_row if rows is None else int(rows[0])

    def _error(self, group: int, column: SourceColumn, problem: str, selected_row: int) -> DataError:
        return self._index.error(group, column.name, problem, self._row_of(group, selected_row))

    def _values(self, group: int, column: SourceColumn, lists: pa.Array, first: int, lengths: Array) -> Array:
        """Return the values of lists that must have these lengths, and of which `first` came before."""
        if (differs := (counts := _lengths(lists)) != lengths).any():
            place = int(np.argmax(differs))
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


class _ListReader:
    """Reads through the direct decoder where it can. PyArrow cannot skip lists, so it goes on from its last read."""

    def __init__(self, stream: ListStream, reader: ColumnReader) -> None:
        self._stream, self._reader, self._unit = stream, reader, -1
        self._direct = SlotReader(stream.rows, stream.columns.all, stream.leaves, bool(stream.columns.padding))
        self._rest: Generator[_Documents, None, None] | None = None
        self._chunk = _NO_DOCUMENTS

    def read(self, unit: int, start: int, into: Excerpt, reading: Reading) -> None:
        stream = self._stream
        if self._direct.read(unit, start, into, int(stream.unit_tokens[unit]), stream.columns.put, reading):
            return
        for place, column in enumerate(stream.columns.all):
            reason = (
                "its values need a check" if stream.leaves.possible[unit, place] else stream.leaves.refusal(unit, place)
            )
            reading.tally.add("decoder", ((column.name,), reason), 1)
        if self._rest is None or unit != self._unit or start < self._chunk.first_token:
            self.close()
            self._unit, self._rest = unit, stream.documents_of(unit, self._reader)
        done = 0
        while done < len(into.tokens):
            chunk, low = self._chunk, start + done - self._chunk.first_token
            if low >= len(chunk.values[0]):
                self._chunk = next(self._rest)
                continue
            count = min(len(chunk.values[0]) - low, len(into.tokens) - done)
            stream.columns.put(into.part(done, done + count), [each[low : low + count] for each in chunk.values])
            into.is_start[chunk.starts[(low <= chunk.starts) & (chunk.starts < low + count)] + (done - low)] = True
            done += count

    def close(self) -> None:
        if self._rest:
            self._rest.close()
        self._rest, self._chunk = None, _NO_DOCUMENTS
        self._reader.keep_only(())


_NO_DOCUMENTS = _Documents(0, [np.empty(0, np.int64)], np.empty(0, np.int64))


def _lengths(lists: pa.Array) -> Array:
    lengths: Array = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    return lengths


def _true_in_each(flags: Array, lengths: Array) -> Array:
    """Count the true flags in consecutive lists of these lengths."""
    return np.diff(np.searchsorted(np.flatnonzero(flags), np.cumsum(lengths)), prepend=0)
