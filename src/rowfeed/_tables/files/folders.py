"""Refuses folders that hold something other than one dataset: unrelated tables, or data that would be left out."""

import itertools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from rowfeed._errors import DataError
from rowfeed._formats.suffixes import must_be_parquet
from rowfeed._parquet.footer import Footer
from rowfeed._parquet.schema import FileSchema
from rowfeed._storage.files import StoredFile
from rowfeed._storage.listing import Listing
from rowfeed._tables.files.job_output import JOB

# What Spark, Hive, Impala, Delta, macOS and people keep beside the data.
_SCRATCH = re.compile(
    r"_+(te?mp|task_tmp|scratch|staging|impala_insert_staging|spark_metadata|magic|started|committed|checkpoint|"
    r"delta_|change_data|symlink_format|metadata|hoodie|trash|macosx|backup|bak|old|archive|cache)",
    re.IGNORECASE,
)


def refuse_hidden_data(listing: Listing, listed: Collection[str]) -> None:
    """Refuse a folder that is passed over for the `_` in its name, if it seems to hold data that no path has listed."""
    outputs = tuple(file.path.removesuffix(JOB) for file in listing.hidden if posixpath.basename(file.path) == JOB)
    for file in listing.hidden:
        if not must_be_parquet(file.path) or file.path.startswith(outputs) or not listing.takes_in(file.path):
            continue
        *folders, name = listing.names_below(file)
        if name.startswith(("_", ".")) or any(each.startswith(".") or _SCRATCH.match(each) for each in folders):
            continue
        for depth, folder in enumerate(folders, 1):
            if folder.startswith("_") and "=" not in folder and file.path not in listed:
                pattern = f", or give the pattern '{listing.shown('[!_]*')}'" if depth == 1 else ""
                raise DataError(
                    f"{listing.shown(*folders[:depth])} holds Parquet files, but would be passed over because its name "
                    "starts with '_'. To read it, rename it, or add its path to a list of paths. To leave it out, "
                    f"start its name with '.'{pattern}."
                )


def refuse_missing_parts(data: Collection[StoredFile], others: Iterable[StoredFile]) -> None:
    """Refuse a file that is not Parquet, although only a number tells its name from those of the Parquet files."""
    stems = {_stem(file) for file in data}
    forms = {_without_numbers(stem) for stem in stems}
    for file in others:
        # With the same stem, it is what a Parquet file was converted from.
        if _stem(file) not in stems and _without_numbers(_stem(file)) in forms:
            raise DataError(
                f"{file} is named like the dataset's other files, but is not Parquet, so its rows would be missing. "
                "Convert it to Parquet. To leave it out, give a pattern such as '**/*.parquet', or a list of files."
            )


def _stem(file: StoredFile) -> str:
    folder, name = posixpath.split(file.path)
    return f"{folder}/{name.partition('.')[0]}"


def _without_numbers(text: str) -> str:
    return re.sub(r"[0-9]+", "0", text)


def refuse_unrelated_tables(listing: Listing, by_file: Mapping[StoredFile, Footer]) -> None:
    """Refuse subfolders that have few columns in common, as a LeRobot dataset's `data` and `meta`."""
    files = [file for file in listing.files if file in by_file and by_file[file].rows.any()]
    footers = {tuple(listing.names_below(file)): by_file[file] for file in files}
    depth = len(os.path.commonprefix([names[:-1] for names in footers]))  # noqa: RUF071
    schemas: dict[tuple[str, ...], dict[FileSchema, None]] = defaultdict(dict)
    for names, footer in footers.items():
        if "=" not in "".join(names[:-1][: depth + 1]):
            schemas[names[:-1][: depth + 1]][footer.schema] = None
    # Each distinct set of columns, with the first subfolder that has it.
    tables: dict[frozenset[str], tuple[str, ...]] = {}
    for folder, found in schemas.items():
        tables.setdefault(frozenset(path[0] for schema in found for path in schema.nodes), folder)
    for first, second in itertools.combinations(tables, 2):
        if first - second and second - first and 2 * len(first & second) < max(len(first), len(second)):
            places = [listing.shown(*tables[table]) for table in (first, second)]
            # A folder's own files can only be chosen by a pattern.
            repair = next(listing.shown(*tables[table]) for table in (first, second) if len(tables[table]) > depth)
            raise DataError(
                f"{listing.shown()} holds unrelated tables: {places[0]} has columns such as {_some(first - second)}, "
                f"and {places[1]} has {_some(second - first)}. Give the path of the one that you want, such as "
                f"'{repair}'. To join them on purpose, give a list of their paths."
            )


def _some(columns: frozenset[str]) -> str:
    return ", ".join(map(repr, sorted(columns)[:3]))
