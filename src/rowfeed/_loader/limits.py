"""Limits on a loader's arguments, beyond which a mistake is likelier than a need."""

import os
from contextlib import suppress

from rowfeed._engine.recipe import Recipe
from rowfeed._runtime.arguments import size_text

MOST_THREADS = 4096


def check_batch_bytes(recipe: Recipe, rows: int) -> None:
    """Refuse batches of `rows` rows that this machine could never hold."""
    size = rows * max(1, sum(buffer.row_width * buffer.dtype.itemsize for buffer in recipe.draft.buffers))
    limit = 1 << 40
    with suppress(AttributeError, OSError, ValueError):
        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > limit:
        repair = "Lower batch_size=, or leave out tail='pad'" if rows > 1 else "Choose fewer or shorter columns"
        raise ValueError(
            f"A batch of {rows:,} row(s) takes {size_text(size)}, beyond the limit of {size_text(limit)}, "
            f"which is this machine's memory. {repair}."
        )
