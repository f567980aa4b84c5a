"""Reads JSON Lines files as one table."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain

import pyarrow as pa

from rowfeed._errors import DataError
from rowfeed._formats.blocks import TextBlock, read_blocks
from rowfeed._formats.json_lines import EXACT_FRACTIONS, NAN_AS_NULL, parse_records, place_of_record
from rowfeed._formats.options import TextOptions
from rowfeed._formats.values import Misfit, to_array
from rowfeed._parquet.types import types_in
from rowfeed._parquet.widening import common_schema
from rowfeed._storage.files import StoredFile


class JsonTables:
    """Call `survey` to its end, which finds the columns and their types, and then `schema` and `read`."""

    is_read_anew = False

    def __init__(self, files: Sequence[StoredFile], options: TextOptions, block_bytes: int) -> None:
        self._files, self._options, self._block_bytes = files, options, block_bytes
        self._schema = pa.schema([])
        self.names: list[str] = []

    def survey(self) -> Iterator[pa.Table]:
        for block in self._blocks():
            table = self._parse(block, None)
            try:
                self._schema = common_schema([self._schema, table.schema])
            except DataError as error:
                raise DataError(
                    f"{block.place()} or below: {error} For JSON text, give it 'string' (--type)."
                ) from None
            yield table
        self.names = self._schema.names

    def schema(self, names: Sequence[str] | None) -> pa.Schema:
        return pa.schema(self._schema.field(name) for name in names or self.names)

    def read(self, schema: pa.Schema) -> Iterator[pa.Table]:
        return (self._parse(block, schema) for block in self._blocks())

    def _blocks(self) -> Iterator[TextBlock]:
        for file in self._files:
            yield from (b for b in read_blocks(file, self._options.encoding, self._block_bytes) if b.data.strip())

    def _parse(self, block: TextBlock, schema: pa.Schema | None) -> pa.Table:
        records, columns = parse_records(block, decoder=NAN_AS_NULL), {}
        for name in dict.fromkeys(chain.from_iterable(records)) if schema is None else schema.names:
            given = self._options.types.get(name)
            wants_digits = given is not None and any(map(pa.types.is_decimal, types_in(given)))
            rows = parse_records(block, decoder=EXACT_FRACTIONS) if wants_digits else records
            values = [row.get(name) for row in rows]
            if given in (pa.string(), pa.large_string()):
                values = [v if isinstance(v, str | None) else json.dumps(v, ensure_ascii=False) for v in values]
            elif given == pa.float64():  # whoever gives this type accepts that it rounds integers
                values = [float(value) if type(value) is int else value for value in values]
            try:
                columns[name] = to_array(values, given if schema is None else schema.field(name).type)
            except Misfit as misfit:
                raise DataError(
                    f"{place_of_record(block, misfit.row)} has {values[misfit.row]!r:.60} in {name!r}, which does not "
                    f"fit the column ({misfit}). Repair it, or give the column's type, such as "
                    f"types={{{name!r}: 'string'}} (--type)."
                ) from None
        return pa.table(columns)
