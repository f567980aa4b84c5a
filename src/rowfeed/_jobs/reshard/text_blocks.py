"""Reads a text file, compressed or not, as blocks of UTF-8 that hold whole records."""

import codecs
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from rowfeed._errors import DataError
from rowfeed._storage.files import StoredFile
from rowfeed._storage.text import HEAD_BYTES, open_text

_READ_BYTES = 1 << 20
_MOST_RECORD_BYTES = 1 << 30


@dataclass(frozen=True)
class Block:
    file: StoredFile
    line: int  # the number of its first
    data: bytes

    def place(self, offset: int = 0) -> str:
        return f"{self.file}, line {self.line + count_lines(self.data[:offset])}"

    def after(self, offset: int) -> "Block":
        return Block(self.file, self.line + count_lines(self.data[:offset]), self.data[offset:])


def count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")


def end_of_lines(data: bytes) -> int:
    return data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1


def read_blocks(
    file: StoredFile, encoding: str | None, size: int, end_of_records: Callable[[bytes], int] = end_of_lines
) -> Generator[Block, None, None]:
    """Blocks of about `size` bytes, or of one record if that is longer. The last is whatever is left."""
    held, line, wanted = bytearray(), 1, size
    for piece in _utf8(file, encoding, min(size, _READ_BYTES)):
        held += piece
        if len(held) < wanted:
            continue
        data = bytes(held)
        if end := end_of_records(data):
            yield Block(file, line, data[:end])
            line += count_lines(data[:end])
            del held[:end]
        elif len(held) > _MOST_RECORD_BYTES:
            raise DataError(f"{file}, line {line}: the record is over 1 GiB long. Is a quote left open?")
        wanted = max(size, 2 * len(held))
    if held:
        yield Block(file, line, bytes(held))


def _utf8(file: StoredFile, encoding: str | None, size: int) -> Iterator[bytes]:
    with open_text(file) as stream:
        piece, lines = stream.text.read(max(size, HEAD_BYTES)), 0
        encoding = "utf-8" if stream.was_recoded or piece.startswith(codecs.BOM_UTF8) else encoding or "utf-8"
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
        if is_utf8 and b"\0" in piece[:HEAD_BYTES]:
            raise DataError(f"{file} is not UTF-8 text. If it is text, give its encoding, such as 'utf-16-le'.")
        decoder = codecs.getincrementaldecoder("utf-8-sig" if is_utf8 else encoding)()
        while True:
            try:
                text = decoder.decode(piece, final=not piece).encode()
            except UnicodeError as error:
                line = lines + 1 + piece.count(b"\n", 0, getattr(error, "start", 0))
                raise DataError(
                    f"{file}, line {line}: the text is not {encoding}. Give its encoding, such as encoding='cp1252' "
                    "(--encoding cp1252)."
                ) from None
            yield text
            if not piece:
                return
            piece, lines = stream.text.read(size), lines + text.count(b"\n")
