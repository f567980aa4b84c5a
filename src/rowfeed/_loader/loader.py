"""Loader: its arguments and its public face."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NoReturn, Self

from rowfeed._columns.choose import Columns
from rowfeed._columns.keys import Varying
from rowfeed._engine.budget import Budget, default_threads
from rowfeed._engine.pipeline import Pipeline
from rowfeed._engine.recipe import Recipe
from rowfeed._engine.stores import Stores
from rowfeed._errors import printable
from rowfeed._loader import changes
from rowfeed._loader.by_length import ByLength, LengthPlanner, check_batching
from rowfeed._loader.devices import check_device
from rowfeed._loader.finisher import BatchFinisher
from rowfeed._loader.limits import MOST_THREADS, check_batch_bytes
from rowfeed._loader.outputs import OUTPUTS, batch_options, converter
from rowfeed._loader.passes import Passes
from rowfeed._loader.ranks import DATALOADER_ADVICE, Ranks
from rowfeed._loader.statistics import Statistics
from rowfeed._loader.stripes import Stripes
from rowfeed._loader.transforms import Transform
from rowfeed._loader.window_size import WindowSize
from rowfeed._mix import AnyDataset, Mix, mixture_of
from rowfeed._order.lanes import TAILS
from rowfeed._order.plan import EpochPlan, Share
from rowfeed._order.position import Position
from rowfeed._order.state import State
from rowfeed._runtime.arguments import byte_size, flag, local_folder, one_of, whole_number


class Loader:
    """A loader gives batches of rows. Over all ranks, each row comes once an epoch.

    Iterating over it gives one epoch, or the rest of one after `load_state_dict`. `len()` is the number of steps in the
    current epoch. As a context manager, it closes itself.

    Args:
        source: The rows come from this file, folder, glob pattern or URL, from a list of them, from a table in memory,
            or from a `ParquetDataset`, `TokenDataset` or `Mix`.
        batch_size: Each rank gets this many rows in a step. With `ByLength`, it gets rows of like length, as many as
            fit a budget.
        columns: A batch has these keys. Give a list of names, or a dict from a key to a name or a column spec. The
            default is all columns.
        nulls: A null in an integer or bool column with no rule of its own is an `"error"`. With `"mask"`, it becomes 0,
            and the batch has a `<key>_mask`.
        shuffle: `True` shuffles anew in each epoch, a window of rows at a time. Where the data is sorted, a window has
            slices from all over it. `"full"` makes each epoch one permutation of all rows, which are decoded once,
            before the first batch.
        seed: The order follows from it. It must be the same on every rank.
        tail: At the end of an epoch, `"short"` gives smaller batches, `"drop"` leaves them out, and `"pad"` fills them
            up. With `"pad"`, every batch has a bool key `valid`.
        output: Batches are made for `"torch"`, `"numpy"`, `"jax"`, `"arrow"` or `"pandas"`.
        transform: This is called on each batch, off the training thread, after `output` and before `device`. Its result
            is one step. If it has a parameter `rng`, it gets a NumPy generator that a resume reproduces. With
            a parameter `epoch`, it gets the batch's epoch.
        device: Arrays are copied ahead to this torch device, or JAX device or sharding.
        threads: The default is this rank's share of the cores, up to one for each 32 MiB of `memory`. With 0, all work
            is done on the calling thread.
        processes: `transform` runs in this many processes, which suits Python code that holds the GIL.
        memory: The loader's buffers stay within this budget. Give bytes, or text such as `"512MiB"`.
        window_rows: This many rows are shuffled together. The default follows from `memory`.
        rank: This is the process's place among `world_size` ranks. By default, both are found at first use, from
            `torch.distributed`, from JAX, or from `RANK` and `WORLD_SIZE`.
        world_size: This is the number of data-parallel ranks. With 1, the loader reads everything.
        group: Under tensor or pipeline parallelism, give the data-parallel process group.
        lanes: An epoch is cut into this many equal shares, by default one for each rank. Fix it to get the same global
            batches on every world size that divides it.
        store: With `shuffle="full"`, the decoded rows are kept in this local folder if they do not fit `memory`.
        on_change: By default, a state that was saved for other files or another mix is an `"error"`. With `"continue"`,
            the loader goes on from it.
    """

    # Lightning looks for this beside `sampler`.
    batch_sampler = None

    def __init__(
        self,
        source: AnyDataset | Mix,
        batch_size: int | ByLength,
        *,
        columns: Columns = None,
        nulls: str = "error",
        shuffle: bool | Literal["full"] = False,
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
        store: str | os.PathLike[str] | None = None,
        on_change: str = "error",
    ) -> None:
        by_length = batch_size if isinstance(batch_size, ByLength) else None
        self._batch_rows = 1 if by_length else whole_number("batch_size", batch_size, minimum=1)
        self._batch_size: int | ByLength = by_length or self._batch_rows
        self._shuffle, self._seed = _shuffle_kind(shuffle), whole_number("seed", seed)
        self._tail, self._output = one_of("tail", tail, TAILS), one_of("output", output, OUTPUTS)
        self._continues = one_of("on_change", on_change, ("error", "continue")) == "continue"
        self._memory = byte_size("memory", memory)
        self._threads = None if threads is None else whole_number("threads", threads, 0, MOST_THREADS)
        self._lanes = None if lanes is None else whole_number("lanes", lanes, minimum=1)
        window_rows = None if window_rows is None else whole_number("window_rows", window_rows, minimum=1)
        is_full = self._shuffle == "full"
        if is_full and window_rows:
            raise ValueError("shuffle='full' shuffles all rows together, so it takes no window_rows=.")
        if store is not None and not is_full:
            raise ValueError("store= keeps the rows of a full shuffle, so it needs shuffle='full'.")
        self._ranks = Ranks.checked(rank, world_size, group, device, output)
        if device is not None and transform is None and output not in ("torch", "jax"):
            raise ValueError(
                f"device= needs output='torch' or 'jax', or a transform that makes arrays of {output} batches."
            )
        self._transform, self._device = Transform(transform, processes), device
        if self._ranks.explicit:
            self._share()

        self._recipe = Recipe(mixture_of(source), columns, batch_options(nulls, output, pads=tail == "pad"))
        check_batch_bytes(self._recipe, self._batch_rows if tail == "pad" else 1)
        # The order then depends on the size of a window.
        self._has_windows = self._shuffle is True or (by_length is not None and not is_full)
        self._window = WindowSize(window_rows, self._has_windows, self._memory, self._lanes or 1, self._recipe)
        self._stripes = Stripes(self._recipe) if self._shuffle is True else None
        self._store_folder = local_folder("store", store)
        self._stores = Stores(self._recipe, self._memory, self._store_folder) if is_full else None
        self._statistics = Statistics(self._memory)
        converter(output, self._recipe.keys)  # fails now if the framework is missing
        check_device(device, output)
        self._lengths: LengthPlanner | None = None
        self._lengths_told = set[int]()
        if by_length:
            seed_used = self._seed if self._shuffle else None
            self._lengths = LengthPlanner(by_length, self._recipe, seed_used, is_full, self._stripes, self._window.rows)
            self._batch_rows = self._lengths.mean_rows
        self._passes = Passes(self._statistics, bool(self._shuffle))

    @property
    def batch_size(self) -> int | ByLength:
        """Each rank gets this many rows in a step, or as many as this `ByLength` allows."""
        return self._batch_size

    @property
    def rank(self) -> int:
        """This is the process's rank among the data-parallel ones, as it was given or as it is found now."""
        return self._ranks.find()[0]

    @property
    def world_size(self) -> int:
        """This is the number of data-parallel ranks, as it was given or as it is found now."""
        return self._ranks.find()[1]

    @property
    def epoch(self) -> int:
        """The next batch belongs to this epoch. Handing over an epoch's last batch advances it."""
        return self._where().epoch

    @property
    def sampler(self) -> "_Sampler":
        """This is here for trainers that call `loader.sampler.set_epoch`."""
        return _Sampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Start another epoch from its top. Setting the current epoch again does nothing."""
        self._passes.set_epoch(whole_number("epoch", epoch, minimum=0))

    def __len__(self) -> int:
        """Return the current epoch's steps, those that are done and those to come."""
        position = self._where()
        steps = position.steps + self._plan_from(position).steps
        self._lengths_told.add(steps)
        return steps

    def __iter__(self) -> Iterator[Any]:
        """Return one pass, from the top of the epoch or from a loaded state, to the epoch's end."""
        return self._passes.one_pass(self._pipeline_from)

    def steps(self, n: int | None = None) -> Iterator[Any]:
        """Return the next `n` batches after the last one handed over, across epochs. Without `n`, they never end."""
        return self._passes.steps(self._pipeline_from, None if n is None else whole_number("n", n, minimum=0))

    def skip(self, n: int) -> None:
        """Pass over the next `n` steps without reading them, across epochs. Every rank must skip the same steps.

        A loop over the loader that is under way, or else the next one, goes on after them.
        """
        self._passes.skip(self._plan_from(self._where()), whole_number("n", n, minimum=0))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed over, as a small dict of JSON values.

        It is the same on every rank, so save it on one and load it on all.
        """
        position, window_rows = self._where(), self._window.rows if self._has_windows else 0
        stripes = self._stripes.letters(position, window_rows) if self._stripes else ""
        return changes.save(self._recipe.mixture, self._identity(), window_rows, position, self._continues, stripes)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, with any world size, batch size and tail.

        Raises:
            StateError: The state is damaged or belongs to another loader. The loader's position then stays as it was.
        """
        saved = State.from_dict(state)
        position, earlier = changes.restore(saved, self._recipe.mixture, self._identity(), self._continues)
        check_batching(position, self._batch_size)
        if self._has_windows and saved.window_rows not in (0, self._window.rows):
            self._window.adopt(saved.window_rows, self._row_plan(position), must_fit=not self._continues)
        self._passes.load(self._stripes.restored(position, saved) if self._stripes else position)
        recipe = self._recipe.with_earlier(earlier)
        if recipe is not self._recipe:
            self._stores = Stores(recipe, self._memory, self._store_folder) if self._stores else None
            self._recipe = recipe
        if self._lengths:
            self._lengths.use(self._recipe, earlier, self._window.rows)

    def stats(self) -> dict[str, Any]:
        """Return what this loader has done so far, as a dict.

        | Key | Meaning |
        |---|---|
        | `rows`, `batches`, `seconds`, `rows_per_second` | What this rank handed over, and in how long |
        | `wait_seconds`, `waited_for` | How long the training loop waited, and whether for `windows` or `batches` |
        | `stage_seconds` | The threads' time in `shuffle`, `decode`, `gather`, `convert`, `transform` and `device` |
        | `bytes_read` | What the direct decoder has read, and what came from Megatron files |
        | `peak_buffer_bytes` | The most that has counted against `memory` |
        | `decoders` | By column: how many chunks were `direct` and how many `pyarrow`, and the `reasons` for those |
        | `masked` | By key: the null or damaged files that `on_error="mask"` has masked in this rank's batches |
        | `sources` | By name: each source's `rows` and `passes`, over all ranks and since the run first began |

        `passes` has a fraction, so 1.5 is the middle of a source's second pass. Rows that were skipped, or dropped at
        the end of an epoch, count as given.
        """
        position = self._where()
        by_length = self._lengths.given(position) if self._lengths else ()
        sources = changes.progress(self._recipe.mixture, position, self._shuffle == "full", by_length)
        return self._statistics.report() | {"sources": sources}

    def close(self) -> None:
        """End the workers and free the buffers. The loader keeps its position and can be used again."""
        self._passes.halt()
        self._transform.close()
        if self._stores:
            self._stores.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(f"A Loader cannot be indexed. {DATALOADER_ADVICE}")

    def __repr__(self) -> str:
        settings = f"batch_size={self._batch_size}, shuffle={self._shuffle!r}, output={self._output!r}"
        with suppress(ValueError):  # the process group is yet to be made
            settings += f", rank={self.rank}, world_size={self.world_size}"
        head = f"Loader({self._recipe.mixture.description}, {settings})"
        return "\n".join([head, *(printable(f"  {name}: {key}") for name, key in self._recipe.keys.items())])

    def _where(self) -> Position:
        return self._passes.position

    def _identity(self) -> dict[str, Any]:
        return self._recipe.identity | {"shuffle": self._shuffle, "seed": self._seed}

    def _share(self) -> Share:
        """Find this rank's share anew at each use, since a loader is often made before its process group."""
        rank, world_size = self._ranks.find()
        if isinstance(self._batch_size, ByLength) and self._lanes not in (None, world_size):
            raise ValueError(
                f"With ByLength, each rank has one lane, so lanes={self._lanes} does not suit a world size of "
                f"{world_size}. Leave out lanes=: a state can still be loaded on any world size."
            )
        return Share.of(rank, world_size, self._lanes, self._batch_rows, self._tail)

    @property
    def _has_unequal_epochs(self) -> bool:
        """Each epoch of a mix draws other rows, whose lengths make another number of batches."""
        return bool(self._lengths and self._recipe.mixture.weights)

    def _plan_from(self, position: Position) -> EpochPlan:
        return self._lengths.plan(self._share(), position) if self._lengths else self._row_plan(position)

    def _row_plan(self, position: Position) -> EpochPlan:
        return EpochPlan(self._recipe.identity["rows"], self._share(), position)

    def _pipeline_from(self, position: Position, paused: Pipeline | None) -> Pipeline:
        """Return the pipeline that paused at this position, with its read-ahead, or else a new one."""
        self._ranks.check_dataloader_worker()
        plan, recipe, statistics = self._plan_from(position), self._recipe, self._statistics
        if paused and paused.plan.share == plan.share:
            return paused
        if sharding := self._ranks.sharding:
            varying = [name for name, key in recipe.keys.items() if isinstance(key, Varying)]
            sharding.check_shapes(plan, varying, self._transform.function is not None)
        self._window.warn_once(plan)
        threads = default_threads(self._memory) if self._threads is None else self._threads
        finisher = BatchFinisher(
            recipe.keys, self._output, self._transform, self._device, self._memory, self._seed, statistics.tally
        )
        window_need = 0 if self._stores else self._window.rows * recipe.window_row_bytes
        budget = Budget(self._memory, len(plan.share.lanes), threads, window_need)
        seed = self._seed if self._shuffle else None
        tally, on_held = statistics.tally, statistics.note_held
        stripes = self._stripes.for_plan(plan, self._window.rows) if self._stripes else ()
        return Pipeline(
            recipe,
            seed,
            self._window.rows,
            plan,
            finisher,
            budget,
            tally,
            on_held,
            stores=self._stores,
            stripes=stripes,
            row_seed=self._seed,
        )


def _shuffle_kind(shuffle: Any) -> bool | str:
    if isinstance(shuffle, str) and shuffle == "full":
        return shuffle
    try:
        return flag("shuffle", shuffle)
    except TypeError:
        raise TypeError(f"shuffle must be True or False, or 'full', not {shuffle!r}.") from None


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        loader = self._loader
        position = loader._where()
        if loader._has_unequal_epochs and epoch > position.epoch and position.steps in loader._lengths_told:
            raise RuntimeError(
                f"Epoch {position.epoch} was left after {position.steps:,} of its {len(loader):,} steps, which is "
                "the length of another epoch. With ByLength, the epochs of a Mix differ in length, so ask len(loader) "
                "anew for each. In Lightning, give the Trainer reload_dataloaders_every_n_epochs=1."
            )
        loader.set_epoch(epoch)
