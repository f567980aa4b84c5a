"""The progress of long work: one bar on a terminal, and a plain line now and then in a log."""

import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from tqdm import tqdm

from rowfeed._errors import printable

_SECONDS_BETWEEN_LINES = 10.0


class _Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # no thread of its own, which would outlive the job


def say_nothing_ran(label: str, folder: str, is_complete: bool) -> None:
    finished = "the job" if is_complete else "this worker's share"
    if sys.stderr is not None:
        print(printable(f"{label}: nothing to do, since {finished} in {folder} was finished earlier."), file=sys.stderr)


class Progress:
    def __init__(self, label: str, unit: str, total: int | None, done: int, shown: Sequence[str], on: bool) -> None:
        self._label, self._total, self._shown = printable(label), total, shown
        self._unit = "B" if unit == "bytes" else f" {unit}"
        self._done = self._done_before = done
        self._counts: Counter[str] = Counter()
        self._started = self._last_line = time.monotonic()
        self._on = on and sys.stderr is not None
        self._scaled = total is None or total >= 100_000
        self._bar = None
        if self._on and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            self._bar = _Bar(
                desc=self._label,
                total=total,
                initial=done,
                unit=self._unit,
                unit_scale=self._scaled,
                smoothing=0,
                miniters=0,
                dynamic_ncols=True,
            )
        else:
            self._print_line()

    def advance(self, size: int, counts: Mapping[str, int]) -> None:
        self._done += size
        self._counts.update(counts)
        self.show()

    def skip(self, size: int) -> None:
        """Count work of an earlier run, which says nothing about the rate."""
        self._done += size
        self._done_before += size
        if self._bar is not None:
            self._bar.initial = self._done_before

    def show(self) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(self._postfix(), refresh=False)
            self._bar.update(self._done - self._bar.n)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._print_line()

    def close(self) -> None:
        if self._bar is not None:
            self.show()
            self._bar.close()
        else:
            self._print_line()

    def _postfix(self) -> str:
        return ", ".join(f"{self._counts[name]:,} {name}" for name in self._shown if self._counts[name])

    def _print_line(self) -> None:
        if not self._on:
            return
        self._last_line = time.monotonic()
        share = "{percentage:.0f}% {n_fmt}/{total_fmt}{unit}" if self._total else "{n_fmt}{unit}"
        left = ", {remaining} left" if self._total else ""
        line = tqdm.format_meter(
            self._done,
            self._total,
            self._last_line - self._started,
            unit=self._unit,
            unit_scale=self._scaled,
            initial=self._done_before,
            postfix=self._postfix() or None,
            bar_format=f"{share} in {{elapsed}}, {{rate_noinv_fmt}}{left}{{postfix}}",
        )
        print(f"{self._label}: {line}", file=sys.stderr, flush=True)
