"""What all lanes and sources of a pipeline share while they fill windows."""

from collections.abc import Iterator
from contextlib import contextmanager

from rowfeed._engine.budget import Budget
from rowfeed._parquet.direct import Decoder
from rowfeed._parquet.fallback import Allowance
from rowfeed._runtime.tally import Tally
from rowfeed._storage.prefetch import Prefetcher


class Workspace:
    """Lends each running task a decoder, and holds the prefetcher and the allowance for PyArrow's cursors."""

    def __init__(self, budget: Budget, is_local: bool, tally: Tally) -> None:
        self.scratch_bytes, self.threads, self.tally = budget.scratch, max(budget.threads, 1), tally
        self.prefetcher = Prefetcher(min(budget.reading * 3 // 4, budget.memory // 8))
        self.cursors = Allowance(budget.reading // 4)
        # For the pages that lanes keep from one window to the next.
        self.cache_bytes = budget.reading if is_local else budget.reading // 4
        # The size of the largest page that was more than its thread's share, and where it lies.
        self.largest_page = (0, "")
        self._most_kept = budget.memory // 4 // self.threads
        self._idle: list[Decoder] = []
        self._all: set[Decoder] = set()
        self._peak = 0

    def take_held(self) -> int:
        """Return the most bytes that were held since the last call."""
        decoding, self._peak = max(self._peak, self._decoding), 0
        return decoding + self.prefetcher.peak + max(self.cursors.used, self.cursors.floor)

    @contextmanager
    def decoder(self) -> Iterator[Decoder]:
        try:
            decoder = self._idle.pop()
        except IndexError:
            self._all.add(decoder := Decoder())
        try:
            yield decoder
        finally:
            self.tally.add("bytes", "read", decoder.take_bytes_read())
            if decoder.held <= max(self._most_kept, 1 << 22):
                decoder.largest_page = (0, 0, 0)
                self._idle.append(decoder)
            else:
                # It has met an unusual page, and the next need not be like it.
                self._peak = max(self._peak, self._decoding)
                self._all.discard(decoder)

    def close(self) -> None:
        """End the waits for remote bytes. Tasks that are still running keep their decoders."""
        self.prefetcher.close()
        self._idle.clear()
        self._all.clear()

    @property
    def _decoding(self) -> int:
        return sum([decoder.held for decoder in self._all.copy()])
