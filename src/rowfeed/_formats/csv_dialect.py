"""Finds where the rows of a CSV file end, and checks its quotes.

PyArrow reads any quotes somehow, even if that joins rows or drops characters. So it only gets text that
follows the rules of one kind of quoting.
"""

import re

from rowfeed._formats.blocks import end_of_lines

QUOTINGS = ("double", "backslash", "none")
_QUOTED = {"double": rb'"([^"]*+(?:""[^"]*+)*+)"', "backslash": rb'"((?:[^"\\]++|\\[\s\S])*+)"', "none": rb'(")'}


class Dialect:
    def __init__(self, delimiter: str, quoting: str) -> None:
        self.delimiter, self.quoting = delimiter, quoting
        mark = re.escape(delimiter.encode())
        other = rb"[^%b\r\n]" % mark
        # A quote is special only at the start of a cell.
        quoted = rb"(?<!%b)%b" % (other, _QUOTED[quoting])
        row = rb'(?:[^"\r\n]++|%b|(?<=%b)")*+' % (quoted, other)
        self.quoted, self.row, self._rows = re.compile(quoted), re.compile(row), re.compile(rb"(?:%b[\r\n])*+" % row)
        self.padded = re.compile(rb"(?<!%b) *(%b)" % (other, _QUOTED[quoting]))
        self._valid = re.compile(rb'(?:[^"]++|%b(?= *(?!%b))|(?<=%b)")*+' % (quoted, other, other))
        self._escape = re.compile(rb'\\(["\\%b])' % mark)
        self._escaped = re.compile(rb"%b|(?<!%b)((?:[^%b\r\n\\]*+\\.)++%b*+)" % (quoted, other, mark, other))

    def end_of_rows(self, data: bytes) -> int:
        return end_of(self._rows, data) if b'"' in data and self.quoting != "none" else end_of_lines(data)

    def fault(self, data: bytes) -> int | None:
        """Return the offset of the first quote that opens a cell, but is not closed at the end of one."""
        end = end_of(self._valid, data) if b'"' in data and self.quoting != "none" else len(data)
        return end if end < len(data) else None

    def outside_quotes(self, data: bytes) -> bytes:
        return self.quoted.sub(b"", data)

    def unescaped(self, data: bytes, everywhere: bool) -> bytes:
        """Rewrite backslash escapes as doubled quotes. Spark escapes only within quotes, and others `everywhere`."""

        def rewritten(cell: re.Match[bytes]) -> bytes:
            return b'"%b"' % self._escape.sub(rb"\1", cell[cell.lastindex or 0]).replace(b'"', b'""')

        if self.quoting != "backslash" or b"\\" not in data:
            return data
        return (self._escaped if everywhere else self.quoted).sub(rewritten, data)


def end_of(pattern: re.Pattern[bytes], data: bytes, start: int = 0) -> int:
    found = pattern.match(data, start)
    return found.end() if found else start
