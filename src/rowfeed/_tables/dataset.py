"""ParquetDataset."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, cast, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._errors import printable, warn
from rowfeed._parquet import int96
from rowfeed._runtime.arguments import counted, flag, one_of, whole_number
from rowfeed._storage.files import StoredFile
from rowfeed._storage.listing import Listing, Paths, list_paths
from rowfeed._tables import summaries
from rowfeed._tables.catalog import usable
from rowfeed._tables.files.listed import ListedFiles
from rowfeed._tables.files.stored_splits import names_a_split, refuse_mixed_splits
from rowfeed._tables.filters import expressions
from rowfeed._tables.filters.split_keys import SplitKey, key_columns, split_name
from rowfeed._tables.memory.as_files import ListedTables
from rowfeed._tables.memory.frames import Tables, tables_in
from rowfeed._tables.selection import Selection
from rowfeed._tables.table import FileTable


class ParquetDataset:
    """A dataset is some Parquet files with their footers. Open one to filter, split or summarize its rows.

    `len()` is its number of rows. It can be shared among loaders, and pickled.

    Args:
        paths: Give a file, folder, glob pattern or URL, or a list of them, in which a repeated path is read again. A
            folder may be a Delta table. A pandas or Polars frame, an Arrow table, a Hugging Face `Dataset` or a dict of
            arrays will also do. So will another `ParquetDataset`, such as one side of a split, for `where` to narrow.
        where: Only the rows for which this `pyarrow.compute` expression is true are kept. They are counted now.
        filesystem: The paths lie in this fsspec or PyArrow filesystem.
        storage_options: These are the credentials, the endpoint and the timeouts for URLs.
        cache: What is fetched is kept in this local folder. Give a pair of a folder and a size to change its cap.
        int96_unit: The INT96 times of Spark, Hive and Impala are read in this unit. Nanoseconds reach only from 1677 to
            2262, so give `"us"` for dates such as 9999-12-31. A Delta table has its own unit.
        version: This version of a Delta table is read. The default is its latest.
    """

    def __init__(
        self,
        paths: "Paths | Tables | ParquetDataset",
        *,
        where: pc.Expression | None = None,
        filesystem: Any = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: Any = None,
        int96_unit: str = "ns",
        version: int | None = None,
    ) -> None:
        if where is not None and not isinstance(where, pc.Expression):
            raise TypeError(
                f"where must be a pyarrow.compute expression, such as pc.field('year') >= 2020, not {where!r}. "
                "pyarrow.parquet.filters_to_expression makes one from a list of tuples."
            )
        unit = one_of("int96_unit", int96_unit, int96.UNITS)
        version = None if version is None else whole_number("version", version, minimum=0)
        for_files = {"filesystem": filesystem, "storage_options": storage_options, "cache": cache, "version": version}
        given = [name for name, value in for_files.items() if value is not None]
        if isinstance(paths, ParquetDataset):
            if given or unit != "ns":
                name = given[0] if given else "int96_unit"
                raise ValueError(f"Give {name}= to the first ParquetDataset, which has opened the files already.")
            self._selection: Selection = paths._selection if where is None else paths._selection.where(where)
        elif tables := tables_in(paths):
            if given:
                raise ValueError(f"{given[0]}= is for files, but the source is a table in memory.")
            self._selection = _select(ListedTables(tables), where)
        else:
            listings = list_paths(cast(Paths, paths), filesystem, storage_options, cache)
            self._selection = _select(ListedFiles(listings, unit, version), where)

    @classmethod
    def _of(cls, source: "ParquetDataset | Paths | Tables", files: slice = slice(None)) -> "ParquetDataset":
        """The dataset for a source, or for some of a path's files."""
        if isinstance(source, ParquetDataset):
            return source
        tables = tables_in(source)
        return cls._listed(ListedTables(tables) if tables else ListedFiles(list_paths(cast(Paths, source))), files)

    @classmethod
    def _listed(cls, listed: ListedFiles, files: slice = slice(None)) -> "ParquetDataset":
        dataset = cls.__new__(cls)
        dataset._selection = _select(listed, files=files)
        return dataset

    def __len__(self) -> int:
        return int(self._selection.group_rows.sum())

    @property
    def schema(self) -> pa.Schema:
        """The columns' types over all files, with Hive partition keys last."""
        return pa.schema(
            pa.field(column.name, column.type, column.nullable) for column in self._selection.table.catalog.visible
        )

    @property
    def files(self) -> list[str]:
        """The paths of the Parquet files, in order, without those in partitions that `where` excludes.

        A table in memory has none.
        """
        index = self._selection.table.index
        return [] if index.in_memory else [file.path for file in index.files]

    def head(self, n: int = 5) -> pa.Table:
        """Return the first `n` rows as an Arrow table. A column that a file lacks is null there."""
        rows, selection = whole_number("n", n, minimum=0), self._selection
        columns = [usable(column, absent_is_null=True) for column in selection.table.catalog.visible]
        tables = list(selection.read(range(rows), columns, table_rows=rows))
        chunks = ([chunk for table in tables for chunk in table.column(at).chunks] for at in range(len(columns)))
        return pa.table(list(map(pa.chunked_array, chunks, self.schema.types)), schema=self.schema)

    def split(self, fraction: float, *, by: SplitKey = None, seed: int = 0) -> tuple[Self, Self]:
        """Return two datasets: the rest, and about `fraction` of the rows.

        Args:
            fraction: The chance that a row, or a value of `by`, goes to the second dataset.
            by: A column, or several. Rows with one value stay together, on a side that depends only
                on the value and the seed. Without it, a row goes by its file's name and its number in that
                file, so other files do not move it. With `RowIndex()`, it goes by its position in all files.
            seed: The same on every rank.
        """
        rest, part = copy.copy(self), copy.copy(self)
        rest._selection, part._selection = self._selection.split(fraction, by, seed)
        if by is None:
            check_split_size(self._selection.files, len(self), len(part), fraction)
        if len(self) and 0 < fraction < 1 and not (len(rest) and len(part)):
            few = f"values of {by!r}" if key_columns(by) else "rows"
            warn(
                f"The split has {len(rest):,} and {len(part):,} rows: there are too few {few} for a fraction of "
                f"{fraction}. Try another seed or fraction."
            )
        return rest, part

    def describe(self, columns: str | Iterable[str] | None = None) -> summaries.Description:
        """Return, for each column, a dict of its `count`, `nulls`, `nans`, `min`, `max`, `mean` and `std`.

        The result's attributes `mean` and `std` are what `Stack(mean=, std=)` takes.

        Args:
            columns: A name or a glob pattern, or a list of them. The default is all.
        """
        return summaries.describe(self._selection, columns)

    @overload
    def vocabulary(
        self, column: str, *, min_count: int = ..., max_size: int | None = ..., counts: Literal[False] = ...
    ) -> list[Any]: ...

    @overload
    def vocabulary(
        self, column: str, *, min_count: int = ..., max_size: int | None = ..., counts: Literal[True]
    ) -> dict[Any, int]: ...

    def vocabulary(
        self, column: str, *, min_count: int = 1, max_size: int | None = None, counts: bool = False
    ) -> list[Any] | dict[Any, int]:
        """Return a column's distinct values, or those of its lists, sorted and without null or NaN, for `Category`.

        Args:
            column: Its name.
            min_count: Leave out values that occur less often.
            max_size: Keep only this many of the most frequent.
            counts: Return a dict from each value to how often it occurs, in the same order.
        """
        max_size = None if max_size is None else whole_number("max_size", max_size, minimum=1)
        min_count, counts = whole_number("min_count", min_count, minimum=1), flag("counts", counts)
        found = summaries.vocabulary(self._selection, column, min_count, max_size)
        return found if counts else list(found)

    def label_names(self, column: str) -> list[str]:
        """Return the names that Hugging Face's `ClassLabel` gives to a column's labels 0, 1 and so on.

        Args:
            column: Its name. It may hold lists of labels, or be `"a.b"` for a field of a struct or of a list of them.
        """
        found = {
            ".".join(path): names
            for each in self._selection.table.catalog.top_level
            if f"{column}.".startswith(f"{each.name}.")
            for path, names in usable(each, absent_is_null=True).label_names.items()
        }
        if column not in found:
            raise ValueError(
                f"There is no column {column!r} with label names. For a column's values, use vocabulary()."
            )
        return list(found[column])

    def __repr__(self) -> str:
        index = self._selection.table.index
        stored = f"{counted(len(index.rows), 'row group')}, {counted(len(index.files), 'file')}"
        layout = "in memory" if index.in_memory else stored
        sizes = f"{len(self):,} rows, {layout}"
        return f"ParquetDataset({sizes}{printable(f', {self._selection.text}') if self._selection.steps else ''})"


def check_split_size(files: Sequence[StoredFile], rows: int, held_out: int, fraction: float) -> None:
    """Refuse a split by file and row whose size is far off, because files of one name all hold out the same rows."""
    ((name, count),) = Counter(split_name(path) for path in {file.path for file in files}).most_common(1) or [("", 0)]
    smaller_side = min(fraction, 1 - fraction) * rows
    # Independent rows would not miss by five standard deviations.
    if count > 1 and abs(held_out - fraction * rows) > max(5 * math.sqrt(smaller_side), smaller_side / 4, 5):
        raise ValueError(
            f"The split would hold out {held_out:,} of {rows:,} rows, for a fraction of {fraction}. A row goes by its "
            f"file's name and its number there, and {count:,} files are named {name!r}. Give by= a column, or "
            "by=RowIndex() if no file will be added or removed, or give the files different names."
        )


def selection_of(source: ParquetDataset | Selection | Paths | Tables) -> Selection:
    """Return the rows of a dataset or a path. The rest of rowfeed knows a dataset only by this."""
    return source if isinstance(source, Selection) else ParquetDataset._of(source)._selection


def open_selection(listings: Sequence[Listing]) -> Selection:
    """Return all rows of listed paths."""
    return _select(ListedFiles(listings))


def _select(listed: ListedFiles, where: pc.Expression | None = None, files: slice = slice(None)) -> Selection:
    """Open files, unless that would join training rows and held-out ones that the user has not chosen."""
    selection = Selection.of(FileTable(listed, files)) if where is None else Selection.matching(listed, where)
    filtered = [] if where is None else [".".join(path) for path in expressions.references(expressions.parse(where))]
    if where is None or not names_a_split(selection.steps[0], filtered):
        index = selection.table.index
        in_use = {index.files[number] for number in np.unique(index.file[selection.group_rows > 0]).tolist()}
        for listing in listed.listings:
            refuse_mixed_splits(listing, filter(in_use.__contains__, listing.files), filtered)
    return selection
