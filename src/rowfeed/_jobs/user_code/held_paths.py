"""Finds the files that the strings in a job's code and values name.

Python reports each file that it opens, but not those that PyArrow, Polars, safetensors or another compiled
library opens. The job still has to tell such a library the path, and mostly holds that path, or its parts.
"""

import glob
import itertools
import os
import re
from collections.abc import Collection, Iterable, Sequence

from rowfeed._jobs.user_code.reads import Places, is_within

# In a folder that the code names, only these count. Logs and notes beside them may change.
_READ_NATIVELY = (
    *(".parquet", ".arrow", ".feather", ".orc", ".h5", ".hdf5", ".mdb", ".tfrecord"),
    *(".safetensors", ".onnx", ".gguf", ".pt", ".pb", ".bin", ".model", ".faiss", "tokenizer.json"),
    *(".png", ".jpg", ".jpeg", ".wav", ".flac", ".mp3", ".mp4"),
)
_DATA = (*_READ_NATIVELY, ".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_SETTINGS, _MOST_SETTINGS_BYTES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg"), 16 << 10
_FIELD = re.compile(r"\{[^{}/]*\}|%[0-9]*[ds]")  # of a format string
_NO_INPUTS = (".log", ".out", ".err", ".lock", ".py", ".ipynb")
_MOST_FILES = 1000  # of one folder or pattern
_MOST_FOLDERS, _MOST_PARTS = 32, 256


def held_paths(strings: Collection[str], places: Places, inputs: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the files that these strings name, and patterns for the data in the folders that they name."""
    texts = [*strings, *(quoted for text in strings for quoted in re.findall(r"'([^'\n]+)'", text))]  # as in SQL
    paths = [os.path.expanduser(text.removeprefix("file://")) for text in texts if text and text.isprintable()]
    paths += _joined(paths, places)
    files, patterns = list[str](), list[str]()
    for path in dict.fromkeys(map(os.path.normpath, paths)):
        if os.path.isfile(path):
            files.append(path)
        elif os.path.isdir(path):
            if not _holds_the_job(path, [*places.outputs, *inputs]):
                below = os.path.join(glob.escape(path), "**", "*")
                data = data_files(below, _READ_NATIVELY)
                files += data
                patterns += [below + end for end in _READ_NATIVELY if any(name.endswith(end) for name in data)]
        elif "*" in path and path.endswith(_DATA):
            if data := data_files(path):
                files += data
                patterns.append(path)
        elif _FIELD.search(path):
            files += data_files(_FIELD.sub("*", path)) if path.endswith(_DATA) else []
        elif os.sep in path[1:] or path.endswith(("-", "_")):  # the start of an f-string
            files += data_files(f"{glob.escape(path)}*") if not os.path.splitext(path)[1] else []
    return list(filter(_may_be_input, files)), patterns


def data_files(pattern: str, endings: tuple[str, ...] = _DATA) -> list[str]:
    """Return the data files that match a pattern, or none if it matches too many files to follow."""
    paths = list(itertools.islice(glob.iglob(pattern, recursive=True), _MOST_FILES + 1))
    return [path for path in paths if path.endswith(endings)] if len(paths) <= _MOST_FILES else []


def named_in_settings(path: str) -> list[str]:
    """Return the data files that a small file of settings names."""
    if not path.endswith(_SETTINGS) or not os.path.isfile(path) or os.path.getsize(path) > _MOST_SETTINGS_BYTES:
        return []
    with open(path, errors="replace") as file:
        words = [word for word in re.findall(r"[\w./-]+", file.read()) if word.endswith(_DATA)]
    return [each for word in words for each in (word, os.path.join(os.path.dirname(path), word))]


def _joined(paths: Sequence[str], places: Places) -> list[str]:
    """Return what `ROOT / "sets" / "test.parquet"` and the like could come to."""
    parts = [part for path in paths[:_MOST_PARTS] if (part := path.strip("./"))]
    folders = [path for path in paths if path != os.sep and os.path.isdir(path)]
    folders += [folder for folder, stand_in in places.folders.items() if stand_in == "<code>"]
    found = list[str]()
    for _ in range(2):
        joined = (os.path.join(folder, part) for folder in folders[:_MOST_FOLDERS] for part in parts)
        found += (possible := [path for path in joined if os.path.isdir(os.path.dirname(path))])
        folders = [path for path in possible if os.path.isdir(path)]
    return found


def _holds_the_job(folder: str, paths: Iterable[str]) -> bool:
    """Such a folder is the root of a project, in which most files have nothing to do with the job."""
    return any(is_within(path, os.path.abspath(folder)) for path in (os.getcwd(), *paths))


def _may_be_input(path: str) -> bool:
    """An empty file is a marker, and a name with no ending is mostly a word that only happens to name a file."""
    return os.path.splitext(path)[1] not in ("", *_NO_INPUTS) and os.path.isfile(path) and os.path.getsize(path) > 0
