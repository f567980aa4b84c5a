"""Keeps `isin` with a long list from taking the list's time for every few rows.

PyArrow builds its look-up table anew for each evaluation. So each one gets only the listed values whose hashes occur
in its rows, and PyArrow still decides which rows match.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._arrays import numbers_in
from rowfeed._parquet.schema import ColumnPath
from rowfeed._tables.filters.expressions import Call, Node, evaluate, rebuild, references
from rowfeed._tables.scan import computable
from rowfeed._tables.value_hashes import can_hash, hash_values

Columns = Mapping[ColumnPath, pa.Array | pa.ChunkedArray]

_LONG = 2048


class ShortenedFilter:
    """A filter, with an index of each long list in it. `no_rows` gives the types of its columns."""

    def __init__(self, tree: Node, expression: pc.Expression, no_rows: Columns) -> None:
        self._expression = expression
        has_long_sets = any(_long_sets(tree)) and rebuild(tree) is not None
        self._tree = _indexed(tree, no_rows) if has_long_sets else None

    def evaluate(self, columns: Columns) -> pa.ChunkedArray:
        return evaluate(self._expression if self._tree is None else rebuild(_shortened(self._tree, columns)), columns)


class _SetIndex:
    """A list's values, sorted by the hashes that they have in the type that they are compared with."""

    def __init__(self, values: pa.Array, kind: pa.DataType) -> None:
        self._nulls = pa.nulls(min(values.null_count, 1), values.type)
        values = values.drop_null().unique()
        hashes = hash_values(values.cast(kind, safe=False))
        order = np.argsort(hashes)
        self._values, self._hashes = values.take(order), hashes[order]

    def candidates(self, array: pa.Array) -> pa.Array:
        """Return the listed values that may be in this array."""
        hashes = np.unique(hash_values(array))
        starts = np.searchsorted(self._hashes, hashes, "left")
        counts = np.searchsorted(self._hashes, hashes, "right") - starts
        places = numbers_in(starts, counts)
        return pa.concat_arrays([self._values.take(places), self._nulls])


def _long_sets(node: Node) -> Iterator[Call]:
    if isinstance(node, Call):
        if _is_long_set(node):
            yield node
        for argument in node.arguments:
            yield from _long_sets(argument)


def _is_long_set(call: Call) -> bool:
    return call.function == "is_in" and len(call.options["value_set"].values) > _LONG and bool(references(call))


def _tested_values(call: Call, columns: Columns) -> pa.Array:
    values = evaluate(rebuild(call.arguments[0]), columns)
    return computable(values if values.num_chunks else pa.nulls(0, values.type))


def _indexed(node: Node, no_rows: Columns) -> Node:
    if not isinstance(node, Call):
        return node
    if not _is_long_set(node):
        return replace(node, arguments=tuple(_indexed(argument, no_rows) for argument in node.arguments))
    kind = _tested_values(node, no_rows).type
    try:
        index = _SetIndex(computable(node.options["value_set"].values), kind) if can_hash(kind) else None
    except pa.ArrowException:
        return node  # PyArrow compares the two types in some other way
    return replace(node, options={**node.options, "index": index}) if index else node


def _shortened(node: Node, columns: Columns) -> Node:
    if not isinstance(node, Call):
        return node
    if "index" not in node.options:
        return replace(node, arguments=tuple(_shortened(argument, columns) for argument in node.arguments))
    options = dict(node.options)
    values = options.pop("index").candidates(_tested_values(node, columns))
    return replace(node, options={**options, "value_set": pa.ListArray.from_arrays([0, len(values)], values)[0]})
