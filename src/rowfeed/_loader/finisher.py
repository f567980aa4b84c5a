"""What happens to a batch after its gather: `output`, then `transform`, then `device`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rowfeed._columns.keys import Key, ObjectKey
from rowfeed._engine.pipeline import Run
from rowfeed._errors import DataError
from rowfeed._loader.copies import Copies
from rowfeed._loader.devices import bytes_by_place, open_device
from rowfeed._loader.outputs import converter, framework, is_quick
from rowfeed._loader.transforms import WRAPPED_IN_WORKERS, Transform
from rowfeed._order import hashing
from rowfeed._order.length_plan import LengthPlan
from rowfeed._runtime.tally import Tally


class BatchFinisher:
    """Serves one pipeline. Make it on the consumer's thread."""

    def __init__(
        self,
        keys: Mapping[str, Key],
        output: str,
        transform: Transform,
        device: Any,
        memory: int,
        seed: int,
        tally: Tally,
    ) -> None:
        self._transform, self._seed, self._tally = transform, seed, tally
        self.transforms, self.processes = transform.function is not None, transform.processes
        self._device, self._moves = open_device(device, output, self.transforms), device is not None
        # With nothing in between, JAX arrays go straight to their device.
        unwrapped = output == "jax" and self._moves and not self.transforms
        if transform.processes and output in WRAPPED_IN_WORKERS:
            framework(output, f"output={output!r}")
            unwrapped = True
        self._output, self._convert = output, converter(output, keys, wraps=not unwrapped)
        self.allocate, self.is_slow = self._device.allocate, self.transforms or self._moves
        # Converting takes the GIL on any thread. On the consumer's, nobody contends for it, and Python
        # objects are in the cache when they are used and take no memory before that.
        self.converts_late = not self.is_slow and is_quick(output, keys)
        self.finishes_late = self.converts_late and any(isinstance(key, ObjectKey) for key in keys.values())
        # If set, it is called on the consumer's thread with each step, and its result is handed over.
        self.hand_over: Callable[[Any], Any] | None = self._convert if self.converts_late else None
        self._copies = Copies(self._device, memory // 4)
        if self._moves:
            self.hand_over = self._copies.hand_over
        self._tasks = transform.open()

    def finish(self, values: Sequence[Sequence[Any]], run: Run) -> Iterator[Any]:
        steps = zip(*values, strict=True)
        if self.converts_late:
            return steps
        batches, error = [], None
        try:
            for step in steps:
                batches.append(self._tally.time("convert", self._convert, step))
        except DataError as fault:
            error = fault
        return self._transform_and_move(values, batches, run, error)

    def abandon(self) -> None:
        """Free the threads that wait for processes. The processes stay, for the next pass."""
        if self._tasks:
            self._tasks.abandon()

    def _transform_and_move(
        self, values: Sequence[Sequence[Any]], batches: list[Any], run: Run, error: DataError | None
    ) -> Iterator[Any]:
        """Yield each batch after its transform and its copy to the device, and then raise `error` if there is one.

        `values` is never read. Holding it keeps the batches' buffers from being used again, since a transform may drop
        an array that the GPU has yet to read.
        """
        steps, plan = iter(batches), run.plan
        if self.transforms and batches:
            # Places count anew after a change of the mix.
            stage = [plan.position.earlier_steps] if plan.position.earlier_steps else []
            keys = [hashing.key(hashing.TRANSFORM, self._seed, plan.position.epoch, at, *stage) for at in _places(run)]
            first_step = plan.position.steps + run.first_step
            steps = self._transform.apply(
                batches, keys[: len(batches)], plan.position.epoch, first_step, self._tasks, self._output
            )
        for number in range(len(batches)):
            step = self._transformed(steps, run, number) if self.transforms else next(steps)
            yield self._tally.time("device", self._to_device, step, run, number) if self._moves else step
        if error:
            raise error

    def _to_device(self, step: Any, run: Run, number: int) -> Any:
        on_host, on_device = bytes_by_place(step)
        # What a transform has put on the device can only be bounded by making fewer steps ahead.
        run.size += on_device
        return self._copies.add(run.first_step + number, step, on_host)

    def _transformed(self, steps: Iterator[Any], run: Run, number: int) -> Any:
        try:
            if self.processes:
                return self._tally.time("transform", next, steps)
            return self._tally.time("transform", self._device.run, next, steps)
        except Exception as error:
            position = run.plan.position
            error.add_note(
                f"rowfeed: in the transform of batch {position.steps + run.first_step + number} of epoch "
                f"{position.epoch}. To go on without that batch, call loader.skip(1) and iterate again. "
                "Other ranks must then leave out their batch of that step, too."
            )
            raise


def _places(run: Run) -> list[int]:
    """Return a number for each of a run's batches that no other batch of the epoch has, and that a resume keeps."""
    plan, lane = run.plan, run.plan.share.lanes[0]
    if isinstance(plan, LengthPlan):
        first = plan.position.steps + run.first_step
        return [hashing.key(first + step, lane) for step in range(len(run.rows.real_rows))]
    # A batch that is all padding takes a place beyond the epoch's.
    return [plan.rows + lane if place is None else place for place in run.rows.first_places()]
