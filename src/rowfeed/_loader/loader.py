"""Loader: its arguments, its place in the order, and its passes."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NoReturn, Self

from rowfeed._columns.choose import Columns
from rowfeed._columns.open_rows import Source, open_rows
from rowfeed._columns.resolve import Wishes
from rowfeed._errors import StateError, printable, warn
from rowfeed._loader.budget import Budget
from rowfeed._loader.delivery import Delivery
from rowfeed._loader.outputs import OUTPUTS, TABLES, framework
from rowfeed._loader.ranks import DATALOADER_ADVICE, Ranks, in_dataloader_worker
from rowfeed._loader.statistics import Statistics
from rowfeed._loader.stream import Stream
from rowfeed._loader.transforms import Transform
from rowfeed._order import state as saved
from rowfeed._order.lanes import TAILS
from rowfeed._order.plan import EpochPlan, Share
from rowfeed._order.state import Position
from rowfeed._order.windows import GROUPS_PER_WINDOW, MAX_WINDOW_ROWS, default_window_rows
from rowfeed._runtime.arguments import byte_size, flag, one_of, size_text, whole_number
from rowfeed._runtime.cores import share_of_cores

# A peek and a sanity check are normal. More restarts than that are likely a mistake.
_RESTARTS_BEFORE_WARNING = 3
_BYTES_PER_THREAD = 32 << 20


class Loader:
    """Batches of rows from Parquet files: every row once an epoch, over all ranks.

    Args:
        source: A file, folder, glob or URL, a list of them, or a dataset.
        batch_size: Rows per rank and step.
        columns: A list of names, or a dict from batch key to a name or a spec. The default is all.
        nulls: For integer and bool columns with no rule of their own: `"error"`, or `"mask"` for 0
            and a `<key>_mask`.
        shuffle: Shuffle anew in each epoch.
        seed: The same on every rank.
        tail: `"short"` keeps every row, `"drop"` only full batches, and `"pad"` fills the last
            batch and adds a bool key `valid`.
        output: `"torch"`, `"numpy"`, `"jax"`, `"arrow"` or `"pandas"`.
        transform: Called on each batch, off the training thread. Its result is one step. If it has
            a parameter `rng`, it gets a NumPy generator that a resume reproduces.
        device: A torch device, or a JAX device or sharding, to which arrays are copied ahead.
        threads: The default is this rank's share of the cores. 0 works on the calling thread.
        processes: Run `transform` in this many processes, for Python code that holds the GIL.
        memory: The budget for this loader's buffers: bytes, or text such as `"512MiB"`.
        window_rows: How many rows are shuffled together. The default follows from `memory`.
        rank: With `world_size`, this process's share. The default comes from `torch.distributed`,
            JAX's distributed runtime, or `RANK` and `WORLD_SIZE`.
        world_size: The number of data-parallel ranks. 1 reads everything.
        group: The data-parallel process group, under tensor or pipeline parallelism.
        lanes: Pin it to get the same global batches on every world size that divides it.
    """

    # Lightning looks for this beside `sampler`.
    batch_sampler = None

    def __init__(
        self,
        source: Source,
        batch_size: int,
        *,
        columns: Columns = None,
        nulls: str = "error",
        shuffle: bool = False,
        seed: int = 0,
        tail: str = "short",
        output: str = "torch",
        transform: Callable[..., Any] | None = None,
        device: Any = None,
        threads: int | None = None,
        processes: int = 0,
        memory: int | str = "1GiB",
        window_rows: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        lanes: int | None = None,
    ) -> None:
        self._batch_size = whole_number("batch_size", batch_size, minimum=1)
        self._shuffle, self._seed = flag("shuffle", shuffle), whole_number("seed", seed)
        self._tail, self._output = one_of("tail", tail, TAILS), one_of("output", output, OUTPUTS)
        self._memory = byte_size("memory", memory)
        self._threads = None if threads is None else whole_number("threads", threads, minimum=0)
        self._lanes = None if lanes is None else whole_number("lanes", lanes, minimum=1)
        self._asked_window = None if window_rows is None else whole_number("window_rows", window_rows, minimum=1)
        self._ranks = Ranks.checked(rank, world_size, group)
        if device is not None and transform is None and output not in ("torch", "jax"):
            raise ValueError(
                f"device= needs output='torch' or 'jax', or a transform that makes arrays of {output} batches."
            )
        self._transform, self._device = Transform(transform, processes), device
        if self._ranks.explicit:
            self._share()

        wishes = Wishes(
            mask_nulls=one_of("nulls", nulls, ("error", "mask")) == "mask",
            valid_key=tail == "pad",
            as_table=output in TABLES,
            only_32_bits=output == "jax" and not framework("jax", "output='jax'").config.jax_enable_x64,
        )
        self._rows = open_rows(source, columns, wishes)
        derived = default_window_rows(self._memory, *self._rows.nominal_size, self._lanes or 1)
        self._own_window = min(self._asked_window or derived, MAX_WINDOW_ROWS) if self._shuffle else derived
        self._window_rows = self._own_window
        self._statistics = Statistics(self._memory)
        self._delivery()

        self._pass_start = Position()
        # The position is `_steps` steps into `_plan`, or without a plan `_position`.
        self._position, self._steps = Position(), 0
        self._plan: EpochPlan | None = None
        self._stream: Stream | None = None
        self._reader: object | None = None  # stands for the one iterator that may go on
        self._ended_epoch_may_be_set = self._next_pass_is_empty = False
        self._restarts = self._epochs_ended = 0
        self._warned_of_window = False
        self._process = os.getpid()

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._where().epoch

    @property
    def sampler(self) -> "_Sampler":
        """For trainers that call `loader.sampler.set_epoch`."""
        return _Sampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Start this epoch from its top, unless it is the current one."""
        epoch = whole_number("epoch", epoch, minimum=0)
        # A trainer that saved in the last step of an epoch comes back to that epoch.
        self._next_pass_is_empty = self._ended_epoch_may_be_set and epoch == self.epoch - 1
        if not self._next_pass_is_empty:
            self._ended_epoch_may_be_set = False
            if epoch != self.epoch:
                self._go_to(Position(epoch))

    def __len__(self) -> int:
        """The current epoch's steps, done and to come."""
        position = self._where()
        return position.steps + self._plan_from(position).steps

    def __iter__(self) -> Iterator[Any]:
        """One pass, from the top of the epoch or from a loaded state, to the epoch's end."""
        if self._next_pass_is_empty:
            self._next_pass_is_empty = self._ended_epoch_may_be_set = False
            return
        if self._where() != self._pass_start:
            self._restarts += 1
            if self._shuffle and self._restarts == _RESTARTS_BEFORE_WARNING:
                warn(
                    f"Epoch {self.epoch} keeps being left early and restarted, so it gives the same first batches. "
                    "To go on from the last batch, use loader.steps(n); for a new order, call set_epoch()."
                )
        yield from self._read(self._pass_start, None, one_epoch=True)

    def steps(self, n: int | None = None) -> Iterator[Any]:
        """The next `n` batches, or batches without end, from the last one handed over, across epochs."""
        return self._read(None, None if n is None else whole_number("n", n, minimum=0), one_epoch=False)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over: small, plain JSON, the same on every rank."""
        return saved.save(self._identity(), self._window_rows if self._shuffle else 0, self._where())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, with any world size, batch size and tail."""
        window_rows, position = saved.restore(self._identity(), state)
        if self._shuffle and window_rows != self._own_window:
            if self._asked_window:
                raise StateError(
                    f"The state has window_rows={window_rows}, but this loader has {self._asked_window}. Leave it out."
                )
            lanes = position.cuts[0].lanes if position.cuts else 1
            needed = self._memory_for(min(window_rows, -(-self._rows.identity["rows"] // lanes)))
            if window_rows > self._own_window and needed > self._memory:
                raise StateError(
                    f"The state has window_rows={window_rows}, which needs memory={size_text(needed)}, but this loader "
                    f"has memory={size_text(self._memory)}, for window_rows={self._own_window}. Raise memory=."
                )
        self._window_rows = window_rows if self._shuffle else self._own_window
        self._go_to(position)
        self._ended_epoch_may_be_set, self._next_pass_is_empty = position.just_ended, False

    def stats(self) -> dict[str, Any]:
        """Speed, waiting, time by stage, peak buffer bytes, and each column's decoder, over all passes."""
        return self._statistics.report()

    def close(self) -> None:
        """End the workers and free the buffers. The loader keeps its position and can be used again."""
        self._halt()
        self._transform.close()

    def _halt(self) -> None:
        stream, self._stream, self._reader = self._stream, None, None
        self._statistics.stop()
        if stream:
            stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(f"A Loader cannot be indexed. {DATALOADER_ADVICE}")

    def __getstate__(self) -> dict[str, Any]:
        running = {"_stream": None, "_reader": None, "_plan": None, "_position": self._where()}
        return self.__dict__ | running

    def __repr__(self) -> str:
        settings = f"batch_size={self._batch_size}, shuffle={self._shuffle}, output={self._output!r}"
        head = f"Loader({self._rows.dataset!r}, {settings})"
        return "\n".join([head, *(printable(f"  {name}: {key}") for name, key in self._rows.keys.items())])

    def _identity(self) -> dict[str, Any]:
        return self._rows.identity | {"shuffle": self._shuffle, "seed": self._seed}

    def _share(self) -> Share:
        """Found anew at each use, since a loader is often made before its process group."""
        return Share.of(*self._ranks.find(), self._lanes, self._batch_size, self._tail)

    def _plan_from(self, position: Position) -> EpochPlan:
        seed = self._seed if self._shuffle else None
        return EpochPlan(self._rows.group_rows, seed, self._window_rows, self._share(), position)

    def _where(self) -> Position:
        return self._plan.after(self._steps) if self._plan else self._position

    def _go_to(self, position: Position) -> None:
        self._halt()
        self._position = self._pass_start = position
        self._plan, self._restarts = None, 0

    def _delivery(self) -> Delivery:
        return Delivery(
            self._rows.keys, self._output, self._transform, self._device, self._seed, self._statistics.tally
        )

    def _memory_for(self, window_rows: int) -> int:
        """The least budget in which a window is filled in one pass."""
        return int(window_rows * self._rows.window_row_bytes * (self._lanes or 1) * 16 / 5)

    def _stream_from(self, position: Position) -> Stream:
        """The stream that the last pass left, with its read-ahead, if that stopped just here."""
        plan, stream = self._plan_from(position), self._stream
        paused = stream and not self._reader and not stream.pool.forked
        if stream and paused and stream.plan.share == plan.share and stream.plan.after(stream.step) == position:
            return stream
        self._halt()
        self._warn_of_window(plan)
        threads = self._threads
        if threads is None:
            threads = min(share_of_cores(), max(2, self._memory // _BYTES_PER_THREAD))
        budget = Budget(self._memory, len(plan.share.lanes), threads)
        self._stream = Stream(
            self._rows, plan, self._delivery(), budget, self._statistics.tally, self._statistics.note_held
        )
        return self._stream

    def _warn_of_window(self, plan: EpochPlan) -> None:
        lane_rows, memory = -(-plan.rows // plan.share.cut.lanes), size_text(self._memory)
        if not self._shuffle or self._warned_of_window:
            return
        self._warned_of_window = True
        needed = self._memory_for(min(self._window_rows, lane_rows))
        if self._asked_window and needed > self._memory:
            warn(
                f"window_rows={self._window_rows} does not fit memory={memory}, so each window is decoded in several "
                f"passes. For full speed, give memory={size_text(needed)}."
            )
        elif not self._asked_window and self._window_rows < min(
            lane_rows, max(plan.share.cut.batch, GROUPS_PER_WINDOW)
        ):
            warn(f"memory={memory} is too small to mix well: only {self._window_rows} rows are shuffled together.")

    def _read(self, start: Position | None, steps: int | None, one_epoch: bool) -> Generator[Any, None, None]:
        """`steps` batches from `start`, or from the current position."""
        if in_dataloader_worker() and not (self._ranks.explicit and self._process == os.getpid()):
            raise RuntimeError(f"Each DataLoader worker would read the same rows. {DATALOADER_ADVICE}")
        if steps == 0:
            return
        stream = self._stream_from(start or self._where())
        self._reader = reader = object()
        self._ended_epoch_may_be_set = self._next_pass_is_empty = False
        self._statistics.start()
        try:
            while self._reader is reader:
                self._plan, self._steps = plan, _ = stream.plan, stream.step
                plan.check()
                count = min(plan.steps - stream.step, plan.steps if steps is None else steps)
                steps = None if steps is None else steps - count
                is_last = one_epoch or steps == 0
                if not count:
                    self._explain_empty_epoch(plan, one_epoch)
                    self._end_stretch(stream, is_last)
                yield from self._hand_over(
                    stream, count, reader, is_last, read_past_epoch=not one_epoch or self._epochs_ended > 0
                )
                if is_last:
                    return
            raise _superseded()
        finally:
            if self._reader is reader:
                self._halt()

    def _hand_over(
        self, stream: Stream, count: int, reader: object, is_last: bool, read_past_epoch: bool
    ) -> Iterator[Any]:
        statistics, claim, stop = self._statistics, stream.hand_over, stream.step + count
        for run in stream.runs(count, read_past_epoch):
            ready = run.steps
            for rows in run.real_rows[: len(ready)]:
                if claim:
                    claim(ready[0])
                self._steps += 1
                statistics.rows += rows
                statistics.batches += 1
                # Trainers that count steps never ask for more, so all is settled before the last.
                if ends := self._steps == stop:
                    self._end_stretch(stream, is_last)
                yield ready.popleft()
                if ends:
                    return
                if self._reader is not reader:
                    raise _superseded()
            if run.error:
                raise run.error

    def _end_stretch(self, stream: Stream, is_last: bool) -> None:
        if stream.step == stream.plan.steps:
            self._position = self._pass_start = stream.plan.after(stream.step)
            self._plan, self._restarts = None, 0
            self._epochs_ended += 1
            stream.begin_next_epoch()
        if is_last:
            self._reader = None
            self._statistics.stop()
            stream.pool.pause()

    def _explain_empty_epoch(self, plan: EpochPlan, one_epoch: bool) -> None:
        if plan.position.cuts:
            return
        cut = plan.share.cut
        why = f"its {plan.rows:,} rows are fewer than one global batch of {cut.lanes * cut.batch:,}, and tail='drop'"
        if not one_epoch:
            raise ValueError(f"The loader has no batches to give: {why if plan.rows else 'the dataset has no rows'}.")
        if plan.rows:
            warn(f"The epoch is empty: {why}.")


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch


def _superseded() -> RuntimeError:
    return RuntimeError(
        "This iterator cannot go on: its loader was closed, moved to another position, or iterated again. "
        "A loader has one position; for two at once, make two loaders."
    )
