"""`rowfeed reshard`."""

import argparse

from rowfeed._cli.job_flags import add_job_flags, job_arguments
from rowfeed._errors import printable
from rowfeed._formats.csv_dialect import QUOTINGS
from rowfeed._jobs.parquet_parts import COMPRESSIONS
from rowfeed._jobs.reshard.arguments import reshard
from rowfeed._jobs.reshard.inputs import FORMATS

_PASSED_ON = (
    *("shuffle", "seed", "group_by", "unique", "memory", "columns", "file_rows", "row_group_rows", "compression"),
    *("format", "encoding", "delimiter", "quoting", "decimal", "header", "skip_rows", "names"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="+", help="Parquet, CSV or JSON Lines: files, folders or patterns")
    parser.add_argument("output", help="the folder to write")
    parser.add_argument("--shuffle", action="store_true", help="put all rows in a random order")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the shuffle (default: 0)")
    parser.add_argument("--group-by", type=_names, metavar="A,B", help="put the rows of each key together")
    parser.add_argument("--unique", type=_names, metavar="A,B", help="keep only the first row of each key")
    parser.add_argument("--memory", default="1GiB", metavar="SIZE", help="for rows in memory (default: 1GiB)")
    parser.add_argument("--columns", type=_names, metavar="A,B", help="those to write (default: all)")
    parser.add_argument("--file-rows", type=int, metavar="N", help="rows in a file")
    parser.add_argument("--row-group-rows", type=int, metavar="N", help="rows in a row group")
    parser.add_argument("--compression", choices=COMPRESSIONS, default="snappy")
    text = parser.add_argument_group("reading CSV and JSON Lines")
    text.add_argument("--format", choices=FORMATS, help="where the files' names do not say")
    text.add_argument("--type", type=_typed, action="append", default=[], metavar="NAME=TYPE", help="as price=float32")
    text.add_argument("--encoding", help="default: UTF-8, or what a byte order mark says")
    text.add_argument("--delimiter", type=lambda text: text.replace(r"\t", "\t"), help="default: found from the rows")
    text.add_argument("--quoting", choices=QUOTINGS, help="of a quote within a cell (default: found from the rows)")
    text.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether the first row has the names")
    text.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, '.' or ','")
    text.add_argument("--skip-rows", type=int, default=0, metavar="N", help="lines above the header")
    text.add_argument("--names", type=_names, metavar="A,B", help="the columns of a file with no header")
    add_job_flags(parser)


def run(options: argparse.Namespace) -> int:
    passed_on = {name: getattr(options, name) for name in _PASSED_ON}
    summary = reshard(options.source, options.output, types=dict(options.type), **passed_on, **job_arguments(options))
    print(printable(f"{summary.output}: {summary}"))
    return 0


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _typed(text: str) -> tuple[str, str]:
    name, _, kind = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME=TYPE, such as price=float32, not {text!r}")
    return name, kind
