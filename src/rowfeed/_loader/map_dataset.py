"""MapDataset: rows by their numbers, from the store and through the gather that a full shuffle uses."""

import operator
import os
import random
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from rowfeed._arrays import Array
from rowfeed._columns.arrow_keys import ArrowKey
from rowfeed._columns.choose import Columns
from rowfeed._columns.keys import Dense, Key, ObjectKey, Offsets, Present, Varying
from rowfeed._columns.row_work import RowStage
from rowfeed._core import BufferPool
from rowfeed._engine.budget import Budget, default_threads
from rowfeed._engine.gather import Gatherer
from rowfeed._engine.lane import Segment
from rowfeed._engine.recipe import Recipe
from rowfeed._engine.steps import StepRows
from rowfeed._engine.store import StoreView
from rowfeed._engine.stores import Stores
from rowfeed._errors import printable
from rowfeed._loader.limits import check_batch_bytes
from rowfeed._loader.outputs import OUTPUTS, TABLES, Converter, batch_options, converter
from rowfeed._mix import AnyDataset, Mix, mixture_of
from rowfeed._runtime.arguments import byte_size, local_folder, one_of
from rowfeed._runtime.caching import cached_property
from rowfeed._runtime.tally import Tally
from rowfeed._runtime.threads import ThreadPool


class MapDataset:
    """Gives any rows by their numbers, as torch's `DataLoader` and its samplers expect of a dataset.

    The chosen columns are decoded once, when the dataset is made. A `DataLoader`'s workers share the decoded rows,
    whether they are forked or spawned.

    `rows[i]` is one row, as a dict. A slice or an array of integers gives a batch, as a `Loader` would. If every key
    is an array with an entry for each row, the integers may have any shape, which the keys then start with. A negative
    number counts from the end, and one that is out of range raises `IndexError`.

    It knows no epochs, so each read of an `Image` draws its random crop and flip anew. They come from Python's
    `random`, which a `DataLoader` seeds in each worker.

    Args:
        source: The rows: anything that a `Loader` takes, except a `Mix`. They are numbered in the order of the files.
        columns: The keys of a row, as for a `Loader`.
        nulls: What becomes of nulls in integer and bool columns, as for a `Loader`.
        output: The kind of arrays or tables that come out, as for a `Loader`.
        memory: The most memory to use, in bytes or as text such as `"4GiB"`. The rows may take three quarters of it.
        store: A local folder for the decoded rows, if they do not fit `memory`. Later runs use them again.
    """

    def __init__(
        self,
        source: AnyDataset,
        *,
        columns: Columns = None,
        nulls: str = "error",
        output: str = "torch",
        memory: int | str = "1GiB",
        store: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(source, Mix):
            raise TypeError("The rows of a Mix have no fixed numbers. Make a MapDataset of each of its sources.")
        self._output, self._memory = one_of("output", output, OUTPUTS), byte_size("memory", memory)
        folder, options = local_folder("store", store), batch_options(nulls, output, pads=False)
        self._recipe = Recipe(mixture_of(source), columns, options)
        check_batch_bytes(self._recipe, 1)
        converter(output, self._recipe.keys)  # fails now if the framework is missing
        self._stores = Stores(self._recipe, self._memory, folder, shared=True)
        self._open()

    def __len__(self) -> int:
        return self._recipe.mixture.rows

    def __getitem__(self, index: Any) -> Any:
        numbers = self._checked(np.arange(*index.indices(len(self))) if isinstance(index, slice) else index)
        if not numbers.ndim:
            return self._rows(numbers.reshape(1))[0]
        if numbers.ndim > 1:
            self._check_that_keys_take_any_shape()
        (values,) = self._gather(numbers.ravel(), [0, numbers.size])
        if numbers.ndim > 1:
            values = tuple(value.reshape(*numbers.shape, *value.shape[1:]) for value in values)
        return self._convert(values)

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Return these rows, each as a dict. A `DataLoader` calls this once for each batch.

        Lists of a `Padded` spec without a length are padded to the longest among these rows, so that they can be
        stacked. Beside a `Ragged` key, which cannot be stacked anyway, each keeps its own length.
        """
        numbers = self._checked(indices)
        return self._rows(numbers) if numbers.ndim == 1 else [self[each] for each in numbers]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in ("_gatherer", "_convert")}

    def __repr__(self) -> str:
        head = f"MapDataset({self._recipe.mixture.description}, output={self._output!r})"
        return "\n".join([head, *(printable(f"  {name}: {key}") for name, key in self._recipe.keys.items())])

    @cached_property
    def _gatherer(self) -> Gatherer:
        return Gatherer(self._recipe, BufferPool(self._memory // 8), makes_objects_early=False)

    @cached_property
    def _convert(self) -> Converter:
        return converter(self._output, self._recipe.keys)

    def _open(self) -> None:
        budget = Budget(self._memory, 1, default_threads(self._memory), window_need=0)
        with closing(ThreadPool(budget.threads)) as pool:
            self._stores.open(self._recipe.sources, budget, pool, Tally())

    def _checked(self, index: Any) -> Array:
        """Return row numbers from 0 on, in the shape of `index`."""
        numbers = np.asarray(index)
        is_huge = numbers.dtype == object and all(isinstance(each, int) for each in numbers.flat)
        if numbers.size and numbers.dtype.kind not in "iu" and not is_huge:
            advice = " For a mask, use np.flatnonzero(mask)." if numbers.dtype == bool else ""
            raise TypeError(f"Rows are chosen by integers or a slice, not by {index!r:.80}.{advice}")
        for number in map(operator.index, (numbers.min(), numbers.max()) if numbers.size else ()):
            if not -len(self) <= number < len(self):
                raise IndexError(f"Row {number:,} is out of range for a dataset of {len(self):,} rows.")
        return np.asarray(numbers.astype(np.int64) % max(len(self), 1), np.int32)

    def _check_that_keys_take_any_shape(self) -> None:
        if self._output in TABLES:
            raise ValueError(f"output={self._output!r} gives tables, so the row numbers must have one dimension.")
        for name, key in self._recipe.keys.items():
            if not _is_array_of_rows(key):
                raise ValueError(
                    f"The key {name!r} is no dense array but {key}, so the row numbers must have one dimension. "
                    "Leave it out of columns=, or give it Category or Padded."
                )

    def _gather(self, numbers: Array, bounds: list[int]) -> list[tuple[Any, ...]]:
        """Return each key's value in each of the batches into which `bounds` cuts these rows."""
        if not self._stores.opened:  # in a copy that was pickled without its rows
            self._open()
        view = StoreView(self._stores.opened[self._recipe.sources[0]], np.ascontiguousarray(numbers), int)
        rows = StepRows([[Segment(view, 0, len(numbers))]], lambda: None, bounds, [len(numbers)], [])
        stage = RowStage(seed=random.getrandbits(64) if self._recipe.draft.randomized else None)
        return list(zip(*self._gatherer.gather(rows, stage), strict=True))

    def _rows(self, numbers: Array) -> list[dict[str, Any]]:
        keys = self._recipe.keys
        if not len(numbers):
            return []
        if self._output in TABLES:
            table = converter("arrow", keys)(*self._gather(numbers, [0, len(numbers)]))
            return list(table.to_pylist())
        if all(map(_has_an_entry_for_each_row, keys.values())):
            batch = self._convert(*self._gather(numbers, [0, len(numbers)]))
            return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
        # Each row is a batch of its own, so values that lie end to end are just its list.
        return [
            {
                name: value[0] if _has_an_entry_for_each_row(keys[name]) else value
                for name, value in self._convert(values).items()
                if not isinstance(keys[name], Offsets)
            }
            for values in self._gather(numbers, list(range(len(numbers) + 1)))
        ]


def _is_array_of_rows(key: Key) -> bool:
    return isinstance(key, Dense | Present) or (isinstance(key, Varying) and key.padded)


def _has_an_entry_for_each_row(key: Key) -> bool:
    return _is_array_of_rows(key) or isinstance(key, ArrowKey) or (isinstance(key, ObjectKey) and key.is_by_row)
