"""A loader of pandas DataFrames, in the order of the files.

A `Loader` reads the Parquet, and the worker processes are those of its `transform`. The passes and the queue are this
module's own: a `Loader` has one position, reads ahead by bytes, and plans from row counts that `file_reader` lacks.
"""

import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from rowfeed._loader.ranks import Ranks
from rowfeed._loader.transforms import SeededCalls, keyed
from rowfeed._order import hashing
from rowfeed._runtime.arguments import flag, whole_number
from rowfeed._runtime.processes import MOST_PROCESSES
from rowfeed._runtime.workers import Tasks, Workers
from rowfeed._storage.listing import list_paths
from rowfeed._tables.dataset import ParquetDataset, selection_of
from rowfeed._tables.files.listed import ListedFiles
from rowfeed._tables.memory.frames import tables_in
from rowfeed.torch._frame_index import FrameIndex
from rowfeed.torch._frames import ParquetFrames, checked_frames, full_batches, import_pandas

Steps = Generator[Any, None, None]


class FileDataLoader:
    """pandas DataFrames of `batch_size` rows, in the order of the files. Each `iter()` is a new epoch.

    Args:
        paths: A file, folder or glob pattern, or a list of them. A repeated path is read again.
        batch_size: Rows per batch. Batches run on across files, so only the last can be short.
        num_workers: The processes that run `transform` and `file_reader`. 0 works on the calling thread.
        prefetch_batches: The most batches that are transformed ahead.
        transform: Called on each DataFrame. Its result, whatever it is, is what the loader yields.
        file_reader: Gives a DataFrame or an Arrow table for a path, for formats other than Parquet.
        rank: With `world_size`, this process's share. Without them, every rank reads everything.
        world_size: The number of data-parallel ranks.
        index: Frames keep the index that `pandas.read_parquet`, or `file_reader`, gives their rows.
    """

    def __init__(
        self,
        paths: Any,
        batch_size: int = 64,
        num_workers: int = 1,
        prefetch_batches: int = 100,
        transform: Callable[..., Any] | None = None,
        file_reader: Callable[[Any], Any] | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        index: bool = False,
    ) -> None:
        import_pandas()
        self.batch_size = whole_number("batch_size", batch_size, minimum=1)
        self.num_workers = whole_number("num_workers", num_workers, minimum=0, maximum=MOST_PROCESSES)
        self.prefetch_batches = whole_number("prefetch_batches", prefetch_batches, minimum=1)
        index = flag("index", index)
        given = {"file_reader": file_reader, "transform": transform}
        functions = {name: function for name, function in given.items() if function is not None}
        for name, function in functions.items():
            if not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r}.")
        if (rank is None) != (world_size is None) and world_size != 1:
            raise ValueError("Give both rank= and world_size=, or neither to read everything.")
        rank, world_size = Ranks.checked(rank, 1 if world_size is None else world_size, None).find()

        if isinstance(paths, set | frozenset | bytes | dict):
            raise TypeError(f"paths must be a path or a list of paths, not a {type(paths).__name__}.")
        is_one_path = isinstance(paths, str | os.PathLike)
        tables = tables_in(paths) if file_reader is None else []
        paths = tables or (list(paths) if isinstance(paths, Iterable) and not is_one_path else paths)
        self._parquet, files = None, []
        if file_reader is not None:
            files = (_files_under(paths) if is_one_path else list(paths))[rank::world_size]
        elif paths != []:
            listings = [] if tables or isinstance(paths, ParquetDataset) else list_paths(paths)
            if len(dataset := ParquetDataset._listed(ListedFiles(listings)) if listings else ParquetDataset._of(paths)):
                labels = FrameIndex(selection_of(dataset), listings) if index else None
                options = {"rank": rank, "world_size": world_size, "threads": None if self.num_workers else 0}
                self._parquet = ParquetFrames(dataset, self.batch_size, labels, **options)
        self._workers = Workers(self.num_workers, partial(SeededCalls, **functions), " or ".join(functions))
        self._settings = _PassSettings(
            self._parquet, files, functions, self._workers, self.batch_size, self.prefetch_batches, rank, index
        )
        self._epoch = 0
        self._passes: weakref.WeakSet[_FramePass] = weakref.WeakSet()
        self._own_pass: _FramePass | None = None

    def __len__(self) -> int:
        if "file_reader" in self._settings.functions:
            raise TypeError("With file_reader, the number of batches is not known before the files are read.")
        return 0 if self._parquet is None else len(self._parquet)

    def __bool__(self) -> bool:
        return True  # or Python would ask `len`, which may have no answer

    def __iter__(self) -> Iterator[Any]:
        self._own_pass = None
        return self._new_pass()

    def __next__(self) -> Any:
        """Return the next batch of a pass that the loader keeps for itself. `iter()` ends that pass."""
        return next(self._own())

    def get(self) -> Any:
        """Return the batch that `next(loader)` would, or None at the end of the pass."""
        return next(self, None)

    def is_done(self) -> bool:
        """Return whether `get()` has no batch left to give. This may wait for the next one."""
        return self._own().is_done()

    def close(self) -> None:
        """End the workers and every pass. The loader can be used again."""
        self._own_pass = None
        for its_pass in list(self._passes):
            its_pass.close()
        self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_passes": None, "_own_pass": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _passes=weakref.WeakSet())

    def _own(self) -> "_FramePass":
        self._own_pass = self._own_pass or self._new_pass()
        return self._own_pass

    def _new_pass(self) -> "_FramePass":
        new = _FramePass(self._settings.steps(self._epoch))
        self._passes.add(new)
        self._epoch += 1
        return new


class _FramePass:
    """An iterator that cannot be taken for finished when it was closed or has failed."""

    def __init__(self, steps: Steps) -> None:
        self._steps, self._broken = steps, False
        self._peeked: Future[Any] | None = None
        # At exit, this closes the generator while the modules that it uses are still there.
        self._close_steps = weakref.finalize(self, _close_if_idle, weakref.ref(steps))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._broken:
            self._steps.close()
            raise RuntimeError("This pass was closed or has failed. For a new one, iterate over the loader again.")
        peeked, self._peeked = self._peeked, None
        try:
            return peeked.result() if peeked else next(self._steps)
        except BaseException as error:
            self._broken = not isinstance(error, StopIteration)
            raise

    def is_done(self) -> bool:
        """Look one batch ahead. An error there is kept for the call that asks for that batch."""
        if self._peeked is None:
            peeked, was_broken = Future[Any](), self._broken
            try:
                peeked.set_result(next(self))
            except StopIteration:
                return True
            except Exception as error:
                if was_broken:
                    raise
                peeked.set_exception(error)
            self._peeked, self._broken = peeked, False
        return False

    def close(self) -> None:
        self._broken, self._peeked = True, None
        self._close_steps()


def _close_if_idle(reference: Callable[[], Steps | None]) -> None:
    with suppress(ValueError):  # another thread is in it, and will find the pass closed
        if steps := reference():
            steps.close()


@dataclass(frozen=True)
class _PassSettings:
    """What a pass needs. It does not refer to the loader, so one that is dropped ends its workers at once."""

    parquet: ParquetFrames | None
    files: list[Any]  # for `file_reader`
    functions: dict[str, Callable[..., Any]]
    workers: Workers
    batch_size: int
    prefetch_batches: int
    rank: int
    keep_index: bool

    def steps(self, epoch: int) -> Steps:
        if self.parquet is None and not self.files:
            return
        with ExitStack() as stack:
            tasks = self.workers.open() if self.functions and self.workers.size else None
            if tasks:
                stack.callback(tasks.abandon)
            if self.parquet is not None:
                steps = stack.enter_context(closing(self.parquet.read()))
            else:
                results = self._map(tasks, "file_reader", self.files, self.workers.size, epoch)
                steps = full_batches(checked_frames(self.files, results), self.batch_size, self.keep_index)
            if "transform" in self.functions:
                steps = self._map(tasks, "transform", steps, self.prefetch_batches, epoch)
            yield from steps

    def _map(self, tasks: Tasks | None, name: str, values: Iterable[Any], ahead: int, epoch: int) -> Steps:
        """Yield the named function's results in order, with at most `ahead` calls under way."""
        use, told = (hashing.TRANSFORM, epoch) if name == "transform" else (hashing.SOURCE, None)
        calls = ((value, hashing.key(use, self.rank, epoch, number), told) for number, value in enumerate(values))
        if tasks is None:
            function = keyed(self.functions[name])
            yield from (function(*call) for call in calls)
            return
        futures, pending, number = _submitted(tasks, name, calls), deque[Future[Any]](), 0

        def top_up() -> None:
            # The queue deepens step by step, so that the first result does not wait for all of it to be read.
            while len(pending) < min(ahead, 2 * self.workers.size + 2 * number) and (future := next(futures, None)):
                pending.append(future)

        top_up()
        while pending:
            subject = f"the transform of batch {number}" if name == "transform" else f"reading {self.files[number]!r}"
            result, number = tasks.result(pending.popleft(), subject), number + 1
            top_up()
            yield result


def _submitted(tasks: Tasks, name: str, calls: Iterable[tuple[Any, ...]]) -> Iterator[Future[Any]]:
    """Yield a future for each call. An error in making the calls is the last, so that it comes at its place."""
    try:
        for call in calls:
            yield tasks.submit(name, *call)
    except Exception as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        yield failed


def _files_under(path: Any) -> list[Any]:
    """List the files that a local folder or pattern stands for. Any other path is the reader's to understand."""
    if os.path.isfile(path) or "://" in os.fspath(path):
        return [path]
    return [file.path for listing in list_paths(path) for file in listing.files]
