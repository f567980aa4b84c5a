"""Works out for a table in memory what a footer says of a file: its schema, its row groups and a digest.

All of it follows from the rows alone, and not from how they are chunked. Saved states depend on the size of the
row groups and on the digest, so neither may change.
"""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rowfeed._arrays import Array, edges_of
from rowfeed._parquet import types
from rowfeed._parquet.footer import CHUNK, Footer, FooterReader
from rowfeed._parquet.schema import FileSchema
from rowfeed._runtime.cores import share_of_cores
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.in_memory import memory_file
from rowfeed._tables.memory.reader import MemoryRows
from rowfeed._tables.scan import computable

# A window spans at least eight row groups, and each costs some Python for every column.
_GROUP_BYTES, _MOST_GROUP_ROWS = 16 << 20, 1 << 16
_SAMPLED_ROWS = 64
# A table up to this size is digested whole. Of a larger one, the largest columns are sampled.
_DIGESTED_BYTES, _DIGESTED_RANGES = 256 << 20, 256
_DIGEST_STEP_BYTES = 1 << 20
# A string or list that lies out of order takes as long to fetch as this many bytes take to digest.
_LEAST_VARYING_BYTES = 128


def footer_of(rows: MemoryRows) -> Footer:
    schema = _stored_schema(rows.schema)
    kinds = [schema.nodes[name,].type for name in rows.schema.names]
    # A repeated name cannot be read, so its type does not matter.
    kinds = [
        own.type if (own.name,) in schema.repeated_names else kind for own, kind in zip(rows.schema, kinds, strict=True)
    ]
    edges = np.append(np.arange(0, rows.count, _group_rows(rows, kinds)), rows.count)
    # [leaves, 3, groups]
    by_column = [_count(rows, number, kind, edges) for number, kind in enumerate(kinds)]
    chunks = np.zeros((len(edges) - 1, len(schema.leaves)), CHUNK)
    chunks["values"], chunks["nulls"], chunks["raw_size"] = np.concatenate(by_column).transpose(1, 2, 0)
    digest = hashlib.sha256(np.concatenate([edges, *(each.ravel() for each in by_column)]).astype("<i8").tobytes())
    for name, kind in zip(rows.schema.names, kinds, strict=True):
        digest.update(ascii([name, *_outline(kind)]).encode())
    columns = {number: (kinds[number], int(counts[:, 2].sum())) for number, counts in enumerate(by_column)}
    digest.update(digest_of_values(rows, columns, _DIGESTED_BYTES))
    return Footer(schema, np.diff(edges), chunks, digest.digest())


def digest_of_values(rows: MemoryRows, columns: Mapping[int, tuple[pa.DataType, int]], most_bytes: int) -> bytes:
    """Digest columns, given each one's type and bytes by its number. Beyond `most_bytes`, the largest are sampled."""

    def digest_of(place: tuple[int, range]) -> bytes:
        number, some = place
        digest = hashlib.sha256()
        for data in _content(rows.read(number, columns[number][0], some)):
            digest.update(data.data)
        return digest.digest()

    ranges = list(_digested_ranges(rows.count, columns, most_bytes))
    return b"".join(ordered_map(digest_of, ranges, share_of_cores()))


def _stored_schema(schema: pa.Schema) -> FileSchema:
    """Return the schema that the rows would have as Parquet, which has no seconds and only dictionaries of text."""
    file = pa.BufferOutputStream()
    pq.ParquetWriter(file, schema).close()
    return FooterReader().read(memory_file("The table", file.getvalue().to_pybytes())).schema


def _group_rows(rows: MemoryRows, kinds: list[pa.DataType]) -> int:
    sampled = range(0, rows.count, rows.count // _SAMPLED_ROWS + 1)
    arrays = (rows.read(number, kind, sampled) for number, kind in enumerate(kinds) if sampled)
    size = sum(int(counts[2, 0]) for array in arrays for counts in _leaf_counts(array, np.array([0, len(array)])))
    return max(1, min(_GROUP_BYTES * len(sampled) // max(size, 1), _MOST_GROUP_ROWS))


def _count(rows: MemoryRows, number: int, kind: pa.DataType, edges: Array) -> Array:
    """Return [leaves, 3, groups]: a column's values, nulls and bytes in the row groups between these edges."""
    column, totals = rows.column(number), np.zeros((len(types.leaf_types(kind)), 3, len(edges) - 1), np.int64)
    if types.number_dtype(kind) and not pa.types.is_dictionary(column.values.type) and not column.values.null_count:
        totals[0, 0], totals[0, 2] = np.diff(edges), np.diff(edges) * _width(kind)
    elif rows.order is None:
        for chunk, (start, stop) in zip(column.chunks, pairwise(column.edges.tolist()), strict=True):
            first, end = np.searchsorted(edges, [start, stop - 1], side="right")
            for group in range(first - 1, end):
                piece = chunk[max(edges[group], start) - start : edges[group + 1] - start]
                totals[..., group : group + 1] += list(_leaf_counts(piece, np.array([0, len(piece)])))
    else:
        for chunk, its_rows, places in column.by_chunk(rows.order):
            groups = places // edges[1]
            for total, counts in zip(totals, _leaf_counts(chunk, np.arange(len(chunk) + 1)), strict=True):
                for measure in range(3):
                    np.add.at(total[measure], groups, counts[measure, its_rows])
    return totals


def _leaf_counts(array: pa.Array, edges: Array) -> Iterator[Array]:
    """Yield for each leaf [3, ranges]: the values, nulls and bytes between these edges, as Parquet counts them."""
    array = _unwrapped(array)
    if pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from _leaf_counts(field, edges)
    elif pa.types.is_nested(array.type):
        lengths = array.value_lengths().fill_null(0).to_numpy()
        # An empty or null list is one null value.
        empty = _sums(lengths == 0, edges)
        for counts in _leaf_counts(array.flatten(), edges_of(lengths)[edges]):
            counts[:2] += empty
            yield counts
    else:
        values, nulls = np.diff(edges), np.zeros(len(edges) - 1, np.int64)
        if array.null_count or pa.types.is_dictionary(array.type):
            nulls = _sums(array.is_null().to_numpy(zero_copy_only=False), edges)
        if types.is_text(types.plain(array.type)):
            size = _sums(_text_lengths(array), edges) + 4 * (values - nulls)
        else:
            size = (values - nulls) * _width(array.type)
        yield np.stack([values, nulls, size])


def _digested_ranges(
    rows: int, columns: Mapping[int, tuple[pa.DataType, int]], left: int
) -> Iterator[tuple[int, range]]:
    """Yield columns' numbers, with ranges of their rows. Small columns leave their share of `left` to larger ones."""
    costs = {
        number: max(size, 1 if types.number_dtype(kind) else rows * _LEAST_VARYING_BYTES, 1)
        for number, (kind, size) in columns.items()
    }
    for done, number in enumerate(sorted(costs, key=costs.__getitem__)):
        share = min(costs[number], left // (len(costs) - done))
        left -= share
        if share == costs[number]:
            step = max(1, rows * _DIGEST_STEP_BYTES // share)
            yield from ((number, range(start, min(start + step, rows))) for start in range(0, rows, step))
        else:
            count = max(2, min(16 * share // _DIGEST_STEP_BYTES, _DIGESTED_RANGES), share // _DIGEST_STEP_BYTES)
            step = max(1, rows * share // costs[number] // count)
            starts = ((rows - step) * place // (count - 1) for place in range(count))
            yield from ((number, range(start, start + step)) for start in starts)


def _content(array: pa.Array) -> Iterator[Array]:
    """Yield bytes that stand for the values, however Arrow has laid them out."""
    array = _unwrapped(array)
    if pa.types.is_dictionary(array.type):
        array = computable(array)
    if array.null_count:
        yield np.packbits(array.is_null().to_numpy(zero_copy_only=False))
        array = array.drop_null()
    if not len(array):
        return
    if pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from _content(field)
    elif pa.types.is_nested(array.type):
        yield array.value_lengths().to_numpy().astype("<i8")
        yield from _content(array.flatten())
    elif types.is_text(array.type):
        # In older PyArrow, a cast of a slice makes offsets for all rows before it too.
        width = 4 if array.type in (pa.string(), pa.binary()) else 8
        array = array if width == 4 else array.cast(pa.large_binary())
        _, offsets, data = array.buffers()
        edges = np.frombuffer(offsets, f"i{width}", len(array) + 1, width * array.offset)
        yield np.diff(edges).astype("<i8")
        yield np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
    elif pa.types.is_boolean(array.type):
        yield array.to_numpy(zero_copy_only=False)
    else:
        width = array.type.byte_width
        yield np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width)


def _outline(kind: pa.DataType) -> Iterator[str]:
    """Describe a type, without what only libraries disagree on: widths of offsets, and names of elements."""
    kind = types.plain(types.storage(kind))
    if pa.types.is_nested(kind):
        yield ascii(kind.names) if pa.types.is_struct(kind) else "list"
        for place in range(kind.num_fields):
            yield from _outline(kind.field(place).type)
    else:
        yield str(kind).removeprefix("large_")


def _unwrapped(array: pa.Array) -> pa.Array:
    """Return an extension array's storage, and a map as a list of structs."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    return array.view(pa.list_(array.type.field(0))) if pa.types.is_map(array.type) else array


def _width(kind: pa.DataType) -> int:
    """Return the bytes of a number. Times are counted alike, since Parquet changes the width of some."""
    dtype = types.number_dtype(kind)
    if dtype is None:
        return 0
    return 8 if pa.types.is_temporal(types.plain(kind)) else dtype.itemsize


def _text_lengths(array: pa.Array) -> Array:
    if pa.types.is_dictionary(array.type):
        lengths = pa.array(_text_lengths(array.dictionary)).take(array.indices)
    elif array.type in (pa.string_view(), pa.binary_view()):
        # A view is 16 bytes, and starts with its length.
        views = np.frombuffer(array.buffers()[1] or b"", np.int32, 4 * len(array), 16 * array.offset)
        lengths = pa.array(views[::4] * array.is_valid().to_numpy(zero_copy_only=False))
    else:
        lengths = pc.binary_length(array)
    result: Array = lengths.fill_null(0).to_numpy()
    return result


def _sums(values: Array, edges: Array) -> Array:
    return np.diff(edges_of(values)[edges])
