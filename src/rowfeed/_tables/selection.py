"""Which of a table's rows a dataset has.

The plan needs each row group's exact count, so rules are evaluated when a dataset is made. Only the
counts are kept for good. A row group's rows are found again when it is read, and the bitmaps of the
most recent are kept, since a large row group is read in many slices.
"""

import hashlib
import re
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._arrays import Array, edges_of
from rowfeed._errors import DataError
from rowfeed._runtime.caching import cached_property
from rowfeed._storage.files import StoredFile
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.files.listed import ListedFiles
from rowfeed._tables.filters.bitmaps import Bitmap, count_ones, pack
from rowfeed._tables.filters.pruning import pruned_table
from rowfeed._tables.filters.rules import NotDeleted, Rule, Split, Where
from rowfeed._tables.filters.split_hash import SplitSide
from rowfeed._tables.filters.split_keys import SplitKey
from rowfeed._tables.scan import map_reads, runs_of, scan
from rowfeed._tables.table import ColumnReader, FileTable

_KEPT_BYTES = 4 << 20
_BITMAP_OVERHEAD = 512
# A window takes slices of up to 15 row groups in turn.
_LEAST_KEPT = 16
# A state must stay under 1 KB.
_LONGEST_TEXT = 200


class Selection:
    """The rows of a table that a filter, splits and deletion vectors leave. Any thread may use it."""

    def __init__(
        self, table: FileTable, group_rows: Array, rules: tuple[Rule, ...] = (), steps: tuple[str, ...] = ()
    ) -> None:
        self.table, self._rules = table, rules
        self.group_rows = group_rows  # [groups]: how many are selected
        self.steps = steps  # the filter and the splits, in words

    @classmethod
    def of(cls, table: FileTable) -> "Selection":
        """Return all rows that are not deleted."""
        everything = cls(table, table.index.rows)
        return everything._narrowed(NotDeleted(table))[0] if table.live_rows else everything

    @classmethod
    def matching(cls, listed: ListedFiles, expression: pc.Expression) -> "Selection":
        """Return the rows that a filter keeps, without opening the files of partitions that it rules out."""
        return cls.of(pruned_table(listed, expression) or FileTable(listed)).where(expression)

    def unpruned(self) -> "Selection":
        """Return the same rows in a table of all files, also those that the filter excludes.

        The first release opened them all, so the states and jobs that it saved have the identity of this selection.
        """
        if not self.table.listed:
            return self
        selection = Selection.of(FileTable(self.table.listed))
        for rule in self._rules:
            if isinstance(rule, Where):
                selection = selection.where(rule.given)
            elif isinstance(rule, Split):
                selection = selection.split(*rule.given)[rule.side.below]
        return selection

    def where(self, expression: pc.Expression) -> "Selection":
        reader = ColumnReader(self.table)
        rule = Where(self.table, expression, reader)
        narrowed, digest = self._narrowed(rule, reader)
        # The text leaves out some options, so the rows themselves vouch for it.
        narrowed.steps += (f"where {rule.text} [{digest}]",)
        return narrowed

    def split(self, fraction: float, by: SplitKey, seed: int) -> tuple["Selection", "Selection"]:
        rule = Split(self.table, fraction, by, seed, depth=len(self.sides))
        part, _ = self._narrowed(rule)
        rest = Selection(self.table, self.group_rows - part.group_rows, (*self._rules, rule.opposite()), self.steps)
        rest.steps += (f"{rule.text}[0]",)
        part.steps += (f"{rule.text}[1]",)
        return rest, part

    @property
    def signatures(self) -> list[tuple[str, bytes]]:
        """Each file's relative name, and what tells it from another file of that name."""
        return self.table.signatures

    @property
    def files(self) -> Sequence[StoredFile]:
        return self.table.index.files

    def among(self, files: Sequence[int]) -> "Selection":
        """Return the rows that a dataset of only these files would have. The other row groups stay, with no rows."""
        index = self.table.index
        is_kept = np.isin(index.file, files)
        steps = (*self.steps, f"in some files [{zlib.crc32(is_kept.data):08x}]")
        if not any(side.by_position for side in self.sides) or files[-1] < len(files):
            return Selection(self.table, np.where(is_kept, self.group_rows, 0), self._rules, steps)
        # Without the other files, rows have other positions, so the rules are applied again.
        selection = Selection(self.table, np.where(is_kept, index.rows, 0), (), steps)
        absent_rows = np.cumsum(np.where(is_kept, 0, index.rows))
        for rule in self._rules:
            selection, _ = selection._narrowed(rule.without(absent_rows) if isinstance(rule, Split) else rule)
        return selection

    @property
    def sides(self) -> Sequence[SplitSide]:
        """The side that it takes of each split."""
        return [rule.side for rule in self._rules if isinstance(rule, Split)]

    @property
    def rules_text(self) -> str:
        """The filter and the splits, without the digests that tie them to these files."""
        return re.sub(r"\[[0-9a-f]{8,}\]", "", ascii(self.steps))

    @property
    def text(self) -> str:
        """What tells this selection from any other of the table, in a state."""
        text = ", ".join(self.steps).encode("ascii", "backslashreplace").decode() or "all rows"
        if len(text) > _LONGEST_TEXT:
            return f"{text[:_LONGEST_TEXT]}... [{hashlib.sha256(text.encode()).hexdigest()[:16]}]"
        return text

    @property
    def identity(self) -> dict[str, Any]:
        """What a saved state or a job's record must match."""
        return {"rows": int(self.group_rows.sum()), "data": self.table.fingerprint, "selection": self.text}

    @cached_property
    def edges(self) -> Array:
        """[groups + 1]: how many selected rows come before each row group."""
        return edges_of(self.group_rows)

    def read(
        self,
        rows: range,
        columns: Sequence[SourceColumn],
        *,
        reader: ColumnReader | None = None,
        table_rows: int | None = None,
        encoded: bool = False,
    ) -> Iterator[pa.Table]:
        """Yield some of the selected rows as Arrow tables of moderate size, none of which spans row groups.

        Args:
            rows: Their numbers, counted over the selected rows.
            columns: At least one. The tables have their names and types.
            reader: One that is used again goes on where it stopped, so a giant row group is decoded only once.
            table_rows: Make tables of this many rows, whatever their size, but for the last of each row group.
            encoded: Let text come dictionary-encoded, where that is cheaper.
        """
        reader, names = reader or ColumnReader(self.table), [column.name for column in columns]
        start, stop = rows.start, min(rows.stop, int(self.edges[-1]))
        while start < stop:
            group = self.group_of(start)
            count = min(stop - start, int(self.edges[group + 1]) - start, table_rows or stop)
            first = start - int(self.edges[group])
            last, bits = first + count - 1, None
            if bitmap := self.bitmap(group):
                first, last = bitmap.rows(first, first + 1).item(), bitmap.rows(last, last + 1).item()
                bits = bitmap.bits
            for step in scan(reader, group, columns, range(first, last + 1), bits, bool(table_rows), encoded):
                yield pa.Table.from_arrays(step, names)
            start += count
            if start == self.edges[group + 1]:
                for column in columns:
                    reader.close_cursor(group, column)

    def group_of(self, row: int) -> int:
        """Return the row group of a row, which is counted over the selected rows."""
        return int(np.searchsorted(self.edges, row, side="right")) - 1

    def selected(self, group: int, start: int, stop: int) -> Array | None:
        """Return the row numbers of a row group's selected rows `start` to `stop`, or None if all are selected."""
        bitmap = self.bitmap(group)
        return None if bitmap is None else bitmap.rows(start, stop)

    def bitmap(self, group: int) -> Bitmap | None:
        """Return a row group's selected rows, or None if all are."""
        if self.group_rows[group] == self.table.index.rows[group]:
            return None
        if not self.group_rows[group]:
            return Bitmap(pack([], self.table.index.rows[group]), 0)
        if not (bitmap := self._kept.pop(int(group), None)):
            (bitmap,) = self._evaluate(self._reader, [int(group)])
        self._keep([int(group)], [bitmap])
        if bitmap.ones != self.group_rows[group]:
            raise DataError(
                f"{self.table.index.file_of(group)}: {self.text} selects other rows than when the dataset was opened. "
                "A filter must give the same result each time."
            )
        return bitmap

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_kept", "_reader", "edges")}

    @cached_property
    def _reader(self) -> ColumnReader:
        return ColumnReader(self.table)

    @cached_property
    def _kept(self) -> OrderedDict[int, Bitmap]:
        """The bitmaps of the row groups that were used last, oldest first."""
        return OrderedDict()

    @cached_property
    def _most_kept(self) -> int:
        return max(_KEPT_BYTES // (int(self.table.index.rows.max(initial=0)) // 8 + _BITMAP_OVERHEAD), _LEAST_KEPT)

    def _keep(self, groups: Sequence[int], found: Sequence[Bitmap]) -> None:
        self._kept.update(zip(groups, found, strict=True))
        while len(self._kept) > self._most_kept:
            with suppress(KeyError):  # other threads have taken them all
                self._kept.popitem(last=False)

    def _narrowed(self, rule: Rule, reader: ColumnReader | None = None) -> tuple["Selection", str]:
        """Return the rows that the rule also keeps, and a digest of them that pruning does not change."""
        counts = np.where(rule.keeps_none, 0, self.group_rows)
        narrowed = Selection(self.table, counts, (*self._rules, rule), self.steps)
        checksums = np.zeros(len(counts), "<u4")
        columns = [column for each in narrowed._rules for column in each.columns]
        runs = runs_of(self.table, np.flatnonzero((counts > 0) & ~rule.keeps_all), columns)
        evaluate = partial(narrowed._evaluate, reader or ColumnReader(self.table))
        for run, found in zip(runs, map_reads(self.table, evaluate, runs), strict=True):
            ones = np.array([bitmap.ones for bitmap in found])
            is_partly_kept = (ones > 0) & (ones < counts[run])
            checksums[run] = np.where(is_partly_kept, [zlib.crc32(each.bits.data) for each in found], 0)
            counts[run] = ones
            narrowed._keep(run, found)
        return narrowed, hashlib.sha256(counts.astype("<i8").tobytes() + checksums.tobytes()).hexdigest()[:12]

    def _evaluate(self, reader: ColumnReader, run: list[int]) -> list[Bitmap]:
        """Find the selected rows of a run of row groups, each of which some rule leaves undecided."""
        found: dict[int, Array] = {}
        for rule in self._rules:
            if groups := np.compress(~rule.keeps_all[run], run).tolist():
                for group, bits in zip(groups, rule.bits(reader, groups), strict=True):
                    found[group] = found[group] & bits if group in found else bits
        ordered = [found[group] for group in run]
        return list(map(Bitmap, ordered, count_ones(ordered)))
