"""What happens to a batch after its gather: `output`, then `transform`, then `device`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rowfeed._columns.keys import Key
from rowfeed._loader.devices import open_device
from rowfeed._loader.outputs import converter, framework, late_converter
from rowfeed._loader.transforms import WRAPPED_IN_WORKERS, Transform
from rowfeed._order import hashing
from rowfeed._runtime.tally import Tally
from rowfeed._runtime.turns import end_turn
from rowfeed._runtime.workers import Tasks


class Delivery:
    def __init__(
        self, keys: Mapping[str, Key], output: str, transform: Transform, device: Any, seed: int, tally: Tally
    ) -> None:
        self._transform, self._seed, self._tally = transform, seed, tally
        self._device, self._moves = open_device(device, output), device is not None
        self.transforms = transform.function is not None
        # With nothing in between, JAX arrays go straight to their device.
        unwrapped = output == "jax" and self._moves and not self.transforms
        if transform.processes and output in WRAPPED_IN_WORKERS:
            framework(output, f"output={output!r}")
            unwrapped = True
        self._output, self.convert = output, converter("numpy" if unwrapped else output, keys)
        self.allocate, self.hand_over = self._device.allocate, self._device.hand_over
        self.has_more_to_do = self.transforms or self._moves
        if not self.has_more_to_do and (late := late_converter(output, keys)):
            self.convert, self.hand_over = lambda values: list(zip(*values, strict=True)), late
        self.processes = transform.processes
        # Beyond the loader's `threads`, since these only wait. Each process has one run and the next.
        self.waiting_threads = 2 * self.processes + 2 if self.processes else 0
        self._tasks: Tasks | None = None

    def open(self) -> None:
        """On the consumer's thread, before any run."""
        self._tasks = self._transform.open()

    def abandon(self) -> None:
        """Free the threads that wait for processes. The processes stay, for the next pass."""
        if self._tasks:
            self._tasks.abandon()

    def finish(self, batches: Sequence[Any], epoch: int, places: Sequence[int], first_step: int) -> Iterator[Any]:
        """On a worker: the steps of a run. `places` are those of the batches' first rows in their epoch."""
        end_turn()
        steps = iter(batches)
        if self.transforms:
            keys = [hashing.key(hashing.TRANSFORM, self._seed, epoch, place) for place in places]
            steps = self._transform.apply(batches, keys, epoch, first_step, self._tasks, self._output)
        for _ in places:
            step = self._tally.time("transform", next, steps) if self.transforms else next(steps)
            yield self._tally.time("device", self._device.move, step) if self._moves else step
