"""Decides where each source's decoded rows are kept: in memory if they fit, and otherwise in a folder."""

import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from functools import partial
from multiprocessing import context, reduction
from pathlib import Path
from typing import Any, BinaryIO

from rowfeed._engine.budget import Budget
from rowfeed._engine.recipe import Recipe
from rowfeed._engine.source import Source
from rowfeed._engine.store import Outgrown, RowStore, StoreLayout, expected_size, fill_store
from rowfeed._engine.store_files import StoreFile, map_for_reading, map_for_writing
from rowfeed._engine.workspace import Workspace
from rowfeed._order.full import MAX_SHUFFLED_ROWS
from rowfeed._runtime.arguments import size_text
from rowfeed._runtime.pages import Bytes, physical_memory, reserve
from rowfeed._runtime.progress import Progress
from rowfeed._runtime.tally import Tally
from rowfeed._runtime.threads import ThreadPool

# Footers may overstate text and lists, so rows that seem up to this much too large are still tried in memory.
_DOUBT = 2


class Stores:
    """The stores of a recipe's sources. They are filled by `open`, and kept from pass to pass until `close`.

    If `shared`, a spawned child gets the rows with its pickle of this, without a copy.
    """

    def __init__(self, recipe: Recipe, memory: int, folder: Path | None, shared: bool = False) -> None:
        self.recipe, self._memory, self._folder, self._shared = recipe, memory, folder, shared
        self.opened: dict[Source, RowStore] = {}
        self.held = 0  # of this process's memory
        # The rest is for decoding, and then for batches.
        self._limit = min(memory, physical_memory()) * 3 // 4
        if (rows := max(int(source.group_rows.sum()) for source in recipe.sources)) > MAX_SHUFFLED_ROWS:
            raise ValueError(
                f"A source has {rows:,} rows, beyond the limit of {MAX_SHUFFLED_ROWS:,} for rows in any order. "
                "Use shuffle=True, or a Mix of parts of it."
            )
        if folder is None and sum(map(_least_likely_size, recipe.sources)) > self._limit:
            raise self._too_large(sum(map(expected_size, recipe.sources)))

    def __getstate__(self) -> dict[str, Any]:
        files = [store.file for store in self.opened.values() if store.file] if context.get_spawning_popen() else []
        return self.__dict__ | {"opened": [reduction.DupFd(file.fileno()) for file in files if self._shared], "held": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        files = [os.fdopen(descriptor.detach(), "rb") for descriptor in state["opened"]]
        self.opened = {
            source: _mapped(StoreLayout(source), file) for source, file in zip(self.recipe.sources, files, strict=False)
        }

    def open(self, sources: Sequence[Source], budget: Budget, pool: ThreadPool, tally: Tally) -> None:
        """Fill the stores, or find them in the folder. Raises `CancelledError` if the pool is closed meanwhile."""
        self.close()
        stores, held = dict[Source, RowStore](), 0
        sizes = {source: expected_size(source) for source in sources}
        with closing(Workspace(budget, all(source.is_local for source in sources), tally)) as workspace:
            for source in sorted(sources, key=sizes.__getitem__):
                layout = StoreLayout(source)
                fill = partial(fill_store, layout, workspace, pool)
                file = self._folder and StoreFile(self._folder, source.description, partial(_check_open, pool))
                if not (file and file.exists()):
                    try:
                        stores[source] = self._in_memory(layout, fill, self._limit - held)
                        held += len(stores[source].memory)
                        continue
                    except Outgrown as outgrown:
                        sizes[source] = outgrown.size
                if not file:
                    raise self._too_large(sum(sizes.values()))
                stores[source] = _mapped(
                    layout, file.open(partial(self._with_progress, layout.rows, fill), sizes[source])
                )
        self.opened, self.held = {source: stores[source] for source in sources}, held

    def close(self) -> None:
        self.opened, self.held = {}, 0

    def _in_memory(self, layout: StoreLayout, fill: Callable[..., int], room: int) -> RowStore:
        if max(_least_likely_size(layout.source), layout.size_with(0)) > room:
            raise Outgrown(layout.size_with(layout.heap_row_bytes))
        if not self._shared:
            memory = reserve(room, expected=_least_likely_size(layout.source))
            return RowStore(layout, memory[: fill(lambda _: memory)], None)
        with _nameless_file() as file:
            file.truncate(room)
            file.truncate(fill(lambda _: map_for_writing(file)))
            return _mapped(layout, os.fdopen(os.dup(file.fileno()), "rb"))

    def _with_progress(self, rows: int, fill: Callable[..., int], room: Callable[[int], Bytes]) -> int:
        with closing(Progress(f"Decoding into {self._folder}", "rows", rows, 0, (), True)) as progress:
            return fill(room, lambda count: progress.advance(count, {}))

    def _too_large(self, size: int) -> ValueError:
        needed = size * 3 // 2
        more = f", or raise memory= to about {size_text(needed)}" if needed < physical_memory() else ""
        return ValueError(
            f"The decoded rows take about {size_text(size)}, and memory={size_text(self._memory)} has room for "
            f"{size_text(self._limit)} of them. Give store= a local folder to keep them in{more}."
        )


def _least_likely_size(source: Source) -> int:
    return expected_size(source, heap_share=1 / _DOUBT)


def _mapped(layout: StoreLayout, file: BinaryIO) -> RowStore:
    return RowStore(layout, map_for_reading(file), file)


def _nameless_file() -> BinaryIO:
    """A memfd is not bound by the size of /dev/shm, which containers keep small."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("rowfeed"), "r+b")
    return tempfile.TemporaryFile()


def _check_open(pool: ThreadPool) -> None:
    if pool.closed:
        raise CancelledError
