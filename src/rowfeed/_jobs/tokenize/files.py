"""Decides which of the listed files hold the documents, and in which format."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from rowfeed._errors import DataError, printable, warn
from rowfeed._formats.suffixes import Format, format_of, is_compressed, is_note, is_other_table, may_describe_data
from rowfeed._formats.text import format_by_content
from rowfeed._jobs.fingerprints import content_digest
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import StoredFile
from rowfeed._storage.listing import Listing
from rowfeed._tables.files.job_output import Record

# A folder is read as the first of these that it holds. Plain .json and .md are often only notes beside the data, so
# they come late: .md ranks with all other files that start like text.
_RANKS = (Format.PARQUET, Format.JSON_LINES, Format.TEXT, Format.JSON, Format.MARKDOWN)
_READ_AS = {Format.JSON: Format.JSON_LINES, Format.MARKDOWN: Format.TEXT}

Found = TypeVar("Found")


def choose_files(listings: Sequence[Listing], encoding: str | None) -> tuple[Format, list[Listing]]:
    """Return the format, and the listings with only their files of that format."""
    chosen = [_choose(listing, encoding) for listing in listings]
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


def for_each(files: Sequence[StoredFile], read: Callable[[StoredFile], Found]) -> list[Found]:
    if all(file.store.is_local for file in files):
        return [read(file) for file in files]
    return list(ordered_map(read, files))


def _choose(listing: Listing, encoding: str | None) -> tuple[Format, Listing]:
    files = [file for file in listing.files if not is_note(file.path)] or listing.files
    if not files:
        raise FileNotFoundError(f"{printable(listing.root)} holds no files to tokenize.")
    ranks = for_each(files, partial(_rank, encoding))
    best = min(ranks)
    if best == len(_RANKS):
        raise DataError(
            f"{files[0]} is not Parquet, JSON Lines or text. Unpack or convert it: `rowfeed reshard` reads CSV, "
            "and rowfeed.tokenize takes any iterable of strings or dicts."
        )
    kind = _READ_AS.get(_RANKS[best], _RANKS[best])
    others = [file for file, rank in zip(files, ranks, strict=True) if rank != best]
    # Opening Parquet sees to other tables.
    others = [file for file in others if not (kind is Format.PARQUET and is_other_table(file.path))]
    if data := [file for file in others if _may_hold_documents(file, kind)]:
        raise DataError(
            f"{printable(listing.root)} holds {kind} files, but also {len(data):,} other(s) that may hold documents, "
            f"such as {data[0]}. Choose the files with a pattern or a list, and tokenize each format by itself."
        )
    if others:
        warn(
            f"Only the {kind} files of {printable(listing.root)} are tokenized, not {len(others):,} other(s) such as "
            f"{others[0]}. To choose files yourself, give a pattern or a list."
        )
    return kind, replace(listing, files=[file for file, rank in zip(files, ranks, strict=True) if rank == best])


def _may_hold_documents(file: StoredFile, beside: Format) -> bool:
    format = format_of(file.path)
    if format is Format.MARKDOWN and beside is Format.TEXT:
        return True
    return format not in (Format.BINARY, Format.SOURCE) and not may_describe_data(file.path, file.size)


def _rank(encoding: str | None, file: StoredFile) -> int:
    format = format_of(file.path)
    if format is Format.JSON and is_compressed(file.path):
        format = Format.JSON_LINES
    elif format in (None, Format.MARKDOWN, Format.SOURCE):
        format = format_by_content(file, encoding)
        format = Format.MARKDOWN if format is Format.TEXT else format
    return _RANKS.index(format) if format in _RANKS else len(_RANKS)
