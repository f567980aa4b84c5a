"""What happens to a batch after its gather: `output`, then `transform`, then `device`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rowfeed._columns.keys import Key
from rowfeed._loader.devices import open_device
from rowfeed._loader.outputs import converter
from rowfeed._order import hashing
from rowfeed._runtime.tally import Tally

Transform = Callable[..., Any]


class Delivery:
    def __init__(
        self, keys: Mapping[str, Key], output: str, transform: Transform | None, device: Any, seed: int, tally: Tally
    ) -> None:
        self._transform, self._seed, self._tally = transform, seed, tally
        self._wants_rng = transform is not None and wants_rng(transform)
        self._device, self._moves = open_device(device, output), device is not None
        # With nothing in between, JAX arrays go straight to their device.
        self.convert = converter("numpy" if output == "jax" and self._moves and transform is None else output, keys)
        self.allocate, self.hand_over = self._device.allocate, self._device.hand_over
        self.transforms = transform is not None
        self.has_more_to_do = self.transforms or self._moves

    def finish(self, batch: Any, epoch: int, place: int) -> Any:
        """On a worker. `place` is that of the batch's first row in its epoch."""
        if self._transform is not None:
            batch = self._tally.time(
                "transform", self._apply, batch, hashing.key(hashing.TRANSFORM, self._seed, epoch, place)
            )
        return self._tally.time("device", self._device.move, batch) if self._moves else batch

    def _apply(self, batch: Any, key: int) -> Any:
        assert self._transform is not None
        if self._wants_rng:
            return self._transform(batch, rng=np.random.Generator(np.random.PCG64(key)))
        return self._transform(batch)


def wants_rng(transform: Transform) -> bool:
    try:
        # A torch module's own signature is (*args, **kwargs).
        return "rng" in inspect.signature(getattr(transform, "forward", transform)).parameters
    except (TypeError, ValueError):
        return False
