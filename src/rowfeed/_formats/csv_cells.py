"""Reads a CSV file's cells as text: finds its delimiter, quoting and header, and checks each row's length."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rowfeed._errors import DataError, printable
from rowfeed._formats.blocks import TextBlock, read_blocks
from rowfeed._formats.csv_dialect import Dialect, end_of
from rowfeed._formats.csv_header import TITLE_ADVICE, column_names
from rowfeed._formats.options import TextOptions
from rowfeed._formats.suffixes import suffix_of
from rowfeed._storage.files import StoredFile

_DELIMITERS = ",;\t|"
_HEAD_BYTES, _HEAD_ROWS = 1 << 20, 100
_LINE = re.compile(rb"[^\r\n]*(\r\n|\n|\r|$)")
_BLANK_LINES = re.compile(rb"([ \t,;|]*(\r\n|\n|\r|$))*")
_EXCEL_HINT = re.compile(rb'"?sep=([^"\r\n])"?[,;]*(\r\n|\n|\r)')
_QUOTING_ADVICE = (
    "Give quoting='none' if quotes are ordinary text, 'backslash' if they are escaped as Spark does, or 'double' if "
    "they enclose cells as in a spreadsheet (--quoting)."
)


class CsvFile:
    def __init__(self, file: StoredFile, options: TextOptions, block_bytes: int) -> None:
        self.file, self._options, self._block_bytes = file, options, block_bytes
        with closing(read_blocks(file, options.encoding, _HEAD_BYTES)) as blocks:
            head = b""
            while head.count(b"\n") + head.count(b"\r") <= 2 * options.skip_rows + 4 and (block := next(blocks, None)):
                head += block.data
            is_whole = next(blocks, None) is None
        hint = _EXCEL_HINT.match(head)
        start = hint.end() if hint else 0
        # Excel's hint counts as one of the skipped rows.
        for _ in range(options.skip_rows - 1 if hint else options.skip_rows):
            start = end_of(_LINE, head, start)
        start = end_of(_BLANK_LINES, head, start) if options.names is None else start
        top = TextBlock(file, 1, head).after(start)
        self.delimiter = options.delimiter or (hint[1].decode() if hint else _guess_delimiter(top))
        # Tab-separated files are often written with no quoting at all.
        self._may_be_unquoted = self.delimiter == "\t" and not options.quoting and not top.data.startswith(b'"')
        self.dialect = Dialect(self.delimiter, options.quoting or self._guess_quoting(top.data, is_whole))
        self._escapes_everywhere = b'\\"' in self.dialect.outside_quotes(top.data)
        self._body = start  # the offset of the first row
        self.names, self._is_spaced = list(options.names or ()), False
        rows = _rows(self.dialect.unescaped(top.data, self._escapes_everywhere), self.delimiter, self.dialect.quoting)
        if options.header or (options.header is None and options.names is None):
            self._body = end_of(self.dialect.row, head, start)
            # Where the header has a space after each delimiter, such spaces are no part of the cells.
            self._is_spaced = 0 < head.count(f"{self.delimiter} ".encode(), start, self._body) == len(rows[0]) - 1
        if options.names is None and top.data.strip():
            first_rows = [[""] * len(rows[0])] if options.header is False else rows
            self.names = column_names(top.place(), first_rows, is_certain=options.header is not None)

    def cells(self) -> Iterator[tuple[TextBlock, pa.Table]]:
        """Yield each block of the file, with its rows as a table of strings."""
        to_skip, doubt = self._body, None
        for block in read_blocks(self.file, self._options.encoding, self._block_bytes, self.dialect.end_of_rows):
            body, to_skip = block.after(to_skip), max(0, to_skip - len(block.data))
            if body.data.strip():
                yield body, self._parse(body)
                if self._may_be_unquoted and self.dialect.quoting != "none" and b'"' in body.data:
                    cells = list(self.dialect.quoted.finditer(body.data))
                    self._may_be_unquoted = _is_even(body.data) and not any(b'"' in cell[1] for cell in cells)
                    # Excel also quotes a cell for its commas.
                    odd = next((cell for cell in cells if b"\n" in cell[1] or (cell[1] and b"," not in cell[1])), None)
                    doubt = doubt or (body.place(odd.start()) if odd else None)
        if doubt and self._may_be_unquoted:
            raise DataError(f"{doubt}: a quote may enclose a cell, or be part of its text. {_QUOTING_ADVICE}")

    def _guess_quoting(self, head: bytes, is_whole: bool) -> str:
        """Return the first quoting that explains every quote. Writers that quote leave none bare within a cell."""
        for quoting in ("double", "backslash"):
            dialect = Dialect(self.delimiter, quoting)
            rows = head if is_whole else head[: dialect.end_of_rows(head)]
            outside = dialect.outside_quotes(rows)
            if quoting == "backslash" and not self._may_be_unquoted:
                outside = outside.replace(b'\\"', b"")
            if dialect.fault(rows) is None and b'"' not in outside:
                return quoting
        return "none" if self._may_be_unquoted and _is_even(head) else "double"

    def _parse(self, block: TextBlock) -> pa.Table:
        data = block.data
        if self._is_spaced and self.dialect.quoting != "none":  # PyArrow takes a quote after a space for text
            data = self.dialect.padded.sub(rb"\1", data)
        if (fault := self.dialect.fault(data)) is not None:
            raise DataError(
                f"{replace(block, data=data).place(fault)}: a quote opens a cell, but none closes it at the cell's "
                f"end. Repair the line, or say how the file is written. {_QUOTING_ADVICE}"
            )
        data = self.dialect.unescaped(data, self._escapes_everywhere)
        wrong: list[Any] = []

        def on_wrong_length(row: Any) -> str:
            if not row.text.strip(f" \t\x1a{self.delimiter}"):
                return "skip"
            wrong.append(row)
            return "error"

        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=self.names, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    quote_char=False if self.dialect.quoting == "none" else '"',
                    newlines_in_values=True,
                    invalid_row_handler=on_wrong_length,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self.names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid as error:
            if not wrong:
                raise DataError(f"{block.place()} or below cannot be read as CSV: {printable(str(error))}") from None
            row = wrong[0]
            advice = _QUOTING_ADVICE if '"' in row.text else TITLE_ADVICE
            found = re.search(rb"(?<![^\r\n])" + re.escape(row.text.encode()) + rb"(?![^\r\n])", data)
            raise DataError(
                f"{replace(block, data=data).place(found.start() if found else 0)} has {row.actual_columns} cell(s), "
                f"but the header has {row.expected_columns}, split at {self.delimiter!r}: {row.text[:80]!r}. Repair "
                f"it, or give the delimiter. {advice}"
            ) from None
        return pa.table([pc.utf8_ltrim(each, " ") for each in table.columns], self.names) if self._is_spaced else table


def _is_even(data: bytes) -> bool:
    """Return whether all lines have the same number of tabs, as they do where no cell is quoted."""
    return len({line.count(b"\t") for line in data.splitlines() if line}) <= 1


def _guess_delimiter(head: TextBlock) -> str:
    """Return the delimiter that gives the most rows the header's number of cells; failing that, any one number."""

    def score(delimiter: str) -> tuple[bool, int, int]:
        lengths = [len(row) for row in _rows(head.data, delimiter, "double") if row]
        width = lengths[0] if lengths else 0
        return width > 1, lengths.count(width), width

    best = max(_DELIMITERS, key=score)
    has_several_cells, _, _ = score(best)
    if has_several_cells:
        return best
    return "\t" if suffix_of(head.file.path) == ".tsv" else ","


def _rows(data: bytes, delimiter: str, quoting: str) -> list[list[str]]:
    rows: list[list[str]] = []
    try:
        text, quote = io.StringIO(data.decode(), newline=""), None if quoting == "none" else '"'
        reader = csv.reader(text, delimiter=delimiter, quotechar=quote, skipinitialspace=True)
        rows += itertools.islice(reader, _HEAD_ROWS)
    except csv.Error:  # a cell beyond the module's limit; the rows before it will do
        pass
    return rows or [[""]]
