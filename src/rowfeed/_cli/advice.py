"""What `rowfeed inspect` advises: on layout, on columns, and on rows that are sorted."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from rowfeed._cli.source_flags import Report
from rowfeed._columns.media import holds_bytes
from rowfeed._errors import DataError
from rowfeed._media.signatures import looks_like_audio, looks_like_image
from rowfeed._order.windows import GROUPS_PER_WINDOW
from rowfeed._parquet import types
from rowfeed._runtime.arguments import counted, size_text
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.selection import Selection
from rowfeed._tables.sortedness import stripes_needed

_LARGE_GROUP_BYTES = 512 << 20
# `reshard`, which is the repair, writes row groups of at least 1,024 small rows.
_SMALL_GROUP_BYTES, _SMALL_GROUP_ROWS, _MANY_GROUPS = 256 << 10, 1000, 32
_ROWS_WORTH_GROUPS = 100_000

_WINDOWS, _LEAST_WINDOW_ROWS = 64, 256
_SAMPLED_FILES = 16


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


def on_media(selection: Selection, columns: Sequence[SourceColumn]) -> Iterator[Report]:
    """Suggest a spec for each column of bytes whose first values are mostly images or audio."""
    for column in filter(holds_bytes, columns):
        files = list[bytes]()
        with suppress(DataError):  # the footers' report is still of use
            tables = selection.read(range(_SAMPLED_FILES), [column])
            files = [file for table in tables for file in table.column(0).to_pylist() if file]
        name = column.name.removesuffix(".bytes") if len(column.path) > 1 else column.name
        for kind, looks_like, spec in (
            ("images", looks_like_image, f"Image({name!r}, 224)"),
            ("audio", looks_like_audio, f"Audio({name!r}, 16_000)"),
        ):
            if 2 * sum(map(looks_like, files)) > len(files):
                text = f"Column {name!r} holds encoded {kind}. For tensors, give a spec such as rowfeed.{spec}."
                yield _advice(kind, text, [name])


def on_order(selection: Selection, columns: Sequence[SourceColumn]) -> Iterator[Report]:
    """Advise on the columns for which a window of a small part of the rows would be read in stripes."""
    window_rows = max(int(selection.edges[-1]) // _WINDOWS, _LEAST_WINDOW_ROWS)
    if names := list(stripes_needed(selection, columns, window_rows)):
        yield _advice(
            "sorted",
            f"Rows are sorted or grouped by {_listed(names)}. shuffle=True mixes them well, but must read thin "
            "slices from all over the data, which is slower. For full speed, shuffle the data once with "
            "`rowfeed reshard --shuffle`.",
            names,
        )


def _advice(kind: str, text: str, columns: Sequence[str] = ()) -> Report:
    return {"kind": kind, "columns": list(columns), "text": text}


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:6])) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
