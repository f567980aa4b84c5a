"""Works out what a column holds: its elements, and for lists whether they share one shape."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from rowfeed._datasets.catalog import SourceColumn
from rowfeed._datasets.table import ColumnReader, FileTable
from rowfeed._errors import DataError
from rowfeed._kernels.memory import SLACK
from rowfeed._kernels.tables import NULL_LENGTH, SPAN_BYTES, Array
from rowfeed._parquet import types
from rowfeed._parquet.direct import Decoder
from rowfeed._runtime.pages import reserve
from rowfeed._windows import arrow_values
from rowfeed._windows.fields import LIST, Block, Field

# How much of the first row group is read, at open, to see its lists' lengths.
_SAMPLE_VALUES = 1 << 17


@dataclass(frozen=True)
class Structure:
    element: pa.DataType
    # The length of each level of lists, outermost first; None where the type does not fix it.
    sizes: tuple[int | None, ...] = ()
    is_vector: bool = False
    is_tensor: bool = False

    @property
    def depth(self) -> int:
        return 1 if self.is_tensor else len(self.sizes)

    @property
    def is_fixed(self) -> bool:
        return None not in self.sizes

    def flattener(self, shape: tuple[int, ...]) -> Callable[[pa.Array], pa.Array] | None:
        """What makes plain lists of numbers of the column's values, unless they are that already."""
        if self.is_vector:
            return arrow_values.densify_vectors
        return partial(arrow_values.flatten_nested, sizes=shape[1:]) if self.depth > 1 else None


def structure(kind: pa.DataType) -> Structure:
    if types.is_spark_vector(kind):
        return Structure(pa.float64(), (None,), is_vector=True)
    if isinstance(kind, pa.FixedShapeTensorType) and sorted(kind.permutation or []) == (kind.permutation or []):
        return Structure(kind.value_type, tuple(kind.shape), is_tensor=True)
    sizes = []
    while types.is_list(kind):
        sizes.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    return Structure(types.plain(kind), tuple(sizes))


def has_one_length(table: FileTable, column: SourceColumn) -> bool:
    """Whether the footers and the start of the first row group show lists of one length."""
    filled = table.index.rows > 0
    values, rows = table.index.chunks(column.path)["values"][filled], table.index.rows[filled]
    if not len(rows) or np.any(values != rows * (values[0] // rows[0])):
        return False
    lengths = _direct_lengths(table, column)
    if lengths is None:
        lengths = _sample(table, column).value_lengths().fill_null(NULL_LENGTH).to_numpy()
    return bool(np.all(lengths == values[0] // rows[0]))


def dense_shape(table: FileTable, column: SourceColumn, asked: tuple[int, ...] | None) -> tuple[int, ...]:
    """The shape of one row: as asked, as the type fixes it, or that of the first list."""
    form = structure(column.type)
    if asked is not None and -1 not in asked and not form.is_fixed and form.depth in (1, len(asked)):
        return asked
    found = tuple(size or 0 for size in form.sizes) if form.is_fixed else _first_shape(table, column, form)
    if asked is None:
        return found
    rest = math.prod(size for size in asked if size != -1)
    shape = tuple(math.prod(found) // max(rest, 1) if size == -1 else size for size in asked)
    if asked.count(-1) > 1 or math.prod(shape) != math.prod(found) or (form.depth > 1 and shape != found):
        raise ValueError(f"Column {column.name!r} has rows of shape {found}, which do not fit shape={asked}.")
    return shape


def _first_shape(table: FileTable, column: SourceColumn, form: Structure) -> tuple[int, ...]:
    if not table.rows:
        return (0,) * form.depth
    if form.depth == 1 and (lengths := _direct_lengths(table, column)) is not None and lengths[0] != NULL_LENGTH:
        return (int(lengths[0]),)
    for skipped in range(min(int(np.count_nonzero(table.index.rows)), 64)):
        lists = _sample(table, column, skipped).drop_null()[:1]
        if len(lists):
            lists, shape = arrow_values.densify_vectors(lists) if form.is_vector else lists, []
            for _ in range(form.depth):
                lists = lists.drop_null()[:1].flatten()
                shape.append(len(lists))
            return tuple(shape)
    raise ValueError(f"Column {column.name!r} starts with null lists only, so their length is unknown. Give shape=.")


def _sampled_rows(table: FileTable, column: SourceColumn, skipped: int) -> tuple[int, int]:
    """A row group that has rows, and how many of them to look at."""
    index = table.index
    group = int(np.flatnonzero(index.rows)[skipped])
    rows, values = int(index.rows[group]), int(index.chunks_in(group, column.path)["values"].sum())
    return group, min(rows, rows * _SAMPLE_VALUES // max(values, 1) + 1)


def _direct_lengths(table: FileTable, column: SourceColumn) -> Array | None:
    """The sampled lists' lengths, if the direct decoder gives them. PyArrow would decompress a giant page whole."""
    dtype = types.stored_dtype(column.type.value_type) if types.is_list(column.type) else None
    if dtype is None:
        return None
    direct, (group, rows) = Block(0, [Field(column, LIST, dtype)], table).direct, _sampled_rows(table, column, 0)
    if not direct.possible[group, 0]:
        return None
    jobs, file = direct.jobs(np.array([group]), np.array([0]), np.array([rows]), {})[0], table.index.file_of(group)
    jobs["heap"], jobs["heap_size"] = rows * SPAN_BYTES, 4 * _SAMPLE_VALUES * dtype.itemsize
    target = reserve(int(jobs["heap"][0] + jobs["heap_size"][0]) + SLACK)
    chunks = table.index.chunks_in(group, column.path)[["start", "size"]].tolist()
    with closing(file.store.open(file, [(start, start + size) for start, size in chunks])) as handle:
        problems = Decoder(reserve).run(jobs, target, {int(table.index.file[group]): handle}, {})
    return None if problems else target[: rows * SPAN_BYTES].view(np.int64)[1::3]


def _sample(table: FileTable, column: SourceColumn, skipped: int = 0) -> pa.Array:
    (group, rows), reader = _sampled_rows(table, column, skipped), ColumnReader(table)
    try:
        return pa.concat_arrays(list(reader.read(group, column, 0, rows)))
    except DataError as error:
        raise table.index.error(group, column.name, str(error)) from error.__cause__
    finally:
        reader.keep_only(())
