"""Deals a window's stretches out as tasks, in bundles that fit a thread's scratch."""

from collections.abc import Sequence

from rowfeed._parquet.index import Index
from rowfeed._windows.fields import BAND_BYTES, LIST, SCALAR, Block
from rowfeed._windows.window import Stretch

# Stretches with adjoining slots, for one call of a kernel.
Bundle = list[Stretch]

_FILES_PER_BUNDLE = 16


def deal(index: Index, block: Block, stretches: Sequence[Stretch], scratch_bytes: int) -> list[list[Bundle]]:
    """Tasks, each of bundles that must follow each other."""
    most = max(1, scratch_bytes // (BAND_BYTES + block.presence_stride if block.form == SCALAR else 64))
    bundles: list[Bundle] = []
    load, files = 0.0, set[int]()
    for stretch in (part for whole in stretches for part in whole.split(most)):
        share = (stretch.stop - stretch.start) / most
        if block.form != SCALAR:
            share = max(share, heap_size(index, block, stretch) / scratch_bytes)
        files.add(index.file[stretch.group])
        if not bundles or load + share > 1 or len(files) > _FILES_PER_BUNDLE:
            bundles.append([])
            load, files = 0.0, {index.file[stretch.group]}
        bundles[-1].append(stretch)
        load += share
    if block.form == SCALAR and block.direct.possible[[stretch.group for stretch in stretches]].all():
        return [[bundle] for bundle in bundles]
    # Finding a place in a list is slow, and in PyArrow's reader impossible, so a row group's
    # bundles follow each other in one task.
    tasks: list[list[Bundle]] = []
    task_of: dict[int, list[Bundle]] = {}
    for bundle in bundles:
        task = next((task_of[stretch.group] for stretch in bundle if stretch.group in task_of), None)
        if task is None:
            tasks.append(task := [])
        task.append(bundle)
        task_of.update(dict.fromkeys((stretch.group for stretch in bundle), task))
    return tasks


def heap_size(index: Index, block: Block, stretch: Stretch) -> int:
    """Room for a stretch's values: enough for a whole chunk, and a guess for a part of one."""
    chunk = block.direct.chunks[stretch.group, 0]
    size = int(chunk["values"]) * block.width if block.form == LIST else int(chunk["raw_size"])
    share = (stretch.stop - stretch.start) / int(index.rows[stretch.group])
    return min(size, int(size * share * 1.1) + 4096)
