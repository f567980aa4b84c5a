"""Keeps what a job's code has read in the job's folder, and checks it before finished work is kept.

A task writes what it was the first in its worker to read, just before its receipt. Which task that is depends on
the workers, so each run ends by merging these records into one, which does not.
"""

import hashlib
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial

from rowfeed._errors import JobError, printable
from rowfeed._jobs.changes import START_OVER, code_changed, listed
from rowfeed._jobs.engines import start_engine
from rowfeed._jobs.folder_files import file_sizes, write_file
from rowfeed._jobs.job import Job
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.user_code.reads import DECLARED, FILE, WRITTEN, Read, changed_reads, merged, with_digest
from rowfeed._runtime.parallel import ordered_map, result_of
from rowfeed._storage.files import Store
from rowfeed._tables.files.job_output import JOB, READS, encode_record, read_record

_NAME = re.compile(r"[0-9a-f]{16}\.json")


class ReadRecords:
    """The records of what one job's code has read."""

    def __init__(self, store: Store, folder: str, job_id: str) -> None:
        self._store, self._folder, self._job_id = store, folder, job_id
        self._path = posixpath.join(folder, READS)

    def add(self, reads: Iterable[Read]) -> str:
        """Write a record, and return its name, which follows from its content."""
        content = encode_record("reads", {"job": self._job_id, "reads": sorted(reads)})
        name = f"{hashlib.sha256(content).hexdigest()[:16]}.json"
        if not self._store.find(path := posixpath.join(self._path, name)):
            write_file(self._store, path, content)
        return name

    def check(self, job: Job, options: JobOptions) -> None:
        """Raise a JobError if something that the finished tasks have read is now different."""
        if not job.code:
            return
        reads, record = self._read_all()[1], self._store.find(posixpath.join(self._folder, JOB))
        changed = job.code.declare(reads, (record and record.modified) or math.inf)
        if job.allow_changes:
            return
        seen = [read for read in reads if read.kind not in (DECLARED, WRITTEN)]
        compare = partial(changed_reads, seen, job.code.places)
        if seen and options.engine == "ray":  # whose workers have variables and files of their own
            engine = start_engine(lambda: compare, options, on_threads=False, most_tasks=1)
            try:
                changed += result_of(engine.submit())
            finally:
                engine.close(at_once=True)
        else:
            changed += compare()
        if changed:
            raise code_changed(printable(self._folder), changed)

    def merge(self, is_last: bool, must_agree: bool) -> None:
        """Replace the records by one. With `must_agree`, raise if the tasks did not all read the same."""
        names, reads = self._read_all()
        reads = merged(map(with_digest, reads))
        names = self._replace(names, reads)
        if is_last:  # no task is left that could report reading what another has written
            self._replace(names, [read for read in reads if read.kind != WRITTEN])
        versions = Counter(path for path, _ in {(each.path, each.digest) for each in reads if each.kind == FILE})
        if must_agree and (mixed := [path for path in sorted(versions) if versions[path] > 1]):
            raise code_changed(printable(self._folder), [f"while the job ran, {listed(mixed)}"])

    def clear(self) -> None:
        self._replace(self._names(), [])

    def _replace(self, names: Sequence[str], reads: Sequence[Read]) -> list[str]:
        kept = [self.add(reads)] if reads else []
        for name in set(names).difference(kept):
            self._store.delete(posixpath.join(self._path, name))
        return kept

    def _read_all(self) -> tuple[Sequence[str], list[Read]]:
        while True:
            names = self._names()
            paths = [posixpath.join(self._path, name) for name in names]
            with closing(ordered_map(lambda path: read_record(self._store, path, "reads"), paths)) as found:
                records = list(found)
            if all(records):
                own = [record for record in records if record and record["job"] == self._job_id]
                return names, merged(Read(*read) for record in own for read in record["reads"])
            if names == self._names():  # otherwise another worker has just merged them
                damaged = printable(paths[records.index(None)])
                raise JobError(f"{damaged} is damaged. {START_OVER}")

    def _names(self) -> list[str]:
        return sorted(name for name in file_sizes(self._store, self._path) if _NAME.fullmatch(name))
