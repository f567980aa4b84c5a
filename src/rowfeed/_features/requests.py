"""Reads one column from the rows of a request, as an Arrow array of the saved type.

PyArrow would cut 2.5 to 2, take a string for a list of letters, and pass over a missing field, so values are checked.
"""

import datetime
import math
import numbers
from collections.abc import Mapping, Sequence
from decimal import Context, Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from rowfeed._columns.fitted import type_to_read
from rowfeed._errors import DataError, printable
from rowfeed._parquet import types
from rowfeed._parquet.widening import cast
from rowfeed._runtime.arguments import suggestion
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.memory.reader import MemoryRows

_ALL_DIGITS = Context(prec=76)  # of Arrow's widest decimal
_BYTES = bytes | bytearray | memoryview
_CLASSES = (
    (pa.types.is_boolean, bool),
    (types.is_string, str),
    (types.is_text, _BYTES),
    (pa.types.is_timestamp, datetime.datetime),
    (pa.types.is_date, datetime.date),
    (pa.types.is_time, datetime.time),
    (pa.types.is_duration, datetime.timedelta),
)


def column_of_dicts(rows: Sequence[Any], column: SourceColumn) -> pa.Array:
    values = []
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise TypeError(f"Each row must be a dict, but row {number} is {row!r:.80}.")
        try:
            values.append(_checked(_value_at(row, column.path), column.type))
        except DataError as error:
            raise DataError(f"Row {number}, column {column.name!r}: {printable(str(error))}") from None
    try:
        array = pa.array(values, types.storage(column.type))
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise DataError(f"Column {column.name!r} does not fit {column.type}: {printable(str(error))}") from None
    return cast(array, column.type)


def column_of_table(rows: MemoryRows, column: SourceColumn) -> pa.Array:
    # A struct's field may also come as a column of its whole name.
    top, *inner = [column.name] if column.name in rows.schema.names else column.path
    if (number := rows.schema.get_field_index(top)) < 0:
        lack = f"The table needs one column {top!r}.{suggestion(top, rows.schema.names)}"
        raise DataError(rows.problems.get(top, lack))
    array = rows.read(number, rows.schema.field(number).type, range(rows.count))
    try:
        # A file is its bytes or Hugging Face's struct, whichever of the two training had.
        if inner == ["bytes"] and types.is_text(array.type):
            inner = []
        elif column.type == pa.binary() and not inner and pa.types.is_struct(array.type):
            inner = ["bytes"]
        for name in inner:
            if array.null_count < len(array):
                if not pa.types.is_struct(array.type) or (place := array.type.get_field_index(name)) < 0:
                    raise DataError(f"it has no field {name!r}.")
                array = array.flatten()[place]
        # A few rows of nulls may have come with any type.
        return cast(array, column.type if array.null_count == len(array) else type_to_read(array.type, column.type))
    except DataError as error:
        raise DataError(f"Column {column.name!r}: {printable(str(error))}") from None


def _value_at(row: Mapping[str, Any], path: Sequence[str]) -> Any:
    value: Any = row
    for name in [".".join(path)] if ".".join(path) in row else path:
        if _is_null(value):
            return None
        if name == "bytes" and isinstance(value, _BYTES):  # a file, where training had Hugging Face's struct
            return value
        if not isinstance(value, Mapping):
            raise DataError(f"{value!r:.80} is not a dict with {name!r}.")
        if name not in value:
            hint = suggestion(name, [each for each in value if isinstance(each, str)])
            raise DataError(f"{name!r} is missing.{hint} For a null, give None.")
        value = value[name]
    return value


def _is_null(value: Any) -> bool:
    """Whether a value is None, or one of the nulls of pandas: NaN, NA and NaT."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def _checked(value: Any, kind: pa.DataType) -> Any:
    """Return the value as PyArrow takes it for this type, or raise if it is of another."""
    if isinstance(value, np.datetime64 | np.timedelta64) and pa.types.is_temporal(kind):
        value = pa.array([value]).to_pylist()[0]
    elif hasattr(value, "tolist") and not isinstance(value, memoryview):
        value = value.tolist()
    elif isinstance(value, UUID) and kind == pa.binary(16):
        value = value.bytes
    elif isinstance(value, Mapping) and kind == pa.binary():  # Hugging Face's struct, where training had files
        value = value.get("bytes", value)
    is_number = isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool)
    if is_number and pa.types.is_floating(kind):
        return _float(value, kind)
    if _is_null(value):
        return None
    if is_number and pa.types.is_integer(kind):
        limits = np.iinfo(kind.to_pandas_dtype())
        if limits.min <= value <= limits.max and value == int(value):
            return int(value)
    elif is_number and pa.types.is_decimal(kind):
        if abs(value) < 10 ** (kind.precision - kind.scale):
            return Decimal(str(value)).quantize(Decimal(1).scaleb(-kind.scale), context=_ALL_DIGITS)
    elif pa.types.is_nested(types.storage(kind)):
        return _checked_nested(value, kind)
    elif isinstance(value, next((its_class for is_kind, its_class in _CLASSES if is_kind(kind)), ())):
        return value
    raise _mistyped(value, kind)


def _float(value: Any, kind: pa.DataType) -> Any:
    try:
        with np.errstate(over="ignore"):
            return kind.to_pandas_dtype()(float(value))
    except OverflowError:
        raise _mistyped(value, kind) from None


def _checked_nested(value: Any, kind: pa.DataType) -> Any:
    if pa.types.is_struct(kind):
        if isinstance(value, Mapping):
            return {each.name: _checked(_value_at(value, [each.name]), each.type) for each in kind}
    elif pa.types.is_map(kind):
        pairs = list(value.items()) if isinstance(value, Mapping) else value
        if isinstance(pairs, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            return [(_checked(key, kind.key_type), _checked(item, kind.item_type)) for key, item in pairs]
    elif isinstance(value, list | tuple):
        if isinstance(kind, pa.FixedShapeTensorType) and list((dense := np.array(value, object)).shape) == kind.shape:
            value = dense.ravel().tolist()
        if getattr(types.storage(kind), "list_size", len(value)) == len(value):
            return [_checked(each, kind.value_type) for each in value]
    raise _mistyped(value, kind)


def _mistyped(value: Any, kind: pa.DataType) -> DataError:
    return DataError(f"{value!r:.80} is no value of {kind}, the type that the features were made for.")
