"""Makes specs independent of the dataset that they were written for."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from rowfeed._columns.categories import CategoryIds
from rowfeed._columns.choose import Columns, choices, stack_members
from rowfeed._columns.fitted import Fitted, value_type
from rowfeed._columns.numbers import is_by_name
from rowfeed._columns.resolve import BatchOptions, resolve
from rowfeed._columns.specs import Category, Column, Spec, Stack, Tokens
from rowfeed._parquet import types
from rowfeed._parquet.widening import common_schema
from rowfeed._tables.catalog import Catalog, SourceColumn
from rowfeed._tables.groups import GroupedRows
from rowfeed._tables.selection import Selection
from rowfeed._text.tokenizer import open_tokenizer

OPTIONS = BatchOptions(has_bfloat16=True)


def fit(sources: Sequence[Selection | GroupedRows], columns: Columns) -> Fitted:
    """Resolve the specs against sources that give the same batches, and keep what that has learnt."""
    groups = sources[0] if isinstance(sources[0], GroupedRows) else None
    tables = [copy.copy((each.selection if isinstance(each, GroupedRows) else each).table) for each in sources]
    specs = explicit_specs(tables[0].catalog, columns)
    by = [key.name for key in groups.keys] if groups else []
    for spec in specs.values():
        if by and isinstance(spec, Column) and spec.name not in by:
            raise ValueError(f"The group of a request may have any size, which {spec!r} does not take. Use Padded.")
    schemas = []
    for table in tables:
        table.findings = {}
        program = resolve(table, specs, OPTIONS, groups)
        read = [field.column for field in program.fields if field.column] + list(map(table.catalog.find, by))
        read += [column for reach in program.draft.reaches for column in reach.within]
        schemas += [pa.schema([_alone(column)]) for column in dict.fromkeys(read)]
    schema = pa.schema((each.name, value_type(each.type)) for each in common_schema(schemas))
    return Fitted(specs, schema, tables[0].findings, by)


def explicit_specs(catalog: Catalog, columns: Columns) -> dict[str, str | Spec]:
    """Return the specs by key, with no pattern left, and with copies of their values that JSON can hold."""
    specs: dict[str, str | Spec] = {}
    for key, choice in choices(catalog, columns, keep_structs=False):
        if key in specs:
            raise ValueError(f"Two columns would both be batch[{key!r}]. Give one of them another key, in a dict.")
        specs[key] = rewritten(choice, partial(_explicit, catalog)) if isinstance(choice, Spec) else choice.name
    return specs


def rewritten(value: Any, change: Callable[[Any], Spec]) -> Any:
    """Apply `change` to a spec, and then to each spec inside the result."""
    if isinstance(value, tuple):
        return tuple(rewritten(each, change) for each in value)
    if not isinstance(value, Spec):
        return value
    spec: Any = change(value)
    inner = {name: rewritten(getattr(spec, name), change) for name in ("name", "names") if hasattr(spec, name)}
    return dataclasses.replace(spec, **inner)


def _explicit(catalog: Catalog, spec: Any) -> Any:
    if isinstance(spec, Stack):
        return _explicit_stack(catalog, spec)
    if isinstance(spec, Tokens):
        return dataclasses.replace(spec, tokenizer=open_tokenizer(spec.tokenizer, lazy=True))
    if isinstance(spec, Category) and spec.vocabulary is not None:
        kind = types.element(catalog.find(spec.name, in_lists=True).type)
        values = CategoryIds(spec, kind).vocabulary
        if pa.types.is_temporal(kind):
            # Python's times have no nanoseconds.
            values = values.view(pa.from_numpy_dtype(types.number_dtype(kind)))
        return dataclasses.replace(spec, vocabulary=values.to_pylist())
    if is_by_name(getattr(spec, "fill", None)):
        return dataclasses.replace(spec, fill=spec.fill.get(spec.name))
    return spec


def _explicit_stack(catalog: Catalog, stack: Stack) -> Stack:
    members, fill = stack_members(catalog, stack), stack.fill
    if is_by_name(fill):
        members = [
            dataclasses.replace(each, fill=fill) if isinstance(each, Column) and each.fill is None else each
            for each in members
        ]
    names = [getattr(each, "name", "RowIndex()") for each in members]

    def numbers(given: Any) -> Any:
        if is_by_name(given):
            return {name: numbers(given[name]) for name in names if name in given}
        return given.tolist() if hasattr(given, "tolist") else copy.deepcopy(given)

    moments = {"mean": numbers(stack.mean), "std": numbers(stack.std)}
    return dataclasses.replace(stack, names=members, exclude=(), fill=None if is_by_name(fill) else fill, **moments)


def _alone(column: SourceColumn) -> pa.Field:
    """Return the top-level column that holds this one, and nothing else."""
    kind = column.type
    if column.whole:
        kind = pa.list_(_in_structs(column.field_path, kind.value_type))
    return _in_structs(column.path, value_type(kind)).field(0)


def _in_structs(path: Sequence[str], kind: pa.DataType) -> pa.DataType:
    for name in reversed(path):
        kind = pa.struct([(name, kind)])
    return kind
