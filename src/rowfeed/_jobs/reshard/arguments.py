"""`rowfeed.reshard`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rowfeed._formats.options import TextOptions, arrow_types
from rowfeed._jobs.inputs import column_names
from rowfeed._jobs.job import Summary
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.parquet_parts import COMPRESSIONS
from rowfeed._jobs.reshard.inputs import FORMATS, open_input
from rowfeed._jobs.reshard.job import Reshard, ReshardSettings
from rowfeed._jobs.runner import run_job
from rowfeed._runtime.arguments import byte_size, flag, one_of, whole_number
from rowfeed._storage.listing import PathLike, Paths
from rowfeed._storage.locate import locate
from rowfeed._tables.dataset import ParquetDataset
from rowfeed._tables.memory.frames import Tables


def reshard(
    source: ParquetDataset | Paths | Tables,
    output: PathLike,
    *,
    shuffle: bool = False,
    seed: int = 0,
    group_by: str | Sequence[str] | None = None,
    unique: str | Sequence[str] | None = None,
    memory: int | str = "1GiB",
    columns: Sequence[str] | None = None,
    file_rows: int | None = None,
    row_group_rows: int | None = None,
    compression: str = "snappy",
    format: str | None = None,
    types: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quoting: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_rows: int = 0,
    names: Sequence[str] | None = None,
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
    """Rewrite Parquet, CSV or JSON Lines as Parquet that loads fast. Run it again to resume.

    The arguments that are not described here are those of `preprocess`, but local tasks run on threads.

    Args:
        source: Give a file, folder or glob pattern, a list of them, a table in memory, or a `ParquetDataset`.
        output: The new files are written to this folder.
        shuffle: Put the rows in a uniformly random order, which follows from `seed` and their number. Rows that do not
            fit `memory` pass through temporary files in the output folder.
        group_by: Rows with the same value in this column, or these columns, are put together in one file, in their
            stored order. The groups come in no particular order, or with `shuffle` in a random one.
        unique: Of the rows with the same value in this column, or these columns, only the first is kept.
        memory: The rows in memory stay within this budget, on each machine. The allocators keep some freed memory
            besides, which is about 80 MiB on two cores.
        columns: These columns are written. The default is all.
        file_rows: A file has this many rows, or with `shuffle`, `group_by` or `unique` at most so many on average. The
            default follows from the data's size.
        row_group_rows: A row group has this many rows. The default follows from the data's size.
        compression: This is `"snappy"`, `"zstd"`, `"lz4"`, `"gzip"` or `"none"`.
        format: Where the files' names do not say, give `"parquet"`, `"csv"` or `"jsonl"`.
        types: These columns of CSV or JSON Lines get these Arrow types, as in `{"price": "float32"}`. The other
            columns' types are inferred.
        encoding: CSV and JSON Lines have this encoding. The default is UTF-8, and a byte order mark overrules it.
        delimiter: It separates the cells of CSV. By default, it is found from the first rows.
        quoting: A quote within a quoted cell of CSV is `"double"`, or follows a `"backslash"`. With `"none"`, quotes
            are ordinary text. By default, it is found from the first rows.
        decimal: Numbers in CSV have this decimal mark, `"."` or `","`. The other may then stand between thousands.
        header: Say whether CSV starts with the columns' names. By default it does, unless `names` is given, and a first
            row that looks like data is an error.
        skip_rows: This many lines are passed over at the top of each CSV file.
        names: The columns of CSV get these names.
    """
    options = JobOptions(
        processes=processes,
        worker_id=worker_id,
        num_workers=num_workers,
        engine=engine,
        ray_options=ray_options,
        overwrite=overwrite,
        progress=progress,
        filesystem=filesystem,
        storage_options=storage_options,
    )
    seed = whole_number("seed", seed)
    settings = ReshardSettings(
        seed=seed if flag("shuffle", shuffle) else None,
        memory=byte_size("memory", memory),
        file_rows=None if file_rows is None else whole_number("file_rows", file_rows, minimum=1),
        row_group_rows=None if row_group_rows is None else whole_number("row_group_rows", row_group_rows, minimum=1),
        compression=one_of("compression", compression, COMPRESSIONS),
        columns=None if columns is None else column_names("columns", columns),
        group_by=_key_names("group_by", group_by),
        unique=_key_names("unique", unique),
    )
    text = TextOptions(
        types=arrow_types(types),
        encoding=encoding,
        delimiter=delimiter,
        quoting=quoting,
        decimal=decimal,
        header=header,
        skip_rows=skip_rows,
        names=None if names is None else column_names("names", names),
    )
    read = settings.columns and list(dict.fromkeys([*settings.columns, *settings.group_by, *settings.unique]))
    form = None if format is None else one_of("format", format, FORMATS)
    place = locate(output, filesystem, storage_options)
    opened = open_input(source, output, form, read, text, options, settings.memory)
    given = {name: value for name, value in asdict(settings).items() if value != ()}
    recorded = {"shuffle": bool(shuffle), **given, **text.given()}
    try:
        return run_job(Reshard(opened, place, settings, recorded, options), output, options)
    finally:
        if opened.ranges:
            opened.ranges.close()


def _key_names(argument: str, names: str | Sequence[str] | None) -> tuple[str, ...]:
    return () if names is None else tuple(column_names(argument, names))
