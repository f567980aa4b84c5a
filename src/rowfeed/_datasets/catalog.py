"""A dataset's columns: matched by name across its files, with Hive partition keys among them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from rowfeed._errors import DataError
from rowfeed._parquet import types
from rowfeed._parquet.index import Index
from rowfeed._parquet.schema import ColumnPath, FileSchema
from rowfeed._parquet.widening import widen
from rowfeed._runtime.arguments import suggestion

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True, eq=False)
class SourceColumn:
    path: ColumnPath
    type: pa.DataType
    nullable: bool
    conflict: str | None = None  # why its files' types do not fit together
    absence: str | None = None  # which file lacks it
    by_file: pa.Array | None = None  # a partition key's value for each file
    narrow_type: pa.DataType | None = None  # before its dictionaries' codes were widened

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def is_struct(self) -> bool:
        return pa.types.is_struct(self.type) and not types.is_spark_vector(self.type)


@dataclass(frozen=True)
class Declaration:
    """A table's columns as its log gives them. That overrules the files and their folders' names."""

    schema: pa.Schema
    partitions: dict[str, pa.Array]  # for each key, its value for each file


class Catalog:
    def __init__(self, index: Index, names: Sequence[str], declaration: Declaration | None = None) -> None:
        columns = _declared(declaration, (), declaration.schema, False) if declaration else _found(index, names)
        self._by_path = {column.path: column for column in columns}
        # A column that is really called "a.b" wins over field b of struct a.
        deepest_first = sorted(self._by_path.values(), key=lambda column: -len(column.path))
        self._by_name = {column.name: column for column in deepest_first}
        self._children: dict[ColumnPath, list[SourceColumn]] = defaultdict(list)
        for path, column in self._by_path.items():
            self._children[path[:-1]].append(column)
        self.top_level = self.children(())

    def children(self, parent: ColumnPath) -> list[SourceColumn]:
        return self._children[parent]

    def leaves(self, column: SourceColumn) -> list[SourceColumn]:
        """The fields of a struct at any depth, or else the column itself."""
        return [leaf for child in self.children(column.path) for leaf in self.leaves(child)] or [column]

    def flattened(self, columns: Sequence[SourceColumn]) -> list[SourceColumn]:
        """The columns, with each struct replaced by its fields."""
        result = []
        for column in columns:
            if column.is_struct:
                result += self.flattened(self.children(column.path))
            elif self._by_name[column.name] is column:
                result.append(column)
        return result

    def at(self, path: ColumnPath) -> SourceColumn:
        """The column at this path, or else the one that the path names."""
        return self._by_path.get(path) or self.find(".".join(path))

    def matching(self, patterns: Sequence[str] | None) -> list[SourceColumn]:
        """The columns that names or glob patterns stand for, or else all, with structs as their fields."""
        flat, result = self.flattened(self.top_level), list[SourceColumn]()
        for pattern in patterns or ():
            # A column that really has this name wins over its reading as a pattern.
            matches = pattern not in self._by_name and [each for each in flat if fnmatchcase(each.name, pattern)]
            result += matches or self.flattened([self.find(pattern)])
        return flat if patterns is None else list(dict.fromkeys(result))

    def find(self, name: str) -> SourceColumn:
        if name in self._by_name:
            return self._by_name[name]
        names = [column.name for column in self.top_level]
        listed = ", ".join(map(repr, names[:12])) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
        raise ValueError(f"There is no column {name!r}.{suggestion(name, self._by_name)} The columns are {listed}.")


def usable(column: SourceColumn, absent_is_null: bool = False) -> SourceColumn:
    problem = column.conflict or (None if absent_is_null else column.absence)
    if problem:
        raise DataError(problem)
    return column


def _found(index: Index, names: Sequence[str]) -> Iterator[SourceColumn]:
    # A file with no rows says nothing about the data, unless all are like that.
    used = np.unique(index.schema[index.rows > 0]).tolist() or range(len(index.schemas))
    schemas = [index.schemas[number] for number in used]
    paths = dict.fromkeys(path for schema in schemas for path in schema.nodes)
    yield from (_match(index, schemas, path) for path in paths)
    for key, by_file in _partitions(names).items():
        # A column in the files wins over a folder's name, which only repeats it.
        if (key,) not in paths:
            yield SourceColumn((key,), by_file.type, by_file.null_count > 0, by_file=by_file)


def _declared(
    declaration: Declaration, parent: ColumnPath, fields: Iterable[pa.Field], nullable: bool
) -> Iterator[SourceColumn]:
    """A file that lacks one of these columns is older than it, and has nulls there."""
    for field in fields:
        path, by_file = (*parent, field.name), None if parent else declaration.partitions.get(field.name)
        has_nulls = nullable or field.nullable if by_file is None else by_file.null_count > 0
        yield SourceColumn(path, field.type, has_nulls, by_file=by_file)
        if pa.types.is_struct(field.type):
            yield from _declared(declaration, path, field.type, has_nulls)


def _match(index: Index, schemas: Sequence[FileSchema], path: ColumnPath) -> SourceColumn:
    name = ".".join(path)
    holders = [schema for schema in schemas if path in schema.nodes]
    kind, witness, conflict, absence = pa.null(), holders[0], None, None
    for schema in holders:
        its_kind = schema.nodes[path].type
        unified = widen(kind, its_kind)
        if path in schema.repeated_names:
            conflict = f"{index.first_file_with(schema)} has two columns named {name!r}. Leave it out of columns=."
        elif unified is None:
            conflict = (
                f"Column {name!r} is {witness.nodes[path].type} in {index.first_file_with(witness)}, but {its_kind} in "
                f"{index.first_file_with(schema)}. Rewrite one of them, or give the Loader the path and other columns=."
            )
        elif unified != kind:
            kind, witness = unified, schema
    for schema in schemas:
        parents = [schema.nodes.get(path[:depth]) for depth in range(1, len(path))]
        if path not in schema.nodes and not any(node and pa.types.is_null(node.type) for node in parents):
            absence = (
                f"Column {name!r} is in {index.first_file_with(holders[0])}, but not in "
                f"{index.first_file_with(schema)}. Leave it out of columns=, or give it fill= or mask= for its nulls."
            )
    nullable = len(holders) < len(schemas) or any(schema.nodes[path].nullable for schema in holders)
    return SourceColumn(path, kind, nullable, conflict, absence)


def _partitions(names: Sequence[str]) -> dict[str, pa.Array]:
    """For each key of folders named key=value, its value for each file."""
    by_key: dict[str, list[str | None]] = defaultdict(lambda: [None] * len(names))
    for number, name in enumerate(names):
        for folder in name.split("/")[:-1]:
            key, equals, value = folder.partition("=")
            if key and equals:
                by_key[unquote(key)][number] = None if value == _HIVE_NULL else unquote(value)
    return {key: _typed(values) for key, values in by_key.items()}


def _typed(values: list[str | None]) -> pa.Array:
    """Integers if all are, as PyArrow and Spark infer them, and otherwise strings."""
    present = {value for value in values if value is not None}
    if not present or not all(re.fullmatch(r"-?[0-9]{1,18}", value) for value in present):
        return pa.array(values, pa.string())
    if len({int(value) for value in present}) < len(present):
        return pa.array(values, pa.string())  # 01 and 1 would become one value
    small = all(abs(int(value)) < 1 << 31 for value in present)
    return pa.array([None if value is None else int(value) for value in values], pa.int32() if small else pa.int64())
