"""`rowfeed inspect`: what a dataset holds, and what a loader would make of it."""

import argparse
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from rowfeed._arrays import Array
from rowfeed._cli import advice
from rowfeed._cli.source_flags import Report, add_source_flags, aligned, open_source, show
from rowfeed._columns.resolve import BatchOptions
from rowfeed._engine.table_source import TableSource
from rowfeed._parquet import codecs
from rowfeed._parquet.index import Index
from rowfeed._parquet.leaves import DirectLeaves
from rowfeed._runtime.arguments import counted, size_text
from rowfeed._tables.catalog import SourceColumn, usable
from rowfeed._tables.dataset import selection_of
from rowfeed._tables.selection import Selection
from rowfeed._tables.table import FileTable

_LONGEST_TYPE = 32

add_arguments = add_source_flags


def run(options: argparse.Namespace) -> int:
    dataset, names = open_source(options)
    selection = selection_of(dataset)
    table, index = selection.table, selection.table.index
    columns = [usable(table.catalog.find(name), absent_is_null=True) for name in names]
    filled = index.rows > 0
    sizes, used_codecs = np.zeros(len(filled), np.int64), set[int]()
    entries = []
    for column in columns:
        chunks = _leaf_chunks(index, column, filled)
        sizes += chunks["raw_size"].sum(axis=1)
        used_codecs.update(np.unique(chunks["codec"][chunks["size"] > 0]).tolist())
        entries.append(_column_entry(table, column, filled) | {"bytes": int(chunks["size"].sum())})
    report = {
        "rows": len(dataset),
        "deleted_rows": table.rows - len(dataset),
        "files": len(index.files),
        "bytes": sum(file.size for file in index.files),
        "compression": [_codec_name(codec) for codec in sorted(used_codecs)],
        "row_groups": len(index.rows),
        "row_group_rows": _spread(index.rows[filled]),
        "row_group_bytes": _spread(sizes[filled]),
        "columns": entries,
    }
    _read_first_row(selection, columns)
    report["advice"] = [
        *advice.on_layout(report, int(filled.sum())),
        *advice.on_columns(entries, columns),
        *advice.on_media(selection, columns),
        *advice.on_order(selection, columns),
    ]
    show(report, options, _lines)
    return 0


def _leaf_chunks(index: Index, column: SourceColumn, filled: Array) -> Array:
    """Return a column's [groups, leaves] chunks, which are zero where a row group has no rows or lacks the leaf."""
    leaves = [len(schema.nodes[column.path].leaves) for schema in index.schemas if column.path in schema.nodes]
    first = index.chunks(column.path)
    chunks = np.zeros((len(filled), max([1, *leaves])), first.dtype)
    chunks[filled, 0] = first[filled]
    for group in np.flatnonzero(filled).tolist() if chunks.shape[1] > 1 else ():
        found = index.chunks_in(group, column.path)
        chunks[group, : len(found)] = found
    return chunks


def _column_entry(table: FileTable, column: SourceColumn, filled: Array) -> Report:
    nulls = table.null_counts(column)[filled]
    entry = {
        "name": column.name,
        "type": str(column.type),
        "partition_key": column.by_file is not None,
        "nulls": None if np.any(nulls < 0) else int(nulls.sum()),
        "tensors": {},
        "decoder": None,
        "reasons": [],
        "problem": column.absence,
    }
    if column.absence:
        return entry
    try:
        source = TableSource(Selection(table, table.index.rows), [column.name], BatchOptions())
    except ValueError as error:
        return entry | {"problem": str(error)}
    decoder, reasons = _decoder(source.leaves, filled) if column.by_file is None else ("partition", [])
    return entry | {
        "tensors": {name: str(key) for name, key in source.program.draft.keys.items()},
        "decoder": decoder,
        "reasons": reasons,
    }


def _decoder(leaves: DirectLeaves, filled: Array) -> tuple[str, list[str]]:
    refused = np.flatnonzero(filled & ~leaves.possible[:, 0]).tolist()
    reasons = sorted({leaves.refusal(group, 0) for group in refused})
    if not refused:
        return "direct", reasons
    return ("pyarrow" if len(refused) == filled.sum() else "mixed"), reasons


def _codec_name(codec: int) -> str:
    if codec == codecs.UNCOMPRESSED:
        return "none"
    return codecs.NAMES[codec] if 0 < codec < len(codecs.NAMES) else "unknown"


def _spread(values: Array) -> dict[str, int]:
    ends = np.percentile(values, [0, 50, 100], method="lower").tolist() if len(values) else [0, 0, 0]
    return dict(zip(("min", "median", "max"), ends, strict=True))


def _read_first_row(selection: Selection, columns: Sequence[SourceColumn]) -> None:
    """Raise if a file has a sound footer, but no sound pages. Integers are the cheapest columns to try."""
    if integers := [column for column in columns if pa.types.is_integer(column.type)]:
        next(selection.read(range(1), integers[:1]), None)


def _lines(report: Report) -> Iterator[str]:
    deleted = f" (and {report['deleted_rows']:,} deleted)" if report["deleted_rows"] else ""
    yield (
        f"{counted(report['rows'], 'row')}{deleted} in {counted(report['files'], 'file')}, "
        f"{size_text(report['bytes'])}, compression: {', '.join(report['compression']) or 'none'}"
    )
    rows, sizes = report["row_group_rows"], report["row_group_bytes"]
    spread = "" if rows["min"] == rows["max"] else f" at the median ({rows['min']:,} to {rows['max']:,})"
    yield (
        f"{counted(report['row_groups'], 'row group')} of {counted(rows['median'], 'row')}{spread}, "
        f"up to {size_text(sizes['max'])} uncompressed"
    )
    yield ""
    yield from aligned([("column", "type", "nulls", "size", "becomes", "decoder"), *map(_cells, report["columns"])])
    if report["advice"]:
        yield from ("", "Advice:")
        yield from (f"- {entry['text']}" for entry in report["advice"])


def _cells(entry: Report) -> tuple[str, ...]:
    tensors = [text if key == entry["name"] else f"{key}: {text}" for key, text in entry["tensors"].items()]
    reasons = f" ({'; '.join(entry['reasons'])})" if entry["reasons"] else ""
    # JSON has a nested type in full.
    kind = entry["type"].replace("element: ", "").replace("item: ", "")
    kind = kind if len(kind) <= _LONGEST_TYPE else f"{kind[: _LONGEST_TYPE - 3]}..."
    return (
        entry["name"],
        kind,
        "?" if entry["nulls"] is None else f"{entry['nulls']:,}",
        size_text(entry["bytes"]),
        " + ".join(tensors).replace(entry["type"], kind) or "see advice",
        (entry["decoder"] or "") + reasons.replace(f", {entry['type']},", ""),
    )
