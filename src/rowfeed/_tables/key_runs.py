"""Finds the runs of rows that have one key: the groups of `Groups`, and the episodes of `Sliding`.

Only the runs' edges are kept, counted over the rows that a selection has. Null equals null, and NaN counts as one.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._arrays import NOTHING, Array
from rowfeed._order.hashing import mix
from rowfeed._tables.catalog import SourceColumn, usable
from rowfeed._tables.scan import computable, map_reads, runs_of
from rowfeed._tables.selection import Selection
from rowfeed._tables.table import ColumnReader, FileTable
from rowfeed._tables.value_hashes import can_hash, hash_values

_Keys = Sequence[pa.Array]  # the same rows of each of a key's columns


class _Found(NamedTuple):
    """The runs in some consecutive rows. The first may only go on with one before it."""

    starts: Array
    hashes: Array
    first_key: _Keys
    last_key: _Keys


def key_names(argument: str, given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str | set | frozenset) else (given,)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be the name of a column, or a list of names, not {given!r}.")
    return names


def find_keys(table: FileTable, argument: str, names: Sequence[str]) -> tuple[SourceColumn, ...]:
    columns = tuple(usable(table.catalog.find(name)) for name in names)
    for column in columns:
        if not can_hash(column.type):
            raise ValueError(f"{argument} takes strings, bytes or numbers, but {column.name!r} holds {column.type}.")
    return columns


def run_edges(selection: Selection, columns: Sequence[SourceColumn]) -> Array:
    """Return [runs + 1]: the first row of each run, and the number of rows. Without columns, all rows are one run."""
    starts = [found.starts for found in _find(selection, columns, with_hashes=False)] if columns else [np.zeros(1, int)]
    return np.concatenate([*starts, selection.edges[-1:]])


def group_edges(selection: Selection, columns: Sequence[SourceColumn]) -> Array:
    """Return the edges of the runs, or raise a `DataError` if two of them have one key."""
    starts, hashes, count, checked = [NOTHING], [np.empty(0, np.uint64)], 0, 0
    for found in _find(selection, columns, with_hashes=True):
        starts.append(found.starts)
        hashes.append(found.hashes)
        # Rows that are not grouped at all are refused early, before each of them has taken an entry.
        count += len(found.starts)
        if count > 4 * checked:
            _refuse_repeats(selection, columns, starts, hashes)
            checked = count
    if count > checked:
        _refuse_repeats(selection, columns, starts, hashes)
    return np.concatenate([*starts, selection.edges[-1:]])


def run_starts(keys: _Keys) -> Array:
    """Return the first row of each run in some rows, of which there must be one."""
    return np.flatnonzero(np.append(True, ~_are_equal([key[1:] for key in keys], [key[:-1] for key in keys])))


def _find(selection: Selection, columns: Sequence[SourceColumn], with_hashes: bool) -> Iterator[_Found]:
    """Yield each run once."""
    table, last_key = selection.table, None
    read = partial(_read, selection, ColumnReader(table), columns, with_hashes)
    for some in map_reads(table, read, runs_of(table, np.flatnonzero(selection.group_rows), columns)):
        for found in some:
            if last_key and _are_equal(last_key, found.first_key)[0]:
                found = found._replace(starts=found.starts[1:], hashes=found.hashes[1:])
            last_key = found.last_key
            yield found


def _read(
    selection: Selection, reader: ColumnReader, columns: Sequence[SourceColumn], with_hashes: bool, groups: list[int]
) -> list[_Found]:
    done, found = selection.edges.item(groups[0]), []
    for rows in selection.read(range(done, selection.edges.item(groups[-1] + 1)), columns, reader=reader):
        keys = [computable(column) for column in rows.columns]
        starts = run_starts(keys)
        hashes = np.zeros(len(starts) if with_hashes else 0, np.uint64)
        for key in keys if with_hashes else ():
            hashes = mix(hashes) ^ hash_values(key.take(starts))
        first_key = [key.take([0]) for key in keys]
        last_key = [key.take([len(rows) - 1]) for key in keys]
        found.append(_Found(starts + done, hashes, first_key, last_key))
        done += len(rows)
    return found


def _are_equal(keys: _Keys, others: _Keys) -> Array:
    are_equal = np.ones(len(keys[0]), bool)
    for key, other in zip(keys, others, strict=True):
        are_null = pc.and_(key.is_null(nan_is_null=True), other.is_null(nan_is_null=True))
        are_equal &= pc.or_(pc.equal(key, other).fill_null(False), are_null).to_numpy(zero_copy_only=False)
    return are_equal


def _refuse_repeats(
    selection: Selection, columns: Sequence[SourceColumn], starts: list[Array], hashes: list[Array]
) -> None:
    ordered = np.concatenate(hashes)
    ordered.sort()
    # Different keys may share a hash, so the keys themselves decide.
    for shared in np.unique(ordered[1:][ordered[1:] == ordered[:-1]]):
        seen = list[tuple[int, _Keys]]()
        for row in np.concatenate(starts)[np.concatenate(hashes) == shared].tolist():
            key = [computable(column) for column in next(selection.read(range(row, row + 1), columns)).columns]
            for first, other in seen:
                if _are_equal(key, other)[0]:
                    raise _repeat_error(selection, columns, key, first, row)
            seen.append((row, key))


def _repeat_error(selection: Selection, columns: Sequence[SourceColumn], key: _Keys, first: int, row: int) -> Exception:
    index, names = selection.table.index, [column.name for column in columns]
    group, its_row = stored_at(selection, row)
    by = names if len(names) > 1 else names[0]
    problem = (
        f"the key {', '.join(f'{each[0]!s:.80}' for each in key)} comes again, after the group that began in "
        f"{index.place(*stored_at(selection, first))}. Groups needs each key's rows together. Put them so with "
        f"reshard(source, output, group_by={by!r})."
    )
    return index.error(group, names[0], problem, its_row)


def stored_at(selection: Selection, row: int) -> tuple[int, int]:
    """Return the row group of a selected row, and its number there."""
    group = selection.group_of(row)
    row -= selection.edges.item(group)
    selected = selection.selected(group, row, row + 1)
    return group, row if selected is None else selected.item(0)
