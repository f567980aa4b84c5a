"""The records that a job keeps beside its output, and how a reader knows that the output is complete."""

import json
import posixpath
import re
from dataclasses import replace
from typing import Any

from rowfeed._errors import DataError, JobError, printable
from rowfeed._storage.files import Store, read_file
from rowfeed._storage.listing import Listing, natural_order

# Parquet readers pass over names that start with "_".
JOB = "_rowfeed_job.json"
MANIFEST = "_manifest.json"
INPUTS = "_inputs"
READS = "_reads"
_VERSIONS = {"job": 1, "inputs": 2, "reads": 1, "receipt": 1, "manifest": 1}
PART_NAME = re.compile(r"part-[0-9]{5,}\.[^/]*")

Record = dict[str, Any]

_FIELDS: dict[str, dict[str, type]] = {
    "job": {"kind": str, "inputs": dict, "settings": dict, "code": dict, "suffixes": list},
    "inputs": {"job": str, "first_task": int, "digits": int, "settings": dict, "files": list},
    "reads": {"job": str, "reads": list},
    "receipt": {"job": str, "task": int, "input": dict, "files": dict, "counts": dict, "details": dict},
    "manifest": {"job": str, "kind": str, "settings": dict, "parts": list, "totals": dict, "details": dict},
}
_FILE_FIELDS = {"name": str, "size": int, "digest": str}


class UnfinishedOutput(DataError, JobError):
    """A folder holds only some of a job's output."""


def encode_record(form: str, fields: Record) -> bytes:
    return json.dumps({"format": f"rowfeed-{form}", "version": _VERSIONS[form], **fields}, indent=1).encode() + b"\n"


def read_record(store: Store, path: str, form: str) -> Record | None:
    """Read a record of this form. The result is None if it is missing or damaged."""
    try:
        record = json.loads(_read(store, path))
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or record.pop("format", None) != f"rowfeed-{form}":
        return None
    if (version := record.pop("version", None)) not in range(1, (newest := _VERSIONS[form]) + 1):
        raise JobError(
            f"{printable(path)} has format version {version!r}, but this rowfeed reads {newest}. Upgrade rowfeed."
        )
    if not _has_fields(record, _FIELDS[form]):
        return None
    if form == "inputs" and not all(_has_fields(file, _FILE_FIELDS) for file in record["files"]):
        return None
    if form == "inputs" and not isinstance(record.get("blocks", 0), int):
        return None
    if form == "reads" and not all(map(_is_read, record["reads"])):
        return None
    parts = {"receipt": [record], "manifest": record.get("parts", [])}.get(form, [])
    return record if all(map(_is_part, parts)) else None


def read_manifest(store: Store, folder: str) -> Record | None:
    """Read a finished job's manifest. Its "parts" are in order, each with "files" (name to size) and "counts"."""
    return read_record(store, posixpath.join(folder, MANIFEST), "manifest")


def inputs_path(folder: str, number: int) -> str:
    """Return the path of the record of the files that a job first read (0), or that an append added."""
    return posixpath.join(folder, INPUTS, f"{number:05}.json")


def finished_files(listing: Listing) -> Listing:
    """Refuse a listing that takes in a job's unfinished output, and leave out the parts of an unfinished append."""
    for job in [file for file in listing.hidden if posixpath.basename(file.path) == JOB]:
        folder = posixpath.dirname(job.path)
        if folder == listing.root or any(posixpath.dirname(file.path) == folder for file in listing.files):
            listing = _checked(listing, job.store, folder)
    return listing


def _checked(listing: Listing, store: Store, folder: str) -> Listing:
    job = read_record(store, posixpath.join(folder, JOB), "job")
    if job and not job["suffixes"]:
        return listing  # only a checkpoint, which someone keeps beside the data
    manifest = read_manifest(store, folder)
    if manifest is None:
        raise UnfinishedOutput(
            f"{printable(folder)} is the unfinished output of a job: it has no valid {MANIFEST}, so it may be "
            "incomplete. Wait for all of the job's workers, or run the job again to finish it."
        )
    parts = {posixpath.join(folder, name) for part in manifest["parts"] for name in part["files"]}
    listed = {file.path for file in listing.files}
    if missing := parts - listed:
        # A pattern may have left them out, or an append may have finished while the folder was being listed.
        unlisted = [file for file in store.walk(folder) if file.path in missing]
        missing -= {file.path for file in unlisted}
        if late := [file for file in unlisted if listing.takes_in(file.path)]:
            listing = replace(listing, files=sorted(listing.files + late, key=lambda file: natural_order(file.path)))
    if missing:
        raise UnfinishedOutput(
            f"{printable(min(missing))} is in {MANIFEST}, but is missing. Run the job again to write it, "
            f"or delete {JOB} to read the folder as it is."
        )
    start = len(posixpath.join(folder, ""))
    early = {path for path in listed - parts if posixpath.dirname(path) == folder and PART_NAME.fullmatch(path, start)}
    if early and store.find(inputs_path(folder, 1)):
        return replace(listing, files=[file for file in listing.files if file.path not in early])
    return listing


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


def _is_read(read: Any) -> bool:
    return isinstance(read, list) and [type(field) for field in read] == [str] * 5


def _is_part(part: Any) -> bool:
    """Files are opened and deleted by these names, so none may lead out of the folder."""
    return (
        _has_fields(part, {"task": int, "files": dict, "counts": dict})
        and all(name.startswith("part-") and not {"/", "\\", "\0"} & set(name) for name in part["files"])
        and all(isinstance(number, int) for number in [*part["files"].values(), *part["counts"].values()])
    )
