"""A gather program: the buffers of a batch, and the copies that fill them from a window's fields."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from rowfeed import _core
from rowfeed._columns.fields import TEXT, Field, lay_out
from rowfeed._columns.keys import Key
from rowfeed._columns.row_work import RowWork
from rowfeed._parquet.bfloat16 import array_of
from rowfeed._parquet.direct import core_type
from rowfeed._parquet.types import Dtype
from rowfeed._tables.catalog import SourceColumn


class Layout(NamedTuple):
    """How many entries each row of a buffer has, where that follows from the rows' lists."""

    is_padded: bool = False  # each row has as many as the longest of its batch
    length: int = 0  # or this many
    # A padded batch's width is rounded up to a multiple of the first, and then cut at the second unless that is 0.
    multiple_of: int = 1
    max_length: int = 0
    least: int = 0  # the length of a row that pads the tail
    pads_left: bool = False
    keeps_last: bool = False


@dataclass(frozen=True)
class Buffer:
    dtype: Dtype
    width: int = 1  # values in a row, or with a layout in an entry
    layout: Layout | None = None
    blank: Any = 0  # for padding: one value, or `width` of them
    laid_out_as: int | None = None  # an earlier buffer, whose entries it shares
    rows_from: int | None = None  # the earlier buffer of an expansion, whose entries are its rows
    rows_of: _core.RowsOf | None = None  # what those rows are
    # Its key and its number there, by which the sources of a mix share it.
    name: tuple[str, int] = ("", 0)

    def for_core(self) -> _core.Buffer:
        blank, layout = array_of(self.blank, self.dtype).tobytes(), self.layout and _core.Layout(*self.layout)
        return _core.Buffer(core_type(self.dtype), self.width, blank, layout, self.laid_out_as, self.rows_from)


class Reach(NamedTuple):
    """A sample shows up to so many rows before and after its own, within a run of one key."""

    within: tuple[SourceColumn, ...]
    before: int
    after: int


class Homes(NamedTuple):
    """Where a source's fields lie in its windows, and which of the shared buffers each of its own is."""

    fields: dict[Field, _core.Field]
    buffers: Sequence[int]

    def optional(self, buffer: int | None) -> int | None:
        return None if buffer is None else self.buffers[buffer]


class Copy(Protocol):
    def for_core(self, homes: Homes) -> _core.Copy: ...


@dataclass
class Draft:
    """A program while its specs are resolved."""

    fields: list[Field] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    keys: dict[str, Key] = field(default_factory=dict)
    row_work: list[RowWork] = field(default_factory=list)
    reaches: list[Reach] = field(default_factory=list)  # of each `Sliding`
    randomized: list[str] = field(default_factory=list)  # the column of each key whose work makes random choices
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


class Program:
    """Gathers one source's rows."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self.blocks = draft, lay_out(draft.fields)
        self.fields = [field for block in self.blocks for field in block.fields]
        self.block_of = {field: block for block in self.blocks for field in block.fields}
        # Each block's bytes per row in a window, and then those of its marks.
        self.strides = [stride for block in self.blocks for stride in (block.stride, block.marks_stride)]

    def homes(self) -> dict[Field, _core.Field]:
        """Return where a window holds each field."""
        return {
            each: _core.Field(
                block.first_field + place,
                block.number,
                place,
                len(block.fields),
                core_type(each.dtype),
                each.is_list,
                each.holds == TEXT,
                bool(each.marks),
            )
            for block in self.blocks
            for place, each in enumerate(block.fields)
        }

    def for_core(self, buffers: Sequence[int]) -> _core.Program:
        """Return the program for a gather in which its buffers have these numbers."""
        homes = Homes(self.homes(), buffers)
        return _core.Program([copy.for_core(homes) for copy in self.draft.copies])

    def explain(self, fault: _core.Fault, buffer: Buffer) -> str:
        """Say why a value could not go to a buffer, and what would help."""
        if fault.kind == _core.FaultKind.WRONG_LENGTH:
            if buffer.rows_of == _core.RowsOf.ELEMENTS:
                return (
                    f"the list has {fault.length} values, where its row calls for {fault.expected}. The lists of a "
                    "Stack must be equally long in each row, and all vectors must have one length."
                )
            repair = "For lists that vary, use Ragged or Padded."
            if buffer.rows_of is not None:
                repair = "In Groups and Sliding, only vectors of one length become arrays."
            return f"the list has {fault.length} values, not {fault.expected}. {repair}"
        if fault.kind == _core.FaultKind.NULL and buffer.rows_of is not None:
            return (
                f"it holds a null, which {buffer.dtype} cannot. Put Stack([name], fill=...) in place of its name, or "
                "give the Loader nulls='mask'."
            )
        if fault.kind == _core.FaultKind.NULL:
            return (
                f"it holds a null, which {buffer.dtype} cannot. Give the column fill= or mask=, or the Loader "
                "nulls='mask'."
            )
        value = np.frombuffer(fault.value, fault.type.name).item()
        return (
            f"the cast to {buffer.dtype} would change the value {value}. Choose a wider dtype.{self.draft.cast_advice}"
        )
