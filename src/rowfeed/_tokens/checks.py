"""Reads what lies beside the tokens, to find documents that packing would spoil.

A document has a *question* if a token without a label, other than its first, comes before one with a label. All that
is learned in such a document depends on its start.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from rowfeed._arrays import Array
from rowfeed._errors import DataError
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.selection import Selection
from rowfeed._tokens.columns import (
    ATTENTION_MASK,
    IGNORED,
    POSITION_IDS,
    SEQ_LENGTHS,
    TokenColumns,
    is_within,
    lists_beside,
)


class _Lists(NamedTuple):
    """Consecutive documents, without their padding."""

    starts: Array  # [documents], in the stream
    lengths: Array  # [documents]
    values: list[Array]  # of each column, for each token


def refuse_packed_rows(rows: Selection, columns: TokenColumns, ignored: Sequence[str]) -> None:
    """Raise if a column says that a list holds several documents, which would then attend to each other."""
    for column in lists_beside(columns.tokens, rows, ignored):
        if column.name == SEQ_LENGTHS:
            is_packed = any(np.any(each.lengths > 1) for each in _documents(rows, [column], None))
        elif column.name == POSITION_IDS:
            is_packed = not all(map(_counts_from_zero, _documents(rows, [column], columns.padding)))
        else:
            # Some packers number a row's documents in its attention mask.
            is_packed = column.name == ATTENTION_MASK and not is_within(rows, column, -math.inf, 1)
        if is_packed:
            raise DataError(
                f"Column {column.name!r} says that the rows are packed already, or have positions of their own. A "
                "TokenDataset takes each row as one document, so tokens would attend across these boundaries. Give it "
                f"the documents from before they were packed, or accept that with ignore=[{column.name!r}]."
            )


def first_cut_answer(rows: Selection, columns: TokenColumns, seq_len: int, is_whole: bool) -> int | None:
    """Return the start, in the stream, of the first document that would have a label in a row without its question."""
    for documents, is_learned in _labelled(rows, columns):
        starts = documents.starts - documents.starts[0]
        stops = starts + documents.lengths
        last_label = _last_before(is_learned, stops)
        has_question = _first_after(~is_learned, starts) < last_label
        row_ends = starts + seq_len - (0 if is_whole else documents.starts % seq_len)
        if len(cut := documents.starts[has_question & (last_label >= row_ends)]):
            return int(cut[0])
    return None


def unlabelled_when_truncated(rows: Selection, columns: TokenColumns, seq_len: int) -> Array:
    """Return the starts, in the stream, of the documents that are longer than a row and have no label in the first."""
    found = [np.empty(0, np.int64)]
    for documents, is_learned in _labelled(rows, columns):
        starts = documents.starts - documents.starts[0]
        is_unlabelled = _first_after(is_learned, starts) >= starts + seq_len
        found.append(documents.starts[is_unlabelled & (documents.lengths > seq_len)])
    return np.concatenate(found)


def _labelled(rows: Selection, columns: TokenColumns) -> Iterator[tuple[_Lists, Array]]:
    """Yield the documents, with whether each token has a label, unless all have one."""
    if not columns.loss_masks and (not columns.labels or is_within(rows, columns.labels, IGNORED + 1, math.inf)):
        return
    read = [column for column in (columns.labels, *columns.loss_masks) if column]
    for documents in _documents(rows, read, columns.padding):
        blanks = (IGNORED if column is columns.labels else 0 for column in read)
        learned = [values != blank for values, blank in zip(documents.values, blanks, strict=True)]
        yield documents, np.logical_and.reduce(learned)


def _documents(rows: Selection, columns: list[SourceColumn], padding: SourceColumn | None) -> Iterator[_Lists]:
    first_token = 0
    for table in rows.read(range(rows.edges[-1]), [*columns, padding] if padding else columns):
        lengths, *others = (pc.list_value_length(each).fill_null(0).to_numpy() for each in table.columns)
        ends = np.cumsum(lengths, dtype=np.int64)
        values = [pc.list_flatten(each).to_numpy() for each in table.columns]
        # Lists of unequal lengths are reported when their tokens are read.
        is_aligned = all(np.array_equal(lengths, other) for other in others)
        if padding and is_aligned:
            tokens = np.flatnonzero(values.pop())
            ends, values = np.searchsorted(tokens, ends), [each[tokens] for each in values]
            lengths = np.diff(ends, prepend=0)
        if is_aligned:
            yield _Lists(first_token + ends - lengths, lengths, values)
        first_token += int(ends[-1])


def _counts_from_zero(documents: _Lists) -> bool:
    places = np.arange(documents.lengths.sum()) + documents.starts[0]
    return np.array_equal(documents.values[0], places - np.repeat(documents.starts, documents.lengths))


def _first_after(flags: Array, places: Array) -> Array:
    """Return where the first true flag after each place lies, or else a place beyond all."""
    found = np.append(np.flatnonzero(flags), np.iinfo(np.int64).max)
    result: Array = found[np.searchsorted(found, places, "right")]
    return result


def _last_before(flags: Array, places: Array) -> Array:
    """Return where the last true flag before each place lies, or else -1."""
    found = np.append(-1, np.flatnonzero(flags))
    result: Array = found[np.searchsorted(found, places) - 1]
    return result
