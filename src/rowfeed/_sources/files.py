"""Decides which of the listed files are a dataset's data, and reads their footers."""

import posixpath
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from rowfeed._errors import DataError, printable, warn
from rowfeed._parquet.footer import Footer, FooterReader, NotParquet
from rowfeed._storage.files import StoredFile
from rowfeed._storage.listing import Listing

_PARQUET = (".parquet", ".parq", ".pq")
_OTHER_TABLES = (".csv", ".tsv", ".csv.gz", ".orc", ".avro", ".arrow", ".feather")
_NEVER_PARQUET = (
    *_OTHER_TABLES,
    *(".json", ".jsonl", ".md", ".txt", ".yaml", ".yml", ".toml", ".py", ".ipynb", ".log", ".html", ".pdf"),
    *(".png", ".jpg", ".jpeg", ".webp", ".mp4", ".mkv", ".wav", ".flac", ".mp3", ".npy", ".pt", ".safetensors"),
)


def read_footers(listings: Sequence[Listing]) -> tuple[list[StoredFile], list[Footer]]:
    """The Parquet files, in order, with their footers.

    A file that was named, or is called Parquet, must be Parquet. Any other is data if it proves to be.
    """
    if not listings:
        raise ValueError("The list of paths is empty.")
    candidates = [
        (number, file)
        for number, listing in enumerate(listings)
        for file in listing.files
        if listing.named or not file.path.lower().endswith(_NEVER_PARQUET)
    ]
    reader = FooterReader()

    def read(candidate: tuple[int, StoredFile]) -> Footer | None:
        number, file = candidate
        try:
            return reader.read(file)
        except NotParquet as error:
            if listings[number].named or file.path.lower().endswith(_PARQUET):
                raise DataError(str(error)) from None
            return None

    # Local footers are mostly Python's work, which threads only slow down.
    if all(file.store.is_local for _, file in candidates):
        footers = [read(candidate) for candidate in candidates]
    else:
        with ThreadPoolExecutor(32, thread_name_prefix="rowfeed-footers") as pool:
            footers = list(pool.map(read, candidates))
    found = [(*candidate, footer) for candidate, footer in zip(candidates, footers, strict=True) if footer]
    with_data = {number for number, _, _ in found}
    for number, listing in enumerate(listings):
        _check_the_rest(listing, number in with_data)
    return [file for _, file, _ in found], [footer for _, _, footer in found]


def _check_the_rest(listing: Listing, has_data: bool) -> None:
    if listing.named:
        return
    root = printable(listing.root)
    tables = [file for file in listing.files if file.path.lower().endswith(_OTHER_TABLES)]
    if has_data and tables:
        warn(f"{root} also holds {len(tables)} file(s) in other formats, such as {tables[0]}. Only Parquet is read.")
    if not has_data and tables:
        kind = posixpath.splitext(tables[0].path.removesuffix(".gz"))[1][1:].upper()
        raise DataError(
            f"{root} holds no Parquet files, but {kind} files such as {tables[0]}. Convert them to Parquet."
        )
    if not has_data:
        others = [*listing.files, *listing.hidden]
        seen = f"only others, such as {others[0]}" if others else "or any other: it is empty"
        raise FileNotFoundError(f"{root} holds no Parquet files, {seen}.")
