"""Turns the `source` argument, whatever it is, into spans of documents."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from rowfeed._datasets.job_output import check_finished
from rowfeed._errors import printable
from rowfeed._formats.suffixes import Format, format_of
from rowfeed._formats.text import is_splittable
from rowfeed._jobs.inputs import list_inputs
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.tokenize import files as formats
from rowfeed._jobs.tokenize.lines import LineSpan
from rowfeed._jobs.tokenize.parquet import plain_spans
from rowfeed._jobs.tokenize.records import iterable_source, with_types_of
from rowfeed._jobs.tokenize.spans import BLOCK_BYTES, Columns, Source, Span, part_bytes, runs
from rowfeed._jobs.tokenize.text_files import TextFiles
from rowfeed._storage.files import StoredFile
from rowfeed._storage.listing import Listing, PathLike, relative_names

_STORE_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|hf|file)://\S+")
_MORE_THAN_A_WORD = re.compile(r"\w[/.]\w")
_LONGEST_PATH = 4096
_ROWS_AT_ONCE = 1 << 10


def open_source(
    source: Any, output: PathLike, columns: Columns, lines: bool, encoding: str | None, options: JobOptions
) -> Source:
    # If the module was never imported, this cannot be one of its datasets.
    if (module := sys.modules.get("rowfeed._datasets.dataset")) and isinstance(source, module.ParquetDataset):
        from rowfeed._jobs.tokenize.datasets import dataset_source

        return dataset_source(source, columns)
    if isinstance(source, str | os.PathLike):
        source = [source]
    elif isinstance(source, Iterator) and not hasattr(source, "schema"):
        first = list(islice(source, 1))
        source = chain(first, source)
        if not (first and isinstance(first[0], os.PathLike)):
            return iterable_source(source, columns, can_be_read_again=False)
        source = list(source)
    elif not (isinstance(source, list | tuple) and _are_paths(source, options)):
        return iterable_source(_Items(source), columns, not isinstance(source, pa.RecordBatchReader))
    return _file_source(list_inputs(source, output, options), columns, lines, encoding)


def _are_paths(items: Sequence[Any], options: JobOptions) -> bool:
    """A list of strings may be documents or paths. It is paths if every one looks like a path."""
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
    """The documents of anything that is iterable, a table or map-style."""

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
        elif isinstance(source, pa.Array | pa.ChunkedArray):
            yield from _in_python(source)
        elif hasattr(source, "__len__") and not hasattr(source, "__iter__"):
            yield from (source[index] for index in range(len(source)))
        else:
            yield from source


def _in_python(rows: pa.RecordBatch | pa.Array) -> Iterator[Any]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield from rows[start : start + _ROWS_AT_ONCE].to_pylist()


def _file_source(found: Sequence[Listing], columns: Columns, lines: bool, encoding: str | None) -> Source:
    for listing in found:
        check_finished(listing)
    kind, listings = formats.choose_files(found, encoding)
    files = [file for listing in listings for file in listing.files]
    names = relative_names(listings, files)
    spans: Sequence[Span]
    if kind == Format.PARQUET:
        if encoding:
            raise ValueError("encoding does not apply to the input, whose format is Parquet.")
        plain = None if any(map(formats.may_be_a_table, found)) else plain_spans(files, columns)
        if plain is None:
            from rowfeed._datasets.dataset import ParquetDataset
            from rowfeed._jobs.tokenize.datasets import dataset_source

            return dataset_source(ParquetDataset._listed(found), columns)
        spans, columns = plain
    else:
        spans = _text_spans(kind, files, names, lines, encoding)
        if columns.schema is None:
            batches = (block.parse(columns) for span in spans for block in span.blocks(columns))
            columns = with_types_of(next((batch for batch in batches if len(batch.texts)), None), columns)
    unit = {"documents": "lines" if lines else "files"} if kind == Format.TEXT else {}
    # Like every setting that was added after the first release, it is recorded only when it is given.
    given = {"encoding": encoding} if encoding else {}
    return Source(columns, {"source": kind.value, **unit, **given, **formats.fingerprint(files, names)}, spans)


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
