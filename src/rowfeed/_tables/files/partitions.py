"""Hive partitions: the columns that folders named key=value give their files."""

import datetime
import re
from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions_in(names: Sequence[str]) -> dict[str, pa.Array]:
    """Return, for each key in these paths, its value for each path."""
    by_key: dict[str, list[str | None]] = defaultdict(lambda: [None] * len(names))
    for number, name in enumerate(names):
        for folder in name.split("/")[:-1]:
            key, equals, value = folder.partition("=")
            if key and equals:
                by_key[unquote(key)][number] = None if value == _HIVE_NULL else unquote(value)
    return {key: _typed(values) for key, values in by_key.items()}


def as_times(values: pa.Array) -> pa.Array | None:
    """Return a key's values as dates, or else as timestamps, if all are written as in ISO 8601."""
    if not (pa.types.is_string(values.type) or pa.types.is_integer(values.type)) or values.null_count == len(values):
        return None
    texts = values.cast(pa.string()).to_pylist()
    for parse in (datetime.date.fromisoformat, datetime.datetime.fromisoformat):
        try:
            return pa.array([None if text is None else parse(text) for text in texts])
        except ValueError:
            continue
    return None


def _typed(values: list[str | None]) -> pa.Array:
    """Return integers if all values are, as PyArrow and Spark infer them, and otherwise strings."""
    present = {value for value in values if value is not None}
    if not present or not all(re.fullmatch(r"-?[0-9]{1,18}", value) for value in present):
        return pa.array(values, pa.string())
    if len({int(value) for value in present}) < len(present):
        return pa.array(values, pa.string())  # 01 and 1 would become one value
    small = all(abs(int(value)) < 1 << 31 for value in present)
    return pa.array([None if value is None else int(value) for value in values], pa.int32() if small else pa.int64())
