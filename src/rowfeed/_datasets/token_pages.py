"""Reads a Parquet column of token lists through the direct decoder, as one flat column of slots.

Each token has a slot, and so has each empty or null list. Pages are therefore skipped by their headers
alone, and a long document is never decoded whole for the sake of a part of it.
"""

from collections.abc import Sequence
from contextlib import closing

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

# The marks of a document's first token, and the definition level of a null token.
_FIRST_TOKEN, _NULL_TOKEN = 3, 2
_GOES_ON = 1 << DEFINITION_BITS
_LEAST_SLOTS = 1 << 14
_USUAL_PAGE = 1 << 20


def token_leaves(selection: Selection, columns: Sequence[SourceColumn]) -> DirectLeaves:
    kinds: list[pa.DataType] = [column.type.value_type for column in columns]
    requests = [
        LeafRequest(column.path, (None,), kind, types.stored_dtype(kind), LEVELS)
        for column, kind in zip(columns, kinds, strict=True)
    ]
    return DirectLeaves(selection.table.index, requests)


class SlotReader:
    """Reads the tokens, and the labels if there are any, of one row group at a time."""

    def __init__(self, selection: Selection, columns: Sequence[SourceColumn], leaves: DirectLeaves) -> None:
        self._selection, self._columns, self._leaves = selection, columns, leaves
        self._dtypes = [types.stored_dtype(column.type.value_type) for column in columns]
        # A slot of that row group, with the rows that begin and the selected tokens that lie before it.
        self._group, self._slot, self._row, self._token = -1, 0, 0, 0

    def read(self, group: int, start: int, into: Excerpt, all_tokens: int, reading: Reading) -> bool:
        """Fill `into` from token `start` on. Returns False if PyArrow must do so, or must say what is wrong."""
        chunks, bitmap = self._leaves.chunks[group], self._selection.bitmap(group)
        slots, stop = int(chunks["values"][0]), start + len(into.tokens)
        if not self._leaves.possible[group].all() or np.any(chunks["values"] != slots):
            return False
        if bitmap is None and all_tokens == slots:
            found = self._decode(group, start, stop, reading)
            is_plain = found and np.all(found[1] & _GOES_ON - 1 == _FIRST_TOKEN)
            return bool(found and is_plain and _put(into, 0, *found))
        if group != self._group or start < self._token:
            self._group, self._slot, self._row, self._token = group, 0, 0, 0
        while self._slot < slots:
            end = min(self._slot + max(len(into.tokens), _LEAST_SLOTS), slots)
            if not (found := self._decode(group, self._slot, end, reading)):
                return False
            values, marks = found
            begins = marks < _GOES_ON
            rows, levels = np.cumsum(begins) + (self._row - 1), marks & _GOES_ON - 1
            if rows[0] < 0 or rows[-1] >= self._leaves.index.rows[group]:
                return False
            if bitmap:
                levels *= bitmaps.unpack(bitmap.bits, rows[0], rows[-1] + 1)[rows - rows[0]]
            tokens = np.flatnonzero(levels == _FIRST_TOKEN)
            wanted = tokens[max(start - self._token, 0) : max(stop - self._token, 0)]
            has_fault = np.any(levels == _NULL_TOKEN) or self._token + len(tokens) > all_tokens
            if has_fault or not _put(
                into, max(self._token - start, 0), [each[wanted] for each in values], marks[wanted]
            ):
                return False
            if self._token + len(tokens) >= stop and stop < all_tokens:
                # The next read starts with this one's last token.
                last = int(wanted[-1])
                self._slot, self._row, self._token = (
                    self._slot + last,
                    int(rows[last]) + 1 - int(begins[last]),
                    stop - 1,
                )
                return True
            self._slot, self._row, self._token = end, int(rows[-1]) + 1, self._token + len(tokens)
        return self._token >= stop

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


def _put(into: Excerpt, at: int, values: Sequence[Array], marks: Array) -> bool:
    if any(each.dtype == np.uint64 and np.any(each >> 63) for each in values):
        return False
    for target, each in zip(into, values, strict=False):
        assert target is not None
        target[at : at + len(marks)] = each
    into.is_start[at : at + len(marks)] |= marks == _FIRST_TOKEN
    return True
