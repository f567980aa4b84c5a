"""Decides which of the listed files are a dataset's data, and reads their footers."""

import posixpath
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from rowfeed._errors import DataError, printable, warn
from rowfeed._formats.suffixes import is_other_table, may_be_parquet, must_be_parquet, suffix_of
from rowfeed._parquet.footer import Footer, FooterReader, NotParquet
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import StoredFile
from rowfeed._storage.listing import Listing

Result = TypeVar("Result")

_SMALL_FILE = 32 << 20
# Names such as 000001_0, part-00001 and a.parquet.zip, as against LICENSE.
_LIKE_DATA = re.compile(r"^[^.]*[0-9][^.]*$|\.parquet\.", re.IGNORECASE)


def read_footers(listings: Sequence[Listing], chosen: slice, int96_unit: str) -> tuple[list[StoredFile], list[Footer]]:
    """The Parquet files, or the chosen of them, in order, with their footers.

    A file that was named, or is called Parquet, must be Parquet. Any other is data if it proves to be.
    """
    if not listings:
        raise ValueError("The list of paths is empty.")
    reader, files = FooterReader(int96_unit), list[StoredFile]()
    unsure = [file for listing in listings if not listing.named for file in listing.files if may_be_parquet(file.path)]
    probed = dict(zip(unsure, _read_all(partial(_probe, reader), unsure), strict=True))
    for listing in listings:
        data = [
            file
            for file in listing.files
            if listing.named or must_be_parquet(file.path) or isinstance(probed.get(file), Footer)
        ]
        _check_the_rest(listing, bool(data))
        files += data
    for file, found in probed.items():
        if isinstance(found, NotParquet) and file.size and _LIKE_DATA.search(posixpath.basename(file.path)):
            warn(f"{found} It is left out.")
            break
    if not files[chosen]:
        raise ValueError(f"There are {len(files):,} Parquet files, and none of them is chosen.")

    def read(file: StoredFile) -> Footer:
        found = probed.get(file) or _probe(reader, file)
        if isinstance(found, NotParquet):
            raise DataError(str(found))
        return found

    return files[chosen], _read_all(read, files[chosen])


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
