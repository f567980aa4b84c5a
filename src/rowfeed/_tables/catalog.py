"""A dataset's columns: matched by name across its files, with Hive partition keys among them."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import pyarrow as pa

from rowfeed._errors import DataError, warn
from rowfeed._parquet import types
from rowfeed._parquet.index import Index
from rowfeed._parquet.labels import LabelNames
from rowfeed._parquet.schema import ColumnPath
from rowfeed._parquet.widening import is_widening
from rowfeed._runtime.arguments import suggestion
from rowfeed._runtime.caching import cached_property
from rowfeed._tables.matching import Matcher, with_wide_codes

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


@dataclass(frozen=True, eq=False)
class SourceColumn:
    """A top-level column, a struct's field or a partition key, over all files."""

    path: ColumnPath
    type: pa.DataType
    nullable: bool
    conflict: str | None = None  # why its files' types do not fit together
    absence: str | None = None  # which file lacks it
    by_file: pa.Array | None = None  # a partition key's value for each file
    is_index: bool = False  # pandas saved a frame's index in it, so it is no feature
    is_stray_index: bool = False  # pandas saved it in only some files, so it is read only by name
    label_names: LabelNames = dataclasses.field(default_factory=dict)  # its own, and those of its fields
    narrow_type: pa.DataType | None = None  # before its dictionaries' codes were widened
    # One field of a list of structs is a list too. It has the `path` of that whole column.
    whole: "SourceColumn | None" = None
    field_path: ColumnPath = ()

    @property
    def name(self) -> str:
        return ".".join(self.path + self.field_path)

    @property
    def is_struct(self) -> bool:
        return pa.types.is_struct(self.type) and not types.is_spark_vector(self.type)


class Catalog:
    """Finds columns by name.

    Args:
        index: The files.
        keys: The partition keys.
        declared: A table's schema as its log gives it, which overrules the files' own.
        left_out: Columns that the user has put aside, which are read only by name.
    """

    def __init__(
        self, index: Index, keys: Mapping[str, SourceColumn], declared: pa.Schema | None, left_out: Collection[str]
    ) -> None:
        self.is_declared = declared is not None
        columns = _found(index, keys) if declared is None else _declared(index, keys, (), declared, False)
        self._left_out = left_out
        self._list(columns)

    def changed(self, change: Callable[[SourceColumn], SourceColumn]) -> "Catalog":
        """Return a catalog of what `change` makes of each column and of each field of a struct."""
        other = Catalog.__new__(Catalog)
        other.is_declared, other._left_out = self.is_declared, self._left_out
        other._list(map(change, self._by_path.values()))
        return other

    def _list(self, columns: Iterable[SourceColumn]) -> None:
        self._by_path = {column.path: column for column in columns}
        # A column that is really called "a.b" wins over field b of struct a.
        deepest_first = sorted(self._by_path.values(), key=lambda column: -len(column.path))
        self._by_name = {column.name: column for column in deepest_first}
        self._children: dict[ColumnPath, list[SourceColumn]] = defaultdict(list)
        for path, column in self._by_path.items():
            if not (column.is_stray_index or (len(path) == 1 and path[0] in self._left_out)):
                self._children[path[:-1]].append(column)
        self.top_level = self.children(())
        # What a user sees as the columns. A copy of the rows also keeps an index that has no name.
        self.visible = [each for each in self.top_level if not _UNNAMED_INDEX.fullmatch(each.name)] or self.top_level

    def children(self, parent: ColumnPath) -> list[SourceColumn]:
        return self._children[parent]

    def leaves(self, column: SourceColumn) -> list[SourceColumn]:
        """Return the fields of a struct at any depth, or else the column itself."""
        return [leaf for child in self.children(column.path) for leaf in self.leaves(child)] or [column]

    def flattened(self, columns: Sequence[SourceColumn]) -> list[SourceColumn]:
        """Return the columns, with each struct replaced by its fields."""
        result = []
        for column in columns:
            if column.is_struct:
                result += self.flattened(self.children(column.path))
            elif column.whole or self._by_name[column.name] is column:
                result.append(column)
        return result

    def at(self, path: ColumnPath) -> SourceColumn:
        """Return the column at this path, or else the one that the path names."""
        return self._by_path.get(path) or self.find(".".join(path))

    def matching(self, patterns: Sequence[str] | None, in_lists: bool = False) -> list[SourceColumn]:
        """Return the columns that names or glob patterns stand for, or else all, with structs as their fields."""
        flat, result = self.flattened(self.visible), list[SourceColumn]()
        for pattern in patterns or ():
            # A column that really has this name wins over its reading as a pattern.
            matches = pattern not in self._by_name and [each for each in flat if fnmatchcase(each.name, pattern)]
            result += matches or self.flattened([self.find(pattern, in_lists)])
        return flat if patterns is None else list(dict.fromkeys(result))

    @cached_property
    def list_fields(self) -> dict[str, SourceColumn]:
        """The fields of all lists of structs, by name."""
        lists = [column for column in self._by_name.values() if types.is_list(column.type)]
        return {field.name: field for column in lists for field in _fields_of(column, column.type.value_type, ())}

    def find(self, name: str, in_lists: bool = False) -> SourceColumn:
        """Return a column or a struct's field, or with `in_lists` also a field of a list of structs."""
        if name in self._by_name:
            return self._by_name[name]
        if in_lists and name in self.list_fields:
            return self.list_fields[name]
        known = [*self._by_name, *(self.list_fields if in_lists else ())]
        names = [column.name for column in self.visible]
        listed = ", ".join(map(repr, names[:12])) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
        raise ValueError(f"There is no column {name!r}.{suggestion(name, known)} The columns are {listed}.")


def usable(column: SourceColumn, absent_is_null: bool = False) -> SourceColumn:
    """Return a column that is about to be read, or raise the `DataError` that says why it cannot be."""
    problem = column.conflict or (None if absent_is_null else column.absence)
    if problem:
        raise DataError(problem)
    return column


def _fields_of(whole: SourceColumn, kind: pa.DataType, path: ColumnPath) -> Iterator[SourceColumn]:
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _fields_of(whole, field.type, (*path, field.name))
    elif path:
        labels = {key: names for key, names in whole.label_names.items() if key == whole.path + path}
        yield replace(whole, type=pa.large_list(kind), label_names=labels, whole=whole, field_path=path)


def _found(index: Index, keys: Mapping[str, SourceColumn]) -> Iterator[SourceColumn]:
    matcher, found = Matcher(index), dict[ColumnPath, SourceColumn]()
    for path in dict.fromkeys(path for schema in matcher.schemas for path in schema.nodes):
        parent, holders = found.get(path[:-1]), matcher.holders(path)
        if len(path) > 1 and not (parent and (parent.conflict or pa.types.is_struct(parent.type))):
            continue  # a field of a struct that was only a writer's guess
        kind, conflict = matcher.common_type(path)
        nullable = len(holders) < len(matcher.schemas) or any(schema.nodes[path].nullable for schema in holders)
        labels, label_conflict = matcher.label_names(path)
        column = SourceColumn(
            path, kind, nullable, conflict or label_conflict, matcher.absence(path), label_names=labels
        )
        if len(index.rows) > 1 and (wider := with_wide_codes(kind)) != kind:
            column = replace(column, type=wider, narrow_type=kind)
        in_index = [column.name in schema.pandas_indexes for schema in holders]
        if _UNNAMED_INDEX.fullmatch(column.name):
            column = replace(column, is_index=True, is_stray_index=bool(column.absence or conflict))
        elif any(in_index):
            column = replace(column, is_index=True, is_stray_index=bool(column.absence) and all(in_index))
            if column.is_stray_index:
                warn(f"pandas saved the index {column.name!r} in only some files, so it is read only if it is named.")
        found[path] = column
    yield from found.values()
    # A column in the files wins over a folder's name, which only repeats it.
    yield from (key for key in keys.values() if key.path not in found)


def _declared(
    index: Index, keys: Mapping[str, SourceColumn], parent: ColumnPath, fields: Iterable[pa.Field], nullable: bool
) -> Iterator[SourceColumn]:
    """Yield a log's columns. A file that lacks one is older than it, and has nulls there."""
    for field in fields:
        if not parent and field.name in keys:
            yield keys[field.name]
            continue
        path, conflict = (*parent, field.name), None
        for schema in index.schemas:
            if path in schema.nodes and not is_widening(schema.nodes[path].type, field.type):
                conflict = (
                    f"Column {'.'.join(path)!r} is {field.type} in the table's log, but {schema.nodes[path].type} in "
                    f"{index.first_file_with(schema)}, and that change of type is no widening. Rewrite the table, or "
                    "leave the column out of columns=."
                )
        yield SourceColumn(path, field.type, nullable or field.nullable, conflict)
        if pa.types.is_struct(field.type):
            yield from _declared(index, keys, path, field.type, nullable or field.nullable)
