"""Reads JSON Lines files as one table."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._errors import DataError
from rowfeed._formats.blocks import TextBlock, read_blocks
from rowfeed._formats.json_lines import parse_records, parse_with_arrow, place_of_record
from rowfeed._formats.options import TextOptions
from rowfeed._formats.values import Misfit, to_array
from rowfeed._parquet import types
from rowfeed._parquet.widening import common_schema
from rowfeed._storage.files import StoredFile

_EXACT_IN_A_FLOAT = 1 << 53


class JsonTables:
    """Call `survey` to its end, which finds the columns and their types, and then `schema` and `read`."""

    def __init__(self, files: Sequence[StoredFile], options: TextOptions, block_bytes: int) -> None:
        self._files, self._options, self._block_bytes = files, options, block_bytes
        self._schema = pa.schema([])
        self.names: list[str] = []

    def survey(self) -> Iterator[pa.Table]:
        given, named = pa.schema(self._options.types.items()), dict[str, None]()
        for block in self._blocks():
            table = _parse(block, given, infer_others=True)
            found = pa.schema((f.name, f.type if f.name in given.names else _as_written(f.type)) for f in table.schema)
            try:
                self._schema = common_schema([self._schema, found])
            except DataError as error:
                raise DataError(f"{block.place()} or below: {error}") from None
            # The columns with given types come first, whether the file has them or not.
            for first in parse_records(replace(block, data=block.data.lstrip().partition(b"\n")[0]))[:1]:
                named |= dict.fromkeys(first)
            named |= {
                name: None for name in found.names if name not in given.names or table[name].null_count < len(table)
            }
            yield table
        self.names = list(named)

    def schema(self, names: Sequence[str] | None) -> pa.Schema:
        return pa.schema(self._schema.field(name) for name in names or self.names)

    def read(self, schema: pa.Schema) -> Iterator[pa.Table]:
        inferred = [f.name for f in schema if f.type == pa.float64() and f.name not in self._options.types]
        for block in self._blocks():
            table = _parse(block, schema, infer_others=False)
            for name in inferred:
                if (pc.max(pc.abs(table[name])).as_py() or 0) >= _EXACT_IN_A_FLOAT:
                    _refuse_rounding(block, name)
            yield table

    def _blocks(self) -> Iterator[TextBlock]:
        for file in self._files:
            yield from (b for b in read_blocks(file, self._options.encoding, self._block_bytes) if b.data.strip())


def _parse(block: TextBlock, schema: pa.Schema, *, infer_others: bool) -> pa.Table:
    if (table := parse_with_arrow(block, schema, infer_others=infer_others)) is not None:
        return table
    # pandas writes NaN for a missing value of any type. A null float is NaN again in a batch.
    records = parse_records(block, nan_is_null=True)
    kinds = {field.name: field.type for field in schema}
    columns = {}
    for name in dict.fromkeys(chain(kinds, *(records if infer_others else ()))):
        values, kind = [record.get(name) for record in records], kinds.get(name)
        if kind in (pa.string(), pa.large_string()):
            values = [
                value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False) for value in values
            ]
        try:
            columns[name] = to_array(values, kind)
        except Misfit as misfit:
            earlier = next((value for value in values[: misfit.row] if value is not None), None)
            clash = (
                f"does not go with {earlier!r:.40} above it" if kind is None and earlier is not None else "does not fit"
            )
            raise DataError(
                f"{place_of_record(block, misfit.row)} has {values[misfit.row]!r:.40} in {name!r}, which {clash} "
                f"({misfit}). Repair it, or give the column's type, such as types={{{name!r}: 'string'}} (--type)."
            ) from None
    return pa.table(columns)


def _refuse_rounding(block: TextBlock, name: str) -> None:
    for row, record in enumerate(parse_records(block)):
        value = record.get(name)
        if isinstance(value, int) and abs(value) > _EXACT_IN_A_FLOAT:
            raise DataError(
                f"{place_of_record(block, row)}: column {name!r} would be float64, which rounds {value}. "
                f"Give its type, such as types={{{name!r}: 'uint64'}} (--type)."
            )


def _as_written(kind: pa.DataType) -> pa.DataType:
    """Return the type with strings in place of timestamps, which PyArrow infers for strings that look like dates."""
    if pa.types.is_struct(kind):
        return pa.struct((field.name, _as_written(field.type)) for field in kind)
    if types.is_list(kind):
        return pa.list_(_as_written(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind
