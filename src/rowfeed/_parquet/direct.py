"""What callers of the direct decoder share: files and types as it knows them, and words for what goes wrong."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial

from rowfeed import _core
from rowfeed._errors import DataError
from rowfeed._parquet.bfloat16 import name_of
from rowfeed._parquet.types import Dtype
from rowfeed._storage.files import StoredFile
from rowfeed._storage.local import LocalStore

UNEXPECTED_NULL = "it holds a null, although the footer says that it has none. Give the column fill= or mask=."


def core_type(dtype: Dtype) -> _core.Type:
    return _core.Type[name_of(dtype)]


def core_file(file: StoredFile, read_into: Callable[[memoryview, int], int] | None = None) -> _core.File:
    """Return a file that the core reads by itself if it is local, and otherwise through `read_into` or its store."""
    if isinstance(file.store, LocalStore):
        return _core.local_file(os.fsencode(file.path), file.size, int(file.version))
    return _core.python_file(read_into or partial(_read_into, file))


def raise_if_final(problem: _core.Problem, message: str, file: StoredFile) -> None:
    """Raise a `DataError`, unless PyArrow may still read the chunk that the direct decoder has left."""
    if problem == _core.Problem.DAMAGED:
        raise DataError(f"its pages are damaged: {message}. Restore the file, or leave it out.")
    if problem == _core.Problem.UNEXPECTED_NULL:
        raise DataError(UNEXPECTED_NULL)
    if problem == _core.Problem.UNREADABLE:
        try:
            file.store.open(file).close()  # which says so if the file has changed
        except OSError as error:
            raise DataError(f"it cannot be read: {error}. Restore the file.") from None
        raise DataError(f"it cannot be read: {message}")


def _read_into(file: StoredFile, buffer: memoryview, offset: int) -> int:
    with closing(file.store.open(file)) as handle:
        return handle.read_into(buffer, offset)
