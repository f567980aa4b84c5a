"""Runs a user's `transform` on batches, here or in worker processes. Workers import this, so keep it light."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import numpy as np

from rowfeed._order.seeds import seed_all, seed_torch
from rowfeed._runtime.arguments import whole_number
from rowfeed._runtime.workers import Tasks, Workers

# The outputs that cross to a worker as NumPy arrays, which is cheaper, and the framework's function for those.
WRAPPED_IN_WORKERS = {"torch": "from_numpy", "jax": "device_put"}
_MOST_PROCESSES = 1024


class Transform:
    """Lasts as long as its loader. Any thread may call `apply`."""

    def __init__(self, function: Callable[..., Any] | None, processes: int) -> None:
        if function is not None and not callable(function):
            raise TypeError(f"transform must be a function of a batch, not {function!r}.")
        self.function, self.processes = function, whole_number("processes", processes, 0, _MOST_PROCESSES)
        if function is None:
            self.processes = 0
        self._keyed = keyed(function)
        self._workers = Workers(self.processes, partial(SeededCalls, transform=function), "transform")

    def open(self) -> Tasks | None:
        """Start the processes, if there are any to start. The result is for `apply`."""
        return self._workers.open() if self.processes else None

    def apply(
        self, batches: Sequence[Any], keys: Sequence[int], epoch: int, first_step: int, tasks: Tasks | None, output: str
    ) -> Iterator[Any]:
        """Each batch's result, up to the first that raises. `keys` seed their random numbers."""
        pairs = zip(batches, keys, strict=True)
        if tasks is None:
            yield from (self._keyed(batch, key, epoch) for batch, key in pairs)
            return
        futures = [tasks.submit("transform", batch, key, epoch, output) for batch, key in pairs]
        tasks.doze(futures[-1])
        for step, future in enumerate(futures, first_step):
            yield tasks.result(future, f"the transform of batch {step} of epoch {epoch}")

    def close(self) -> None:
        """End the processes. The transform can be opened again."""
        self._workers.close()


class SeededCalls:
    """In a worker: calls a user's function by its name, with the global generators seeded from a key."""

    def __init__(self, **functions: Any) -> None:
        self._functions = {name: keyed(function) for name, function in functions.items()}
        self._key = 0
        sys.meta_path.insert(0, self)

    def __call__(self, name: str, value: Any, key: int, epoch: int | None, output: str | None = None) -> Any:
        if output in WRAPPED_IN_WORKERS:
            wrap = getattr(importlib.import_module(output), WRAPPED_IN_WORKERS[output])
            value = {its_key: wrap(item) if isinstance(item, np.ndarray) else item for its_key, item in value.items()}
        self._key = key
        seed_all(key)
        return self._functions[name](value, key, epoch)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """An import hook, for a function that imports torch itself. Importing it beforehand would take seconds."""
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_seed(module: Any) -> None:
                execute(module)
                seed_torch(self._key)

            spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec


def keyed(function: Any) -> Callable[[Any, int, int | None], Any]:
    """Wrap a user's function so that it can be called with a value, a key and an epoch.

    If it has a parameter `rng`, it gets a generator that is seeded from the key. If it has `epoch`, it gets the epoch.
    """
    try:
        # A torch module's own signature is (*args, **kwargs).
        names = list(inspect.signature(getattr(function, "forward", function)).parameters)
    except (TypeError, ValueError):
        names = []
    # The first parameter is the batch, whatever its name.
    wants_epoch = "epoch" in names[1:] and not (isinstance(function, partial) and "epoch" in function.keywords)
    return partial(_call, function, "rng" in names, wants_epoch)


def _call(function: Any, wants_rng: bool, wants_epoch: bool, value: Any, key: int, epoch: int | None) -> Any:
    asked: dict[str, Any] = {"epoch": epoch} if wants_epoch and epoch is not None else {}
    if wants_rng:
        asked["rng"] = np.random.Generator(np.random.PCG64(key))
    return function(value, **asked)
