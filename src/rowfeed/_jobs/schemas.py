"""One schema for tables whose types were each inferred from only some of the values.

A task that sees only nulls, only whole numbers or only arrays of one length infers a type that is too
narrow for the dataset. `widen` gives the same result in whatever order the types are met.
"""

from collections.abc import Iterable

import pyarrow as pa

from rowfeed._errors import DataError
from rowfeed._parquet import types


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    return pa.schema(_common_fields(field for schema in schemas for field in schema))


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with this wider schema. A column that it lacks is null."""
    if table.schema.equals(schema):
        return table
    present = dict(zip(table.column_names, table.columns, strict=True))
    columns = []
    for field in schema:
        chunks = present[field.name].chunks if field.name in present else [pa.nulls(len(table))]
        try:
            columns.append(pa.chunked_array([cast(chunk, field.type) for chunk in chunks], field.type))
        except pa.ArrowException as error:
            raise DataError(f"Column {field.name!r} must be {field.type} to hold all values, but: {error}") from None
    return pa.Table.from_arrays(columns, schema=schema)


def widen(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """A type for the values of both, or None if there is none."""
    if first == second or pa.types.is_null(first) or pa.types.is_null(second):
        return types.unify(first, second)
    if isinstance(first, pa.FixedShapeTensorType) and isinstance(second, pa.FixedShapeTensorType):
        values = widen(first.value_type, second.value_type)
        if values is not None and first.shape == second.shape:
            return pa.fixed_shape_tensor(values, first.shape)
    first, second = _as_lists(first), _as_lists(second)
    if types.is_list(first) and types.is_list(second):
        values = widen(first.value_type, second.value_type)
        sizes = {getattr(kind, "list_size", -1) for kind in (first, second)}
        return None if values is None else pa.list_(values, sizes.pop() if len(sizes) == 1 else -1)
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        try:
            return pa.struct(_common_fields([*first, *second]))
        except DataError:
            return None
    if all(any(map(test, (first, second))) for test in (pa.types.is_integer, pa.types.is_floating)):
        return pa.float64()
    return types.unify(first, second)


def cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    nulls = array.is_null() if array.null_count else None
    if isinstance(array.type, pa.FixedShapeTensorType):
        if isinstance(kind, pa.FixedShapeTensorType):
            return pa.ExtensionArray.from_storage(kind, array.storage.cast(kind.storage_type))
        storage, size = array.storage, array.storage.type.list_size
        values = storage.values[storage.offset * size : (storage.offset + len(storage)) * size]
        for length in reversed(array.type.shape[1:]):
            values = pa.FixedSizeListArray.from_arrays(values, length)
        array = pa.FixedSizeListArray.from_arrays(values, array.type.shape[0], mask=nulls)
    if pa.types.is_struct(array.type) and pa.types.is_struct(kind):
        children = dict(zip(array.type.names, array.flatten(), strict=True))
        fields = [cast(children.get(field.name, pa.nulls(len(array))), field.type) for field in kind]
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=nulls)
    return array.cast(kind)


def _common_fields(fields: Iterable[pa.Field]) -> list[pa.Field]:
    kinds: dict[str, pa.DataType] = {}
    for field in fields:
        wider = widen(kinds.get(field.name, field.type), field.type)
        if wider is None:
            raise DataError(
                f"Column {field.name!r} holds {kinds[field.name]} in some rows and {field.type} in others. "
                "Give it one type."
            )
        kinds[field.name] = wider
    return [pa.field(name, kind) for name, kind in kinds.items()]


def _as_lists(kind: pa.DataType) -> pa.DataType:
    if not isinstance(kind, pa.FixedShapeTensorType):
        return kind
    nested = kind.value_type
    for length in reversed(kind.shape):
        nested = pa.list_(nested, length)
    return nested
