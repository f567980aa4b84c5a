"""`rowfeed.reshard`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rowfeed._datasets.dataset import ParquetDataset
from rowfeed._datasets.frames import Tables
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


def reshard(
    source: ParquetDataset | Paths | Tables,
    output: PathLike,
    *,
    shuffle: bool = False,
    seed: int = 0,
    memory: int | str = "1GiB",
    columns: Sequence[str] | None = None,
    file_rows: int | None = None,
    row_group_rows: int | None = None,
    compression: str = "snappy",
    format: str | None = None,
    types: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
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

    Args:
        source: A file, folder or glob pattern, a list of them, or a `ParquetDataset`.
        shuffle: Put the rows in a uniformly random order, which follows from `seed` and their number.
        memory: The budget for rows in memory, on each machine.
        columns: Those to write. The default is all.
        file_rows: Rows in a file; with `shuffle`, at most that on average. The default follows from the data's size.
        row_group_rows: Likewise.
        compression: "snappy", "zstd", "lz4", "gzip" or "none".
        format: "parquet", "csv" or "jsonl", where the files' names do not say.
        types: For CSV and JSON Lines: Arrow types by column, such as {"price": "float32"}. Others are inferred.
        encoding: For CSV and JSON Lines. The default is UTF-8, or what a byte order mark says.
        delimiter: For CSV. The default is found from the first rows.
        decimal: For CSV: "." or ",". The other may then stand between thousands.
        skip_rows: For CSV: lines to pass over at the top of each file.
        names: For CSV with no header: the columns' names.

    The other arguments are those of `preprocess`, but local tasks run on threads.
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
    )
    text = TextOptions(
        types=arrow_types(types),
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        skip_rows=skip_rows,
        names=None if names is None else column_names("names", names),
    )
    chosen = None if columns is None else column_names("columns", columns)
    form = None if format is None else one_of("format", format, FORMATS)
    place = locate(output, filesystem, storage_options)
    opened = open_input(source, output, form, chosen, text, options, settings.memory)
    recorded = {"shuffle": bool(shuffle), **asdict(settings), "columns": chosen, **text.given()}
    try:
        return run_job(Reshard(opened, place, settings, recorded, options), output, options)
    finally:
        if opened.ranges:
            opened.ranges.close()
