"""Megatron's pairs of `.bin` and `.idx` files as a stream of tokens."""

import hashlib
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import accumulate
from typing import Any

import numpy as np

from rowfeed._datasets.split_hash import SplitSide
from rowfeed._datasets.split_keys import SplitKey
from rowfeed._datasets.stored_splits import refuse_mixed_splits
from rowfeed._datasets.token_stream import DocumentLengths, Excerpt, Reading, holding
from rowfeed._errors import DataError, printable
from rowfeed._kernels.tables import Array
from rowfeed._parquet.fallback import Allowance
from rowfeed._runtime.parallel import ordered_map
from rowfeed._runtime.tally import Tally
from rowfeed._storage.files import StoredFile, read_bytes
from rowfeed._storage.listing import Listing, relative_names
from rowfeed._text.megatron import DOCUMENTS_PER_LANDMARK, MegatronIndex

# Files of documents that were cut to one length have equal indexes, so their first tokens tell them apart.
_SAMPLE_BYTES = 4096
_OPENING_THREADS = 16
_DOCUMENTS_PER_READ = 64 * DOCUMENTS_PER_LANDMARK
_LEAST_READ_TOKENS = 1 << 14


def holds_megatron_files(listing: Listing) -> bool:
    endings = {posixpath.splitext(file.path)[1] for file in listing.files}
    return ".idx" in endings or (".bin" in endings and ".parquet" not in endings)


class MegatronStream:
    """Each pair is a unit. Reads keep no state, so it is its own reader."""

    has_labels, is_seekable, fields = False, True, 1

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

    def reader(self, allowance: Allowance) -> "MegatronStream":
        return self

    def all_lengths(self) -> Iterator[Array]:
        chunks = [
            (unit, first)
            for unit, pair in zip(self._units, self._pairs, strict=True)
            for first in range(0, pair.documents, _DOCUMENTS_PER_READ)
        ]
        return ordered_map(lambda chunk: chunk[0].lengths(chunk[1]), chunks, _OPENING_THREADS, ahead=_OPENING_THREADS)

    def lengths_from(self, unit: int, start: int) -> Iterator[DocumentLengths]:
        document, token = self._units[unit].landmark(start)
        for first in range(document, self._pairs[unit].documents, _DOCUMENTS_PER_READ):
            yield DocumentLengths(first, token, lengths := self._units[unit].lengths(first))
            token += int(lengths.sum())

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

    def read(self, unit: int, start: int, into: Excerpt, reading: Reading) -> None:
        self._units[unit].read(start, into, reading.tally)

    def close(self) -> None:
        """No file stays open between reads."""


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

    def landmark(self, start: int) -> tuple[int, int]:
        """Return the number and the first token of a document that starts at or shortly before token `start`."""
        document = self.index.document_near(start)
        return document, int(self.index.edges(document, document)[0])

    def read(self, start: int, into: Excerpt, tally: Tally) -> None:
        self.read_tokens(start, into.tokens, tally)
        for starts in self.index.document_starts(start, start + len(into.tokens)):
            into.is_start[starts - start] = True

    def read_tokens(self, start: int, tokens: Array, tally: Tally) -> None:
        stored = tokens if self.index.dtype == tokens.dtype else np.empty(len(tokens), self.index.dtype)
        data, offset = self.data, start * stored.itemsize
        with closing(data.store.open(data, [(offset, offset + stored.nbytes)])) as handle:
            if handle.read_into(stored.data.cast("B"), offset) < stored.nbytes:
                raise DataError(f"{data} became shorter while it was read. Restore it, and open the dataset again.")
        if stored is not tokens:
            tokens[:] = stored
        tally.add("bytes", "read", stored.nbytes)


class _SplitPair:
    """The documents of a pair that some splits leave. The others count as empty.

    A document goes by its number, as a row of Parquet does. Among those of all pairs, this pair's start at `first`.
    """

    def __init__(self, pair: _Pair, first: int, sides: Sequence[SplitSide]) -> None:
        self._pair, self._first, self._sides = pair, first, sides
        self.documents, counts = 0, [np.zeros(1, np.int64)]
        for document in range(0, pair.documents, _DOCUMENTS_PER_READ):
            lengths = pair.lengths(document)
            kept = self._kept(document, len(lengths))
            self.documents += int(kept.sum())
            counts.append(np.add.reduceat(lengths * kept, np.arange(0, len(lengths), DOCUMENTS_PER_LANDMARK)))
        # The kept tokens before every 1,024th document, and then all of them.
        self._landmarks = np.cumsum(np.concatenate(counts))
        self.tokens = int(self._landmarks[-1])

    def lengths(self, first: int) -> Array:
        lengths = self._pair.lengths(first)
        kept: Array = lengths * self._kept(first, len(lengths))
        return kept

    def landmark(self, start: int) -> tuple[int, int]:
        number = int(np.searchsorted(self._landmarks, start, "right")) - 1
        return number * DOCUMENTS_PER_LANDMARK, int(self._landmarks[number])

    def read(self, start: int, into: Excerpt, tally: Tally) -> None:
        document, token = self.landmark(start)
        stop = start + len(into.tokens)
        end = int(np.searchsorted(self._landmarks, stop)) * DOCUMENTS_PER_LANDMARK
        for first in range(document, end, _DOCUMENTS_PER_READ):
            edges = self._pair.index.edges(first, min(first + _DOCUMENTS_PER_READ, end))
            lengths = np.diff(edges) * self._kept(first, len(edges) - 1)
            # Where each document would start in the excerpt, and the part of it that lies inside.
            starts = np.cumsum(lengths) - lengths + (token - start)
            token += int(lengths.sum())
            into.is_start[starts[(starts >= 0) & (starts < len(into.tokens))]] = True
            low, high = np.maximum(starts, 0), np.minimum(starts + lengths, len(into.tokens))
            if (inside := low < high).any():
                sources = (edges[:-1] + low - starts)[inside]
                self._gather(sources, (high - low)[inside], into.tokens[low[inside][0] :], tally)

    def _gather(self, starts: Array, counts: Array, tokens: Array, tally: Tally) -> None:
        """Put these stretches of the file end to end. Those that lie near each other are read at once."""
        ends, done = starts + counts, 0
        while done < len(starts):
            reach = starts[done] + max(len(tokens), _LEAST_READ_TOKENS)
            near = slice(done, int(np.searchsorted(ends, reach, "right")))
            edges = np.column_stack([starts[near], ends[near]]).ravel()
            stored = np.empty(edges[-1] - edges[0], self._pair.index.dtype)
            self._pair.read_tokens(int(edges[0]), stored, tally)
            wanted = stored[np.repeat(np.arange(len(edges) - 1) % 2 == 0, np.diff(edges))]
            tokens[: len(wanted)] = wanted
            tokens, done = tokens[len(wanted) :], near.stop

    def _kept(self, first: int, count: int) -> Array:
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
