"""A uniform shuffle of more rows than fit in memory.

Each row gets a random 64-bit key from the seed and its position, and the output is the rows in the order
of their keys. Keys are distinct, so that order follows from the seed and the number of rows alone.

The sort takes two passes. The first sorts each chunk of the input, and writes it as one piece for each
bucket, which is a range of keys. The second joins one bucket's pieces at a time, and sorts those. A
chunk's file is its pieces, as Arrow streams, and then the int64 offsets of their edges.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from rowfeed._jobs.parquet_parts import serialized
from rowfeed._order import hashing
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import StoredFile, read_bytes

# The first part of the key, apart from those that the loader uses.
_RESHARD = 0x7265_7368_6172_64


def scatter(tables: Iterable[pa.Table], first_row: int, seed: int, buckets: int, file: BinaryIO) -> None:
    table = pa.concat_tables(map(_decoded, tables)).combine_chunks()
    keys = hashing.draws(hashing.key(_RESHARD, seed), np.arange(first_row, first_row + len(table)))
    order = np.argsort(keys)
    keys = keys[order]
    table = table.take(order).append_column("key", pa.array(keys))
    bucket = ((keys >> 32) * np.uint64(buckets)) >> 32
    sizes = [0]
    for start, stop in pairwise(np.searchsorted(bucket, np.arange(buckets + 1, dtype=np.uint64))):
        sizes.append(file.write(serialized(table.slice(start, stop - start))) if stop > start else 0)
    file.write(np.cumsum(sizes, dtype="<i8").tobytes())


def gather(
    chunks: Sequence[StoredFile], wanted: range, buckets: int, schema: pa.Schema, step: int
) -> Iterator[pa.Table]:
    """Yield the rows of these buckets in their final order, `step` at a time."""

    def read(chunk: StoredFile, start: int, stop: int) -> bytearray:
        if start == stop:
            return bytearray()
        with closing(chunk.store.open(chunk)) as handle:
            return read_bytes(handle, int(start), int(stop - start))

    def edges_in(chunk: StoredFile) -> list[int]:
        start = chunk.size - 8 * (buckets + 1 - wanted.start)
        edges: list[int] = np.frombuffer(read(chunk, start, start + 8 * (len(wanted) + 1)), "<i8").tolist()
        return edges

    each: Any = map if all(chunk.store.is_local for chunk in chunks) else ordered_map
    edges = np.array(list(each(edges_in, chunks)), np.int64).reshape(len(chunks), len(wanted) + 1)
    for starts, stops in pairwise(edges.T):
        pieces = each(lambda place: read(*place), zip(chunks, starts, stops, strict=True))
        yield from _sorted(filter(None, pieces), schema, step)


def _sorted(pieces: Iterable[bytearray], schema: pa.Schema, step: int) -> Iterator[pa.Table]:
    tables = [pa.ipc.open_stream(pa.py_buffer(piece)).read_all() for piece in pieces]
    if not tables:
        return
    table = pa.concat_tables(tables).combine_chunks()
    tables.clear()
    order = np.argsort(table.column(-1).to_numpy())
    table = table.remove_column(len(schema))
    for start in range(0, len(order), step):
        yield table.take(order[start : start + step]).cast(schema)


def _decoded(table: pa.Table) -> pa.Table:
    """Decode dictionaries, which each piece would repeat. An ordered one stays, since its order means something."""
    kinds = [
        kind.value_type if pa.types.is_dictionary(kind) and not kind.ordered else kind for kind in table.schema.types
    ]
    return table.cast(pa.schema(zip(table.column_names, kinds, strict=True)))
