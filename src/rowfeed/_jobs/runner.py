"""Runs a job's unfinished tasks, and writes the manifest if they were the last.

All state is in the job's folder, so any number of these may run at once, on any machines.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO

from rowfeed._errors import Error, JobError, printable
from rowfeed._jobs.appends import Appends
from rowfeed._jobs.assignment import get_worker_assignment
from rowfeed._jobs.changes import START_OVER, as_json, check_reuse
from rowfeed._jobs.engines import Engine, start_engine
from rowfeed._jobs.folder import JobFolder
from rowfeed._jobs.job import Job, Receipt, Summary, Task, Work
from rowfeed._jobs.options import JobOptions
from rowfeed._runtime.progress import Progress, say_nothing_ran
from rowfeed._storage.listing import PathLike
from rowfeed._storage.locate import locate
from rowfeed._tables.files.job_output import Record

_ATTEMPTS = 3
_STREAM_DIGITS = 8


def run_job(job: Job, output: PathLike | None, options: JobOptions, checkpoint: PathLike | None = None) -> Summary:
    """Run this worker's share. Receipts go to `checkpoint`, or else to `output`. With neither, there are none."""
    places = [
        locate(path, options.filesystem, options.storage_options) for path in (output, checkpoint) if path is not None
    ]
    if options.append and not (places and job.input_files):
        raise ValueError("append=True needs files as the input, and an output or checkpoint that lists the old ones.")
    appends = Appends.find(job, places, options) if places else None
    if appends:
        summary = _joined([Runner(part, folder, options).run() for part, folder in appends.unfinished()])
    else:
        summary = Runner(job, JobFolder(*places) if places else None, options).run()
    if options.progress and summary.tasks_skipped and not summary.tasks_run:
        say_nothing_ran(job.label or job.kind, str(summary.output), summary.complete)
    return summary if output is not None else replace(summary, output=None)


def _joined(runs: Sequence[Summary]) -> Summary:
    """Sum up the runs of one call, of which the last has the state of the whole output."""
    ran, last = sum(run.tasks_run for run in runs), runs[-1]
    skipped = last.tasks_skipped + last.tasks_run - ran if last.complete else sum(run.tasks_skipped for run in runs)
    return replace(last, tasks_run=ran, tasks_skipped=skipped, seconds=sum(run.seconds for run in runs))


@dataclass(frozen=True)
class _TaskCall:
    number: int
    digits: int
    task: Task
    again: bool = False
    attempt: int = 1


class Runner:
    """Runs one worker's share of a job.

    With `alone_if_need_be`, it goes on to the other workers' tasks when its own are done. That is for a job
    whose output is needed at once: to wait for the others would be to hang if one of them never comes.
    """

    def __init__(self, job: Job, folder: JobFolder | None, options: JobOptions, alone_if_need_be: bool = False) -> None:
        self._job, self._folder, self._options = job, folder, options
        self._alone_if_need_be = alone_if_need_be
        self._finished: dict[int, Receipt] = {}  # what the folder held when last read
        self._mine: dict[int, Receipt] = {}
        self._ran: set[int] = set()
        self._count, self._digits = 0, _STREAM_DIGITS
        self._engine: Engine | None = None
        self._resources = ExitStack()

    def run(self) -> Summary:
        started, folder = time.monotonic(), self._folder
        manifest = None
        if folder:
            folder.claim(self._job, self._options.overwrite)
            folder.reads.check(self._job, self._options)
            manifest = folder.manifest()
        if manifest:
            check_reuse(str(folder), self._job)
        if manifest is None or not self._job.inputs_are_pinned:
            try:
                with self._resources:
                    self._work(manifest)
            except (Error, OSError):
                # A worker that finished the job meanwhile has removed temporary files that this one needed.
                if manifest or not folder or not self._job.inputs_are_pinned or not folder.manifest():
                    raise
            except RuntimeError:
                # The interpreter has closed the pools on its way out. A daemon thread then ends in silence.
                if threading.current_thread().daemon and not threading.main_thread().is_alive():
                    raise SystemExit from None
                raise
            manifest = folder.manifest() if folder else None
        if folder and manifest:
            folder.tidy()
        return self._summary(manifest, time.monotonic() - started)

    def _work(self, manifest: Record | None) -> None:
        job, folder = self._job, self._folder
        if folder:
            folder.withdraw_manifest()
        tasks = job.tasks()
        self._finished = folder.finished_tasks() if folder else {}
        if self._finished:
            check_reuse(str(folder), job)
        if isinstance(tasks, Sequence):
            self._run_sequence(tasks)
        else:
            self._run_stream(tasks, len(manifest["parts"]) if manifest else None)
        if folder is None or manifest:
            return
        is_last = folder.count_receipts() >= self._count
        if job.code:
            folder.reads.merge(is_last, must_agree=not job.allow_changes)
        if is_last:
            self._finished = folder.finished_tasks()
            if isinstance(tasks, Sequence):
                # Two workers that wrote different bytes for a task at the same moment leave it unfinished.
                spoilt = sorted(self._mine.keys() - self._finished.keys())
                self._execute(_TaskCall(number, self._digits, tasks[number]) for number in spoilt)
            self._finish(folder)
        if self._options.num_workers == 1 and folder.writes_manifest and not folder.manifest():
            raise JobError(f"Files in {folder} were changed or removed while the job ran. Run it again.")

    def _run_sequence(self, tasks: Sequence[Task]) -> None:
        self._count, self._digits = len(tasks), max(5, len(str(len(tasks) - 1)))
        self._check_length()
        for number in self._finished:
            self._check_input(number, tasks[number])
        mine = range(*get_worker_assignment(len(tasks), self._options.worker_id, self._options.num_workers))
        calls = [_TaskCall(number, self._digits, tasks[number]) for number in mine if not self._skip(number)]
        if calls:
            total = sum(tasks[number].size for number in mine)
            with closing(self._progress(total, total - sum(call.task.size for call in calls))) as progress:
                self._execute(calls, progress, most_tasks=len(calls))
        if self._alone_if_need_be:
            self._execute(self._left_by_others(tasks, mine))

    def _left_by_others(self, tasks: Sequence[Task], mine: range) -> Iterator[_TaskCall]:
        # Backwards, away from where their owners are working.
        for number in [*reversed(range(mine.start)), *reversed(range(mine.stop, len(tasks)))]:
            if not self._done_by_another(number):
                yield _TaskCall(number, self._digits, tasks[number])

    def _done_by_another(self, number: int) -> bool:
        """Look for another worker's receipt, which is worth it only where workers take each other's tasks."""
        shared = self._alone_if_need_be and self._options.num_workers > 1
        return shared and self._folder is not None and self._folder.is_finished(number, self._digits)

    def _run_stream(self, tasks: Iterable[Task], finished_count: int | None) -> None:
        workers, worker_id = self._options.num_workers, self._options.worker_id
        if self._alone_if_need_be:
            workers, worker_id = 1, 0  # a stream cannot be read again for what the others left

        def calls() -> Iterator[_TaskCall]:
            for number, task in enumerate(tasks):
                self._count = number + 1
                if number == finished_count:
                    raise JobError(f"{self._folder} holds a finished job whose input was shorter. {START_OVER}")
                self._check_input(number, task)
                if number % workers != worker_id:
                    progress.advance(task.size, {})
                elif self._skip(number) or finished_count is not None or self._done_by_another(number):
                    progress.skip(task.size)
                else:
                    yield _TaskCall(number, self._digits, task)

        with closing(self._progress(self._job.total, 0)) as progress:
            self._execute(calls(), progress)
        self._check_length()

    def _check_input(self, number: int, task: Task) -> None:
        receipt = self._finished.get(number)
        if receipt and receipt.input != as_json(task.input):
            raise JobError(
                f"{self._folder} holds a job with other inputs: task {number} read {_describe(receipt.input)}, "
                f"and would now read {_describe(task.input)}. {START_OVER}"
            )

    def _check_length(self) -> None:
        if any(not 0 <= number < self._count for number in self._finished):
            raise JobError(f"{self._folder} holds a job whose input was longer. {START_OVER}")

    def _skip(self, number: int) -> bool:
        if number in self._finished:
            self._record(self._finished[number])
        return number in self._finished

    def _record(self, receipt: Receipt) -> None:
        self._mine[receipt.task] = receipt
        self._job.review(receipt)

    def _execute(
        self, calls: Iterable[_TaskCall], progress: Progress | None = None, most_tasks: int | None = None
    ) -> None:
        running: dict[Future[Receipt], _TaskCall] = {}
        for call in calls:
            engine = self._engine or self._start_engine(most_tasks)
            running[engine.submit(call.number, call.digits, call.task, call.again)] = call
            while len(running) >= engine.capacity:
                self._collect(engine, running, progress)
        while running and self._engine:
            self._collect(self._engine, running, progress)

    def _collect(self, engine: Engine, running: dict[Future[Receipt], _TaskCall], progress: Progress | None) -> None:
        done, _ = wait(running, timeout=1, return_when=FIRST_COMPLETED)  # the timeout keeps the clock moving
        for future in sorted(done, key=lambda each: running[each].number):
            call, error = running.pop(future), future.exception()
            if error and (death := engine.death(error)):
                if call.attempt == _ATTEMPTS:
                    raise JobError(
                        f"A worker died {_ATTEMPTS} times on task {call.number} ({_describe(call.task.input)}). "
                        f"{death} Finished tasks are kept."
                    )
                retry = engine.submit(call.number, call.digits, call.task, call.again)
                running[retry] = replace(call, attempt=call.attempt + 1)
                continue
            receipt = future.result()
            self._record(receipt)
            self._finished[call.number] = receipt
            if not call.again:
                self._ran.add(call.number)
            if progress:
                progress.advance(call.task.size, receipt.counts)
        if progress:
            progress.show()

    def _start_engine(self, most_tasks: int | None) -> Engine:
        setup = partial(_prepare, self._job.worker, self._folder)
        limit = min(filter(None, [most_tasks, self._job.most_workers]), default=None)
        self._engine = engine = start_engine(setup, self._options, self._job.on_threads, limit)
        self._resources.push(lambda kind, *_: engine.close(at_once=kind is KeyboardInterrupt))
        self._resources.callback(self._job.cancel)
        return engine

    def _finish(self, folder: JobFolder) -> None:
        if len(self._finished) < self._count:
            return
        revisions = self._job.revisions([self._finished[number] for number in range(self._count)])
        self._execute(_TaskCall(number, self._digits, task, again=True) for number, task in revisions)
        final = folder.with_earlier([self._finished[number] for number in range(self._count)])
        if final is not None:
            folder.write_manifest(final, _totals(final), self._job.details(final))

    def _progress(self, total: int | None, done: int) -> Progress:
        job, options = self._job, self._options
        label = (job.label or job.kind) + (f", worker {options.worker_id}" if options.num_workers > 1 else "")
        return Progress(label, job.unit, total, done, job.shown_counts, options.progress)

    def _summary(self, manifest: Record | None, seconds: float) -> Summary:
        mine = [self._mine[number] for number in sorted(self._mine)]
        earlier = self._folder.first_task if self._folder else 0
        details = manifest["details"] if manifest else self._job.details(mine)
        skipped = earlier + len(mine) - len(self._ran)
        if manifest and not mine:  # the job was finished before this call
            skipped = len(manifest["parts"])
        return Summary(
            output=self._folder.path if self._folder else None,
            complete=manifest is not None or (self._folder is None and self._options.num_workers == 1),
            tasks_run=len(self._ran),
            tasks_skipped=skipped,
            totals=manifest["totals"] if manifest else _totals(mine),
            failed=dict(details.get("failed", ())),
            seconds=seconds,
            details=details,
        )


def _prepare(make_work: Callable[..., Work], folder: JobFolder | None, *device: Any) -> Callable[..., Receipt]:
    """Return the function that runs a task. Each worker calls this once."""
    if folder is None:
        return partial(_run_unrecorded, make_work(*device))
    folder.check_claim()
    return partial(folder.run_task, make_work(*device))


def _run_unrecorded(work: Work, number: int, digits: int, task: Task, again: bool) -> Receipt:
    def create(suffix: str) -> BinaryIO:
        raise AssertionError("A job with no folder writes no files.")

    result = work(task, create)
    return Receipt(number, task.input, {}, dict(result.counts), result.details)


def _totals(receipts: Iterable[Receipt]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for receipt in receipts:
        totals.update(receipt.counts)
    return dict(totals)


def _describe(task_input: Mapping[str, Any]) -> str:
    return printable(", ".join(f"{name} {value}" for name, value in task_input.items())[:300])
