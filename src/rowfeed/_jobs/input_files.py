"""Identifies a job's input files, so that a later run can tell old, changed and new ones apart.

A file is known by the end of its path, its size and a sample of its content. So the data may move, and the
folder that holds all inputs may become a higher one as more arrive.
"""

import copy
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rowfeed._datasets.job_output import Record
from rowfeed._jobs.fingerprints import file_digest
from rowfeed._jobs.job import InputFiles, Job
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import StoredFile

if TYPE_CHECKING:
    from rowfeed._datasets.selection import Selection

# Every append reads all old files' samples again, so each sample is small.
_BLOCKS_IN_ALL, _MOST_BLOCKS_A_FILE = 1024, 64


def selection_files(selection: "Selection", job_for: Callable[["Selection"], Job]) -> InputFiles:
    """Describe a dataset's files. `job_for` makes the job for a selection that has the rows of only some."""
    index = selection.table.index

    def job_for_files(files: Sequence[StoredFile]) -> Job:
        wanted = set(files)
        is_wanted = np.array([file in wanted for file in index.files])
        narrowed = copy.copy(selection)
        narrowed.group_rows = np.where(is_wanted[index.file], selection.group_rows, 0)
        return job_for(narrowed)

    rows = np.bincount(index.file, selection.group_rows, len(index.files)).astype(np.int64)
    return InputFiles(index.files, job_for_files, rows.tolist())


def describe_files(inputs: InputFiles, places: Sequence[int] | None = None) -> Record:
    """Return the JSON that identifies the files at these places in the input, or else all."""
    places = range(len(inputs.files)) if places is None else places
    files = [inputs.files[place] for place in places]
    blocks = max(1, min(_BLOCKS_IN_ALL // max(len(files), 1), _MOST_BLOCKS_A_FILE))
    digests = ordered_map(lambda file: file_digest(file, blocks), files)
    names = _names(inputs.files)
    entries = [
        {"name": names[place], "size": file.size, "digest": digest, "rows": inputs.rows[place] if inputs.rows else None}
        for place, file, digest in zip(places, files, digests, strict=True)
    ]
    return {"blocks": blocks, "files": entries}


class FileMatcher:
    """Finds the files that records list among a job's input. Each file is found at most once."""

    def __init__(self, inputs: InputFiles) -> None:
        self._inputs = inputs
        self._taken: set[int] = set()
        self._by_ending = defaultdict[str, list[int]](list)
        # The shortest path first, so that a.parquet is not taken for sub/a.parquet.
        for place, file in sorted(enumerate(inputs.files), key=lambda each: each[1].path.count("/")):
            for ending in _endings(file.path):
                self._by_ending[ending].append(place)

    def match(self, record: Record) -> list[int] | str:
        """Return the places of a record's files, or say which one is missing or has changed."""
        files, rows = self._inputs.files, self._inputs.rows
        alike = {place for entry in record["files"] for place in self._candidates(entry["name"])}
        digests = dict(zip(alike, ordered_map(lambda at: file_digest(files[at], record["blocks"]), alike), strict=True))
        found: dict[int, None] = {}
        for entry in record["files"]:
            named = [place for place in self._candidates(entry["name"]) if place not in found]
            same = [place for place in named if (files[place].size, digests[place]) == (entry["size"], entry["digest"])]
            if not same:
                return f"{entry['name']} {'has changed' if named else 'is missing'}"
            if rows and entry.get("rows") not in (None, rows[same[0]]):
                return f"{entry['name']} gave {entry['rows']} rows, and now gives {rows[same[0]]}"
            found[same[0]] = None
        self._taken.update(found)
        return list(found)

    def new(self) -> list[int]:
        """Return the places of the files that no record has listed."""
        return [place for place in range(len(self._inputs.files)) if place not in self._taken]

    def _candidates(self, name: str) -> list[int]:
        return [place for place in self._by_ending.get(name, ()) if place not in self._taken]


def _names(files: Sequence[StoredFile]) -> list[str]:
    """Name files by their paths below the folder that holds all, but with the partitions that they share."""
    paths = [file.path.split("/") for file in files]
    shared = list(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071
    while shared and "=" in shared[-1]:
        shared.pop()
    return ["/".join(path[len(shared) :]) for path in paths]


def _endings(path: str) -> Iterator[str]:
    names = path.split("/")
    return ("/".join(names[start:]) for start in range(len(names)))
