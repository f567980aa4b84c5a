"""Describes the files, listings and variables that a job's code has read, and tells whether they have changed."""

import glob
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rowfeed._errors import DataError
from rowfeed._jobs.fingerprints import stamp_of, whole_digests
from rowfeed._jobs.user_code.functions import short_digest
from rowfeed._storage.files import StoredFile
from rowfeed._storage.local import LocalStore

FILE, LISTING, VARIABLE = "file", "listing", "variable"
DECLARED = "declared"  # the files of an entry of `depends_on`, or of a dataset that the code holds
WRITTEN = "written"  # a file or listing that the job changes itself, so that reading it does not count
ABSENT = "absent"
LEAST_STAMPED_BYTES = 16 << 10  # less is read again, which costs about as much as asking for its stamp


class Read(NamedTuple):
    """One thing outside the job's code and inputs, as the job found it."""

    kind: str
    name: str  # a path may be relative, or start with a stand-in for the script's folder or the user's home
    path: str = ""  # absolute; for a listing, a glob pattern
    digest: str = ""  # empty if it is not known. A slash parts two that are both right
    stamp: str = ""


class Places(NamedTuple):
    """Where a job lies on this machine."""

    folders: Mapping[str, str]  # the script's folder and the user's home, each with its stand-in
    outputs: Sequence[str]

    def name_of(self, path: str) -> str:
        """Return a name for a path that also holds where the project is copied to."""
        folder = next((each for each in self.folders if is_within(path, each)), None)
        return self.folders[folder] + path[len(folder) :] if folder else path

    def path_of(self, name: str) -> str:
        first, _, rest = name.partition(os.sep)
        folder = next((each for each in self.folders if self.folders[each] == first), None)
        return os.path.join(folder, rest) if folder else os.path.abspath(name)

    def is_output(self, path: str) -> bool:
        return any(is_within(path, output) for output in self.outputs)

    def listing_digest(self, pattern: str) -> str:
        """Digest the names that match a pattern, less those that running a job adds."""
        paths = (path.rstrip(os.sep) for path in glob.iglob(pattern, recursive=True))
        names = sorted(os.path.basename(path) for path in paths if not self.is_output(path))
        names = [name for name in names if name != "__pycache__"]
        return short_digest(repr(names)) if names else ABSENT


def changed_reads(reads: Sequence[Read], places: Places) -> list[str]:
    """Name the files, listings and variables that this process would find different."""
    return list(dict.fromkeys(label for read in reads if (label := _change(read, places))))


def merged(reads: Iterable[Read]) -> list[Read]:
    """Join what several tasks have read, in an order that does not depend on which worker read what."""
    # A file that was written again with the same content keeps one of its stamps.
    unique = {read._replace(stamp="") if read.digest else read: read for read in sorted(reads)}.values()
    written = {read.path for read in unique if read.kind == WRITTEN}
    return sorted(read for read in unique if read.kind == WRITTEN or read.path not in written)


def with_digest(read: Read) -> Read:
    """Add a file's digest if it has none yet, and the file is still as it was when it was read."""
    file = local_file(read.path) if read.kind == FILE and not read.digest else None
    if file is None or stamp_of(file) != read.stamp:
        return read
    try:
        stamp = read.stamp if file.size >= LEAST_STAMPED_BYTES else ""
        return read._replace(digest=whole_digests([file])[0], stamp=stamp)
    except (OSError, DataError):  # it may not be read, or has changed just now
        return read


def variable_digest(name: str, value: str | None) -> str:
    """A value may be a password, so each guess at it is made slow."""
    if value is None:
        return ABSENT
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(value), b"rowfeed " + os.fsencode(name), 50_000).hex()[:16]


def local_file(path: str) -> StoredFile | None:
    try:
        return LocalStore().find(path)
    except (OSError, ValueError):  # not allowed, too long, or no path at all
        return None


def is_within(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _change(read: Read, places: Places) -> str | None:
    # What moved with the project is looked for in its new place, and anything else where it was.
    paths = places.path_of(read.name), read.path
    if read.kind == VARIABLE:
        is_same = variable_digest(read.name, os.environ.get(read.name)) in read.digest.split("/")
        return None if is_same else f"the variable {read.name}"
    if read.kind == LISTING:
        digest = next((each for each in map(places.listing_digest, paths) if each != ABSENT), ABSENT)
        return None if digest == read.digest else f"the listing of {paths[0]}"
    if read.kind != FILE:
        return None
    file = local_file(paths[0]) or local_file(paths[1])
    if file is None:
        return None if read.digest == ABSENT else f"the file {read.path}"
    if (stamp := stamp_of(file)) == read.stamp:
        return None
    is_same = bool(read.digest) and read.digest == with_digest(Read(FILE, read.name, file.path, "", stamp)).digest
    return None if is_same else f"the file {file}"
