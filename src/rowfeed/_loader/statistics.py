"""What `Loader.stats` reports."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from rowfeed._errors import warn
from rowfeed._runtime.arguments import size_text
from rowfeed._runtime.tally import Tally

_STAGES = ("shuffle", "decode", "gather", "convert", "transform", "device")
_WAITS = ("waiting for windows", "waiting for batches")


class Statistics:
    def __init__(self, memory: int) -> None:
        self.tally = Tally()
        self.rows = self.batches = 0
        self._memory, self._peak = memory, 0
        self._seconds, self._started = 0.0, 0.0
        # A masked file counts once its batch is handed over. The list has that batch's number and the file's key.
        self._masked, self._newly_masked = Counter[str](), list[tuple[int, str]]()

    def start(self) -> None:
        self.stop()
        self._started = time.perf_counter()

    def stop(self) -> None:
        self._seconds, self._started = self._elapsed(), 0.0

    def expect_masked(self, masked: Sequence[tuple[int, str]]) -> None:
        """Note the masked files of the steps that come next, and forget those of steps that never came."""
        self._masked = self._masked_so_far()
        self._newly_masked = [(self.batches + step, key) for step, key in masked]

    def note_held(self, size: int, floor: Callable[[], str]) -> None:
        if self._peak <= self._memory < size:
            warn(f"The loader's buffers need {size_text(size)}, more than memory={size_text(self._memory)}. {floor()}")
        self._peak = max(self._peak, size)

    def report(self) -> dict[str, Any]:
        seconds, spent = self._elapsed(), self.tally.totals("seconds")
        decoders: dict[str, dict[str, Any]] = {}
        for (columns, reason), count in self.tally.totals("decoder").items():
            for column in columns:
                entry = decoders.setdefault(column, {"direct": 0, "pyarrow": 0, "reasons": []})
                entry["pyarrow" if reason else "direct"] += int(count)
                entry["reasons"] += [reason] if reason else []
        waited = {wait.removeprefix("waiting for "): spent.get(wait, 0.0) for wait in _WAITS}
        return {
            "rows": self.rows,
            "batches": self.batches,
            "seconds": seconds,
            "rows_per_second": self.rows / seconds if seconds else 0.0,
            "wait_seconds": sum(waited.values()),
            "waited_for": waited,
            "stage_seconds": {stage: spent.get(stage, 0.0) for stage in _STAGES},
            "bytes_read": int(self.tally.totals("bytes").get("read", 0)),
            "peak_buffer_bytes": self._peak,
            "decoders": dict(sorted(decoders.items())),
            "masked": dict(self._masked_so_far()),
        }

    def _masked_so_far(self) -> Counter[str]:
        return self._masked + Counter(key for batch, key in self._newly_masked if batch < self.batches)

    def _elapsed(self) -> float:
        return self._seconds + (time.perf_counter() - self._started if self._started else 0.0)
