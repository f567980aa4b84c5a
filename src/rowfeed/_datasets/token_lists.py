"""A Parquet column of lists of integers as a stream of tokens. Each row is a document."""

from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._datasets.catalog import Catalog, SourceColumn, usable
from rowfeed._datasets.dataset import ParquetDataset
from rowfeed._datasets.scan import map_reads
from rowfeed._datasets.table import ColumnReader
from rowfeed._datasets.token_stream import Excerpt, holding
from rowfeed._errors import DataError
from rowfeed._kernels.tables import Array
from rowfeed._parquet import types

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

    def __init__(self, dataset: ParquetDataset, column: str | None, labels: str | None) -> None:
        self._dataset, catalog = dataset, dataset._table.catalog
        # Row groups are always read from top to end, so this keeps no cursors, only parsed footers.
        self._index, self._reader = dataset._table.index, ColumnReader(dataset._table)
        self._tokens = _checked(catalog.find(column) if column else _token_column(catalog))
        found = [each.name for each in catalog.top_level if _holds_integer_lists(each) and each is not self._tokens]
        # Only the default may be absent, or be something else, such as a class for each document.
        self._labels = _checked(catalog.find(labels)) if labels and (labels != LABELS or LABELS in found) else None
        self.has_labels = self._labels is not None
        elements = [each.type.value_type for each in (self._tokens, self._labels) if each]
        self.dtype = holding(*(np.dtype(element.to_pandas_dtype()) for element in elements))
        self.documents, self.unit_tokens = len(dataset), self._count_tokens()
        self.fingerprint = dataset._identity["data"]
        self.selection = f"column {self._tokens.name!r} of {dataset._identity['selection']}"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _reader=ColumnReader(state["_dataset"]._table))

    def reader(self) -> "_ListReader":
        return _ListReader(self)

    def name(self, unit: int) -> str:
        return f"{self._index.file_of(unit)}, row group {self._index.number_in_file[unit]}"

    def documents_of(self, group: int) -> Generator[_Documents, None, None]:
        """A row group's selected documents, in chunks of moderate size."""
        first_token, expected = 0, self.unit_tokens[group]
        for rows, (tokens, *labels) in self._lists(group, [each for each in (self._tokens, self._labels) if each]):
            lengths, values = _lengths(tokens), self._values(group, self._tokens, rows, tokens)
            if first_token + len(values) > expected:
                break
            label_values = self._label_values(group, rows, labels[0], lengths) if labels else None
            yield _Documents(first_token, values, label_values, np.cumsum(lengths) - lengths)
            first_token += len(values)
        # No reader asks for more once it has the last token.
        problem = f"its lists do not hold the {expected:,} tokens that its footer counts. Write the file again."
        raise self._index.error(group, self._tokens.name, problem)

    def _count_tokens(self) -> Array:
        """A footer counts each empty list as a null value, so most files need not be read for this."""
        chunks, selected = self._index.chunks(self._tokens.path), self._dataset._group_rows
        counts: Array = np.where(selected > 0, chunks["values"] - chunks["nulls"], 0)
        unknown = (chunks["nulls"] < 0) | (counts <= 0) | (selected != self._index.rows)
        groups = np.flatnonzero(unknown & (selected > 0)).tolist()

        def count(group: int) -> int:
            return sum(int(_lengths(tokens).sum()) for _, (tokens,) in self._lists(group, [self._tokens]))

        counts[groups] = list(map_reads(self._dataset._table, count, groups))
        return counts

    def _lists(self, group: int, columns: list[SourceColumn]) -> Iterator[tuple[Array, list[pa.Array]]]:
        """The selected rows' numbers, and their lists in each column."""
        selected = self._dataset._selected(group, 0, int(self._dataset._group_rows[group]))
        sources = [self._arrays(group, column) for column in columns]
        rests, done = [pa.nulls(0)] * len(columns), 0
        while done < self._index.rows[group]:
            rests = [rest if len(rest) else next(source) for rest, source in zip(rests, sources, strict=True)]
            count = min(map(len, rests))
            arrays, rests = [rest[:count] for rest in rests], [rest[count:] for rest in rests]
            if selected is None:
                yield np.arange(done, done + count), arrays
            else:
                rows = selected[np.searchsorted(selected, done) : np.searchsorted(selected, done + count)]
                yield rows, [array.take(rows - done) for array in arrays]
            done += count

    def _arrays(self, group: int, column: SourceColumn) -> Iterator[pa.Array]:
        try:
            yield from self._reader.read(group, column, 0, int(self._index.rows[group]))
        except DataError as error:
            raise self._index.error(group, column.name, str(error)) from error.__cause__

    def _values(self, group: int, column: SourceColumn, rows: Array, lists: pa.Array) -> Array:
        values = lists.flatten()
        unfit, problem = None, ""
        if values.null_count:
            unfit, problem = values.is_null(), "the list holds a null, which is no token. Remove it."
        elif values.type == pa.uint64():
            unfit, problem = pc.greater(values, pa.scalar((1 << 63) - 1, pa.uint64())), "a token does not fit int64."
        if unfit is not None and (place := pc.index(unfit, True).as_py()) >= 0:
            row = rows[np.searchsorted(np.cumsum(_lengths(lists)), place, side="right")]
            raise self._index.error(group, column.name, problem, int(row))
        result: Array = values.to_numpy()
        return result

    def _label_values(self, group: int, rows: Array, labels: pa.Array, lengths: Array) -> Array:
        assert self._labels
        counts = _lengths(labels)
        if (counts != lengths).any():
            place = np.argmax(counts != lengths)
            problem = (
                f"it has {counts[place]:,} labels for {lengths[place]:,} tokens. Give each token a label, "
                "or leave the column out with TokenDataset(..., labels=None)."
            )
            raise self._index.error(group, self._labels.name, problem, int(rows[place]))
        return self._values(group, self._labels, rows, labels)


class _ListReader:
    """A list cannot be found without decoding those before it, so this goes on from its last read."""

    def __init__(self, stream: ListStream) -> None:
        self._stream, self._unit = stream, -1
        self._rest: Generator[_Documents, None, None] | None = None
        self._chunk = _NO_DOCUMENTS

    def read(self, unit: int, start: int, into: Excerpt) -> int:
        if self._rest is None or unit != self._unit or start < self._chunk.first_token:
            self.close()
            self._unit, self._rest = unit, self._stream.documents_of(unit)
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
        return 0

    def close(self) -> None:
        if self._rest:
            self._rest.close()
        self._rest, self._chunk = None, _NO_DOCUMENTS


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
    """`input_ids`, or else the only column that can hold tokens."""
    names = [column.name for column in catalog.top_level]
    lists = [each.name for each in catalog.top_level if _holds_integer_lists(each) and each.name not in _NEVER_TOKENS]
    if INPUT_IDS in names or len(lists) == 1:
        return catalog.find(INPUT_IDS if INPUT_IDS in names else lists[0])
    if lists:
        raise ValueError(f"There is no column 'input_ids'. Choose one of {lists} with TokenDataset(..., column=).")
    raise ValueError(f"None of the columns {names[:12]} holds lists of integers. For text, run rowfeed.tokenize first.")
