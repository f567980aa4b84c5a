"""What `rowfeed inspect` advises: on layout, on columns, and on rows that are sorted."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._cli.source_flags import Report, counted
from rowfeed._datasets.catalog import SourceColumn
from rowfeed._datasets.scan import computable, map_reads
from rowfeed._datasets.selection import Selection
from rowfeed._datasets.table import FileTable
from rowfeed._order.windows import GROUPS_PER_WINDOW
from rowfeed._parquet import types
from rowfeed._runtime.arguments import size_text

_LARGE_GROUP_BYTES = 512 << 20
_SMALL_GROUP_BYTES, _SMALL_GROUP_ROWS, _MANY_GROUPS = 256 << 10, 2000, 32
_ROWS_WORTH_GROUPS = 100_000

_LABEL = re.compile(r"(^|[_.])(labels?|targets?|class|y)($|[_.])", re.IGNORECASE)
_SAMPLED_COLUMNS, _SAMPLED_GROUPS, _SAMPLED_ROWS = 32, 16, 1 << 20
_MOST_CLASSES, _WIDEST_CLASS = 1000, 64


def on_layout(report: Report, groups: int) -> Iterator[Report]:
    rows, sizes = report["row_group_rows"], report["row_group_bytes"]
    repair = "Rewrite the data with `rowfeed reshard`."
    if sizes["max"] > _LARGE_GROUP_BYTES:
        yield _advice(
            "large row groups",
            f"Row groups are large, up to {size_text(sizes['max'])}, so a shuffle mixes only slices of a few, and a "
            f"rank must skip to its part of one. {repair}",
        )
    elif groups < GROUPS_PER_WINDOW and report["rows"] >= _ROWS_WORTH_GROUPS:
        yield _advice(
            "few row groups",
            f"There {'is' if groups == 1 else 'are'} only {counted(groups, 'row group')}, so each rank sees much the "
            f"same rows in every epoch, and ranks share the decoding poorly. {repair}",
        )
    if groups >= _MANY_GROUPS and rows["median"] < _SMALL_GROUP_ROWS and sizes["median"] < _SMALL_GROUP_BYTES:
        what = "Files" if groups <= report["files"] else "Row groups"
        yield _advice(
            f"small {what.lower()}",
            f"{what} are small, at a median of {counted(rows['median'], 'row')}, and each has a fixed cost. {repair}",
        )


def on_columns(entries: Sequence[Report], columns: Sequence[SourceColumn]) -> Iterator[Report]:
    for entry in entries:
        if entry["problem"]:
            yield _advice("needs a spec", entry["problem"], [entry["name"]])
    dtypes = (types.number_dtype(column.type) for column in columns)
    if names := [
        entry["name"]
        for entry, dtype in zip(entries, dtypes, strict=True)
        if entry["nulls"] and dtype is not None and dtype.kind != "f" and not entry["problem"]
    ]:
        text = f"Integer and bool columns have nulls: {_listed(names)}. Give fill= or mask=, or nulls='mask'."
        yield _advice("nulls", text, names)
    by_reason: dict[str, list[str]] = {}
    for entry in entries:
        for reason in entry["reasons"]:
            if reason.endswith((" compression", " encoding")):
                by_reason.setdefault(reason, []).append(entry["name"])
    for reason, names in by_reason.items():
        text = f"{reason} takes the slower decoder: {_listed(names)}. Rewrite the data with `rowfeed reshard`."
        yield _advice("slow decoder", text, names)


def on_order(selection: Selection, columns: Sequence[SourceColumn]) -> Iterator[Report]:
    """Advise on sorted rows, from a sample of the columns that may hold classes, those named like labels first."""
    table, groups = selection.table, np.flatnonzero(selection.group_rows)
    if not len(groups):
        return
    groups = groups[np.linspace(0, len(groups) - 1, min(len(groups), _SAMPLED_GROUPS)).astype(int)]
    candidates = [column for column in columns if _may_hold_classes(table, column)]
    candidates = sorted(candidates, key=lambda column: not _LABEL.search(column.name))[:_SAMPLED_COLUMNS]

    def check(number: int) -> bool:
        column = candidates[number]
        return _is_sorted(_sample(selection, column, groups.tolist()), is_label=bool(_LABEL.search(column.name)))

    verdicts = map_reads(table, check, range(len(candidates)))
    if names := [column.name for column, is_sorted in zip(candidates, verdicts, strict=True) if is_sorted]:
        yield _advice(
            "sorted",
            f"Rows are sorted or grouped by {_listed(names)}. shuffle=True mixes only a window of rows at a time, so "
            "if the data is larger than that, batches are skewed. Shuffle it once with `rowfeed reshard --shuffle`.",
            names,
        )


def _may_hold_classes(table: FileTable, column: SourceColumn) -> bool:
    kind = types.plain(column.type)
    if types.is_string(kind):
        return table.extent(column).bytes <= _WIDEST_CLASS * table.rows
    is_label = pa.types.is_floating(kind) and _LABEL.search(column.name)
    return bool(is_label or pa.types.is_integer(kind) or pa.types.is_boolean(kind))


def _sample(selection: Selection, column: SourceColumn, groups: Sequence[int]) -> pa.ChunkedArray:
    """Return the first rows of these row groups, without nulls."""
    samples = [range(*selection.edges[group : group + 2])[: _SAMPLED_ROWS // len(groups)] for group in groups]
    tables = (table for rows in samples for table in selection.read(rows, [column]))
    return pa.chunked_array([computable(table.column(0)).drop_null() for table in tables])


def _is_sorted(values: pa.ChunkedArray, is_label: bool) -> bool:
    counts = values.value_counts().field("counts").to_numpy()
    # How often neighbours would differ in a random order. With only a few, no order is a surprise.
    expected = len(values) - float(np.square(counts, dtype=float).sum()) / max(len(values), 1)
    if expected < 20:
        return False
    before, after = values[:-1], values[1:]
    if is_label and any(pc.all(order(before, after)).as_py() for order in (pc.less_equal, pc.greater_equal)):
        return True
    changes = int(pc.sum(pc.not_equal(before, after)).as_py())
    return (is_label or len(counts) <= _MOST_CLASSES) and changes < expected / 10


def _advice(kind: str, text: str, columns: Sequence[str] = ()) -> Report:
    return {"kind": kind, "columns": list(columns), "text": text}


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:6])) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
