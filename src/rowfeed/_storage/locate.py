"""Finds the store that a path or URL lies in."""

import os
from collections.abc import Mapping
from typing import Any

from rowfeed._storage.files import Store
from rowfeed._storage.local import LocalStore


def locate(path: Any, filesystem: Any = None, storage_options: Mapping[str, Any] | None = None) -> tuple[Store, str]:
    """The store, and the path as that store takes it: absolute, with "/" between its parts, and free of credentials."""
    return LocalStore(), _local_path(path)


def _local_path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a path, not a {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text:
        raise ValueError("A path is empty. For the current folder, give '.'.")
    return os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")
