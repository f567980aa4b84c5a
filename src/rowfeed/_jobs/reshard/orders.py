"""The orders into which `reshard` sorts rows.

An order gives each row some 64-bit words, of which the last counts most. That word is spread evenly over its
range, so equal ranges of it make buckets of about equal size.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rowfeed._order import hashing
from rowfeed._parquet import types
from rowfeed._runtime.arguments import suggestion
from rowfeed._tables.value_hashes import can_hash, hash_values

Words = NDArray[np.uint64]

# The first part of the hashes' keys, apart from those that the loader uses.
_RESHARD = 0x7265_7368_6172_64


@dataclass(frozen=True)
class Shuffled:
    """A uniformly random order. The words are distinct, so it follows from the seed and the number of rows alone."""

    seed: int
    word_count = 1

    def words(self, table: pa.Table, rows: NDArray[np.int64]) -> list[Words]:
        return [hashing.draws(hashing.key(_RESHARD, self.seed), rows)]


@dataclass(frozen=True)
class Stored:
    """The order of the input, which has this many rows."""

    rows: int
    word_count = 2

    def words(self, table: pa.Table, rows: NDArray[np.int64]) -> list[Words]:
        numbers = rows.astype(np.uint64)
        return [numbers, numbers * np.uint64((2**64 - 1) // self.rows)]


@dataclass(frozen=True)
class ByKey:
    """Keys in the order of their hashes, and each key's rows in their stored order.

    A hash has 128 bits and stands for its key. With 64, a few billion keys would hold two that collide.
    """

    names: tuple[str, ...]
    seed: int | None
    first_only: bool = False
    word_count = 3

    def words(self, table: pa.Table, rows: NDArray[np.int64]) -> list[Words]:
        seed = () if self.seed is None else (self.seed,)
        hashes = np.array([[hashing.key(_RESHARD, half, *seed) for half in range(2)]], np.uint64)
        for name in self.names:
            hashes = hashing.mix(hashes + _hash_pairs(key_column(table, name).combine_chunks()))
        return [rows.astype(np.uint64), hashes[:, 0], hashes[:, 1]]


Order = Shuffled | Stored | ByKey


def orders_for(rows: int, seed: int | None, group_by: tuple[str, ...], unique: tuple[str, ...]) -> list[Order]:
    """Return the sorts that give the output when done in turn. Where one follows, the first word is a row's number."""
    orders: list[Order] = [ByKey(unique, seed, first_only=True)] if unique else []
    if unique and (seed is None or group_by):
        orders.append(Stored(rows))
    if group_by:
        orders.append(ByKey(group_by, seed))
    return orders or ([] if seed is None else [Shuffled(seed)])


def key_column(table: pa.Table, name: str) -> pa.ChunkedArray:
    """Return a column, or a struct's field such as "meta.id", if it can be a key."""
    names = table.column_names
    while name not in table.column_names and any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    if name not in table.column_names:
        raise ValueError(f"There is no column {name!r}.{suggestion(name, names)} The columns are {names[:50]}.")
    if not can_hash(table[name].type):
        raise ValueError(f"Column {name!r} holds {table[name].type}, but a key is a number, a time, text or bytes.")
    return table[name]


def _hash_pairs(values: pa.Array) -> Words:
    """Return [rows, 2] words. A number's own hash loses nothing, so it serves as both."""
    if not types.is_text(types.plain(values.type)):
        return np.repeat(hash_values(values), 2).reshape(-1, 2)
    encoded = values.cast(pa.large_binary()).dictionary_encode(null_encoding="encode")
    texts = encoded.dictionary.to_pylist()
    digests = b"".join(bytes(16) if text is None else hashlib.blake2b(text, digest_size=16).digest() for text in texts)
    pairs: Words = np.frombuffer(digests, "<u8").reshape(-1, 2)[encoded.indices.to_numpy()]
    return pairs
