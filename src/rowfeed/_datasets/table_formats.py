"""Finds the Delta, Iceberg and Hudi tables that files belong to.

Their folders also hold files that are deleted, replaced or not committed, so reading them as plain
Parquet gives wrong rows without any sign of it.
"""

import posixpath
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from rowfeed._datasets.delta import LOG, DeltaFiles
from rowfeed._errors import DataError, printable, warn
from rowfeed._storage.files import Store, StoredFile
from rowfeed._storage.listing import Listing

# The hidden folder at a table's root. Delta comes first, since a table may be published in other formats too.
_MARKERS = {"Delta": LOG, "Hudi": ".hoodie"}
_ICEBERG_METADATA = re.compile(r"/metadata/[^/]*\.metadata\.json(\.gz)?$")
_OTHER_READERS = {"Iceberg": "PyIceberg", "Hudi": "hudi-rs"}
_STALE_ROWS = "rows that were deleted or replaced"


def live_files(listings: Sequence[Listing], version: int | None = None) -> tuple[list[Listing], DeltaFiles]:
    """Return the listings without the files that a table's log has dropped, and what the logs say of the rest."""
    delta, result = DeltaFiles(version), list[Listing]()
    for listing in listings:
        if listing.files and not listing.named and (tables := _tables(listing)):
            for root, kind in tables.items():
                if kind != "Delta":
                    raise DataError(
                        f"{printable(root)} belongs to an Apache {kind} table, which rowfeed does not read: its files "
                        f"also hold {_STALE_ROWS}. Export the table to plain Parquet with Spark or "
                        f"{_OTHER_READERS[kind]}, and give that folder."
                    )
            listing = replace(listing, files=delta.add(listing, list(tables)))
        result.append(listing)
    if version is not None and not delta:
        raise ValueError(f"version= needs the folder of a Delta table, which {printable(listings[0].root)} is not.")
    _warn_of_named_files(listings)
    return result, delta


def _warn_of_named_files(listings: Sequence[Listing]) -> None:
    """Only warn, and only of local files: whoever names a file means it, and may have its name from the log."""
    stores = {listing.root: listing.files[0].store for listing in listings if listing.named}
    for folder, store in stores.items():
        if store.is_local and (table := _marked_table(store, _ancestry(folder)) or _iceberg_table(store, folder)):
            root, kind = table.popitem()
            repair = " For the table's rows, give its folder." if kind == "Delta" else ""
            warn(f"Files of the {kind} table {printable(root)} are read as they lie, with any {_STALE_ROWS}.{repair}")
            return


def _tables(listing: Listing) -> dict[str, str]:
    """Return, by its root, the kind of each table that some of the listing's files lie in."""
    store, folders = listing.files[0].store, {posixpath.dirname(file.path) for file in listing.files}
    tables: dict[str, str] = {}

    def add(found: dict[str, str]) -> None:
        for root, kind in found.items():
            # A pattern may leave a table out altogether.
            if not any(_is_in(root, known) for known in tables) and any(_is_in(folder, root) for folder in folders):
                tables[root] = kind

    for kind, marker in _MARKERS.items():
        add({file.path.partition(f"/{marker}/")[0]: kind for file in listing.hidden if f"/{marker}/" in file.path})
    if listing.root not in tables:
        add(_marked_table(store, _ancestry(listing.root)[1:]))
    # Hudi marks each partition, whatever its folders are called.
    marks = [file.path for file in listing.hidden if "/.hoodie_partition_metadata" in file.path]
    add(dict.fromkeys(map(posixpath.dirname, marks), "Hudi"))
    add(_iceberg_roots(listing.files))
    for folder in sorted({_ancestry(folder)[-1] for folder in folders}):
        if not any(_is_in(folder, root) for root in tables):
            add(_iceberg_table(store, folder))
    return tables


def _is_in(folder: str, root: str) -> bool:
    return f"{folder}/".startswith(f"{root}/")


def _ancestry(folder: str) -> list[str]:
    """Return the folder and those above it, up to the first that is not named key=value."""
    folders = [folder]
    while "=" in posixpath.basename(folders[-1]):
        folders.append(posixpath.dirname(folders[-1]))
    return folders


def _marked_table(store: Store, folders: Sequence[str]) -> dict[str, str]:
    for folder in folders:
        for kind, marker in _MARKERS.items():
            if _has_folder(store, posixpath.join(folder, marker)):
                return {folder: kind}
    return {}


def _iceberg_table(store: Store, folder: str) -> dict[str, str]:
    """Return the table whose folder `data` this is, or lies in."""
    root, name = posixpath.split(_ancestry(folder)[-1])
    if name == "data" and not root.endswith(":") and _has_folder(store, metadata := posixpath.join(root, "metadata")):
        return _iceberg_roots(store.walk(metadata))
    return {}


def _iceberg_roots(files: Iterable[StoredFile]) -> dict[str, str]:
    return {file.path[: found.start()]: "Iceberg" for file in files if (found := _ICEBERG_METADATA.search(file.path))}


def _has_folder(store: Store, path: str) -> bool:
    # The right to read a folder need not extend to those around it.
    with suppress(PermissionError):
        return store.is_folder(path)
    return False
