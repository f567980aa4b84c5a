"""Writes what the core's checks read, into the folder that it is given. PyArrow and NumPy supply the right values.

inputs/NAME   eight bytes that choose how to read, and then a Parquet file of one column: a seed for the fuzzer
rows/NAME     the uint64 hash of each row of that file, as column.h describes it
casts/FROM-TO some numbers, and then what NumPy casts them to. The types have the numbers that the core gives them
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ENCODINGS = {
    pa.bool_(): ["PLAIN", "RLE"],
    pa.int32(): ["PLAIN", "dictionary", "DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"],
    pa.int64(): ["PLAIN", "dictionary", "DELTA_BINARY_PACKED"],
    pa.float32(): ["dictionary"],
    pa.float64(): ["BYTE_STREAM_SPLIT"],
    pa.binary(): ["PLAIN", "dictionary", "DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"],
}
TYPES = ["bool", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", None, "f4", "f8"]
rng = np.random.default_rng(0)


def pick(*choices):
    return choices[rng.integers(len(choices))]


def distinct_values(kind, count, longest):
    if kind == pa.binary():
        return [b"ab" * rng.integers(longest) + rng.bytes(rng.integers(3)) for _ in range(count)]
    most = 2 if kind == pa.bool_() else 1 << int(rng.integers(2, kind.bit_width))
    return (rng.integers(most, size=count) * rng.choice([1, 1, 1, -1], count)).astype(kind.to_pandas_dtype()).tolist()


def random_row(values, depth, nulls, length):
    if rng.random() < nulls:
        return None
    if not depth:
        return pick(*values)
    return [random_row(values, depth - 1, nulls, length) for _ in range(length or rng.integers(5))]


def slots(value, kind, nullable, depth=0, repetition=0, definition=0):
    """Yield each slot of a row as its two levels in one byte, and then any value."""
    definition += nullable and value is not None
    if isinstance(value, list) and value:
        for at, each in enumerate(value):
            yield from slots(each, kind, nullable, depth + 1, depth + 1 if at else repetition, definition + 1)
        return
    yield bytes([repetition << 5 | definition])
    if value not in (None, []):
        yield value if kind == pa.binary() else np.array(value, kind.to_pandas_dtype()).tobytes()


def fnv1a(data):
    state = 0xCBF29CE484222325
    for byte in data:
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return state


def write_case(folder, name, rows, kind, depth, nullable, encoding, **options):
    field = pa.field("element", kind, nullable)
    for _ in range(depth):
        field = pa.field("element", pa.list_(field), nullable)
    if encoding != "dictionary":
        options |= {"use_dictionary": False, "column_encoding": encoding}
    table, sink = pa.table([pa.array(rows, field.type)], pa.schema([field.with_name("x")])), pa.BufferOutputStream()
    pq.write_table(table, sink, store_schema=False, write_statistics=False, **options)
    (folder / "inputs" / name).write_bytes(rng.bytes(8) + sink.getvalue().to_pybytes())
    hashes = [fnv1a(b"".join(slots(row, kind, nullable))) for row in rows]
    (folder / "rows" / name).write_bytes(np.array(hashes, np.uint64).tobytes())


def write_files(folder):
    pairs = [(kind, encoding) for kind, encodings in ENCODINGS.items() for encoding in encodings]
    for (kind, encoding), depth, codec in itertools.product(pairs, range(3), ["none", "none", "snappy", "zstd"]):
        nullable, values = pick(True, True, False), distinct_values(kind, pick(2, 9, 40), 6)
        nulls, length, count = pick(0, 0.2) * nullable, pick(None, None, 2), pick(20, 160) // (depth + 1) ** 2
        write_case(
            folder,
            f"{kind}-{encoding}-{depth}-{codec}-{rng.integers(10**6)}",
            [random_row(values, depth, nulls, length) for _ in range(count)],
            *(kind, depth, nullable, encoding),
            compression=codec,
            data_page_version=pick("1.0", "2.0"),
            data_page_size=pick(60, 1 << 20, 1 << 20),
            write_batch_size=16,
            dictionary_pagesize_limit=pick(60, 1 << 20, 1 << 20),
            row_group_size=pick(count, count, count // 2 + 1),
            write_page_checksum=rng.random() < 0.05,
        )
    # Pages of several of snappy's blocks, and of several strips.
    texts = [random_row(distinct_values(pa.binary(), 3, 2500), 1, 0.1, None) for _ in range(30)]
    for encoding in "PLAIN", "DELTA_LENGTH_BYTE_ARRAY":
        write_case(folder, f"blocks-{encoding}", texts, pa.binary(), 1, True, encoding, compression="snappy")
    long_lists = [[row] * (row * 37 % 50) for row in range(200)]
    write_case(folder, "strips", long_lists, pa.int32(), 1, True, "dictionary", compression="snappy")
    # check_threads.cpp knows these two.
    options = {"compression": "snappy", "row_group_size": 100}
    write_case(folder, "counting", list(range(600)), pa.int32(), 0, False, "DELTA_BINARY_PACKED", **options)
    lists = [[row] * (row % 5) for row in range(600)]
    write_case(folder, "counting-lists", lists, pa.int32(), 1, False, "DELTA_BINARY_PACKED", **options)


def write_casts(folder):
    powers = [sign * (2**bits + step) for bits in range(65) for step in (-1, 0, 1) for sign in (1, -1)]
    fractions = (rng.normal(size=200) * 10.0 ** rng.integers(-12, 7, 200)).tolist()

    def held(numbers, dtype):
        if dtype.kind == "f":
            return numbers
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return [each for each in numbers if low <= each <= high and each == int(each)]

    dtypes = [(number, np.dtype(name)) for number, name in enumerate(TYPES) if name]
    for (first, source), (second, target) in itertools.product(dtypes, dtypes):
        with np.errstate(over="ignore"):
            numbers = np.array(held(powers + fractions, source), source)
            numbers = np.array(held(numbers.tolist(), target), source)
            (folder / f"{first}-{second}").write_bytes(numbers.tobytes() + numbers.astype(target).tobytes())


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for part in "inputs", "rows", "casts":
        (root / part).mkdir(parents=True)
    write_files(root)
    write_casts(root / "casts")
