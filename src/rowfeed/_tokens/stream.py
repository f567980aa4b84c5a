"""Documents end to end, as one stream of tokens: what both formats of token files look like from above."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rowfeed._arrays import Array
from rowfeed._storage.files import StoredFile
from rowfeed._tables.filters.split_hash import SplitSide
from rowfeed._tables.filters.split_keys import SplitKey


class Stretches(NamedTuple):
    """Where consecutive tokens of a stream are stored. A stretch lies in one piece, and in one document."""

    edges: Array  # [stretches + 1], among the tokens
    slots: Array  # of each one's first token. What a filter or padding leaves out has slots too.
    documents: Array


class TokenStream(Protocol):
    """A stream is made of units, files or row groups, and no document crosses from one to the next."""

    documents: int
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
    def unit_slots(self) -> Array:
        """The number of slots in each unit."""

    @property
    def files(self) -> Sequence[StoredFile]: ...

    @property
    def signatures(self) -> list[tuple[str, bytes]]:
        """Each file's relative name, and what the fingerprint holds of it."""

    @property
    def description(self) -> dict[str, Any]:
        """All that the tokens and labels depend on and that the fingerprint leaves out, as JSON."""

    def all_lengths(self) -> Iterator[Array]:
        """Yield the lengths of all documents in order, in arrays of moderate size."""

    def is_plain(self, unit: int) -> bool:
        """Whether each slot holds a token and is marked if it starts a document, so that no lengths need be read."""

    def stretches(self, unit: int, start: int, stop: int) -> Stretches:
        """Return the stretches of whole documents that cover these tokens of a unit."""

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
