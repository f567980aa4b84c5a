"""Fingerprints of a job's input files, by which a rerun tells whether it has the same data.

A digest is the same on every machine, and for every copy. A stamp is not, but costs no read: while it stays the
same, so does the content. A job's identity has a sample of its input, and its list of files has whole digests.
"""

import hashlib
import itertools
import os
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import StoredFile, read_bytes
from rowfeed._storage.local import LocalStore

_BLOCK_BYTES, _MOST_BLOCKS = 256 << 10, 256
_SAMPLE_BYTES = 64 << 10
_WHOLE_BLOCK_BYTES, _LOCAL_READ_BYTES = 8 << 20, 256 << 10


def stamp_of(file: StoredFile) -> str:
    """Return text that changes whenever the file is written, or "" if its store cannot tell."""
    # A program can set a file's time of modification back, but not its time of change.
    changed = os.stat(file.path).st_ctime_ns if isinstance(file.store, LocalStore) else ""
    return file.version and f"{file.size} {file.version} {changed}".strip()


def whole_digests(files: Sequence[StoredFile]) -> list[str]:
    """Digest every byte of each file."""

    def digest_block(block: tuple[StoredFile, int]) -> bytes:
        (file, start), digest = block, hashlib.sha256()
        stop = min(start + _WHOLE_BLOCK_BYTES, file.size)
        step = _LOCAL_READ_BYTES if file.store.is_local else _WHOLE_BLOCK_BYTES
        with closing(file.store.open(file)) as handle:
            for offset in range(start, stop, step):
                digest.update(read_bytes(handle, offset, min(step, stop - offset)))
        return digest.digest()

    starts = [range(0, file.size, _WHOLE_BLOCK_BYTES) for file in files]
    blocks = [(file, start) for file, its in zip(files, starts, strict=True) for start in its]
    digests = iter(list(ordered_map(digest_block, blocks, 16, 64) if len(blocks) > 1 else map(digest_block, blocks)))
    return [hashlib.sha256(b"".join(itertools.islice(digests, len(its)))).hexdigest()[:32] for its in starts]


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
    """Digest up to this many blocks of one file, counted from its end, as version 1 of a list of inputs did."""
    digest = hashlib.sha256()
    with closing(file.store.open(file)) as handle:
        for block in spread(-(-file.size // _SAMPLE_BYTES), blocks)[:blocks]:
            stop = file.size - block * _SAMPLE_BYTES
            digest.update(read_bytes(handle, max(0, stop - _SAMPLE_BYTES), min(stop, _SAMPLE_BYTES)))
    return digest.hexdigest()[:16]


def spread(size: int, most: int) -> list[int]:
    """Return up to `most` places in a sequence, evenly apart, with the first and the last."""
    return list(range(size)) if size <= max(most, 2) else [(size - 1) * n // max(most - 1, 1) for n in range(most)]
