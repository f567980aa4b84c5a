"""What a `preprocess` worker does with a task, and with a map-style dataset's items.

A pass that writes nothing needs no PyArrow, and starts sooner without it, so that is imported late.
"""

import errno
import inspect
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from rowfeed._errors import DataError, JobError
from rowfeed._jobs.job import Create, Result, Task
from rowfeed._jobs.user_code.watch import Scope, Watch
from rowfeed._order.seeds import seeded

Failures = list[tuple[int, str]]


@dataclass(kw_only=True)
class RangeWork(ABC):
    """Runs the user's code on ranges of items or rows."""

    batch_size: int
    writes: bool
    skips_errors: bool
    seed: int
    first: int = 0  # the number of the first item, which in an append goes on from the finished output
    scope: Scope | None = None  # if what the user's code reads is recorded
    _watch: Watch | None = None

    def start(self, *device: Any) -> "RangeWork":
        """Get ready in this worker, which has a device if the job has any."""
        self._watch = Watch(self.scope, keeps_failures=self.skips_errors) if self.scope else None
        self.run_setup(device)
        return self

    @abstractmethod
    def run_setup(self, device: tuple[Any, ...]) -> None:
        """Run the user's setup, if there is any."""

    def watched(self) -> AbstractContextManager[None]:
        """Return the context for one call of the user's code."""
        return self._watch or nullcontext()

    def call_setup(self, setup: Callable[..., Any], device: tuple[Any, ...]) -> Any:
        try:
            with seeded(self.seed, -1), self.watched():
                return setup(device=device[0]) if device and takes_device(setup) else setup()
        except Exception as error:
            raise failure("setup", error, can_skip=False) from error

    def __call__(self, task: Task, create: Create) -> Result:
        if task.payload is not None:
            widened: Result = task.payload.run(create)
            return widened
        start, stop = task.input["start"], task.input["stop"]
        failed, rows, schema = Failures(), 0, None
        with seeded(self.seed, self.first + start):
            tables = self.tables(start, stop, failed)
            if self.writes:
                from rowfeed._jobs.preprocess.parts import write_part

                # The first file is always there, so that a dataset with no rows left still has its columns.
                rows, schema = write_part(create, tables, even_if_empty=self.first + start == 0)
            else:
                for _ in tables:
                    pass
        counts = {"items": stop - start - len(failed), **({"rows": rows} if self.writes else {}), "failed": len(failed)}
        details = {"failed": [(self.first + at, error) for at, error in failed], "schema": schema}
        return Result(counts, details, self._watch.take() if self._watch else ())

    @abstractmethod
    def tables(self, start: int, stop: int, failed: Failures) -> Iterator[Any]:
        """Yield the output of this range, if there is to be any, and add skipped items to `failed`."""

    def may_skip(self, error: Exception) -> bool:
        """Say whether to skip the item that raised this. A machine that is out of room is no fault of the item."""
        out_of_room = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        return self.skips_errors and not out_of_room and not isinstance(error, MemoryError)


@dataclass(kw_only=True)
class ItemWork(RangeWork):
    dataset: Any

    def run_setup(self, device: tuple[Any, ...]) -> None:
        if device and takes_device(setup := getattr(self.dataset, "setup", None)):
            self.call_setup(setup, device)  # type: ignore[arg-type]

    def tables(self, start: int, stop: int, failed: Failures) -> Iterator[Any]:
        fetch = self._together if getattr(self.dataset, "__getitems__", None) else self._one_by_one
        for first in range(start, stop, self.batch_size):
            indices = range(first, min(first + self.batch_size, stop))
            items = fetch(indices, failed)
            if not self.writes:
                yield from items
                continue
            from rowfeed._jobs.preprocess.to_arrow import as_row, rows_table

            try:
                yield rows_table([as_row(item) for item in items])
            except DataError as error:
                raise DataError(f"{span('Item', indices)}: {error}") from None

    def _one_by_one(self, indices: range, failed: Failures) -> Iterator[Any]:
        for index in indices:
            try:
                with self.watched():
                    item = self.dataset[index]
            except Exception as error:
                self._fail(index, error, failed)
            else:
                yield item

    def _together(self, indices: range, failed: Failures) -> Sequence[Any]:
        try:
            with self.watched():
                items = self.dataset.__getitems__(list(indices))
        except Exception as error:
            if len(indices) == 1:
                self._fail(indices[0], error, failed)
                return []
        else:
            if self.writes and (not isinstance(items, list | tuple) or len(items) != len(indices)):
                raise JobError(f"__getitems__ must return a list with an item for each of its {len(indices)} indices.")
            return items if self.writes else []
        # One at a time, to learn which it was.
        return [item for index in indices for item in self._together(range(index, index + 1), failed)]

    def _fail(self, index: int, error: Exception, failed: Failures) -> None:
        if not self.may_skip(error):
            raise failure(f"Item {index}", error, can_skip=not self.skips_errors) from error
        failed.append((index, error_text(error)))


def takes_device(setup: Any) -> bool:
    try:
        return "device" in inspect.signature(setup).parameters
    except (TypeError, ValueError):  # None, or compiled code
        return False


def failure(what: str, error: Exception, can_skip: bool) -> JobError:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    advice = " To record and skip what fails, pass on_error='skip' (--on-error skip)." if can_skip else ""
    return JobError(
        f"{what} failed with {error_text(error)} ({frame.filename}, line {frame.lineno}, in {frame.name}).{advice}"
    )


def error_text(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:1000]


def span(noun: str, numbers: range) -> str:
    return f"{noun} {numbers[0]}" if len(numbers) == 1 else f"{noun}s {numbers[0]} to {numbers[-1]}"
