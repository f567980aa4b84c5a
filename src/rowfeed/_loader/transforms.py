"""Runs a user's `transform` on batches."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rowfeed._runtime.arguments import whole_number


class Transform:
    """Lasts as long as its loader. Any thread may call `apply`."""

    def __init__(self, function: Callable[..., Any] | None, processes: int) -> None:
        if function is not None and not callable(function):
            raise TypeError(f"transform must be a function of a batch, not {function!r}.")
        self.function = function
        self.processes = whole_number("processes", processes, minimum=0) if function else 0
        self._wants_rng = function is not None and _wants_rng(function)

    def apply(self, batches: Sequence[Any], keys: Sequence[int], first_step: int) -> Iterator[Any]:
        """Each batch's result, up to the first that raises. `keys` seed their random numbers."""
        assert self.function is not None
        for batch, key in zip(batches, keys, strict=True):
            if self._wants_rng:
                yield self.function(batch, rng=np.random.Generator(np.random.PCG64(key)))
            else:
                yield self.function(batch)

    def close(self) -> None:
        """Called by `Loader.close`. The transform can be applied again afterwards."""


def _wants_rng(function: Callable[..., Any]) -> bool:
    try:
        # A torch module's own signature is (*args, **kwargs).
        return "rng" in inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):
        return False
