"""A Mix with its chosen columns: each source is gathered by itself, and the results are interleaved."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._columns.choose import Columns, stack_members
from rowfeed._columns.keys import ArrowKey, Key, Varying
from rowfeed._columns.open_rows import open_rows
from rowfeed._columns.resolve import Wishes
from rowfeed._columns.rows import Rows
from rowfeed._columns.specs import Stack
from rowfeed._datasets.dataset import ParquetDataset
from rowfeed._datasets.mix import Mix
from rowfeed._errors import DataError
from rowfeed._kernels.tables import Array
from rowfeed._runtime.buffers import BufferPool
from rowfeed._windows.window import Segment

# One source's values by key, and the rows of the result that they go to.
Ingredient = tuple[dict[str, Any], Array]


class MixedRows:
    def __init__(self, mix: Mix, columns: Columns, wishes: Wishes) -> None:
        columns = list(columns) if isinstance(columns, Iterator) else columns
        numbered = {number: _open(number, source, columns, wishes) for number, source in mix._sources.items()}
        _check_keys(numbered)
        _check_stacks(numbered, columns)
        self.dataset, self.identity, self.weights = mix, mix._identity, mix._weights
        self.sources = list(numbered.values())
        self.keys = {name: _for_all([rows.keys[name] for rows in self.sources]) for name in self.sources[0].keys}
        # Each source has windows of its own, all of the same number of rows.
        sizes = [rows.nominal_size for rows in self.sources]
        self.nominal_size = sum(row_bytes for row_bytes, _ in sizes), sum(columns for _, columns in sizes)
        self.window_row_bytes = sum(rows.window_row_bytes for rows in self.sources)
        varying = [key for key in self.keys.values() if isinstance(key, Varying)]
        self._offsets = {key.offsets for key in varying if not key.padded}
        self._widths_vary = any(key.padded for key in varying)

    def gather(
        self, segments: Sequence[Sequence[Segment]], sources: Array, bounds: list[int], pool: BufferPool
    ) -> tuple[list[Sequence[Any]], int]:
        """As `Rows.gather`, given each source's segments and the source of each row."""
        # All batches are interleaved at once, unless each is padded to a width of its own.
        blocks = bounds if self._widths_vary else [0, bounds[-1]]
        ingredients: list[list[Ingredient]] = [[] for _ in blocks[1:]]
        size = 0
        for number, rows in enumerate(self.sources):
            if not segments[number]:
                continue
            targets = np.flatnonzero(sources == number)
            edges = np.searchsorted(targets, blocks).tolist()
            values, its_size = rows.gather(segments[number], sorted(set(edges)), pool)
            # Once as gathered, and once interleaved.
            size += 2 * its_size
            batches = zip(*values, strict=True)
            for block, first, (low, high) in zip(ingredients, blocks, pairwise(edges), strict=False):
                if low < high:
                    block.append((dict(zip(rows.keys, next(batches), strict=True)), targets[low:high] - first))
        merged = [self._interleave(block, pool) for block in ingredients]
        if self._widths_vary:
            return [[batch[name] for batch in merged] for name in self.keys], size
        return [self._batches(name, merged[0], bounds) for name in self.keys], size

    def _interleave(self, ingredients: list[Ingredient], pool: BufferPool) -> dict[str, Any]:
        count = sum(len(rows) for _, rows in ingredients)
        merged = {name: _offsets(ingredients, name, count) for name in self._offsets}
        for name, key in self.keys.items():
            if isinstance(key, ArrowKey):
                merged[name] = _arrow(ingredients, name, count, self._arrow_types[name])
            elif isinstance(key, Varying) and key.padded:
                merged[name] = _padded(ingredients, name, count, key, pool)
            elif isinstance(key, Varying):
                merged[name] = _ragged(ingredients, name, merged[key.offsets], key, pool)
            elif name not in self._offsets:
                merged[name] = _dense(ingredients, name, count, pool)
        return merged

    def _batches(self, name: str, merged: Mapping[str, Any], bounds: list[int]) -> list[Any]:
        key, values = self.keys[name], merged[name]
        if name in self._offsets:
            return [values[start : stop + 1] - values[start] for start, stop in pairwise(bounds)]
        edges = merged[key.offsets][bounds].tolist() if isinstance(key, Varying) else bounds
        return [values[start:stop] for start, stop in pairwise(edges)]

    @cached_property
    def _arrow_types(self) -> dict[str, pa.DataType]:
        """The first source's, as a row of padding shows them. Another's strings may have wider offsets."""
        values, _ = self.sources[0].gather([Segment(None, 0, 1)], [0, 1], BufferPool(0))
        by_name = dict(zip(self.keys, values, strict=True))
        return {name: by_name[name][0].type for name, key in self.keys.items() if isinstance(key, ArrowKey)}


def _open(number: int, source: Any, columns: Columns, wishes: Wishes) -> Rows:
    try:
        return open_rows(source, columns, wishes)
    except (ValueError, DataError) as error:
        kind = DataError if isinstance(error, DataError) else ValueError
        raise kind(f"In source {number} of the Mix: {error}") from None


def _check_keys(sources: Mapping[int, Rows]) -> None:
    (first, model), *others = sources.items()
    for number, rows in others:
        for name in {**model.keys, **rows.keys}:
            forms = [str(each.keys.get(name, "missing")) for each in (model, rows)]
            if forms[0] != forms[1]:
                raise ValueError(
                    f"The sources of a Mix must give the same batches, but batch[{name!r}] is {forms[0]} in source "
                    f"{first} and {forms[1]} in source {number}. Give columns= with only the columns that all have, "
                    "and with specs that settle dtype=, mask= and length."
                )


def _check_stacks(sources: Mapping[int, Rows], columns: Columns) -> None:
    """A pattern may match as many columns in two sources, but other ones or in another order."""
    datasets = {number: rows.dataset for number, rows in sources.items() if isinstance(rows.dataset, ParquetDataset)}
    for name, spec in columns.items() if isinstance(columns, Mapping) else ():
        if isinstance(spec, Stack):
            matched = {
                tuple(getattr(member, "name", "") for member in stack_members(dataset._table.catalog, spec)): number
                for number, dataset in datasets.items()
            }
            if len(matched) > 1:
                found = " and ".join(f"{list(names)} in source {number}" for names, number in matched.items())
                raise ValueError(f"In the Mix, batch[{name!r}] would stack {found}. Give Stack a list of names.")


def _for_all(keys: Sequence[Key]) -> Key:
    if isinstance(keys[0], ArrowKey):
        return replace(keys[0], may_have_nulls=any(getattr(key, "may_have_nulls", False) for key in keys))
    return keys[0]


def _lend(pool: BufferPool, count: int, like: Array, shape: tuple[int, ...]) -> Array:
    size = count * like.itemsize
    for length in shape:
        size *= length
    return pool.lend(size, like.dtype)[0].reshape(count, *shape)


def _dense(ingredients: list[Ingredient], name: str, count: int, pool: BufferPool) -> Array:
    like = ingredients[0][0][name]
    result = _lend(pool, count, like, like.shape[1:])
    for values, rows in ingredients:
        result[rows] = values[name]
    return result


def _padded(ingredients: list[Ingredient], name: str, count: int, key: Varying, pool: BufferPool) -> Array:
    width = max(values[name].shape[1] for values, _ in ingredients)
    result = _lend(pool, count, ingredients[0][0][name], (width,))
    result[:] = key.blank
    for values, rows in ingredients:
        first = width - values[name].shape[1] if key.pad_left else 0
        result[rows, first : first + values[name].shape[1]] = values[name]
    return result


def _offsets(ingredients: list[Ingredient], name: str, count: int) -> Array:
    lengths = np.zeros(count + 1, ingredients[0][0][name].dtype)
    for values, rows in ingredients:
        lengths[rows + 1] = np.diff(values[name])
    return np.cumsum(lengths, out=lengths)


def _ragged(ingredients: list[Ingredient], name: str, offsets: Array, key: Varying, pool: BufferPool) -> Array:
    result = _lend(pool, int(offsets[-1]), ingredients[0][0][name], ())
    lengths = np.diff(offsets)
    for values, rows in ingredients:
        is_its = np.zeros(len(lengths), bool)
        is_its[rows] = True
        result[np.repeat(is_its, lengths)] = values[name]
    return result


def _arrow(ingredients: list[Ingredient], name: str, count: int, kind: pa.DataType) -> pa.Array:
    order = np.empty(count, np.int64)
    order[np.concatenate([rows for _, rows in ingredients])] = np.arange(count)
    arrays = [values[name] for values, _ in ingredients]
    return pa.concat_arrays([array if array.type == kind else array.cast(kind) for array in arrays]).take(order)
