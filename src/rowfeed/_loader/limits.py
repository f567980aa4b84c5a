"""Limits on a loader's arguments, beyond which a mistake is likelier than a need."""

from rowfeed._engine.recipe import Recipe
from rowfeed._runtime.arguments import size_text
from rowfeed._runtime.pages import physical_memory

MOST_THREADS = 4096


def check_batch_bytes(recipe: Recipe, rows: int) -> None:
    """Refuse batches of `rows` rows that this machine could never hold."""
    buffers = recipe.draft.buffers
    lengths = [each.layout.length if each.layout else 1 for each in buffers]
    row_bytes = sum(
        each.width * each.dtype.itemsize * length * (1 if each.rows_from is None else lengths[each.rows_from])
        for each, length in zip(buffers, lengths, strict=True)
    )
    size = rows * max(1, row_bytes)
    if size > (limit := physical_memory()):
        repair = "Lower batch_size=, or leave out tail='pad'" if rows > 1 else "Choose fewer or shorter columns"
        raise ValueError(
            f"A batch of {rows:,} row(s) takes {size_text(size)}, beyond the limit of {size_text(limit)}, "
            f"which is the memory of this machine or container. {repair}."
        )
