"""The files of an append, and the order of writes that makes it safe to kill at any moment.

An append is the same job over only the new files, run in the same folder:

    _inputs/00002.json       first: the files of append 2, and the number of its first task
    _receipts/, part-...     as for any job, numbered on from the finished ones
    _manifest.json           last: replaced by one that lists the old parts and the new

Readers take only the parts that the manifest lists, so they see the old dataset until that last write.
The list fixes an append's files. If more arrive before it is finished, they make the next one. So only the
last append can be unfinished, and a rerun writes the bytes that an unbroken run would have.
"""

import copy
import posixpath
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

from rowfeed._errors import JobError
from rowfeed._jobs.changes import check_may_append, check_reuse, check_same
from rowfeed._jobs.folder import JobFolder, Place, are_there, as_receipt, identity
from rowfeed._jobs.folder_files import file_sizes
from rowfeed._jobs.job import Job, Receipt, Task, Work
from rowfeed._tables.files.job_output import PART_NAME, Record, inputs_path


class AppendFolder(JobFolder):
    """A folder as one append sees it: with only that append's tasks, numbered from 0. Append 0 is the first job."""

    def __init__(self, places: Sequence[Place], record: Record) -> None:
        super().__init__(*places)
        self._record, self._id = record, identity(record)
        self._number, self._listed, self._tasks = 0, Record(), range(0)

    def of_append(self, number: int, listed: Record, following: Record | None) -> Self:
        """Return the folder of the append that has this list of files, given the next one's."""
        folder = copy.copy(self)
        folder._number, folder._listed, folder.first_task = number, listed, listed["first_task"]
        folder._tasks = range(folder.first_task, following["first_task"] if following else sys.maxsize)
        folder._receipt_id = identity(listed) if number else self._id
        folder.writes_manifest = following is None
        return folder

    def claim(self, job: Job, overwrite: bool) -> None:
        settings = self._listed["settings"] or self._record["settings"]
        job.resume(settings)
        check_may_append(str(self), self._record, job)
        check_same(str(self), "settings", settings, job.settings)
        if not self.manifest():
            earlier = self._earlier()
            job.follow(earlier)
            if earlier:
                check_reuse(str(self), job)

    def check_claim(self) -> None:
        super().check_claim()
        if self._number and self.read_inputs(self._number) != self._listed:
            raise JobError(f"Another append, with other files, has taken over {self}. Run the job again.")

    def manifest(self) -> Record | None:
        manifest = self.valid_manifest()
        return manifest if manifest and appends_in(manifest) >= self._number else None

    def finished_tasks(self) -> dict[int, Receipt]:
        own = (record for record in self._finished_records(self._tasks) if record["job"] == self._receipt_id)
        receipts = (self._from_zero(as_receipt(record)) for record in own)
        return {receipt.task: receipt for receipt in receipts}

    def count_receipts(self) -> int:
        return len(self._receipt_names(self._tasks))

    def run_task(self, work: Work, number: int, digits: int, task: Task, again: bool) -> Receipt:
        digits = self._listed["digits"] or digits
        return self._from_zero(super().run_task(work, self.first_task + number, digits, task, again))

    def with_earlier(self, receipts: list[Receipt]) -> list[Receipt] | None:
        if not self.writes_manifest or len(earlier := self._earlier()) < self.first_task:
            return None
        return earlier + [replace(receipt, task=self.first_task + receipt.task) for receipt in receipts]

    def write_manifest(self, receipts: Sequence[Receipt], totals: Mapping[str, int], details: Record) -> None:
        super().write_manifest(receipts, totals, details | {"appends": self._number} if self._number else details)

    def begin_append(self, number: int, manifest: Record, fields: Record) -> Record:
        """Write a new append's list of files, unless another worker has, and return the list."""
        parts = {name for part in manifest["parts"] for name in part["files"]}
        # Listed first: a part of another worker is then never seen without the list that it wrote before.
        others = file_sizes(self.store, self.path).keys() - parts
        if listed := self.read_inputs(number):
            return listed
        self._refuse_strangers(filter(PART_NAME.fullmatch, others))
        # Parts of one width sort rightly for readers that do not read digits as numbers.
        digits = min((name.index(".") - len("part-") for name in parts), default=5)
        return self.write_inputs(number, {"first_task": len(manifest["parts"]), "digits": digits, **fields})

    def discard(self) -> None:
        """Delete what this unfinished append has written. Each file goes before the record that names it."""
        for record in self._read_receipts(self._tasks):
            for name in record["files"]:
                self.store.delete(self._join(name))
        for name in self._receipt_names(self._tasks):
            self._receipt_store.delete(posixpath.join(self._receipt_path, name))
        self.store.delete(inputs_path(self.path, self._number))

    def _earlier(self) -> list[Receipt]:
        """Return the finished tasks before this append. The manifest stands in for receipts that were deleted."""
        parts = (self.valid_manifest() or {}).get("parts", [])[: self.first_task]
        records = [{**part, "input": {}, "details": {}} for part in parts]
        by_task = {record["task"]: record for record in records + self._finished_records(range(self.first_task))}
        return [as_receipt(by_task[task]) for task in sorted(by_task)]

    def _finished_records(self, tasks: range) -> list[Record]:
        records, sizes = self._read_receipts(tasks), file_sizes(self.store, self.path)
        return [record for record in records if are_there(record["files"], sizes)]

    def _from_zero(self, receipt: Receipt) -> Receipt:
        return replace(receipt, task=receipt.task - self.first_task)


def appends_in(manifest: Record) -> int:
    return int(manifest["details"].get("appends", 0))
