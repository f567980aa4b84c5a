"""Cuts a text file into blocks of UTF-8 that hold whole records.

A file is read either from its start, which suits any kind of record, or by ranges of bytes, which
suits lines and lets many workers share it. The tasks of jobs that have begun depend on where each
of the two ends a block, so neither rule may change.
"""

import codecs
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rowfeed._errors import DataError
from rowfeed._formats.text import open_text
from rowfeed._runtime.arguments import size_text
from rowfeed._storage.files import StoredFile

# Fifty times the longest novels. Parsing a record takes several times its size in memory.
MAX_RECORD_BYTES = 256 << 20
_READ_BYTES = 1 << 20
_FIRST_READ_BYTES = 16


@dataclass(frozen=True)
class TextBlock:
    file: StoredFile
    line: int  # the number of its first line, counted from the byte `origin` of the file
    data: bytes
    origin: int = 0

    def place(self, offset: int = 0) -> str:
        """Return the file and line that hold this byte of the block, for a message."""
        return self.place_of_line(count_lines(self.data[:offset]))

    def place_of_line(self, index: int) -> str:
        return f"{self.file}, line {self._lines_before_origin() + self.line + index}"

    def after(self, offset: int) -> "TextBlock":
        return replace(self, line=self.line + count_lines(self.data[:offset]), data=self.data[offset:])

    def filled_lines(self) -> Iterator[tuple[int, bytes]]:
        """Yield the lines that are not blank, each with its index in the block."""
        for index, line in enumerate(self.data.splitlines()):
            # Files that were joined with `cat` have a byte order mark wherever one of them began.
            if (line := line.removeprefix(codecs.BOM_UTF8)) and not line.isspace():
                yield index, line

    def _lines_before_origin(self) -> int:
        count, left = 0, self.origin
        if left:
            with open_text(self.file, "utf-8") as stream:
                while left and (data := stream.data.read(min(left, _READ_BYTES))):
                    count, left = count + data.count(b"\n"), left - len(data)
        return count


class LineBlock(NamedTuple):
    text: TextBlock
    raw_bytes: int  # before the conversion to UTF-8
    stored_bytes: int  # before decompression, about


def count_lines(data: bytes) -> int:
    # Unlike bytes.count, this releases the GIL.
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))) or data.count(b"\r")


def end_of_lines(data: bytes) -> int:
    return data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1


def read_blocks(
    file: StoredFile, encoding: str | None, size: int, end_of_records: Callable[[bytes], int] = end_of_lines
) -> Generator[TextBlock, None, None]:
    """Yield valid UTF-8 in blocks of about `size` bytes, or of one record if that is longer."""
    held, line, wanted = bytearray(), 1, size
    for piece in _valid_utf8(file, encoding, min(size, _READ_BYTES)):
        held += piece
        if len(held) < wanted:
            continue
        data = bytes(held)
        if end := end_of_records(data):
            yield TextBlock(file, line, data[:end])
            line += count_lines(data[:end])
            del held[:end]
        elif len(held) > MAX_RECORD_BYTES:
            raise _too_long(TextBlock(file, line, b""))
        del data
        wanted = min(max(size, 2 * len(held)), MAX_RECORD_BYTES + 1)
    if held:
        yield TextBlock(file, line, bytes(held))


def read_lines(
    file: StoredFile, encoding: str | None, size: int, start: int, stop: int | None, *, limited: bool
) -> Iterator[LineBlock]:
    """Yield the lines that start within a range of bytes, in blocks of `size` bytes and the rest of the last line.

    Without `stop`, the whole file is read. If `limited`, a line over MAX_RECORD_BYTES is refused.
    """
    with open_text(file, encoding) as stream:
        source, offset, position, line = stream.data, start, start, 1
        if start and stop is not None:
            # The line that runs into this range belongs to an earlier one.
            source.seek(start - 1)
            offset += len(source.readline(stop - start + 1)) - 1
        origin = offset
        while (wanted := size if stop is None else min(size, stop - offset)) > 0 and (data := source.read(wanted)):
            if not data.endswith(b"\n"):
                room = MAX_RECORD_BYTES - (len(data) - end_of_lines(data))
                rest = source.readline(room + 1 if limited else -1)
                if limited and len(rest) > room and not rest.endswith(b"\n"):
                    raise _too_long(TextBlock(file, line + count_lines(data), b"", origin))
                data += rest
            block, reached = TextBlock(file, line, stream.to_utf8(data), origin), stream.stored_position()
            yield LineBlock(block, len(data), reached - position)
            offset, position, line = offset + len(data), reached, line + count_lines(data)


def _too_long(block: TextBlock) -> DataError:
    return DataError(
        f"{block.place()}: the record is longer than {size_text(MAX_RECORD_BYTES)}, which is the limit. "
        "Split it, or look for missing line ends or a quote that is left open."
    )


def _valid_utf8(file: StoredFile, encoding: str | None, size: int) -> Iterator[bytes]:
    with open_text(file, encoding) as stream:
        decoder = codecs.getincrementaldecoder(stream.encoding)()
        piece, lines = stream.data.read(max(size, _FIRST_READ_BYTES)), 0
        while True:
            try:
                text = decoder.decode(piece, final=not piece).encode()
            except UnicodeError as error:
                line = lines + 1 + piece.count(b"\n", 0, getattr(error, "start", 0))
                raise DataError(
                    f"{file}, line {line}: the text is not {stream.encoding.removesuffix('-sig')}. Give its "
                    "encoding, such as encoding='cp1252' (--encoding cp1252)."
                ) from None
            yield text
            if not piece:
                return
            piece, lines = stream.data.read(size), lines + count_lines(text)
