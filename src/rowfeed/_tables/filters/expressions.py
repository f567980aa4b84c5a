"""Looks inside `pyarrow.compute` expressions, and evaluates them.

PyArrow does not show an expression's tree, and its `str` leaves parts out. Its pickled form has it
all: an Arrow file whose schema's metadata lists the nodes in prefix order, and whose one row holds
the literals and options. The tree serves to find columns, to prune and to name the filter. Which
rows match is always decided by PyArrow, from the expression itself.
"""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._parquet.flatbuffers import FlatTable
from rowfeed._parquet.schema import ColumnPath
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.files.partitions import as_times
from rowfeed._tables.scan import computable

COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
CONNECTIVES = {"and_kleene": "&", "or_kleene": "|"}
_CALENDAR = {"year", "quarter", "month", "day", "day_of_week", "day_of_year", "iso_week", "iso_year", "hour"}


@dataclass(frozen=True)
class Reference:
    path: ColumnPath


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple["Node", ...]
    options: Mapping[str, Any]  # of Arrow scalars


Node: TypeAlias = Reference | Call | pa.Scalar


def parse(expression: pc.Expression) -> Node:
    try:
        _, (serialized,) = expression.__reduce__()
    except pa.ArrowException as error:
        raise ValueError(f"where={expression} cannot be used: {error}. Refer to each column by its name.") from None
    batch = pa.ipc.open_file(serialized).get_batch(0)
    entries = _metadata_entries(batch.schema.serialize().to_pybytes())
    # The arguments and options of each call that has begun but not ended, below a place for the root.
    calls: list[tuple[list[Node], dict[str, Any]]] = [([], {})]
    for kind, value in entries:
        arguments, options = calls[-1]
        if kind == "literal":
            arguments.append(batch.column(int(value))[0])
        elif kind == "field_ref":
            arguments.append(Reference((value,)))
        elif kind == "nested_field_ref":
            arguments.append(Reference(tuple(next(entries)[1] for _ in range(int(value)))))
        elif kind == "options":
            options.update(batch.column(int(value))[0].items())
        elif kind == "call":
            calls.append(([], {}))
        else:
            calls.pop()
            calls[-1][0].append(Call(value, tuple(_unchained(value, arguments)), options))
    return calls[0][0][0]


def _unchained(function: str, arguments: list[Node]) -> Iterator[Node]:
    """Make one call of a chain of `|` or of `&`, so that its length is no depth of recursion."""
    for argument in arguments:
        if function in CONNECTIVES and isinstance(argument, Call) and argument.function == function:
            yield from argument.arguments
        else:
            yield argument


def _metadata_entries(message: bytes) -> Iterator[tuple[str, str]]:
    """Yield the metadata of a serialized schema. `Schema.metadata` is a dict, and so loses repeated keys."""
    for entry in FlatTable.schema_in(message).tables(2):
        yield entry.string(0), entry.string(1)


def references(node: Node) -> list[ColumnPath]:
    if isinstance(node, Call):
        return list(dict.fromkeys(path for argument in node.arguments for path in references(argument)))
    return [node.path] if isinstance(node, Reference) else []


def compare_unsigned(node: Node, unsigned: Collection[ColumnPath]) -> Node:
    """Make uint64 of the integers that these uint64 columns are compared with.

    Arrow would cast the column to int64, which half of its values do not fit.
    """
    if not isinstance(node, Call):
        return node
    arguments = [compare_unsigned(argument, unsigned) for argument in node.arguments]
    if node.function in COMPARISONS and any(
        isinstance(each, Reference) and each.path in unsigned for each in arguments
    ):
        for place, each in enumerate(arguments):
            if isinstance(each, pa.Int64Scalar) and (each.as_py() or 0) >= 0:
                arguments[place] = each.cast(pa.uint64())
    return replace(node, arguments=tuple(arguments))


def with_keys_as_times(tree: Node, columns: Mapping[ColumnPath, SourceColumn]) -> dict[ColumnPath, SourceColumn]:
    """Return the columns, where a partition key such as day=2024-01-01 holds dates if the filter uses it as one."""
    result = dict(columns)
    for path in set(_used_as_times(tree)) & set(columns):
        if columns[path].by_file is not None and (times := as_times(columns[path].by_file)) is not None:
            result[path] = replace(columns[path], type=times.type, by_file=times)
    return result


def _used_as_times(node: Node) -> Iterator[ColumnPath]:
    if not isinstance(node, Call):
        return
    kinds = [each.type for each in node.arguments if isinstance(each, pa.Scalar)]
    kinds += [node.options["value_set"].values.type] if "value_set" in node.options else []
    has_time = node.function in _CALENDAR or any(
        pa.types.is_date(kind) or pa.types.is_timestamp(kind) for kind in kinds
    )
    for argument in node.arguments:
        yield from [argument.path] if has_time and isinstance(argument, Reference) else _used_as_times(argument)


def text(node: Node) -> str:
    """Return a filter's name in states. No version of PyArrow changes it, nor the order of a set's values."""
    if isinstance(node, Reference):
        return ".".join(node.path)
    if not isinstance(node, Call):
        return _literal_text(node)
    parts = [text(argument) for argument in node.arguments]
    if symbol := (COMPARISONS | CONNECTIVES).get(node.function):
        return f"({f' {symbol} '.join(parts)})"
    if "value_set" in node.options:
        values = node.options["value_set"].values
        has_times = pa.types.is_temporal(values.type)
        texts = map(_literal_text, values) if has_times else map(ascii, values.to_pylist())
        parts.append(f"[{', '.join(sorted(texts))}]")
    if "pattern" in node.options:
        parts.append(_literal_text(node.options["pattern"]).removeprefix("b"))
    return f"{node.function}({', '.join(parts)})"


def _literal_text(value: pa.Scalar) -> str:
    if value.is_valid and pa.types.is_temporal(value.type):
        return f"{value.type}({value.value})"
    return ascii(value.as_py())


def rebuild(node: Node) -> pc.Expression | None:
    """Return a part of an expression as an expression, unless PyArrow offers no way to make it."""
    if isinstance(node, Reference):
        return pc.field(node.path)
    if not isinstance(node, Call):
        return pc.scalar(node)
    arguments = [rebuild(argument) for argument in node.arguments]
    if not arguments or any(argument is None for argument in arguments) or not hasattr(pc, node.function):
        return None
    if node.function in CONNECTIVES:
        return functools.reduce(getattr(pc, node.function), arguments)
    try:
        options = _function_options(node)
        if node.function == "cast":
            return pc.Expression.cast(*arguments, options=options)
        return getattr(pc, node.function)(*arguments, **({"options": options} if options else {}))
    except (TypeError, ValueError):
        return None


def _function_options(call: Call) -> pc.FunctionOptions | None:
    if not call.options:
        return None
    # Serialized options are an Arrow file of one struct, with the same fields as in a serialized expression.
    fields = pa.StructArray.from_arrays([pa.repeat(value, 1) for value in call.options.values()], list(call.options))
    table, file = pa.table({"": fields}), pa.BufferOutputStream()
    with pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)
    return pc.FunctionOptions.deserialize(file.getvalue())


def evaluate(expression: pc.Expression, columns: Mapping[ColumnPath, pa.Array | pa.ChunkedArray]) -> pa.ChunkedArray:
    """Return the expression's value for each row, computed on this thread."""
    from pyarrow import acero  # slow to import

    steps = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(pa.table(_nested(columns)))),
        acero.Declaration("project", acero.ProjectNodeOptions([expression], ["value"])),
    ]
    return acero.Declaration.from_sequence(steps).to_table(use_threads=False).column(0)


def _nested(columns: Mapping[ColumnPath, pa.Array | pa.ChunkedArray]) -> dict[str, pa.Array]:
    """Return top-level columns, with structs made of just the fields that are given."""
    result = {}
    for name in dict.fromkeys(path[0] for path in columns):
        inner = {path[1:]: array for path, array in columns.items() if path[0] == name}
        if () in inner:
            result[name] = computable(inner[()])
        else:
            fields = _nested(inner)
            result[name] = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return result
