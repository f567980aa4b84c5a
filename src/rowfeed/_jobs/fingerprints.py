"""Fingerprints of a job's input files, by which a rerun tells whether it has the same data.

They must be the same on every machine, so files' times are of no use. They must also be quick, so large
inputs are sampled.
"""

import hashlib
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import StoredFile, read_bytes

_BLOCK_BYTES, _MOST_BLOCKS = 256 << 10, 256
_SAMPLE_BYTES = 64 << 10


def content_digest(files: Sequence[StoredFile]) -> str:
    """Digest up to 256 blocks, spread evenly over the files. That is all of a small dataset."""
    counts = np.array([-(-file.size // _BLOCK_BYTES) for file in files], np.int64)
    ends = np.cumsum(counts)

    def read(block: int) -> bytes:
        number = int(np.searchsorted(ends, block, side="right"))
        file, offset = files[number], int(block - ends[number] + counts[number]) * _BLOCK_BYTES
        with closing(file.store.open(file)) as handle:
            return hashlib.sha256(read_bytes(handle, offset, min(_BLOCK_BYTES, file.size - offset))).digest()

    blocks = list(ordered_map(read, spread(int(counts.sum()), _MOST_BLOCKS), threads=16))
    return hashlib.sha256(b"".join(blocks)).hexdigest()[:32]


def file_digest(file: StoredFile, blocks: int) -> str:
    """Digest up to this many blocks of one file, counted from its end, where Parquet has its footer."""
    digest = hashlib.sha256()
    with closing(file.store.open(file)) as handle:
        for block in spread(-(-file.size // _SAMPLE_BYTES), blocks)[:blocks]:
            stop = file.size - block * _SAMPLE_BYTES
            digest.update(read_bytes(handle, max(0, stop - _SAMPLE_BYTES), min(stop, _SAMPLE_BYTES)))
    return digest.hexdigest()[:16]


def spread(size: int, most: int) -> list[int]:
    """Return up to `most` places in a sequence, evenly apart, with the first and the last."""
    return list(range(size)) if size <= max(most, 2) else [(size - 1) * n // max(most - 1, 1) for n in range(most)]
