"""Reads the `columns` argument: which spec each key has, and which columns a pattern stands for."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rowfeed._columns.specs import Category, Column, RowIndex, Spec, Stack
from rowfeed._datasets.catalog import PANDAS_INDEX, Catalog, SourceColumn
from rowfeed._errors import warn
from rowfeed._runtime.arguments import suggestion

Columns = Iterable[str | Spec] | Mapping[str, str | Spec] | None

_WILDCARD = re.compile(r"[*?\[]")


def choices(catalog: Catalog, columns: Columns, keep_structs: bool) -> Iterator[tuple[str, SourceColumn | Spec]]:
    """Yield each key, with its spec or, where it has none, its column."""
    if columns is None:
        for column in catalog.top_level if keep_structs else catalog.flattened(catalog.top_level):
            yield column.name, column
        return
    for key, choice in keyed(columns):
        if isinstance(choice, Stack):
            _warn_of_partition_keys(catalog, choice)
        if isinstance(choice, Spec):
            yield key, choice
        elif (column := catalog.find(choice)).is_struct and not keep_structs:
            yield from ((key + inner.name[len(column.name) :], inner) for inner in catalog.flattened([column]))
        else:
            yield key, column


def keyed(columns: Any) -> list[tuple[str, str | Spec]]:
    if isinstance(columns, str | Spec | bytes | set | frozenset) or not isinstance(columns, Iterable):
        raise TypeError(f"columns must be a list of names, or a dict of names or specs, not {columns!r}.")
    pairs = list(columns.items()) if isinstance(columns, Mapping) else [(_own_key(item), item) for item in columns]
    if not pairs:
        raise ValueError("columns is empty. Leave it out to read all columns.")
    for key, choice in pairs:
        if not isinstance(key, str):
            raise TypeError(f"The keys of columns must be strings, not {key!r}.")
        if not isinstance(choice, str | Spec):
            advice = " For several columns in one matrix, use Stack." if isinstance(choice, list | tuple) else ""
            raise TypeError(f"columns[{key!r}] must be a name or a spec such as Column(...), not {choice!r}.{advice}")
    return pairs


def _own_key(item: Any) -> str:
    name = item
    while isinstance(name, Spec) and hasattr(name, "name"):
        name = name.name
    if isinstance(name, Spec):
        raise TypeError(f"{item!r} needs a key, so give columns as a dict.")
    if not isinstance(name, str):
        raise TypeError(f"columns must hold names or specs, not {item!r}.")
    return name


def _warn_of_partition_keys(catalog: Catalog, stack: Stack) -> None:
    """Warn if a pattern takes in a partition key, which whoever looked at a file's columns did not see."""
    given = [stack.names] if isinstance(stack.names, str) else [getattr(each, "name", each) for each in stack.names]
    if keys := {column.name for column in catalog.top_level if column.by_file is not None}.difference(given):
        for member in stack_members(catalog, stack):
            if isinstance(member, Column) and member.name in keys:
                warn(
                    f"{stack!r} takes in {member.name!r}, which is a partition key from the folders' names. "
                    f"Give exclude={member.name!r}, or list it by name to keep it."
                )


def stack_members(catalog: Catalog, stack: Stack) -> list[Column | Category | RowIndex]:
    flat = [column.name for column in catalog.flattened(catalog.top_level)]

    def named(name: str) -> list[str]:
        # A column that really has this name wins over its reading as a pattern.
        if name in flat or not _WILDCARD.search(name):
            return [column.name for column in catalog.flattened([catalog.find(name)])]
        # An index that pandas saved is no feature.
        return [other for other in flat if fnmatch.fnmatchcase(other, name) and not PANDAS_INDEX.fullmatch(other)]

    members: list[Column | Category | RowIndex] = []
    for member in [stack.names] if isinstance(stack.names, str) else stack.names:
        if not isinstance(member, str):
            members.append(member)
        elif matches := named(member):
            members += map(Column, matches)
        else:
            raise ValueError(f"No column matches the pattern {member!r}.{suggestion(member, flat)}")
    excluded = {name for pattern in stack.exclude for name in named(pattern)}
    members = [member for member in members if getattr(member, "name", None) not in excluded]
    if not members:
        raise ValueError(f"{stack!r} leaves no column.")
    return members
