"""The two ways to make rows of a stream of tokens: end to end, or with each document whole.

Whole packing cannot keep a row for each document, since nothing may be held per row of a dataset. So the stream
is cut into *bundles* of consecutive documents, each of which is packed on its own. Only a bundle's first token and
first row are kept. Whoever reads its tokens learns its documents' lengths on the way, and packs it again.

A bundle ends where its last row is nearly full, so small bundles waste no more than large ones. Bundles cross
files and row groups: the same documents give the same rows in any layout and in either format.

Saved states stand for these rows. No number here may change.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from rowfeed._errors import DataError
from rowfeed._kernels.bin_packing import assign_rows, cut_passages
from rowfeed._kernels.packing import PASSAGE
from rowfeed._kernels.tables import Array

# Megatron's files have no row groups, so the plan permutes blocks of rows: large enough for a fast read, and
# so many that each rank gets other rows in each epoch.
_BLOCK_TOKENS = 1 << 19
_FEWEST_BLOCKS = 64

# A bundle of this size fits a thread's usual scratch, also with int32 labels, so it is decoded only once.
_BUNDLE_TOKENS = 15 << 15
# Long documents need more rows to pack well, and many short ones would take much memory and time.
_FEWEST_DOCUMENTS, _MOST_DOCUMENTS, _MOST_ROWS = 256, 8192, 256
# Below the first share of filled places, a shorter bundle is tried. Below the second, one of the most rows is too.
_GOOD_FILL, _POOR_FILL = 0.997, 0.992
_TRIES = 3
_PASSAGES_AT_ONCE = 1 << 16
_TOO_LONG_TEXTS = {"split": "", "truncate": ", truncated", "drop": ", without longer documents"}


class Bundle(NamedTuple):
    """Consecutive rows, and the tokens of the stream that they are made of."""

    first_row: int
    stop_row: int
    first_token: int
    stop_token: int


class Packing(Protocol):
    count: int  # of rows
    keeps_whole: bool
    text: str  # for a state
    summary: str  # of what it leaves out or adds

    def group_starts(self, unit_starts: Array | None) -> Array:
        """Return [groups + 1]: the first row of each group of rows that the plan permutes.

        With `unit_starts`, each unit is a group, since reading cannot start anywhere.
        """

    def bundles(self, first_row: int, stop_row: int, most_tokens: int) -> Iterator[Bundle]:
        """Yield the bundles that have these rows. Where their size is free, it is at most `most_tokens`, or a row."""

    def passages(self, bundle: Bundle, document_starts: Iterable[Array]) -> Array:
        """Return a bundle's passages, with its own rows numbered from 0.

        `document_starts` are the ascending places at which its documents start. They are read only if needed.
        A row that is cut from longer text has one token more, which is its last shifted label.
        """


class StreamPacking:
    """Cuts the stream into rows, wherever documents end."""

    keeps_whole = False

    def __init__(self, tokens: int, seq_len: int) -> None:
        self._seq_len, self.count = seq_len, tokens // seq_len
        self.text = f"packed to seq_len={seq_len}"
        self.summary = f"{tokens % seq_len:,} tokens left over"

    def group_starts(self, unit_starts: Array | None) -> Array:
        if unit_starts is None:
            block = max(1, min(_BLOCK_TOKENS // self._seq_len, self.count // _FEWEST_BLOCKS))
            return np.append(np.arange(0, self.count, block), self.count)
        # A row belongs to the row group in which it starts.
        starts: Array = np.minimum(-(-unit_starts // self._seq_len), self.count)
        return starts

    def bundles(self, first_row: int, stop_row: int, most_tokens: int) -> Iterator[Bundle]:
        most_rows = max(most_tokens // self._seq_len, 1)
        for first in range(first_row, stop_row, most_rows):
            stop = min(first + most_rows, stop_row)
            yield Bundle(first, stop, first * self._seq_len, stop * self._seq_len)

    def passages(self, bundle: Bundle, document_starts: Iterable[Array]) -> Array:
        passages = np.zeros(bundle.stop_row - bundle.first_row, PASSAGE)
        passages["start"] = np.arange(bundle.first_token, bundle.stop_token, self._seq_len)
        passages["count"], passages["row"] = self._seq_len + 1, np.arange(len(passages))
        return passages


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
        self.count = int(self._first_rows[-1])
        self.text = f"packed whole to seq_len={seq_len}{_TOO_LONG_TEXTS[too_long]}"
        if len(left_out):
            self.text += " unless no label is left (too_long='truncate_all' keeps those)"
        self.summary = f"whole, {self.kept_tokens / max(self.count * seq_len, 1):.2%} filled"

    def group_starts(self, unit_starts: Array | None) -> Array:
        # A bundle belongs to the row group in which it starts.
        rows = self._first_rows
        return rows if unit_starts is None else rows[np.searchsorted(self._first_tokens, unit_starts)]

    def bundles(self, first_row: int, stop_row: int, most_tokens: int) -> Iterator[Bundle]:
        first, last = np.searchsorted(self._first_rows, [first_row, stop_row - 1], "right") - 1
        for number in range(first, last + 1):
            edges = slice(number, number + 2)
            yield Bundle(*self._first_rows[edges].tolist(), *self._first_tokens[edges].tolist())

    def passages(self, bundle: Bundle, document_starts: Iterable[Array]) -> Array:
        # A bundle may begin inside a long document. What is left of that is cut as the whole was.
        edges = np.concatenate([[bundle.first_token], *document_starts, [bundle.stop_token]])  # some may repeat
        passages = self._cut(edges)
        if assign_rows(passages, self._seq_len) != bundle.stop_row - bundle.first_row:
            raise DataError("The documents have other lengths than when the dataset was opened. Open it again.")
        if self.long_documents and self._too_long == "split":
            passages["count"] += passages["count"] == self._seq_len
        return passages

    def _cut(self, edges: Array) -> Array:
        passages = cut_passages(edges, self._seq_len, self._too_long != "split")
        if self._too_long == "drop":
            lengths = np.diff(edges)
            passages = passages[lengths[lengths > 0] <= self._seq_len]
        return passages[~np.isin(passages["start"], self.left_out)] if len(self.left_out) else passages

    def _all_passages(self, all_lengths: Iterable[Array]) -> Iterator[Array]:
        """Yield the passages of all documents, in arrays of moderate size, and count the documents."""
        for lengths in all_lengths:
            edges = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]) + self.tokens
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
        waiting, view = np.empty(0, PASSAGE), max(_MOST_DOCUMENTS, self._seq_len)
        for more in chain(self._all_passages(lengths), [None]):
            if more is not None:
                waiting = np.concatenate([waiting, more])
            # A bundle is chosen only with all in view that it may take, so the chunks' sizes do not matter.
            while len(waiting) > (0 if more is None else view):
                taken, rows = _choose_bundle(waiting[:view], self._seq_len, is_last=len(waiting) <= view)
                yield int(waiting[0]["start"]), rows
                self.kept_tokens += int(waiting["count"][:taken].sum())
                waiting = waiting[taken:]


class _Choice(NamedTuple):
    fill: float
    documents: int
    rows: int


def _choose_bundle(passages: Array, seq_len: int, is_last: bool) -> tuple[int, int]:
    """Return how many of these documents make the next bundle, and its number of rows."""
    ends = np.cumsum(passages["count"])
    most_tokens = _MOST_ROWS * seq_len
    if not is_last:
        most_tokens = min(most_tokens, int(ends[-1]) // seq_len * seq_len)
    usual = max(_BUNDLE_TOKENS, int(ends[:_FEWEST_DOCUMENTS][-1]))
    tokens = min(-(-usual // seq_len) * seq_len, most_tokens)
    best = _best_within(passages, ends, tokens, seq_len)
    if best.fill < _POOR_FILL and tokens < min(most_tokens, ends[-1]):
        best = max(best, _best_within(passages, ends, most_tokens, seq_len))
    return best.documents, best.rows


def _best_within(passages: Array, ends: Array, tokens: int, seq_len: int) -> _Choice:
    """Pack the documents within so many tokens, and try again without as many as the emptiest row has."""
    choices = []
    for _ in range(_TRIES):
        documents = int(np.searchsorted(ends, tokens, "right"))
        count = assign_rows(taken := passages[:documents], seq_len)
        tokens = int(ends[documents - 1])
        choices.append(_Choice(tokens / (count * seq_len), documents, count))
        if choices[-1].fill >= _GOOD_FILL or documents == len(passages) or count == 1:
            break
        tokens = max(tokens - int(np.bincount(taken["row"], taken["count"]).min()), int(ends[0]))
    return max(choices)
