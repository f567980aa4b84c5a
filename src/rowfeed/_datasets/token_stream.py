"""Documents end to end, as one stream of tokens: what both formats of token files look like from above."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rowfeed._datasets.split_hash import SplitSide
from rowfeed._datasets.split_keys import SplitKey
from rowfeed._kernels.tables import Array
from rowfeed._parquet.direct import Decoder
from rowfeed._parquet.fallback import Allowance
from rowfeed._runtime.arena import Arena
from rowfeed._runtime.tally import Tally
from rowfeed._storage.files import StoredFile


class Excerpt(NamedTuple):
    """Room for consecutive tokens of a stream. The arrays have one length."""

    tokens: Array
    labels: Array | None
    is_start: Array  # bool: a document starts here. Readers only set it, never clear it.

    def part(self, start: int, stop: int) -> "Excerpt":
        labels = None if self.labels is None else self.labels[start:stop]
        return Excerpt(self.tokens[start:stop], labels, self.is_start[start:stop])


class Reading(NamedTuple):
    """What the engine lends a reader for one read."""

    decoder: Decoder
    cursors: Array  # one for each of the stream's `fields`
    cache: Arena
    tally: Tally


class DocumentLengths(NamedTuple):
    """Consecutive documents of a unit. Some may be empty."""

    first_document: int  # its number in the unit
    first_token: int
    lengths: Array


class TokenReader(Protocol):
    """Serves one thread at a time, and is fastest when it is asked for ascending places."""

    def read(self, unit: int, start: int, into: Excerpt, reading: Reading) -> None:
        """Fill `into` from token `start` of a unit on."""

    def close(self) -> None: ...


class TokenStream(Protocol):
    """A stream is made of units, files or row groups, and no document crosses from one to the next."""

    documents: int
    fields: int  # the columns that a read decodes
    dtype: np.dtype[Any]  # uint16, int32 or int64: it holds all tokens and labels
    has_labels: bool
    is_seekable: bool  # reading may start anywhere in a unit, at no extra cost
    fingerprint: str
    selection: str
    rules_text: str  # see `Selection`
    sides: Sequence[SplitSide]

    @property
    def unit_tokens(self) -> Array:
        """The number of tokens in each unit."""

    @property
    def files(self) -> Sequence[StoredFile]: ...

    @property
    def signatures(self) -> list[tuple[str, bytes]]:
        """Each file's relative name, and what the fingerprint holds of it."""

    @property
    def description(self) -> dict[str, Any]:
        """All that the tokens and labels depend on and that the fingerprint leaves out, as JSON."""

    def reader(self, allowance: Allowance) -> TokenReader: ...

    def all_lengths(self) -> Iterator[Array]:
        """Yield the lengths of all documents in order, in arrays of moderate size."""

    def lengths_from(self, unit: int, start: int) -> Iterator[DocumentLengths]:
        """Yield the lengths of a unit's documents, from the one with token `start` or from an earlier one."""

    def origin(self, unit: int, document: int) -> tuple[StoredFile, int]:
        """Return a document's file, and its number among all documents there."""

    def split(self, fraction: float, by: SplitKey, seed: int) -> tuple["TokenStream", "TokenStream"]:
        """Return the rest, and about `fraction` of the documents."""

    def among(self, files: Sequence[int]) -> "TokenStream":
        """Return the stream as it would be if only these of its files existed."""

    def unpruned(self) -> "TokenStream":
        """Return the same tokens, over all files. See `Selection.unpruned`."""

    def name(self, unit: int) -> str:
        """Return what errors call a unit."""


def holding(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """Return the narrowest of a stream's types for values of all these."""
    narrow = (np.dtype(np.uint16), np.dtype(np.int32))
    return next((kind for kind in narrow if all(np.can_cast(dtype, kind) for dtype in dtypes)), np.dtype(np.int64))
