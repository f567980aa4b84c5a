"""Identifies a job's input files, so that a later run can tell old, changed and new ones apart."""

import copy
from collections.abc import Callable, Sequence

import numpy as np

from rowfeed._datasets.selection import Selection
from rowfeed._jobs.job import InputFiles, Job
from rowfeed._storage.files import StoredFile


def selection_files(selection: Selection, job_for: Callable[[Selection], Job]) -> InputFiles:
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
