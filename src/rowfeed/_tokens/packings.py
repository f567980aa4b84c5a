"""The two ways to make rows of a stream of tokens: end to end, or with each document whole.

Whole packing does not keep each document's row, which would take more memory than their lengths do. So the stream
is cut into *bundles* of consecutive documents, each of which is packed on its own. Only a bundle's first token and
first row are kept. A window that needs its rows packs it again, from its documents' lengths.

A bundle ends where its last row is nearly full, so small bundles waste no more than large ones. Bundles cross
files and row groups: the same documents give the same rows in any layout and in either format.

Saved states stand for these rows. No number here may change.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from rowfeed import _core
from rowfeed._arrays import Array, edges_of, numbers_in
from rowfeed._errors import DataError

# Megatron's files have no row groups, so the plan permutes blocks of rows: large enough for a fast read, and
# so many that each rank gets other rows in each epoch.
_BLOCK_TOKENS = 1 << 19
_FEWEST_BLOCKS = 64

_BUNDLE_TOKENS = 15 << 15
# Long documents need more rows to pack well, and many short ones would take much memory and time.
_FEWEST_DOCUMENTS, _MOST_DOCUMENTS, _MOST_ROWS = 256, 8192, 256
# Below the first share of filled places, a shorter bundle is tried. Below the second, one of the most rows is too.
_GOOD_FILL, _POOR_FILL = 0.997, 0.992
_TRIES = 3
_PASSAGES_AT_ONCE = 1 << 16
_TOO_LONG_TEXTS = {"split": "", "truncate": ", truncated", "drop": ", without longer documents"}


class Passages(NamedTuple):
    """Consecutive tokens of the stream that lie side by side in one row: by rows, and in each from left to right."""

    starts: Array
    counts: Array
    rows: Array


class Packing(Protocol):
    count: int  # of rows
    keeps_whole: bool
    cuts_documents: bool  # a document may go on in another row
    text: str  # for a state
    summary: str  # of what it leaves out or adds

    def group_starts(self, unit_starts: Array | None) -> Array:
        """Return [groups + 1]: the first row of each group of rows that the plan permutes.

        With `unit_starts`, each unit is a group, since reading cannot start anywhere.
        """

    def extent(self, first_row: int, stop_row: int) -> tuple[int, int]:
        """Return the tokens of the stream from which these rows are made."""

    def passages(self, rows: Array, document_edges: Array) -> Passages:
        """Return the passages of ascending rows, given the edges of the documents in their extent."""


class StreamPacking:
    """Cuts the stream into rows, wherever documents end. The last row is padded, or else left out if it is short."""

    keeps_whole, cuts_documents = False, True

    def __init__(self, tokens: int, seq_len: int, pads: bool) -> None:
        self._seq_len, self._tokens = seq_len, tokens
        self.count = -(-tokens // seq_len) if pads else tokens // seq_len
        self.text = f"packed to seq_len={seq_len}"
        self.summary = f"{tokens:,} tokens"

    def group_starts(self, unit_starts: Array | None) -> Array:
        if unit_starts is None:
            block = max(1, min(_BLOCK_TOKENS // self._seq_len, self.count // _FEWEST_BLOCKS))
            return np.append(np.arange(0, self.count, block), self.count)
        # A row belongs to the row group in which it starts.
        starts: Array = np.minimum(-(-unit_starts // self._seq_len), self.count)
        return starts

    def extent(self, first_row: int, stop_row: int) -> tuple[int, int]:
        return first_row * self._seq_len, min(stop_row * self._seq_len, self._tokens)

    def passages(self, rows: Array, document_edges: Array) -> Passages:
        starts = rows * self._seq_len
        return Passages(starts, np.minimum(self._tokens - starts, self._seq_len), rows)


class WholePacking:
    """Cuts only the documents that are longer than a row. `long_documents` counts them.

    Args:
        lengths: Those of all documents.
        seq_len: A row has this many tokens.
        too_long: A longer document is "split" into rows, is cut short by "truncate", or is left out by "drop".
        left_out: The documents that start at these places of the stream get no place in a row.
    """

    keeps_whole = True

    def __init__(self, lengths: Iterable[Array], seq_len: int, too_long: str, left_out: Array) -> None:
        self._seq_len, self._too_long, self.left_out = seq_len, too_long, left_out
        self.long_documents = self.first_long_token = self.longest = self.kept_tokens = self.tokens = 0
        first_tokens, rows = array("q"), array("q", [0])
        for first_token, count in self._plan(lengths):
            first_tokens.append(first_token)
            rows.append(count)
        # [bundles + 1]
        self._first_tokens, self._first_rows = np.append(first_tokens, self.tokens).astype(np.int64), np.cumsum(rows)
        self.count, self.cuts_documents = int(self._first_rows[-1]), bool(self.long_documents) and too_long == "split"
        self.text = f"packed whole to seq_len={seq_len}{_TOO_LONG_TEXTS[too_long]}"
        if len(left_out):
            self.text += " unless no label is left (too_long='truncate_all' keeps those)"
        self.summary = f"whole, {self.kept_tokens / max(self.count * seq_len, 1):.2%} filled"

    def group_starts(self, unit_starts: Array | None) -> Array:
        # A bundle belongs to the row group in which it starts.
        rows = self._first_rows
        return rows if unit_starts is None else rows[np.searchsorted(self._first_tokens, unit_starts)]

    def extent(self, first_row: int, stop_row: int) -> tuple[int, int]:
        first, last = np.searchsorted(self._first_rows, [first_row, stop_row - 1], "right") - 1
        return self._first_tokens.item(first), self._first_tokens.item(last + 1)

    def passages(self, rows: Array, document_edges: Array) -> Passages:
        found = []
        for bundle in np.unique(np.searchsorted(self._first_rows, rows, "right") - 1).tolist():
            # A bundle may begin inside a long document. What is left of that is cut as the whole was.
            start, stop = self._first_tokens[bundle : bundle + 2]
            inside = slice(np.searchsorted(document_edges, start, "right"), np.searchsorted(document_edges, stop))
            starts, counts = self._cut(np.concatenate([[start], document_edges[inside], [stop]]))
            owners, (first_row, stop_row) = np.empty(len(counts), np.int64), self._first_rows[bundle : bundle + 2]
            if _core.pack_rows(counts, self._seq_len, owners) != stop_row - first_row:
                raise DataError("The documents have other lengths than when the dataset was opened. Open it again.")
            found.append((starts, counts, owners + first_row))
        starts, counts, owners = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(owners, kind="stable")
        order = order[np.isin(owners[order], rows, kind="table")]
        return Passages(starts[order], counts[order], owners[order])

    def _cut(self, edges: Array) -> Array:
        """Return [2, passages]: the starts and counts for the documents between these edges."""
        lengths = np.diff(edges)
        pieces = -(-lengths // self._seq_len) if self._too_long == "split" else np.minimum(lengths, 1)
        if self._too_long == "drop":
            pieces[lengths > self._seq_len] = 0
        starts = np.repeat(edges[:-1], pieces) + numbers_in(np.zeros_like(pieces), pieces) * self._seq_len
        passages = np.array([starts, np.minimum(np.repeat(edges[1:], pieces) - starts, self._seq_len)])
        return passages.compress(~np.isin(starts, self.left_out), axis=1) if len(self.left_out) else passages

    def _all_passages(self, all_lengths: Iterable[Array]) -> Iterator[Array]:
        """Yield the passages of all documents, in arrays of moderate size, and count the documents."""
        for lengths in all_lengths:
            edges = edges_of(lengths) + self.tokens
            long_starts = edges[:-1][lengths > self._seq_len]
            if len(long_starts) and not self.long_documents:
                self.first_long_token = int(long_starts[0])
            self.long_documents += len(long_starts)
            self.tokens, self.longest = int(edges[-1]), max(self.longest, int(lengths.max(initial=0)))
            while len(edges) > 1:
                within = np.searchsorted(edges, int(edges[0]) + _PASSAGES_AT_ONCE * self._seq_len)
                count = min(int(within), _PASSAGES_AT_ONCE)
                yield self._cut(edges[: count + 1])
                edges = edges[count:]

    def _plan(self, lengths: Iterable[Array]) -> Iterator[tuple[int, int]]:
        """Yield each bundle's first token and its number of rows."""
        waiting, view = np.empty((2, 0), np.int64), max(_MOST_DOCUMENTS, self._seq_len)
        for more in chain(self._all_passages(lengths), [None]):
            if more is not None:
                waiting = np.concatenate([waiting, more], axis=1)
            # A bundle is chosen only with all in view that it may take, so the chunks' sizes do not matter.
            while len(counts := waiting[1]) > (0 if more is None else view):
                taken, rows = _choose_bundle(counts[:view], self._seq_len, is_last=len(counts) <= view)
                yield waiting.item(0, 0), rows
                self.kept_tokens += int(counts[:taken].sum())
                waiting = waiting[:, taken:]


class _Choice(NamedTuple):
    fill: float
    documents: int
    rows: int


def _choose_bundle(lengths: Array, seq_len: int, is_last: bool) -> tuple[int, int]:
    """Return how many of these documents make the next bundle, and its number of rows."""
    ends = np.cumsum(lengths)
    most_tokens = _MOST_ROWS * seq_len
    if not is_last:
        most_tokens = min(most_tokens, int(ends[-1]) // seq_len * seq_len)
    usual = max(_BUNDLE_TOKENS, int(ends[:_FEWEST_DOCUMENTS][-1]))
    tokens = min(-(-usual // seq_len) * seq_len, most_tokens)
    best = _best_within(lengths, ends, tokens, seq_len)
    if best.fill < _POOR_FILL and tokens < min(most_tokens, ends[-1]):
        best = max(best, _best_within(lengths, ends, most_tokens, seq_len))
    return best.documents, best.rows


def _best_within(lengths: Array, ends: Array, tokens: int, seq_len: int) -> _Choice:
    """Return the fullest of a few bundles. The first has the documents within `tokens`.

    Each further try has fewer tokens, by as many as the emptiest row of the last one held.
    """
    choices = []
    for _ in range(_TRIES):
        documents = int(np.searchsorted(ends, tokens, "right"))
        rows = np.empty(documents, np.int64)
        count = _core.pack_rows(lengths[:documents], seq_len, rows)
        tokens = int(ends[documents - 1])
        choices.append(_Choice(tokens / (count * seq_len), documents, count))
        if choices[-1].fill >= _GOOD_FILL or documents == len(lengths) or count == 1:
            break
        tokens = max(tokens - int(np.bincount(rows, lengths[:documents]).min()), int(ends[0]))
    return max(choices)
