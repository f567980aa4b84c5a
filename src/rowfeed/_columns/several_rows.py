"""Resolves the specs that give a sample several rows: `Sliding`, lists of vectors, and the columns of `Groups`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from rowfeed._columns import copies, shapes
from rowfeed._columns.arrow_keys import ArrowKey
from rowfeed._columns.choose import stack_members
from rowfeed._columns.expansions import Expansion
from rowfeed._columns.keys import Dense, ObjectKey, Offsets, Present
from rowfeed._columns.numbers import checked_value
from rowfeed._columns.program import Draft, Layout, Reach
from rowfeed._columns.specs import (
    Category,
    Column,
    Mask,
    Padded,
    Ragged,
    RowIndex,
    Sliding,
    SourceIndex,
    Spec,
    Stack,
    mask_key,
)
from rowfeed._core import RowsOf
from rowfeed._parquet import types
from rowfeed._parquet.types import Dtype
from rowfeed._tables.catalog import SourceColumn, usable
from rowfeed._tables.groups import GroupedRows
from rowfeed._tables.key_runs import find_keys, key_names
from rowfeed._tables.table import FileTable

Numeric = Column | Category | RowIndex | Stack


class SingleRows(Protocol):
    """Resolves specs for samples of one row."""

    draft: Draft

    def add(self, key: str, choice: SourceColumn | Spec) -> None: ...

    def add_numbers(
        self, key: str, spec: Numeric, owner: Spec, dtype: Any, fill: Any, mask: Mask, of_elements: bool
    ) -> None: ...

    def add_other(self, key: str, column: SourceColumn, spec: Column) -> None: ...


class SeveralRows:
    def __init__(self, single: SingleRows, table: FileTable, as_table: bool, offsets_dtype: Dtype) -> None:
        self._single, self._draft, self._table = single, single.draft, table
        self._as_table, self._offsets_dtype = as_table, offsets_dtype

    def has_vectors(self, name: str | Category) -> bool:
        """Whether a column's lists hold lists."""
        return isinstance(name, str) and self._depth(name) > 1

    def add_sliding(self, key: str, spec: Sliding) -> None:
        names = () if spec.within is None else key_names("within", spec.within)
        offsets, reaches = list(spec.offsets), self._draft.reaches
        reach = Reach(find_keys(self._table, "within", names), max(-min(offsets), 0), max(max(offsets), 0))
        add = partial(self._single.add_numbers, key, _as_spec(spec.name), spec, spec.dtype, None, False, False)
        expansion = Expansion(self._draft, RowsOf.NEIGHBOURS, Layout(True, len(offsets)), add, offsets, len(reaches))
        reaches.append(reach)
        self._add_keys(key, expansion, mask=True)

    def add_lists(self, key: str, spec: Padded | Ragged, of: RowsOf = RowsOf.ELEMENTS) -> None:
        """Add lists whose entries are the elements of list columns, or the rows of a group."""
        draft, inner, are_elements = self._draft, spec.name, of == RowsOf.ELEMENTS
        for member in stack_members(self._table.catalog, inner) if are_elements and isinstance(inner, Stack) else ():
            if isinstance(member, RowIndex) or not types.is_list(self._find(member.name).type):
                raise ValueError(f"{spec!r} needs list columns, but {member!r} is none. Give it a key of its own.")
        value_mask: Mask = spec.mask
        if isinstance(spec, Ragged):
            layout, fill = Layout(), spec.fill
        elif not are_elements and isinstance(inner, str) and not self._depth(inner):
            # As for a list column, one mask is false both for padding and for a null.
            layout, fill = copies.padded_layout(spec), spec.value if spec.mask else None
        else:
            layout, fill, value_mask = copies.padded_layout(spec), None, False
        first_field = len(draft.fields)
        add = partial(self._single.add_numbers, key, _as_spec(inner), spec, spec.dtype, fill, value_mask, are_elements)
        expansion = Expansion(draft, of, layout, add)
        values = expansion.inner_keys[key]
        assert isinstance(values, Dense)
        if isinstance(spec, Padded) and (blank := checked_value("value", spec.value, values.dtype, key)):
            draft.buffers[values.buffer] = replace(draft.buffers[values.buffer], blank=blank)
        self._add_keys(key, expansion, False if value_mask else spec.mask)
        if spec.row_mask:
            marks = copies.row_marks(draft, draft.fields[first_field]) if are_elements else None
            present = Present() if marks is None else Dense(marks, np.dtype(bool))
            draft.add_key(mask_key(f"{key}_row", spec.row_mask), present)

    def add_of_groups(self, key: str, choice: SourceColumn | Spec, groups: GroupedRows) -> None:
        """Add a key as if the table had one row for each group, with lists in all columns but those of the key."""
        match choice:
            case Padded() | Ragged():
                self.add_lists(key, choice, RowsOf.RANGES)
            case Sliding():
                raise ValueError(f"{choice!r} needs samples of one row, but those of Groups have many. Use Padded.")
            case _ if self._is_same_in_a_group(choice, groups):
                self._single.add(key, choice)
            case Stack():
                raise ValueError(f"In Groups, {choice!r} has a row for each of a group's. Put it in Padded or Ragged.")
            case Category():
                self.add_lists(key, Ragged(choice), RowsOf.RANGES)
            case Column() if types.number_dtype(shapes.structure(self._find(choice.name).type).element):
                self._add_rows(key, _one_size(groups, choice), partial(self._single.add, key, choice))
            case SourceColumn() if not (self._as_table or shapes.is_dense(self._table, usable(choice))):
                self._add_rows(key, Layout(), partial(self._single.add_other, key, choice, Column(choice.name)))
            case _:
                self._add_rows(key, Layout(), partial(self._single.add, key, choice))

    def _add_rows(self, key: str, layout: Layout, add: Callable[[], None]) -> None:
        self._add_keys(key, Expansion(self._draft, RowsOf.RANGES, layout, add), mask=False)

    def _add_keys(self, key: str, expansion: Expansion, mask: Mask) -> None:
        keys = {name: expansion.outer(each, self._as_table) for name, each in expansion.inner_keys.items()}
        if mask and mask_key(key, mask) in keys:
            keys[f"{key}_value_mask"] = keys.pop(mask_key(key, mask))
        if mask:
            keys[mask_key(key, mask)] = expansion.outer(expansion.mask, self._as_table)
        if not (expansion.layout.is_padded or all(isinstance(each, ObjectKey | ArrowKey) for each in keys.values())):
            name = f"{key}_group_offsets" if f"{key}_offsets" in keys else f"{key}_offsets"
            keys[name] = Offsets(expansion.buffer, self._offsets_dtype)
        for name, each in keys.items():
            self._draft.add_key(name, each)

    def _is_same_in_a_group(self, choice: SourceColumn | Spec, groups: GroupedRows) -> bool:
        if isinstance(choice, Stack):
            return all(self._is_same_in_a_group(each, groups) for each in stack_members(self._table.catalog, choice))
        names = [column.name for column in groups.keys]
        return isinstance(choice, RowIndex | SourceIndex) or getattr(choice, "name", None) in names

    def _find(self, name: str) -> SourceColumn:
        return self._table.catalog.find(name, in_lists=True)

    def _depth(self, name: str) -> int:
        return shapes.structure(self._find(name).type).depth


def _as_spec(inner: str | Numeric) -> Numeric:
    return Column(inner) if isinstance(inner, str) else inner


def _one_size(groups: GroupedRows, spec: Column) -> Layout:
    sizes = np.diff(groups.edges) if len(groups.edges) > 1 else np.ones(1, int)
    if sizes.min() < sizes.max():
        raise ValueError(
            f"{spec!r} needs lists of one length, but the groups have {sizes.min():,} to {sizes.max():,} rows. "
            "Use Ragged or Padded."
        )
    return Layout(True, sizes.item(0))
