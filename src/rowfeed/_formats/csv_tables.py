"""Reads CSV files as one table."""

import functools
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._errors import DataError, warn
from rowfeed._formats.blocks import TextBlock
from rowfeed._formats.csv_cells import CsvFile
from rowfeed._formats.csv_values import CsvColumn
from rowfeed._formats.options import TextOptions
from rowfeed._storage.files import StoredFile

_NO_NAME = re.compile(r"column_\d+")


class CsvTables:
    """Call `survey` to its end, which finds the columns' types, and then `schema` and `read`."""

    def __init__(self, files: Sequence[StoredFile], options: TextOptions, block_bytes: int) -> None:
        self._files = [opened for file in files if (opened := CsvFile(file, options, block_bytes)).names]
        self.names = self._files[0].names if self._files else []
        for file in self._files:
            if differing := sorted(set(file.names) ^ set(self.names)):
                raise DataError(
                    f"{self._files[0].file} and {file.file} have different columns: only one has {differing[0]!r}."
                )
        self._columns = {name: CsvColumn(name, options.types.get(name), options.decimal) for name in self.names}
        self._blank_rows = 0
        # The first release read other rows from such files, so a job that it began must not go on.
        self.is_read_anew = any(file.dialect.quoting != "double" for file in self._files)

    def survey(self) -> Iterator[pa.Table]:
        for file, block, cells in self._cells():
            for name, column in self._columns.items():
                column.see(cells[name].combine_chunks(), file.delimiter == ";", functools.partial(_place, block))
            yield cells
        if self._blank_rows:
            warn(f"{self._blank_rows:,} row(s) whose cells are all empty were left out.")

    def schema(self, names: Sequence[str] | None) -> pa.Schema:
        # A delimiter at the end of each line makes a column with no name and no values.
        filled = [n for n, column in self._columns.items() if not (column.is_blank and _NO_NAME.fullmatch(n))]
        return pa.schema((name, self._columns[name].decide()) for name in names or filled)

    def read(self, schema: pa.Schema) -> Iterator[pa.Table]:
        for _, block, cells in self._cells():
            locate = functools.partial(_place, block)
            columns = [self._columns[f.name].convert(cells[f.name].combine_chunks(), f.type, locate) for f in schema]
            yield pa.Table.from_arrays(columns, schema=schema)

    def _cells(self) -> Iterator[tuple[CsvFile, TextBlock, pa.Table]]:
        for file in self._files:
            for block, cells in file.cells():
                # Spreadsheets write their empty rows so.
                filled = functools.reduce(pc.or_, (pc.not_equal(column, "") for column in cells.columns))
                blank = len(cells) - (pc.sum(filled).as_py() or 0) if cells.num_columns > 1 else 0
                self._blank_rows += blank
                cells = cells.filter(filled) if blank else cells
                # Files that were joined with `cat` have their header wherever one of them began.
                named = [name for name in self.names if not _NO_NAME.fullmatch(name)]
                if len(named) > 1 and pc.any(pc.equal(cells[named[-1]], named[-1])).as_py():
                    differs = (pc.not_equal(pc.utf8_ltrim(cells[name], "\ufeff"), name) for name in named)
                    rows = cells.filter(functools.reduce(pc.or_, differs))
                    cells, self.is_read_anew = rows, self.is_read_anew or len(rows) < len(cells)
                yield file, block, cells


def _place(block: TextBlock, cell: str) -> str:
    found = re.search(rb"(?<![\w.+-])" + re.escape(cell.encode()) + rb"(?![\w.])", block.data)
    return block.place(found.start() if found else 0)
