"""`rowfeed.preprocess`: checks its arguments, and makes the job."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from rowfeed._errors import warn
from rowfeed._jobs.inputs import column_names, list_inputs
from rowfeed._jobs.job import Summary
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.parquet_parts import SUFFIX
from rowfeed._jobs.preprocess.tasks import PreprocessJob, item_job, row_job
from rowfeed._jobs.preprocess.work import takes_device
from rowfeed._jobs.runner import run_job
from rowfeed._jobs.user_code.record import UserCode
from rowfeed._runtime.arguments import flag, one_of, whole_number
from rowfeed._storage.listing import Listing, PathLike, Paths, list_paths
from rowfeed._storage.locate import locate
from rowfeed._tables.memory.frames import holds_tables, is_instance, is_table, tables_in

if TYPE_CHECKING:
    from rowfeed._columns.choose import Columns


def preprocess(
    dataset: Any,
    output: PathLike | None = None,
    *,
    fn: Callable[..., Any] | None = None,
    setup: Callable[..., Any] | None = None,
    batch_size: int | None = None,
    columns: "Columns" = None,
    keep: Sequence[str] | Literal[True] | None = None,
    batch_format: str = "numpy",
    checkpoint: PathLike | None = None,
    task_size: int | None = None,
    on_error: str = "raise",
    seed: int = 0,
    depends_on: Paths = (),
    allow_changes: bool = False,
    append: bool = False,
    devices: Sequence[Any] | None = None,
    processes: int | None = None,
    worker_id: int = 0,
    num_workers: int = 1,
    engine: str = "local",
    ray_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    progress: bool = True,
    filesystem: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Summary:
    """Make one parallel pass over a map-style dataset or over Parquet. Run it again to resume.

    Args:
        dataset: Give an object with `__len__` and `__getitem__`. With `fn`, give Parquet as paths or a
            `ParquetDataset`, or a table in memory.
        output: The items, or what `fn` returns, are written to this folder as Parquet. Without one, nothing is written.
        fn: This takes a batch of rows. It returns a dict of columns, a table, a list of rows, or None for no rows.
        setup: This runs once in each worker. Its result is the second argument of `fn`.
        batch_size: Each call of `fn` gets this many rows, and each call of `__getitems__` this many indices. For `fn`,
            the default is 64 to 1,024, or fewer if 64 rows take over 64 MiB.
        columns: `fn` gets these columns. The default is all. With a dict, column specs or `Features`, it gets the batch
            that a `Loader` would give.
        keep: These input columns, or all with True, are written too. `fn` must then return a row for each row.
        batch_format: `fn` gets `"arrow"`, `"pandas"` or `"numpy"`. The last is a dict of arrays and lists, in which
            integers with nulls are masked arrays.
        checkpoint: The receipts go to this folder, so that a pass with no `output` can resume.
        task_size: A task has this many items or rows, which is the most that a killed worker loses. The default is
            about 1/128 of the input, up to 1,024 items or 64 MiB.
        on_error: An item that fails is a `JobError` with `"raise"`. `"skip"` records it in the summary's `failed`.
        seed: The global generators of `random`, NumPy and torch are seeded from it, anew for each task.
        depends_on: These files, folders or patterns are read by the code where rowfeed cannot see it, such as by
            another program or from a bucket. A rerun is refused if they have changed.
        allow_changes: Keep finished work although the code, or something that it uses or reads, has changed.
        append: Keep the finished output, and do only the input files that are new.
        devices: One worker is started for each entry. A `setup` with a parameter `device` gets its worker's, and so
            does a map-style dataset's method `setup(device)`.
        processes: This many tasks run at once. The default is one for each core, and 0 runs them on the calling thread.
        worker_id: To share a job among calls that you start yourself, give each its number, from 0 on.
        num_workers: This many such calls share the job. They may be on any machines that see the output.
        engine: Tasks run on this machine with `"local"`, and on a cluster with `"ray"`.
        ray_options: These go to each Ray task, as `{"num_gpus": 1}` does.
        overwrite: Delete the job's earlier work, and start over.
        progress: Show a bar on a terminal, and plain lines in a log.
        filesystem: This is as for `ParquetDataset`, for both input and output.
        storage_options: This is as for `ParquetDataset`, for both input and output.

    Returns:
        A summary, with `complete`, `tasks_run`, `tasks_skipped`, `totals`, `failed`, `seconds`, `output` and `details`.
    """
    options = JobOptions(
        processes=processes,
        devices=devices,
        append=append,
        worker_id=worker_id,
        num_workers=num_workers,
        engine=engine,
        ray_options=ray_options,
        overwrite=overwrite,
        progress=progress,
        filesystem=filesystem,
        storage_options=storage_options,
    )
    common: dict[str, Any] = {
        "batch_size": None if batch_size is None else whole_number("batch_size", batch_size, minimum=1),
        "task_size": None if task_size is None else whole_number("task_size", task_size, minimum=1),
        "writes": output is not None,
        "skips_errors": one_of("on_error", on_error, ("raise", "skip")) == "skip",
        "seed": whole_number("seed", seed),
    }
    if _is_rows(dataset, has_fn=fn is not None):
        job = _row_job(dataset, output, options, fn, setup, columns, keep, batch_format, **common)
    else:
        given = {"fn": fn, "setup": setup, "columns": columns, "keep": keep}
        misplaced = [name for name, value in given.items() if value is not None]
        if misplaced and hasattr(type(dataset), "__getitem__"):
            raise ValueError(f"{misplaced[0]} is for Parquet. A map-style dataset does its work in __getitem__.")
        job = _item_job(dataset, **common)
        setup = getattr(dataset, "setup", None)
    if devices is not None and not takes_device(setup):
        warn("No worker is told which of the devices is its own, since there is no setup with a parameter 'device'.")
    if output is None and checkpoint is None:
        return job.run_unrecorded(options)
    job.allow_changes = flag("allow_changes", allow_changes)
    job.output = None if output is None else locate(output, filesystem, storage_options)
    folders = [locate(path, filesystem, storage_options)[1] for path in (output, checkpoint) if path is not None]
    job.code = UserCode(job.roots, _listed(depends_on, options), folders)
    try:
        return run_job(job, output, options, checkpoint)
    finally:
        if options.processes == 0:
            job.code.note_run()


def _listed(depends_on: Paths, options: JobOptions) -> list[Listing]:
    """List each path. A local one may be given although the job's input and output are on another filesystem."""
    if isinstance(depends_on, bytes | dict | set) or not isinstance(depends_on, os.PathLike | Iterable):
        raise TypeError(f"depends_on must be a path or a list of paths, not a {type(depends_on).__name__}.")
    listings = []
    for path in [depends_on] if isinstance(depends_on, str | os.PathLike) else depends_on:
        is_local = isinstance(path, str | os.PathLike) and os.path.exists(path)
        remote = () if is_local else (options.filesystem, options.storage_options)
        try:
            listings += list_paths([path], *remote)
        except (FileNotFoundError, TypeError) as error:
            raise type(error)(f"depends_on: {error}") from None
    return listings


def _is_rows(dataset: Any, has_fn: bool) -> bool:
    """Return whether the input is Parquet or a table, and not a map-style dataset."""
    if has_fn and tables_in(dataset):
        return True
    if is_table(dataset):
        # Indexing these two gives rows, so without `fn` they are map-style. The others would give columns.
        return not (is_instance(dataset, "datasets.Dataset") or is_instance(dataset, "polars.DataFrame"))
    # Its module is slow to import, and there can be no instance before that.
    opened = getattr(sys.modules.get("rowfeed._tables.dataset"), "ParquetDataset", str)
    if isinstance(dataset, (str, os.PathLike, opened)):
        return True
    if isinstance(dataset, list | tuple) and all(isinstance(path, str | os.PathLike) for path in dataset):
        return has_fn or (bool(dataset) and all(os.fspath(path).endswith(SUFFIX) for path in dataset))
    return False


def _item_job(dataset: Any, **common: Any) -> PreprocessJob:
    if not (hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")) or isinstance(dataset, dict):
        advice = " Make an instance of it." if isinstance(dataset, type) else ""
        raise TypeError(
            "preprocess takes Parquet, or a map-style dataset with __len__ and __getitem__, "
            f"not a {type(dataset).__name__}.{advice}"
        )
    return item_job(dataset, **common)


def _row_job(
    source: Any,
    output: PathLike | None,
    options: JobOptions,
    fn: Any,
    setup: Any,
    columns: Any,
    keep: Any,
    batch_format: str,
    **common: Any,
) -> PreprocessJob:
    from rowfeed._columns.specs import Spec
    from rowfeed._jobs.preprocess.from_arrow import BATCH_FORMATS
    from rowfeed._tables.dataset import ParquetDataset, open_selection, selection_of

    if fn is None and is_table(source):
        fn, batch_format = _unchanged, "arrow"
    if not callable(fn):
        raise TypeError(f"Parquet needs fn, a function of a batch, not {fn!r}. To rewrite it as it is, use reshard.")
    if setup is not None and not callable(setup):
        raise TypeError(f"setup must be a function with no arguments, or only `device`, not {setup!r}.")
    if keep and output is None:
        raise ValueError("keep needs an output to write the columns to.")
    batch_format = one_of("batch_format", batch_format, BATCH_FORMATS)
    is_open = isinstance(source, ParquetDataset) or holds_tables(source)
    selection = selection_of(source) if is_open else open_selection(list_inputs(source, output, options))
    names = [column.name for column in selection.table.catalog.top_level]
    specs = None
    if isinstance(columns, Mapping) or (
        isinstance(columns, list | tuple) and any(isinstance(each, Spec) for each in columns)
    ):
        # The engine is slow to import.
        from rowfeed._jobs.preprocess.spec_batches import SpecBatches

        specs = SpecBatches(selection, columns, batch_format, common["seed"])
        columns = specs.names
    columns = names if columns is None else column_names("columns", columns)
    if keep is True:
        keep = names
    elif keep:
        keep = column_names("keep", keep)
    else:
        keep = []
    return row_job(
        selection, fn=fn, setup=setup, columns=columns, keep=keep, batch_format=batch_format, specs=specs, **common
    )


def _unchanged(rows: Any, *state: Any) -> Any:
    return rows
