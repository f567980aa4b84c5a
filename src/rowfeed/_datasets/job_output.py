"""The records that a job keeps beside its output, and how a reader knows that the output is complete."""

import json
import posixpath
from typing import Any

from rowfeed._errors import DataError, JobError, printable
from rowfeed._storage.files import Store, read_file
from rowfeed._storage.listing import Listing

# Parquet readers pass over names that start with "_".
JOB = "_rowfeed_job.json"
MANIFEST = "_manifest.json"
VERSION = 1

Record = dict[str, Any]

_FIELDS: dict[str, dict[str, type]] = {
    "job": {"kind": str, "inputs": dict, "settings": dict, "code": dict, "suffixes": list},
    "receipt": {"job": str, "task": int, "input": dict, "files": dict, "counts": dict, "details": dict},
    "manifest": {"job": str, "kind": str, "settings": dict, "parts": list, "totals": dict, "details": dict},
}


class UnfinishedOutput(DataError, JobError):
    """A folder holds only some of a job's output."""


def encode_record(form: str, fields: Record) -> bytes:
    return json.dumps({"format": f"rowfeed-{form}", "version": VERSION, **fields}, indent=1).encode() + b"\n"


def read_record(store: Store, path: str, form: str) -> Record | None:
    """A record of this form, or None if it is missing or damaged."""
    try:
        record = json.loads(_read(store, path))
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or record.pop("format", None) != f"rowfeed-{form}":
        return None
    if (version := record.pop("version", None)) != VERSION:
        raise JobError(
            f"{printable(path)} has format version {version!r}, but this rowfeed reads {VERSION}. Upgrade rowfeed."
        )
    if not _has_fields(record, _FIELDS[form]):
        return None
    parts = {"job": [], "receipt": [record], "manifest": record.get("parts", [])}[form]
    return record if all(map(_is_part, parts)) else None


def read_manifest(store: Store, folder: str) -> Record | None:
    """The manifest of a finished job. Its "parts" are in order, each with "files" (name to size) and "counts"."""
    return read_record(store, posixpath.join(folder, MANIFEST), "manifest")


def check_finished(listing: Listing) -> None:
    """Refuse a folder or pattern that takes in the output of a job that is running or was stopped."""
    jobs = [file for file in listing.hidden if posixpath.basename(file.path) == JOB]
    listed = {file.path for file in listing.files} if jobs else set()
    used = {posixpath.dirname(path) for path in listed} | {listing.root}
    for job in jobs:
        folder = posixpath.dirname(job.path)
        if folder in used:
            _check_folder(job.store, folder, listed)


def _check_folder(store: Store, folder: str, listed: set[str]) -> None:
    job = read_record(store, posixpath.join(folder, JOB), "job")
    if job and not job["suffixes"]:
        return  # only a checkpoint, which someone keeps beside the data
    manifest = read_manifest(store, folder)
    if manifest is None:
        raise UnfinishedOutput(
            f"{printable(folder)} is the unfinished output of a job: it has no valid {MANIFEST}, so it may be "
            "incomplete. Wait for all of the job's workers, or run the job again to finish it."
        )
    missing = {posixpath.join(folder, name) for part in manifest["parts"] for name in part["files"]} - listed
    if missing:  # perhaps only left out by a pattern
        missing -= {file.path for file in store.walk(folder)}
    if missing:
        raise UnfinishedOutput(
            f"{printable(min(missing))} is in {MANIFEST}, but is missing. Run the job again to write it, "
            f"or delete {JOB} to read the folder as it is."
        )


def _read(store: Store, path: str) -> bytes:
    while file := store.find(path):
        try:
            return read_file(file)
        except (DataError, FileNotFoundError):
            # Another worker may have replaced it since it was found.
            if store.find(path) == file:
                raise
    return b""


def _has_fields(record: Any, fields: dict[str, type]) -> bool:
    return isinstance(record, dict) and all(isinstance(record.get(name), kind) for name, kind in fields.items())


def _is_part(part: Any) -> bool:
    """Files are opened and deleted by these names, so none may lead out of the folder."""
    return (
        _has_fields(part, {"task": int, "files": dict, "counts": dict})
        and all(name.startswith("part-") and not {"/", "\\", "\0"} & set(name) for name in part["files"])
        and all(isinstance(number, int) for number in [*part["files"].values(), *part["counts"].values()])
    )
