"""Sorts more rows than fit in memory, by the words that an order gives them.

The sort takes two passes. The first sorts each chunk of the input, and writes it as one piece for each
bucket, which is a range of the last word. The second joins one bucket's pieces at a time, and sorts those.
A chunk's file is its pieces, as Arrow streams with the words as last columns, and then the int64 offsets of
their edges.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rowfeed._jobs.parquet_parts import serialized
from rowfeed._jobs.reshard.orders import ByKey, Order, Words
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import StoredFile, read_bytes


def scatter(tables: Iterable[pa.Table], rows: NDArray[np.int64], order: Order, buckets: int, file: BinaryIO) -> None:
    """Write a chunk's file. `rows` are the numbers that these rows have in the input."""
    table = pa.concat_tables(map(_decoded, tables)).combine_chunks()
    words = order.words(table, rows)
    places = _sorting(words, order)
    table, keys = table.take(places), words[-1][places]
    for word in words:
        table = table.append_column("key", pa.array(word[places]))
    bucket = ((keys >> 32) * np.uint64(buckets)) >> 32
    sizes = [0]
    for start, stop in pairwise(np.searchsorted(bucket, np.arange(buckets + 1, dtype=np.uint64))):
        sizes.append(file.write(serialized(table.slice(start, stop - start))) if stop > start else 0)
    file.write(np.cumsum(sizes, dtype="<i8").tobytes())


def gather(
    chunks: Sequence[StoredFile], order: Order, wanted: range, buckets: int, schema: pa.Schema, step: int, limit: int
) -> Iterator[pa.Table]:
    """Yield the rows of these buckets in their final order, `step` at a time, with the pieces' first columns.

    Keys with many rows make large buckets, of which about `limit` bytes are held at a time.
    """

    def read(chunk: StoredFile, start: int, stop: int) -> bytearray:
        if start == stop:
            return bytearray()
        with closing(chunk.store.open(chunk)) as handle:
            return read_bytes(handle, int(start), int(stop - start))

    def edges_in(chunk: StoredFile) -> list[int]:
        start = chunk.size - 8 * (buckets + 1 - wanted.start)
        edges: list[int] = np.frombuffer(read(chunk, start, start + 8 * (len(wanted) + 1)), "<i8").tolist()
        return edges

    def pieces(starts: Iterable[int], stops: Iterable[int], mapped: Any = map) -> Iterator[pa.Table]:
        found = mapped(lambda place: read(*place), zip(chunks, starts, stops, strict=True))
        return (pa.ipc.open_stream(pa.py_buffer(piece)).read_all() for piece in found if piece)

    each: Any = map if all(chunk.store.is_local for chunk in chunks) else ordered_map
    edges = np.array(list(each(edges_in, chunks)), np.int64).reshape(len(chunks), len(wanted) + 1)
    for starts, stops in pairwise(edges.T):
        if isinstance(order, ByKey) and not order.first_only and (stops - starts).sum() > limit:
            tables = _sorted_in_parts(partial(pieces, starts, stops), order, step, limit // 2)
        else:
            tables = _sorted(pieces(starts, stops, each), order, step)
        yield from (table.select(range(len(schema))).cast(schema) for table in tables)


def _sorting(words: Sequence[Words], order: Order) -> NDArray[np.intp]:
    """Return the places of the rows that stay, in order."""
    if not isinstance(order, ByKey):
        return np.argsort(words[-1])
    places = np.lexsort(words)
    if order.first_only:
        hashes = np.stack(words[1:], axis=1)[places]
        return np.delete(places, 1 + np.flatnonzero((hashes[1:] == hashes[:-1]).all(axis=1)))
    return places


def _sorted(pieces: Iterable[pa.Table], order: Order, step: int) -> Iterator[pa.Table]:
    if not (tables := list(pieces)):
        return
    table = pa.concat_tables(tables).combine_chunks()
    tables.clear()
    places = _sorting([word.to_numpy() for word in table.columns[-order.word_count :]], order)
    for start in range(0, len(places), step):
        yield table.take(places[start : start + step])


def _sorted_in_parts(
    pieces: Callable[[], Iterator[pa.Table]], order: ByKey, step: int, size: int
) -> Iterator[pa.Table]:
    """Sort a bucket by reading it once for each range of keys that has about `size` bytes, or is one larger key."""
    found, sizes = [], []
    for piece in pieces():
        keys, counts = np.unique(piece.column(-1).to_numpy(), return_counts=True)
        found.append(keys)
        sizes.append(counts * (piece.nbytes / len(piece)))
    keys, places = np.unique(np.concatenate(found), return_inverse=True)
    key_bytes = np.bincount(places, np.concatenate(sizes))
    is_cut = (key_bytes[1:] > size) | (np.diff((np.cumsum(key_bytes) - key_bytes) // size) > 0)
    for part in np.split(keys, 1 + np.flatnonzero(is_cut)):
        tables = (_within(piece, part[0], part[-1]) for piece in pieces())
        # The chunks follow the stored order, so the rows of one key need no sorting.
        yield from tables if len(part) == 1 else _sorted(tables, order, step)


def _within(piece: pa.Table, least: np.uint64, most: np.uint64) -> pa.Table:
    """Return a copy of the rows whose last word is in this range, so that the rest of the piece is freed."""
    keys = piece.column(-1).to_numpy()
    return piece.take(np.flatnonzero((least <= keys) & (keys <= most)))


def _decoded(table: pa.Table) -> pa.Table:
    """Decode dictionaries, which each piece would repeat. An ordered one stays, since its order means something."""
    kinds = [
        kind.value_type if pa.types.is_dictionary(kind) and not kind.ordered else kind for kind in table.schema.types
    ]
    return table.cast(pa.schema(zip(table.column_names, kinds, strict=True)))
