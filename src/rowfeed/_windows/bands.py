"""Where a bundle's scalar columns lie in scratch, and how they get from there into the window's bands."""

from collections.abc import Sequence

import numpy as np

from rowfeed._kernels.bands import MOVE, STAGE_BYTES, transposer
from rowfeed._kernels.tables import Array
from rowfeed._windows.dealing import Bundle
from rowfeed._windows.fields import Block
from rowfeed._windows.window import Window


def lay_out_bands(window: Window, block: Block, bundles: Sequence[Bundle], jobs: Array) -> tuple[Array, int]:
    """Give the [stretches, fields] jobs their places. Each bundle has the scratch to itself.

    Returns [bundles, 1 or 2] moves, for the values and their presence, and the scratch that they need.
    """
    count, moves, outs, size = len(block.fields), list[tuple[int, ...]](), list[tuple[int, int]](), 0
    matrices = [(block.number, block.width), (block.number + 1, 1)][: 1 + block.presence]
    bands = [(window.addresses[0] + int(window.blocks[number]), width) for number, width in matrices]
    for bundle in bundles:
        covered, start = sum(stretch.stop - stretch.start for stretch in bundle), STAGE_BYTES
        rows = sum(stretch.rows for stretch in bundle)
        places = []
        for band, width in bands:
            # An odd number of cache lines between columns keeps them out of each other's cache sets.
            stride = ((covered * width + 63) // 64 | 1) * 64
            moves.append((transposer(width).address, band + bundle[0].slot * count * width, start, stride, count, rows))
            places.append((start, stride, width))
            start += count * stride
        size, done = max(size, start), 0
        for stretch in bundle:
            outs += [(first + done * width, stride) for first, stride, width in places]
            done += stretch.stop - stretch.start
    table = np.array(outs).reshape(len(jobs), len(bands), 2)
    offsets = table[..., :1] + table[..., 1:] * np.arange(count)
    jobs["out"], jobs["presence"] = offsets[:, 0], offsets[:, 1] if block.presence else -1
    return np.array(moves, np.int64).view(MOVE).reshape(len(bundles), len(bands)), size
