"""What all lanes and sources of a pipeline share while they fill windows."""

import os
import threading
from collections.abc import Callable

from rowfeed._core import Decoders
from rowfeed._engine.budget import Budget
from rowfeed._parquet.fallback import Allowance
from rowfeed._runtime.tally import Tally
from rowfeed._storage.prefetch import Prefetcher

_PLAN_SECONDS = 0.003


class Workspace:
    """Holds the decoders' buffers, the prefetcher, and the allowance for PyArrow's cursors."""

    def __init__(self, budget: Budget, is_local: bool, tally: Tally) -> None:
        self.scratch_bytes, self.threads, self.tally = budget.scratch, max(budget.threads, 1), tally
        self._process = os.getpid()  # in a forked child, the decoders' lock may be stuck
        self.prefetcher = Prefetcher(min(budget.reading * 3 // 4, budget.memory // 8))
        self.cursors = Allowance(budget.reading // 4)
        # For the pages that lanes keep from one window to the next.
        self.cache_bytes = budget.reading if is_local else budget.reading // 4
        # The size of the largest page, and where it lies.
        self.largest_page = (0, "")
        self.decoders = Decoders(most_kept=max(budget.memory // 4 // self.threads, 1 << 22))
        self._plan_is_done: threading.Event | None = None

    def expect_plan(self) -> Callable[[], None]:
        """Note that a worker is to plan a window, and return what it calls when it has."""
        self._plan_is_done = threading.Event()
        return self._plan_is_done.set

    def stand_aside(self) -> None:
        """Wait briefly for the latest plan, once. It needs the GIL many times, which a busy consumer rarely frees."""
        plan_is_done, self._plan_is_done = self._plan_is_done, None
        if plan_is_done:
            plan_is_done.wait(_PLAN_SECONDS)

    def take_held(self) -> int:
        """Return the most bytes that were held since the last call."""
        return self.decoders.take_held() + self.prefetcher.peak + max(self.cursors.used, self.cursors.floor)

    def close(self) -> None:
        """End the waits for remote bytes. Tasks that are still running keep their decoders."""
        self.prefetcher.close()
        if self._process == os.getpid():
            self.decoders.close()
