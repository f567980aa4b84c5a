"""The rules for one column's numbers: its type in the batch, and what becomes of its nulls."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed import _core
from rowfeed._columns.fields import Field
from rowfeed._core import Marks
from rowfeed._parquet.bfloat16 import array_of, computed_as
from rowfeed._parquet.types import Dtype
from rowfeed._tables.catalog import SourceColumn


@dataclass(frozen=True)
class Numbers:
    """A column as a source of numbers."""

    column: SourceColumn | None  # None for the row index
    dtype: Dtype  # in a batch, unless another is asked for
    stored: Dtype  # in a window
    is_list: bool = False
    shape: tuple[int, ...] = ()  # of a dense list
    nullable: bool = False  # by its schema
    may_have_nulls: bool = False  # by its footers
    prepare: Callable[[pa.Array], pa.Array] | None = None
    categories: _core.Categories | None = None
    is_nested: bool = False  # lists of lists, which must have this shape

    @property
    def name(self) -> str:
        return self.column.name if self.column else "RowIndex()"

    @property
    def count(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class NullRule:
    field: Field
    bits: int = 0  # a null's value in the batch
    refused: bool = False  # a null is an error
    includes_nan: bool = False

    def for_core(self) -> _core.Missing:
        return _core.Missing(self.bits, self.refused, self.includes_nan)


def null_rule(source: Numbers, dtype: Dtype, fill: Any, masked: bool, keeps_nan: bool = False) -> NullRule:
    """Decide what a null becomes: `fill`, or else 0 for masked integers, NaN for floats, and otherwise an error.

    Where a user has asked for a fill or a mask, NaN counts as a null, since pandas and NumPy have no other.
    """
    fill, is_float = fill_for(source, fill), computed_as(dtype).kind == "f"
    # Some writers' counts of nulls are wrong, so they are not trusted where a user expects nulls.
    has_nulls = source.may_have_nulls or (source.nullable and (masked or fill is not None))
    if fill is not None:
        value = checked_value("fill", fill, dtype, source.name)
    elif masked and (not is_float or source.dtype.kind != "f"):
        value = 0
    else:
        value = math.nan if is_float else None
    # If the window's type has the value, the decoder writes it, and the gather has nothing to do.
    stands_in = value is not None and holds(source.stored, value)
    presence = has_nulls and (masked or not stands_in) and not source.categories
    field = Field(
        source.column,
        source.stored,
        is_list=source.is_list,
        null_bits=bits_of(value, source.stored) if stands_in else 0,
        nulls_allowed=stands_in or presence,
        marks=Marks.PRESENCE if presence else Marks.NONE,
        prepare=source.prepare,
        categories=source.categories,
        shape=source.shape if source.is_nested and source.count else (),
    )
    includes_nan = source.stored.kind == "f" and (masked or fill is not None) and not keeps_nan
    return NullRule(field, bits_of(value or 0, dtype), value is None, includes_nan)


def is_by_name(given: Any) -> bool:
    """Whether this has a value for each column's name, as a dict or a pandas series does."""
    return hasattr(given, "keys")


def fill_for(source: Numbers, fill: Any) -> Any:
    """Return a column's own fill, where `fill` may have one for each name."""
    if not is_by_name(fill):
        return fill
    if source.name not in fill and (source.nullable or source.dtype.kind == "f"):
        raise ValueError(f"fill has no entry for {source.name!r}. Add one, or None to leave its nulls as they are.")
    return fill.get(source.name)


def holds(dtype: Dtype, value: float) -> bool:
    """Whether the type has exactly this value."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return value != value or float(dtype.type(value)) == value
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and int(value) == value


def checked_value(argument: str, value: Any, dtype: Dtype, column: str) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be a number for column {column!r}, not {value!r}.")
    if computed_as(dtype).kind == "f":
        return float(computed_as(dtype).type(value))
    if not holds(dtype, float(value) if isinstance(value, float) else value):  # type: ignore[arg-type]
        raise ValueError(
            f"{argument}={value!r} does not fit {dtype}, the type of column {column!r}. Give a dtype= that it fits."
        )
    return int(value)  # type: ignore[call-overload]


def bits_of(value: Any, dtype: Dtype) -> int:
    """Return an int64 that holds the value as often as it fits."""
    return int(array_of(value, dtype).repeat(8 // dtype.itemsize).view(np.int64)[0])


def moment(name: str, given: Any, neutral: float, sources: Sequence[Numbers]) -> Any:
    """Return one float64 for each value of a stacked row."""
    width = sum(source.count for source in sources)
    try:
        if is_by_name(given):
            if missing := [source.name for source in sources if source.name not in given]:
                raise ValueError(f"it has no entry for {missing[0]!r}")
            values = np.concatenate(
                [np.broadcast_to(np.array(given[each.name], float), each.count) for each in sources]
            )
        else:
            values = np.broadcast_to(np.array(neutral if given is None else given, float), width).copy()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a number, {width} numbers, or a dict by column name: {error}.") from None
    if not np.isfinite(values).all() or (name == "std" and (values < 0).any()):
        raise ValueError(f"{name} must be finite{', and not negative' if name == 'std' else ''}, but is {values}.")
    # A constant column is only centred.
    return np.where(values == 0, neutral, values)
