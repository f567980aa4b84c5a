"""Lets a job grow: matches its input against the lists of files in its folder, and makes a job of the new ones."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from typing import Self

from rowfeed._errors import JobError, printable
from rowfeed._jobs.append_folder import AppendFolder, appends_in
from rowfeed._jobs.changes import START_OVER, check_may_append
from rowfeed._jobs.fingerprints import content_digest
from rowfeed._jobs.folder import JobFolder, Place
from rowfeed._jobs.input_files import FileMatcher, describe_files
from rowfeed._jobs.job import InputFiles, Job
from rowfeed._jobs.options import JobOptions
from rowfeed._storage.local import LocalStore
from rowfeed._tables.files.job_output import JOB, Record, inputs_path, read_record

# A record with no list of files is tried against the input without up to this many of its newest.
_MOST_GUESSES = 16


class Appends:
    """Works out which appends a folder has, and which input files are left for a new one."""

    def __init__(self, job: Job, inputs: InputFiles, folder: AppendFolder, record: Record, options: JobOptions) -> None:
        self._job, self._inputs, self._folder, self._record, self._options = job, inputs, folder, record, options

    @classmethod
    def find(cls, job: Job, places: Sequence[Place], options: JobOptions) -> Self | None:
        """Return None if the folder has no appends and gets none, so that the job runs as a plain one."""
        store, path = places[0]
        if options.overwrite or not job.input_files or not (options.append or store.find(inputs_path(path, 1))):
            return None
        record = read_record(store, posixpath.join(path, JOB), "job")
        if record is None or record["kind"] != job.kind:
            return None
        return cls(job, job.input_files, AppendFolder(places, record), record, options)

    def unfinished(self) -> Iterator[tuple[Job, JobFolder]]:
        """Yield each job that is left to run, or else the last one. Run each before asking for the next."""
        folder, matcher = self._folder, FileMatcher(self._inputs)
        manifest = folder.valid_manifest()  # first, since another worker writes it after the list that it covers
        lists = [folder.read_inputs(0) or self._first_list()]
        while appended := folder.read_inputs(len(lists)):
            lists.append(appended)
        finished = appends_in(manifest) + 1 if manifest else 0
        if len(lists) < finished:
            raise JobError(f"{printable(inputs_path(folder.path, len(lists)))} is missing or damaged. {START_OVER}")
        if finished and not self._options.append:
            del lists[finished:]
        found = self._match(lists, finished, matcher)
        new = self._new_files(matcher)
        # With nothing new, the last list is run even if it is finished, so that there is a summary.
        first = finished if new else min(finished, len(lists) - 1)
        for number in range(first, len(lists)):
            following = lists[number + 1] if number + 1 < len(lists) else None
            yield self._job_for(found[number]), folder.of_append(number, lists[number], following)
        manifest = folder.valid_manifest()
        if new and manifest and appends_in(manifest) >= len(lists) - 1:
            job = self._job_for(new)
            check_may_append(str(folder), self._record, job)
            described = describe_files(self._inputs, folder.scratch, new)
            listed = folder.begin_append(len(lists), manifest, {"settings": job.settings, **described})
            if _without_stamps(listed) != _without_stamps(described):
                raise JobError(f"Another worker has begun to append other files to {folder}. Run the job again.")
            yield job, folder.of_append(len(lists), listed, None)
        elif new and finished == len(lists):
            raise JobError(f"Files in {folder} were changed or removed while the job ran. Run it again.")

    def _match(self, lists: list[Record], finished: int, matcher: FileMatcher) -> list[list[int]]:
        """Find each list's files. An unfinished append whose files have changed is dropped from the lists."""
        found = []
        for number, listed in enumerate(lists.copy()):
            places = matcher.match(listed)
            if isinstance(places, list):
                found.append(places)
            elif 0 < finished == number and self._options.num_workers == 1:
                # It may have stopped at a bad file, which has since been mended or removed.
                self._folder.of_append(number, lists.pop(), None).discard()
            else:
                anew = "Run the job once with one worker, which begins the unfinished append anew."
                advice = anew if 0 < finished == number else f"To append, restore it. {START_OVER}"
                raise JobError(f"{self._folder} was made from other inputs: {printable(places)}. {advice}")
        return found

    def _new_files(self, matcher: FileMatcher) -> list[int]:
        new, files = matcher.new(), self._inputs.files
        if new and not self._options.append:
            raise JobError(
                f"{self._folder} holds a job with other inputs: {len(new):,} file(s) are new, such as {files[new[0]]}. "
                f"To add them, pass append=True (--append). {START_OVER}"
            )
        old = {files[place] for place in set(range(len(files))) - set(new)}
        if again := [files[place] for place in new if files[place] in old]:
            raise ValueError(f"{again[0]} is in the input more often than before, but an append reads only new files.")
        return new

    def _job_for(self, places: Sequence[int]) -> Job:
        if list(places) == list(range(len(self._inputs.files))):
            return self._job
        assert self._inputs.job_for
        return self._inputs.job_for([self._inputs.files[place] for place in places])

    def _first_list(self) -> Record:
        """List the files of a job whose record has only a digest of them, by trying the oldest files."""
        folder, files = self._folder, self._inputs.files
        by_age, counts = list(range(len(files))), list(range(len(files), max(0, len(files) - _MOST_GUESSES), -1))
        record_file = folder.store.find(posixpath.join(folder.path, JOB))
        if record_file and all(isinstance(file.store, LocalStore) for file in (record_file, *files)):
            by_age.sort(key=lambda place: os.path.getmtime(files[place].path))
            counts.insert(0, sum(os.path.getmtime(file.path) <= os.path.getmtime(record_file.path) for file in files))
        for count in counts:
            places = sorted(by_age[:count])
            released = self._job.released_inputs() if count == len(files) else None
            digests = content_digest([files[place] for place in places]), (released or {}).get("content", "")
            if self._record["inputs"].get("content") in digests:
                check_may_append(str(folder), self._record, self._job_for(places))
                return folder.write_inputs(0, describe_files(self._inputs, folder.scratch, places))
        raise JobError(
            f"{folder} has no list of its input files, as an earlier rowfeed wrote none, and the oldest files of the "
            "input are not the ones that it read. Run the job once with append=True on just those files, which "
            f"writes the list and redoes nothing. {START_OVER}"
        )


def _without_stamps(listed: Record) -> list[Record]:
    """Workers that read their own copies of the input see other stamps."""
    return [entry | {"stamp": ""} for entry in listed["files"]]
