"""Compares a job with the record in its folder, and says what has changed and what to do about it."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from rowfeed._errors import JobError, printable, warn
from rowfeed._jobs.job import Job
from rowfeed._tables.files.job_output import Record

START_OVER = "To start over, pass overwrite=True (--overwrite)."
# The entries of a job's inputs that follow from which files it reads, and not from how it reads them.
_OF_THE_FILES = ("source", "files", "names", "bytes", "rows", "data", "content")
_ROWS_DIGEST = re.compile(r" \[[0-9a-f]{12,16}\]")


def check_same_job(folder: str, record: Record, job: Job) -> None:
    """Raise a JobError unless the record is that of this job."""
    _check_kind(folder, record, job)
    inputs = job.inputs
    if _differences(record["inputs"], inputs) and (released := job.released_inputs()):
        inputs = inputs if _differences(record["inputs"], inputs | released) else inputs | released
    can_append = job.input_files and job.input_files.job_for
    advice = " If the only change is that files were added, pass append=True (--append)." if can_append else ""
    check_same(folder, "inputs", record["inputs"], inputs, advice=advice)
    check_same(folder, "settings", record["settings"], job.settings)
    _check_code(folder, record, job)


def check_may_append(folder: str, record: Record, job: Job) -> None:
    """Raise a JobError unless the record is that of this job, but for the files that it reads."""

    def how_read(inputs: Record) -> Record:
        return {name: _ROWS_DIGEST.sub("", value) if name == "selection" else value for name, value in inputs.items()}

    _check_kind(folder, record, job)
    check_same(folder, "inputs", how_read(record["inputs"]), how_read(job.inputs), _OF_THE_FILES)
    check_same(folder, "settings", record["settings"], job.settings, job.sizes)
    _check_code(folder, record, job)


def check_same(folder: str, what: str, old: Record, new: Record, but: Collection[str] = (), advice: str = "") -> None:
    if changed := [name for name in _differences(old, new) if name not in but]:
        new = as_json(new)
        told = "; ".join(f"{name} was {_brief(old.get(name))}, and is now {_brief(new.get(name))}" for name in changed)
        raise JobError(f"{folder} holds a job with other {what}: {printable(told)}. {START_OVER}{advice}")


def check_reuse(folder: str, job: Job) -> None:
    """Raise a JobError if finished work would be kept although it cannot be known to be that of this job's code."""
    if not job.code or job.allow_changes:
        return
    if job.code.unchecked:
        raise JobError(
            f"{folder} holds finished work, but it is not known whether that is still right: "
            f"{printable(listed(job.code.unchecked, '; '))}. Name the files that it is made from in depends_on= "
            f"(--depends-on), or keep the work unchecked with allow_changes=True (--allow-changes). {START_OVER}"
        )
    if job.code.was_partly_recorded:
        warn(
            f"The finished work in {folder} is kept, but the earlier rowfeed that began the job noted only some of "
            "what its code uses. If that has changed, pass overwrite=True (--overwrite)."
        )


def code_changed(folder: str, names: Sequence[str]) -> JobError:
    return JobError(
        f"{folder} holds the work of other code or values: {printable(listed(names))} changed. "
        "If that changes the results, start over with overwrite=True (--overwrite). If the finished work is "
        "still right, as after a fix for a crash, keep it with allow_changes=True (--allow-changes)."
    )


def listed(names: Sequence[str], separator: str = ", ") -> str:
    return separator.join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")


def as_json(value: Any) -> Any:
    """Return the value as it will be read back, with lists for tuples."""
    return json.loads(json.dumps(value))


def _check_kind(folder: str, record: Record, job: Job) -> None:
    if record["kind"] != job.kind:
        raise JobError(f"{folder} holds the output of another job: {printable(record['kind'])}. {START_OVER}")


def _check_code(folder: str, record: Record, job: Job) -> None:
    if job.code and not job.allow_changes and (changed := job.code.changes(record["code"])):
        raise code_changed(folder, changed)


def _differences(old: Record, new: Record) -> list[str]:
    # As text, since NaN is not equal to itself.
    return [name for name in old | new if json.dumps(old.get(name)) != json.dumps(new.get(name))]


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:97]}..."
