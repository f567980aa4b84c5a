"""Fills a window's ordinary blocks with almost no Python.

Python that runs between two kernels finds the caches cold, and takes several times as long as in a
loop. So here all jobs of a window are made at once, and a task is one native call. That takes local
files, all of a stretch's rows, and chunks that the direct decoder knows. A task that meets any
trouble is done again by `BundleDecoder`, which knows every case and words the errors.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from rowfeed._errors import DataError
from rowfeed._kernels.tables import Array, address_of
from rowfeed._parquet.direct import connect, is_native, joined, note_bookmarks
from rowfeed._parquet.index import Index
from rowfeed._runtime.tally import Tally
from rowfeed._storage.files import Handle
from rowfeed._windows.bands import lay_out_bands
from rowfeed._windows.bundles import BundleDecoder, place_lists
from rowfeed._windows.dealing import Bundle, deal, heap_size
from rowfeed._windows.fields import LIST, SCALAR, Block
from rowfeed._windows.window import Window
from rowfeed._windows.workspaces import Workspace, Workspaces

# Over all lanes, sources and loaders of a process.
_MOST_OPEN_FILES = 128
_open_files: dict[int, int] = {}
# Of decoded values. A thread that decodes makes no batches meanwhile.
_MOST_TASK_BYTES = 24 << 20
_TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class _Unit:
    block: Block
    bundle: Bundle
    jobs: Array
    scratch_bytes: int  # 0 where the jobs write straight to the window
    size: int


class Express:
    """For one window. Its files stay open until `close`."""

    def __init__(
        self, window: Window, index: Index, decoder: BundleDecoder, workspaces: Workspaces, tally: Tally
    ) -> None:
        self._window, self._index, self._decoder = window, index, decoder
        self._workspaces, self._tally = workspaces, tally
        self._groups = [stretch.group for stretch in window.stretches]
        self._opened, self._moves = ExitStack(), list[Array]()
        self._done: list[tuple[list[_Unit], Array]] = []
        self._handles = self._open() if all(stretch.picks is None for stretch in window.stretches) else {}

    def takes(self, block: Block) -> bool:
        if not self._handles or not block.direct.possible[self._groups].all():
            return False
        # A list's later stretch starts where the one before it stopped, which is not known yet.
        return block.form == SCALAR or (block.form == LIST and len(set(self._groups)) == len(self._groups))

    def tasks(self, blocks: Sequence[Block]) -> list[Callable[[Workspace], None]]:
        units = [unit for block in blocks for unit in self._units(block)]
        share = sum(unit.size for unit in units) / (_TASKS_PER_THREAD * max(self._workspaces.threads, 1))
        tasks: list[list[_Unit]] = []
        load = 0
        for unit in sorted(units, key=lambda unit: (unit.block.form, unit.bundle[0].slot)):
            load += unit.size
            if not tasks or load > min(share, _MOST_TASK_BYTES) or tasks[-1][0].block.form != unit.block.form:
                tasks.append([])
                load = unit.size
            tasks[-1].append(unit)
        return [partial(self._run, task, joined([unit.jobs for unit in task])) for task in tasks]

    def finish(self) -> None:
        """When all tasks have ended."""
        stretches: dict[Block, int] = {}
        for units, _ in self._done:
            for unit in units:
                stretches[unit.block] = stretches.get(unit.block, 0) + len(unit.jobs)
        for block, count in stretches.items():
            for field in block.fields:
                self._tally.add("decoder", (field.name, None), count)
        if self._done:
            note_bookmarks(joined([jobs for _, jobs in self._done]), self._decoder.bookmarks)

    def close(self) -> None:
        self._opened.close()

    def _open(self) -> dict[int, Handle]:
        files = {number: self._index.files[number] for number in self._index.file[self._groups].tolist()}
        if len(files) + sum(list(_open_files.values())) > _MOST_OPEN_FILES:
            return {}
        _open_files[id(self)] = len(files)
        self._opened.callback(_open_files.pop, id(self))
        try:
            handles = {at: self._opened.enter_context(closing(file.store.open(file))) for at, file in files.items()}
        except (OSError, DataError):
            return {}
        return handles if all(map(is_native, handles.values())) else {}

    def _units(self, block: Block) -> list[_Unit]:
        window = self._window
        if block.form == SCALAR:
            dealt = deal(self._index, block, window.stretches, self._workspaces.scratch_bytes)
            bundles = [bundle for task in dealt for bundle in task]
        else:
            bundles = [[stretch] for stretch in window.stretches]
        jobs = self._decoder.jobs(block, [stretch for bundle in bundles for stretch in bundle])
        connect(jobs, self._handles)
        edges, scratch_bytes = np.cumsum([0, *map(len, bundles)]), 0
        if block.form == SCALAR:
            moves, scratch_bytes = lay_out_bands(window, block, bundles, jobs)
            self._moves.append(moves)
            last = jobs[:, -1]
            last["moves"][edges[1:] - 1] = address_of(moves) + np.arange(len(bundles)) * moves.strides[0]
            last["move_count"][edges[1:] - 1] = moves.shape[1]
            sizes = [rows * block.stride for rows in moves["rows"][:, 0].tolist()]
        else:
            sizes = [heap_size(self._index, block, stretch) for stretch in window.stretches]
            place_lists(window, block, window.stretches, sizes, jobs)
        return [
            _Unit(block, bundle, jobs[start:stop], scratch_bytes, size)
            for bundle, start, stop, size in zip(bundles, edges.tolist(), edges[1:].tolist(), sizes, strict=False)
        ]

    def _run(self, units: list[_Unit], jobs: Array, workspace: Workspace) -> None:
        scratch_bytes = max([unit.scratch_bytes for unit in units])
        target = workspace.scratch(scratch_bytes) if scratch_bytes else self._window.arena.bytes
        if workspace.decoder.run_all(jobs, target):
            self._done.append((units, jobs))
            self._tally.add("bytes", "read", workspace.decoder.take_bytes_read())
        else:
            for unit in units:
                self._decoder.fill(self._window, unit.block, [unit.bundle], workspace)
