"""Makes types agree, between a dataset's files and between the tables that a job writes.

A writer that sees only nulls, only whole numbers or only lists of one length infers a type that is
too narrow for the dataset. `widen` finds a type for all of them, in whatever order they are met,
and `cast` converts to it. A value that would change on the way is an error.
"""

import re
from collections.abc import Iterable

import pyarrow as pa

from rowfeed._arrays import edges_of
from rowfeed._errors import DataError
from rowfeed._parquet import types

_UTC = re.compile(r"(Etc/)?(UTC|UCT|GMT([+-]?0)?|Z|Zulu|Universal|Greenwich)|[+-]00(:?00)?", re.IGNORECASE)
# Within each of these, types differ only in width or unit.
_FAMILIES = (
    *(pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal),
    *(pa.types.is_timestamp, pa.types.is_duration, pa.types.is_time, pa.types.is_date),
)


def widen(first: pa.DataType, second: pa.DataType, mix_numbers: bool = True) -> pa.DataType | None:
    """Return a type that holds the values of both, or None if they conflict.

    Integers beside floats become float64, or conflict if `mix_numbers` is false.
    """
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if pa.types.is_dictionary(first) or pa.types.is_dictionary(second):
        values = widen(types.plain(first), types.plain(second), mix_numbers)
        both = pa.types.is_dictionary(first) and pa.types.is_dictionary(second)
        return pa.dictionary(pa.int32(), values) if both and values is not None else values
    if pa.types.is_nested(types.storage(first)) and pa.types.is_nested(types.storage(second)):
        return _widen_nested(first, second, mix_numbers)
    if types.is_text(first) and types.is_text(second) and types.is_string(first) == types.is_string(second):
        return pa.large_string() if types.is_string(first) else pa.large_binary()
    if all(family(first) or family(second) for family in (pa.types.is_integer, pa.types.is_floating)):
        return pa.float64() if mix_numbers else None
    if not any(family(first) and family(second) for family in _FAMILIES):
        return None
    if pa.types.is_timestamp(first) and first.tz != second.tz:
        if not all(_UTC.fullmatch(kind.tz or "") for kind in (first, second)):
            return None
        first, second = pa.timestamp(first.unit, "UTC"), pa.timestamp(second.unit, "UTC")
    try:
        schemas = [pa.schema([("", kind)]) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def widen_parsed(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Return a type for values that are parsed from text. A day can be read as a time, and anything as a string."""
    for day, time in ((first, second), (second, first)):
        if day == pa.date32() and pa.types.is_timestamp(time) and not time.tz:
            return time
    return widen(first, second) or pa.string()


def is_widening(stored: pa.DataType, declared: pa.DataType) -> bool:
    """Return whether a file's values can be read as the type that a table declares, as Delta's protocol has it."""
    stored = types.plain(types.storage(stored))
    if pa.types.is_null(stored) or (types.is_text(stored) and types.is_text(declared)):
        return True
    if pa.types.is_struct(stored) and pa.types.is_struct(declared):
        kinds = {field.name: field.type for field in stored}
        return all(is_widening(kinds.get(field.name, pa.null()), field.type) for field in declared)
    if pa.types.is_map(stored) and pa.types.is_map(declared):
        return is_widening(_entry_type(stored), _entry_type(declared))
    if types.is_list(stored) and types.is_list(declared):
        return is_widening(stored.value_type, declared.value_type)
    if pa.types.is_timestamp(declared):
        return bool(pa.types.is_timestamp(stored) or (pa.types.is_date(stored) and not declared.tz))
    # Writers store integers and decimals in other widths than they declare, so the cast checks each value.
    if pa.types.is_integer(stored) and (pa.types.is_integer(declared) or declared == pa.float64()):
        return True
    if pa.types.is_decimal(declared):
        return bool(pa.types.is_integer(stored) or pa.types.is_decimal(stored))
    return bool(widen(stored, declared, mix_numbers=False) == declared)


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return a schema with the columns of all these, or raise a `DataError` that names a conflict."""
    kinds: dict[str, pa.DataType] = {}
    for field in (field for schema in schemas for field in schema):
        wider = widen(kinds.get(field.name, field.type), field.type)
        if wider is None:
            raise DataError(
                f"Column {field.name!r} holds {kinds[field.name]} in some rows and {field.type} in others. "
                "Give it one type."
            )
        kinds[field.name] = wider
    return pa.schema(kinds)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the table with this wider schema. A column that it lacks is null."""
    if table.schema.equals(schema):
        return table
    present = dict(zip(table.column_names, table.columns, strict=True))
    columns = []
    for field in schema:
        chunks = present[field.name].chunks if field.name in present else [pa.nulls(len(table))]
        try:
            columns.append(pa.chunked_array([_cast(chunk, field.type) for chunk in chunks], field.type))
        except pa.ArrowException as error:
            raise DataError(f"Column {field.name!r} must be {field.type} to hold all values, but: {error}") from None
    return pa.Table.from_arrays(columns, schema=schema)


def cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Convert one file's values to the column's type, or raise a `DataError` if one would change."""
    try:
        return _cast(array, kind)
    except pa.ArrowException as error:
        raise DataError(
            f"its values do not fit {kind}, the column's type over all files: {error}. "
            "Rewrite the files with one type, or leave the column out."
        ) from None


def _widen_nested(first: pa.DataType, second: pa.DataType, mix_numbers: bool) -> pa.DataType | None:
    if isinstance(first, pa.FixedShapeTensorType) and isinstance(second, pa.FixedShapeTensorType):
        values = widen(first.value_type, second.value_type, mix_numbers)
        if values is not None and first.shape == second.shape and first.permutation == second.permutation:
            return pa.fixed_shape_tensor(values, first.shape, permutation=first.permutation)
    first, second = _as_lists(first), _as_lists(second)
    if types.is_list(first) and types.is_list(second):
        values = widen(first.value_type, second.value_type, mix_numbers)
        sizes = {getattr(kind, "list_size", -1) for kind in (first, second)}
        return None if values is None else pa.list_(values, sizes.pop() if len(sizes) == 1 else -1)
    if pa.types.is_map(first) and pa.types.is_map(second):
        entries = widen(_entry_type(first), _entry_type(second), mix_numbers)
        return None if entries is None else pa.map_(*(field.type for field in entries))
    if not (pa.types.is_struct(first) and pa.types.is_struct(second)):
        return None
    kinds: dict[str, pa.DataType] = {}
    for field in (*first, *second):
        kinds[field.name] = widen(kinds.get(field.name, field.type), field.type, mix_numbers)
        if kinds[field.name] is None:
            return None
    return pa.struct(kinds)


def _entry_type(kind: pa.MapType) -> pa.DataType:
    return pa.struct({"key": kind.key_type, "value": kind.item_type})


def _as_lists(kind: pa.DataType) -> pa.DataType:
    """Return a tensor's type as nested lists, if its values lie in that order."""
    if not isinstance(kind, pa.FixedShapeTensorType) or sorted(kind.permutation or []) != (kind.permutation or []):
        return kind
    nested = kind.value_type
    for length in reversed(kind.shape):
        nested = pa.list_(nested, length)
    return nested


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if pa.types.is_dictionary(kind) and not pa.types.is_dictionary(array.type):
        return _cast(array, kind.value_type).dictionary_encode().cast(kind)
    if isinstance(kind, pa.FixedShapeTensorType):
        return pa.ExtensionArray.from_storage(kind, _cast(getattr(array, "storage", array), kind.storage_type))
    if pa.types.is_integer(array.type) and pa.types.is_decimal(kind):
        # Arrow would refuse by the integer's type, and not by its values.
        array = array.cast(pa.decimal128(20, 0))
    if not pa.types.is_nested(kind):
        return array.cast(kind)
    # Arrow's own cast neither adds fields nor passes over values that are all null, so go down level by level.
    nulls = array.is_null() if array.null_count else None
    if isinstance(array.type, pa.FixedShapeTensorType):
        values = _slots(array.storage)
        for length in reversed(array.type.shape[1:]):
            values = pa.FixedSizeListArray.from_arrays(values, length)
        array = pa.FixedSizeListArray.from_arrays(values, array.type.shape[0], mask=nulls)
    if pa.types.is_struct(array.type) and pa.types.is_struct(kind):
        children = dict(zip(array.type.names, array.flatten(), strict=True))
        fields = [_cast(children.get(field.name, pa.nulls(len(array))), field.type) for field in kind]
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=nulls)
    if pa.types.is_map(array.type) and pa.types.is_map(kind):
        edges = array.offsets.to_numpy()
        keys, items = array.values[edges[0] : edges[-1]].flatten()
        keys, items = _cast(keys, kind.key_type), _cast(items, kind.item_type)
        return pa.MapArray.from_arrays(edges - edges[0], keys, items, kind, mask=nulls)
    # Arrow's own cast of a list view gives wrong values.
    is_view = isinstance(array.type, pa.ListViewType | pa.LargeListViewType)
    if (is_view or types.is_list(array.type)) and isinstance(kind, pa.ListType | pa.LargeListType):
        edges = edges_of(array.value_lengths().fill_null(0))
        build = pa.LargeListArray if pa.types.is_large_list(kind) else pa.ListArray
        return build.from_arrays(edges, _cast(array.flatten(), kind.value_type), kind, mask=nulls)
    if pa.types.is_fixed_size_list(array.type) and array.type.list_size == getattr(kind, "list_size", None):
        return pa.FixedSizeListArray.from_arrays(_cast(_slots(array), kind.value_type), type=kind, mask=nulls)
    return array.cast(kind)


def _slots(lists: pa.FixedSizeListArray) -> pa.Array:
    """Return the elements of fixed-size lists, with those that stand under null lists."""
    size = lists.type.list_size
    return lists.values[lists.offset * size : (lists.offset + len(lists)) * size]
