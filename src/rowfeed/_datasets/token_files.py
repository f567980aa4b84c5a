"""Megatron's pairs of `.bin` and `.idx` files as a stream of tokens."""

import hashlib
import posixpath
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from rowfeed._datasets.token_stream import Excerpt, Reading, holding
from rowfeed._errors import DataError, printable
from rowfeed._parquet.fallback import Allowance
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import StoredFile, read_bytes
from rowfeed._storage.listing import Listing, relative_names
from rowfeed._text.megatron import MegatronIndex

# Files of documents that were cut to one length have equal indexes, so their first tokens tell them apart.
_SAMPLE_BYTES = 4096
_OPENING_THREADS = 16


def holds_megatron_files(listing: Listing) -> bool:
    endings = {posixpath.splitext(file.path)[1] for file in listing.files}
    return ".idx" in endings or (".bin" in endings and ".parquet" not in endings)


class MegatronStream:
    """Each pair is a unit. Reads keep no state, so it is its own reader."""

    has_labels, is_seekable, selection = False, True, "all rows"

    def __init__(self, listings: Sequence[Listing]) -> None:
        found = [pair for listing in listings for pair in _find_pairs(listing)]
        self._pairs = list(ordered_map(lambda files: _Pair(*files), found, threads=_OPENING_THREADS))
        self.unit_tokens = np.array([pair.index.tokens for pair in self._pairs], np.int64)
        self.documents = sum(pair.index.documents for pair in self._pairs)
        self.dtype = holding(*{pair.index.dtype for pair in self._pairs})
        digest = hashlib.sha256()
        for name, pair in zip(relative_names(listings, (data for _, data in found)), self._pairs, strict=True):
            digest.update(f"{name}\0{pair.data.size}\0".encode(errors="surrogateescape") + pair.digest)
        self.fingerprint = digest.hexdigest()[:32]

    def reader(self, allowance: Allowance) -> "MegatronStream":
        return self

    def unpruned(self) -> "MegatronStream":
        return self

    def name(self, unit: int) -> str:
        return str(self._pairs[unit].data)

    def read(self, unit: int, start: int, into: Excerpt, reading: Reading) -> None:
        index, data = self._pairs[unit].index, self._pairs[unit].data
        stored = into.tokens if index.dtype == self.dtype else np.empty(len(into.tokens), index.dtype)
        offset = start * stored.itemsize
        with closing(data.store.open(data, [(offset, offset + stored.nbytes)])) as handle:
            if handle.read_into(stored.data.cast("B"), offset) < stored.nbytes:
                raise DataError(f"{data} became shorter while it was read. Restore it, and open the dataset again.")
        if stored is not into.tokens:
            into.tokens[:] = stored
        for starts in index.document_starts(start, start + len(stored)):
            into.is_start[starts - start] = True
        reading.tally.add("bytes", "read", stored.nbytes)

    def close(self) -> None:
        """No file stays open between reads."""


class _Pair:
    def __init__(self, index_file: StoredFile, data: StoredFile) -> None:
        self.index, self.data = MegatronIndex(index_file), data
        size = self.index.tokens * self.index.dtype.itemsize
        if data.size != size:
            raise DataError(
                f"{data} has {data.size:,} bytes, but its index lists {self.index.tokens:,} tokens of type "
                f"{self.index.dtype}, which are {size:,}. Restore both files, or tokenize again."
            )
        with closing(data.store.open(data)) as handle:
            self.digest = hashlib.sha256(self.index.digest + read_bytes(handle, 0, min(size, _SAMPLE_BYTES))).digest()


def _find_pairs(listing: Listing) -> list[tuple[StoredFile, StoredFile]]:
    """Return the index and the tokens of each pair of which the listing has either file."""
    listed = {file.path: file for file in listing.files if file.path.endswith((".idx", ".bin"))}
    pairs = []
    for prefix, file in {path[: -len(".idx")]: file for path, file in listed.items()}.items():
        index, data = (listed.get(path) or file.store.find(path) for path in (f"{prefix}.idx", f"{prefix}.bin"))
        if index is None or data is None:
            missing = printable(prefix + (".bin" if index else ".idx"))
            raise FileNotFoundError(f"There is no {missing} beside {file}. Megatron's token files come in pairs.")
        pairs.append((index, data))
    return pairs
