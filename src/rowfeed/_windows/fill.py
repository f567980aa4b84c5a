"""Fills windows: finds the rows that each needs, and makes the tasks that decode them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from rowfeed._datasets.dataset import ParquetDataset
from rowfeed._kernels.tables import Array
from rowfeed._order.windows import Piece
from rowfeed._runtime.tally import Tally
from rowfeed._runtime.threads import Later, Task
from rowfeed._storage.prefetch import Ticket
from rowfeed._windows.bundles import BundleDecoder
from rowfeed._windows.dealing import Bundle, deal
from rowfeed._windows.express import Express
from rowfeed._windows.fields import Block
from rowfeed._windows.forecast import Forecast
from rowfeed._windows.window import Stretch, Window
from rowfeed._windows.workspaces import Workspace, Workspaces


class Filler:
    """Fills one lane's windows, one after the other."""

    def __init__(self, dataset: ParquetDataset, blocks: Sequence[Block], workspaces: Workspaces, tally: Tally) -> None:
        self._dataset, self._blocks, self._workspaces, self._tally = dataset, blocks, workspaces, tally
        self._index = dataset._table.index
        self._decoder = BundleDecoder(dataset._table, workspaces, tally)
        self._forecast = None if self._index.is_local else Forecast(self._index, blocks, workspaces)
        self._express: Express | None = None

    def stages(self, window: Window) -> Iterator[Sequence[Task]]:
        window.allocate([stride for block in self._blocks for stride in (block.stride, block.presence_stride)])
        pieces, shuffles = self._tally.time("shuffle", window.arrange)
        slots = np.cumsum([0, *(piece.rows if picks is None else len(picks) for piece, picks in pieces)]).tolist()
        window.stretches = [self._stretch(*piece, slot) for piece, slot in zip(pieces, slots, strict=False)]
        window.arena.count(sum(stretch.picks.nbytes for stretch in window.stretches if stretch.picks is not None))
        self._decoder.keep_only({stretch.group for stretch in window.stretches if stretch.start})
        tasks: list[Task] = [partial(self._tally.time, "shuffle", shuffle) for shuffle in shuffles]
        if self._forecast:
            chains = self._forecast.fetch(window.stretches, self._decoder.bookmarks)
            tasks += [partial(self._follow, window, block, deque(steps)) for block, steps in chains]
            yield tasks
            return
        with closing(Express(window, self._index, self._decoder, self._workspaces, self._tally)) as self._express:
            taken = [block for block in self._blocks if self._express.takes(block)]
            for block in self._blocks:
                dealt = (
                    [] if block in taken else deal(self._index, block, window.stretches, self._workspaces.scratch_bytes)
                )
                tasks += [self._task(partial(self._decoder.fill, window, block, bundles)) for bundles in dealt]
            yield [*tasks, *map(self._task, self._express.tasks(taken))]
            self._express.finish()

    def close(self) -> None:
        if self._express:
            self._express.close()
        self._workspaces.close()
        self._decoder.keep_only(set())

    def _stretch(self, piece: Piece, picks: Array | None, slot: int) -> Stretch:
        selected = self._dataset._selected(*piece)
        if selected is not None:
            return Stretch.of(piece.group, selected if picks is None else selected[picks], slot)
        return Stretch(*piece, slot) if picks is None else Stretch.of(piece.group, picks + piece.start, slot)

    def _task(self, fill: Callable[[Workspace], None]) -> Task:
        return partial(self._tally.time, "decode", self._workspaces.run, fill)

    def _follow(self, window: Window, block: Block, steps: deque[tuple[Bundle, Ticket]]) -> Later | None:
        """Decode the bundles whose bytes have arrived, and give the thread back until more have."""
        assert self._forecast
        try:
            while steps and steps[0][1].arrived.done():
                bundle, ticket = steps.popleft()
                with ticket.in_use():
                    self._task(partial(self._decoder.fill, window, block, [bundle]))()
                self._forecast.learn(bundle, ticket.reads)
        except BaseException:
            self._workspaces.prefetcher.release(ticket for _, ticket in steps)
            raise
        return Later(steps[0][1].arrived, partial(self._follow, window, block, steps)) if steps else None
