"""A job's files, and the order of writes that makes it safe to kill at any moment.

    _rowfeed_job.json        first: what the job is. From here on, readers ask for the manifest.
    _inputs/00000.json       the input files, so that a later run can tell which are rewritten or new
    _reads/....json          the files and variables that the user's code has read
    _receipts/00007.json     what task 7 read, and the names and sizes of its files
    part-00007.parquet       each appears whole or not at all
    _manifest.json           last

A task is finished when its receipt and all files that it names are there. The receipt is written
just before the files appear, so every file that the job ever made is named in one, and starting
over deletes exactly those. Nothing is locked: workers that run the same task write the same bytes.
"""

import hashlib
import json
import os
import posixpath
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import BinaryIO

from rowfeed._errors import JobError, printable
from rowfeed._jobs.changes import START_OVER, as_json, check_same_job
from rowfeed._jobs.folder_files import all_sizes, file_sizes, write_file
from rowfeed._jobs.input_files import describe_files, first_rewritten
from rowfeed._jobs.job import Job, Receipt, Task, Work
from rowfeed._jobs.read_records import ReadRecords
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import Store
from rowfeed._storage.local import LocalStore, is_unfinished
from rowfeed._tables.files.job_output import (
    INPUTS,
    JOB,
    MANIFEST,
    PART_NAME,
    READS,
    Record,
    encode_record,
    inputs_path,
    read_manifest,
    read_record,
)

Place = tuple[Store, str]

SCRATCH = "_rowfeed_scratch"  # a job's temporary files, which go when it is finished
_RECEIPTS = "_receipts"
_RECORD_NAME = re.compile(r"[0-9]+\.json")


class _FinishedElsewhere(Exception):
    """Drops the files of a task that another worker finished first."""


class JobFolder:
    """Reads and writes the records and parts of one job."""

    # If not, appends came after this job's tasks, and the last of them writes the manifest.
    writes_manifest = True
    first_task = 0

    def __init__(self, output: Place, checkpoint: Place | None = None) -> None:
        self.store, self.path = output
        self._receipt_store, parent = checkpoint or output
        self._receipt_path = posixpath.join(parent, _RECEIPTS)
        self._record: Record = {}
        self._id = self._receipt_id = ""  # what the manifest and the receipts name as their job

    def __str__(self) -> str:
        return printable(self.path)

    def claim(self, job: Job, overwrite: bool) -> None:
        """Make the folder this job's, unless it belongs to another or holds someone's data."""
        if self.store.find(self.path):
            raise ValueError(f"{self} is a file, but a job writes a folder.")
        code = job.code.fingerprints if job.code else {}
        wanted = {"kind": job.kind, "inputs": job.inputs, "settings": job.settings, "code": code}
        # Listed first: a file of another worker is then never seen without the record that it wrote before.
        names = file_sizes(self.store, self.path)
        was_a_job = self.store.find(self._join(JOB)) is not None
        if not was_a_job:
            self._refuse_strangers(name for name in names if name.endswith(job.suffixes) or name == MANIFEST)
        if overwrite:
            self._clear(names, job.suffixes)
        if overwrite or not was_a_job:
            write_file(self.store, self._join(JOB), encode_record("job", {**wanted, "suffixes": job.suffixes}))
        record = read_record(self.store, self._join(JOB), "job")
        if record is None:
            raise JobError(f"{self}/{JOB} is damaged, so it is not known what the folder holds. {START_OVER}")
        job.resume(record["settings"])
        check_same_job(str(self), record, job)
        self._record = record
        self._id = self._receipt_id = identity(record)
        if job.input_files and (listed := self.read_inputs(0)):
            if file := first_rewritten(listed, job.input_files.files):
                raise JobError(f"{self} holds a job with other inputs: {file} has changed. {START_OVER}")
        elif job.input_files and (overwrite or MANIFEST not in names):
            self.write_inputs(0, describe_files(job.input_files, self.scratch))

    @property
    def scratch(self) -> Place:
        return self.store, self._join(SCRATCH)

    @property
    def reads(self) -> ReadRecords:
        return ReadRecords(self.store, self.path, self._id)

    def read_inputs(self, number: int) -> Record | None:
        record = read_record(self.store, inputs_path(self.path, number), "inputs")
        return record if record and record["job"] == self._id else None

    def write_inputs(self, number: int, fields: Record) -> Record:
        """Write a list of input files, and return it as it will be read back. Only an append's has all fields."""
        record: Record = as_json({"job": self._id, "first_task": 0, "digits": 0, "settings": {}, **fields})
        write_file(self.store, inputs_path(self.path, number), encode_record("inputs", record))
        return record

    def check_claim(self) -> None:
        record = read_record(self.store, self._join(JOB), "job")
        if record is None:
            raise JobError(
                f"{self} has no {JOB} for this worker. Either it was deleted, or the job's machines do not "
                "share this folder: use a shared file system or an object store."
            )
        if identity(record) != self._id:
            raise JobError(f"Another job, with other inputs or settings, has taken over {self}.")

    def finished_tasks(self) -> dict[int, Receipt]:
        receipts, sizes = self._read_receipts(), file_sizes(self.store, self.path)
        if any(record["job"] != self._id for record in receipts):
            raise JobError(f"{printable(self._receipt_path)} holds the receipts of another job. {START_OVER}")
        return {record["task"]: as_receipt(record) for record in receipts if are_there(record["files"], sizes)}

    def is_finished(self, number: int, digits: int) -> bool:
        return self._finished(self._receipt_of(number, digits)) is not None

    def count_receipts(self) -> int:
        return len(self._receipt_names())

    def run_task(self, work: Work, number: int, digits: int, task: Task, again: bool) -> Receipt:
        """Do the work, and publish its receipt and files. `again` replaces those of a finished task."""
        receipt_path = self._receipt_of(number, digits)
        files: dict[str, BinaryIO] = {}
        try:
            with ExitStack() as publishing:

                def create(suffix: str) -> BinaryIO:
                    name = f"part-{number:0{digits}}{suffix}"
                    files[name] = publishing.enter_context(self.store.write(self._join(name)))
                    return files[name]

                result = work(task, create)
                sizes = {name: file.seek(0, os.SEEK_END) for name, file in files.items()}
                receipt = Receipt(number, *as_json([task.input, sizes, dict(result.counts), result.details]))
                self.check_claim()
                if result.reads:
                    self.reads.add(result.reads)
                # Work that draws random numbers writes other bytes each time, so the first to finish wins.
                if not again and self._finished(receipt_path):
                    raise _FinishedElsewhere
                record = encode_record("receipt", {"job": self._receipt_id, **asdict(receipt)})
                write_file(self._receipt_store, receipt_path, record)
        except (_FinishedElsewhere, FileNotFoundError):
            # The worker that finishes the job also removes the temporary files of any that still run.
            if theirs := self._finished(receipt_path):
                return theirs
            raise
        return receipt

    def manifest(self) -> Record | None:
        """Return the manifest, if it says that this job is finished."""
        return self.valid_manifest()

    def valid_manifest(self) -> Record | None:
        """Return the manifest, if it belongs to the folder's record and all its files are there."""
        manifest = read_manifest(self.store, self.path)
        if manifest is None or manifest["job"] != self._id:
            return None
        sizes = file_sizes(self.store, self.path)
        return manifest if all(are_there(part["files"], sizes) for part in manifest["parts"]) else None

    def withdraw_manifest(self) -> None:
        """Remove a manifest that is damaged or names missing files, while those are written again."""
        if self.store.find(self._join(MANIFEST)) and not self.valid_manifest():
            self.store.delete(self._join(MANIFEST))

    def with_earlier(self, receipts: list[Receipt]) -> list[Receipt] | None:
        """Return all receipts that the manifest lists, given this job's, or None if it cannot be written yet."""
        return receipts

    def write_manifest(self, receipts: Sequence[Receipt], totals: Mapping[str, int], details: Record) -> None:
        self.check_claim()
        if self.manifest():
            return  # another worker was first, and an append may have followed
        parts = [{"task": each.task, "files": each.files, "counts": each.counts} for each in receipts]
        about = {name: self._record[name] for name in ("kind", "inputs", "settings")}
        manifest = {"job": self._id, **about, "totals": totals, "details": details, "parts": parts}
        write_file(self.store, self._join(MANIFEST), encode_record("manifest", manifest))

    def tidy(self) -> None:
        """Remove temporary files: the job's own, and those that killed workers left."""
        scratch = self._join(SCRATCH)
        for path in all_sizes(self.store, scratch):
            self.store.delete(path)
        if isinstance(self.store, LocalStore):
            for folder, _, _ in os.walk(scratch, topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)
        own = [(self.store, folder) for folder in (self.path, self._join(INPUTS), self._join(READS))]
        for store, folder in (*own, (self._receipt_store, self._receipt_path)):
            for name in filter(is_unfinished, file_sizes(store, folder)):
                store.delete(posixpath.join(folder, name))

    def _clear(self, names: Mapping[str, int], suffixes: tuple[str, ...]) -> None:
        manifest = read_manifest(self.store, self.path)
        made = {name for part in self._read_receipts() + (manifest or {}).get("parts", []) for name in part["files"]}
        # Someone else's file may stay, unless a part could replace it.
        self._refuse_strangers(
            name for name in names.keys() - made if PART_NAME.fullmatch(name) and name.endswith(suffixes)
        )
        for name in [MANIFEST, *made & names.keys()]:
            self.store.delete(self._join(name))
        for name in self._receipt_names():
            self._receipt_store.delete(posixpath.join(self._receipt_path, name))
        for name in sorted(filter(_RECORD_NAME.fullmatch, file_sizes(self.store, self._join(INPUTS))), reverse=True):
            self.store.delete(posixpath.join(self.path, INPUTS, name))
        self.reads.clear()
        self.tidy()

    def _refuse_strangers(self, names: Iterable[str]) -> None:
        if strangers := sorted(names):
            raise JobError(
                f"{self} already holds {len(strangers):,} file(s) that no job of rowfeed is known to have made, such "
                f"as {printable(strangers[0])}. They are never overwritten: move them, or choose another folder."
            )

    def _finished(self, receipt_path: str) -> Receipt | None:
        record = read_record(self._receipt_store, receipt_path, "receipt")
        if record is None or record["job"] != self._receipt_id:
            return None
        sizes = {name: file.size for name in record["files"] if (file := self.store.find(self._join(name)))}
        return as_receipt(record) if are_there(record["files"], sizes) else None

    def _receipt_of(self, number: int, digits: int) -> str:
        return posixpath.join(self._receipt_path, f"{number:0{digits}}.json")

    def _receipt_names(self, numbers: range = range(sys.maxsize)) -> list[str]:
        names = filter(_RECORD_NAME.fullmatch, file_sizes(self._receipt_store, self._receipt_path))
        return [name for name in names if int(name.removesuffix(".json")) in numbers]

    def _read_receipts(self, numbers: range = range(sys.maxsize)) -> list[Record]:
        def read(name: str) -> Record | None:
            return read_record(self._receipt_store, posixpath.join(self._receipt_path, name), "receipt")

        names = self._receipt_names(numbers)
        return list(filter(None, map(read, names) if self._receipt_store.is_local else ordered_map(read, names)))

    def _join(self, name: str) -> str:
        return posixpath.join(self.path, name)


def identity(record: Record) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:32]


def as_receipt(record: Record) -> Receipt:
    return Receipt(record["task"], record["input"], record["files"], record["counts"], record["details"])


def are_there(files: Mapping[str, int], sizes: Mapping[str, int]) -> bool:
    return all(sizes.get(name) == size for name, size in files.items())
