"""Reads a CSV file's cells as text: finds its delimiter and header, and checks each row's length."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rowfeed._errors import DataError, printable
from rowfeed._formats.blocks import TextBlock, end_of_lines, read_blocks
from rowfeed._formats.options import TextOptions
from rowfeed._storage.files import StoredFile

_DELIMITERS = ",;\t|"
_HEAD_BYTES, _HEAD_ROWS = 1 << 16, 100
_LINE = re.compile(rb"[^\r\n]*(\r\n|\n|\r|$)")
_BLANK_LINES = re.compile(rb"([ \t,;|]*(\r\n|\n|\r|$))*")
_EXCEL_HINT = re.compile(rb'"?sep=([^"\r\n])"?[,;]*(\r\n|\n|\r)')
_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")
_TITLE_ADVICE = "If there are lines above the header, give their number as skip_rows (--skip-rows)."


class CsvFile:
    def __init__(self, file: StoredFile, options: TextOptions, block_bytes: int) -> None:
        self.file, self._options, self._block_bytes = file, options, block_bytes
        with closing(read_blocks(file, options.encoding, _HEAD_BYTES)) as blocks:
            head = b""
            while head.count(b"\n") + head.count(b"\r") <= 2 * options.skip_rows + 4 and (block := next(blocks, None)):
                head += block.data
        hint = _EXCEL_HINT.match(head)
        start = hint.end() if hint else 0
        for _ in range(options.skip_rows - bool(hint)):
            start = _end(_LINE, head, start)
        start = _end(_BLANK_LINES, head, start) if options.names is None else start
        self.delimiter = options.delimiter or (hint[1].decode() if hint else _guess_delimiter(head[start:]))
        # PyArrow's rules: a quote is special only at the start of a cell.
        others = b"[^" + re.escape(self.delimiter.encode()) + rb"\r\n]"
        record = rb'(?:[^"\r\n]++|(?<!%b)"[^"]*+(?:""[^"]*+)*+"|(?<=%b)")*+' % (others, others)
        self._record, self._records = re.compile(record), re.compile(rb"(?:%b[\r\n])*+" % record)
        self._body = start  # the offset of the first row
        self.names, self._is_spaced = list(options.names or ()), False
        if options.names is None and head[start:].strip():
            self._body = _end(self._record, head, start)
            self.names = self._header(TextBlock(file, 1, head[: self._body]).after(start))

    def cells(self) -> Iterator[tuple[TextBlock, pa.Table]]:
        """Yield each block of the file, with its rows as a table of strings."""
        to_skip = self._body
        for block in read_blocks(self.file, self._options.encoding, self._block_bytes, self._end_of_records):
            body, to_skip = block.after(to_skip), max(0, to_skip - len(block.data))
            if body.data.strip():
                table = self._parse(body)
                if self._is_spaced:
                    table = pa.table([pc.utf8_ltrim(column, " ") for column in table.columns], self.names)
                yield body, table

    def _end_of_records(self, data: bytes) -> int:
        return _end(self._records, data) if b'"' in data else end_of_lines(data)

    def _header(self, line: TextBlock) -> list[str]:
        names = [name.strip() for name in _rows(line.data, self.delimiter)[0]]
        # Where the header has a space after each delimiter, such spaces are no part of the cells.
        self._is_spaced = 0 < line.data.count(f"{self.delimiter} ".encode()) == len(names) - 1
        named = [name for name in names if name]
        if all(map(_NUMBER.fullmatch, named)) and named != list(map(str, range(len(named)))):
            raise DataError(f"{line.place()} holds numbers, not a header. Give the columns' names (--names).")
        if len(named) == 1 and len(names) > 2:
            raise DataError(f"{line.place()} names only one of {len(names)} columns. {_TITLE_ADVICE}")
        names = [name or f"column_{place}" for place, name in enumerate(names)]
        for name, count in Counter(names).items():
            if count > 1:
                raise DataError(
                    f"{line.place()}: {count} columns are called {name!r}. Rename them, or give all names (--names) "
                    "and skip the header with skip_rows (--skip-rows)."
                )
        return names

    def _parse(self, block: TextBlock) -> pa.Table:
        # PyArrow would take the rest of the file for that cell.
        if not block.data.endswith((b"\n", b"\r")) or b'"' in block.data:
            end = self._end_of_records(block.data + b"\n")
            if end <= len(block.data):
                raise DataError(f"{block.place(end)}: a quote opens a cell, and is never closed.")
        wrong: list[Any] = []

        def on_wrong_length(row: Any) -> str:
            if not row.text.strip(f" \t\x1a{self.delimiter}"):
                return "skip"
            wrong.append(row)
            return "error"

        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(block.data),
                pyarrow.csv.ReadOptions(column_names=self.names, use_threads=False, block_size=len(block.data) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=on_wrong_length
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self.names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid as error:
            if not wrong:
                raise DataError(f"{block.place()} or below cannot be read as CSV: {printable(str(error))}") from None
        row = wrong[0]
        found = re.search(rb"(?<![^\r\n])" + re.escape(row.text.encode()) + rb"(?![^\r\n])", block.data)
        raise DataError(
            f"{block.place(found.start() if found else 0)} has {row.actual_columns} cell(s), but the header has "
            f"{row.expected_columns}, split at {self.delimiter!r}: {row.text[:80]!r}. Repair it, or give the "
            f"delimiter. {_TITLE_ADVICE}"
        )


def _end(pattern: re.Pattern[bytes], data: bytes, start: int = 0) -> int:
    found = pattern.match(data, start)
    return found.end() if found else start


def _guess_delimiter(head: bytes) -> str:
    """Return the delimiter that gives the most rows the header's number of cells; failing that, any one number."""

    def score(delimiter: str) -> tuple[bool, int, int]:
        lengths = [len(row) for row in _rows(head, delimiter) if row]
        width = lengths[0] if lengths else 0
        return width > 1, lengths.count(width), width

    best = max(_DELIMITERS, key=score)
    return best if score(best)[0] else ","


def _rows(data: bytes, delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    try:
        reader = csv.reader(io.StringIO(data.decode(), newline=""), delimiter=delimiter, skipinitialspace=True)
        rows += itertools.islice(reader, _HEAD_ROWS)
    except csv.Error:  # a cell beyond the module's limit; the rows before it will do
        pass
    return rows or [[""]]
