"""Picks the command, and turns its errors and warnings into single lines."""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import rowfeed
from rowfeed._errors import Error, printable

# Each is a module beside this one, with `add_arguments(parser)` and `run(options)`.
_COMMANDS = {
    "inspect": "show a dataset's columns, tensors, row groups and decoders",
    "bench": "stream a dataset, and say which stage limits the speed",
    "preprocess": "run the datasets of a YAML file, in parallel and resumably",
    "tokenize": "turn text into token files",
    "reshard": "rewrite data as Parquet that loads fast, shuffled if asked",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no error
    parser = _Parser(prog="rowfeed", description=rowfeed.__doc__)
    parser.add_argument("--version", action="version", version=f"rowfeed {rowfeed.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in arguments[:1]:
            module = importlib.import_module(f"rowfeed._cli.{name}")
            module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            status = int(module.run(options))
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError, ValueError, TypeError, ImportError) as error:
        _say("error", error)
        # Notes hold the traceback of a user's own code.
        for note in getattr(error, "__notes__", ()):
            print(*map(printable, note.splitlines()), sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return 130
    return status


def _say(kind: str, message: object) -> None:
    print(f"rowfeed: {kind}: {printable(' '.join(str(message).splitlines()))}", file=sys.stderr)
