"""A gather program: the buffers of a batch, and the copies that fill them from a window's fields."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from rowfeed._columns.fields import Field, lay_out
from rowfeed._columns.keys import Gathered, Key
from rowfeed._kernels import gather as kernels
from rowfeed._kernels.casts import list_cast, scalar_cast
from rowfeed._kernels.tables import SPAN_BYTES, Array, address_of
from rowfeed._parquet.types import Dtype
from rowfeed._runtime.turns import own_flag


class Layout(NamedTuple):
    """How the rows of a buffer vary in width."""

    field: Field  # whose lists' lengths decide
    padded: bool  # each row is as wide as the longest of its batch
    least: int  # the length of a row of padding
    # A padded batch's width is rounded up to a multiple of the first, and then cut at the second unless that is 0.
    multiple_of: int = 1
    max_length: int = 0


@dataclass(frozen=True)
class Buffer:
    dtype: Dtype
    row_width: int = 0
    layout: Layout | None = None
    blank: Any = 0  # for the rows that pad the tail
    # Its key and its number there, by which the sources of a mix share it.
    name: tuple[str, int] = ("", 0)


@dataclass(frozen=True)
class Copy:
    """One step of a gather, for one field or for none. The other attributes are those of `kernels.COPY`."""

    kind: int
    field: Field | None
    buffer: int
    column: int = 0
    count: int = 1
    bits: int = 0
    of_presence: bool = False  # copy a scalar's marks, not its value
    dense: bool = False
    no_nulls: bool = False
    pad_left: bool = False
    keep_last: bool = False


@dataclass
class Draft:
    """A program while its specs are resolved."""

    fields: list[Field] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    keys: dict[str, Key] = field(default_factory=dict)
    constants: list[Array] = field(default_factory=list)  # that copies point at
    afterwards: list[Callable[[Gathered], None]] = field(default_factory=list)  # what no kernel can do
    cast_advice: str = ""
    _key: str = ""
    _first_buffer: int = 0

    def begin(self, key: str) -> None:
        """Name the key that the next buffers belong to."""
        self._key, self._first_buffer = key, len(self.buffers)

    def add_buffer(self, buffer: Buffer) -> int:
        self.buffers.append(replace(buffer, name=(self._key, len(self.buffers) - self._first_buffer)))
        return len(self.buffers) - 1

    def add_key(self, name: str, key: Key) -> None:
        if name in self.keys:
            raise ValueError(f"Two columns would both be batch[{name!r}]. Give one of them another key, in a dict.")
        self.keys[name] = key


class Fault(NamedTuple):
    """A row that cannot become part of a batch."""

    row: int  # in the buffers
    # Given the row's window, its blocks' offsets and the row's slot, this returns the name of the column, the
    # problem, and the place in the row.
    explain: Callable[[Array, Array, int], tuple[str, str, int]]


class Program(Protocol):
    """Gathers one source's rows."""

    draft: Draft
    strides: list[int]  # each block's bytes per row in a window
    scratch_bytes: int
    length_blocks: dict[int, int]  # for each buffer with a layout, the block of spans that has its rows' lengths

    def run(self, segments: Array, buffers: Array, scratch: Array) -> Fault | None: ...


class ColumnProgram:
    """The program for columns of a table."""

    scratch_bytes = kernels.MOVES_BYTES

    def __init__(self, draft: Draft) -> None:
        self.draft, self.blocks = draft, lay_out(draft.fields)
        self.strides = [stride for block in self.blocks for stride in (block.stride, block.marks_stride)]
        self._homes = {field: (block, place) for block in self.blocks for place, field in enumerate(block.fields)}
        self._copies, self._fields_of_copy = self._compile()
        self._others = any(copy.kind != kernels.SCALARS for copy in draft.copies) or None
        self.length_blocks = {
            number: self._homes[buffer.layout.field][0].number
            for number, buffer in enumerate(draft.buffers)
            if buffer.layout
        }

    def run(self, segments: Array, buffers: Array, scratch: Array) -> Fault | None:
        fault, copy, row = kernels.gather(
            self._copies, segments, buffers, address_of(scratch), self._others, own_flag()
        )
        return Fault(row, partial(self._explain, fault, copy)) if fault else None

    def _compile(self) -> tuple[Array, list[list[Field]]]:
        """Make the table of copies, in which neighbours in both the band and the buffer are one copy."""
        table = np.zeros(len(self.draft.copies), kernels.COPY)
        fields: list[list[Field]] = []
        for copy in self.draft.copies:
            row = table[len(fields)]
            self._describe(row, copy)
            last = table[len(fields) - 1]
            same = ("kind", "block", "buffer", "cast", "bits", "no_nulls")
            if (
                fields
                and copy.kind in (kernels.SCALARS, kernels.SCALAR_NULLS, kernels.ONES)
                and all(row[name] == last[name] for name in same)
                and row["column"] == last["column"] + last["count"]
                and row["offset"] == last["offset"] + last["count"] * last["source_width"]
            ):
                last["count"] += row["count"]
            else:
                fields.append([])
            fields[-1] += [copy.field] if copy.field else []
        return table[: len(fields)], fields

    def _describe(self, row: Any, copy: Copy) -> None:
        dtype = self.draft.buffers[copy.buffer].dtype
        for name in ("kind", "buffer", "column", "count", "bits", "dense", "no_nulls", "pad_left", "keep_last"):
            row[name] = getattr(copy, name)
        row["width"], row["block"], row["stride"] = dtype.itemsize, 0, 1
        row["offset"] = row["source_width"] = row["cast"] = 0
        if copy.field is None:
            return
        (block, place), source = self._homes[copy.field], copy.field.dtype
        row["block"], row["stride"] = block.number, block.stride
        if copy.of_presence or copy.kind == kernels.SCALAR_NULLS:
            row["block"], row["stride"], source = block.number + 1, block.marks_stride, np.dtype(bool)
        row["source_width"], row["offset"] = source.itemsize, place * source.itemsize
        if copy.kind in (kernels.SCALARS, kernels.LIST):
            cast = scalar_cast if copy.kind == kernels.SCALARS else list_cast
            row["cast"] = cast(source.str[1:], dtype.str[1:]).address

    def _explain(self, fault: int, number: int, window: Array, blocks: Array, slot: int) -> tuple[str, str, int]:
        """Look at the row where a copy stopped, to name the column and the value."""
        copy, fields = self._copies[number], self._fields_of_copy[number]
        dtype, is_list = self.draft.buffers[copy["buffer"]].dtype, fields[0].is_list
        at, count = blocks[copy["block"]] + slot * copy["stride"] + copy["offset"], copy["count"]
        if is_list:
            at, count, _ = window[at : at + SPAN_BYTES].view(np.int64).tolist()
        if fault == kernels.WRONG_LENGTH:
            place = 0
            problem = f"the list has {count} values, not {copy['count']}. For lists that vary, use Ragged or Padded."
        elif fault == kernels.NULL_VALUE:
            place = 0 if is_list else int(np.argmin(window[at : at + count]))
            problem = (
                f"it holds a null, which {dtype} cannot. Give the column fill= or mask=, or the Loader nulls='mask'."
            )
        else:
            place, problem = changed_value(window[at : at + count * fields[0].width].view(fields[0].dtype), dtype)
            problem = f"the cast {problem}. Choose a wider dtype.{self.draft.cast_advice}"
        return fields[0 if is_list else place].name, problem, 0


def changed_value(values: Array, dtype: Dtype) -> tuple[int, str]:
    """Find the first value that a cast changes, and say so."""
    place, value = next((place, value) for place, value in enumerate(values.tolist()) if not holds(dtype, value))
    return place, f"to {dtype} would change the value {value}"


def holds(dtype: Dtype, value: float) -> bool:
    """Whether the type has exactly this value."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return value != value or float(dtype.type(value)) == value
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and int(value) == value
