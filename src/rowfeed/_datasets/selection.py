"""Which of a table's rows a dataset has.

The plan needs each row group's exact count, so rules are evaluated when a dataset is made. Only the
counts are kept for good. A row group's rows are found again when it is read, and the bitmaps of the
most recent are kept, since a large row group is read in many slices.
"""

import functools
import hashlib
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from rowfeed._datasets.bitmaps import Bitmap, pack
from rowfeed._datasets.rules import NotDeleted, Rule, Split, Where
from rowfeed._datasets.scan import map_reads
from rowfeed._datasets.table import ColumnReader, FileTable
from rowfeed._errors import DataError
from rowfeed._kernels.tables import Array

_KEPT_BYTES = 4 << 20
_BITMAP_OVERHEAD = 512
# A window takes slices of up to 15 row groups in turn.
_LEAST_KEPT = 16
# A state must stay under 1 KB.
_LONGEST_TEXT = 200


class Selection:
    def __init__(
        self, table: FileTable, group_rows: Array, rules: tuple[Rule, ...] = (), steps: tuple[str, ...] = ()
    ) -> None:
        self.table, self._rules = table, rules
        self.group_rows = group_rows  # [groups]: how many are selected
        self.steps = steps  # the filter and the splits, in words

    @classmethod
    def of(cls, table: FileTable) -> "Selection":
        """All rows that are not deleted."""
        everything = cls(table, table.index.rows)
        return everything._narrowed(NotDeleted(table))[0] if table.live_rows else everything

    def where(self, expression: pc.Expression) -> "Selection":
        rule = Where(self.table, expression)
        narrowed, digest = self._narrowed(rule)
        # The text leaves out some options, so the rows themselves vouch for it.
        narrowed.steps += (f"where {rule.text} [{digest}]",)
        return narrowed

    def split(self, fraction: float, by: str | Sequence[str] | None, seed: int) -> tuple["Selection", "Selection"]:
        rule = Split(self.table, fraction, by, seed, depth=sum(isinstance(each, Split) for each in self._rules))
        part, _ = self._narrowed(rule)
        rest = Selection(self.table, self.group_rows - part.group_rows, (*self._rules, rule.opposite()), self.steps)
        rest.steps += (f"{rule.text}[0]",)
        part.steps += (f"{rule.text}[1]",)
        return rest, part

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

    def selected(self, group: int, start: int, stop: int) -> Array | None:
        """Return the row numbers of a row group's selected rows `start` to `stop`, or None if all are selected."""
        bitmap = self.bitmap(group)
        return None if bitmap is None else bitmap.rows(start, stop)

    def bitmap(self, group: int) -> Bitmap | None:
        """A row group's selected rows, or None if all are."""
        if self.group_rows[group] == self.table.index.rows[group]:
            return None
        if not self.group_rows[group]:
            return Bitmap(pack([], self.table.index.rows[group]))
        bitmap = self._bitmap(int(group))
        if bitmap.ones != self.group_rows[group]:
            raise DataError(
                f"{self.table.index.file_of(group)}: {self.text} selects other rows than when the dataset was opened. "
                "A filter must give the same result each time."
            )
        return bitmap

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_bitmap"}

    @functools.cached_property
    def _bitmap(self) -> Callable[[int], Bitmap]:
        size = int(self.table.index.rows.max(initial=0)) // 8 + _BITMAP_OVERHEAD
        evaluate = functools.partial(_evaluate, self._rules, ColumnReader(self.table))
        return functools.lru_cache(max(_KEPT_BYTES // size, _LEAST_KEPT))(evaluate)

    def _narrowed(self, rule: Rule) -> tuple["Selection", str]:
        """The rows that the rule also keeps, and a digest of them that pruning does not change."""
        counts = np.where(rule.keeps_none, 0, self.group_rows)
        narrowed = Selection(self.table, counts, (*self._rules, rule), self.steps)
        bitmap_of, checksums = narrowed._bitmap, np.zeros(len(counts), "<u4")
        undecided = np.flatnonzero((counts > 0) & ~rule.keeps_all).tolist()
        for group, bitmap in zip(undecided, map_reads(self.table, bitmap_of, undecided), strict=True):
            if 0 < bitmap.ones < counts[group]:
                checksums[group] = zlib.crc32(bitmap.bits.data)
            counts[group] = bitmap.ones
        return narrowed, hashlib.sha256(counts.astype("<i8").tobytes() + checksums.tobytes()).hexdigest()[:12]


def _evaluate(rules: Sequence[Rule], reader: ColumnReader, group: int) -> Bitmap:
    bits = (rule.bits(reader, group) for rule in rules if not rule.keeps_all[group])
    return Bitmap(functools.reduce(operator.and_, bits))
