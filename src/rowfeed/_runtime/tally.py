"""Counts and times that many threads add to."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Tally:
    """Sums by topic and key. Each thread has its own, so there is no lock for a fork to leave stuck."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, Hashable, str], float] = {}

    def add(self, topic: str, key: Hashable, amount: float) -> None:
        mine = topic, key, threading.current_thread().name
        self._sums[mine] = self._sums.get(mine, 0) + amount

    def time(self, stage: str, function: Callable[..., Result], *args: Any) -> Result:
        start = time.perf_counter()
        try:
            return function(*args)
        finally:
            self.add("seconds", stage, time.perf_counter() - start)

    def totals(self, topic: str) -> dict[Any, float]:
        totals: dict[Any, float] = {}
        for (its_topic, key, _), amount in self._sums.copy().items():
            if its_topic == topic:
                totals[key] = totals.get(key, 0) + amount
        return totals
