"""Finds the Delta, Iceberg and Hudi tables that files belong to.

Their folders also hold files that are deleted, replaced or not committed, so reading them as plain
Parquet gives wrong rows without any sign of it.
"""

import functools
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from rowfeed._errors import DataError, printable, warn
from rowfeed._sources.delta import LOG, DeltaFiles
from rowfeed._storage.files import Store
from rowfeed._storage.listing import Listing

_ICEBERG_METADATA = re.compile(r"/metadata/[^/]*\.metadata\.json(\.gz)?$")
_STALE_ROWS = "rows that were deleted or replaced"


def live_files(listings: Sequence[Listing]) -> tuple[list[Listing], DeltaFiles]:
    """The listings without the files that a table's log has dropped, and what the logs say of the rest."""
    delta, result, inside = DeltaFiles(), list[Listing](), list[tuple[str, str]]()
    enclosing = functools.cache(_enclosing_table)
    for listing in listings:
        if not (files := [*listing.files, *listing.hidden]):
            result.append(listing)
            continue
        store = files[0].store
        if listing.named:
            # Whoever names a file means that very file, and may have had its name from the log.
            table = enclosing(store, listing.root)
            inside += [table] if table else []
        elif tables := _tables(store, listing, enclosing):
            for kind, root in tables:
                if kind != "Delta":
                    raise _refusal(kind, root)
            listing = replace(listing, files=delta.add(store, listing, [root for _, root in tables]))
        result.append(listing)
    for kind, root in inside[:1]:
        warn(
            f"Files of the {kind} table {printable(root)} are read as they lie, so they may hold {_STALE_ROWS}."
            + (" For the table's rows, give its folder." if kind == "Delta" else "")
        )
    return result, delta


def _tables(
    store: Store, listing: Listing, enclosing: Callable[[Store, str], tuple[str, str] | None]
) -> list[tuple[str, str]]:
    """The kind and root of each table that the listing's files lie in, or that it is a folder of."""
    kinds: dict[str, str] = {}
    for file in listing.files:
        if found := _ICEBERG_METADATA.search(file.path):
            kinds[file.path[: found.start()]] = "Iceberg"
    # Delta comes last, since a table may be published in the other formats too.
    for marker, kind in (("/.hoodie/", "Hudi"), (f"/{LOG}/", "Delta")):
        for file in listing.hidden:
            root, has_marker, _ = file.path.partition(marker)
            if has_marker and "/_" not in root[len(listing.root) :] and "/." not in root[len(listing.root) :]:
                kinds[root] = kind
    folders = {posixpath.dirname(file.path) for file in listing.files}
    for folder in {listing.root, *(top for top in map(_above_partitions, folders) if top.endswith("/data"))}:
        if not any(f"{folder}/".startswith(f"{root}/") for root in kinds) and (table := enclosing(store, folder)):
            kinds[table[1]] = table[0]
    for file in listing.hidden:
        # Hudi marks each partition, whatever its folders are called.
        folder, name = posixpath.split(file.path)
        if name.startswith(".hoodie_partition_metadata") and not any(folder.startswith(root) for root in kinds):
            kinds[folder] = "Hudi"
    # A pattern may leave a table out altogether.
    return [
        (kind, root)
        for root, kind in sorted(kinds.items())
        if f"{listing.root}/".startswith(f"{root}/") or any(f"{folder}/".startswith(f"{root}/") for folder in folders)
    ]


def _above_partitions(folder: str) -> str:
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    return folder


def _enclosing_table(store: Store, folder: str) -> tuple[str, str] | None:
    """The table that has this folder as its root, or as a folder of its data."""
    top = _above_partitions(folder)
    try:
        for root in dict.fromkeys([top, folder]):
            if store.is_folder(f"{root}/{LOG}"):
                return "Delta", root
        if store.is_folder(f"{top}/.hoodie"):
            return "Hudi", top
        root, name = posixpath.split(top)
        if name == "data" and store.is_folder(f"{root}/metadata"):
            is_iceberg = any(_ICEBERG_METADATA.search(file.path) for file in store.walk(f"{root}/metadata"))
            return ("Iceberg", root) if is_iceberg else None
    except PermissionError:
        # The right to read some files need not extend to the folders around them.
        pass
    return None


def _refusal(kind: str, root: str) -> DataError:
    reader = {"Iceberg": "PyIceberg", "Hudi": "hudi-rs"}[kind]
    return DataError(
        f"{printable(root)} belongs to an Apache {kind} table, which rowfeed does not read: its files also hold "
        f"{_STALE_ROWS}. Export the table to plain Parquet with Spark or {reader}, and give that folder."
    )
