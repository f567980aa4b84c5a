"""Decides which of the listed files hold the documents, and in which format."""

import hashlib
import posixpath
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TypeVar

from rowfeed._datasets.job_output import Record
from rowfeed._errors import DataError, printable, warn
from rowfeed._jobs.fingerprints import content_digest
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import StoredFile, read_bytes
from rowfeed._storage.listing import Listing
from rowfeed._storage.text import COMPRESSED_SUFFIXES, HEAD_BYTES, open_text

PARQUET, JSON_LINES, TEXT = "Parquet", "JSON Lines", "text"

# A folder is read as the first of these that it holds. Plain .json and .md are often only notes beside the data.
_KINDS = (
    (PARQUET, (".parquet", ".parq", ".pq")),
    (JSON_LINES, (".jsonl", ".ndjson", ".jsonlines", *(f".json{suffix}" for suffix in COMPRESSED_SUFFIXES))),
    (TEXT, (".txt", ".text")),
    (JSON_LINES, (".json",)),
    (TEXT, ()),
)
_RANK_OF_KIND = {PARQUET: 0, JSON_LINES: 1, TEXT: len(_KINDS) - 1}
_OTHER_FORMATS = (".csv", ".tsv", ".arrow", ".feather", ".orc", ".avro", ".xlsx", ".zip", ".tar", ".tgz", ".pdf")
DATA_SUFFIXES = (*(suffix for _, suffixes in _KINDS for suffix in suffixes), *_OTHER_FORMATS, ".md")
_NOTES = re.compile(r"(readme|licen[cs]e|notice|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_TABLE_FILE = re.compile(r"/_delta_log/|/\.hoodie|\.metadata\.json")

Found = TypeVar("Found")


def choose_files(listings: Sequence[Listing]) -> tuple[str, list[Listing]]:
    """The format, and the listings with only their files of it."""
    chosen = [_choose(listing) for listing in listings]
    kind, first = chosen[0]
    for other, listing in chosen:
        if other != kind:
            raise ValueError(
                f"{first.files[0]} is {kind}, but {listing.files[0]} is {other}. Tokenize each format by itself: "
                "TokenDataset takes a list of folders."
            )
    return kind, [listing for _, listing in chosen]


def fingerprint(files: Sequence[StoredFile], names: Sequence[str]) -> Record:
    sizes = [file.size for file in files]
    listed = hashlib.sha256(ascii(list(zip(names, sizes, strict=True))).encode()).hexdigest()[:32]
    return {"files": len(files), "bytes": sum(sizes), "names": listed, "content": content_digest(files)}


def may_be_a_table(listing: Listing) -> bool:
    """Whether a log may say which of the Parquet files count, as in Delta, Hudi and Iceberg."""
    if any(_TABLE_FILE.search(file.path) for file in (*listing.files, *listing.hidden)):
        return True
    # The listing may be of a folder inside the table.
    return "=" in posixpath.basename(listing.root) or any(
        listing.files[0].store.is_folder(posixpath.join(folder, name))
        for folder, name in ((listing.root, "_delta_log"), (posixpath.dirname(listing.root), "metadata"))
    )


def for_each(files: Sequence[StoredFile], read: Callable[[StoredFile], Found]) -> list[Found]:
    if all(file.store.is_local for file in files):
        return [read(file) for file in files]
    return list(ordered_map(read, files))


def head(file: StoredFile) -> bytes:
    with closing(file.store.open(file)) as handle:
        return bytes(read_bytes(handle, 0, min(HEAD_BYTES, file.size)))


def bare_name(path: str) -> str:
    """The file's name in lower case, without the suffix of its compression."""
    name = posixpath.basename(path).lower()
    return posixpath.splitext(name)[0] if name.endswith(COMPRESSED_SUFFIXES) else name


def _choose(listing: Listing) -> tuple[str, Listing]:
    files = [file for file in listing.files if not _NOTES.fullmatch(bare_name(file.path))] or listing.files
    if not files:
        raise FileNotFoundError(f"{printable(listing.root)} holds no files to tokenize.")
    ranks = for_each(files, _rank)
    best = min(ranks)
    if best == len(_KINDS):
        raise DataError(
            f"{files[0]} is not Parquet, JSON Lines or text. Unpack or convert it: `rowfeed reshard` reads CSV, "
            "and rowfeed.tokenize takes any iterable of strings or dicts."
        )
    kind = _KINDS[best][0]
    if others := [file for file, rank in zip(files, ranks, strict=True) if rank != best]:
        warn(
            f"Only the {kind} files of {printable(listing.root)} are tokenized, not {len(others):,} other(s) such as "
            f"{others[0]}. To choose files yourself, give a pattern or a list."
        )
    return kind, replace(listing, files=[file for file, rank in zip(files, ranks, strict=True) if rank == best])


def _rank(file: StoredFile) -> int:
    name = bare_name(file.path)
    for rank, (_, suffixes) in enumerate(_KINDS):
        if name.endswith(suffixes) or file.path.lower().endswith(suffixes):
            return rank
    if name.endswith(_OTHER_FORMATS):
        return len(_KINDS)
    with open_text(file) as stream:
        start = stream.text.read(HEAD_BYTES)
    if start.startswith(b"PAR1\x15"):
        return _RANK_OF_KIND[PARQUET]
    return _RANK_OF_KIND[JSON_LINES if re.match(rb'(\xef\xbb\xbf)?\s*\{ *"', start) else TEXT]
