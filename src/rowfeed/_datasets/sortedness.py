"""Finds the columns of classes by which rows are stored so sorted, or so grouped, that a window mixes them poorly.

A window is a few pieces of the dataset, taken at random. So the chi-square divergence of its classes from the
dataset's is that of one piece, divided by their number. With one class in each piece, that of a piece is the
number of classes less one. In mixed data it is nothing beyond chance, which a glance at a few rows shows. Only
columns that fail the glance are sampled in whole pieces, and those are cheap to read, since they compress well.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._datasets.catalog import SourceColumn
from rowfeed._datasets.scan import computable, map_reads
from rowfeed._datasets.selection import Selection
from rowfeed._datasets.table import ColumnReader, FileTable
from rowfeed._kernels.tables import Array
from rowfeed._order.windows import GROUPS_PER_WINDOW
from rowfeed._parquet import types

_LABEL = re.compile(r"(^|[\W_])(labels?|targets?|class|category|y)($|[\W_])", re.IGNORECASE)
_ID_OR_TIME = re.compile(
    r"(^|[\W_])(id|index|idx|time|timestamp|ts|dt|ds|date|year|month|week|day|hour|minute|second|step)s?($|[\W_])",
    re.IGNORECASE,
)
# Dates as text or as numbers, and seconds or less since 1970.
_TIME_VALUE = re.compile(r"\d{4}-\d\d-\d\d.*|(19|20)\d{6}|\d{10,}")
# A column with more values than this holds ids, or amounts.
_MOST_CLASSES, _WIDEST_CLASS, _BINS = 2500, 64, 10
_GLANCES, _GLANCE_ROWS = 3, 512
_MOST_PIECES, _MOST_READ_ROWS, _COUNTED_ROWS = 256, 1 << 23, 2048
# PyArrow reaches a row by decoding all before it in its row group.
_DEEPEST_ROW = 1 << 24


def likely_classes(table: FileTable, columns: Sequence[SourceColumn]) -> list[SourceColumn]:
    """Return the columns that may hold classes: those named like labels, and then the smallest in the files."""

    def may_hold_classes(column: SourceColumn) -> bool:
        kind, is_label = types.plain(column.type), _LABEL.search(column.name)
        if column.conflict or (_ID_OR_TIME.search(column.name) and not is_label):
            return False
        if types.is_string(kind):
            return table.extent(column).bytes <= _WIDEST_CLASS * table.rows
        return bool(pa.types.is_integer(kind) or pa.types.is_boolean(kind) or (is_label and pa.types.is_floating(kind)))

    def rank(column: SourceColumn) -> tuple[bool, int]:
        return not _LABEL.search(column.name), int(table.index.chunks(column.path)["size"].sum())

    return sorted(filter(may_hold_classes, columns), key=rank)


def poorly_mixed(
    selection: Selection, columns: Sequence[SourceColumn], window_rows: int, lanes: int, amounts: bool = False
) -> list[str]:
    """Name those of these columns that the lanes' windows leave far less mixed than a full shuffle would.

    With `amounts`, a numeric label with very many values counts too, by its deciles.
    """
    rows, groups = int(selection.edges[-1]), int(np.count_nonzero(selection.group_rows))
    if not columns or rows <= window_rows * lanes:
        return []
    piece_rows = max(1, min(rows // groups, window_rows // min(max(groups // lanes, 1), GROUPS_PER_WINDOW)))
    glances = _read(selection, columns, _spread(selection, _GLANCES, min(_GLANCE_ROWS, max(rows // _GLANCES, 1))))
    columns = [each for each, seen in zip(columns, glances, strict=True) if _Pieces(each, seen, amounts).divergence > 0]
    count = min(rows // piece_rows, _MOST_PIECES, max(_MOST_READ_ROWS // piece_rows, GROUPS_PER_WINDOW))
    names = []
    for column, values in zip(columns, _read(selection, columns, _spread(selection, count, piece_rows)), strict=True):
        pieces = _Pieces(column, values, amounts)
        classes = pieces.classes_in_all(count * piece_rows / rows)
        of_piece = pieces.divergence * classes / pieces.classes
        of_windows = of_piece * piece_rows / (window_rows * lanes) * (1 - window_rows * lanes / rows)
        # This is passed by two classes in 16 pieces that each have one, by ten in 50, and by many if a third is unseen.
        if of_windows > min(0.06 * (classes - 1) ** 0.5, 0.4) and (classes <= _MOST_CLASSES or pieces.is_label):
            names.append(column.name)
    return sorted(names, key=lambda name: (not _LABEL.search(name), name))


def _spread(selection: Selection, count: int, size: int) -> list[range]:
    """Return ranges of selected rows from the first to the last. Each starts with its row group, if that is near."""
    last, ranges = int(selection.edges[-1]) - size, []
    for start in np.linspace(0, last, count).astype(np.int64).tolist():
        first = int(selection.edges[selection.group_of(start)])
        is_near = start - first < last / count / 2 and start < last
        start = first if is_near else min(start, first + _DEEPEST_ROW)
        ranges.append(range(start, start + size))
    return list(dict.fromkeys(ranges))


def _read(selection: Selection, columns: Sequence[SourceColumn], ranges: Sequence[range]) -> list[list[pa.Array]]:
    """Return each column's values in each range, or evenly spaced ones of many."""
    reader = ColumnReader(selection.table)

    def of_group(some: list[range]) -> Iterator[list[pa.Array]]:
        for rows in some:
            table = pa.concat_tables(selection.read(rows, columns, reader=reader))
            yield [computable(values) for values in table.take(np.arange(0, len(rows), -(-len(rows) // _COUNTED_ROWS)))]

    # One thread reads a row group, so that it goes on from where it was.
    by_group = [list(some) for _, some in groupby(ranges, lambda rows: selection.group_of(rows.start)) if columns]
    try:
        found = [
            each for some in map_reads(selection.table, lambda some: list(of_group(some)), by_group) for each in some
        ]
    finally:
        reader.keep_only(())
    return [list(values) for values in zip(*found, strict=True)]


class _Pieces:
    """Counts a column's classes in some pieces. `divergence` is that of one piece from all, less what chance gives."""

    def __init__(self, column: SourceColumn, pieces: Sequence[pa.Array], amounts: bool) -> None:
        self.is_label = bool(_LABEL.search(column.name))
        values = pa.concat_arrays(pieces)
        piece = np.repeat(np.arange(len(pieces)), list(map(len, pieces)))[values.is_valid().to_numpy(False)]
        codes = self._codes(values.drop_null(), amounts)
        self.classes, self.divergence, self._pieces = int(codes.max(initial=0)) + 1, 0.0, len(np.unique(piece))
        cells, in_cells = np.unique(piece * self.classes + codes, return_counts=True)
        self._cells, in_pieces, in_classes = len(cells), np.bincount(piece), np.bincount(codes)
        if self.classes > 1 and len(codes) > 2 * self._cells:
            expected = in_pieces[cells // self.classes] * in_classes[cells % self.classes] / len(codes)
            by_chance = (self._pieces - 1) * (self.classes - 1)
            pearson = float(np.sum(in_cells**2 / expected)) - len(codes)
            self.divergence = max(pearson - by_chance - 4 * (2 * by_chance) ** 0.5, 0) / len(codes)

    def classes_in_all(self, share: float) -> float:
        """Estimate the dataset's classes from this share of it. If each piece has its own, the rest has more."""
        is_disjoint = self._cells < 1.5 * self.classes
        return max(self.classes, (self._cells - self._pieces) / share * is_disjoint)

    def _codes(self, values: pa.Array, amounts: bool) -> Array:
        if not len(values) or (not self.is_label and _TIME_VALUE.fullmatch(str(pc.min(values)))):
            return np.zeros(len(values), np.int64)
        encoded = values.dictionary_encode()
        codes: Array = encoded.indices.to_numpy().astype(np.int64)
        if amounts and self.is_label and len(encoded.dictionary) > len(values) / 2 and not types.is_text(values.type):
            numbers = values.to_numpy(zero_copy_only=False).astype(float)
            codes = np.digitize(numbers, np.unique(np.nanquantile(numbers, np.arange(1, _BINS) / _BINS)))
        return codes
