"""Megatron's token files: `.bin` holds the tokens back to back, and `.idx` says where documents start.

docs/reference/formats.md describes the format. An index is untrusted and may list billions of
documents, so it is checked in chunks, and only a few of its entries are kept.
"""

import hashlib
import struct
from contextlib import closing
from typing import IO, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from rowfeed._errors import DataError
from rowfeed._storage.files import Handle, StoredFile, read_bytes

Counts = NDArray[np.int64]

MAGIC = b"MMIDIDX\0\0"
VERSION = 1
MAX_DOCUMENT_TOKENS = (1 << 31) - 1

# The magic, the version, the tokens' type, the number of sequences and that of document boundaries.
_HEADER = struct.Struct("<9sQBQQ")
# The codes 6 and 7 stand for floats, which are no tokens.
_DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
_ENTRIES_PER_READ = 1 << 18
DOCUMENTS_PER_LANDMARK = 1 << 10


def write_index(file: IO[bytes], lengths: ArrayLike, dtype: DTypeLike) -> None:
    """Write the `.idx` for documents of these lengths, each one sequence, whose tokens are `dtype`."""
    sizes, kind = np.asarray(lengths, np.int64), np.dtype(dtype)
    code = next((code for code, known in _DTYPES.items() if known == kind), None)
    if code is None:
        raise ValueError(f"Megatron's files cannot hold tokens of type {kind}. Use uint16 or int32.")
    if sizes.max(initial=0) > MAX_DOCUMENT_TOKENS:
        raise DataError(f"A document has {sizes.max():,} tokens, more than a Megatron index can count. Split it.")
    file.write(_HEADER.pack(MAGIC, VERSION, code, len(sizes), len(sizes) + 1))
    file.write(sizes.astype("<i4").tobytes())
    file.write(((np.cumsum(sizes) - sizes) * kind.itemsize).astype("<i8").tobytes())
    file.write(np.arange(len(sizes) + 1, dtype="<i8").tobytes())


class MegatronIndex:
    """A checked `.idx` file, with its `dtype`, its counts of `tokens` and `documents`, and a `digest`."""

    def __init__(self, file: StoredFile) -> None:
        self.file = file
        with closing(file.store.open(file)) as handle:
            self._read_header(handle)
            self.tokens = self._check_sequences(handle)
            self._one_sequence_each = self._check_boundaries(handle)
            self.documents = self._sequences if self._one_sequence_each else self._boundaries - 1
            digest, landmarks = hashlib.sha256(), []
            for first in range(0, self.documents, _ENTRIES_PER_READ):
                starts = self._starts(handle, first, min(first + _ENTRIES_PER_READ, self.documents))
                digest.update(starts.astype("<i8", copy=False).data)
                landmarks.append(starts[::DOCUMENTS_PER_LANDMARK].copy())
        # Where every 1,024th document starts, so that a look-up reads little.
        self._landmarks = np.concatenate([np.empty(0, np.int64), *landmarks])
        self.digest = digest.digest()

    def documents_around(self, start: int, stop: int) -> tuple[int, int]:
        """Return a range of documents that has the tokens at these positions."""
        first, end = np.searchsorted(self._landmarks, start, "right") - 1, np.searchsorted(self._landmarks, stop)
        return int(first) * DOCUMENTS_PER_LANDMARK, int(end) * DOCUMENTS_PER_LANDMARK

    def edges(self, first: int, stop: int) -> Counts:
        """Return where these documents start, and where the last one ends."""
        with closing(self.file.store.open(self.file)) as handle:
            starts = self._starts(handle, first, min(stop + 1, self.documents))
        return starts if stop < self.documents else np.append(starts, self.tokens)

    def _read_header(self, handle: Handle) -> None:
        header = read_bytes(handle, 0, _HEADER.size)
        if header[: len(MAGIC)] != MAGIC:
            raise DataError(f"{self.file} is not a Megatron index: it does not start with 'MMIDIDX'.")
        if len(header) < _HEADER.size:
            self._refuse("it ends inside its header")
        _, version, code, sequences, boundaries = _HEADER.unpack(header)
        if version != VERSION:
            raise DataError(f"{self.file} is a Megatron index of version {version}. Only version 1 can be read.")
        if code not in _DTYPES:
            self._refuse(f"its type code is {code}, which stands for no integer type")
        self.dtype: np.dtype[Any] = _DTYPES[code]
        self._sequences, self._boundaries = int(sequences), int(boundaries)
        self._offsets_at = _HEADER.size + 4 * self._sequences
        self._boundaries_at = self._offsets_at + 8 * self._sequences
        size = self._boundaries_at + 8 * self._boundaries
        # A multimodal index ends with a byte for each sequence.
        if self.file.size not in (size, size + self._sequences):
            self._refuse(f"it has {self.file.size:,} bytes, and its {sequences:,} sequences need {size:,}")

    def _check_sequences(self, handle: Handle) -> int:
        """Returns the number of tokens."""
        tokens = 0
        for first in range(0, self._sequences, _ENTRIES_PER_READ):
            count = min(_ENTRIES_PER_READ, self._sequences - first)
            lengths = self._read(handle, _HEADER.size + 4 * first, count, "<i4").astype(np.int64)
            if lengths.min() < 0:
                self._refuse(f"sequence {first + lengths.argmin():,} has the length {lengths.min():,}")
            ends = tokens + np.cumsum(lengths)
            offsets = self._read(handle, self._offsets_at + 8 * first, count, "<i8")
            misplaced = offsets != (ends - lengths) * self.dtype.itemsize
            if misplaced.any():
                self._refuse(f"sequence {first + misplaced.argmax():,} does not start where the one before it ends")
            tokens = int(ends[-1])
        return tokens

    def _check_boundaries(self, handle: Handle) -> bool:
        """Returns whether each sequence is a document. So it is, as for Megatron, if no document was ended."""
        last, one_each = 0, True
        for first in range(0, self._boundaries, _ENTRIES_PER_READ):
            count = min(_ENTRIES_PER_READ, self._boundaries - first)
            bounds = self._read(handle, self._boundaries_at + 8 * first, count, "<i8")
            if bounds[0] < last or (bounds[1:] < bounds[:-1]).any() or (first == 0 and bounds[0] != 0):
                self._refuse("its document boundaries do not ascend from 0")
            last, one_each = int(bounds[-1]), one_each and np.array_equal(bounds, np.arange(first, first + count))
        if self._boundaries > 1 and last != self._sequences:
            self._refuse(f"its documents end with sequence {last:,}, but it has {self._sequences:,}")
        return one_each

    def _starts(self, handle: Handle, first: int, stop: int) -> Counts:
        """Return where these documents start, in tokens."""
        if self._one_sequence_each:
            offsets: Counts = self._read(handle, self._offsets_at + 8 * first, stop - first, "<i8")
            return offsets // self.dtype.itemsize
        sequences = self._read(handle, self._boundaries_at + 8 * first, stop - first, "<i8")
        # Empty documents at the end start after the last sequence.
        starts, done = np.full(stop - first, self.tokens, np.int64), 0
        while done < len(starts) and (low := int(sequences[done])) < self._sequences:
            count = min(_ENTRIES_PER_READ, self._sequences - low, int(sequences[-1]) + 1 - low)
            offsets = self._read(handle, self._offsets_at + 8 * low, count, "<i8")
            end = int(np.searchsorted(sequences, low + count))
            starts[done:end], done = offsets[sequences[done:end] - low] // self.dtype.itemsize, end
        return starts

    def _read(self, handle: Handle, offset: int, count: int, dtype: str) -> NDArray[Any]:
        values = np.empty(count, dtype)
        if handle.read_into(values.data.cast("B"), offset) < values.nbytes:
            self._refuse("it became shorter while it was read")
        return values

    def _refuse(self, problem: str) -> NoReturn:
        raise DataError(f"The Megatron index {self.file} is damaged: {problem}. Restore it, or tokenize again.")
