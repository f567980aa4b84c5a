"""Snappy decompression.

Snappy is Parquet's usual codec, and no Python package offers it as a C function. Calling a library
through Python takes the GIL twice a page, which starves the loader beside a busy trainer
(docs/architecture.md has the measurement).
"""

import numpy as np

from rowfeed._kernels.memory import SLACK, load, move, store, view
from rowfeed._kernels.thrift import varint


def decompress(target_address: int, size: int, source_address: int, end: int) -> int:
    """Returns the bytes produced, or -1. Input that is cut short gives the output's beginning."""
    target, source = view(target_address, size + SLACK), view(source_address, end + SLACK)
    declared, at = varint(source, 0, end)
    if declared != size:
        return -1
    out = 0
    while at < end:
        word = load(source, at, np.int64)
        tag, kind = word & 0xFF, word & 3
        length = (tag >> 2) + 1
        if kind == 0:
            at += 1
            if length <= 16 and length <= min(end - at, size - out):
                move(target, out, source, at, 16)
            else:
                if length > 60:
                    extra = length - 60
                    length = ((word >> 8) & ((1 << 8 * extra) - 1)) + 1
                    at += extra
                length = min(length, end - at)
                if not 0 <= length <= size - out:
                    return out if length < 0 else -1
                move(target, out, source, at, length)
            at += length
        else:
            short = kind == 1
            extra = kind + (kind == 3)
            distance = ((word >> 8) & ((1 << 8 * extra) - 1)) | ((tag >> 5 << 8) if short else 0)
            length = ((tag >> 2) & 7) + 4 if short else length
            at += 1 + extra
            if at > end:
                return out
            if not 0 < distance <= out or length > size - out:
                return -1
            if distance >= 16:
                move(target, out, target, out - distance, 16)
                done = 16
                while done < length:
                    move(target, out + done, target, out + done - distance, 16)
                    done += 16
            else:
                # The copy overlaps itself. Each step doubles the stretch that can be copied whole.
                done = 0
                while done < length:
                    store(target, out + done, np.int64, load(target, out + done - distance, np.int64))
                    done += min(distance, 8)
                    distance *= 2 if distance < 8 else 1
        out += length
    return out
