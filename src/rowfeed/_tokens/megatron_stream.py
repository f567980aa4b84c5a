"""Megatron's pairs of `.bin` and `.idx` files as a stream of tokens."""

import hashlib
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import accumulate
from typing import Any

import numpy as np

from rowfeed._arrays import Array, edges_of
from rowfeed._errors import DataError, printable
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import StoredFile, read_bytes
from rowfeed._storage.listing import Listing, relative_names
from rowfeed._tables.files.stored_splits import refuse_mixed_splits
from rowfeed._tables.filters.split_hash import SplitSide
from rowfeed._tables.filters.split_keys import SplitKey
from rowfeed._text.megatron import DOCUMENTS_PER_LANDMARK, MegatronIndex
from rowfeed._tokens.stream import Stretches, holding

# Files of documents that were cut to one length have equal indexes, so their first tokens tell them apart.
_SAMPLE_BYTES = 4096
_OPENING_THREADS = 16
_DOCUMENTS_PER_READ = 64 * DOCUMENTS_PER_LANDMARK
# Reading this many tokens that are not wanted costs less than a second read.
_LARGEST_GAP = 1 << 14


def holds_megatron_files(listing: Listing) -> bool:
    endings = {posixpath.splitext(file.path)[1] for file in listing.files}
    return ".idx" in endings or (".bin" in endings and ".parquet" not in endings)


class MegatronStream:
    """Each pair is a unit."""

    has_labels, is_seekable = False, True

    def __init__(self, pairs: Sequence["_Pair"], names: Sequence[str], sides: Sequence[SplitSide] = ()) -> None:
        self._pairs, self._names, self.sides = pairs, names, sides
        self.dtype = holding(*{pair.index.dtype for pair in pairs})
        self._units: Sequence[_Pair | _SplitPair] = pairs
        if sides:
            firsts = accumulate((pair.documents for pair in pairs), initial=0)
            split = ordered_map(
                lambda each: _SplitPair(*each, sides), zip(pairs, firsts, strict=False), _OPENING_THREADS
            )
            self._units = list(split)
        self.unit_tokens = np.array([unit.tokens for unit in self._units], np.int64)
        self.unit_slots = np.array([pair.tokens for pair in pairs], np.int64)
        self.documents = sum(unit.documents for unit in self._units)
        self.files = [pair.data for pair in pairs]
        self.signatures = [
            (name, b"%d\0" % pair.data.size + pair.digest) for name, pair in zip(names, pairs, strict=True)
        ]
        digest = hashlib.sha256()
        for name, signature in self.signatures:
            digest.update(f"{name}\0".encode(errors="surrogateescape") + signature)
        self.fingerprint = digest.hexdigest()[:32]
        self.selection = self.rules_text = ", ".join(side.text for side in sides) or "all rows"

    @classmethod
    def open(cls, listings: Sequence[Listing]) -> "MegatronStream":
        found = [pair for listing in listings for pair in _find_pairs(listing)]
        pairs = list(ordered_map(lambda files: _Pair(*files), found, threads=_OPENING_THREADS))
        return cls(pairs, relative_names(listings, (data for _, data in found)))

    @property
    def description(self) -> dict[str, Any]:
        files = [file for pair in self._pairs for file in (pair.data, pair.index.file)]
        return {"files": [[file.path, file.size, file.version] for file in files]}

    def all_lengths(self) -> Iterator[Array]:
        chunks = [
            (unit, first)
            for unit, pair in zip(self._units, self._pairs, strict=True)
            for first in range(0, pair.documents, _DOCUMENTS_PER_READ)
        ]
        return ordered_map(lambda chunk: chunk[0].lengths(chunk[1]), chunks, _OPENING_THREADS, ahead=_OPENING_THREADS)

    def is_plain(self, unit: int) -> bool:
        return False

    def stretches(self, unit: int, start: int, stop: int) -> Stretches:
        first, end, token = self._units[unit].landmarks_around(start, stop)
        slots = self._pairs[unit].index.edges(first, end)
        lengths = np.diff(slots) * self._units[unit].kept(first, len(slots) - 1)
        documents = np.flatnonzero(lengths)
        return Stretches(
            edges_of(lengths[documents]) + (slots[0] if token is None else token), slots[documents], documents + first
        )

    def origin(self, unit: int, document: int) -> tuple[StoredFile, int]:
        return self.files[unit], document

    def split(self, fraction: float, by: SplitKey, seed: int) -> tuple["MegatronStream", "MegatronStream"]:
        side = SplitSide(fraction, by, seed, depth=len(self.sides))
        if side.columns:
            raise ValueError(f"Megatron files have no columns, so by must be None or RowIndex(), not {by!r}.")
        rest, part = (MegatronStream(self._pairs, self._names, (*self.sides, each)) for each in (side.other(), side))
        return rest, part

    def among(self, files: Sequence[int]) -> "MegatronStream":
        some = MegatronStream([self._pairs[n] for n in files], [self._names[n] for n in files], self.sides)
        some.dtype = self.dtype
        return some

    def unpruned(self) -> "MegatronStream":
        return self

    def name(self, unit: int) -> str:
        return str(self.files[unit])

    def read(self, unit: int, runs: Array) -> Array:
        """Return the tokens in these runs of a file's slots."""
        nears = np.split(runs, np.flatnonzero(runs[1:, 0] - runs[:-1, 1] > _LARGEST_GAP) + 1)
        parts = [self._pairs[unit].read(near.item(0), near.item(-1)) for near in nears]
        if len(runs) == 1:
            return parts[0]
        # In each part, runs and the gaps between them alternate.
        is_wanted = [np.repeat(np.arange(near.size - 1) % 2 == 0, np.diff(near.ravel())) for near in nears]
        return np.concatenate([part[mask] for part, mask in zip(parts, is_wanted, strict=True)])


class _Pair:
    """All documents of a pair of files."""

    def __init__(self, index_file: StoredFile, data: StoredFile) -> None:
        self.index, self.data = MegatronIndex(index_file), data
        self.tokens, self.documents = self.index.tokens, self.index.documents
        size = self.tokens * self.index.dtype.itemsize
        if data.size != size:
            raise DataError(
                f"{data} has {data.size:,} bytes, but its index lists {self.tokens:,} tokens of type "
                f"{self.index.dtype}, which are {size:,}. Restore both files, or tokenize again."
            )
        with closing(data.store.open(data)) as handle:
            self.digest = hashlib.sha256(self.index.digest + read_bytes(handle, 0, min(size, _SAMPLE_BYTES))).digest()

    def lengths(self, first: int) -> Array:
        """Return the lengths of some documents, from this one on."""
        return np.diff(self.index.edges(first, first + _DOCUMENTS_PER_READ))

    def landmarks_around(self, start: int, stop: int) -> tuple[int, int, int | None]:
        """Return a range of documents that has these tokens, and the first one's place if that is not its slot."""
        return *self.index.documents_around(start, stop), None

    def kept(self, first: int, count: int) -> Array:
        return np.ones(count, bool)

    def read(self, start: int, stop: int) -> Array:
        tokens, data = np.empty(stop - start, self.index.dtype), self.data
        offset = start * tokens.itemsize
        with closing(data.store.open(data, [(offset, offset + tokens.nbytes)])) as handle:
            if handle.read_into(tokens.data.cast("B"), offset) < tokens.nbytes:
                raise DataError(f"{data} became shorter while it was read. Restore it, and open the dataset again.")
        return tokens


class _SplitPair:
    """The documents of a pair that some splits leave. The others count as empty.

    A document goes by its number, as a row of Parquet does. Among those of all pairs, this pair's start at `first`.
    """

    def __init__(self, pair: _Pair, first: int, sides: Sequence[SplitSide]) -> None:
        self._pair, self._first, self._sides = pair, first, sides
        self.documents, counts = 0, [np.zeros(1, np.int64)]
        for document in range(0, pair.documents, _DOCUMENTS_PER_READ):
            lengths = pair.lengths(document)
            kept = self.kept(document, len(lengths))
            self.documents += int(kept.sum())
            counts.append(np.add.reduceat(lengths * kept, np.arange(0, len(lengths), DOCUMENTS_PER_LANDMARK)))
        # The kept tokens before every 1,024th document, and then all of them.
        self._landmarks = np.cumsum(np.concatenate(counts))
        self.tokens = int(self._landmarks[-1])

    def lengths(self, first: int) -> Array:
        lengths = self._pair.lengths(first)
        kept: Array = lengths * self.kept(first, len(lengths))
        return kept

    def landmarks_around(self, start: int, stop: int) -> tuple[int, int, int | None]:
        first = int(np.searchsorted(self._landmarks, start, "right")) - 1
        end = int(np.searchsorted(self._landmarks, stop))
        return first * DOCUMENTS_PER_LANDMARK, end * DOCUMENTS_PER_LANDMARK, self._landmarks.item(first)

    def kept(self, first: int, count: int) -> Array:
        numbers, file = np.arange(first, first + count), self._pair.data
        masks = [side.keeps_rows(file, numbers + self._first if side.by_position else numbers) for side in self._sides]
        kept: Array = np.logical_and.reduce(masks)
        return kept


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
    refuse_mixed_splits(listing, [data for _, data in pairs])
    return pairs
