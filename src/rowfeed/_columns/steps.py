"""Adds buffers to a draft, with the steps that fill them. Each function returns the buffers' numbers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rowfeed._columns.numbers import NullRule, Numbers
from rowfeed._columns.program import Buffer, Draft, Step
from rowfeed._kernels import gather
from rowfeed._parquet.types import Dtype
from rowfeed._windows.fields import Field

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
        step = Step(
            gather.SCALARS, rule.field, values, column, source.count, no_nulls=rule.refused, dense=source.is_list
        )
        copies.append(
            replace(step, kind=gather.LIST, bits=rule.bits) if source.is_list else replace(step, no_nulls=False)
        )
        if rule.needs_step:
            fills.append(
                replace(step, kind=gather.LIST_NULLS if source.is_list else gather.SCALAR_NULLS, bits=rule.bits)
            )
        if marks is not None and source.is_list:
            masks.append(Step(gather.LIST_MASK, rule.field, marks, column, source.count))
        elif marks is not None and rule.field.presence:
            masks.append(Step(gather.SCALARS, rule.field, marks, column, of_presence=True))
        elif marks is not None:
            masks.append(Step(gather.ONES, None, marks, column))
        column += source.count
    draft.steps += copies + fills + masks
    return values, marks


def list_buffers(
    draft: Draft, rule: NullRule, dtype: Dtype, step: Step, padded: bool, masked: bool
) -> tuple[int, int | None]:
    draft.fields.append(rule.field)
    varies_with = (rule.field, padded) if step.count < 0 else None
    blank = np.array([step.bits], np.int64).view(dtype)[0]
    values = draft.add_buffer(Buffer(dtype, max(step.count, 0), varies_with, blank))
    draft.steps.append(replace(step, buffer=values))
    if rule.needs_step:
        draft.steps.append(replace(step, kind=gather.LIST_NULLS, buffer=values, bits=rule.bits, no_nulls=rule.refused))
    if not masked:
        return values, None
    marks = draft.add_buffer(Buffer(_BOOL, max(step.count, 0), varies_with))
    draft.steps.append(replace(step, kind=gather.LIST_MASK, buffer=marks, bits=0))
    return values, marks


def text_buffers(draft: Draft, field: Field) -> tuple[int, int]:
    draft.fields.append(field)
    data = draft.add_buffer(Buffer(np.dtype(np.uint8), varies_with=(field, False)))
    draft.steps.append(Step(gather.LIST, field, data, count=-1))
    return data, row_marks(draft, field)


def row_marks(draft: Draft, field: Field) -> int:
    marks = draft.add_buffer(Buffer(_BOOL, 1))
    draft.steps.append(Step(gather.ROW_MASK, field, marks))
    return marks
