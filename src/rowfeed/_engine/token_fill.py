"""Fills windows with rows of packed tokens, in the layout that `_kernels/packing.py` reads."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rowfeed._datasets.token_stream import Excerpt, Reading, TokenReader
from rowfeed._datasets.tokens import PackedRows
from rowfeed._engine.cursors import Cursors
from rowfeed._engine.window import RowRange, Window
from rowfeed._engine.workspace import Workspace
from rowfeed._errors import DataError
from rowfeed._kernels.packing import LABELS, ROW_NUMBERS, STARTS, TOKENS
from rowfeed._kernels.tables import Array
from rowfeed._parquet.direct import Decoder
from rowfeed._runtime.threads import Task


class TokenFiller:
    """Fills one lane's windows, and keeps a reader for each group that the next window may go on with."""

    def __init__(self, rows: PackedRows, strides: Sequence[int], workspace: Workspace, cache_bytes: int) -> None:
        self._rows, self._stream, self._strides, self._workspace = rows, rows.stream, strides, workspace
        self._readers: dict[int, TokenReader] = {}
        self._cursors = Cursors(1 + self._stream.has_labels, cache_bytes)
        # Of scratch: a token, its label, and whether it starts a document. The decoder needs as much again.
        self._token_bytes = self._stream.dtype.itemsize * (1 + self._stream.has_labels) + 1

    @property
    def held(self) -> int:
        return self._cursors.cache.held

    def plan(self, window: Window, planned: list[RowRange]) -> list[Task]:
        window.ranges, by_group = planned, defaultdict[int, list[RowRange]](list)
        for each in planned:
            by_group[each.group].append(each)
        for group in self._readers.keys() - by_group.keys():
            self._readers.pop(group).close()
        self._cursors.move_on(list(by_group), {each.group for each in planned if each.start})
        time = self._workspace.tally.time
        return [partial(time, "decode", self._fill_group, window, ranges) for ranges in by_group.values()]

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def _fill_group(self, window: Window, ranges: list[RowRange]) -> None:
        group, starts = ranges[0].group, self._rows.group_starts
        most = max(1, self._workspace.scratch_bytes // (2 * self._token_bytes * self._rows.seq_len))
        # A reader is out of the dict while it is used, so that `close` cannot take it away.
        reader = self._readers.pop(group, None) or self._stream.reader(self._workspace.cursors)
        with self._workspace.decoder() as decoder:
            for part in (part for whole in ranges for part in whole.split(most)):
                try:
                    self._fill(window, part, reader, decoder)
                except (DataError, OSError) as error:
                    window.failures.append((part, error))
                    reader.close()
        if starts[group] + ranges[-1].stop < starts[group + 1]:
            self._readers[group] = reader
        else:
            reader.close()

    def _fill(self, window: Window, part: RowRange, reader: TokenReader, decoder: Decoder) -> None:
        seq_len, rows, dtype = self._rows.seq_len, part.stop - part.start, self._stream.dtype
        first_row, count = int(self._rows.group_starts[part.group]) + part.start, rows * seq_len + 1
        scratch = decoder.spare(count * self._token_bytes)
        values, is_start = scratch[:-count].view(dtype), scratch[-count:].view(bool)
        is_start[:] = False
        excerpt = Excerpt(values[:count], values[count:] if self._stream.has_labels else None, is_start)
        self._read(reader, part.group, first_row * seq_len, excerpt, decoder)
        picks = slice(None) if part.picks is None else part.picks - part.start

        def in_rows(values: Array) -> Array:
            """[rows, seq_len + 1]: each row overlaps the next by one value."""
            return as_strided(values, (rows, seq_len + 1), (seq_len * values.itemsize, values.itemsize))[picks]

        def block(number: int) -> Array:
            stride = self._strides[number]
            start = window.blocks[number] + part.slot * stride
            return window.arena.bytes[start : start + part.rows * stride].reshape(-1, stride)

        block(TOKENS).view(dtype)[:] = in_rows(excerpt.tokens)
        if excerpt.labels is not None:
            block(LABELS).view(dtype)[:] = in_rows(excerpt.labels)
        bits, starts = np.packbits(in_rows(excerpt.is_start), axis=1, bitorder="little"), block(STARTS)
        starts[:, -8:] = 0
        starts[:, : bits.shape[1]] = bits
        block(ROW_NUMBERS).view(np.int64)[:, 0] = np.arange(first_row, first_row + rows)[picks]

    def _read(self, reader: TokenReader, group: int, start: int, into: Excerpt, decoder: Decoder) -> None:
        """Read from a place in the stream on, through as many units as it takes."""
        edges, stop, at = self._rows.unit_starts, start + len(into.tokens), start
        while at < stop:
            unit = int(np.searchsorted(edges, at, side="right")) - 1
            if at == edges[unit]:
                into.is_start[at - start] = True
                # What only ends the last row is no label, so its unit need not be opened, or exist.
                if at == stop - 1:
                    return
            end, cursors = min(stop, int(edges[unit + 1])), self._cursors.of(group)
            # A group's last row may end in the next row group, to which its cursors do not apply.
            cursors = cursors if unit == group else np.zeros_like(cursors)
            reading = Reading(decoder, cursors, self._cursors.cache, self._workspace.tally)
            reader.read(unit, at - int(edges[unit]), into.part(at - start, end - start), reading)
            at = end
