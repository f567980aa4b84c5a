"""`rowfeed tokenize`."""

import argparse
import os

import rowfeed
from rowfeed._cli.job_flags import add_job_flags, job_arguments
from rowfeed._errors import printable
from rowfeed._jobs.tokenize.text import INVALID_UTF8
from rowfeed._jobs.tokenize.writers import SUFFIXES
from rowfeed._text.tokenizer import BACKEND_NAMES

_FOR_BOTH = ("column", "encoding", "backend")
_FOR_TEXT = ("format", "eos", "eos_token", "special_tokens", "lines", "invalid_utf8")
_FOR_CHAT = ("loss", "template", "on_error", "allow_dropped")
_SHOWN_FAILURES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("source", nargs="+", help="Parquet, JSON Lines or text: files, folders, patterns or URLs")
    add("output", help="the folder to write")
    add("--tokenizer", required=True, help="a Hub name, a folder or a tokenizer.json")
    add("--column", help="the column or key that holds the text (default: text, or messages with --chat)")
    add("--keep", action="append", default=[], metavar="A,B", help="input columns to write beside input_ids")
    add("--encoding", help="of JSON Lines and text (default: UTF-8, or what a byte order mark says)")
    add("--backend", choices=BACKEND_NAMES, help="force a library (default: the fastest that gives the right ids)")
    add = parser.add_argument_group("for documents").add_argument
    add("--format", choices=list(SUFFIXES), help="what to write (default: megatron)")
    add("--eos", action=switch, help="add the end token (default: yes)")
    add("--eos-token", metavar="TOKEN", help="the end token, in place of the tokenizer's own")
    add("--special-tokens", action=switch, help="add those that the tokenizer puts around a text (default: yes)")
    add("--lines", action="store_true", default=None, help="in text files, each line is a document, and not each file")
    add("--invalid-utf8", choices=INVALID_UTF8, help="stop (the default), or read bad bytes as U+FFFD")
    add = parser.add_argument_group("for conversations").add_argument
    add("--chat", action="store_true", help="apply a chat template, and write Parquet with input_ids and labels")
    add("--loss", choices=("assistant", "all"), help="which tokens get a label (default: assistant)")
    add("--template", metavar="FILE", help="a Jinja template, in place of the tokenizer's own")
    add("--on-error", choices=("raise", "skip"), help="for a conversation that cannot be used (default: raise)")
    add("--allow-dropped", action="store_true", default=None, help="accept a template that leaves out some of a chat")
    add_job_flags(parser, can_append=True)


def run(options: argparse.Namespace) -> int:
    given = {name: value for name in _FOR_BOTH + _FOR_TEXT + _FOR_CHAT if (value := vars(options)[name]) is not None}
    if options.chat and given.get("format") == "parquet":
        del given["format"]
    for name in _FOR_TEXT if options.chat else _FOR_CHAT:
        if name in given:
            raise ValueError(f"--{name.replace('_', '-')} {'does not go with' if options.chat else 'needs'} --chat.")
    summary = (rowfeed.tokenize_chat if options.chat else rowfeed.tokenize)(
        [_Path(source) for source in options.source],
        options.output,
        options.tokenizer,
        keep=[name for names in options.keep for name in names.split(",")],
        **given,
        **job_arguments(options),
    )
    print(f"{summary}; back end: {printable(str(summary.details.get('backend')))}")
    for error in list(summary.failed.values())[:_SHOWN_FAILURES]:
        print(f"  skipped: {printable(error)}")
    return 0


class _Path(os.PathLike[str]):
    """Says that a string is a path and not a document. Unlike pathlib's, it leaves a URL as it is."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __fspath__(self) -> str:
        return self._text
