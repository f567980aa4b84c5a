"""Bounds on a column's values in each row group, from the footers' statistics."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rowfeed._parquet import types
from rowfeed._parquet.footer import read_arrow_metadata
from rowfeed._parquet.index import Index
from rowfeed._parquet.schema import ColumnPath, FileSchema, stores_as_is

# No value but NaN lies outside of them, though none need equal them. Text is bytes, and times are integers.
Bounds = tuple[Any, Any]


def read_bounds(
    index: Index, file: int, kinds: Mapping[ColumnPath, pa.DataType], footer: Callable[[int], Any] | None = None
) -> dict[ColumnPath, list[Bounds]]:
    """Return, for the columns that have bounds, those of each of a file's row groups, or a pair of None.

    `footer` gives a file's parsed footer, where the caller keeps some.
    """
    schema = index.schemas[index.file_schema[file]]
    nodes = {path: schema.nodes[path] for path, kind in kinds.items() if _has_bounds(schema, path, kind)}
    if not nodes or index.in_memory:
        return {}
    metadata = footer(file) if footer else read_arrow_metadata(index.files[file])
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    return {path: list(_bounds(groups, node.leaves[0], types.plain(node.type))) for path, node in nodes.items()}


def bounds_array(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Return one end of many bounds, as an array that compares as a column of type `kind` does."""
    kind = types.plain(kind)
    if types.is_text(kind):
        return pa.array(values, pa.large_binary())
    if pa.types.is_temporal(kind):
        return pa.array(values, pa.from_numpy_dtype(types.number_dtype(kind))).view(kind)
    return pa.array(values, kind)


def _has_bounds(schema: FileSchema, path: ColumnPath, kind: pa.DataType) -> bool:
    """Return whether the file's statistics are plain values of `kind`, the column's type over all files."""
    node, kind = schema.nodes.get(path), types.plain(kind)
    if node is None or len(node.leaves) != 1:
        return False
    own = types.plain(node.type)
    if own != kind and not any(family(own) and family(kind) for family in (pa.types.is_integer, types.is_text)):
        return False
    return own != pa.float16() and stores_as_is(schema.leaves[node.leaves[0]], own, types.stored_dtype(own))


def _bounds(groups: Iterable[pq.RowGroupMetaData], leaf: int, kind: pa.DataType) -> Iterator[Bounds]:
    is_unsigned, is_text = pa.types.is_unsigned_integer(kind), types.is_text(kind)
    for group in groups:
        statistics = group.column(leaf).statistics
        # PyArrow hides the statistics of writers that are known to have sorted wrongly.
        if statistics is None or not statistics.has_min_max:
            yield None, None
            continue
        low, high = statistics.min_raw, statistics.max_raw
        if is_unsigned:
            low, high = low % (1 << kind.bit_width), high % (1 << kind.bit_width)
        elif is_text:
            # A writer that cuts a long maximum short should round it up, and not all do.
            high += b"\xff"
        # This also fails for NaN, and for unsigned values that were sorted as signed.
        yield (low, high) if low <= high else (None, None)
