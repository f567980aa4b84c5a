"""Works out what a filter can come to in each row group, without reading a page.

Each part of the filter gets the set of results that it may have: true, false and null. A part that
is not understood may have all three, so doubt only ever costs a read.
"""

import functools
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._arrays import Array
from rowfeed._errors import DataError
from rowfeed._parquet import types
from rowfeed._parquet.bounds import bounds_array, read_bounds
from rowfeed._parquet.schema import ColumnPath
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.files.listed import ListedFiles
from rowfeed._tables.filters.expressions import (
    COMPARISONS,
    Call,
    Node,
    Reference,
    evaluate,
    parse,
    rebuild,
    references,
    with_keys_as_times,
)
from rowfeed._tables.scan import map_reads
from rowfeed._tables.table import ColumnReader, FileTable

_MOST_TRIES = 16
_PLAIN_OPTIONS = {"_type_name", "pattern", "ignore_case", "nan_is_null", "value_set", "null_matching_behavior"}
_MIRRORED = {"less": "greater", "less_equal": "greater_equal", "greater": "less", "greater_equal": "less_equal"}


class Outcomes(NamedTuple):
    """For each row group or file, whether some row in it may have each result."""

    true: Array
    false: Array
    null: Array

    def __invert__(self) -> "Outcomes":
        return Outcomes(self.false, self.true, self.null)

    def __and__(self, other: "Outcomes") -> "Outcomes":
        null = self.null & (other.true | other.null) | other.null & self.true
        return Outcomes(self.true & other.true, self.false | other.false, null)

    @property
    def undecided(self) -> Array:
        return self.true & (self.false | self.null)


class PathPruner:
    """Knows only the partition keys. Its outcomes are for units, such as files or row groups, that lie in `files`."""

    def __init__(self, columns: Mapping[ColumnPath, SourceColumn], files: Array) -> None:
        self._columns, self._files = columns, files
        self._maybe = np.ones(len(files), bool)

    def outcomes(self, tree: Node, expression: pc.Expression) -> Outcomes:
        return self._by_file(tree, expression) if self._is_constant_in_files(tree) else self._of(tree)

    def _of(self, node: Node) -> Outcomes:
        # An error here need not be one for the rows: it may come from a bound that no row has.
        with suppress(pa.ArrowException):
            if self._is_constant_in_files(node) and _is_plain(node) and (expression := rebuild(node)) is not None:
                return self._by_file(node, expression)
            match node:
                case Call("and_kleene", parts):
                    return functools.reduce(Outcomes.__and__, map(self._of, parts))
                case Call("or_kleene", parts):
                    return ~functools.reduce(Outcomes.__and__, (~self._of(part) for part in parts))
                case Call("invert", (inner,)):
                    return ~self._of(inner)
            return self._of_condition(node)
        return self._anything()

    def _of_condition(self, node: Node) -> Outcomes:
        return self._anything()

    def _anything(self) -> Outcomes:
        return Outcomes(self._maybe, self._maybe, self._maybe)

    def _is_constant_in_files(self, node: Node) -> bool:
        return all(path in self._columns and self._columns[path].by_file is not None for path in references(node))

    def _by_file(self, node: Node, expression: pc.Expression) -> Outcomes:
        keys = {path: self._columns[path].by_file for path in references(node)}
        result = evaluate(expression, keys or {("",): pa.nulls(self._files.max(initial=0) + 1)})
        true, null = (marks.to_numpy()[self._files] for marks in (result.fill_null(False), result.is_null()))
        return Outcomes(true, ~true & ~null, null)


def _is_plain(node: Node) -> bool:
    """Whether a part of a filter may rule out files by itself. Saved states depend on which files those are."""
    if not isinstance(node, Call):
        return True
    return node.function != "index_in" and set(node.options) <= _PLAIN_OPTIONS and all(map(_is_plain, node.arguments))


class Pruner(PathPruner):
    """Also knows each row group's statistics."""

    def __init__(self, table: FileTable, columns: Mapping[ColumnPath, SourceColumn], reader: ColumnReader) -> None:
        super().__init__(columns, table.index.file)
        self._table, self._index, self._reader = table, table.index, reader
        self._bounds: dict[ColumnPath, tuple[pa.Array, pa.Array]] = {}

    def outcomes(self, tree: Node, expression: pc.Expression) -> Outcomes:
        if self._is_constant_in_files(tree):
            return self._by_file(tree, expression)
        # Footers are read again for their bounds, so first see which files the partition keys settle.
        undecided = self._of(tree).undecided & (self._index.rows > 0)
        self._read_bounds(np.unique(self._index.file[undecided]).tolist())
        return self._of(tree)

    def _read_bounds(self, files: list[int]) -> None:
        kinds = {column.path: column.type for column in self._columns.values() if column.by_file is None}
        found: dict[ColumnPath, Array] = {}
        read = functools.partial(read_bounds, self._index, kinds=kinds, footer=self._reader.footer)
        results = map_reads(self._table, read, files)
        for file, by_path in zip(files, results, strict=True):
            first = int(np.searchsorted(self._index.file, file))
            for path, bounds in by_path.items():
                if path not in found:
                    found[path] = np.full((len(self._maybe), 2), None)
                found[path][first : first + len(bounds)] = np.array(bounds, object)
        for path, ends in found.items():
            # Statistics that do not fit the column's type are of no use.
            with suppress(pa.ArrowException, OverflowError):
                low, high = (bounds_array(end.tolist(), kinds[path]) for end in ends.T)
                self._bounds[path] = low, high

    def _of_condition(self, node: Node) -> Outcomes:
        match node:
            case Reference(path):
                return self._comparison("equal", self._columns[path], pa.scalar(True))
            case Call("is_valid", (Reference(path),)):
                return self._validity(self._columns[path])
            case Call("is_null", (Reference(path),), options) if not options["nan_is_null"].as_py():
                return ~self._validity(self._columns[path])
            case Call("is_in", (Reference(path),), options):
                return self._membership(self._columns[path], options["value_set"].values)
            case Call(name, (Reference(path), pa.Scalar() as value)) if name in COMPARISONS:
                return self._comparison(name, self._columns[path], value)
            case Call(name, (pa.Scalar() as value, Reference(path))) if name in COMPARISONS:
                return self._comparison(_MIRRORED.get(name, name), self._columns[path], value)
        return self._anything()

    def _validity(self, column: SourceColumn) -> Outcomes:
        nulls = self._table.null_counts(column)
        # Before version 6, PyArrow counted no nulls in a dictionary array.
        return Outcomes(nulls != self._index.rows, (nulls != 0) | pa.types.is_dictionary(column.type), ~self._maybe)

    def _comparison(self, name: str, column: SourceColumn, value: pa.Scalar) -> Outcomes:
        if name == "not_equal":
            return ~self._comparison("equal", column, value)
        if not value.is_valid:
            return self._anything()
        has_values, has_nulls, _ = self._validity(column)
        true = false = self._maybe
        if column.path in self._bounds:
            low, high = self._bounds[column.path]

            def holds(function: str, end: pa.Array, if_unknown: bool) -> Array:
                result = evaluate(getattr(pc, function)(pc.field("end"), pc.scalar(value)), {("end",): end})
                marks: Array = result.fill_null(if_unknown).to_numpy()
                return marks

            if name == "equal":
                true = holds("less_equal", low, True) & holds("greater_equal", high, True)
            else:
                true = holds(name, low, True) | holds(name, high, True)
            # Statistics do not count NaN, for which every comparison is false.
            false = ~(holds(name, low, False) & holds(name, high, False)) | pa.types.is_floating(low.type)
        return Outcomes(true & has_values, false & has_values, has_nulls)

    def _membership(self, column: SourceColumn, values: pa.Array) -> Outcomes:
        kind = types.plain(column.type)
        # Between other types, Arrow's look-up has casts of its own.
        alike = any(family(kind) and family(values.type) for family in (pa.types.is_integer, types.is_text))
        if values.null_count or pa.types.is_floating(kind) or not (alike or kind == values.type):
            return self._anything()
        true = self._validity(column).true
        if column.path in self._bounds:
            low, high = self._bounds[column.path]
            known = low.is_valid().to_numpy(zero_copy_only=False)
            wanted, lows, highs = (
                array.drop_null().cast(low.type).to_numpy(zero_copy_only=False) for array in (values, low, high)
            )
            wanted = np.sort(wanted)
            true[known] &= np.searchsorted(wanted, lows, "left") < np.searchsorted(wanted, highs, "right")
        return Outcomes(true, self._maybe, self._maybe)


def pruned_table(listed: ListedFiles, expression: pc.Expression) -> FileTable | None:
    """Open only the files whose partition keys may match a filter. Return None if that takes all of them."""
    tree, files = parse(expression), listed.candidates
    keys = {key.path: key for key in listed.partition_keys(files).values() if key.path in references(tree)}
    if not keys:
        return None
    try:
        may_match = PathPruner(with_keys_as_times(tree, keys), np.arange(len(files))).outcomes(tree, expression).true
    except (pa.ArrowException, TypeError):
        return None  # the filter is wrong, which `Where` explains
    excluded = [file for file, may in zip(files, may_match.tolist(), strict=True) if not may]
    if not excluded:
        return None
    if may_match.any():
        table = FileTable(listed, excluded=frozenset(excluded))
    else:
        # No row matches, but some file must give the columns.
        for file in excluded[:_MOST_TRIES]:
            with suppress(DataError, ValueError):
                table = FileTable(listed, excluded=frozenset(excluded) - {file})
                break
        else:
            return None
    try:
        columns = [table.catalog.at(path) for path in references(tree)]
    except ValueError:
        return None  # only the excluded files may have the column
    # A column in the files wins over a folder's name, and need not agree with it.
    return table if all(column.by_file is not None for column in columns if column.path in keys) else None
