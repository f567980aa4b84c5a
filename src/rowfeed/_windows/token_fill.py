"""Fills windows with rows of packed tokens, in the layout that `_kernels/packing.py` reads."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rowfeed._datasets.token_stream import Excerpt, TokenReader
from rowfeed._datasets.tokens import TokenDataset
from rowfeed._errors import DataError
from rowfeed._kernels.packing import LABELS, ROW_NUMBERS, STARTS, TOKENS
from rowfeed._kernels.tables import Array
from rowfeed._runtime.tally import Tally
from rowfeed._runtime.threads import Task
from rowfeed._windows.window import Stretch, Window
from rowfeed._windows.workspaces import Workspace, Workspaces


def window_strides(dataset: TokenDataset) -> list[int]:
    """Each block's bytes per row. A row holds one token more, which is its last shifted label."""
    count, stream = dataset.seq_len + 1, dataset._stream
    tokens = count * stream.dtype.itemsize
    return [tokens, tokens * stream.has_labels, -(-count // 64) * 8, 8]


class TokenFiller:
    """Fills one lane's windows, and keeps a reader for each group that the next window may go on with."""

    def __init__(self, dataset: TokenDataset, workspaces: Workspaces, tally: Tally) -> None:
        self._dataset, self._stream, self._workspaces, self._tally = dataset, dataset._stream, workspaces, tally
        self._strides = window_strides(dataset)
        self._readers: dict[int, TokenReader] = {}
        # Of scratch: a token, its label, and whether it starts a document.
        self._token_bytes = self._stream.dtype.itemsize * (1 + self._stream.has_labels) + 1

    def stages(self, window: Window) -> Iterator[Sequence[Task]]:
        window.allocate(self._strides)
        pieces, shuffles = self._tally.time("shuffle", window.arrange)
        by_group: dict[int, list[Stretch]] = defaultdict(list)
        slot = 0
        for piece, picks in pieces:
            stretch = Stretch(*piece, slot) if picks is None else Stretch.of(piece.group, picks + piece.start, slot)
            window.stretches.append(stretch)
            by_group[piece.group].append(stretch)
            slot += stretch.rows
        for group in self._readers.keys() - by_group.keys():
            self._readers.pop(group).close()
        tasks = [
            partial(self._tally.time, "decode", self._workspaces.run, partial(self._fill_group, window, stretches))
            for stretches in by_group.values()
        ]
        yield [*(partial(self._tally.time, "shuffle", shuffle) for shuffle in shuffles), *tasks]

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def _fill_group(self, window: Window, stretches: list[Stretch], workspace: Workspace) -> None:
        group, starts = stretches[0].group, self._dataset._group_starts
        most = max(1, self._workspaces.scratch_bytes // (self._token_bytes * self._dataset.seq_len))
        # A reader is out of the dict while it is used, so that `close` cannot take it away.
        reader = self._readers.pop(group, None) or self._stream.reader()
        for stretch in (part for whole in stretches for part in whole.split(most)):
            try:
                self._fill(window, stretch, reader, workspace)
            except (DataError, OSError) as error:
                window.failures.append((stretch, error))
                reader.close()
        if starts[group] + stretches[-1].stop < starts[group + 1]:
            self._readers[group] = reader
        else:
            reader.close()

    def _fill(self, window: Window, stretch: Stretch, reader: TokenReader, workspace: Workspace) -> None:
        seq_len, rows = self._dataset.seq_len, stretch.stop - stretch.start
        first_row = int(self._dataset._group_starts[stretch.group]) + stretch.start
        excerpt = self._room(rows * seq_len + 1, workspace)
        self._read(reader, first_row * seq_len, excerpt)
        picks = slice(None) if stretch.picks is None else stretch.picks - stretch.start

        def in_rows(values: Array) -> Array:
            """[rows, seq_len + 1]: each row overlaps the next by one value."""
            return as_strided(values, (rows, seq_len + 1), (seq_len * values.itemsize, values.itemsize))[picks]

        def block(number: int) -> Array:
            stride = self._strides[number]
            start = window.blocks[number] + stretch.slot * stride
            return window.arena.bytes[start : start + stretch.rows * stride].reshape(-1, stride)

        block(TOKENS).view(self._stream.dtype)[:] = in_rows(excerpt.tokens)
        if excerpt.labels is not None:
            block(LABELS).view(self._stream.dtype)[:] = in_rows(excerpt.labels)
        bits, starts = np.packbits(in_rows(excerpt.is_start), axis=1, bitorder="little"), block(STARTS)
        starts[:, -8:] = 0
        starts[:, : bits.shape[1]] = bits
        block(ROW_NUMBERS).view(np.int64)[:, 0] = np.arange(first_row, first_row + rows)[picks]

    def _room(self, count: int, workspace: Workspace) -> Excerpt:
        scratch = workspace.scratch(count * self._token_bytes)[: count * self._token_bytes]
        values, is_start = scratch[:-count].view(self._stream.dtype), scratch[-count:].view(bool)
        is_start[:] = False
        return Excerpt(values[:count], values[count:] if self._stream.has_labels else None, is_start)

    def _read(self, reader: TokenReader, start: int, into: Excerpt) -> None:
        """From a place in the stream on, through as many units as it takes."""
        edges, stop, at = self._dataset._unit_starts, start + len(into.tokens), start
        while at < stop:
            unit = int(np.searchsorted(edges, at, side="right")) - 1
            if at == edges[unit]:
                into.is_start[at - start] = True
                # What only ends the last row is no label, so its unit need not be opened, or exist.
                if at == stop - 1:
                    return
            end = min(stop, int(edges[unit + 1]))
            size = reader.read(unit, at - int(edges[unit]), into.part(at - start, end - start))
            self._tally.add("bytes", "read", size)
            at = end
