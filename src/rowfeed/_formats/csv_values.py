"""Finds a CSV column's type from all of its cells, and converts them.

PyArrow infers from the first block only, and turns 007 and twenty-digit ids into numbers that are not
what the file says. Here a column is text unless every cell converts without loss.
"""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from rowfeed._errors import DataError, warn
from rowfeed._parquet import types
from rowfeed._parquet.widening import widen_parsed

# In a column of any type but text.
_NULLS = pa.array(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "NaN", "nan", r"\N"])
_WHOLE = r"[-+]?(0|[1-9][0-9]*)"
_DAY = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIME = r"[T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?"
_ZONE = r"(Z|[-+][0-9]{2}(:?[0-9]{2})?)"
_FRACTION = r"[-+]?((0|[1-9][0-9]*)({0}[0-9]*)?|{0}[0-9]+)([eE][-+]?[0-9]+)?|[-+]?(?i:inf|infinity)"
_PATTERNS = {
    pa.int64(): _WHOLE,
    pa.float64(): _FRACTION.format("[.,]"),
    pa.bool_(): "(?i:true|false)",
    pa.date32(): _DAY,
    pa.timestamp("us"): f"{_DAY}({_TIME})?",
    pa.timestamp("ns"): f"{_DAY}({_TIME})?",
    pa.timestamp("us", "UTC"): _DAY + _TIME + _ZONE,
    pa.timestamp("ns", "UTC"): _DAY + _TIME + _ZONE,
}
# With thousands marks, units or signs that no type takes.
_NUMBER_LIKE = r"[-+(\x{2212}]?[$€£]? ?[0-9]([0-9.,' \x{a0}\x{202f}]*[0-9])?([eE][-+]?[0-9]+)? ?[%$€£)-]?"
_DATE_LIKE = r"[0-9]{1,4}([-/][0-9]{1,2}[-/]|[- ][A-Za-z]{3,9}[- ])[0-9]{1,4}( [0-9:]+)?"
_MAYBE_THOUSANDS = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"

# From a cell's text to the file and line that hold it.
Locate = Callable[[str], str]


class CsvColumn:
    def __init__(self, name: str, given: pa.DataType | None, decimal: str | None) -> None:
        self.name, self._given, self._decimal = name, given, decimal
        self._kind = pa.null()
        self.is_blank = True
        self._marks: dict[str, str] = {}  # for "." and ",": where one was first seen in a number
        self._doubt: str | None = None  # the first number whose mark may stand between thousands
        self._mark_is_certain = decimal is not None
        self._odd: str | None = None

    def see(self, cells: pa.Array, semicolons: bool, locate: Locate) -> None:
        self.is_blank = self.is_blank and not pc.any(pc.not_equal(cells, "")).as_py()
        if self._given is not None or self._kind == pa.string():
            return
        values = _present(cells).drop_null()
        if not len(values):
            return
        kind = next((kind for kind in _PATTERNS if self._fits(values, kind)), pa.string())
        wider = widen_parsed(self._kind, kind)
        if kind == pa.float64():
            self._see_marks(values, semicolons, locate)
        if wider == pa.string():
            self._look_for_stray_text(values, locate)
        self._kind = wider

    def decide(self) -> pa.DataType:
        """Return the column's type. Call this once all cells have been seen."""
        if self._given is not None:
            return self._given
        as_text = f"For text, give types={{{self.name!r}: 'string'}} (--type)."
        if self._kind == pa.float64() and (len(self._marks) > 1 or (self._doubt and not self._mark_is_certain)):
            problem = " and ".join(self._marks.values()) if len(self._marks) > 1 else self._doubt
            raise DataError(
                f"Column {self.name!r} has {problem}, so a mark may stand between thousands or before decimals. "
                f"Give decimal='.' or decimal=',' (--decimal). {as_text}"
            )
        if self._odd:
            warn(
                f"Column {self.name!r} is stored as text, since {self._odd} is not a plain number or date. "
                f"For numbers with marks between thousands, give decimal (--decimal). {as_text}"
            )
        self._decimal = self._decimal or next(iter(self._marks), ".")
        return pa.string() if self._kind == pa.null() else self._kind

    def convert(self, cells: pa.Array, kind: pa.DataType, locate: Locate) -> pa.Array:
        if types.is_text(types.plain(kind)):
            return cells.cast(kind)
        values = _present(cells)
        try:
            return self._cast(values, kind)
        except pa.ArrowNotImplementedError:
            raise ValueError(f"CSV cannot be read as {kind}, the type given for {self.name!r}.") from None
        except pa.ArrowInvalid:
            while len(values) > 1:
                half = len(values) // 2
                values = values[half:] if self._converts(values[:half], kind) else values[:half]
            cell = values[0].as_py()
            raise DataError(f"{locate(cell)}: {cell[:80]!r} in column {self.name!r} is not {kind}.") from None

    def _fits(self, values: pa.Array, kind: pa.DataType) -> bool:
        pattern = _PATTERNS[kind]
        if kind == pa.float64():
            if pc.any(_matches(values, r"[-+]?[0-9]{17,}")).as_py():
                return False  # a float would round it
            return bool(pc.all(_matches(self._without_thousands(values), pattern)).as_py())
        values = self._without_thousands(values) if kind == pa.int64() else values
        return all(pc.all(_matches(some, pattern)).as_py() for some in (values[:8], values)) and self._converts(
            values, kind
        )

    def _see_marks(self, values: pa.Array, semicolons: bool, locate: Locate) -> None:
        for mark in ".," if self._decimal is None else "":
            marked = values.filter(pc.match_substring(values, mark))
            if len(marked):
                if mark not in self._marks:
                    self._marks[mark] = f"{marked[0].as_py()!r} ({locate(marked[0].as_py())})"
                if (mark == "." and not semicolons) or not pc.all(_matches(marked, _MAYBE_THOUSANDS)).as_py():
                    self._mark_is_certain = True
                self._doubt = self._marks[mark]

    def _look_for_stray_text(self, values: pa.Array, locate: Locate) -> None:
        """Note, for a warning, an odd cell that turns a column of numbers into text. Codes such as 007 are not odd."""
        if pc.any(_matches(values, "0[0-9]+")).as_py():
            return
        plain = _matches(values, f"{_FRACTION.format('[.]')}|(?i:true|false)|{_DAY}({_TIME}{_ZONE}?)?")
        alike = pc.or_(plain, _matches(values, f"{_NUMBER_LIKE}|{_DATE_LIKE}"))
        if self._kind != pa.null() or 2 * pc.sum(alike).as_py() > len(values):
            odd = values.filter(pc.invert(plain))
            cell = odd[0].as_py() if len(odd) else max(values[:1000].to_pylist(), key=len)
            self._odd = f"{cell[:80]!r} ({locate(cell)})"

    def _without_thousands(self, values: pa.Array) -> pa.Array:
        """Remove the marks between thousands, which are known only if the user has named the decimal mark."""
        if self._decimal is None:
            return values
        other = "," if self._decimal == "." else "."
        if not pc.any(pc.match_substring(values, other)).as_py():
            return values
        grouped = _matches(values, f"[-+]?[1-9][0-9]{{0,2}}([{other}][0-9]{{3}})+([{self._decimal}][0-9]*)?")
        return pc.if_else(grouped, pc.replace_substring(values, other, ""), pc.replace_substring(values, other, "?"))

    def _converts(self, values: pa.Array, kind: pa.DataType) -> bool:
        try:
            self._cast(values, kind)
        except pa.ArrowInvalid:
            return False
        return True

    def _cast(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            values = pc.ascii_ltrim(self._without_thousands(values), "+")
            values = pc.replace_substring(values, ",", ".") if self._decimal == "," else values
        return values.cast(kind)


def _present(cells: pa.Array) -> pa.Array:
    values = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(values, _NULLS), None, values)


def _matches(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, f"^({pattern})$")
