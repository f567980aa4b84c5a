"""What a job tells the runner, and what the runner tells the user."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, BinaryIO

from rowfeed._storage.files import StoredFile
from rowfeed._tables.files.job_output import Record

if TYPE_CHECKING:  # slow to import, and only `preprocess` needs them
    from rowfeed._jobs.user_code.reads import Read
    from rowfeed._jobs.user_code.record import UserCode


@dataclass(frozen=True)
class Task:
    # JSON that says what the task reads. A receipt with another input is refused, so put a digest here
    # if `Job.inputs` does not pin the data.
    input: Record
    size: int  # in the job's unit of progress
    payload: Any = None  # anything else that the work needs; pickled for processes and Ray


@dataclass(frozen=True)
class Result:
    counts: Mapping[str, int] = field(default_factory=dict)  # summed into the manifest's totals
    details: Record = field(default_factory=dict)  # JSON, kept in the receipt
    reads: Sequence["Read"] = ()  # what the user's code has read, and no earlier task of this worker has reported


@dataclass(frozen=True)
class Receipt:
    task: int
    input: Record
    files: dict[str, int]  # name to size
    counts: dict[str, int]
    details: Record


# Opens the task's file with one of the job's suffixes. The runner names it, and publishes all of a
# task's files once the work has returned. A task may write none.
Create = Callable[[str], BinaryIO]
Work = Callable[[Task, Create], Result]
# Called once in each process, with its device if there are any. What it returns is called for each task.
Setup = Callable[..., Callable[..., Any]]


@dataclass(frozen=True)
class InputFiles:
    """The files that a job reads, so that a later run can tell which are rewritten or new."""

    files: Sequence[StoredFile]
    # Makes the same job over only some of the files, if the job can append.
    job_for: Callable[[Sequence[StoredFile]], "Job"] | None = None
    rows: Sequence[int] | None = None  # how many of each file's rows are read, where a filter or a log chooses them


class Job(ABC):
    """Settings, a fingerprint of the input, and tasks that write files.

    The tasks and their bytes must follow from the inputs and settings alone, never from the
    number of workers. A job stays in the calling process; only `worker` and the tasks travel.
    """

    kind: str
    suffixes: tuple[str, ...]
    # JSON that a rerun must match. Leave out paths of folders, and anything else that differs by machine.
    inputs: Record
    settings: Record
    # Makes the work, once in each process. On threads, all share the one that it makes.
    # With `devices`, it is called with the worker's own.
    worker: Callable[..., Work]
    input_files: InputFiles | None = None
    sizes: tuple[str, ...] = ()  # the settings that follow from the input's size, and so may differ for an append

    unit = "rows"  # or "bytes", "items" ...
    total: int | None = None  # the tasks' sizes added up, if they are a stream and that is known
    shown_counts: tuple[str, ...] = ()  # shown beside the progress
    on_threads = False  # the work releases the GIL, so `processes` counts threads of this process
    most_workers: int | None = None  # local tasks at once, where memory sets a limit
    inputs_are_pinned = True  # if not, the rerun of a finished job still compares every task's input

    # A rerun must have the same code too, unless the user says that it need not.
    code: "UserCode | None" = None
    allow_changes = False
    label: str | None = None  # for the progress bar, in place of `kind`

    @abstractmethod
    def tasks(self) -> Iterable[Task]:
        """Return all tasks, in order. This is not called for a job that is finished.

        Workers share a sequence in contiguous runs. Anything else is a stream: every worker reads it
        once, a few tasks ahead of the work, and takes every `num_workers`-th task.
        """

    def released_inputs(self) -> Record | None:
        """Return the entries of `inputs` as an earlier rowfeed recorded them, if it did so differently."""
        return None

    def resume(self, settings: Record) -> None:  # noqa: B027
        """See the settings that the job began with, and keep any whose default has changed since."""

    def follow(self, earlier: Sequence[Receipt]) -> None:  # noqa: B027
        """See the receipts of the finished output that this job appends to."""

    def cancel(self) -> None:  # noqa: B027
        """The run is ending. Threads cannot be killed, so work that runs on them should stop soon."""

    def review(self, receipt: Receipt) -> None:  # noqa: B027
        """See each of this worker's receipts, old or new, and raise if the job cannot end well."""

    def revisions(self, receipts: Sequence[Receipt]) -> Iterable[tuple[int, Task]]:
        """When all tasks are done, return any to run once more, with their numbers. Their files are replaced."""
        return ()

    def details(self, receipts: Sequence[Receipt]) -> Record:
        """Return JSON for the manifest. Its "failed", a list of [index, error], goes into the summary."""
        return {}


@dataclass(frozen=True)
class Summary:
    """What a call did. The totals are the whole job's once it is complete, and until then this worker's."""

    output: str | None
    complete: bool  # false while other workers still have tasks
    tasks_run: int
    tasks_skipped: int  # finished before this call
    totals: dict[str, int]
    failed: dict[int, str]  # the error of each item that was skipped, by index
    seconds: float
    details: Record = field(repr=False)

    def __str__(self) -> str:
        totals = ", ".join(f"{count:,} {name}" for name, count in self.totals.items() if count or name != "failed")
        state = "the job is finished" if self.complete else "this worker's share is done"
        ran = f"{self.tasks_run:,} tasks run in {self.seconds:.1f} s"
        if self.tasks_skipped:
            ran = f"{ran if self.tasks_run else 'nothing was run'}, {self.tasks_skipped:,} tasks kept from earlier"
        return f"{'complete' if self.complete else 'partial'}: {totals or 'nothing to do'}; {state} ({ran})"


def not_portable(error: Exception) -> TypeError:
    return TypeError(
        f"The job cannot be sent to its workers: {error}. Open files, locks and connections on first use, "
        "or in setup. Or pass processes=0 to run it in this process."
    )
