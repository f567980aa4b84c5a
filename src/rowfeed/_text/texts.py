"""A batch of documents as UTF-8 bytes back to back, and their token ids likewise."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rowfeed._arrays import edges_of

Offsets = NDArray[np.int64]


def as_utf8(text: str) -> bytes:
    """Encode text as UTF-8. A lone surrogate becomes one invalid byte, to be found with the others."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        # Those left out stand for bytes that an earlier decoding could not read.
        return re.sub("[\ud800-\udc7f\udd00-\udfff]", "\udcff", text).encode(errors="surrogateescape")


def batch_bounds(offsets: Offsets, size: int) -> Iterator[tuple[int, int]]:
    """Yield the bounds of runs of documents of at most `size` in all. A larger document is a run by itself."""
    start = 0
    while start < len(offsets) - 1:
        stop = max(start + 1, int(np.searchsorted(offsets, offsets[start] + size, "right")) - 1)
        yield start, stop
        start = stop


def holds_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    strings = (pa.string(), pa.large_string(), pa.string_view())
    return kind in (*strings, pa.binary(), pa.large_binary(), pa.binary_view(), pa.null())


@dataclass(frozen=True)
class Texts:
    data: NDArray[np.uint8]
    offsets: Offsets  # one more than there are documents, from 0 to len(data)

    @classmethod
    def of(cls, documents: Iterable[str | bytes]) -> Self:
        encoded = [as_utf8(text) if isinstance(text, str) else text for text in documents]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), edges_of(list(map(len, encoded))))

    @classmethod
    def from_arrow(cls, array: pa.Array | pa.ChunkedArray) -> Self:
        """Wrap an array of strings, without a copy where that can be avoided. A null is an empty document."""
        if not holds_text(array.type):
            raise TypeError(f"Only strings can be tokenized, not values of type {array.type}.")
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.cast(pa.large_binary()).combine_chunks()
        if array.null_count or array.type not in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
            array = array.cast(pa.large_binary())
            array = array.fill_null(b"") if array.null_count else array
        if not len(array):
            return cls.of([])
        _, starts, data = array.buffers()
        width = np.dtype(np.int32 if array.type in (pa.string(), pa.binary()) else np.int64)
        offsets = np.frombuffer(starts, width, len(array) + 1, array.offset * width.itemsize).astype(np.int64)
        return cls(np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def slice(self, start: int, stop: int) -> "Texts":
        offsets = self.offsets[start : stop + 1]
        return Texts(self.data[offsets[0] : offsets[-1]], offsets - offsets[0])

    def select(self, chosen: NDArray[np.bool_]) -> "Texts":
        lengths = np.diff(self.offsets)
        return Texts(self.data[np.repeat(chosen, lengths)], edges_of(lengths[chosen]))

    def to_bytes(self) -> list[bytes]:
        view = self.data.data
        return [bytes(view[start:stop]) for start, stop in pairwise(self.offsets.tolist())]

    def to_strings(self) -> list[str]:
        view = self.data.data
        return [str(view[start:stop], "utf-8") for start, stop in pairwise(self.offsets.tolist())]

    def first_invalid(self) -> int | None:
        """Return the number of the first document that is not UTF-8."""
        if self._is_valid():
            return None
        return bisect_left(range(len(self)), True, key=lambda row: not self.slice(0, row + 1)._is_valid())

    def describe_invalid(self, row: int) -> str:
        try:
            self.slice(row, row + 1).to_strings()
        except UnicodeDecodeError as error:
            before = error.object[max(error.start - 30, 0) : error.start].decode(errors="ignore")
            return f"it has the byte 0x{error.object[error.start]:02X} at {error.start:,}, after {before!r}"
        return "it is valid"

    def repaired(self) -> "Texts":
        """Return the documents with U+FFFD in place of what is not UTF-8."""
        return Texts.of(text.decode(errors="replace") for text in self.to_bytes())

    def _is_valid(self) -> bool:
        buffers = pa.py_buffer(self.offsets), pa.py_buffer(self.data)
        try:
            pa.LargeStringArray.from_buffers(len(self), *buffers).validate(full=True)
        except pa.ArrowInvalid:
            return False
        return True


@dataclass(frozen=True)
class Encoded:
    ids: NDArray[np.uint32]
    offsets: Offsets

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> Self:
        offsets = edges_of(list(map(len, rows)))
        return cls(np.fromiter(chain.from_iterable(rows), np.uint32, offsets[-1]), offsets)

    @classmethod
    def merge(cls, chosen: NDArray[np.bool_], where_chosen: "Encoded", elsewhere: "Encoded") -> Self:
        """Return the documents of two selections, in their first order again."""
        lengths = np.empty(len(chosen), np.int64)
        lengths[chosen], lengths[~chosen] = np.diff(where_chosen.offsets), np.diff(elsewhere.offsets)
        from_chosen = np.repeat(chosen, lengths)
        ids = np.empty(len(from_chosen), np.uint32)
        ids[from_chosen], ids[~from_chosen] = where_chosen.ids, elsewhere.ids
        return cls(ids, edges_of(lengths))

    def slice(self, start: int, stop: int) -> "Encoded":
        offsets = self.offsets[start : stop + 1]
        return Encoded(self.ids[offsets[0] : offsets[-1]], offsets - offsets[0])

    def row(self, number: int) -> NDArray[np.uint32]:
        return self.ids[self.offsets[number] : self.offsets[number + 1]]

    def differences(self, other: "Encoded") -> list[int]:
        """Return the numbers of the documents whose ids are not the same in both."""
        if np.array_equal(self.offsets, other.offsets) and np.array_equal(self.ids, other.ids):
            return []
        return [row for row in range(len(self.offsets) - 1) if self.row(row).tobytes() != other.row(row).tobytes()]
