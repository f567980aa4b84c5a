"""Opens a file of text, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import webencodings

from rowfeed._errors import DataError, printable
from rowfeed._formats.suffixes import Format
from rowfeed._storage.file_object import FileObject
from rowfeed._storage.files import StoredFile, read_bytes

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_HEAD_BYTES = 16
_BUFFER_BYTES = 1 << 16
# The codecs that also remove the byte order mark.
_MARKED = {"utf-8": "utf-8-sig", "utf-16le": "utf-16", "utf-16be": "utf-16"}


def _open_zstd(file: Any) -> Any:
    # Large public corpora are made with `zstd --long=31`, which a decoder refuses by default.
    return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})


def _open_lz4(file: Any) -> Any:
    return io.BufferedReader(pa.CompressedInputStream(pa.PythonFile(file, "r"), "lz4"), _BUFFER_BYTES)


# By how a file starts, since names are often wrong.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x50\x2a\x4d\x18": _open_zstd,  # pzstd starts with a frame to skip
    b"\xfd7zXZ\0": lzma.open,
    b"\x04\x22\x4d\x18": _open_lz4,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


def check_encoding(encoding: str | None) -> str | None:
    try:
        codecs.getincrementaldecoder(encoding or "utf-8")
        b"a".decode(encoding or "utf-8", "ignore")  # refuses codecs that do not give text
    except (LookupError, TypeError):
        raise ValueError(f"There is no text encoding {encoding!r}.") from None
    return encoding


def encoding_of(head: bytes, given: str | None = None) -> str:
    """Return the codec for text that starts with these bytes. A byte order mark overrules the given encoding."""
    codec = codecs.lookup(given or "utf-8")
    unmarked = webencodings.Encoding(codec.name, codec)
    _, found = webencodings.decode(head, unmarked, "ignore")
    # The mark of UTF-32 starts like that of UTF-16.
    return codec.name if found is unmarked or codec.name.startswith("utf-32") else _MARKED[found.name]


@dataclass(frozen=True)
class TextStream:
    """A file's bytes, decompressed, in an encoding whose line end is one byte: UTF-16 and UTF-32 become UTF-8."""

    data: io.BufferedIOBase
    encoding: str
    stored_position: Callable[[], int]

    def to_utf8(self, data: bytes) -> bytes:
        """Convert whole lines. Bytes that are invalid stay so, for the caller to find."""
        if self.encoding == "utf-8":
            return data
        return data.decode(self.encoding, "surrogateescape").encode(errors="surrogateescape")


@contextmanager
def open_text(file: StoredFile, encoding: str | None = None) -> Iterator[TextStream]:
    try:
        with ExitStack() as stack:
            stored = stack.enter_context(io.BufferedReader(FileObject(file), _BUFFER_BYTES))
            data: Any = stored
            if decompress := _decompressor(data.peek(_HEAD_BYTES)):
                data = stack.enter_context(decompress(data))
            given, encoding = encoding, encoding_of(data.peek(_HEAD_BYTES), encoding)
            if _is_wide(encoding):
                recoded = pa.transcoding_input_stream(pa.PythonFile(data, "r"), encoding, "utf-8")
                data = stack.enter_context(io.BufferedReader(recoded, _BUFFER_BYTES))
            if not given and b"\0" in data.peek(4)[:4]:
                raise DataError(
                    f"{file} has NUL characters. If it is text, give its encoding, such as encoding='utf-16-le' or "
                    "'utf-32' (--encoding)."
                )
            yield TextStream(data, "utf-8" if _is_wide(encoding) else encoding, stored.tell)
    except UnicodeError as error:
        raise DataError(
            f"{file} is cut short, or is not {encoding} text: {printable(str(error))}. Check encoding= (--encoding)."
        ) from None
    except (EOFError, OSError, zlib.error, zstd.ZstdError, lzma.LZMAError) as error:
        # bz2 and lz4 have no exception of their own, and other OSErrors come from the disk or the store.
        if isinstance(error, OSError) and (error.errno or isinstance(error, DataError)):
            raise
        raise DataError(
            f"{file} is damaged or cut short: {printable(str(error))}. Restore the file, or leave it out."
        ) from None


def is_splittable(file: StoredFile, encoding: str | None) -> bool:
    """Return whether the file's lines can be found from any byte on."""
    with closing(file.store.open(file)) as handle:
        head = bytes(read_bytes(handle, 0, min(_HEAD_BYTES, file.size)))
    return not _decompressor(head) and not _is_wide(encoding_of(head, encoding))


def is_blank(file: StoredFile, encoding: str | None) -> bool:
    with open_text(file, encoding) as stream:
        pieces = iter(lambda: stream.data.read(_BUFFER_BYTES), b"")
        return not any(piece.removeprefix(codecs.BOM_UTF8).strip() for piece in pieces)


def format_by_content(file: StoredFile, encoding: str | None) -> Format:
    """Return whether a file whose name says nothing starts like Parquet, JSON Lines or other text."""
    with open_text(file, encoding or "utf-8") as stream:
        head = stream.data.read(_HEAD_BYTES)
    if head.startswith(b"PAR1\x15"):
        return Format.PARQUET
    return Format.JSON_LINES if re.match(rb'\s*\{ *"', stream.to_utf8(head)) else Format.TEXT


def _decompressor(head: bytes) -> Callable[[Any], Any] | None:
    return next((opener for start, opener in _DECOMPRESSORS.items() if head.startswith(start)), None)


def _is_wide(encoding: str) -> bool:
    return b"\n".decode(encoding, "ignore") != "\n"
