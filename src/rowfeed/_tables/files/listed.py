"""Decides which of the listed files are a dataset's data, and reads their footers."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from types import MappingProxyType
from typing import TypeVar

import numpy as np

from rowfeed._arrays import Array
from rowfeed._errors import DataError, printable, warn
from rowfeed._formats.suffixes import is_other_table, may_be_parquet, must_be_parquet, suffix_of
from rowfeed._parquet.footer import Footer, FooterReader, NotParquet
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import StoredFile
from rowfeed._storage.listing import Listing, relative_names
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.files.folders import refuse_hidden_data, refuse_missing_parts, refuse_unrelated_tables
from rowfeed._tables.files.job_output import finished_files
from rowfeed._tables.files.partitions import partitions_in
from rowfeed._tables.files.table_formats import live_files
from rowfeed._tables.memory.reader import MemoryRows

Result = TypeVar("Result")

_SMALL_FILE = 32 << 20
# Names such as 000001_0, part-00001 and a.parquet.zip, as against LICENSE.
_LIKE_DATA = re.compile(r"^[^.]*[0-9][^.]*$|\.parquet\.", re.IGNORECASE)


class ListedFiles:
    """What a dataset's paths stand for, before any file is opened."""

    # The rows of those files that stand for tables in memory.
    memory_rows: Mapping[StoredFile, MemoryRows] = MappingProxyType({})

    def __init__(self, listings: Sequence[Listing], int96_unit: str = "ns", version: int | None = None) -> None:
        if not listings:
            raise ValueError("The list of paths is empty.")
        self.listings, self.delta = live_files([finished_files(listing) for listing in listings], version)
        # A Delta table's times are microseconds, however its files store them.
        self.int96_unit = "us" if self.delta else int96_unit
        paths = {file.path for listing in self.listings for file in listing.files}
        for listing in () if self.delta else self.listings:
            refuse_hidden_data(listing, paths)
        # A file that was named, or is called Parquet, must be Parquet. Any other is data if it proves to be.
        self._sure = {file for each in self.listings for file in each.files if each.named or must_be_parquet(file.path)}
        every = (file for listing in self.listings for file in listing.files)
        self.candidates = [file for file in every if file in self._sure or may_be_parquet(file.path)]

    def partition_keys(self, files: Sequence[StoredFile], others: Sequence[StoredFile] = ()) -> dict[str, SourceColumn]:
        """Return the keys, with a value for each of `files`. The values of `others` count only for the keys' types."""
        every = [*files, *others]
        found = self.delta.partitions(every) if self.delta else partitions_in(relative_names(self.listings, every))
        return {
            key: SourceColumn((key,), values.type, values.null_count > 0, by_file=values[: len(files)])
            for key, values in found.items()
        }

    def read_footers(self, chosen: slice, excluded: Set[StoredFile]) -> tuple[list[StoredFile], list[Footer]]:
        """Return the Parquet files that are not excluded, or the chosen of them, in order, with their footers."""
        reader = FooterReader(self.int96_unit)
        unsure = [file for file in self.candidates if file not in self._sure and file not in excluded]
        probed = dict(zip(unsure, _read_all(partial(_probe, reader), unsure), strict=True))
        data = self._sure | excluded | {file for file, found in probed.items() if isinstance(found, Footer)}
        strays = {
            file: found
            for file, found in probed.items()
            if isinstance(found, NotParquet) and file.size and _LIKE_DATA.search(posixpath.basename(file.path))
        }
        tables = [file for listing in self.listings for file in listing.files if is_other_table(file.path)]
        if others := [file for file in [*strays, *tables] if file not in data]:
            refuse_missing_parts(data, others)
        for listing in self.listings:
            _check_the_rest(listing, not data.isdisjoint(listing.files))
        if strays:
            warn(f"{next(iter(strays.values()))} It is left out.")
        files = [file for file in self.candidates if file in data and file not in excluded]
        if not files[chosen]:
            raise ValueError(f"There are {len(files):,} Parquet files, and none of them is chosen.")

        def read(file: StoredFile) -> Footer:
            found = probed.get(file) or _probe(reader, file)
            if isinstance(found, NotParquet):
                raise DataError(str(found))
            return found

        footers = _read_all(read, files[chosen])
        by_file = dict(zip(files[chosen], footers, strict=True))
        for listing in () if self.delta else self.listings:
            refuse_unrelated_tables(listing, by_file)
        return files[chosen], footers

    def rows_left_out(self, files: Sequence[StoredFile], excluded: Set[StoredFile]) -> Array:
        """Return, for each of the opened files, the rows in the excluded files before it, which this opens."""
        opened, reader = set(files), FooterReader()
        places = [place for place, file in enumerate(self.candidates) if file in opened]

        def count(file: StoredFile) -> int:
            try:
                return int(reader.read(file).rows.sum()) if file in excluded else 0
            except DataError as error:
                if isinstance(error, NotParquet) and file not in self._sure:
                    return 0
                raise DataError(
                    f"{error} where= excludes it, but RowIndex and a split by it count the rows of all files."
                ) from None

        return np.cumsum([0, *_read_all(count, self.candidates[: places[-1]])])[places]


def _probe(reader: FooterReader, file: StoredFile) -> Footer | NotParquet:
    try:
        return reader.read(file)
    except NotParquet as error:
        return error.with_traceback(None)


def _read_all(read: Callable[[StoredFile], Result], files: Sequence[StoredFile]) -> list[Result]:
    # The footers of small local files are mostly Python's work, which threads only slow down.
    if all(file.store.is_local for file in files) and sum(file.size for file in files) <= _SMALL_FILE * len(files):
        return [read(file) for file in files]
    return list(ordered_map(read, files))


def _check_the_rest(listing: Listing, has_data: bool) -> None:
    if listing.named:
        return
    root = printable(listing.root)
    tables = [file for file in listing.files if is_other_table(file.path)]
    if has_data and tables:
        warn(f"{root} also holds {len(tables)} file(s) in other formats, such as {tables[0]}. Only Parquet is read.")
    if not has_data and tables:
        kind = suffix_of(tables[0].path)[1:].upper()
        raise DataError(
            f"{root} holds no Parquet files, but {kind} files such as {tables[0]}. Convert them to Parquet."
        )
    if not has_data:
        others = [*listing.files, *listing.hidden]
        seen = f"only others, such as {others[0]}" if others else "or any other: it is empty"
        raise FileNotFoundError(f"{root} holds no Parquet files, {seen}.")
