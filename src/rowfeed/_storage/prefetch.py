"""Fetches ranges of remote files ahead of their use: many at once, in order, within a byte limit.

A reader says which ranges each of its coming reads needs, and gets a ticket for each read. A read
runs when its ticket has arrived, so it waits on no thread. While it runs, every handle on its thread
reads from the ticket, and decoders need to know nothing of this. The ranges are only a forecast:
what a ticket lacks is fetched on the spot.

Requests start in the order of their tickets. The oldest ticket is served even beyond the limit, since
nothing would be freed without it.
"""

import os
import threading
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol, cast

from rowfeed._core import BufferPool
from rowfeed._errors import DataError
from rowfeed._runtime.parallel import join_briefly, ordered_map, until
from rowfeed._storage.files import ByteRange, StoredFile
from rowfeed._storage.retries import StoreError

FileRange = tuple[StoredFile, int, int]

_KIB, _MIB = 1 << 10, 1 << 20
_LARGEST_REQUEST = 4 * _MIB
_MOST_REQUESTS = 64
# This fills a link of 1 GB/s with round trips of 60 ms. More would only make the first request later.
_MOST_BYTES_UNDER_WAY = 64 * _MIB
# When this many files in a row are given up, the store is down, and no more time is spent on it.
_FILES_TO_AN_OUTAGE = 2


class Fetches(Protocol):
    """The method that a remote store has besides those of any store."""

    def fetch(self, file: StoredFile, start: int, buffer: memoryview) -> None: ...


@dataclass(eq=False)
class _Request:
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
    """The ranges that one read will need."""

    def __init__(self, fetcher: "Prefetcher") -> None:
        self.arrived: Future[None] = Future()
        self.reads: list[FileRange] = []  # what was read in fact
        self.requests: dict[StoredFile, list[_Request]] = defaultdict(list)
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
        """Return at least one byte from `offset` on."""
        requests = self.requests.get(file, [])
        at = bisect_right(requests, offset, key=lambda request: request.stop)
        if at < len(requests) and requests[at].start <= offset:
            outcome = requests[at].outcome
            if not isinstance(outcome, memoryview):
                raise _again(outcome)
            return outcome[offset - requests[at].start :]
        return self._read_ahead(file, offset, wanted, requests[at].start if at < len(requests) else file.size)

    def _read_ahead(self, file: StoredFile, offset: int, wanted: int, stop: int) -> memoryview:
        if not self._unforeseen or (self._unforeseen.file, self._unforeseen.stop) != (file, stop):
            self._unforeseen = ReadAhead(file, stop, 256 * _KIB, self._fetcher.ticket_bytes)
        with self._fetcher.noting_failure(file):
            return self._unforeseen.bytes_at(offset, wanted)


class Prefetcher:
    def __init__(self, limit: int) -> None:
        self.ticket_bytes = max(limit // 8, 256 * _KIB)  # what a ticket should stay under
        self.peak = 0
        self.closed: Future[None] = Future()
        self._limit, self._request_bytes = limit * 3 // 4, _request_bytes(limit)
        self._buffers = BufferPool(limit // 4)
        self._lock, self._process = threading.Lock(), os.getpid()
        self._tickets: dict[Ticket, None] = {}  # not yet released, oldest first
        self._waiting: deque[_Request] = deque()
        self._held = self._under_way = 0
        self._threads: set[threading.Thread] = set()
        self._failed: dict[StoredFile, Exception] = {}
        self._given_up: list[Exception] = []  # since the last success

    def plan(self, reads: Sequence[Sequence[FileRange]]) -> list[Ticket]:
        """Return a ticket for each read. These reads share requests, so they should follow each other soon."""
        by_file: dict[StoredFile, list[ByteRange]] = defaultdict(list)
        for file, start, stop in (wanted for read in reads for wanted in read):
            by_file[file].append((start, stop))
        requests = {
            file: [_Request(file, *part) for whole in merged(ranges) for part in _parts(*whole, self._request_bytes)]
            for file, ranges in by_file.items()
        }
        tickets, in_order = [Ticket(self) for _ in reads], list[_Request]()
        for ticket, read in zip(tickets, reads, strict=True):
            for file, start, stop in sorted(read, key=lambda wanted: wanted[1]):
                first = bisect_right(requests[file], start, key=lambda request: request.stop)
                for request in requests[file][
                    first : bisect_left(requests[file], stop, key=lambda request: request.start)
                ]:
                    if ticket not in request.users[-1:]:
                        in_order += [] if request.users else [request]
                        request.users.append(ticket)
                        ticket.requests[file].append(request)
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
                for request in (request for requests in ticket.requests.values() for request in requests):
                    request.users.remove(ticket)
                    self._free_if_unused(request)
                ticket.requests.clear()
            self._start_requests()

    def close(self) -> None:
        """Drop what has not started. A request that stalls is left to its timeout."""
        if self._process != os.getpid() or self.closed.done():
            return
        self.closed.set_result(None)
        join_briefly(self._threads.copy())
        # Tickets and their requests refer to each other, and would hold their bytes until the next collection.
        for ticket in self._tickets.copy():
            ticket.requests = {}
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
        while len(self._threads) < _MOST_REQUESTS and (request := self._admit()):
            thread = threading.Thread(target=self._work, args=(request,), name="rowfeed-fetch", daemon=True)
            self._threads.add(thread)
            thread.start()

    def _admit(self) -> _Request | None:
        while self._waiting and not self._waiting[0].users:
            self._waiting.popleft()
        if not self._waiting or self.closed.done() or self._under_way >= _MOST_BYTES_UNDER_WAY:
            return None
        request = self._waiting[0]
        if self._held + request.size > self._limit and request.users[0] is not next(iter(self._tickets)):
            return None
        self._held, self._under_way = self._held + request.size, self._under_way + request.size
        self.peak = max(self.peak, self._held + self._buffers.idle_bytes)
        return self._waiting.popleft()

    def _work(self, request: _Request | None) -> None:
        while request:
            outcome = self._fetch(request)
            with self._lock:
                request.outcome, self._under_way = outcome, self._under_way - request.size
                del outcome
                for ticket in request.users:
                    ticket.pending -= 1
                complete = [ticket for ticket in request.users if not ticket.pending]
                self._free_if_unused(request)
                if not (request := self._admit()):
                    self._threads.remove(threading.current_thread())
                self._start_requests()
            for ticket in complete:
                ticket.arrived.set_result(None)

    def _fetch(self, request: _Request) -> memoryview | Exception:
        try:
            with until(self.closed), self.noting_failure(request.file):
                buffer = self._buffers.lend(request.size)
                _fetch(request.file, request.start, buffer)
        except Exception as error:
            return error
        return buffer

    def _free_if_unused(self, request: _Request) -> None:
        if not request.users and request.outcome is not None:
            request.outcome, self._held = None, self._held - request.size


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
            parts = _parts(0, len(data), _LARGEST_REQUEST)
            list(ordered_map(lambda part: _fetch(self.file, offset + part[0], data[part[0] : part[1]]), parts))
            self._start, self._data, self._ahead = offset, data, min(2 * self._ahead, self._most)
        return self._data[offset - self._start :]


class RemoteHandle:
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
                (start, ReadAhead(self._file, min(stop, self._file.size), _LARGEST_REQUEST, 4 * _LARGEST_REQUEST))
                for start, stop in merged(self._expected)
            ]
        reader = next((reader for start, reader in self._ranges if start <= offset < reader.stop), None)
        return (reader or ReadAhead(self._file, self._file.size, 0, 0)).bytes_at(offset, wanted)


class _Current(threading.local):
    ticket: Ticket | None = None


_current = _Current()


def merged(ranges: Iterable[ByteRange]) -> list[ByteRange]:
    """Sort the ranges, and join them across gaps that cost less than a request does."""
    result: list[ByteRange] = []
    for start, stop in sorted(ranges):
        if result and start - result[-1][1] <= min(max(8 * _KIB, (stop - start) // 4), _MIB):
            result[-1] = result[-1][0], max(result[-1][1], stop)
        elif start < stop:
            result.append((start, stop))
    return result


def _request_bytes(limit: int) -> int:
    """Return a power of two, as the buffers are."""
    return min(max(1 << (limit // 16).bit_length() >> 1, 32 * _KIB), _LARGEST_REQUEST)


def _parts(start: int, stop: int, size: int) -> list[ByteRange]:
    return [(at, min(at + size, stop)) for at in range(start, stop, size)]


def _fetch(file: StoredFile, start: int, buffer: memoryview) -> None:
    cast(Fetches, file.store).fetch(file, start, buffer)


def _again(error: Exception | None) -> Exception:
    """Return a copy, since an exception that is raised again and again gathers every traceback."""
    assert error
    return type(error)(*error.args) if isinstance(error, DataError) else error
