"""Reads a Parquet column of token lists through the direct decoder, as one flat column of slots.

Each token has a slot, and so has each empty or null list. Pages are therefore skipped by their headers
alone, and a long document is never decoded whole for the sake of a part of it.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowfeed._datasets import bitmaps
from rowfeed._datasets.catalog import SourceColumn
from rowfeed._datasets.selection import Selection
from rowfeed._datasets.token_stream import Excerpt, Reading
from rowfeed._errors import DataError
from rowfeed._kernels.tables import DEFINITION_BITS, LEVELS, Array
from rowfeed._parquet import types
from rowfeed._parquet.direct import column_stride, one_task
from rowfeed._parquet.leaves import DirectLeaves, LeafRequest
from rowfeed._storage.files import ByteRange

# Writes each column's values for some tokens to an excerpt of that length.
Put = Callable[[Excerpt, Sequence[Array]], None]

# Definition levels. A mark is just that for the first slot of a row, and has `_GOES_ON` too for the others.
_TOKEN, _NULL_TOKEN = 3, 2
_GOES_ON = 1 << DEFINITION_BITS
_LEAST_SLOTS = 1 << 14
_COUNTED_SLOTS = 1 << 19
_USUAL_PAGE = 1 << 20


def token_leaves(selection: Selection, columns: Sequence[SourceColumn]) -> DirectLeaves:
    kinds: list[pa.DataType] = [column.type.value_type for column in columns]
    requests = [
        LeafRequest(column.path, (None,), kind, types.stored_dtype(kind), LEVELS)
        for column, kind in zip(columns, kinds, strict=True)
    ]
    return DirectLeaves(selection.table.index, requests)


class _Place(NamedTuple):
    """A slot of a row group, with the rows that begin and the selected tokens that lie before it."""

    group: int
    slot: int = 0
    row: int = 0
    token: int = 0
    starts_document: bool = True  # the next selected token does


class SlotReader:
    """Reads some columns of lists side by side, one row group at a time. `padding` says that the last marks it."""

    def __init__(
        self, selection: Selection, columns: Sequence[SourceColumn], leaves: DirectLeaves, padding: bool
    ) -> None:
        self._selection, self._columns, self._leaves, self._has_padding = selection, columns, leaves, padding
        self._dtypes = [types.stored_dtype(column.type.value_type) for column in columns]
        self._next = _Place(-1)

    def read(self, group: int, start: int, into: Excerpt, all_tokens: int, put: Put, reading: Reading) -> bool:
        """Fill `into` from token `start` on. Returns False if PyArrow must do so, or must say what is wrong."""
        bitmap, stop = self._selection.bitmap(group), start + len(into.tokens)
        if (slots := self._slots(group)) is None:
            return False
        if bitmap is None and all_tokens == slots:
            found = self._decode(group, start, stop, reading)
            if not found or not np.all(found[1] & _GOES_ON - 1 == _TOKEN) or not _fit_int64(found[0]):
                return False
            put(into, found[0])
            into.is_start[:] |= found[1] == _TOKEN
            return True
        here = self._next if group == self._next.group and start >= self._next.token else _Place(group)
        while here.slot < slots:
            expected = min((stop - here.token) * slots // all_tokens * 33 // 32, len(into.tokens))
            end = min(here.slot + max(expected, _LEAST_SLOTS), slots)
            if not (found := self._decode(group, here.slot, end, reading)):
                return False
            values, marks = found
            begins, levels = np.flatnonzero(marks < _GOES_ON), marks & _GOES_ON - 1
            if here.row + len(begins) > self._leaves.index.rows[group] or (not here.slot and marks[0] >= _GOES_ON):
                return False
            if bitmap:
                # The slots before the first that begins a row belong to the row before.
                first = max(here.row - 1, 0)
                widths = np.diff(begins, prepend=0, append=len(marks))[not here.row :]
                levels *= np.repeat(bitmaps.unpack(bitmap.bits, first, here.row + len(begins)), widths)
            is_token = (levels == _TOKEN) & (values[-1] != 0) if self._has_padding else levels == _TOKEN
            tokens = np.flatnonzero(is_token)
            if np.any(levels == _NULL_TOKEN) or here.token + len(tokens) > all_tokens:
                return False
            # Counted in tokens. A row with none stands for the next document.
            starts = np.concatenate([np.zeros(int(here.starts_document), np.int64), np.searchsorted(tokens, begins)])
            low, high = max(start - here.token, 0), min(stop - here.token, len(tokens))
            if low < high:
                some = slice(tokens[low], tokens[high - 1] + 1)
                wanted = [each[some][is_token[some]] for each in values]
                if not _fit_int64(wanted):
                    return False
                part = into.part(here.token + low - start, here.token + high - start)
                put(part, wanted)
                part.is_start[starts[(low <= starts) & (starts < high)] - low] = True
            if here.token + len(tokens) >= stop and stop < all_tokens:
                # The next read starts with this one's last token.
                last = int(tokens[high - 1])
                row = here.row + int(np.searchsorted(begins, last))
                self._next = _Place(group, here.slot + last, row, stop - 1, high - 1 in starts)
                return True
            here = _Place(group, end, here.row + len(begins), here.token + len(tokens), len(tokens) in starts)
        return here.token >= stop

    def lengths(self, group: int, reading: Reading) -> Array | None:
        """Return the number of tokens in each of a row group's rows, or None if PyArrow must count them."""
        if (slots := self._slots(group)) is None:
            return None
        starts, tokens = [], 0
        for first in range(0, slots, _COUNTED_SLOTS):
            if not (found := self._decode(group, first, min(first + _COUNTED_SLOTS, slots), reading)):
                return None
            values, marks = found
            # A null token counts, so that it is an error at its place in the order.
            is_gap = marks & _GOES_ON - 1 < _NULL_TOKEN
            gaps = np.flatnonzero(is_gap | (values[-1] == 0) if self._has_padding else is_gap)
            begins = np.flatnonzero(marks < _GOES_ON)
            starts.append(begins - np.searchsorted(gaps, begins) + tokens)
            tokens += len(marks) - len(gaps)
        edges = np.concatenate([*starts, [tokens]])
        return np.diff(edges) if len(edges) - 1 == self._leaves.index.rows[group] and not edges[0] else None

    def _slots(self, group: int) -> int | None:
        """Return a row group's number of slots, if the direct decoder can read them in all columns."""
        counts = self._leaves.chunks[group]["values"]
        return int(counts[0]) if self._leaves.possible[group].all() and np.all(counts == counts[0]) else None

    def _decode(self, group: int, start: int, stop: int, reading: Reading) -> tuple[list[Array], Array] | None:
        """Return each column's values in these slots and their marks, unless the columns' marks differ."""
        index, decoder = self._leaves.index, reading.decoder
        tasks, file = one_task(self._leaves, group, start, stop, reading.cursors), index.file_of(group)
        tasks["rows"], tasks["marks_stride"] = -1, column_stride(stop - start)
        tasks["stride"] = column_stride((stop - start) * int(self._leaves.leaves["width"].max()))
        expected = [] if file.store.is_local else self._expected(group, stop, reading.cursors)
        try:
            handle = file.store.open(file, expected)
        except (OSError, DataError):
            return None
        with closing(handle):
            for _, field, reason in decoder.run(tasks, self._leaves, {0: handle}, None, reading.cache):
                if isinstance(reason, DataError):
                    raise index.error(group, self._columns[field].name, str(reason))
                return None
        reading.tally.add("decoder", (tuple(column.name for column in self._columns), None), 1)
        marks, *others = (decoder.marks(tasks[0], place) for place in range(len(self._columns)))
        if not all(np.array_equal(marks, other) for other in others):
            return None
        return [decoder.column(tasks[0], place, dtype) for place, dtype in enumerate(self._dtypes)], marks

    def _expected(self, group: int, stop: int, cursors: Array) -> list[ByteRange]:
        """Guess which bytes hold the dictionaries, and the pages from the cursors to slot `stop`."""
        ranges: list[ByteRange] = []
        for chunk, cursor in zip(self._leaves.chunks[group], cursors, strict=True):
            start, end = int(chunk["start"]), int(chunk["start"] + chunk["size"])
            data = min(max(int(chunk["data_start"]), start), end)
            reach = data + int((end - data) * 1.02 * stop / chunk["values"]) + _USUAL_PAGE
            ranges += [] if cursor["dictionary_size"] else [(start, data)]
            ranges.append((int(cursor["page_at"]) or data, min(reach, end)))
        return ranges


def _fit_int64(values: Sequence[Array]) -> bool:
    return not any(each.dtype == np.uint64 and np.any(each >> 63) for each in values)
