"""Opens what `reshard` reads: Parquet by ranges of rows, or CSV and JSON Lines as a stream."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from rowfeed._errors import DataError, printable
from rowfeed._formats.csv_tables import CsvTables
from rowfeed._formats.json_tables import JsonTables
from rowfeed._formats.options import TextOptions
from rowfeed._formats.suffixes import Format, format_of, is_note, may_describe_data
from rowfeed._formats.text import format_by_content
from rowfeed._jobs.fingerprints import content_digest
from rowfeed._jobs.inputs import list_inputs
from rowfeed._jobs.job import Task
from rowfeed._jobs.options import JobOptions
from rowfeed._jobs.parquet_parts import regrouped
from rowfeed._jobs.row_ranges import RowRanges
from rowfeed._runtime.arguments import suggestion
from rowfeed._runtime.caching import cached_property
from rowfeed._runtime.progress import Progress
from rowfeed._storage.files import StoredFile
from rowfeed._storage.listing import Listing, PathLike, relative_names
from rowfeed._tables.dataset import ParquetDataset, open_selection, selection_of
from rowfeed._tables.files.job_output import Record
from rowfeed._tables.memory.frames import tables_in

FORMATS = ("parquet", "csv", "jsonl")
_READ_AS = {Format.PARQUET: "parquet", Format.CSV: "csv", Format.JSON_LINES: "jsonl", Format.JSON: "jsonl"}
_BLOCK_BYTES = 4 << 20


class Shape(NamedTuple):
    schema: pa.Schema
    rows: int
    bytes: int  # in memory, about


class Input(Protocol):
    identity: Record
    files: Sequence[StoredFile]
    ranges: RowRanges | None  # where tasks read their own rows

    @property
    def shape(self) -> Shape: ...

    def by_rows(self, rows: int) -> Iterable[Task]:
        """Return tasks of this many rows. There is at least one."""

    def by_bytes(self, size: int) -> Iterable[Task]: ...


def task_rows(ranges: RowRanges | None, task: Task, step: int) -> Iterable[pa.Table]:
    return ranges.read(task.input["start"], task.input["stop"], step) if ranges else [task.payload]


def open_input(
    source: Any,
    output: PathLike,
    form: str | None,
    columns: list[str] | None,
    text: TextOptions,
    options: JobOptions,
    memory: int,
) -> Input:
    listings = [] if isinstance(source, ParquetDataset) or tables_in(source) else list_inputs(source, output, options)
    form = (form or _format_of(listings, text.encoding)) if listings else "parquet"
    for_csv = text.given().keys() - {"types", "encoding"}
    if misplaced := {"parquet": text.given().keys(), "jsonl": for_csv, "csv": ()}[form]:
        raise ValueError(f"{min(misplaced)} does not apply to the input, whose format is {form}.")
    if form == "parquet":
        return _ParquetInput(RowRanges(open_selection(listings) if listings else selection_of(source), columns))
    return _TextInput(listings, form, columns, text, min(_BLOCK_BYTES, memory // 32 + 1), options.progress)


class _ParquetInput:
    def __init__(self, ranges: RowRanges) -> None:
        self.ranges: RowRanges | None = ranges
        self._ranges, self.identity = ranges, ranges.identity()
        self.files: Sequence[StoredFile] = ranges.selection.table.index.files

    @cached_property
    def shape(self) -> Shape:
        self._row_bytes = self._ranges.row_bytes()
        selection = self._ranges.selection
        schema = self._ranges.schema.with_metadata(selection.table.schema_metadata())
        return Shape(schema, self._ranges.rows, int(self._row_bytes @ selection.group_rows))

    def by_rows(self, rows: int) -> list[Task]:
        return self._tasks([*range(0, self._ranges.rows or 1, rows), self._ranges.rows])

    def by_bytes(self, size: int) -> list[Task]:
        return self._tasks(self._ranges.cuts(self._row_bytes, size))

    def _tasks(self, edges: Sequence[int]) -> list[Task]:
        return [Task({"start": start, "stop": stop}, stop - start) for start, stop in pairwise(edges)]


class _TextInput:
    """CSV or JSON Lines, read twice: first for the types, which any row may change, and then for the values."""

    ranges: RowRanges | None = None

    def __init__(
        self,
        listings: Sequence[Listing],
        form: str,
        columns: list[str] | None,
        text: TextOptions,
        block: int,
        progress: bool,
    ) -> None:
        self.files: Sequence[StoredFile] = [file for listing in listings for file in _text_files(listing, form)]
        self._form, self._columns, self._text, self._block, self._progress = form, columns, text, block, progress
        sizes = list(zip(relative_names(listings, self.files), (file.size for file in self.files), strict=True))
        names = hashlib.sha256(ascii(sizes).encode()).hexdigest()[:32]
        self.identity: Record = {"format": form, "files": names, "content": content_digest(self.files)}

    @cached_property
    def shape(self) -> Shape:
        self._tables = (CsvTables if self._form == "csv" else JsonTables)(self.files, self._text, self._block)
        rows = size = 0
        with closing(Progress("reshard, finding types", "rows", None, 0, (), self._progress)) as progress:
            for table in self._tables.survey():
                # Numbers of one digit take more as int64 than as text.
                rows, size = rows + len(table), size + sum(max(each.nbytes, 8 * len(each)) for each in table.columns)
                progress.advance(len(table), {})
        names = self._tables.names
        if not names:
            raise DataError(f"{self.files[0]} is empty: it has no columns.")
        for name in [*self._text.types, *(self._columns or ())]:
            if name not in names:
                raise ValueError(f"There is no column {name!r}.{suggestion(name, names)} The columns are {names[:50]}.")
        self._schema = self._tables.schema(self._columns)
        return Shape(self._schema, rows, size)

    def by_rows(self, rows: int) -> Iterator[Task]:
        return self._tasks(regrouped(self._tables.read(self._schema), rows))

    def by_bytes(self, size: int) -> Iterator[Task]:
        def joined() -> Iterator[pa.Table]:
            held, held_bytes = list[pa.Table](), 0
            for table in self._tables.read(self._schema):
                if held and held_bytes + table.nbytes > size:
                    yield pa.concat_tables(held)
                    held, held_bytes = [], 0
                held.append(table)
                held_bytes += table.nbytes
            if held:
                yield pa.concat_tables(held)

        return self._tasks(joined())

    def _tasks(self, tables: Iterable[pa.Table]) -> Iterator[Task]:
        start = 0
        version = {"version": 2} if self._tables.is_read_anew else {}
        for table in filter(len, tables):
            yield Task({"start": start, "stop": start + len(table), **version}, len(table), table)
            start += len(table)
        if not start:
            yield Task({"start": 0, "stop": 0}, 0, self._schema.empty_table())


def _format_of(listings: Sequence[Listing], encoding: str | None) -> str:
    """Return the format that the files' names give or, failing that, the first file's content."""
    found: dict[str, StoredFile] = {}
    for listing in listings:
        files = [file for file in listing.files if format_of(file.path) in _READ_AS and not is_note(file.path)]
        # Beside other data, a small .json file is taken to describe it.
        data = [file for file in files if not may_describe_data(file.path, file.size)] or files
        found |= {_READ_AS[format]: file for file in data if (format := format_of(file.path))}
    if len(found) > 1:
        first, second, *_ = found.values()
        raise DataError(
            f"The input mixes formats, as in {first} and {second}. Choose one with a pattern, such as *.csv."
        )
    if found:
        return next(iter(found))
    files = [file for listing in listings for file in listing.files if not is_note(file.path)]
    is_json = files and format_by_content(files[0], encoding) is Format.JSON_LINES
    return "jsonl" if is_json else "parquet"


def _text_files(listing: Listing, form: str) -> list[StoredFile]:
    """Return the files whose names say that they are of this format or, if there are none, say nothing."""
    files = [file for file in listing.files if not is_note(file.path)] or listing.files
    formats = [(file, format_of(file.path)) for file in files]
    by_name = [file for file, format in formats if format and _READ_AS.get(format) == form]
    certain = [file for file in by_name if not may_describe_data(file.path, file.size)]
    unnamed = [file for file, format in formats if listing.named or format not in (*_READ_AS, Format.MARKDOWN)]
    if chosen := certain or by_name or unnamed:
        return chosen
    raise FileNotFoundError(f"{printable(listing.root)} holds no {form} files.")
