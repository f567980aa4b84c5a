"""Notices folders that hold something other than one dataset: several splits, unrelated tables, or hidden data."""

import glob
import itertools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rowfeed._datasets.job_output import JOB
from rowfeed._errors import DataError, printable, warn
from rowfeed._formats.suffixes import must_be_parquet
from rowfeed._parquet.footer import Footer
from rowfeed._parquet.schema import FileSchema
from rowfeed._storage.client import shown
from rowfeed._storage.files import StoredFile
from rowfeed._storage.listing import Listing

_SPLIT = re.compile(r"(?<![a-z])(train|training|test|testing|validation|valid|val|eval|dev)(?![a-z])", re.IGNORECASE)
# What Spark, Hive, Impala, Delta, macOS and others keep beside the data.
_SCRATCH = re.compile(
    r"_+(te?mp|task_tmp|scratch|staging|impala_insert_staging|spark_metadata|magic|started|committed|checkpoint|"
    r"delta_|change_data|symlink_format|metadata|hoodie|trash|macosx)",
    re.IGNORECASE,
)


def check_folder(listing: Listing, footers: Mapping[StoredFile, Footer]) -> None:
    """Warn of, or refuse, what a folder or pattern takes in. Whoever lists several paths means them all."""
    if listing.named:
        return
    names = {file: _names_below(listing, file) for file in listing.files if file in footers}
    _refuse_unrelated_tables(listing, {tuple(names[file]): footers[file] for file in names})
    _warn_of_splits(listing, list(names.values()))


def warn_of_hidden_data(listing: Listing) -> None:
    """Warn of a folder that is passed over for the `_` in its name, although it seems to hold data."""
    outputs = tuple(file.path.removesuffix(JOB) for file in listing.hidden if posixpath.basename(file.path) == JOB)
    for file in listing.hidden:
        if not must_be_parquet(file.path) or file.path.startswith(outputs) or not listing.takes_in(file.path):
            continue
        *folders, name = _names_below(listing, file)
        if name.startswith(("_", ".")) or any(each.startswith(".") or _SCRATCH.match(each) for each in folders):
            continue
        for depth, folder in enumerate(folders, 1):
            if folder.startswith("_") and "=" not in folder:
                warn(
                    f"{_path(listing, *folders[:depth])} holds Parquet files, but is passed over because its name "
                    "starts with '_'. To read it, rename it or give its own path."
                )
                return


def _warn_of_splits(listing: Listing, paths: Sequence[list[str]]) -> None:
    # For each split, its files' paths up to the name that shows it. A folder key=value is a column, and no secret.
    splits: dict[str, list[list[str]]] = defaultdict(list)
    for names in paths:
        for depth, name in enumerate(names, 1):
            if "=" not in name and (found := _SPLIT.search(name)):
                splits[found[1]].append(names[:depth])
                break
    training = next((split for split in splits if split.lower().startswith("train")), None)
    if training and any(not split.lower().startswith("train") for split in splits):
        warn(
            f"{_path(listing)} holds the splits {', '.join(map(repr, splits))}, which are read as one dataset. "
            f"For one of them, give a path such as '{_path(listing, *_pattern(training, splits[training]))}'. "
            "To join them on purpose, give a list of such paths."
        )


def _pattern(split: str, paths: Sequence[list[str]]) -> list[str]:
    """Return the parts of a glob pattern for these paths, whose last names hold the split's."""
    lasts = sorted({names[-1] for names in paths})
    start = os.path.commonprefix(lasts)  # noqa: RUF071
    if len(lasts) == 1 and lasts[0] == split:
        last = split
    elif split in start:
        end = start.index(split) + len(split)
        last = glob.escape(start[: end + (start[end : end + 1] in ("-", "_", "."))]) + "*"
    else:
        last = f"*{split}*"
    if len({len(names) for names in paths}) > 1:
        return ["**", last]
    levels = [set(level) for level in zip(*paths, strict=True)][:-1]
    return [*(glob.escape(level.pop()) if len(level) == 1 else "*" for level in levels), last]


def _refuse_unrelated_tables(listing: Listing, footers: Mapping[tuple[str, ...], Footer]) -> None:
    """Refuse subfolders that have few columns in common, as a LeRobot dataset's `data` and `meta`."""
    footers = {names: footer for names, footer in footers.items() if footer.rows.any()}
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
            places = [_path(listing, *tables[table]) for table in (first, second)]
            # A folder's own files can only be chosen by a pattern.
            repair = next(_path(listing, *tables[table]) for table in (first, second) if len(tables[table]) > depth)
            raise DataError(
                f"{_path(listing)} holds unrelated tables: {places[0]} has columns such as {_some(first - second)}, "
                f"and {places[1]} has {_some(second - first)}. Give the path of the one that you want, such as "
                f"'{repair}'. To join them on purpose, give a list of their paths."
            )


def _some(columns: frozenset[str]) -> str:
    return ", ".join(map(repr, sorted(columns)[:3]))


def _names_below(listing: Listing, file: StoredFile) -> list[str]:
    return file.path[len(listing.root) :].strip("/").split("/")


def _path(listing: Listing, *names: str) -> str:
    return printable(shown(posixpath.join(listing.root, *names)))
