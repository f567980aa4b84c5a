"""The kinds of copy, and functions that add each to a draft with its buffers, whose numbers they return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rowfeed import _core
from rowfeed._arrays import Array
from rowfeed._columns.fields import Field
from rowfeed._columns.numbers import NullRule, Numbers
from rowfeed._columns.program import Buffer, Draft, Homes, Layout
from rowfeed._columns.specs import Padded, Tokens
from rowfeed._parquet.types import Dtype

_BOOL = np.dtype(bool)


@dataclass(frozen=True)
class _Matrix:
    """Scalars and lists of one length, side by side. `moments` has the means and the deviations."""

    buffer: int
    mask: int | None
    members: Sequence[tuple[int, NullRule]]
    moments: Array | None = None

    def for_core(self, homes: Homes) -> _core.Copy:
        members = [_core.Member(homes.fields[rule.field], count, rule.for_core()) for count, rule in self.members]
        means, deviations = ((), ()) if self.moments is None else self.moments.tolist()
        return _core.copy_matrix(homes.buffers[self.buffer], homes.optional(self.mask), members, means, deviations)


@dataclass(frozen=True)
class _ListCopy:
    """Lists of any length."""

    buffer: int
    mask: int | None
    rule: NullRule

    def for_core(self, homes: Homes) -> _core.Copy:
        field, buffers = self.rule.field, (homes.buffers[self.buffer], homes.optional(self.mask))
        return _core.copy_list(*buffers, homes.fields[field], self.rule.for_core(), field.marks == _core.Marks.LEVELS)


@dataclass(frozen=True)
class _ListPresence:
    buffer: int
    field: Field

    def for_core(self, homes: Homes) -> _core.Copy:
        return _core.copy_list_presence(homes.buffers[self.buffer], homes.fields[self.field])


def matrix_buffers(
    draft: Draft, members: Sequence[tuple[Numbers, NullRule]], dtype: Dtype, masked: bool, moments: Array | None = None
) -> tuple[int, int | None]:
    # A row of padding has the row index -1.
    blank = [-1 if source.column is None else 0 for source, _ in members for _ in range(source.count)]
    values = draft.add_buffer(Buffer(dtype, len(blank), blank=blank if any(blank) else 0))
    marks = draft.add_buffer(Buffer(_BOOL, len(blank))) if masked else None
    draft.fields += [rule.field for _, rule in members]
    draft.copies.append(_Matrix(values, marks, [(source.count, rule) for source, rule in members], moments))
    return values, marks


def padded_layout(spec: Padded | Tokens) -> Layout:
    sizes = spec.length or 0, spec.multiple_of or 1, spec.max_length or 0
    return Layout(True, *sizes, least=1, pads_left=spec.side == "left", keeps_last=spec.keep == "last")


def list_buffers(
    draft: Draft, rule: NullRule, dtype: Dtype, layout: Layout, mask_dtype: Dtype | None, padding: Any = 0
) -> tuple[int, int | None]:
    draft.fields.append(rule.field)
    values = draft.add_buffer(Buffer(dtype, layout=layout, blank=padding))
    marks = None if mask_dtype is None else draft.add_buffer(Buffer(mask_dtype, laid_out_as=values))
    draft.copies.append(_ListCopy(values, marks, rule))
    return values, marks


def reference_buffer(draft: Draft, field: Field) -> int:
    """For text and Arrow values, a batch first gathers only where each lies in its window."""
    draft.fields.append(field)
    buffer = draft.add_buffer(Buffer(field.dtype))
    draft.copies.append(_Matrix(buffer, None, [(1, NullRule(field))]))
    return buffer


def leaf_buffers(draft: Draft, field: Field, dtype: Dtype) -> tuple[int, int]:
    """Add the values and the marks of a leaf of a nested column. A row of padding has one slot, for a null."""
    values, marks = list_buffers(draft, NullRule(field), dtype, Layout(least=1), np.dtype(np.uint8))
    assert marks is not None
    return values, marks


def row_marks(draft: Draft, field: Field) -> int:
    marks = draft.add_buffer(Buffer(_BOOL))
    draft.copies.append(_ListPresence(marks, field))
    return marks
