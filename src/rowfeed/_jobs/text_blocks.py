"""Reads a text file, compressed or not, as blocks of UTF-8 that hold whole records."""

import codecs
import io
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import pyarrow as pa

from rowfeed._errors import DataError
from rowfeed._storage.file_object import FileObject
from rowfeed._storage.files import StoredFile

COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".lz4")
_MAGICS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4", b"BZh91AY&SY": "bz2"}
# UTF-32's mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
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
    decoder, lines = None, 0
    for piece in _decompressed(file, max(size, 16)):
        if decoder is None:
            encoding = next((name for mark, name in _MARKS.items() if piece.startswith(mark)), encoding or "utf-8")
            is_utf8 = codecs.lookup(encoding).name == "utf-8" or piece.startswith(codecs.BOM_UTF8)
            decoder = codecs.getincrementaldecoder("utf-8-sig" if is_utf8 else encoding)()
            if is_utf8 and b"\0" in piece[:16]:
                raise DataError(f"{file} is not UTF-8 text. If it is text, give its encoding, such as 'utf-16-le'.")
        try:
            text = decoder.decode(piece, final=not piece).encode()
        except UnicodeError as error:
            line = lines + 1 + piece.count(b"\n", 0, getattr(error, "start", 0))
            raise DataError(
                f"{file}, line {line}: the text is not {encoding}. Give its encoding, such as encoding='cp1252' "
                "(--encoding cp1252)."
            ) from None
        lines += text.count(b"\n")
        yield text


def _decompressed(file: StoredFile, size: int) -> Iterator[bytes]:
    """The file's content in pieces, and then an empty one."""
    with io.BufferedReader(FileObject(file), _READ_BYTES) as raw:
        head = raw.peek()[:10]
        head = b"BZh9" + head[4:] if head.startswith(b"BZh") else head  # the digit is its block size
        codec = next((name for magic, name in _MAGICS.items() if head.startswith(magic)), None)
        stream = pa.CompressedInputStream(pa.PythonFile(raw, "r"), codec) if codec else raw
        try:
            while piece := stream.read(size):
                yield piece
        except OSError as error:
            if not codec or error.errno:
                raise
            raise DataError(f"{file} is damaged or cut short: {str(error).strip()}. Copy it again.") from None
        yield b""
