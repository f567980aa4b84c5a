"""Turns the `source` argument, whatever it is, into spans of documents."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from rowfeed._errors import DataError, printable
from rowfeed._formats.suffixes import Format, format_of
from rowfeed._formats.text import is_blank, is_splittable
from rowfeed._jobs.inputs import list_inputs
from rowfeed._jobs.job import InputFiles, Job
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.tokenize import files as formats
from rowfeed._jobs.tokenize.chat_tables import RowsWithoutNulls, comes_from_arrow, with_objects_as_json
from rowfeed._jobs.tokenize.lines import LineSpan
from rowfeed._jobs.tokenize.records import iterable_source, with_types_of
from rowfeed._jobs.tokenize.spans import BLOCK_BYTES, Columns, Span, TextSource, part_bytes, runs
from rowfeed._jobs.tokenize.text_files import TextFiles
from rowfeed._parquet.types import types_in
from rowfeed._storage.files import StoredFile
from rowfeed._storage.listing import Listing, PathLike, relative_names
from rowfeed._storage.locate import locate
from rowfeed._tables.files.job_output import JOB, Record, finished_files, read_record
from rowfeed._tables.memory.frames import has_own_format, holds_tables, is_instance, is_table

_STORE_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|hf|file)://\S+")
_MORE_THAN_A_WORD = re.compile(r"\w[/.]\w")
_LONGEST_PATH = 4096
_ROWS_AT_ONCE = 1 << 10


def open_source(
    source: Any, output: PathLike, columns: Columns, lines: bool, encoding: str | None, options: JobOptions
) -> TextSource:
    mends_tables = columns.is_chat and columns.reading > 1
    if mends_tables:
        source = with_objects_as_json(source, columns)
    if is_instance(source, "rowfeed._tables.dataset.ParquetDataset") or _is_read_as_parquet(source, columns):
        from rowfeed._jobs.tokenize.parquet import dataset_source
        from rowfeed._tables.dataset import selection_of

        return dataset_source(selection_of(source), columns)
    if isinstance(source, str | os.PathLike):
        source = [source]
    elif isinstance(source, Iterator) and not hasattr(source, "schema"):
        first = list(islice(source, 1))
        source = chain(first, source)
        if not (first and isinstance(first[0], os.PathLike)):
            return iterable_source(source, columns, can_be_read_again=False)
        source = list(source)
    elif not (isinstance(source, list | tuple) and _are_paths(source, options)):
        items = _Items(source)
        rows = RowsWithoutNulls(items, columns) if mends_tables and comes_from_arrow(source) else items
        return iterable_source(rows, columns, not isinstance(source, pa.RecordBatchReader))
    found = [finished_files(listing) for listing in list_inputs(source, output, options)]
    kind, listings = formats.choose_files(found, encoding)
    if kind is Format.PARQUET:
        if encoding:
            raise ValueError("encoding does not apply to the input, whose format is Parquet.")
        return _parquet_source(found, output, columns, options)
    files = [file for listing in listings for file in listing.files]
    if all(is_blank(file, encoding) for file in files):
        raise _empty(files)
    if kind is Format.TEXT and columns.is_chat:
        raise DataError(f"{files[0]} is plain text, but conversations come as Parquet or JSON Lines.")
    return _text_source(kind, files, relative_names(listings, files), columns, lines, encoding)


def begun_job(output: PathLike, options: JobOptions) -> Record:
    """Return the record of the job that this call goes on with, or an empty one."""
    store, folder = locate(output, options.filesystem, options.storage_options)
    return {} if options.overwrite else read_record(store, posixpath.join(folder, JOB), "job") or {}


def _empty(files: Sequence[StoredFile]) -> DataError:
    others = f", and so are the {len(files) - 1:,} other file(s)" if len(files) > 1 else ""
    return DataError(f"{files[0]} is empty{others}. There is nothing to tokenize: check the step that wrote it.")


def _is_read_as_parquet(source: Any, columns: Columns) -> bool:
    """Return whether a table is read as a dataset. One table of text is an iterable, on which begun jobs depend."""
    if not is_table(source):
        return holds_tables(source)
    if is_instance(source, "datasets.Dataset"):
        # Only its own items have its transform applied, and its JSON decoded.
        kinds = (leaf for kind in source.data.schema.types for leaf in types_in(kind))
        if has_own_format(source) or any(isinstance(kind, pa.BaseExtensionType) for kind in kinds):
            return False
    return columns.is_chat


def _are_paths(items: Sequence[Any], options: JobOptions) -> bool:
    """Return whether a list of strings is paths and not documents: it is if every one looks like a path."""
    if not items or not all(isinstance(item, os.PathLike) or _could_be_a_path(item) for item in items):
        return False
    other = next((item for item in items if isinstance(item, str) and not _looks_like_a_path(item)), None)
    if other is None or options.filesystem is not None:
        return True
    # One wrong path must not turn a list of paths into documents.
    for item in items:
        if isinstance(item, os.PathLike) or (_MORE_THAN_A_WORD.search(item) and os.path.exists(item)):
            raise FileNotFoundError(
                f"The list holds the path {printable(str(item))}, but there is no file or folder {printable(other)}. "
                "If these strings are documents, pass iter(source)."
            )
    return False


def _could_be_a_path(item: Any) -> bool:
    return isinstance(item, str) and 0 < len(item) < _LONGEST_PATH and item.isprintable() and bool(item.strip("./"))


def _looks_like_a_path(text: str) -> bool:
    is_data_file = format_of(text) not in (None, Format.BINARY, Format.SOURCE) and ("/" in text or " " not in text)
    before_pattern = text.partition("*")[0].rpartition("/")[0] if "*" in text else text
    return is_data_file or bool(_STORE_URL.fullmatch(text)) or os.path.exists(os.path.expanduser(before_pattern))


class _Items:
    """Iterates over the documents of anything that is iterable, a table or map-style."""

    def __init__(self, source: Any) -> None:
        if isinstance(source, Mapping):
            keys = printable(", ".join(map(str, islice(source, 5))))
            raise TypeError(f"source is a {type(source).__name__}. Pass one of its values: it has {keys}.")
        if isinstance(source, Set):
            raise TypeError("source is a set, whose order changes from run to run. Pass a list.")
        if isinstance(source, bytes) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
            raise TypeError(
                "source must be a path, a list of paths, a ParquetDataset, or an iterable of strings or dicts, "
                f"not a {type(source).__name__}."
            )
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        source = self._source
        # Iterating a table or a data frame gives its columns or their names.
        if hasattr(source, "__arrow_c_stream__") and (hasattr(source, "columns") or hasattr(source, "schema")):
            for batch in pa.RecordBatchReader.from_stream(source):
                yield from _in_python(batch)
        elif is_instance(source, "datasets.Dataset") and not has_own_format(source):
            # The same items as its own iterator gives, several times as fast.
            for batch in source.iter(_ROWS_AT_ONCE):
                yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
        elif isinstance(source, pa.Array | pa.ChunkedArray):
            yield from _in_python(source)
        elif hasattr(source, "__len__") and not hasattr(source, "__iter__"):
            yield from (source[index] for index in range(len(source)))
        else:
            yield from source


def _in_python(rows: pa.RecordBatch | pa.Array) -> Iterator[Any]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield from rows[start : start + _ROWS_AT_ONCE].to_pylist()


def _parquet_source(listings: Sequence[Listing], output: PathLike, columns: Columns, options: JobOptions) -> TextSource:
    # These are slow to import, and only Parquet needs them.
    from rowfeed._jobs.tokenize.parquet import DATASET, dataset_source, files_source
    from rowfeed._tables.dataset import open_selection

    selection = open_selection(listings)
    if not selection.table.rows:
        raise _empty([file for listing in listings for file in listing.files])
    # A job goes on in the way that it began.
    if selection.table.live_rows or begun_job(output, options).get("inputs", {}).get("source") == DATASET:
        return dataset_source(selection, columns)
    files = selection.table.index.files
    names = dict(zip(files, relative_names(listings, files), strict=True))

    def identify(some: Sequence[StoredFile]) -> Record:
        return {"source": Format.PARQUET.value, **formats.fingerprint(some, [names[file] for file in some])}

    return files_source(selection, columns, identify)


def _text_source(
    kind: Format, files: list[StoredFile], names: list[str], columns: Columns, lines: bool, encoding: str | None
) -> TextSource:
    spans = _text_spans(kind, files, names, lines, encoding)
    identity: Record = {"source": kind.value}
    if kind is Format.TEXT:
        identity["documents"] = "lines" if lines else "files"
    if encoding:
        identity["encoding"] = encoding
    source = TextSource(columns, identity | formats.fingerprint(files, names), spans)
    if columns.schema is None:
        columns = with_types_of(source.first_batch(), columns)

    def input_files(job_for: Callable[[TextSource], Job]) -> InputFiles:
        name_of = dict(zip(files, names, strict=True))

        def job_for_files(some: Sequence[StoredFile]) -> Job:
            return job_for(_text_source(kind, list(some), [name_of[file] for file in some], columns, lines, encoding))

        return InputFiles(files, job_for_files)

    return replace(source, columns=columns, input_files=input_files)


def _text_spans(
    kind: Format, files: list[StoredFile], names: list[str], lines: bool, encoding: str | None
) -> list[Span]:
    if kind == Format.TEXT and not lines:
        groups = runs(zip(files, names, strict=True), lambda pair: pair[0].size + 1024, lambda _: BLOCK_BYTES)
        return [TextFiles([file for file, _ in group], [name for _, name in group], encoding) for group in groups]
    step = part_bytes(sum(file.size for file in files))
    spans: list[Span] = []
    splittable = formats.for_each(files, partial(is_splittable, encoding=encoding))
    for file, name, can_split in zip(files, names, splittable, strict=True):
        whole = LineSpan(file, name, kind is Format.JSON_LINES, encoding)
        starts = range(0, file.size, step)
        ranges = (replace(whole, start=start, stop=min(start + step, file.size)) for start in starts)
        spans += ranges if can_split else [whole]
    return spans
