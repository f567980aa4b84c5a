"""Drives the direct decoder on one thread: it owns the thread's buffers, and words what goes wrong."""

import functools
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rowfeed._errors import DataError
from rowfeed._kernels import decoder as tables
from rowfeed._kernels.bands import STAGE_BYTES
from rowfeed._kernels.chunks import run_tasks
from rowfeed._kernels.memory import SLACK
from rowfeed._kernels.pages import HEADER_FIELDS
from rowfeed._kernels.tables import Array, Damaged, Unsupported, address_of
from rowfeed._kernels.values import UnexpectedNull
from rowfeed._parquet import codecs
from rowfeed._parquet.leaves import DirectLeaves
from rowfeed._runtime.arena import Arena
from rowfeed._runtime.pages import reserve
from rowfeed._runtime.turns import own_flag
from rowfeed._storage.files import Handle

UNEXPECTED_NULL = "it holds a null, although the footer says that it has none. Give the column fill= or mask=."

_IDENTITY = np.arange(256 + SLACK).astype(np.uint8)
_PAGE_BUFFERS = (tables.RAW, tables.PAGE, tables.DICTIONARY)


class _Running(threading.local):
    """What the callbacks of this thread's kernel act on."""

    decoder: "Decoder | None" = None
    handles: Mapping[int, Handle] = {}


_running = _Running()


class Undecoded(NamedTuple):
    """A chunk of a task that the direct decoder left. A `DataError` is final; any other reason leaves it to PyArrow."""

    task: int
    field: int
    reason: DataError | str | None  # None if its file is not open


class Decoder:
    """One thread's buffers, which grow to the largest page that it meets."""

    def __init__(self) -> None:
        self._buffers = [reserve(0)] * tables.BUFFERS
        self._places = np.zeros((tables.BUFFERS, 2), np.int64)
        self._states = np.zeros(1, tables.DECODER)
        self._state = state = self._states[0]
        state["buffers"], state["grow"] = address_of(self._places), _grower()
        state["identity"], state["crc32"] = address_of(_IDENTITY), codecs.crc32()
        self._found = np.empty(HEADER_FIELDS, np.int64)
        self.held = 0
        # The size of the largest page so far, with its row group and field.
        self.largest_page = (0, 0, 0)

    def run(
        self, tasks: Array, leaves: DirectLeaves, handles: Mapping[int, Handle], window: Arena | None, cache: Arena
    ) -> Iterator[Undecoded]:
        """Run the tasks, which name files by their keys in `handles`. Raises `Full` if the window is.

        The caller may put the scalars of a chunk that is yielded into `column` and `marks`.
        """
        files, state = np.zeros((int(tasks["file"].max()) + 1, 2), np.int64), self._state
        for file, handle in handles.items():
            pread, descriptor = _pread(), handle.descriptor
            files[file] = (pread, descriptor) if pread and descriptor is not None else (_reader(), file)
        state["task"], state["field"], state["read"] = 0, 0, 0
        state["window"], state["cache"] = window.address if window else 0, cache.address
        described = leaves.leaves, leaves.chunks, leaves.possible, leaves.codecs()
        arguments = self._states, tasks, *described, files, self._found, leaves.uses_heap or None
        while True:
            reason = self._go_on(arguments, handles)
            if (task := int(state["task"])) == len(tasks):
                return
            group, field = int(state["group"]), int(state["first_field"] + state["field"])
            yield Undecoded(
                task, field, reason or (None if leaves.possible[group, field] else leaves.refusal(group, field))
            )
            state["field"] += 1

    def column(self, task: Any, place: int, dtype: Any) -> Array:
        """Return the scalars that a task has decoded for its field number `place`."""
        start, rows = STAGE_BYTES + place * task["stride"], task["stop_row"] - task["first_row"]
        return np.frombuffer(self._buffers[tables.COLUMNS].data, dtype, rows, start)

    def marks(self, task: Any, place: int) -> Array:
        start = STAGE_BYTES + task["fields"] * task["stride"] + place * task["marks_stride"]
        return self._buffers[tables.COLUMNS][start : start + task["stop_row"] - task["first_row"]]

    def spare(self, size: int) -> Array:
        """Return `size` bytes that the decoder itself leaves alone."""
        if len(self._buffers[tables.SPARE]) < size + SLACK:
            self.grow(tables.SPARE, size + SLACK)
        return self._buffers[tables.SPARE][:size]

    def take_bytes_read(self) -> int:
        count, self._state["bytes_read"] = int(self._state["bytes_read"]), 0
        return count

    def grow(self, which: int, size: int) -> int:
        state = self._state
        if which in _PAGE_BUFFERS:
            self.largest_page = max(
                self.largest_page, (size, int(state["group"]), int(state["first_field"] + state["field"]))
            )
        self.held -= len(self._buffers[which])
        self._buffers[which] = reserve(0)
        self._places[which] = 0
        self._buffers[which] = grown = reserve(max(size + min(size // 4, 1 << 20), 4096))
        self._places[which] = address_of(grown), len(grown)
        self.held += len(grown)
        return 0

    def _go_on(self, arguments: tuple[Any, ...], handles: Mapping[int, Handle]) -> DataError | str | None:
        _running.decoder, _running.handles = self, handles
        problem: Exception | None = None
        try:
            run_tasks(*arguments, own_flag())  # type: ignore[call-arg]
        except (Damaged, Unsupported, UnexpectedNull, tables.Unreadable) as error:
            problem = error.with_traceback(None)
        finally:
            _running.decoder, _running.handles = None, {}
            cause = codecs.take_callback_error()
        if cause and (isinstance(cause, MemoryError) or not isinstance(cause, Exception)):
            raise cause
        if isinstance(problem, Damaged):
            return DataError(f"its pages are damaged: {problem}. Restore the file, or leave it out.")
        if isinstance(problem, UnexpectedNull):
            return DataError(UNEXPECTED_NULL)
        if isinstance(problem, tables.Unreadable):
            return DataError(f"it cannot be read: {cause or 'the file has shrunk, or its disk has failed.'}")
        return str(problem) if problem else None


def column_stride(size: Any) -> Any:
    """Return the distance between columns of `size` bytes. An odd number of cache lines spares the cache's sets."""
    return ((size + 63) // 64 | 1) * 64


def one_task(leaves: DirectLeaves, group: int, start: int, stop: int, cursors: Array) -> Array:
    """Return a table of one task, for these rows of all the leaves in file 0. It has no place in a window yet."""
    tasks, index = np.zeros(1, tables.TASK), leaves.index
    task = tasks[0]
    task["group"], task["schema"], task["rows"] = group, index.schema[group], index.rows[group]
    task["first_row"], task["stop_row"] = start, stop
    task["cursors"], task["fields"] = address_of(cursors), len(cursors)
    return tasks


@functools.cache
def _pread() -> int | None:
    return codecs.exported(None, "pread") if sys.maxsize > 1 << 32 else None


@functools.cache
def _reader() -> int:
    return codecs.callback(lambda file, to, size, at: _running.handles[file].read_into(codecs.bytes_at(to, size), at))


@functools.cache
def _grower() -> int:
    return codecs.callback(lambda which, size, *_: _running.decoder.grow(which, size) if _running.decoder else -1)
