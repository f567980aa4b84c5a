"""Turns a column of Python values into an Arrow array, without changing any of them."""

from typing import Any

import pyarrow as pa

from rowfeed._errors import printable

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
    low, high = 0, len(values)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if _converts(values[:middle], kind) else (low, middle)
    raise Misfit(low, reason)


def _converts(values: list[Any], kind: pa.DataType | None) -> bool:
    try:
        _convert(values, kind)
    except _CONVERSION_ERRORS:
        return False
    return True


def _convert(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    if kind is not None and pa.types.is_floating(kind):
        # Whoever gives this type accepts that it rounds integers.
        values = [float(value) if type(value) is int else value for value in values]
    try:
        # Asked for a type at once, PyArrow would drop a struct's other fields without a word.
        array = pa.array(values)
    except OverflowError:
        if kind is None:
            raise
        return pa.array(values, kind)
    if pa.types.is_floating(array.type) and any(type(value) is bool for value in values):
        raise ValueError("it mixes booleans with numbers")
    if kind is None or array.type == kind:
        return array
    if lost := _field_names(array.type) - _field_names(kind):
        raise ValueError(f"{kind} has no field {min(lost)!r}")
    converted = array.cast(kind)  # refuses 0.5 for an integer, which the conversion below would round
    # JSON has no times or decimals, so they come as strings or floats.
    return converted if pa.types.is_timestamp(kind) or pa.types.is_decimal(kind) else pa.array(values, kind)


def _field_names(kind: pa.DataType) -> set[str]:
    children = [kind.field(number) for number in range(kind.num_fields)]
    own = {child.name for child in children} if pa.types.is_struct(kind) else set()
    return own.union(*(_field_names(child.type) for child in children))
