"""Finds the columns by which rows are stored so sorted or grouped that windows of a few row groups mix them poorly.

A window is a few pieces of the dataset, taken at random. Its mean is off by as much as that of a uniform sample of
`pieces / share` rows, where `share` is the part of a column's variance that lies between pieces. That share is 1 for
sorted data, and nothing beyond chance for mixed data, which a glance at a few places shows. Only the columns that fail
the glance, or that the footers give away, are sampled all over the dataset.

Every rank must come to the same answer, so nothing here may depend on timing, or on where the files lie.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._arrays import Array
from rowfeed._errors import DataError
from rowfeed._order import hashing
from rowfeed._order.windows import GROUPS_PER_WINDOW
from rowfeed._parquet import types
from rowfeed._parquet.bounds import Bounds, read_bounds
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.retries import StoreError
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.scan import computable
from rowfeed._tables.selection import Selection
from rowfeed._tables.table import ColumnReader

Result = TypeVar("Result")

_LABEL = re.compile(r"(^|[\W_])(labels?|targets?|class|category|y)($|[\W_])", re.IGNORECASE)
_ID = re.compile(r"(^|[\W_])(id|index|idx|row|key|episode)s?($|[\W_])", re.IGNORECASE)
_TIME = re.compile(
    r"(^|[\W_])(t|step|time|timestamp|ts|dt|ds|date|year|month|week|day|hour|minute|second)s?($|[\W_])", re.IGNORECASE
)
# Dates as text or as numbers, and seconds or less since 1970.
_TIME_VALUE = re.compile(r"\d{4}-\d\d-\d\d.*|(19|20)\d{6}|\d{10,}(\.\d+)?")
# Integers that count up through more values than this are ids, and longer text is no class.
_MOST_CLASSES, _WIDEST_CLASS = 2500, 128
# A column such as `topic_id` with no more values than this holds classes, whatever its name says.
_FEWEST_IDS = 64

# Windows that are as good as a uniform sample of the first size stay as they are. Stripes aim at the second.
_GOOD_SAMPLE, _STRIPED_SAMPLE = 1024, 4096
_NEARLY_ALL = 0.999
_FEWEST_STRIPES, _MOST_STRIPES = 64, 1024
# Each stripe costs a window a page of each column, so a table with more columns than this gets fewer.
_NARROW_COLUMNS, _MOST_WIDE_STRIPES = 32, 256

_GLANCES, _GLANCE_ROWS = 6, 1024
_GLANCE_BYTES, _FEWEST_GLANCED, _MOST_GLANCED, _MOST_SAMPLED = 16 << 20, 4, 64, 6
_PIECES, _LEAST_PIECE_ROWS, _MOST_PIECE_ROWS, _COUNTED_ROWS = 128, 32, 1 << 16, 256
# PyArrow takes microseconds for each chunk's statistics.
_MOST_FOOTERS, _MOST_BOUNDS = 32, 1 << 13


def stripes_needed(selection: Selection, columns: Sequence[SourceColumn], window_rows: int) -> dict[str, int]:
    """Return the columns that windows of row groups would mix poorly, each with the stripes that mix it well."""
    # A batch is a small part of a window, and needs no more stripes than it has rows.
    most = min(_MOST_STRIPES if len(columns) <= _NARROW_COLUMNS else _MOST_WIDE_STRIPES, window_rows // 4)
    rows, columns = int(selection.edges[-1]), [column for column in columns if _is_scalar(selection, column)]
    if not columns or rows < 2 * GROUPS_PER_WINDOW:
        return {}
    # The answer must hold on any world size, and a rank's window is no larger than its share of the rows.
    window = min(window_rows, rows // GROUPS_PER_WINDOW)
    pieces = max(window * int(np.count_nonzero(selection.group_rows)) // rows, GROUPS_PER_WINDOW)
    piece_rows = min(max(window // pieces, _LEAST_PIECE_ROWS), _MOST_PIECE_ROWS, rows // GROUPS_PER_WINDOW)
    prober, needed = _Prober(selection), {}
    try:
        odd_groups = prober.odd_groups(columns)
        for column in _suspects(prober, columns, odd_groups):
            ranges = _spread(selection, min(_PIECES, rows // piece_rows), piece_rows, odd_groups.get(column, ()))
            (samples,) = prober.read([column], ranges, _COUNTED_ROWS)
            runs = [sample.run for sample in samples]
            if _counts_up(column, runs, rows):
                continue
            of_runs, of_pieces = _Variance(runs), _Variance([sample.picks for sample in samples])
            # The picks may miss a very rare class. Sorting puts it at an end, and a run lies there.
            between = of_runs.between if of_pieces.commonest > _NEARLY_ALL else of_pieces.between
            if between * _GOOD_SAMPLE > pieces:
                needed[column.name] = max(_stripes(of_runs, most), _stripes(of_pieces, most))
    finally:
        prober.close()
    return needed


def _is_scalar(selection: Selection, column: SourceColumn) -> bool:
    """Whether a column has numbers or short text that are not times."""
    kind, table = types.plain(column.type), selection.table
    if column.conflict or pa.types.is_temporal(kind):
        return False
    if types.is_string(kind):
        return table.extent(column).bytes <= _WIDEST_CLASS * table.rows
    return types.number_dtype(kind) is not None


def _suspects(
    prober: "_Prober", columns: Sequence[SourceColumn], odd_groups: Mapping[SourceColumn, list[int]]
) -> list[SourceColumn]:
    """Return the columns that are worth a large sample, the likeliest first."""
    selection = prober.selection
    index, rows = selection.table.index, int(selection.edges[-1])

    def glance_bytes(column: SourceColumn) -> int:
        size = 0 if index.in_memory else int(index.chunks(column.path)["raw_size"].sum())
        return size * _GLANCES // max(len(index.rows), _GLANCES)

    def rank(column: SourceColumn) -> tuple[bool, bool, bool, int]:
        return not _LABEL.search(column.name), column not in odd_groups, column not in outermost, glance_bytes(column)

    # Of a large table, only some columns are affordable. Labels are often first or last, and small once sorted.
    outermost = columns[0], columns[-1]
    columns = sorted(columns, key=rank)
    affordable = bisect_right(list(accumulate(map(glance_bytes, columns))), _GLANCE_BYTES)
    columns = columns[: min(max(affordable, _FEWEST_GLANCED), _MOST_GLANCED)]
    ranges = _spread(selection, _GLANCES, min(_GLANCE_ROWS, rows // _GLANCES))
    ranks = {}
    for column, samples in zip(columns, prober.read(columns, ranges, _GLANCE_ROWS), strict=True):
        runs = [sample.run for sample in samples]
        if not _counts_up(column, runs, rows):
            variance = _Variance(runs)
            # A glance at one value may have missed a rare class.
            if variance.between or variance.commonest > _NEARLY_ALL or column in odd_groups:
                ranks[column] = not _LABEL.search(column.name), -variance.between, column not in odd_groups
    return sorted(ranks, key=ranks.__getitem__)[:_MOST_SAMPLED]


def _counts_up(column: SourceColumn, pieces: Sequence[pa.Array], rows: int) -> bool:
    """Whether these runs of consecutive rows are those of an id or a time, which need not be mixed."""
    pieces = [piece.drop_null() for piece in pieces if piece.null_count < len(piece)]
    if not pieces or _LABEL.search(column.name):
        return False
    values = pa.concat_arrays(pieces)
    if _TIME_VALUE.fullmatch(str(pc.min(values))):
        return True
    if _TIME.search(column.name) or (_ID.search(column.name) and len(values.unique()) > _FEWEST_IDS):
        # Events are often logged a little out of order, so the trend is enough.
        return _mostly_rises(values) or _mostly_rises(pa.concat_arrays([piece[:1] for piece in pieces]))
    if not pa.types.is_integer(values.type) or not _mostly_rises(values):
        return False
    rises = sum(pc.greater(piece[1:], piece[:-1]).true_count for piece in pieces)
    return bool(rises / len(values) > min(_MOST_CLASSES / rows, 0.5))


def _mostly_rises(values: pa.Array) -> bool:
    """Ids start again with a file or an episode, and files need not be listed in the order of their ids."""
    rises, falls = (compare(values[1:], values[:-1]).true_count for compare in (pc.greater, pc.less))
    return bool(rises > 4 * falls)


def _stripes(variance: "_Variance", most: int) -> int:
    """Return the fewest stripes, as a power of two, whose slices together are as good as a large uniform sample."""
    if variance.adjacent < variance.between / 4:
        # The values change slowly, so a stripe's own variance falls with its length.
        count = (_STRIPED_SAMPLE * variance.adjacent * variance.pieces / 3) ** 0.5
    else:
        count = _STRIPED_SAMPLE * variance.adjacent
    stripes = max(min(int(count), most), _FEWEST_STRIPES)
    return 1 << (stripes - 1).bit_length()


def _spread(selection: Selection, count: int, size: int, groups: Iterable[int] = ()) -> list[range]:
    """Return a range of rows in each of `count` equal parts. They take in both ends, and the starts of `groups`."""
    rows = int(selection.edges[-1])
    edges = np.array([rows * part // count for part in range(count + 1)])
    lasts = edges[1:] - size
    # At random, so that files that are sorted alike are not all met at the same class.
    starts = edges[:-1] + _random(count) % (lasts - edges[:-1] + 1)
    for start in (*selection.edges[list(groups)].tolist(), 0, rows - 1):
        part = np.searchsorted(edges, start, side="right") - 1
        starts[part] = min(start, lasts[part])
    return [range(start, start + size) for start in starts.tolist()]


def _random(count: int, key: int = 0) -> Array:
    return (hashing.draws(hashing.key(key), np.arange(count)) >> np.uint64(1)).astype(np.int64)


class _Sample(NamedTuple):
    """Some of the values in a range of rows."""

    run: pa.Array  # consecutive ones: its first, or its last if the dataset ends with it
    picks: pa.Array  # as many, from all over it


class _Prober:
    """Reads footers and rows here and there, and passes over what is damaged."""

    def __init__(self, selection: Selection) -> None:
        self.selection, self._table, self._reader = selection, selection.table, ColumnReader(selection.table)
        # Each thread holds some megabytes of pages. More threads help only to wait for a server.
        self._threads = 2 if selection.table.index.is_local else 8

    def close(self) -> None:
        self._reader.keep_only(())
        pa.default_memory_pool().release_unused()

    def odd_groups(self, columns: Sequence[SourceColumn]) -> dict[SourceColumn, list[int]]:
        """Return the columns whose bounds set some row groups apart, with those row groups, the rarest kind last."""
        index, group_rows = self._table.index, self.selection.group_rows
        # The bounds of a few rows differ by chance.
        is_large = group_rows >= min(_LEAST_PIECE_ROWS, group_rows.max())
        files = np.unique(index.file[is_large])
        kinds = {each.path: each.type for each in columns if each.by_file is None}
        count = min(_MOST_FOOTERS, _MOST_BOUNDS * len(index.files) // (len(index.rows) * max(len(kinds), 1)))
        stride = -(-len(files) // max(count, 1))
        files = files[::stride].tolist()
        read = partial(_unless_damaged, partial(read_bounds, index, kinds=kinds, footer=self._reader.footer))
        bounds: dict[SourceColumn, dict[int, Bounds]] = {column: {} for column in columns}
        for file, found in zip(files, ordered_map(read, files, self._threads), strict=True):
            first = int(np.searchsorted(index.file, file))
            for column in columns:
                bounds[column].update(enumerate((found or {}).get(column.path, ()), first))
        for column in columns:
            if column.by_file is not None:
                values = column.by_file.take(index.file).to_pylist()
                bounds[column] = dict(enumerate(zip(values, values, strict=True)))
        known = {
            column: {group: pair for group, pair in its.items() if is_large[group] and pair[0] is not None}
            for column, its in bounds.items()
        }
        return {column: groups for column, its in known.items() if (groups := _set_apart(its))}

    def read(self, columns: Sequence[SourceColumn], ranges: Sequence[range], most: int) -> list[list[_Sample]]:
        """Return for each column a sample of at most `most` values from each range."""

        def sample(column: SourceColumn, rows: range) -> _Sample:
            values = pa.concat_tables(self.selection.read(rows, [column], reader=self._reader)).column(0)
            step = -(-len(rows) // most)
            picks = np.arange(len(rows) // step) * step + _random(len(rows) // step, rows.start) % step
            run = np.arange(len(rows))[-most:] if rows.stop == self.selection.edges[-1] else np.arange(len(rows))[:most]
            return _Sample(_taken(values, run), _taken(values, picks))

        def of_chunk(task: tuple[SourceColumn, list[range]]) -> list[_Sample]:
            column, some = task
            found = [_unless_damaged(partial(sample, column), rows) for rows in some]
            self._reader.close_cursor(self.selection.group_of(some[-1].stop - 1), column)
            return [each for each in found if each]

        # One thread reads a chunk, so that it goes on from where it was.
        by_group = [list(some) for _, some in groupby(ranges, lambda rows: self.selection.group_of(rows.start))]
        found = list(ordered_map(of_chunk, [(column, some) for some in by_group for column in columns], self._threads))
        return [[each for some in found[number :: len(columns)] for each in some] for number in range(len(columns))]


def _set_apart(bounds: Mapping[int, Bounds]) -> list[int]:
    """Return a row group for each value that fills one, and two whose values do not overlap, if there are such."""
    if len(set(bounds.values())) < 2:
        return []
    lowest, highest = min(bounds, key=lambda group: bounds[group][1]), max(bounds, key=lambda group: bounds[group][0])
    if bounds[lowest][1] > bounds[highest][0]:
        return []
    by_value = {pair: group for group, pair in bounds.items()}
    commonest = (pair for pair, _ in Counter(bounds.values()).most_common())
    return [lowest, highest, *(by_value[low, high] for low, high in commonest if low == high)]


def _unless_damaged(read: Callable[..., Result], place: object) -> Result | None:
    """Return what is read, or None. All ranks meet damage alike, and the loader reports it at its place in the order.

    A failure of the store is raised, since the other ranks may not have met it.
    """
    try:
        return read(place)
    except DataError as error:
        cause = error.__cause__ or error
        if isinstance(cause, StoreError) or getattr(cause, "errno", None):
            raise
        return None


def _taken(values: pa.ChunkedArray, rows: Array) -> pa.Array:
    """Return these rows, in a type that can be compared."""
    # Given a NumPy array, PyArrow would import pandas, which takes longer than the first batch.
    array = computable(values.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)])))
    if pa.types.is_decimal(array.type):
        return types.decimals_as_floats(array)
    return array.cast(pa.large_string()) if types.is_string(array.type) else array


class _Variance:
    """The shares of a column's variance that lie `between` some pieces, and between `adjacent` ones, beyond chance.

    A column counts both as classes, by their frequencies, and as amounts, by their ranks. The larger share holds.
    """

    def __init__(self, pieces: Sequence[pa.Array]) -> None:
        self.pieces, self.between, self.adjacent = len(pieces), 0.0, 0.0
        self.commonest = 0.0  # the share of the rows that have the commonest value
        if len(pieces) < 2:
            return
        values = pa.concat_arrays(pieces)
        # [pieces, rows]: each value's number among the distinct ones, in their order. Null is one of them.
        _, from_one = pc.rank(values, tiebreaker="dense").buffers()  # `to_numpy` would import pandas
        codes = np.frombuffer(from_one, np.int64, len(values)).reshape(len(pieces), -1) - 1
        counts = np.bincount(codes.ravel())
        classes, self.commonest = len(counts), counts.max() / codes.size
        if classes == 1:
            return
        if not types.is_string(values.type):
            ranks = (np.cumsum(counts) - counts / 2)[codes]
            self._add(((ranks - ranks.mean()) / ranks.std()).mean(axis=1, keepdims=True), 1, codes.shape[1])
        if classes <= min(codes.size // 2, _COUNTED_ROWS * _PIECES // 4):
            cells = (codes + classes * np.arange(len(pieces))[:, None]).ravel()
            found = np.bincount(cells, minlength=len(pieces) * classes).reshape(len(pieces), -1) / codes.shape[1]
            shares = counts / codes.size
            self._add((found - shares) / np.sqrt(shares), classes - 1, codes.shape[1])

    def _add(self, means: Array, freedom: int, rows: int) -> None:
        """Take in [pieces, features]: the means of centred features, whose variances add up to `freedom`."""
        pieces, by_chance = len(means), (len(means) - 1) * freedom
        chi_square = float((means**2).sum()) * rows
        # Five standard deviations, and room for two rows of a rare class that happen to share a piece.
        if chi_square > by_chance + 5 * (2 * by_chance) ** 0.5 + pieces:
            self.between = max(self.between, (chi_square - by_chance) / (pieces * rows * freedom))
            adjacent = float((np.diff(means, axis=0) ** 2).sum()) / (2 * (pieces - 1) * freedom)
            self.adjacent = max(self.adjacent, adjacent - (1 - min(self.between, 1)) / rows)
