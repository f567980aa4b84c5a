"""Identifies a job's input files, so that a later run can tell old, changed and new ones apart.

A file is known by the end of its path, its size and its content. So the data may move, and the
folder that holds all inputs may become a higher one as more arrive.
"""

import copy
import hashlib
import os
import posixpath
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import compress, groupby
from typing import TYPE_CHECKING

import numpy as np

from rowfeed._errors import DataError
from rowfeed._jobs.fingerprints import file_digest, stamp_of, whole_digests
from rowfeed._jobs.folder_files import write_file
from rowfeed._jobs.job import InputFiles, Job
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import Store, StoredFile, read_file
from rowfeed._tables.files.job_output import Record

if TYPE_CHECKING:
    from rowfeed._tables.selection import Selection

# Less input than this is read again by every run. Its list then needs no stamps, and is the same for every copy.
_LEAST_STAMPED_BYTES = 16 << 20
_SHARE_BYTES = 1 << 30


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


def describe_files(inputs: InputFiles, scratch: tuple[Store, str], places: Sequence[int] | None = None) -> Record:
    """Return the JSON that identifies the files at these places in the input, or else all."""
    places = range(len(inputs.files)) if places is None else places
    files = [inputs.files[place] for place in places]
    has_stamps = sum(file.size for file in files) >= _LEAST_STAMPED_BYTES
    stamps, names = [stamp_of(file) if has_stamps else "" for file in files], _names(inputs.files)
    entries = [
        {
            "name": names[at],
            "size": file.size,
            "digest": digest,
            "stamp": stamp,
            "rows": inputs.rows and inputs.rows[at],
        }
        for at, file, digest, stamp in zip(places, files, _shared_digests(files, *scratch), stamps, strict=True)
    ]
    return {"files": entries}


def _shared_digests(files: Sequence[StoredFile], store: Store, scratch: str) -> list[str]:
    """Digest a large input in shares, and leave each for the other workers and for a run after a kill."""
    ends = np.cumsum([file.size for file in files]) // _SHARE_BYTES
    shares = [[files[at] for at in run] for _, run in groupby(range(len(files)), ends.__getitem__)]
    if len(shares) < 2 or not all(file.version for file in files):
        return whole_digests(files)
    digests: dict[StoredFile, str] = {}
    # Workers that start together then begin in different places.
    for share in random.Random().sample(shares, len(shares)):
        name = hashlib.sha256(ascii([(file.path, stamp_of(file)) for file in share]).encode()).hexdigest()[:32]
        path, found = posixpath.join(scratch, f"{name}.digests"), list[str]()
        with suppress(FileNotFoundError, DataError):  # another worker may have finished the job, and removed it
            if left := store.find(path):
                found = read_file(left).decode().split()
        if len(found) != len(share):
            found = whole_digests(share)
            with suppress(FileNotFoundError):
                write_file(store, path, " ".join(found).encode())
        digests.update(zip(share, found, strict=True))
    return [digests[file] for file in files]


def first_rewritten(record: Record, files: Sequence[StoredFile]) -> StoredFile | None:
    """Return a file whose content is not the one that the record has at its place."""
    if "blocks" in record:
        return None  # it has only samples, as the job's own record does
    pairs = list(zip(record["files"], files, strict=False))
    return next((file for (_, file), is_same in zip(pairs, _compared(record, pairs), strict=True) if not is_same), None)


def _compared(record: Record, pairs: Sequence[tuple[Record, StoredFile]]) -> list[bool]:
    """Say whether each file has the content that its entry describes. One that has the same stamp is not read."""
    stamped = [bool(entry.get("stamp")) and entry["stamp"] == stamp_of(file) for entry, file in pairs]
    unsure = list(dict.fromkeys(file for (_, file), is_same in zip(pairs, stamped, strict=True) if not is_same))
    if "blocks" in record:
        found = list(ordered_map(lambda file: file_digest(file, record["blocks"]), unsure))
    else:
        found = whole_digests(unsure)
    digests = dict(zip(unsure, found, strict=True))
    return [
        is_same or (file.size, digests[file]) == (entry["size"], entry["digest"])
        for (entry, file), is_same in zip(pairs, stamped, strict=True)
    ]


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
        entries = record["files"]
        alike = [(number, place) for number, entry in enumerate(entries) for place in self._candidates(entry["name"])]
        equal = set(compress(alike, _compared(record, [(entries[number], files[place]) for number, place in alike])))
        found: dict[int, None] = {}
        for number, entry in enumerate(entries):
            named = [place for place in self._candidates(entry["name"]) if place not in found]
            same = [place for place in named if (number, place) in equal]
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
