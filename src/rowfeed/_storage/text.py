"""Opens a file of text as UTF-8 bytes, however it is compressed or marked."""

import bz2
import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rowfeed._errors import DataError, printable
from rowfeed._storage.file_object import FileObject
from rowfeed._storage.files import StoredFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4")
HEAD_BYTES = 16

# UTF-32's mark comes first, since it starts like UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BUFFER_BYTES = 1 << 16


def _open_zstd(file: Any) -> Any:
    # Large public corpora are made with `zstd --long=31`, which a decoder refuses by default.
    return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})


def _open_lz4(file: Any) -> Any:
    return io.BufferedReader(pa.CompressedInputStream(pa.PythonFile(file, "r"), "lz4"), _BUFFER_BYTES)


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x50\x2a\x4d\x18": _open_zstd,  # pzstd starts with a frame to skip
    b"\xfd7zXZ\0": lzma.open,
    b"\x04\x22\x4d\x18": _open_lz4,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


def is_plain(head: bytes) -> bool:
    """Whether a file that starts so can be read from any byte on."""
    return not head.startswith((*_DECOMPRESSORS, *_MARKS))


@dataclass(frozen=True)
class Stream:
    text: io.BufferedIOBase
    stored_position: Callable[[], int]
    was_recoded: bool


@contextmanager
def open_text(file: StoredFile) -> Iterator[Stream]:
    """The content decides, not the name. A UTF-8 byte order mark is left for the caller."""
    try:
        with ExitStack() as stack:
            stored = stack.enter_context(io.BufferedReader(FileObject(file), _BUFFER_BYTES))
            text: Any = stored
            if decompress := _by_start(_DECOMPRESSORS, text):
                text = stack.enter_context(decompress(text))
            if encoding := _by_start(_MARKS, text):
                text = stack.enter_context(io.BufferedReader(_Recoded(text, encoding), _BUFFER_BYTES))
            yield Stream(text, stored.tell, bool(encoding))
    except (EOFError, UnicodeError, OSError, zlib.error, zstd.ZstdError, lzma.LZMAError) as error:
        # bz2 and lz4 have no exception of their own, and other OSErrors come from the disk or the store.
        if isinstance(error, OSError) and (error.errno or isinstance(error, DataError)):
            raise
        raise DataError(
            f"{file} is damaged or cut short: {printable(str(error))}. Restore the file, or leave it out."
        ) from None


def _by_start(choices: dict[bytes, Any], stream: Any) -> Any:
    head = stream.peek(HEAD_BYTES)[:HEAD_BYTES]
    return next((choice for start, choice in choices.items() if head.startswith(start)), None)


class _Recoded(io.RawIOBase):
    """UTF-16 or UTF-32, which Windows tools write, as UTF-8."""

    def __init__(self, source: io.BufferedIOBase, encoding: str) -> None:
        self._texts = codecs.iterdecode(iter(lambda: source.read(_BUFFER_BYTES), b""), encoding)
        self._rest = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or next(self._texts, "").encode()
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
