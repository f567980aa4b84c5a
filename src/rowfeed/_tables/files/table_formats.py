"""Finds the Delta, Iceberg and Hudi tables that files belong to.

Their folders also hold files that are deleted, replaced or not committed, so reading them as plain
Parquet gives wrong rows without any sign of it.
"""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from rowfeed._errors import DataError, printable
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import Store, StoredFile, read_file
from rowfeed._storage.listing import Listing, natural_order
from rowfeed._tables.files.delta import LOG, DeltaFiles, refuse_deleted_rows

# The hidden folder at a table's root. Delta comes first, since a table may be published in other formats too.
_MARKERS = {"Delta": LOG, "Hudi": ".hoodie"}
_ICEBERG_METADATA = re.compile(r"/metadata/[^/]*\.metadata\.json(\.gz)?$")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_OTHER_READERS = {"Iceberg": "PyIceberg", "Hudi": "hudi-rs"}
_STALE_ROWS = "rows that were deleted or replaced"


def live_files(listings: Sequence[Listing], version: int | None = None) -> tuple[list[Listing], DeltaFiles]:
    """Return the listings without the files that a table's log has dropped, and what the logs say of the rest."""
    delta, result = DeltaFiles(version), list[Listing]()
    for listing in listings:
        if listing.files and not listing.named and (tables := _tables(listing)):
            for root, kind in tables.items():
                if kind != "Delta":
                    raise _not_read(root, kind)
            listing = replace(listing, files=delta.add(listing, list(tables)))
        result.append(listing)
    if version is not None and not delta:
        raise ValueError(f"version= needs the folder of a Delta table, which {printable(listings[0].root)} is not.")
    _check_named_files([listing.files[0] for listing in listings if listing.named])
    return result, delta


def _not_read(root: str, kind: str) -> DataError:
    return DataError(
        f"{printable(root)} belongs to an Apache {kind} table, which rowfeed does not read: its files also hold "
        f"{_STALE_ROWS}. Export the table to plain Parquet with Spark or {_OTHER_READERS[kind]}, and give that folder."
    )


def _check_named_files(files: Sequence[StoredFile]) -> None:
    """Refuse files of a table that may hold deleted rows. The user may have the names of live ones from its log."""
    named: dict[tuple[Store, str], list[StoredFile]] = defaultdict(list)
    for file in files:
        # All these tables have a UUID in each file's name, which spares other remote files the requests.
        if not (file.store.is_local or _UUID.search(posixpath.basename(file.path))):
            continue
        folders = _ancestry(posixpath.dirname(file.path))
        # Under column mapping, Delta names its folders with two random letters. So are some repositories of the Hub.
        if file.store.is_local and len(posixpath.basename(folders[-1])) == 2:
            folders.append(posixpath.dirname(folders[-1]))
        for folder in folders:
            named[file.store, folder].append(file)

    def check(place: tuple[Store, str]) -> None:
        store, folder = place
        is_top = _ancestry(folder) == [folder]
        tables = _marked_table(store, [folder])
        if not tables and is_top:
            tables = _iceberg_table(store, folder)
        for root, kind in tables.items():
            if kind == "Delta":
                refuse_deleted_rows(store, root, named[place])
            elif kind != "Iceberg" or not _has_only_appends(store, root):
                raise _not_read(root, kind)

    list(map(check, named) if all(file.store.is_local for file in files) else ordered_map(check, list(named)))


def _has_only_appends(store: Store, root: str) -> bool:
    """Return whether an Iceberg table's latest metadata shows that no row was ever deleted or rewritten."""
    files = [file for file in store.walk(f"{root}/metadata") if _ICEBERG_METADATA.search(file.path)]
    try:
        snapshots = json.loads(read_file(max(files, key=lambda file: natural_order(file.path))))["snapshots"]
        has_first = any(snapshot.get("parent-snapshot-id") is None for snapshot in snapshots)
        return has_first and all(snapshot["summary"]["operation"] == "append" for snapshot in snapshots)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return False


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
