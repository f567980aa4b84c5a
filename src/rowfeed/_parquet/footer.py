"""Reads and checks a file's footer."""

import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowfeed import _core
from rowfeed._arrays import Array, int64s
from rowfeed._core import Damaged
from rowfeed._errors import DataError, printable
from rowfeed._parquet.labels import label_names
from rowfeed._parquet.schema import FileSchema, check_nesting, pandas_indexes
from rowfeed._parquet.stored_schema import with_plain_types
from rowfeed._runtime.arguments import size_text
from rowfeed._storage.files import Handle, StoredFile, read_bytes

MAGIC = b"PAR1"
MAX_FOOTER = 1 << 30
FIRST_READ = 1 << 16
# What a footer says of one leaf of one row group. The core's `Chunk` explains these.
_CHUNK_FIELDS = "start data_start size raw_size values nulls codec encodings offset_index offset_index_size"
CHUNK = np.dtype([(name, np.int64) for name in _CHUNK_FIELDS.split()], align=True)
_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    b"PARE": "an encrypted Parquet file, which rowfeed does not read",
    b"ARROW1": "an Arrow IPC (Feather) file. Convert it to Parquet",
    b"\xff\xff\xff\xff": "an Arrow IPC stream. Convert it to Parquet",
    b"ORC": "an ORC file. Convert it to Parquet",
    b"Obj\x01": "an Avro file. Convert it to Parquet",
    b"\x1f\x8b": "a gzip file. Decompress it",
    b"\x28\xb5\x2f\xfd": "a zstd file. Decompress it",
    b"PK\x03\x04": "a zip archive. Unpack it",
}


class NotParquet(DataError):
    """The file is of another format."""


@dataclass(frozen=True)
class Footer:
    """What rowfeed keeps of a file's footer."""

    schema: FileSchema
    rows: Array  # [groups]
    chunks: Array  # [groups, leaves] of CHUNK
    digest: bytes


class FooterReader:
    """Reads footers on any thread, and describes each distinct schema only once."""

    def __init__(self, int96_unit: str = "ns") -> None:
        self._int96_unit = int96_unit
        self._by_bytes: dict[bytes, FileSchema] = {}
        self._by_meaning: dict[bytes, FileSchema] = {}

    def read(self, file: StoredFile) -> Footer:
        footer = _read_footer_bytes(file)
        with _naming(file):
            return self._parse(file, footer)

    def _parse(self, file: StoredFile, footer: bytearray) -> Footer:
        parsed = _core.read_footer(footer, file.size - len(footer) - 8)
        stored, arrow_value = (
            bytes(footer[slice(*part)]) for part in (parsed.outline.schema, parsed.outline.arrow_schema)
        )
        key = hashlib.sha256(stored + arrow_value).digest()
        schema = self._by_bytes.get(key)
        if schema is None:
            schema = self._by_bytes[key] = self._describe(stored, arrow_value, int64s(parsed.elements).reshape(-1, 3))
        rows, chunks = int64s(parsed.rows), np.frombuffer(parsed.chunks, CHUNK)
        if len(chunks) != len(rows) * len(schema.leaves):
            raise Damaged("a row group does not match the schema")
        if rows.any() and not schema.leaves:
            raise DataError(f"{file} claims {rows.sum():,} rows, but has no columns. Write it again, or leave it out.")
        return Footer(schema, rows, chunks.reshape(len(rows), len(schema.leaves)), hashlib.sha256(footer).digest())

    def _describe(self, stored: bytes, arrow_value: bytes, elements: Array) -> FileSchema:
        check_nesting(elements)
        # PyArrow would parse every row group, so it gets a footer of only a version, the schema and Arrow's own.
        pairs = b"\x19\x1c\x18\x0cARROW:schema\x18" + arrow_value + b"\0" if arrow_value else b""
        footer = bytearray(b"\x15\x02\x19" + stored + b"\x16\0\x19\x0c" + pairs + b"\0")
        described = _as_parquet_file(footer, self._int96_unit)
        arrow = described.schema_arrow
        # pandas notes each file's row range in the Arrow schema, which changes nothing for us.
        notes = ascii([pandas_indexes(arrow), label_names(arrow)])
        key = stored + arrow.remove_metadata().serialize().to_pybytes() + notes.encode()
        if key not in self._by_meaning:
            self._by_meaning.setdefault(key, FileSchema(arrow, described.schema, elements))
        return self._by_meaning[key]


def read_arrow_metadata(file: StoredFile) -> pq.FileMetaData:
    """Read a footer again, in the form that PyArrow's reader needs."""
    footer = _read_footer_bytes(file)
    with _naming(file):
        return _as_parquet_file(footer).metadata


@contextmanager
def _naming(file: StoredFile) -> Iterator[None]:
    try:
        yield
    except (Damaged, pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{file} has a footer that cannot be read: {printable(str(error).strip())}.") from None


def _as_parquet_file(footer: bytearray, int96_unit: str = "ns") -> pq.ParquetFile:
    start, end = _core.outline_footer(footer).arrow_schema
    if start < end:
        footer = footer[:start] + with_plain_types(bytes(footer[start:end])) + footer[end:]
    return pq.ParquetFile(
        pa.BufferReader(b"".join([MAGIC, footer, len(footer).to_bytes(4, "little"), MAGIC])),
        thrift_container_size_limit=MAX_FOOTER,
        coerce_int96_timestamp_unit=int96_unit,
        arrow_extensions_enabled=False,
    )


def _read_footer_bytes(file: StoredFile) -> bytearray:
    with closing(file.store.open(file)) as handle:
        tail = read_bytes(handle, max(0, file.size - FIRST_READ), min(file.size, FIRST_READ))
        if file.size < 12 or tail[-4:] != MAGIC:
            raise _not_parquet(file, handle)
        size = int.from_bytes(tail[-8:-4], "little")
        if size > file.size - 12:
            raise DataError(f"{file} is damaged: its footer claims {size:,} bytes of a file of {file.size:,}.")
        if size > MAX_FOOTER:
            raise DataError(f"{file} has a footer of {size_text(size)}, beyond the limit of {size_text(MAX_FOOTER)}.")
        if size + 8 <= len(tail):
            return tail[-8 - size : -8]
        return read_bytes(handle, file.size - 8 - size, size + 8 - len(tail)) + tail[:-8]


def _not_parquet(file: StoredFile, handle: Handle) -> DataError:
    head = bytes(read_bytes(handle, 0, min(file.size, 1024)))
    if head.startswith(MAGIC):
        return DataError(
            f"{file} is cut short: it starts as Parquet but has no footer. "
            "It may still be being written; if not, copy or write it again."
        )
    if not head:
        return NotParquet(f"{file} is empty (0 bytes), so it is not a Parquet file. Write it again or remove it.")
    for signature, meaning in _SIGNATURES.items():
        if head.startswith(signature):
            # These two stand in the place of data, whatever they are called.
            kind = DataError if signature in (b"PARE", b"version https://git-lfs") else NotParquet
            return kind(f"{file} cannot be read as Parquet: it is {meaning}.")
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(b"<"):
        guess = "It looks like HTML or XML, perhaps the error page of a download."
    elif text.startswith((b"{", b"[")):
        guess = "It looks like JSON. Convert it to Parquet."
    elif b"\0" not in text and any(mark in text.partition(b"\n")[0] for mark in b",;\t|"):
        guess = "It looks like CSV. Convert it to Parquet."
    else:
        guess = (
            "It looks like CSV or other text." if b"\0" not in text and b"\n" in text else "It does not end with PAR1."
        )
    return NotParquet(f"{file} is not a Parquet file. {guess}")
