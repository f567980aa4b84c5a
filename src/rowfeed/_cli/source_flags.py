"""What the commands that look at a dataset share: their flags, and how they print."""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rowfeed._cli.job_flags import json_object
from rowfeed._errors import printable
from rowfeed._parquet import int96
from rowfeed._tables.dataset import ParquetDataset, selection_of

Report = dict[str, Any]


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a Parquet file, folder, glob pattern or URL")
    parser.add_argument("--columns", type=lambda text: text.split(","), metavar="A,B", help="names or glob patterns")
    parser.add_argument("--storage-options", type=json_object, metavar="JSON", help="settings of an object store")
    parser.add_argument("--int96-unit", choices=int96.UNITS, default="ns", help="of Spark's times (default: ns)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def open_source(options: argparse.Namespace) -> tuple[ParquetDataset, list[str]]:
    """Return the dataset, and the names of the chosen columns."""
    dataset = ParquetDataset(options.paths, storage_options=options.storage_options, int96_unit=options.int96_unit)
    return dataset, [column.name for column in selection_of(dataset).table.catalog.matching(options.columns)]


def show(report: Report, options: argparse.Namespace, lines: Callable[[Report], Iterable[str]]) -> None:
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        print(*map(printable, lines(report)), sep="\n")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table. One long cell does not widen its whole column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(len(cell) for cell in column if len(cell) <= 60) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
