"""Checks the arguments that say what a job reads."""

import os
import posixpath
from dataclasses import replace
from typing import Any

from rowfeed._formats.suffixes import Format, format_of, is_note
from rowfeed._jobs.options import JobOptions
from rowfeed._storage.files import StoredFile
from rowfeed._storage.listing import Listing, PathLike, Paths, list_paths
from rowfeed._storage.locate import locate
from rowfeed._tables.files.stored_splits import refuse_mixed_splits

_TEXT = (Format.JSON_LINES, Format.JSON, Format.CSV, Format.TEXT)


def list_inputs(paths: Paths, output: PathLike | None, options: JobOptions) -> list[Listing]:
    """List the input's files, less the job's own where its output lies inside the input's folder."""
    listings = list_paths(paths, options.filesystem, options.storage_options)
    if output is not None:
        listings = _without_output(listings, output, options)
    # Parquet is checked when it is opened.
    for listing in listings:
        if all(format_of(file.path) is not Format.PARQUET for file in listing.files):
            texts = [file for file in listing.files if format_of(file.path) in _TEXT and not is_note(file.path)]
            refuse_mixed_splits(listing, texts, are_documents=True)
    return listings


def _without_output(listings: list[Listing], output: PathLike, options: JobOptions) -> list[Listing]:
    folder = posixpath.join(locate(output, options.filesystem, options.storage_options)[1], "")
    if any(posixpath.join(listing.root, "").startswith(folder) and not listing.named for listing in listings):
        raise ValueError(f"The output folder, {os.fspath(output)!r}, holds the input. Choose another.")

    def outside(files: list[StoredFile]) -> list[StoredFile]:
        return [file for file in files if not file.path.startswith(folder)]

    return [
        each if each.named else replace(each, files=outside(each.files), hidden=outside(each.hidden))
        for each in listings
    ]


def column_names(argument: str, names: Any) -> list[str]:
    listed = [names] if isinstance(names, str) else names
    if not isinstance(listed, list | tuple) or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{argument} must be a list of column names, not {names!r}.")
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"{argument} must name one or more columns, each once, not {names!r}.")
    return list(listed)
