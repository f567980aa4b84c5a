"""Keeps PyArrow's steps small on any layout, and tells how much its reader holds.

A footer gives only a chunk's total size, so it hides both a run of huge rows among short ones and
a dictionary whose strings are repeated thousands of times. The page headers show these. They are
read here from the bytes that PyArrow fetches anyway, which costs no request of its own.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowfeed._arrays import Array
from rowfeed._core import Damaged, PageHeader
from rowfeed._parquet.schema import BYTE_ARRAY, Leaf
from rowfeed._storage.file_object import FileObject
from rowfeed._storage.files import ByteRange

BUFFER_BYTES = 1 << 18
# No step should decode more than this for one leaf.
MOST_STEP_BYTES = 16 << 20
# Where the headers cannot bound the size of rows, a step takes only this many.
_CAUTIOUS_ROWS = 16
# A larger page must fit the size that the footer gives its chunk. Some writers get that wrong.
_HARMLESS_PAGE_BYTES = 4 << 20
# Reading this many bytes that are not wanted costs less than a second read.
_LARGEST_GAP = 16 << 10
_LONGEST_HEADER = 16 << 20
_DICTIONARY_ENCODINGS, _SHARED_PREFIXES = (2, 8), 7
EXPANDING_ENCODINGS = sum(1 << encoding for encoding in (*_DICTIONARY_ENCODINGS, _SHARED_PREFIXES))


def most_decoded_bytes(leaf: Leaf, chunks: Array) -> Array:
    """Return a bound on what each of a leaf's chunks decodes to. Any string may be as long as its whole chunk."""
    values, raw_size = chunks["values"].astype(float), chunks["raw_size"]
    expands = (chunks["encodings"] & EXPANDING_ENCODINGS != 0) & (leaf.physical == BYTE_ARRAY)
    bound: Array = values * max(leaf.width, 8) + np.where(expands, values, 1) * raw_size
    return bound


class PageWatch:
    """What the page headers that have been fetched so far say of one column chunk."""

    def __init__(self, leaf: Leaf, chunk: Array, rows: int, stays_encoded: bool) -> None:
        self._leaf, self._raw_size, self._values_per_row = leaf, int(chunk["raw_size"]), int(chunk["values"]) / rows
        most = float(most_decoded_bytes(leaf, chunk))
        self._is_bounded = most <= MOST_STEP_BYTES or stays_encoded or bool(leaf.width and not leaf.lists)
        self._next_header = int(chunk["start"])
        self._end = self._next_header + int(chunk["size"])
        self._header_start = bytearray()  # of a header that the last fetch cut in two
        self._buffer = min(int(chunk["size"]), BUFFER_BYTES)
        self._page, self._dictionary = 0, 0
        self._values, self._longest_shared = 0, 0
        # For each data page that is not yet decoded: the values up to its end, and how many a step may take of it.
        self._pages = deque[tuple[int, int]]()

    @property
    def held(self) -> int:
        """The bytes of PyArrow's buffers, which grow to the largest page, stored and decompressed, and stay so."""
        return self._buffer + self._page + self._dictionary

    @property
    def reserved(self) -> int:
        """The further bytes that PyArrow takes during a step: room for all strings that are left in the page."""
        return 0 if self._leaf.width else self._page

    def step_rows(self, row: int) -> float:
        """Return how many rows from this one on can safely be decoded at once."""
        if self._is_bounded:
            return np.inf
        if self._leaf.lists:
            # Headers count values and not rows, so huge lists may begin at any row.
            if self._raw_size > MOST_STEP_BYTES or not self._values:
                return _CAUTIOUS_ROWS
            return max(MOST_STEP_BYTES / (self._longest_shared * self._values_per_row + 1), _CAUTIOUS_ROWS)
        while self._pages and self._pages[0][0] <= row:
            self._pages.popleft()
        # One row beyond the known pages makes PyArrow fetch the next header.
        return min([max(self._values - row, 0) + 1, *(rows for _, rows in self._pages)])

    def see(self, offset: int, data: memoryview) -> None:
        """Note the headers among these bytes of the file."""
        while offset <= (at := self._next_header + len(self._header_start)) < min(offset + len(data), self._end):
            head = self._header_start + data[at - offset :] if self._header_start else data[at - offset :]
            try:
                header = PageHeader(head)
            except Damaged:
                # It may go on in the next fetch. If not, PyArrow reports the damage.
                self._header_start = bytearray(head[:_LONGEST_HEADER])
                if len(head) >= _LONGEST_HEADER:
                    self._end = 0
                continue
            if header.raw_size > max(self._raw_size, _HARMLESS_PAGE_BYTES):
                raise OSError(f"a page claims {header.raw_size:,} bytes, but its whole chunk has {self._raw_size:,}")
            self._header_start, self._next_header = bytearray(), self._next_header + header.length + header.size
            self._buffer, self._page = max(self._buffer, header.size), max(self._page, header.raw_size)
            if not header.is_data:
                self._dictionary = header.raw_size
            elif header.values:
                self._add_data_page(header.raw_size, header.values, header.encoding)

    def _add_data_page(self, raw_size: int, values: int, encoding: int) -> None:
        # The most bytes that a string can take from what it shares with others.
        if self._leaf.width:
            shared = 0
        elif encoding in _DICTIONARY_ENCODINGS:
            shared = self._dictionary
        else:
            shared = raw_size if encoding == _SHARED_PREFIXES else 0
        self._values, self._longest_shared = self._values + values, max(self._longest_shared, shared)
        # In a giant page, any few values may have most of the bytes.
        value_bytes = max(shared, raw_size if raw_size > MOST_STEP_BYTES else raw_size // values, 1)
        if not self._is_bounded and not self._leaf.lists:
            self._pages.append((self._values, max(MOST_STEP_BYTES // value_bytes, _CAUTIOUS_ROWS)))


class WatchedFile(FileObject):
    """A file that shows what PyArrow reads to the watches of the chunks that are being decoded."""

    watches: Sequence[PageWatch] = ()
    _fetched: tuple[int, memoryview] = (0, memoryview(b""))  # an offset, and the file's bytes from there

    def fetch_together(self, ranges: Sequence[ByteRange]) -> None:
        """Read small ranges of a local file in one call, if they lie close, and keep them until `rest`."""
        start, stop = min(start for start, _ in ranges), max(stop for _, stop in ranges)
        if self._file.store.is_local and stop - start <= min(_LARGEST_GAP * len(ranges), MOST_STEP_BYTES):
            self.seek(start)
            self._fetched = start, self.read(stop - start)

    def rest(self, expected: Sequence[ByteRange] | None = None) -> None:
        self._fetched = WatchedFile._fetched
        super().rest(expected)

    def read(self, size: int = -1) -> Any:
        offset, (start, fetched) = self._at, self._fetched
        if start <= offset <= start + len(fetched) - size:
            self._at += size
            return fetched[offset - start : self._at - start]
        # PyArrow takes any buffer, which spares the copy of a page into bytes.
        data = memoryview(bytearray(size))
        data = data[: self.readinto(data)]
        for watch in self.watches:
            watch.see(offset, data)
        return data
