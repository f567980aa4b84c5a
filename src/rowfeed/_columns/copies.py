"""Adds buffers to a draft, with the copies that fill them. Each function returns the buffers' numbers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rowfeed._columns.fields import TEXT, Field
from rowfeed._columns.numbers import NullRule, Numbers
from rowfeed._columns.program import Buffer, Copy, Draft, Layout
from rowfeed._columns.specs import Padded
from rowfeed._kernels import gather
from rowfeed._parquet.types import Dtype

_BOOL = np.dtype(bool)


def matrix_buffers(
    draft: Draft, members: Sequence[tuple[Numbers, NullRule]], dtype: Dtype, masked: bool
) -> tuple[int, int | None]:
    blank = np.array([-(source.column is None) for source, _ in members for _ in range(source.count)])
    values = draft.add_buffer(Buffer(dtype, len(blank), blank=blank))
    marks = draft.add_buffer(Buffer(_BOOL, len(blank))) if masked else None
    copies, fills, masks, column = [], [], [], 0
    for source, rule in members:
        draft.fields.append(rule.field)
        copy = Copy(
            gather.SCALARS, rule.field, values, column, source.count, no_nulls=rule.refused, dense=source.is_list
        )
        copies.append(
            replace(copy, kind=gather.LIST, bits=rule.bits) if source.is_list else replace(copy, no_nulls=False)
        )
        if rule.needs_copy:
            fills.append(
                replace(copy, kind=gather.LIST_NULLS if source.is_list else gather.SCALAR_NULLS, bits=rule.bits)
            )
        if marks is not None and source.is_list:
            masks.append(Copy(gather.LIST_MASK, rule.field, marks, column, source.count))
        elif marks is not None and rule.field.marks:
            masks.append(Copy(gather.SCALARS, rule.field, marks, column, of_presence=True))
        elif marks is not None:
            masks.append(Copy(gather.ONES, None, marks, column))
        column += source.count
    draft.copies += copies + fills + masks
    return values, marks


def list_buffers(
    draft: Draft, rule: NullRule, dtype: Dtype, copy: Copy, padding: Padded | None, masked: bool
) -> tuple[int, int | None]:
    draft.fields.append(rule.field)
    if padding is None:
        layout: Layout | None = Layout(rule.field, padded=False, least=0)
    elif padding.length:
        layout = None
    else:
        layout = Layout(rule.field, True, 1, padding.multiple_of or 1, padding.max_length or 0)
    blank = np.array([copy.bits], np.int64).view(dtype)[0]
    values = draft.add_buffer(Buffer(dtype, max(copy.count, 0), layout, blank))
    draft.copies.append(replace(copy, buffer=values))
    if rule.needs_copy:
        draft.copies.append(replace(copy, kind=gather.LIST_NULLS, buffer=values, bits=rule.bits, no_nulls=rule.refused))
    if not masked:
        return values, None
    marks = draft.add_buffer(Buffer(_BOOL, max(copy.count, 0), layout))
    draft.copies.append(replace(copy, kind=gather.LIST_MASK, buffer=marks, bits=0))
    return values, marks


def address_buffer(draft: Draft, field: Field) -> int:
    """For text and Arrow values, a batch first gathers only where each lies in its window."""
    draft.fields.append(field)
    buffer = draft.add_buffer(Buffer(field.dtype, 1))
    draft.copies += [Copy(gather.SCALARS, field, buffer), Copy(gather.ADDRESSES, None, buffer)]
    return buffer


def leaf_buffers(draft: Draft, field: Field, dtype: Dtype) -> tuple[int, int]:
    """Add the values and the marks of a leaf of a nested column. A row of padding has one slot, for a null."""
    draft.fields.append(field)
    layout = Layout(field, padded=False, least=1)
    values, marks = (draft.add_buffer(Buffer(kind, layout=layout)) for kind in (dtype, np.dtype(np.uint8)))
    draft.copies += [Copy(gather.LIST, field, values, count=-1), Copy(gather.LIST_MASK, field, marks, count=-1)]
    if field.holds == TEXT:
        draft.copies.append(Copy(gather.ADDRESSES, None, values))
    return values, marks


def row_marks(draft: Draft, field: Field) -> int:
    marks = draft.add_buffer(Buffer(_BOOL, 1))
    draft.copies.append(Copy(gather.ROW_MASK, field, marks))
    return marks
