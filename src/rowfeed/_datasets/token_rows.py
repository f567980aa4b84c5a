"""A stream of tokens together with its packing: all that the rest of rowfeed knows of a `TokenDataset`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowfeed._datasets.token_checks import unlabelled_when_truncated
from rowfeed._datasets.token_lists import ListStream
from rowfeed._datasets.token_packing import Packing, StreamPacking, WholePacking
from rowfeed._datasets.token_stream import DocumentLengths, TokenStream
from rowfeed._kernels.tables import Array


class DocumentPart(NamedTuple):
    """Tokens `start` to `stop` of a file's document, which a row has from `offset` on."""

    file: str
    document: int
    start: int
    stop: int
    offset: int


class PackedRows:
    """The rows that a stream is packed into."""

    def __init__(self, stream: TokenStream, seq_len: int, shift: bool, is_whole: bool, too_long: str) -> None:
        self.stream, self.seq_len, self.shift = stream, seq_len, shift
        self._options = seq_len, shift, is_whole, too_long
        self.packing: Packing = (
            _pack_whole(stream, seq_len, too_long)
            if is_whole
            else StreamPacking(int(stream.unit_tokens.sum()), seq_len)
        )
        # [units + 1]: where each starts in the stream.
        self.unit_starts = np.concatenate([[0], np.cumsum(stream.unit_tokens)])
        self.tokens, self.count = int(self.unit_starts[-1]), self.packing.count
        self.group_starts = self.packing.group_starts(None if stream.is_seekable else self.unit_starts)
        self.group_rows: Array = np.diff(self.group_starts)
        self.files, self.sides = stream.files, stream.sides
        self.rules_text = f"{stream.rules_text}, {self.packing.text}"

    @property
    def identity(self) -> dict[str, Any]:
        """What a saved state must match."""
        selection = f"{self.stream.selection}, {self.packing.text}"
        return {"rows": self.count, "data": self.stream.fingerprint, "selection": selection}

    @property
    def signatures(self) -> list[tuple[str, bytes]]:
        """Each file's relative name, and what the fingerprint holds of it."""
        return self.stream.signatures

    def of_stream(self, stream: TokenStream) -> "PackedRows":
        """Pack another stream in the same way."""
        return self if stream is self.stream else PackedRows(stream, *self._options)

    def among(self, files: Sequence[int]) -> "PackedRows":
        """Return the rows that there would be if only these files existed, by their numbers in `signatures`."""
        return self.of_stream(self.stream.among(files))

    def unpruned(self) -> "PackedRows":
        """Return the same rows, known as those of all files, even of partitions that `where` has left out."""
        return self.of_stream(self.stream.unpruned())

    def documents(self, row: int) -> list[DocumentPart]:
        passages, runs = self._passages(row)
        return [
            part._replace(offset=part.offset + offset)
            for start, count, _, offset in passages.tolist()
            for part in self._parts_in(runs, start, start + min(count, self.seq_len))
        ]

    def documents_between(self, start: int, stop: int) -> list[DocumentPart]:
        """Return the documents that have these tokens of the stream."""
        return list(self._parts_in(list(self._lengths_between(start, stop)), start, stop))

    def token_at(self, row: int, place: int) -> int:
        """Return where in the stream the token at a place of a row lies. For padding, it is that of an earlier one."""
        passages, _ = self._passages(row)
        start, count, _, offset = passages[passages["offset"] <= place][-1].tolist()
        return int(start + min(place - offset, count - 1))

    def _passages(self, row: int) -> tuple[Array, list[tuple[int, DocumentLengths]]]:
        """Return a row's passages from left to right, and the documents of its bundle."""
        (bundle,) = self.packing.bundles(row, row + 1, 0)
        runs = list(self._lengths_between(bundle.first_token, bundle.stop_token))
        starts = (np.cumsum(run.lengths) - run.lengths + run.first_token for _, run in runs)
        inside = (some[(bundle.first_token <= some) & (some < bundle.stop_token)] for some in starts)
        passages = self.packing.passages(bundle, inside)
        return passages[passages["row"] == row - bundle.first_row], runs

    def _lengths_between(self, start: int, stop: int) -> Iterator[tuple[int, DocumentLengths]]:
        """Yield documents that cover these tokens of the stream, with their units. Places count in the stream."""
        first, last = np.searchsorted(self.unit_starts, [start, stop - 1], "right") - 1
        for unit in (np.flatnonzero(self.stream.unit_tokens[first : last + 1]) + first).tolist():
            before = int(self.unit_starts[unit])
            for run in self.stream.lengths_from(unit, max(start - before, 0)):
                yield unit, run._replace(first_token=run.first_token + before)
                if before + run.first_token + run.lengths.sum() >= stop:
                    return

    def _parts_in(self, runs: Sequence[tuple[int, DocumentLengths]], start: int, stop: int) -> Iterator[DocumentPart]:
        for unit, run in runs:
            ends = np.cumsum(run.lengths) + run.first_token
            starts = ends - run.lengths
            for number in np.flatnonzero((starts < stop) & (ends > start) & (run.lengths > 0)).tolist():
                file, document = self.stream.origin(unit, run.first_document + number)
                begin = int(starts[number])
                low, high = max(begin, start), min(int(ends[number]), stop)
                yield DocumentPart(file.path, document, low - begin, high - begin, low - start)


def _pack_whole(stream: TokenStream, seq_len: int, too_long: str) -> WholePacking:
    left_out = np.empty(0, np.int64)
    if too_long == "truncate" and isinstance(stream, ListStream):
        left_out = unlabelled_when_truncated(stream.rows, stream.columns, seq_len)
    return WholePacking(stream.all_lengths(), seq_len, too_long.removesuffix("_all"), left_out)
