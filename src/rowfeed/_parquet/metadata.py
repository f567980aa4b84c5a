"""Finds the key-value metadata that a set of files shares, for a copy of their rows."""

import json
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from rowfeed._errors import printable, warn
from rowfeed._parquet.footer import read_arrow_metadata
from rowfeed._parquet.index import Index
from rowfeed._runtime.parallel import ordered_map

_PANDAS = b"pandas"
# These describe one file's writer or layout. Spark would trust its own over the copy's real columns.
_OF_ONE_FILE = (b"ARROW:", b"org.apache.spark", b"com.databricks", b"parquet.", b"writer.", b"content_defined_chunking")


def shared_metadata(index: Index, in_memory: Sequence[dict[bytes, bytes] | None]) -> dict[bytes, bytes]:
    """Return the entries on which no two files disagree. Files with no rows count only if all are like that.

    `in_memory` has the metadata of each table, if the files stand for tables.
    """

    def read(number: int) -> dict[bytes, bytes]:
        return (in_memory[number] if in_memory else read_arrow_metadata(index.files[number]).metadata) or {}

    numbers = np.unique(index.file[index.rows > 0]).tolist() or range(len(index.files))
    files = [index.files[number] for number in numbers]
    shared: dict[bytes, bytes] = {}
    disputed: set[bytes] = set()
    with closing(ordered_map(read, numbers, ahead=64)) as found:
        for file, metadata in zip(files, found, strict=True):
            for key, value in metadata.items():
                if key.startswith(_OF_ONE_FILE) or key in disputed:
                    continue
                value = _without_row_range(value) if key == _PANDAS else value
                if shared.setdefault(key, value) != value:
                    disputed.add(key)
                    # pandas only repeats the types, and counts each file's categories.
                    if key != _PANDAS:
                        name = printable(key.decode(errors="replace"))
                        warn(f"The metadata '{name}' of {file} differs from that of earlier files, so it is not kept.")
    if len(index.schemas) > 1:
        disputed.add(_PANDAS)
    return {key: value for key, value in shared.items() if key not in disputed}


def _without_row_range(value: bytes) -> bytes:
    """Drop pandas' note of a `RangeIndex`, which is true only of the file's own rows in their own order."""
    try:
        notes = json.loads(value)
        saved = [name for name in notes["index_columns"] if isinstance(name, str)]
        return json.dumps(notes | {"index_columns": saved}).encode()
    except (ValueError, TypeError, KeyError, RecursionError):
        return value
