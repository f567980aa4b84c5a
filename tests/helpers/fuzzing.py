"""Mutates the pages and footers of small files, and reads them. Each case must end in values or a DataError.

For a long run: python tests/helpers/fuzzing.py CASES [FIRST_SEED]
"""

import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from random_files import pick, random_file, random_nested_file, random_shaped_file
from support import loader

import rowfeed as rf

EXTREMES = [
    b"\0",
    b"\x01",
    b"\x7f",
    b"\x80",
    b"\xff",
    b"\xff\xff\xff\x7f",
    b"\xff" * 4 + b"\x0f",
    b"\xff" * 9 + b"\x01",
]


def mutated(rng, data, starts):
    """As many bytes, with up to three changes, most of them close after one of `starts`."""
    result = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        near = pick(rng, starts) + int(rng.integers(40))
        at, other = near % len(data) if rng.random() < 0.4 else rng.integers(len(data)), rng.integers(len(data))
        flipped, nudged = data[at] ^ 1 << rng.integers(8), (data[at] + pick(rng, [-2, -1, 1, 2])) % 256
        choices = [bytes([flipped]), bytes([nudged]), pick(rng, EXTREMES), rng.bytes(3), data[other : other + 12]]
        change = pick(rng, choices)[: len(data) - at]
        result[at : at + len(change)] = change
    return result


def small_file(folder, seed, compression=None):
    """A file of one flat, nested or shaped column, and the loader's arguments for it."""
    # A checksum would hide every change from the decoder, and so would most codecs.
    codec = compression or pick(np.random.default_rng(seed), ["none"] * 5 + ["snappy"] * 2 + ["zstd", "gzip", "lz4"])
    path, options = folder / f"{seed}.parquet", {"compression": codec, "write_page_checksum": False}
    if seed % 5 in (1, 2):
        return random_nested_file(path, seed, **options), {"output": "arrow" if seed % 15 == 1 else "numpy"}
    if seed % 10 == 3:
        shape = random_shaped_file(path, seed, **options).shape[1:]
        return path, {"columns": {"c0": rf.Column("c0", shape=shape)}}
    kind = pq.read_schema(random_file(path, seed, columns=1, **options)).types[0]
    spec = rf.Ragged("c0", mask=True) if pa.types.is_list(kind) else rf.Column("c0", mask=True)
    return path, {"columns": {"c0": spec}}


def outcome(read):
    try:
        read()
    except rf.DataError:
        return "DataError"
    return "values"


def fuzz_pages(folder, seed, cases, compression=None):
    path, options = small_file(folder, seed, compression)
    rng, metadata, status = np.random.default_rng([seed, 2]), pq.read_metadata(path), path.stat()
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    chunks = [group.column(leaf) for group in groups for leaf in range(group.num_columns)]
    starts = [at - 4 for chunk in chunks for at in (chunk.data_page_offset, chunk.dictionary_page_offset) if at]
    pages = path.read_bytes()[4 : -8 - metadata.serialized_size]
    # Ranks enter chunks in the middle. Opening once and keeping the timestamp makes a case quick.
    shares = [{"rank": rank, "world_size": size} for rank, size in [(0, 1), (0, 1), (0, 2), (1, 3), (2, 3)]]
    readers = [loader(path, 2000, threads=0, tail="pad", **options, **share) for share in shares]
    # With a split, only some of the rows are taken from each page.
    with warnings.catch_warnings(action="ignore", category=rf.RowfeedWarning):
        readers.append(loader(rf.ParquetDataset(path).split(0.4)[0], 2000, threads=0, **options))

    def read(reader):
        with reader:
            list(reader)

    outcomes = Counter()
    with path.open("r+b", buffering=0) as file:
        for _ in range(cases):
            os.pwrite(file.fileno(), mutated(rng, pages, starts), 4)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
            outcomes[outcome(lambda: read(pick(rng, readers)))] += 1
    path.unlink()
    return outcomes


def fuzz_footers(folder, seed, cases):
    path, _ = small_file(folder, seed)
    rng, data, size = np.random.default_rng([seed, 3]), path.read_bytes(), pq.read_metadata(path).serialized_size + 8
    outcomes = Counter()
    for _ in range(cases):
        path.write_bytes(data[:-size] + mutated(rng, data[-size:], [0]))
        with warnings.catch_warnings(action="ignore", category=rf.RowfeedWarning):
            outcomes[outcome(lambda: list(loader(path, 2000, nulls="mask", threads=0)))] += 1
    return outcomes


if __name__ == "__main__":
    totals, first = Counter(), int(sys.argv[2]) if sys.argv[2:] else 0
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(first, first + int(sys.argv[1]) // 500):
            print(f"\rseed {number}: {dict(totals)}", end="", flush=True)
            totals += fuzz_pages(Path(scratch), number, 500)
    print(f"\r{totals.total():,} cases: {dict(totals)}")
