"""JSON Lines files as one table."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from rowfeed._errors import DataError, printable
from rowfeed._jobs.reshard.text_blocks import Block, read_blocks
from rowfeed._jobs.reshard.text_options import TextOptions
from rowfeed._jobs.schemas import common_schema
from rowfeed._parquet import types
from rowfeed._storage.files import StoredFile

_NOT_AN_OBJECT = re.compile(rb"\n[ \t\r]*[^{\s]")
_STRING_OR_NAN = re.compile(rb'("(?:[^"\\\n]++|\\.)*+")|\bNaN\b')
_EXACT_IN_A_FLOAT = 1 << 53


class JsonTables:
    def __init__(self, files: Sequence[StoredFile], options: TextOptions, block_bytes: int) -> None:
        self._files, self._options, self._block_bytes = files, options, block_bytes
        self._schema = pa.schema([])
        self.names: list[str] = []

    def survey(self) -> Iterator[pa.Table]:
        given, named = pa.schema(self._options.types.items()), dict[str, None]()
        for block in self._blocks():
            table = _parse(block, given, "infer")
            found = pa.schema((f.name, f.type if f.name in given.names else _as_written(f.type)) for f in table.schema)
            try:
                self._schema = common_schema([self._schema, found])
            except DataError as error:
                raise DataError(f"{block.place()} or below: {error}") from None
            # PyArrow puts the columns with given types first, whether the file has them or not.
            named |= dict.fromkeys(json.JSONDecoder().raw_decode(block.data.lstrip().partition(b"\n")[0].decode())[0])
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
            table = _parse(block, schema, "ignore")
            for name in inferred:
                if (pc.max(pc.abs(table[name])).as_py() or 0) >= _EXACT_IN_A_FLOAT:
                    _refuse_rounding(block, name)
            yield table

    def _blocks(self) -> Iterator[Block]:
        for file in self._files:
            yield from (b for b in read_blocks(file, self._options.encoding, self._block_bytes) if b.data.strip())


def _parse(block: Block, schema: pa.Schema, others: str) -> pa.Table:
    if _NOT_AN_OBJECT.search(b"\n" + block.data):
        raise _fault(block, "")
    try:
        return pyarrow.json.read_json(
            pa.BufferReader(block.data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block.data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
        )
    except pa.ArrowException as error:
        # Python and pandas write NaN, which JSON lacks. A null float is NaN again in a batch.
        without_nan = _STRING_OR_NAN.sub(lambda found: found[1] or b"null", block.data)
        if without_nan != block.data:
            return _parse(replace(block, data=without_nan), schema, others)
        raise _fault(block, str(error)) from None


def _lines(block: Block) -> Iterator[tuple[str, bytes]]:
    for number, line in enumerate(block.data.splitlines(), block.line):
        if line.strip():
            yield f"{block.file}, line {number}", line


def _fault(block: Block, complaint: str) -> DataError:
    """PyArrow counts objects and not lines, so find the line."""
    places = []
    for place, line in _lines(block):
        places.append(place)
        try:
            value, problem = json.loads(line, parse_constant=_refuse_constant), "is not an object"
        except (ValueError, RecursionError) as error:
            value, problem = None, f"is not valid JSON ({getattr(error, 'msg', error)})"
        if not isinstance(value, dict):
            return DataError(f"{place} {problem}. JSON Lines has one whole object, {{...}}, on each line.")
    row = re.search(r" in row (\d+)$", complaint)
    place = places[int(row[1])] if row and int(row[1]) < len(places) else f"{block.place()} or below"
    return DataError(f"{place}: {printable(complaint[: row.start()] if row else complaint)}. Repair or remove it.")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it has no {name}")


def _refuse_rounding(block: Block, name: str) -> None:
    for place, line in _lines(block):
        value = json.loads(line).get(name)
        if isinstance(value, int) and abs(value) > _EXACT_IN_A_FLOAT:
            raise DataError(
                f"{place}: column {name!r} would be float64, which rounds {value}. "
                f"Give its type, such as types={{{name!r}: 'uint64'}} (--type)."
            )


def _as_written(kind: pa.DataType) -> pa.DataType:
    """PyArrow takes strings that look like dates for timestamps, but JSON says that they are strings."""
    if pa.types.is_struct(kind):
        return pa.struct((field.name, _as_written(field.type)) for field in kind)
    if types.is_list(kind):
        return pa.list_(_as_written(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind
