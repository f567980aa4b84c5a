"""Fetches ranges of remote files ahead of their use: many at once, in order, within a byte limit.

A reader says which ranges each of its coming steps needs, and gets a ticket for each step. A step
runs when its ticket has arrived, so it waits on no thread. While it runs, every handle on its thread
reads from the ticket, and decoders need to know nothing of this. The ranges are only a forecast:
what a ticket lacks is fetched on the spot.

Pieces start in the order of their tickets. The oldest ticket is served even beyond the limit, since
nothing would be freed without it.
"""

import os
import threading
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol, cast

import numpy as np

from rowfeed._errors import DataError
from rowfeed._runtime.buffers import BufferPool
from rowfeed._runtime.parallel import ordered_map, until
from rowfeed._storage.files import ByteRange, StoredFile
from rowfeed._storage.retries import StoreError

FileRange = tuple[StoredFile, int, int]

_KIB, _MIB = 1 << 10, 1 << 20
_LARGEST_PIECE = 4 * _MIB
_MOST_REQUESTS = 64
# This fills a link of 1 GB/s with round trips of 60 ms. More would only make the first piece later.
_MOST_BYTES_UNDER_WAY = 64 * _MIB
# When this many files in a row are given up, the store is down, and no more time is spent on it.
_FILES_TO_AN_OUTAGE = 2
_GRACE_SECONDS = 0.25


class Fetches(Protocol):
    """What a store that is not local has besides."""

    def fetch(self, file: StoredFile, start: int, buffer: memoryview) -> None: ...


@dataclass(eq=False)
class _Piece:
    """The bytes of one request."""

    file: StoredFile
    start: int
    stop: int
    users: list["Ticket"] = field(default_factory=list)
    outcome: memoryview | Exception | None = None

    @property
    def size(self) -> int:
        return self.stop - self.start


class Ticket:
    """The ranges that one step will read."""

    def __init__(self, fetcher: "Prefetcher") -> None:
        self.arrived: Future[None] = Future()
        self.reads: list[FileRange] = []  # what was read in fact
        self.pieces: dict[StoredFile, list[_Piece]] = defaultdict(list)
        self.pending = 0
        self._fetcher = fetcher
        self._unforeseen: ReadAhead | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        _current.ticket = self
        try:
            with until(self._fetcher.closed):
                yield
        finally:
            _current.ticket = self._unforeseen = None
            self._fetcher.release([self])

    def bytes_at(self, file: StoredFile, offset: int, wanted: int) -> memoryview:
        """At least one byte from `offset` on."""
        pieces = self.pieces.get(file, [])
        at = bisect_right(pieces, offset, key=lambda piece: piece.stop)
        if at < len(pieces) and pieces[at].start <= offset:
            outcome = pieces[at].outcome
            if not isinstance(outcome, memoryview):
                raise _again(outcome)
            return outcome[offset - pieces[at].start :]
        return self._read_ahead(file, offset, wanted, pieces[at].start if at < len(pieces) else file.size)

    def _read_ahead(self, file: StoredFile, offset: int, wanted: int, stop: int) -> memoryview:
        if not self._unforeseen or (self._unforeseen.file, self._unforeseen.stop) != (file, stop):
            self._unforeseen = ReadAhead(file, stop, 256 * _KIB, self._fetcher.step_bytes)
        with self._fetcher.noting_failure(file):
            return self._unforeseen.bytes_at(offset, wanted)


class Prefetcher:
    def __init__(self, limit: int) -> None:
        self.step_bytes = max(limit // 8, 256 * _KIB)  # what a ticket should stay under
        self.peak = 0
        self.closed: Future[None] = Future()
        self._limit, self._piece_bytes = limit * 3 // 4, _piece_bytes(limit)
        self._buffers = BufferPool(limit // 4)
        self._lock, self._process = threading.Lock(), os.getpid()
        self._tickets: dict[Ticket, None] = {}  # not yet released, oldest first
        self._waiting: deque[_Piece] = deque()
        self._held = self._under_way = 0
        self._threads: set[threading.Thread] = set()
        self._failed: dict[StoredFile, Exception] = {}
        self._given_up: list[Exception] = []  # since the last success

    def plan(self, steps: Sequence[Sequence[FileRange]]) -> list[Ticket]:
        """A ticket for each step. These steps share requests, so they should follow each other soon."""
        by_file: dict[StoredFile, list[ByteRange]] = defaultdict(list)
        for file, start, stop in (wanted for step in steps for wanted in step):
            by_file[file].append((start, stop))
        pieces = {
            file: [_Piece(file, *part) for whole in merged(ranges) for part in _parts(*whole, self._piece_bytes)]
            for file, ranges in by_file.items()
        }
        tickets, in_order = [Ticket(self) for _ in steps], list[_Piece]()
        for ticket, step in zip(tickets, steps, strict=True):
            for file, start, stop in sorted(step, key=lambda wanted: wanted[1]):
                first = bisect_right(pieces[file], start, key=lambda piece: piece.stop)
                for piece in pieces[file][first : bisect_left(pieces[file], stop, key=lambda piece: piece.start)]:
                    if ticket not in piece.users[-1:]:
                        in_order += [] if piece.users else [piece]
                        piece.users.append(ticket)
                        ticket.pieces[file].append(piece)
                        ticket.pending += 1
            if not ticket.pending:
                ticket.arrived.set_result(None)
        with self._lock:
            self._tickets.update(dict.fromkeys(tickets))
            self._waiting += in_order
            self._start_requests()
        return tickets

    def release(self, tickets: Iterable[Ticket]) -> None:
        with self._lock:
            for ticket in tickets:
                self._tickets.pop(ticket, None)
                for piece in (piece for pieces in ticket.pieces.values() for piece in pieces):
                    piece.users.remove(ticket)
                    self._free_if_unused(piece)
                ticket.pieces.clear()
            self._start_requests()

    def close(self) -> None:
        """Drop what has not started. A request that stalls is left to its timeout."""
        if self._process != os.getpid() or self.closed.done():
            return
        self.closed.set_result(None)
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in self._threads.copy() - {threading.current_thread()}:
            if thread.is_alive():
                thread.join(max(0.0, deadline - time.monotonic()))
        self._buffers.close()

    @contextmanager
    def noting_failure(self, file: StoredFile) -> Iterator[None]:
        """Spares a file that has failed, or a store that is down, another deadline."""
        if file in self._failed or len(self._given_up) >= _FILES_TO_AN_OUTAGE:
            raise _again(self._failed.get(file) or self._given_up[-1])
        try:
            yield
        except DataError as error:
            if self._failed.setdefault(file, error) is error and isinstance(error, StoreError):
                self._given_up.append(error)
            raise
        if len(self._given_up) < _FILES_TO_AN_OUTAGE:
            self._given_up.clear()

    def _start_requests(self) -> None:
        while len(self._threads) < _MOST_REQUESTS and (piece := self._admit()):
            thread = threading.Thread(target=self._work, args=(piece,), name="rowfeed-fetch", daemon=True)
            self._threads.add(thread)
            thread.start()

    def _admit(self) -> _Piece | None:
        while self._waiting and not self._waiting[0].users:
            self._waiting.popleft()
        if not self._waiting or self.closed.done() or self._under_way >= _MOST_BYTES_UNDER_WAY:
            return None
        piece = self._waiting[0]
        if self._held + piece.size > self._limit and piece.users[0] is not next(iter(self._tickets)):
            return None
        self._held, self._under_way = self._held + piece.size, self._under_way + piece.size
        self.peak = max(self.peak, self._held + self._buffers.idle_bytes)
        return self._waiting.popleft()

    def _work(self, piece: _Piece | None) -> None:
        while piece:
            outcome = self._fetch(piece)
            with self._lock:
                piece.outcome, self._under_way = outcome, self._under_way - piece.size
                del outcome
                for ticket in piece.users:
                    ticket.pending -= 1
                complete = [ticket for ticket in piece.users if not ticket.pending]
                self._free_if_unused(piece)
                if not (piece := self._admit()):
                    self._threads.remove(threading.current_thread())
                self._start_requests()
            for ticket in complete:
                ticket.arrived.set_result(None)

    def _fetch(self, piece: _Piece) -> memoryview | Exception:
        try:
            with until(self.closed), self.noting_failure(piece.file):
                buffer = self._buffers.lend(piece.size, np.dtype(np.uint8))[0].data
                _fetch(piece.file, piece.start, buffer)
        except Exception as error:
            return error
        return buffer

    def _free_if_unused(self, piece: _Piece) -> None:
        if not piece.users and piece.outcome is not None:
            piece.outcome, self._held = None, self._held - piece.size


class ReadAhead:
    """Reads up to `stop` on demand, in requests that grow from `first` to `most` bytes."""

    def __init__(self, file: StoredFile, stop: int, first: int, most: int) -> None:
        self.file, self.stop = file, stop
        self._ahead, self._most = min(first, most), most
        self._start, self._data = 0, memoryview(b"")

    def bytes_at(self, offset: int, wanted: int) -> memoryview:
        if not 0 <= offset - self._start < len(self._data):
            self._data = memoryview(b"")
            data = memoryview(bytearray(min(max(wanted, self._ahead), self.stop - offset)))
            parts = _parts(0, len(data), _LARGEST_PIECE)
            list(ordered_map(lambda part: _fetch(self.file, offset + part[0], data[part[0] : part[1]]), parts))
            self._start, self._data, self._ahead = offset, data, min(2 * self._ahead, self._most)
        return self._data[offset - self._start :]


class RemoteHandle:
    descriptor: int | None = None

    def __init__(self, file: StoredFile, expected: Sequence[ByteRange]) -> None:
        self._file, self._expected = file, expected
        self._ranges: list[tuple[int, ReadAhead]] | None = None

    def read_into(self, buffer: memoryview, offset: int) -> int:
        size, done, ticket = max(0, min(len(buffer), self._file.size - offset)), 0, _current.ticket
        if ticket:
            ticket.reads.append((self._file, offset, offset + size))
        while done < size:
            at, wanted = offset + done, size - done
            data = (ticket.bytes_at(self._file, at, wanted) if ticket else self._bytes_at(at, wanted))[:wanted]
            buffer[done : done + len(data)] = data
            done += len(data)
        return size

    def close(self) -> None:
        self._ranges = None

    def _bytes_at(self, offset: int, wanted: int) -> memoryview:
        if self._ranges is None:
            self._ranges = [
                (start, ReadAhead(self._file, min(stop, self._file.size), _LARGEST_PIECE, 4 * _LARGEST_PIECE))
                for start, stop in merged(self._expected)
            ]
        reader = next((reader for start, reader in self._ranges if start <= offset < reader.stop), None)
        return (reader or ReadAhead(self._file, self._file.size, 0, 0)).bytes_at(offset, wanted)


class _Current(threading.local):
    ticket: Ticket | None = None


_current = _Current()


def merged(ranges: Iterable[ByteRange]) -> list[ByteRange]:
    """In order, and joined across gaps that cost less than a request does."""
    result: list[ByteRange] = []
    for start, stop in sorted(ranges):
        if result and start - result[-1][1] <= min(max(8 * _KIB, (stop - start) // 4), _MIB):
            result[-1] = result[-1][0], max(result[-1][1], stop)
        elif start < stop:
            result.append((start, stop))
    return result


def _piece_bytes(limit: int) -> int:
    """A power of two, as the buffers are."""
    return min(max(1 << (limit // 16).bit_length() >> 1, 32 * _KIB), _LARGEST_PIECE)


def _parts(start: int, stop: int, size: int) -> list[ByteRange]:
    return [(at, min(at + size, stop)) for at in range(start, stop, size)]


def _fetch(file: StoredFile, start: int, buffer: memoryview) -> None:
    cast(Fetches, file.store).fetch(file, start, buffer)


def _again(error: Exception | None) -> Exception:
    """A copy, since an exception that is raised again and again gathers every traceback."""
    assert error
    return type(error)(*error.args) if isinstance(error, DataError) else error
