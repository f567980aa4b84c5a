"""Resolves column specs against a table's schema into a gather program.

Every key, type and shape is fixed here, at open, and so is every error that needs no data.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._columns import arrow_keys, copies, keys, media, nested, shapes, text_keys
from rowfeed._columns.categories import CategoryIds
from rowfeed._columns.choose import Columns, choices, stack_members
from rowfeed._columns.fields import ARROW, OFFSET, TEXT, Field
from rowfeed._columns.fitted import Fitted
from rowfeed._columns.made_lists import MadeLists
from rowfeed._columns.media_specs import Audio, Image
from rowfeed._columns.numbers import Numbers, checked_value, moment, null_rule
from rowfeed._columns.program import Buffer, Draft, Layout, Program
from rowfeed._columns.several_rows import Numeric, SeveralRows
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
    Tokens,
    mask_key,
)
from rowfeed._columns.tokens import Tokenizing, ragged_layout
from rowfeed._parquet import types
from rowfeed._parquet.bfloat16 import BFLOAT16, computed_as
from rowfeed._parquet.types import Dtype
from rowfeed._tables.catalog import SourceColumn, usable
from rowfeed._tables.groups import GroupedRows
from rowfeed._tables.table import FileTable
from rowfeed._text.tokenizer import open_tokenizer

_BOOL, _INT64, _FLOAT64 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)


@dataclass(frozen=True)
class BatchOptions:
    """What the loader's other arguments ask of its columns."""

    mask_nulls: bool = False
    valid_key: bool = False
    as_table: bool = False  # columns with no spec keep their Arrow types and their nulls
    only_32_bits: bool = False
    # Choose buffers that suit any files, since the sources of a mix must share them.
    general: bool = False
    has_bfloat16: bool = False

    def narrowed(self, dtype: Dtype) -> Dtype:
        """Return the type that the output gives to values of this one."""
        if dtype == BFLOAT16 and not self.has_bfloat16:
            raise ValueError("dtype='bfloat16' needs output='torch' or 'jax'. Elsewhere, give dtype='float32'.")
        return np.dtype(f"{dtype.kind}4") if self.only_32_bits and dtype.itemsize == 8 else dtype


def resolve(table: FileTable, columns: Columns, options: BatchOptions, groups: GroupedRows | None = None) -> Program:
    table = columns.applied_to(table) if isinstance(columns, Fitted) else table
    resolver = _Resolver(table, options)
    for key, choice in choices(table.catalog, columns, keep_structs=options.as_table):
        resolver.draft.begin(key)
        if groups:
            resolver.several.add_of_groups(key, choice, groups)
        else:
            resolver.add(key, choice)
    if resolver.draft.keys and not resolver.draft.fields:
        # `SourceIndex` reads nothing, but a window must hold something.
        resolver.draft.fields.append(Field(None, _INT64))
    if options.valid_key:
        resolver.draft.add_key("valid", keys.Present())
    return Program(resolver.draft)


class _Resolver:
    def __init__(self, table: FileTable, options: BatchOptions) -> None:
        self._table, self._options = table, options
        self.draft = Draft()
        self.several = SeveralRows(self, table, options.as_table, options.narrowed(_INT64))
        if options.only_32_bits:
            self.draft.cast_advice = " JAX has 64-bit integers only after jax.config.update('jax_enable_x64', True)."

    def add(self, key: str, choice: SourceColumn | Spec) -> None:
        match choice:
            case SourceColumn():
                add_column = self._add_as_arrow if self._options.as_table else self._add_plain
                add_column(key, usable(choice))
            case Column():
                self._add_column(key, choice)
            case Stack():
                self._add_stack(key, choice)
            case Padded() | Ragged():
                if isinstance(choice.name, Stack) or self.several.has_vectors(choice.name):
                    self.several.add_lists(key, choice)
                else:
                    self._add_list(key, choice, self._numbers(choice.name, choice, dense=False))
            case Sliding():
                self.several.add_sliding(key, choice)
            case Category() if types.is_list(self._table.catalog.find(choice.name, in_lists=True).type):
                self.add(key, Ragged(choice))
            case Category() | RowIndex():
                source = self._numbers(choice, choice)
                self._add_matrix(key, [(source, None)], source.dtype, ())
            case SourceIndex():
                self.draft.add_key(key, keys.RowSources(self._options.narrowed(_INT64)))
            case Tokens():
                self._add_tokens(key, choice)
            case Image():
                media.add_image(self.draft, self._table, key, choice)
            case Audio():
                media.add_audio(self.draft, self._table, key, choice)
            case _:
                raise TypeError(f"{choice!r} is not a column spec.")

    def add_numbers(
        self, key: str, spec: Numeric, owner: Spec, dtype: Any, fill: Any, mask: Mask, of_elements: bool
    ) -> None:
        """Add one row's or element's numbers, for a spec that stands in `owner` and takes these arguments from it."""
        if isinstance(spec, Column | Stack):
            fill = fill if spec.fill is None else spec.fill
            spec = replace(spec, dtype=dtype or spec.dtype, fill=fill, mask=mask or spec.mask)
            dtype, mask = spec.dtype, spec.mask
        if isinstance(spec, Stack):
            self._add_stack(key, spec, of_elements)
        else:
            source = self._numbers(spec, owner, of_elements=of_elements)
            shape = source.shape[1:] if of_elements else source.shape
            self._add_matrix(key, [(source, fill)], dtype or source.dtype, shape, mask)

    def _add_plain(self, key: str, column: SourceColumn) -> None:
        form = shapes.structure(column.type)
        if shapes.is_dense(self._table, column):
            self._add_column(key, Column(column.name))
        elif form.depth > 1 or types.number_dtype(form.element) is None:
            self.add_other(key, column, Column(column.name))
        else:
            self.add(key, Ragged(column.name))

    def _add_column(self, key: str, spec: Column) -> None:
        column = self._find(spec.name, spec)
        is_numeric = types.number_dtype(shapes.structure(column.type).element) is not None
        if is_numeric or spec.dtype is not None or spec.shape is not None:
            source = self._numbers(spec, spec)
            self._add_matrix(key, [(source, spec.fill)], spec.dtype or source.dtype, source.shape, spec.mask)
        else:
            self.add_other(key, column, spec)

    def add_other(self, key: str, column: SourceColumn, spec: Column) -> None:
        """Add text, or any other column that becomes Python objects."""
        kind = types.plain(column.type)
        if not types.is_text(kind):
            if spec.fill is not None or spec.mask:
                raise ValueError(
                    f"Column {column.name!r} holds {kind}, which takes no fill= or mask=. Its nulls are None."
                )
            self._add_nested(key, column, f"list of {kind}", may_have_nulls=False)
            return
        python_type = str if types.is_string(kind) else bytes
        if not isinstance(spec.fill, python_type | None):
            raise TypeError(f"fill must be {python_type.__name__} for column {column.name!r}, not {spec.fill!r}.")
        text = text_keys.Text(
            copies.reference_buffer(self.draft, Field(column, OFFSET, TEXT)), column.name, kind, spec.fill
        )
        description = f"list of {python_type.__name__}"
        if self._options.as_table:
            self.draft.add_key(key, arrow_keys.ArrowKey(text.array, description))
        else:
            self.draft.add_key(key, keys.ObjectKey(text.objects, description))
        if spec.mask:
            self.draft.add_key(mask_key(key, spec.mask), keys.Present(text.buffer))

    def _add_nested(self, key: str, column: SourceColumn, description: str, may_have_nulls: bool) -> None:
        """Hold a column by its leaves if the direct decoder can read them all, and otherwise as Arrow arrays."""
        as_table = self._options.as_table
        tree = None if self._options.general else nested.add_leaves(self.draft, self._table, column, as_table)
        if tree and not as_table:
            self.draft.add_key(key, keys.ObjectKey(tree.objects, description))
            return
        if tree:
            build: Callable[[keys.Gathered], pa.Array] = tree.array
        else:
            build = partial(
                arrow_keys.stored_array, copies.reference_buffer(self.draft, Field(column, OFFSET, ARROW)), column.type
            )
        self.draft.add_key(key, arrow_keys.ArrowKey(build, description, may_have_nulls))

    def _add_as_arrow(self, key: str, column: SourceColumn) -> None:
        kind = column.type
        element = kind.value_type if types.is_list(kind) else kind
        as_is = not (pa.types.is_dictionary(element) or pa.types.is_decimal(element))
        if types.is_text(kind) and not pa.types.is_fixed_size_binary(kind):
            self.add_other(key, column, Column(column.name))
            return
        if not as_is or types.number_dtype(element) is None:
            self._add_nested(key, column, str(kind), column.nullable)
            return
        source = self._numbers(column.name, None, dense=False)
        rule = null_rule(source, source.dtype, None, masked=True, keeps_nan=True)
        if source.is_list:
            values, marks = copies.list_buffers(self.draft, rule, source.dtype, Layout(), _BOOL)
            build = partial(
                arrow_keys.list_array, values, marks, copies.row_marks(self.draft, rule.field), kind, column.name
            )
        else:
            masked = bool(rule.field.marks) or self._options.general
            values, marks = copies.matrix_buffers(self.draft, [(source, rule)], source.dtype, masked)
            build = partial(arrow_keys.number_array, values, marks, kind)
        self.draft.add_key(key, arrow_keys.ArrowKey(build, str(kind), source.may_have_nulls))

    def _add_stack(self, key: str, stack: Stack, of_elements: bool = False) -> None:
        members = stack_members(self._table.catalog, stack)
        fills = [stack.fill if getattr(member, "fill", None) is None else member.fill for member in members]  # type: ignore[union-attr]
        sources = [self._numbers(member, stack, of_elements=of_elements) for member in members]
        dtypes = [
            getattr(member, "dtype", None) or source.dtype for member, source in zip(members, sources, strict=True)
        ]
        common = dtypes[0] if len(set(dtypes)) == 1 else np.result_type(*map(computed_as, dtypes))
        dtype, moments = stack.dtype or common, None
        if stack.mean is not None or stack.std is not None:
            moments = np.array([moment("mean", stack.mean, 0, sources), moment("std", stack.std, 1, sources)])
            dtype = dtype if stack.dtype or computed_as(dtype).kind == "f" else np.dtype(np.float32)
            if computed_as(dtype).kind != "f":
                raise ValueError(f"Stack with mean= or std= needs a float dtype, not {dtype}.")
        elif stack.dtype is None and dtype.kind == "f" and all(each.kind in "biu" for each in dtypes):
            raise ValueError(f"No integer type holds both uint64 and signed columns, so {stack!r} needs dtype=.")
        shape = (sum(source.count for source in sources),)
        self._add_matrix(key, list(zip(sources, fills, strict=True)), dtype, shape, stack.mask, moments)

    def _add_matrix(
        self,
        key: str,
        members: Sequence[tuple[Numbers, Any]],
        dtype: Dtype,
        shape: tuple[int, ...],
        mask: Mask = False,
        moments: Any = None,
    ) -> None:
        """Add scalars and dense lists side by side, each with its fill."""
        dtype = self._options.narrowed(dtype)
        mask = mask or any(self._masks_itself(source, fill) for source, fill in members)
        # Values are standardized before they are cast, or large ones would lose their differences.
        filled = dtype if moments is None else _FLOAT64
        rules = [(source, null_rule(source, filled, fill, bool(mask))) for source, fill in members]
        values, marks = copies.matrix_buffers(self.draft, rules, dtype, bool(mask), moments)
        self.draft.add_key(key, keys.Dense(values, dtype, shape))
        if marks is not None:
            self.draft.add_key(mask_key(key, mask), keys.Dense(marks, _BOOL, shape))

    def _add_list(self, key: str, spec: Padded | Ragged, source: Numbers) -> None:
        if not source.is_list:
            raise ValueError(f"{spec!r} needs a list column, but {source.name!r} holds single values. Use Column.")
        dtype = self._options.narrowed(spec.dtype or source.dtype)
        layout, value, mask, row_mask = Layout(), 0, spec.mask, spec.row_mask
        if isinstance(spec, Padded):
            layout, mask = copies.padded_layout(spec), mask or self._masks_itself(source, None)
            value = checked_value("value", spec.value, dtype, source.name)
            # The mask costs no presence bytes where the footers rule out nulls.
            trusted = replace(source, nullable=source.may_have_nulls)
            rule = null_rule(trusted, dtype, value if mask else None, bool(mask))
            if mask and not rule.field.marks:
                # The mask could not show a null that the footers have denied, so that is an error.
                rule = replace(rule, field=replace(rule.field, nulls_allowed=False))
        else:
            if self._masks_itself(source, spec.fill) and not mask:
                mask, row_mask = True, row_mask or True
            rule = null_rule(source, dtype, spec.fill, bool(mask))
        values, marks = copies.list_buffers(self.draft, rule, dtype, layout, _BOOL if mask else None, value)
        self._add_list_keys(key, values, marks, mask, dtype, layout)
        if row_mask:
            row_marks = copies.row_marks(self.draft, rule.field)
            self.draft.add_key(mask_key(f"{key}_row", row_mask), keys.Dense(row_marks, _BOOL))

    def _add_tokens(self, key: str, spec: Tokens) -> None:
        column = self._find(spec.name)
        if not types.is_text(types.plain(column.type)):
            raise ValueError(f"{spec!r} needs text, but column {column.name!r} holds {column.type}.")
        tokenizer, dtype = open_tokenizer(spec.tokenizer), self._options.narrowed(_INT64)
        added = sum(map(len, tokenizer.frame(spec.eos, spec.special_tokens)))
        if spec.max_length and spec.max_length <= added:
            raise ValueError(f"{spec!r} leaves no room for text beside {added} special token(s). Raise max_length.")
        mask = not spec.ragged if spec.mask is None else spec.mask
        text = copies.reference_buffer(self.draft, Field(column, OFFSET, TEXT))
        layout = ragged_layout(spec) if spec.ragged else copies.padded_layout(spec)
        padded = Buffer(dtype, layout=layout, blank=checked_value("value", spec.value, dtype, column.name))
        lists = MadeLists.add_to(self.draft, padded, bool(mask))
        self.draft.row_work.append(Tokenizing(spec, tokenizer, text, lists))
        self._add_list_keys(key, lists.values, lists.marks, mask, dtype, layout)

    def _add_list_keys(
        self, key: str, values: int, marks: int | None, mask: Mask, dtype: Dtype, layout: Layout
    ) -> None:
        offsets = "" if layout.is_padded or self._options.as_table else f"{key}_offsets"

        def key_for(number: int, kind: Dtype) -> keys.Key:
            if layout.length:
                return keys.Dense(number, kind, (layout.length,))
            if layout.is_padded or offsets:
                return keys.Varying(number, kind, layout.is_padded)
            element = pa.from_numpy_dtype(kind)
            build = partial(arrow_keys.list_array, number, None, None, element, key)
            return arrow_keys.ArrowKey(build, str(pa.large_list(element)))

        self.draft.add_key(key, key_for(values, dtype))
        if offsets:
            self.draft.add_key(offsets, keys.Offsets(values, self._options.narrowed(_INT64)))
        if marks is not None:
            self.draft.add_key(mask_key(key, mask), key_for(marks, _BOOL))

    def _find(self, name: str, *specs: Any) -> SourceColumn:
        expects_nulls = any(getattr(spec, "fill", None) is not None or getattr(spec, "mask", False) for spec in specs)
        return usable(self._table.catalog.find(name, in_lists=True), absent_is_null=expects_nulls)

    def _numbers(
        self,
        what: str | Column | Category | RowIndex,
        owner: Spec | None,
        dense: bool = True,
        of_elements: bool = False,
    ) -> Numbers:
        """Describe a column as a source of numbers, or raise if it holds none. `owner` is the spec that errors name.

        With `dense`, all of its lists must have one shape. With `of_elements`, the shape is that of a list of one
        element, since each element is gathered as a row.
        """
        if isinstance(what, RowIndex):
            return Numbers(None, _INT64, _INT64)
        column = self._find(what if isinstance(what, str) else what.name, what, owner)
        form, asked = shapes.structure(column.type), getattr(what, "shape", None)
        dtype, stored, prepare = types.number_dtype(form.element), types.stored_dtype(form.element), None
        if isinstance(what, Category):
            prepare = CategoryIds(what, form.element if form.depth <= 1 else column.type)
            dtype, stored = _INT64, prepare.dtype
        elif pa.types.is_null(form.element):
            dtype = stored = np.dtype(np.float32)
        if dtype is None or stored is None or (form.depth > 1 and not dense):
            advice = (
                "For strings, use Category."
                if types.is_text(form.element)
                else "Without a spec, it gives Python values."
            )
            raise ValueError(f"{owner!r} needs numbers, but column {column.name!r} holds {column.type}. {advice}")
        if asked is not None and not form.depth and np.prod(asked) not in (1, -1):
            raise ValueError(f"Column {column.name!r} holds single values, which do not fit shape={asked}.")
        shape = tuple(map(abs, asked or ()))
        if of_elements:
            shape = (1, *shapes.element_shape(self._table, column, asked))
        elif form.depth and dense:
            shape = shapes.dense_shape(self._table, column, asked)
        has_nulls = prepare is None or form.depth > 0
        return Numbers(
            column,
            dtype,
            stored,
            is_list=form.depth > 0,
            shape=shape,
            nullable=has_nulls and (column.nullable or form.depth > 0),
            may_have_nulls=has_nulls and self._table.extent(column).may_have_nulls,
            prepare=prepare or form.flattener(shape),
            categories=prepare.for_decoder if prepare else None,
            is_nested=prepare is None and form.depth > 1,
        )

    def _masks_itself(self, source: Numbers, fill: Any) -> bool:
        return self._options.mask_nulls and fill is None and source.nullable and source.dtype.kind != "f"
