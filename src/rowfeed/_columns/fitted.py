"""Specs together with all that resolving them has learnt from one dataset, so that other rows give the same batches."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from rowfeed._columns.media_specs import Audio, Image
from rowfeed._columns.specs import Spec
from rowfeed._errors import DataError
from rowfeed._parquet import types
from rowfeed._parquet.widening import widen
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.table import FileTable, Findings


class Fitted(Mapping[str, str | Spec]):
    """The specs by key. `schema` has the columns that they read, with only those fields of a struct.

    `by` is the key, if the dataset was `Groups`.
    """

    # A mapping's would overlook the types, and could not be the key of a cache.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self, specs: Mapping[str, str | Spec], schema: pa.Schema, findings: Findings, by: Sequence[str]
    ) -> None:
        self._specs, self.schema, self.findings, self.by = specs, schema, findings, by
        # Their specs take both bytes and Hugging Face's struct.
        self._media = {spec.name for spec in specs.values() if isinstance(spec, Image | Audio)}

    def __getitem__(self, key: str) -> Any:
        return self._specs[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def applied_to(self, table: FileTable) -> FileTable:
        """Return the table as it is to be read: with the schema's types, and lists of the shapes that were found."""
        table = copy.copy(table)
        table.catalog, table.findings = table.catalog.changed(self._retyped), copy.deepcopy(self.findings)
        return table

    def _retyped(self, column: SourceColumn) -> SourceColumn:
        if column.name in self._media:
            return column
        wanted = pa.struct(self.schema)
        for name in column.path:
            if not pa.types.is_struct(wanted) or wanted.get_field_index(name) < 0:
                return column
            wanted = wanted.field(name).type
        try:
            return replace(column, type=type_to_read(column.type, wanted))
        except DataError as error:
            return replace(column, conflict=column.conflict or f"Column {column.name!r}: {error}")


def value_type(kind: pa.DataType) -> pa.DataType:
    """Return a type without what says only how its values are stored."""
    kind = types.plain(types.plain_form(kind))
    if pa.types.is_large_string(kind) or pa.types.is_large_binary(kind):
        return pa.string() if types.is_string(kind) else pa.binary()
    if types.is_list(kind):
        return pa.list_(value_type(kind.value_type), getattr(kind, "list_size", -1))
    if pa.types.is_map(kind):
        return pa.map_(value_type(kind.key_type), value_type(kind.item_type))
    return pa.struct([(each.name, value_type(each.type)) for each in kind]) if pa.types.is_struct(kind) else kind


def type_to_read(found: pa.DataType, wanted: pa.DataType) -> pa.DataType:
    """Return the type that values of type `found` are cast to. What has the right values already stays as it is."""
    if value_type(found) == wanted:
        return found
    if pa.types.is_struct(found) and pa.types.is_struct(wanted):
        if missing := [name for name in wanted.names if name not in found.names]:
            raise DataError(f"it has no field {missing[0]!r}.")
        kinds = {each.name: type_to_read(found.field(each.name).type, each.type) for each in wanted}
        return types.with_fields(found, lambda each: each.with_type(kinds.get(each.name, each.type)))
    if types.is_list(found) and types.is_list(wanted):
        inner = found.value_field.with_type(type_to_read(found.value_type, wanted.value_type))
        if pa.types.is_fixed_size_list(found) or pa.types.is_fixed_size_list(wanted):
            return pa.list_(inner, getattr(wanted, "list_size", -1))
        return types.with_fields(found, lambda _: inner)
    if pa.types.is_null(wanted) or widen(found, wanted) is None:
        raise DataError(f"it holds {found}, but the features were made for {wanted}. Convert it to that type.")
    return wanted
