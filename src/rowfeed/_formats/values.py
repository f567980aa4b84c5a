"""Turns a column of Python values into an Arrow array, without changing any of them."""

from bisect import bisect_left
from typing import Any

import pyarrow as pa

from rowfeed._errors import DataError, printable
from rowfeed._parquet import types, widening

_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


class Misfit(Exception):
    """A value does not fit the column's type, or that of the values before it."""

    def __init__(self, row: int, reason: str) -> None:
        super().__init__(reason)
        self.row = row


def to_array(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    """Return the values as an array of this type, or else of their own. Raise Misfit for the first bad one."""
    try:
        return _convert(values, kind)
    except _CONVERSION_ERRORS as error:
        reason = printable(str(error))[:300]
    rows = range(len(values) - 1)
    raise Misfit(bisect_left(rows, True, key=lambda row: not _converts(values[: row + 1], kind)), reason)


def _converts(values: list[Any], kind: pa.DataType | None) -> bool:
    try:
        _convert(values, kind)
    except _CONVERSION_ERRORS:
        return False
    return True


def _convert(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    if kind in (pa.float16(), pa.float32()):
        # Whoever gives this type accepts that it rounds integers.
        values = [float(value) if type(value) is int else value for value in values]
    try:
        # Asked for a type at once, PyArrow would drop a struct's other fields without a word.
        array = pa.array(values)
    except OverflowError:
        if kind is None:
            raise ValueError("an integer is beyond int64") from None
        return pa.array(values, kind)
    if pa.struct([]) in types.types_in(array.type):
        values = [_without_empty_objects(value, array.type if kind is None else kind) for value in values]
        array = pa.array(values)
    if _has_bool_among_floats(values, array.type):
        raise ValueError("it mixes booleans with numbers")
    if kind is None or array.type == kind:
        return array
    if lost := _field_names(array.type) - _field_names(kind):
        raise ValueError(f"{kind} has no field {min(lost)!r}")
    try:
        converted = widening.cast(array, kind)  # refuses 0.5 for an integer, which the conversion below would round
    except DataError:
        raise ValueError(f"{kind} cannot hold it") from None
    # JSON has no times or decimals, so they come as strings or floats.
    is_parsed = any(pa.types.is_temporal(each) or pa.types.is_decimal(each) for each in types.types_in(kind))
    return converted if is_parsed else pa.array(values, kind)


def _without_empty_objects(value: Any, kind: pa.DataType) -> Any:
    """Return the value with None for each object that has no fields in any row, which Parquet cannot store."""
    if isinstance(value, list) and types.is_list(kind):
        return [_without_empty_objects(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind) and kind.num_fields:
        return value | {field.name: _without_empty_objects(value.get(field.name), field.type) for field in kind}
    return None if isinstance(value, dict) and not value else value


def _has_bool_among_floats(values: list[Any], kind: pa.DataType) -> bool:
    if pa.float64() not in types.types_in(kind):
        return False
    if pa.types.is_struct(kind):
        return any(_has_bool_among_floats([v.get(field.name) for v in values if v], field.type) for field in kind)
    if types.is_list(kind):
        return _has_bool_among_floats([item for v in values if v is not None for item in v], kind.value_type)
    return bool in map(type, values)


def _field_names(kind: pa.DataType) -> set[str]:
    return {field.name for each in types.types_in(kind) if pa.types.is_struct(each) for field in each}
