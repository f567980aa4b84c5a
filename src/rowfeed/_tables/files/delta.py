"""Delta tables: `deltalake` reads the log, and rowfeed the files that it names."""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from rowfeed._errors import DataError, printable
from rowfeed._parquet import types
from rowfeed._parquet.footer import Footer
from rowfeed._parquet.index import Index
from rowfeed._parquet.schema import FileSchema
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import Store, StoredFile, read_file
from rowfeed._storage.listing import Listing, natural_order
from rowfeed._tables.filters import bitmaps

LOG = "_delta_log"

_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
# A reader must refuse a table with a feature that it does not know.
_KNOWN_FEATURES = {"columnmapping", "deletionvectors", "timestampntz", "typewidening", "v2checkpoint"}
_KNOWN_FEATURES |= {"vacuumprotocolcheck", "varianttype"}
# These names become local paths, so they admit no "..".
_VERSIONED = re.compile(rf"{LOG}/([0-9]{{20}})\.[\w.-]+$")
_SIDE_FILE = re.compile(rf"^({LOG}/_sidecars/[\w.-]+\.parquet|(\w+/)?deletion_vector_[\w-]+\.bin)$")
_REWRITE = "Export the table to plain Parquet, and give that folder."


@dataclass(frozen=True)
class _Snapshot:
    """One version of a table."""

    root: str
    schema: pa.Schema
    logical_names: dict[str, str] | None  # by their names in the files, under column mapping
    numbers: dict[str, int]  # of the live files, by path
    partitions: dict[str, pa.Array]  # [live files]
    live_rows: dict[str, pa.Array]  # for a file with a deletion vector, a bool for each of its first rows


class DeltaFiles:
    """What the logs say of a dataset's files. It is false if none lies in a Delta table."""

    def __init__(self, version: int | None) -> None:
        self._version = version  # None for the latest
        self._by_root: dict[str, _Snapshot] = {}
        self._by_path: dict[str, _Snapshot] = {}

    def __bool__(self) -> bool:
        return bool(self._by_root)

    def add(self, listing: Listing, roots: Sequence[str]) -> list[StoredFile]:
        """Return the listing's files, without those in these tables that are not live."""
        store, listed = listing.files[0].store, {file.path: file for file in listing.files}
        files = [file for file in listing.files if not file.path.startswith(tuple(f"{root}/" for root in roots))]
        for root in roots:
            if root not in self._by_root:
                self._by_root[root] = _read_snapshot(store, root, self._version)
            snapshot = self._by_root[root]
            live = [path for path in snapshot.numbers if path.startswith(f"{listing.root.rstrip('/')}/")]
            if unlisted := set(live) - set(listed):
                # Either a pattern left them out, or they are gone.
                for path in sorted(unlisted - {file.path for file in store.walk(listing.root)})[:1]:
                    repair = "Restore it, or open the dataset again if the table was being written."
                    if self._version is not None:
                        repair = f"VACUUM may have deleted the files of version {self._version}. Give a later one."
                    raise DataError(
                        f"{printable(path)} is part of the Delta table {printable(root)}, but is missing. {repair}"
                    )
            files += [listed[path] for path in live if path in listed]
            self._by_path.update(dict.fromkeys(live, snapshot))
        if not files:
            which = "latest version" if self._version is None else f"version {self._version}"
            raise DataError(f"{printable(listing.root)} holds no rows of its Delta table's {which}.")
        return sorted(files, key=lambda file: natural_order(file.path))

    @property
    def schema(self) -> pa.Schema:
        return next(iter(self._by_root.values())).schema

    def partitions(self, files: Sequence[StoredFile]) -> dict[str, pa.Array]:
        """Return each partition key's value for each file, all of which must lie in tables that are alike."""
        first = next(iter(self._by_root.values()))
        for file in files:
            snapshot = self._by_path.get(file.path)
            if not snapshot or snapshot.schema != first.schema or list(snapshot.partitions) != list(first.partitions):
                raise DataError(
                    f"{file} cannot be one dataset with the Delta table {printable(first.root)}, being outside any "
                    "table of the same schema and partition columns. Open them separately, and join them with Mix."
                )
        places = [(self._by_path[file.path], self._by_path[file.path].numbers[file.path]) for file in files]
        return {
            key: pa.concat_arrays([snapshot.partitions[key].slice(number, 1) for snapshot, number in places])
            for key in first.partitions
        }

    def renamed(self, files: Sequence[StoredFile], footers: Sequence[Footer]) -> list[Footer]:
        """Return the footers, with the names that the table gives their columns."""
        schemas: dict[tuple[str, FileSchema], FileSchema] = {}
        result = []
        for file, footer in zip(files, footers, strict=True):
            snapshot = self._by_path[file.path]
            if snapshot.logical_names is not None:
                if (snapshot.root, footer.schema) not in schemas:
                    schemas[snapshot.root, footer.schema] = footer.schema.renamed(snapshot.logical_names)
                footer = replace(footer, schema=schemas[snapshot.root, footer.schema])
            result.append(footer)
        return result

    def live_rows(self, index: Index) -> dict[int, bytes]:
        """Return, for each row group with deleted rows, a shrunk bitmap of the others."""
        result = {}
        for number, file in enumerate(index.files):
            live = self._by_path[file.path].live_rows.get(file.path)
            if live is None:
                continue
            first, end = np.searchsorted(index.file, [number, number + 1]).tolist()
            if len(live) > index.rows[first:end].sum():
                raise DataError(f"{file} has fewer rows than its deletion vector. Restore the file.")
            for group in range(first, end):
                rows = int(index.rows[group])
                mask, live = live[:rows].to_numpy(zero_copy_only=False), live[rows:]
                if not mask.all():
                    result[group] = bitmaps.shrink(bitmaps.pack([mask, np.ones(rows - len(mask), bool)], rows))
        return result


def refuse_deleted_rows(store: Store, root: str, files: Sequence[StoredFile]) -> None:
    """Raise a `DataError` if some of a table's files, read as they lie, would give rows that it no longer has."""
    snapshot = _read_snapshot(store, root, None)
    for file in files:
        if file.path not in snapshot.numbers or file.path in snapshot.live_rows:
            raise DataError(
                f"{file} holds rows that are not in the Delta table {printable(root)}: they were deleted or replaced, "
                "or never committed. Give the table's folder, with where= for some of its rows, or version= for an "
                "earlier state."
            )


def _read_snapshot(store: Store, root: str, version: int | None) -> _Snapshot:
    name = printable(root)
    try:
        import deltalake
    except ImportError as error:
        raise DataError(
            f"{name} is a Delta table, whose files also hold rows that were deleted or replaced. "
            "Reading it needs deltalake: pip install 'rowfeed[delta]'."
        ) from error
    with ExitStack() as copies:
        # A copy lets any store serve a table, with its own credentials and retries. deltalake also
        # misreads a local path that has a percent sign.
        in_place = store.is_local and "%" not in root
        folder = root if in_place else copies.enter_context(_copy_of_log(store, root, version))
        try:
            table = deltalake.DeltaTable(folder, version)
            features, metadata = table.protocol().reader_features or [], table.metadata()
            schema, added = pa.schema(table.schema().to_arrow()), pa.table(table.get_add_actions(flatten=False))
            with_vectors = table
            if any(map(_is_type_widening, features)):
                folder = copies.enter_context(_copy_of_log(store, root, table.version())) if in_place else folder
                _drop_type_widening(folder, table)
                with_vectors = deltalake.DeltaTable(folder, table.version() + 1)
            vectors = pa.table(with_vectors.deletion_vectors())
            uri = unquote(with_vectors.table_uri).rstrip("/")
        except Exception as error:  # deltalake raises plain Exception too
            problem = " ".join(str(error).replace(folder, root).split())
            at = "" if version is None else f" at version={version}"
            raise DataError(f"The log of the Delta table {name} cannot be read{at}: {printable(problem)}") from error
    if version is not None and table.version() != version:
        raise DataError(f"The Delta table {name} has no version={version}. Its latest is {table.version()}.")
    for feature in features:
        if feature.lower().removesuffix("-preview") not in _KNOWN_FEATURES:
            raise DataError(f"The Delta table {name} uses {feature!r}, which rowfeed does not read. {_REWRITE}")

    def path_of(encoded: str) -> str:
        path = unquote(encoded)
        for prefix in (uri, root, f"file://{root}", f"file:{root}"):
            path = path.removeprefix(f"{prefix}/")
        if path.startswith(("/", "file:")) or "://" in path or ".." in path.split("/"):
            raise DataError(f"The Delta table {name} has files outside its folder, as a shallow clone does. {_REWRITE}")
        return f"{root}/{path}"

    keys = metadata.partition_columns if len(added) else []
    return _Snapshot(
        root,
        pa.schema(pa.field(field.name, types.plain_form(field.type), field.nullable) for field in schema),
        _logical_names(name, schema, metadata.configuration.get("delta.columnMapping.mode", "none").lower()),
        {path_of(path): number for number, path in enumerate(added["path"].to_pylist() if len(added) else [])},
        {key: added["partition"].combine_chunks().field(key).cast(schema.field(key).type) for key in keys},
        {
            path_of(path.as_py()): rows.values
            for path, rows in zip(vectors["filepath"], vectors["selection_vector"], strict=True)
        },
    )


def _logical_names(name: str, schema: pa.Schema, mode: str) -> dict[str, str] | None:
    if mode == "none":
        return None
    if mode != "name" or any(_physical_name(inner) != inner.name for field in schema for inner in _inner(field.type)):
        how = "by id" if mode != "name" else "for the fields of a struct"
        raise DataError(f"The Delta table {name} uses column mapping {how}, which rowfeed does not read. {_REWRITE}")
    return {_physical_name(field): field.name for field in schema}


def _physical_name(field: pa.Field) -> str:
    return str((field.metadata or {}).get(_PHYSICAL_NAME, field.name.encode()).decode())


def _inner(kind: pa.DataType) -> Iterator[Any]:
    for field in map(kind.field, range(kind.num_fields)):
        yield field
        yield from _inner(field.type)


def _is_type_widening(feature: str) -> bool:
    return feature.lower().startswith("typewidening")


def _drop_type_widening(copy: str, table: Any) -> None:
    """Add a version without that feature to a copy of the log. With it, deltalake gives no deletion vectors."""
    protocol = table.protocol()
    action = {
        "minReaderVersion": protocol.min_reader_version,
        "minWriterVersion": protocol.min_writer_version,
        "readerFeatures": [each for each in protocol.reader_features if not _is_type_widening(each)],
        "writerFeatures": [each for each in protocol.writer_features if not _is_type_widening(each)],
    }
    Path(copy, LOG, f"{table.version() + 1:020}.json").write_text(json.dumps({"protocol": action}))


@contextmanager
def _copy_of_log(store: Store, root: str, version: int | None) -> Iterator[str]:
    """Yield a temporary folder with the table's deletion vectors, and its log up to a version."""
    files = {file.path[len(root) + 1 :]: file for file in store.walk(root)}
    versions = {
        name: int(found[1]) for name in files if (found := _VERSIONED.match(name)) and ".compacted." not in name
    }
    versions = {name: number for name, number in versions.items() if version is None or number <= version}
    # Nothing before the last checkpoint is needed. One in several parts may still lack some.
    start = max((versions[name] for name in versions if name.endswith(".checkpoint.parquet")), default=0)
    needed = [name for name, number in versions.items() if number >= start] + list(filter(_SIDE_FILE.search, files))
    with tempfile.TemporaryDirectory(prefix="rowfeed-delta-") as folder:

        def copy(name: str) -> None:
            target = Path(folder, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(read_file(files[name]))

        list(ordered_map(copy, needed))
        yield folder
