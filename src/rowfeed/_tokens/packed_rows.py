"""A stream of tokens together with its packing: all that the rest of rowfeed knows of a `TokenDataset`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rowfeed._arrays import Array, cut_at, edges_of
from rowfeed._tokens.checks import unlabelled_when_truncated
from rowfeed._tokens.list_stream import ListStream
from rowfeed._tokens.packings import Packing, Passages, StreamPacking, WholePacking
from rowfeed._tokens.stream import TokenStream


class DocumentPart(NamedTuple):
    """Tokens `start` to `stop` of a file's document, which a row has from `offset` on."""

    file: str
    document: int
    start: int
    stop: int
    offset: int


class _UnitStretches(NamedTuple):
    """The stretches of several units. Tokens and slots are counted over all units."""

    edges: Array
    slots: Array
    begins: Array  # whether each is the first of its document
    units: Array
    documents: Array

    @property
    def document_edges(self) -> Array:
        return np.append(self.edges[:-1][self.begins], self.edges[-1])


class PackedRows:
    """The rows that a stream is packed into."""

    def __init__(
        self, stream: TokenStream, seq_len: int, shift: bool, is_whole: bool, too_long: str, pads: bool = True
    ) -> None:
        self.stream, self.seq_len, self.shift = stream, seq_len, shift
        self._options = seq_len, shift, is_whole, too_long, pads
        self.packing: Packing = (
            _pack_whole(stream, seq_len, too_long)
            if is_whole
            else StreamPacking(int(stream.unit_tokens.sum()), seq_len, pads)
        )
        # [units + 1]: where each starts in the stream, and among the slots.
        self.unit_starts, self.slot_starts = edges_of(stream.unit_tokens), edges_of(stream.unit_slots)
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

    def without_short_row(self) -> "PackedRows":
        """Return the rows without a stream's padded last one. States that were saved without it stand for these."""
        if self.packing.keeps_whole or not self.tokens % self.seq_len:
            return self
        return PackedRows(self.stream, *self._options[:-1], pads=False)

    def ranges_of(self, rows: Array) -> tuple[Array, Array]:
        """Return the edges of ascending rows among their ranges of slots, and those ranges as a gather takes them."""
        (starts, counts, owners), index = self._passages(rows, needs_documents=self.packing.keeps_whole)
        # The token after a full row is its last shifted label, unless it starts a document. One in the next unit does.
        ends = starts + counts
        units = np.searchsorted(self.unit_starts, ends - 1, "right")
        goes_on = (counts == self.seq_len) & (ends < self.unit_starts[units]) & self.packing.cuts_documents
        stops = np.minimum(np.where(goes_on, ends + 1, ends), index.edges[-1])
        passages, stretches, lows, highs = cut_at(index.edges, starts, stops)
        begins = index.begins[stretches] & (lows == index.edges[stretches])
        if self.packing.keeps_whole:
            begins |= lows == starts[passages]
        ranges = np.column_stack([index.slots[stretches] + lows - index.edges[stretches], highs - lows, begins])
        return np.append(np.searchsorted(owners[passages], rows), len(ranges)), ranges

    def documents(self, row: int) -> list[DocumentPart]:
        (starts, counts, _), index = self._passages(np.array([row]), needs_documents=True)
        return self._parts(index, starts, starts + counts)

    def documents_between(self, start: int, stop: int) -> list[DocumentPart]:
        """Return the documents that have these tokens of the stream."""
        return self._parts(self._index(start, stop, needs_documents=True), np.array([start]), np.array([stop]))

    def _passages(self, rows: Array, needs_documents: bool) -> tuple[Passages, _UnitStretches]:
        index = self._index(*self.packing.extent(rows.item(0), rows.item(-1) + 1), needs_documents)
        return self.packing.passages(rows, index.document_edges), index

    def _index(self, start: int, stop: int, needs_documents: bool) -> _UnitStretches:
        """Return stretches that cover these tokens of the stream, and the next one if that is in the same unit."""
        first, last = (np.searchsorted(self.unit_starts, [start, stop - 1], "right") - 1).tolist()
        parts = []
        for unit in (np.flatnonzero(self.stream.unit_tokens[first : last + 1]) + first).tolist():
            before, after = self.unit_starts[unit : unit + 2].tolist()
            if needs_documents or not self.stream.is_plain(unit):
                edges, slots, documents = self.stream.stretches(
                    unit, max(start - before, 0), min(stop + 1, after) - before
                )
                begins = np.diff(documents, prepend=-1) != 0
            else:
                # The whole unit is one stretch, since its slots' marks say where documents begin.
                edges, begins = np.array([0, after - before]), np.zeros(1, bool)
                slots = documents = np.zeros(1, int)
            parts.append(
                (edges[:-1] + before, slots + self.slot_starts[unit], begins, np.full(len(slots), unit), documents)
            )
        starts, *others = map(np.concatenate, zip(*parts, strict=True))
        return _UnitStretches(np.append(starts, edges[-1] + before), *others)

    def _parts(self, index: _UnitStretches, starts: Array, stops: Array) -> list[DocumentPart]:
        edges, parts, offset = index.document_edges, [], 0
        units, documents = index.units[index.begins], index.documents[index.begins]
        for number, low, high in zip(*(each.tolist() for each in cut_at(edges, starts, stops)[1:]), strict=True):
            file, document = self.stream.origin(units.item(number), documents.item(number))
            parts.append(DocumentPart(file.path, document, low - edges.item(number), high - edges.item(number), offset))
            offset += high - low
        return parts


def _pack_whole(stream: TokenStream, seq_len: int, too_long: str) -> WholePacking:
    left_out = np.empty(0, np.int64)
    if too_long == "truncate" and isinstance(stream, ListStream):
        left_out = unlabelled_when_truncated(stream.rows, stream.columns, seq_len)
    return WholePacking(stream.all_lengths(), seq_len, too_long.removesuffix("_all"), left_out)
