"""Fills windows with rows of packed tokens, in the layout that `_kernels/packing.py` reads."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from rowfeed._datasets.token_packing import Bundle
from rowfeed._datasets.token_rows import PackedRows
from rowfeed._datasets.token_stream import Excerpt, Reading, TokenReader
from rowfeed._engine.cursors import Cursors
from rowfeed._engine.window import RowRange, Window
from rowfeed._engine.workspace import Workspace
from rowfeed._errors import DataError
from rowfeed._kernels.packing import clear_rows, copy_passages
from rowfeed._kernels.tables import Array, address_of
from rowfeed._parquet.direct import Decoder
from rowfeed._runtime.threads import Task


class TokenFiller:
    """Fills one lane's windows, and keeps a reader for each group that the next window may go on with."""

    def __init__(self, rows: PackedRows, strides: Sequence[int], workspace: Workspace, cache_bytes: int) -> None:
        self._rows, self._stream, self._strides, self._workspace = rows, rows.stream, np.array(strides), workspace
        self._readers: dict[int, TokenReader] = {}
        self._cursors = Cursors(self._stream.fields, cache_bytes)
        # Of scratch: a token, its label, and whether it starts a document. The decoder needs as much again.
        self._token_bytes = self._stream.dtype.itemsize * (1 + self._stream.has_labels) + 1
        self._most_tokens = max(workspace.scratch_bytes // (2 * self._token_bytes), rows.seq_len + 1)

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
        # A reader is out of the dict while it is used, so that `close` cannot take it away.
        reader = self._readers.pop(group, None) or self._stream.reader(self._workspace.cursors)
        with self._workspace.decoder() as decoder:
            read = partial(self._read, reader, decoder, group)
            for bundle, slots in (found for each in ranges for found in self._bundles(each)):
                try:
                    self._fill(window, bundle, slots, read)
                except (DataError, OSError) as error:
                    held = slots[slots >= 0]
                    window.failures.append((RowRange(group, 0, len(held), int(held[0])), error))
                    reader.close()
        if starts[group] + ranges[-1].stop < starts[group + 1]:
            self._readers[group] = reader
        else:
            reader.close()

    def _bundles(self, rows: RowRange) -> Iterator[tuple[Bundle, Array]]:
        """Yield the bundles that have some of these rows, with a slot for each of their own rows, or -1."""
        first = int(self._rows.group_starts[rows.group])
        wanted = first + (np.arange(rows.start, rows.stop) if rows.picks is None else rows.picks)
        for bundle in self._rows.packing.bundles(first + rows.start, first + rows.stop, self._most_tokens - 1):
            low, high = np.searchsorted(wanted, [bundle.first_row, bundle.stop_row]).tolist()
            if low < high:
                slots = np.full(bundle.stop_row - bundle.first_row, -1, np.int64)
                slots[wanted[low:high] - bundle.first_row] = np.arange(rows.slot + low, rows.slot + high)
                yield bundle, slots

    def _fill(self, window: Window, bundle: Bundle, slots: Array, read: Callable[[Bundle, int], Excerpt]) -> None:
        firsts = range(bundle.first_token, bundle.stop_token + 1, self._most_tokens)
        # Whole packing needs all lengths first, so it reads a bundle twice if that does not fit the scratch.
        excerpt_from = lru_cache(1)(partial(read, bundle))
        starts = (np.flatnonzero(excerpt_from(first).is_start) + first for first in firsts)
        packing, (address, blocks, _) = self._rows.packing, window.addresses
        passages = packing.passages(bundle, starts)
        clear_rows(slots, bundle.first_row, address, blocks, self._strides)
        for first in firsts:
            tokens, labels, is_start = excerpt_from(first)
            addresses = address_of(tokens), 0 if labels is None else address_of(labels), address_of(is_start)
            target = address, blocks, self._strides, self._rows.seq_len
            copy_passages(passages, slots, (first, len(tokens), *addresses), *target, packing.keeps_whole)

    def _read(self, reader: TokenReader, decoder: Decoder, group: int, bundle: Bundle, start: int) -> Excerpt:
        """Read as much of a bundle as the scratch holds, from `start` on. One token follows the bundle's own."""
        count = min(self._most_tokens, bundle.stop_token + 1 - start)
        scratch = decoder.spare(count * self._token_bytes)
        values, is_start = scratch[:-count].view(self._stream.dtype), scratch[-count:].view(bool)
        is_start[:] = False
        into = Excerpt(values[:count], values[count:] if self._stream.has_labels else None, is_start)
        edges, stop, at = self._rows.unit_starts, start + count, start
        while at < stop:
            unit = int(np.searchsorted(edges, at, side="right")) - 1
            if at == edges[unit]:
                is_start[at - start] = True
                # What only ends the last row is no label, so its unit need not be opened, or exist.
                if at == bundle.stop_token:
                    break
            end, cursors = min(stop, int(edges[unit + 1])), self._cursors.of(group)
            # A group's last row may end in the next row group, to which its cursors do not apply.
            cursors = cursors if unit == group else np.zeros_like(cursors)
            reading = Reading(decoder, cursors, self._cursors.cache, self._workspace.tally)
            reader.read(unit, at - int(edges[unit]), into.part(at - start, end - start), reading)
            at = end
        return into
