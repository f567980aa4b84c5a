"""`rowfeed tokenize`."""

import argparse
import os

from rowfeed._cli.job_flags import add_job_flags, job_arguments
from rowfeed._errors import printable
from rowfeed._jobs.tokenize.job import INVALID_UTF8, tokenize
from rowfeed._jobs.tokenize.writers import SUFFIXES
from rowfeed._text.tokenizer import BACKEND_NAMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", nargs="+", help="Parquet, JSON Lines or text: files, folders, patterns or URLs")
    add("output", help="the folder to write")
    add("--tokenizer", required=True, help="a Hub name, a folder or a tokenizer.json")
    add("--column", default="text", help="the column or key that holds the text (default: text)")
    add("--format", choices=list(SUFFIXES), default="megatron", help="what to write (default: megatron)")
    add("--keep", action="append", default=[], metavar="A,B", help="input columns to write beside input_ids")
    add("--eos", action=argparse.BooleanOptionalAction, default=True, help="add the end token (default: yes)")
    add("--eos-token", metavar="TOKEN", help="the end token, in place of the tokenizer's own")
    add("--lines", action="store_true", help="in text files, each line is a document, and not each file")
    add("--encoding", help="of JSON Lines and text (default: UTF-8, or what a byte order mark says)")
    add("--invalid-utf8", choices=INVALID_UTF8, default="error", help="stop, or read bad bytes as U+FFFD")
    add("--backend", choices=BACKEND_NAMES, help="force a library (default: the fastest that gives the right ids)")
    add_job_flags(parser)


def run(options: argparse.Namespace) -> int:
    same = ("column", "format", "eos", "eos_token", "lines", "encoding", "invalid_utf8", "backend")
    summary = tokenize(
        [_Path(source) for source in options.source],
        options.output,
        options.tokenizer,
        keep=[name for names in options.keep for name in names.split(",")],
        **{name: getattr(options, name) for name in same},
        **job_arguments(options),
    )
    print(f"{summary}; back end: {printable(str(summary.details.get('backend')))}")
    return 0


class _Path(os.PathLike[str]):
    """Says that a string is a path and not a document. Unlike pathlib's, it leaves a URL as it is."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __fspath__(self) -> str:
        return self._text
