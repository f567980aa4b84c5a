"""Reads the `columns` argument: which spec each key has, and which columns a pattern stands for."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rowfeed._columns.specs import Category, Column, RowIndex, Spec, Stack
from rowfeed._runtime.arguments import suggestion
from rowfeed._tables.catalog import Catalog, SourceColumn

Columns = Iterable[str | Spec] | Mapping[str, str | Spec] | None

_WILDCARD = re.compile(r"[*?\[]")


def choices(catalog: Catalog, columns: Columns, keep_structs: bool) -> Iterator[tuple[str, SourceColumn | Spec]]:
    """Yield each key, with its spec or, where it has none, its column."""
    if columns is None:
        for column in catalog.visible if keep_structs else catalog.flattened(catalog.visible):
            yield column.name, column
        return
    for key, choice in keyed(columns):
        if stack := stack_in(choice):
            _refuse_unseen_keys(catalog, stack)
        if isinstance(choice, Spec):
            yield key, choice
        elif (column := catalog.find(choice, in_lists=True)).is_struct and not keep_structs:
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


def stack_in(choice: str | Spec) -> Stack | None:
    """Return the `Stack` that a spec is, or that it takes in place of a name."""
    inner = getattr(choice, "name", choice)
    return inner if isinstance(inner, Stack) else None


def _own_key(item: Any) -> str:
    name = item
    while isinstance(name, Spec) and hasattr(name, "name"):
        name = name.name
    if isinstance(name, Spec):
        raise TypeError(f"{item!r} needs a key, so give columns as a dict.")
    if not isinstance(name, str):
        raise TypeError(f"columns must hold names or specs, not {item!r}.")
    return name


def _refuse_unseen_keys(catalog: Catalog, stack: Stack) -> None:
    """Refuse a pattern that takes in a partition key. No file has that column, and it may well be the label."""
    keys = {column.name for column in catalog.top_level if column.by_file is not None} - _listed_names(stack)
    for member in stack_members(catalog, stack) if keys and not catalog.is_declared else ():
        if isinstance(member, Column) and member.name in keys:
            raise ValueError(
                f"{stack!r} takes in {member.name!r}, which is a partition key from the folders' names. "
                f"Give exclude={member.name!r}, or to keep it, list it by name beside the pattern."
            )


def _listed_names(stack: Stack) -> set[str]:
    members = [stack.names] if isinstance(stack.names, str) else stack.names
    return {member if isinstance(member, str) else getattr(member, "name", "") for member in members}


def stack_members(catalog: Catalog, stack: Stack) -> list[Column | Category | RowIndex]:
    flat, listed = {column.name: column for column in catalog.flattened(catalog.top_level)}, _listed_names(stack)
    # An index is no feature, and a partition key that is listed by name comes only there.
    features = [
        name
        for name, column in flat.items()
        if not (column.is_index or (column.by_file is not None and name in listed))
    ]

    def named(name: str, among: Iterable[str]) -> list[str]:
        # A column that really has this name wins over its reading as a pattern.
        if name in flat or not _WILDCARD.search(name):
            return [column.name for column in catalog.flattened([catalog.find(name, in_lists=True)])]
        return _matching(among, name) or _matching(catalog.list_fields if "." in name else (), name)

    members: list[Column | Category | RowIndex] = []
    for member in [stack.names] if isinstance(stack.names, str) else stack.names:
        if not isinstance(member, str):
            members.append(member)
        elif matches := named(member, features):
            members += map(Column, matches)
        else:
            raise ValueError(f"No column matches the pattern {member!r}.{suggestion(member, features)}")
    excluded = {name for pattern in stack.exclude for name in named(pattern, flat)}
    members = [member for member in members if getattr(member, "name", None) not in excluded]
    if not members:
        raise ValueError(f"{stack!r} leaves no column.")
    return members


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)]
