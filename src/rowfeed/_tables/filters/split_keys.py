"""What a split can go by."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

_SUFFIX = re.compile(r"\.(parquet|parq|pq|bin)$", re.IGNORECASE)


class ByPosition:
    """The base of `RowIndex`, which asks for a split by each row's position among the rows of all files."""


# Columns, the position, or None for the name of a row's file and its number there.
SplitKey = str | Sequence[str] | ByPosition | None


def key_columns(by: Any) -> list[str]:
    """Return the names of the columns that a split goes by."""
    if by is None or isinstance(by, ByPosition):
        return []
    names: list[Any] = [by] if isinstance(by, str | set | frozenset) or not isinstance(by, Iterable) else list(by)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"by must be the name of a column, a list of names, or RowIndex(), not {by!r}.")
    return names


def split_name(path: str) -> str:
    """Return a file's name without its suffix, after the key=value folders that it lies in directly.

    Any other folder would tie the name to where the data lies, or to the paths by which the user happens to list it.
    """
    *folders, name = path.split("/")
    partitions = list(takewhile(lambda folder: "=" in folder, reversed(folders)))
    return "/".join([*reversed(partitions), _SUFFIX.sub("", name)])
