"""Splits a window's row ranges into decode tasks, and groups those into calls of the direct decoder.

A task is one range in one block. All tasks of a window are made at once, as a table, since Python that
runs between two kernels finds the caches cold. The tasks of one row group and block share their chunks'
cursors, so they run one after the other. All others may run side by side.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from rowfeed._columns.fields import Block
from rowfeed._engine.window import RowRange, Window
from rowfeed._kernels.bands import transposer
from rowfeed._kernels.decoder import TASK
from rowfeed._kernels.tables import Array, address_of
from rowfeed._parquet.direct import column_stride
from rowfeed._parquet.index import Index

# Of decoded values, for one call. A thread that decodes makes no batches meanwhile.
_MOST_CALL_BYTES, _LEAST_CALL_BYTES = 24 << 20, 1 << 20
_CALLS_PER_THREAD = 3
# Opening a chunk takes about as long as decoding this many bytes.
_CHUNK_BYTES = 2048
_FILES_PER_CALL = 16


class TaskPlanner:
    """Makes the tasks for any window of one source. `row_bytes` has what a row takes in each block."""

    def __init__(self, index: Index, blocks: Sequence[Block], row_bytes: Sequence[float]) -> None:
        self._index, self._blocks, self._row_bytes = index, blocks, np.array(row_bytes)
        # All of these are [blocks].
        self._is_list = np.array([block.is_list for block in blocks], bool)
        self._strides = np.array([(block.stride, block.marks_stride) for block in blocks]).reshape(-1, 2).T
        self._widths = np.array([block.width for block in blocks])
        self._template: Array | None = None
        self.scratch_row_bytes = int((self._strides.sum(axis=0) * ~self._is_list).max(initial=0))

    def tasks(self, window: Window, ranges: Sequence[RowRange], cursors: Array) -> tuple[Array, Array, Array]:
        """Return the tasks in running order, and for each the number of its range and that of its chain.

        `cursors` has the address of each range's cursors, which is the same for ranges of one row group.
        """
        numbers = [(*each[:4], 0 if each.picks is None else address_of(each.picks), each.rows) for each in ranges]
        groups, starts, stops, slots, picks, rows = np.array(numbers).T[..., None]
        tasks = np.tile(self._templates().view(np.int64), (len(ranges), 1)).view(TASK)  # [ranges, blocks]
        tasks["group"], tasks["first_row"], tasks["stop_row"] = groups, starts, stops
        tasks["picks"], tasks["pick_count"], tasks["cursors"] = picks, rows, cursors[:, None]
        tasks["schema"], tasks["rows"] = self._index.schema[groups], self._index.rows[groups]
        tasks["file"] = np.unique(self._index.file[groups], return_inverse=True)[1].reshape(groups.shape)
        places = window.arena.address + window.blocks.reshape(-1, 2).T[:, None] + self._strides[:, None] * slots
        tasks["spans"], tasks["band"], tasks["marks_band"] = places[0] * self._is_list, places[0], places[1]
        tasks["stride"] = column_stride((stops - starts) * self._widths) * ~self._is_list
        tasks["marks_stride"] = column_stride(stops - starts) * (self._strides[1] > 0)
        chains = (cursors[:, None] * len(self._blocks) + np.arange(len(self._blocks))).ravel()
        order = np.argsort(chains, kind="stable")
        flat = tasks.view(np.int64).reshape(len(order), -1).take(order, axis=0).view(TASK).ravel()
        return flat, order, chains[order]

    def calls(
        self, tasks: Array, order: Array, chains: Array, threads: int, fetched: Array | float
    ) -> list[list[slice]]:
        """Cut the tasks into calls, in lists whose calls must follow each other.

        `fetched` is the share of one ticket's bytes that each task needs, if its file is remote.
        """
        sizes = (tasks["stop_row"] - tasks["first_row"]) * self._row_bytes[order % len(self._blocks)]
        sizes += tasks["fields"] * _CHUNK_BYTES
        most = min(max(sizes.sum() / (_CALLS_PER_THREAD * threads), _LEAST_CALL_BYTES), _MOST_CALL_BYTES)
        shares = np.maximum(sizes / most, fetched)
        shares[1:] += (tasks["file"][1:] != tasks["file"][:-1]) / _FILES_PER_CALL
        before = np.cumsum(shares) - shares
        firsts = np.flatnonzero(np.diff(chains, prepend=-1))
        firsts = firsts[np.diff(before[firsts] // 1, prepend=-1) > 0]
        lists = []
        for start, stop in pairwise([*firsts.tolist(), len(tasks)]):
            cuts = []
            if before[stop - 1] - before[start] >= 1:
                cuts = (np.flatnonzero(np.diff((before[start:stop] - before[start]) // 1)) + start + 1).tolist()
            lists.append([slice(*edges) for edges in pairwise([start, *cuts, stop])])
        return lists

    def _templates(self) -> Array:
        # Not before the first window, since this may compile.
        if self._template is None:
            template = np.zeros(len(self._blocks), TASK)
            for task, block in zip(template, self._blocks, strict=True):
                task["first_field"], task["fields"] = block.first_field, len(block.fields)
                task["transpose"] = 0 if block.is_list else transposer(block.width).address
                task["transpose_marks"] = transposer(1).address if block.marks_stride else 0
            self._template = template
        return self._template
