"""A Parquet column of lists of integers as a stream of tokens. Each row is a document."""

from collections.abc import Generator, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._datasets.catalog import Catalog, SourceColumn, usable
from rowfeed._datasets.scan import map_reads
from rowfeed._datasets.selection import Selection
from rowfeed._datasets.table import ColumnReader
from rowfeed._datasets.token_pages import SlotReader, token_leaves
from rowfeed._datasets.token_stream import Excerpt, Reading, holding
from rowfeed._errors import DataError
from rowfeed._kernels.tables import Array
from rowfeed._parquet import types
from rowfeed._parquet.fallback import Allowance
from rowfeed._parquet.leaves import DirectLeaves

INPUT_IDS, LABELS = "input_ids", "labels"
# Tokenizers put these beside the ids.
_NEVER_TOKENS = (LABELS, "attention_mask", "token_type_ids", "position_ids", "special_tokens_mask")


class _Documents(NamedTuple):
    """Consecutive documents of a row group."""

    first_token: int
    tokens: Array
    labels: Array | None
    starts: Array  # [documents], among these tokens


class ListStream:
    """Each row group is a unit."""

    is_seekable = False

    def __init__(self, rows: Selection, column: str | None, labels: str | None) -> None:
        self.rows, self._index, catalog = rows, rows.table.index, rows.table.catalog
        self._tokens = _checked(catalog.find(column) if column else _token_column(catalog))
        found = [each.name for each in catalog.top_level if _holds_integer_lists(each) and each is not self._tokens]
        # Only the default may be absent, or be something else, such as a class for each document.
        self._labels = _checked(catalog.find(labels)) if labels and (labels != LABELS or LABELS in found) else None
        self.has_labels = self._labels is not None
        self.columns = [each for each in (self._tokens, self._labels) if each]
        self.dtype = holding(*(np.dtype(each.type.value_type.to_pandas_dtype()) for each in self.columns))
        self.documents, self.unit_tokens = int(rows.group_rows.sum()), self._count_tokens()
        self.fingerprint, self.selection = rows.table.fingerprint, f"column {self._tokens.name!r} of {rows.text}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "leaves"}

    @cached_property
    def leaves(self) -> DirectLeaves:
        return token_leaves(self.rows, self.columns)

    def reader(self, allowance: Allowance) -> "_ListReader":
        return _ListReader(self, ColumnReader(self.rows.table, allowance))

    def unpruned(self) -> "ListStream":
        rows = self.rows.unpruned()
        return (
            self
            if rows is self.rows
            else ListStream(rows, self._tokens.name, self._labels.name if self._labels else None)
        )

    def name(self, unit: int) -> str:
        return f"{self._index.file_of(unit)}, row group {self._index.number_in_file[unit]}"

    def documents_of(self, group: int, reader: ColumnReader) -> Generator[_Documents, None, None]:
        """Yield a row group's selected documents through PyArrow, in chunks of moderate size."""
        first_token, expected = 0, self.unit_tokens[group]
        for first, (tokens, *labels) in self._lists(group, self.columns, reader):
            lengths, values = _lengths(tokens), self._values(group, self._tokens, first, tokens)
            if first_token + len(values) > expected:
                break
            label_values = self._label_values(group, first, labels[0], lengths) if labels else None
            yield _Documents(first_token, values, label_values, np.cumsum(lengths) - lengths)
            first_token += len(values)
        # No reader asks for more once it has the last token.
        problem = f"its lists do not hold the {expected:,} tokens that its footer counts. Write the file again."
        raise self._index.error(group, self._tokens.name, problem)

    def _count_tokens(self) -> Array:
        """A footer counts each empty list as a null value, so most files need not be read for this."""
        chunks, selected = self._index.chunks(self._tokens.path), self.rows.group_rows
        counts: Array = np.where(selected > 0, chunks["values"] - chunks["nulls"], 0)
        unknown = (chunks["nulls"] < 0) | (counts <= 0) | (selected != self._index.rows)
        groups, reader = np.flatnonzero(unknown & (selected > 0)).tolist(), ColumnReader(self.rows.table)

        def count(group: int) -> int:
            return sum(int(_lengths(tokens).sum()) for _, (tokens,) in self._lists(group, [self._tokens], reader))

        counts[groups] = list(map_reads(self.rows.table, count, groups))
        return counts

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

    def _error(self, group: int, column: SourceColumn, problem: str, selected_row: int) -> DataError:
        rows = self.rows.selected(group, selected_row, selected_row + 1)
        return self._index.error(group, column.name, problem, selected_row if rows is None else int(rows[0]))

    def _values(self, group: int, column: SourceColumn, first: int, lists: pa.Array) -> Array:
        values = lists.flatten()
        unfit, problem = None, ""
        if values.null_count:
            unfit, problem = values.is_null(), "the list holds a null, which is no token. Remove it."
        elif values.type == pa.uint64():
            unfit, problem = pc.greater(values, pa.scalar((1 << 63) - 1, pa.uint64())), "a token does not fit int64."
        if unfit is not None and (place := pc.index(unfit, True).as_py()) >= 0:
            row = first + int(np.searchsorted(np.cumsum(_lengths(lists)), place, side="right"))
            raise self._error(group, column, problem, row)
        result: Array = values.to_numpy()
        return result

    def _label_values(self, group: int, first: int, labels: pa.Array, lengths: Array) -> Array:
        assert self._labels
        counts = _lengths(labels)
        if (counts != lengths).any():
            place = np.argmax(counts != lengths)
            problem = (
                f"it has {counts[place]:,} labels for {lengths[place]:,} tokens. Give each token a label, "
                "or leave the column out with TokenDataset(..., labels=None)."
            )
            raise self._error(group, self._labels, problem, first + int(place))
        return self._values(group, self._labels, first, labels)


class _ListReader:
    """Reads through the direct decoder where it can. PyArrow cannot skip lists, so it goes on from its last read."""

    def __init__(self, stream: ListStream, reader: ColumnReader) -> None:
        self._stream, self._reader, self._unit = stream, reader, -1
        self._direct = SlotReader(stream.rows, stream.columns, stream.leaves)
        self._rest: Generator[_Documents, None, None] | None = None
        self._chunk = _NO_DOCUMENTS

    def read(self, unit: int, start: int, into: Excerpt, reading: Reading) -> None:
        stream = self._stream
        if self._direct.read(unit, start, into, int(stream.unit_tokens[unit]), reading):
            return
        for place, column in enumerate(stream.columns):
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
            if low >= len(chunk.tokens):
                self._chunk = next(self._rest)
                continue
            count = min(len(chunk.tokens) - low, len(into.tokens) - done)
            into.tokens[done : done + count] = chunk.tokens[low : low + count]
            if into.labels is not None and chunk.labels is not None:
                into.labels[done : done + count] = chunk.labels[low : low + count]
            into.is_start[chunk.starts[(low <= chunk.starts) & (chunk.starts < low + count)] + (done - low)] = True
            done += count

    def close(self) -> None:
        if self._rest:
            self._rest.close()
        self._rest, self._chunk = None, _NO_DOCUMENTS
        self._reader.keep_only(())


_NO_DOCUMENTS = _Documents(0, np.empty(0, np.int64), None, np.empty(0, np.int64))


def _lengths(lists: pa.Array) -> Array:
    lengths: Array = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    return lengths


def _holds_integer_lists(column: SourceColumn) -> bool:
    return types.is_list(column.type) and bool(pa.types.is_integer(column.type.value_type))


def _checked(column: SourceColumn) -> SourceColumn:
    if not _holds_integer_lists(usable(column)):
        raise ValueError(
            f"Column {column.name!r} holds {column.type}, not lists of integers. For text, run rowfeed.tokenize first."
        )
    return column


def _token_column(catalog: Catalog) -> SourceColumn:
    """Return `input_ids`, or else the only column that can hold tokens."""
    names = [column.name for column in catalog.top_level]
    lists = [each.name for each in catalog.top_level if _holds_integer_lists(each) and each.name not in _NEVER_TOKENS]
    if INPUT_IDS in names or len(lists) == 1:
        return catalog.find(INPUT_IDS if INPUT_IDS in names else lists[0])
    if lists:
        raise ValueError(f"There is no column 'input_ids'. Choose one of {lists} with TokenDataset(..., column=).")
    raise ValueError(f"None of the columns {names[:12]} holds lists of integers. For text, run rowfeed.tokenize first.")
