"""Collects the strings and datasets that a job's code and values hold, since those may lead to files."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType
from typing import Any

from rowfeed._jobs.user_code.functions import strings_in
from rowfeed._jobs.user_code.ownership import kind_of
from rowfeed._storage.files import StoredFile

_MOST_STRINGS, _LONGEST = 10_000, 4096
_TESTS, _READS = {"exists", "is_file", "isfile"}, ("open", "read", "load")
_WRITES = {"touch", "write", "write_text", "write_bytes", "w", "wb", "a", "x"}
_FILE_NAME = re.compile(r"[\w./-]*\w\.[a-z]+")
_PATH = re.compile(r"\w[/.]\w")


class Label(str):
    """The name of a variable, class or package. It is digested as any string is, but never taken for a path."""


class Held:
    def __init__(self) -> None:
        self.strings: dict[str, None] = {}
        self.files = defaultdict[str, list[StoredFile]](list)  # of rowfeed's datasets, by the part that holds them
        self.optional: dict[str, None] = {}  # paths that a function reads only if they exist
        self.is_in_long_list = False  # such as a vocabulary, in which a plain word is not taken for a path

    def add_strings(self, values: Sequence[Any]) -> None:
        if self.is_in_long_list and len(self.strings) >= _MOST_STRINGS:
            return
        for text in itertools.islice(values, _MOST_STRINGS):
            if type(text) is str and len(text) <= _LONGEST and (not self.is_in_long_list or _PATH.search(text)):
                self.strings[text] = None

    def add_function(self, function: FunctionType, variables: Sequence[Any]) -> None:
        """Note the strings in a function's code. It uses these global or closed-over variables."""
        strings = [text for text in strings_in(function.__code__) if text != function.__doc__]
        self.strings |= dict.fromkeys(text for text in strings if len(text) <= _LONGEST)
        # Python does not report a test that a file exists. A function that also writes is testing for its own marker.
        words = {*function.__code__.co_names, *strings}
        if words & _TESTS and words.isdisjoint(_WRITES) and any(word.startswith(_READS) for word in words):
            paths = strings + [str(each) for each in variables if isinstance(each, str | PurePath)]
            self.optional |= dict.fromkeys(path for path in paths if _FILE_NAME.fullmatch(path))

    def add_source(self, part: str, value: Any) -> bool:
        """Note the files behind an object that reads from some, and return whether there are any."""
        kind = kind_of(type(value))
        if kind in ("rowfeed.Selection", "rowfeed.StoredFile"):
            self.files[part] += [value] if isinstance(value, StoredFile) else value.table.index.files
            return True
        if kind in _PATHS_OF:
            with suppress(Exception):  # it may be closed, or belong to another thread
                self.add_strings(paths := [str(path) for path in _PATHS_OF[kind](value) if path])
                return bool(paths)
        return False


_PATHS_OF: dict[str, Callable[[Any], list[Any]]] = {
    **dict.fromkeys(
        ("_io.TextIOWrapper", "_io.BufferedReader", "_io.FileIO"), lambda file: [file.name] if file.readable() else []
    ),
    "numpy.memmap": lambda array: [array.filename],
    "sqlite3.Connection": lambda database: [row[2] for row in database.execute("PRAGMA database_list")],
    "polars.LazyFrame": lambda frame: ", ".join(re.findall(r"SCAN \[(.*)\]", frame.explain())).split(", "),
}
