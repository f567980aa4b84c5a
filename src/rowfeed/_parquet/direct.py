"""Drives the direct decoder: which chunks it can take, their jobs, and a thread's buffers."""

import functools
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rowfeed._errors import DataError
from rowfeed._kernels import encodings, hashes, pages, values
from rowfeed._kernels.chunks import JOB, UnexpectedNull, decode_chunks
from rowfeed._kernels.memory import SLACK
from rowfeed._kernels.tables import Array, Damaged, NeedsRoom, Unsupported
from rowfeed._parquet import codecs, types
from rowfeed._parquet.index import Index
from rowfeed._parquet.schema import ColumnPath, FileSchema, stores_as_is
from rowfeed._runtime.turns import own_flag
from rowfeed._storage.files import Handle

_ENCODINGS = (pages.PLAIN, pages.PLAIN_DICTIONARY, pages.RLE, pages.BIT_PACKED, pages.RLE_DICTIONARY)
_KNOWN_ENCODINGS = sum(1 << encoding for encoding in _ENCODINGS)
_DELTA, _SPLIT = 1 << pages.DELTA_BINARY_PACKED, 1 << pages.BYTE_STREAM_SPLIT
_ENCODING_NAMES = {
    5: "DELTA_BINARY_PACKED",
    6: "DELTA_LENGTH_BYTE_ARRAY",
    7: "DELTA_BYTE_ARRAY",
    9: "BYTE_STREAM_SPLIT",
}
UNEXPECTED_NULL = "it holds a null, although the footer says that it has none. Give the column fill= or mask=."

# By a chunk's file and start: a page, the rows begun and the values before it, and the place of a block in it.
Bookmarks = dict[tuple[int, int], tuple[int, ...]]
_MARK = ("page_at", "page_row", "page_value", "block_at", "block_out")
_open_handles: dict[int, Handle] = {}
_handle_keys = itertools.count()


@dataclass(frozen=True)
class Request:
    """A column, and the form in which its values are wanted."""

    path: ColumnPath
    type: pa.DataType  # of the values, over all files
    dtype: types.Dtype | None  # None for text
    is_list: bool
    null_bits: int
    nulls_allowed: bool
    refusal: str | None = None  # why the direct decoder cannot take it at all
    id_table: int = 0  # the address of a category's table, if `dtype` is that of its ids

    @property
    def stored(self) -> types.Dtype | None:
        return types.stored_dtype(self.type) if self.id_table else self.dtype


class DirectColumns:
    """The jobs for some columns, in any of the row groups."""

    def __init__(self, index: Index, requests: Sequence[Request]) -> None:
        self._index, self._requests = index, requests
        self._refusals = [[_refusal(schema, request) for request in requests] for schema in index.schemas]
        self._templates = np.zeros((len(index.schemas), len(requests)), JOB)
        for number, schema in enumerate(index.schemas):
            for column, request in enumerate(requests):
                if not self._refusals[number][column]:
                    _describe(self._templates[number, column], schema, request)
        # [groups, columns]
        self.chunks = np.stack([index.chunks(request.path) for request in requests], axis=1)
        is_number = [bool(each.dtype is not None and each.dtype.kind != "b" and not each.id_table) for each in requests]
        self._known = np.where(is_number, _KNOWN_ENCODINGS | _DELTA | _SPLIT, _KNOWN_ENCODINGS)
        self._has_rare_encodings = bool(np.any(self.chunks["encodings"] & self._known & (_DELTA | _SPLIT)))
        self.possible: Array = (
            np.array([[not refusal for refusal in row] for row in self._refusals])[index.schema]
            & np.isin(self.chunks["codec"], codecs.DIRECT)
            & (self.chunks["encodings"] & ~self._known == 0)
        )

    def refusal(self, group: int, column: int) -> str:
        """Why a chunk is not `possible`."""
        chunk = self.chunks[group, column]
        if refusal := self._refusals[self._index.schema[group]][column]:
            return str(refusal)
        if chunk["codec"] not in codecs.DIRECT:
            return f"{codecs.NAMES[chunk['codec']] if 0 <= chunk['codec'] < 8 else 'unknown'} compression"
        unknown = chunk["encodings"] & ~self._known[column]
        names = [name for number, name in _ENCODING_NAMES.items() if unknown >> number & 1]
        return f"{' and '.join(names) or 'unknown'} encoding"

    def jobs(self, groups: Array, starts: Array, stops: Array, bookmarks: Bookmarks) -> Array:
        """[ranges, columns]: jobs for these rows, which still need their places in the target."""
        jobs, chunks = _rows_of(self._templates, self._index.schema[groups]), _rows_of(self.chunks, groups)
        jobs["file"], jobs["rows"] = self._index.file[groups, None], self._index.rows[groups, None]
        jobs["first_row"], jobs["stop_row"] = starts[:, None], stops[:, None]
        jobs["start"] = jobs["page_at"] = chunks["start"]
        jobs["stop"], jobs["values"] = chunks["start"] + chunks["size"], chunks["values"]
        for codec in set(chunks["codec"].ravel().tolist()):
            chosen = chunks["codec"] == codec
            jobs["decompress"][chosen], jobs["decompress_prefix"][chosen] = codecs.decompressors(codec)
        jobs["has_blocks"] &= chunks["codec"] == codecs.SNAPPY
        if self._has_rare_encodings:
            self._add_rare_decoders(jobs, chunks["encodings"] & self._known)
        if bookmarks and starts.any():
            chunk_keys = zip(jobs["file"].ravel().tolist(), chunks["start"].ravel().tolist(), strict=True)
            found = [bookmarks.get(key) or (key[1], 0, 0, 0, 0) for key in chunk_keys]
            marks = np.array(found).reshape(*jobs.shape, len(_MARK))
            usable = marks[..., 1] <= starts[:, None]
            for place, name in enumerate(_MARK):
                jobs[name][usable] = marks[..., place][usable]
        return jobs

    def _add_rare_decoders(self, jobs: Array, used: Array) -> None:
        for name, bit, decoder in (
            ("delta", _DELTA, encodings.delta_decoder),
            ("split", _SPLIT, encodings.split_decoder),
        ):
            for width in set(jobs["width"][used & bit > 0].tolist()) - {0}:
                jobs[name][(used & bit > 0) & (jobs["width"] == width)] = decoder(width).address


def _rows_of(table: Array, rows: Array) -> Array:
    # NumPy copies records a field at a time.
    return table.view(np.int64).take(rows, axis=0).view(table.dtype)


def joined(tables: Sequence[Array]) -> Array:
    """All their jobs, in a flat copy."""
    return np.concatenate([jobs.view(np.int64) for jobs in tables], axis=None).view(JOB)


def is_native(handle: Handle) -> bool:
    """Whether kernels can read the file without Python."""
    return handle.descriptor is not None and _pread() is not None


def connect(jobs: Array, handles: Mapping[int, Handle]) -> None:
    """Have the jobs read from these native handles, which are by file."""
    jobs["read"] = _pread() or 0
    for file, handle in handles.items():
        jobs["handle"][jobs["file"] == file] = handle.descriptor


def note_bookmarks(jobs: Array, bookmarks: Bookmarks) -> None:
    """Of the finished jobs that stopped inside their chunks."""
    partway = jobs[jobs["stop_row"] < jobs["rows"]]
    for file, start, *mark in partway[["file", "start", "next_at", "next_row", "next_value", *_MARK[3:]]].tolist():
        bookmarks[file, start] = tuple(mark)


def _refusal(schema: FileSchema, request: Request) -> str | None:
    node = schema.nodes.get(request.path)
    if request.refusal or node is None:
        return request.refusal or "the file lacks the column"
    if sys.byteorder != "little":
        return "a big-endian machine"
    kind = node.type.storage_type if isinstance(node.type, pa.FixedShapeTensorType) else node.type
    kind = types.plain(kind.value_type if request.is_list and types.is_list(kind) else kind)
    if len(node.leaves) != 1 or schema.leaves[node.leaves[0]].lists != request.is_list:
        return f"its type, {node.type}"
    leaf = schema.leaves[node.leaves[0]]
    if pa.types.is_temporal(kind) and kind != request.type:
        return "its unit differs from that of another file"
    if not stores_as_is(leaf, kind, request.stored):
        return f"its values, {kind}, must be converted"
    return None


def _describe(job: Array, schema: FileSchema, request: Request) -> None:
    leaf = schema.leaves[schema.nodes[request.path].leaves[0]]
    if request.dtype is None:
        job["kind"], job["width"] = values.TEXT, 8
    else:
        job["kind"], job["width"] = values.BOOL if request.dtype.kind == "b" else values.NUMBER, request.dtype.itemsize
    job["stored_width"] = 0 if request.stored is None else request.stored.itemsize
    if request.id_table:
        stored = "text" if request.stored is None else request.stored.str[1:]
        job["find_ids"], job["id_table"] = hashes.id_finder(stored, int(job["width"])).address, request.id_table
    job["has_blocks"] = job["kind"] == values.NUMBER and not request.id_table
    job["max_level"], job["element_level"] = leaf.max_level, leaf.element_level
    job["null_bits"], job["nulls_allowed"], job["presence"] = request.null_bits, request.nulls_allowed, -1


class Decoder:
    """One thread's buffers, which grow to the largest page that it meets."""

    def __init__(self, allocate: Callable[[int], Array]) -> None:
        self._allocate = allocate
        self._buffers = [allocate(4096) for _ in range(pages.TARGET)]
        self._works = np.zeros(1, pages.WORK)
        self._work = self._works[0]
        self._work["raw_file"] = self._work["page_file"] = -1
        self._work["crc32"] = codecs.crc32()
        self._found = np.empty(pages.HEADER_FIELDS, np.int64)
        self._identity = np.arange(256 + SLACK).astype(np.uint8)

    @property
    def held(self) -> int:
        return sum(map(len, self._buffers))

    def take_bytes_read(self) -> int:
        count, self._work["bytes_read"] = int(self._work["bytes_read"]), 0
        return count

    def run(
        self, jobs: Array, target: Array, handles: Mapping[int, Handle], bookmarks: Bookmarks
    ) -> dict[int, Exception]:
        """Decode into `target`, and return what went wrong, by job number."""
        problems: dict[int, Exception] = {}
        registered = []
        try:
            connect(jobs, {file: handle for file, handle in handles.items() if is_native(handle)})
            for file, handle in handles.items():
                if not is_native(handle):
                    registered.append(key := next(_handle_keys))
                    _open_handles[key], chosen = handle, jobs["file"] == file
                    jobs["read"][chosen], jobs["handle"][chosen] = _read_through_python(), key
            self._work["job"] = 0
            while self._work["job"] < len(jobs):
                if problem := self._go_on(jobs, target):
                    problems[int(self._work["job"])] = problem
                    self._work["job"] += 1
        finally:
            for key in registered:
                del _open_handles[key]
        note_bookmarks(np.delete(jobs, list(problems)) if problems else jobs, bookmarks)
        return problems

    def run_all(self, jobs: Array, target: Array) -> bool:
        """Decode jobs that are connected already. Returns False at the first that goes wrong."""
        self._work["job"] = 0
        while self._work["job"] < len(jobs):
            if self._go_on(jobs, target):
                return False
        return True

    def _go_on(self, jobs: Array, target: Array) -> Exception | None:
        problem: Exception | None = None
        try:
            decode_chunks(jobs, self._works, target, *self._buffers, self._found, self._identity, own_flag())  # type: ignore[call-arg, arg-type]
        except NeedsRoom as error:
            which, size = self._work["short_buffer"], int(self._work["short_size"])
            if which == pages.TARGET:
                problem = error
            else:
                self._work["raw_file"] = self._work["page_file"] = -1
                self._buffers[which] = self._allocate(size + size // 4)
        except (Damaged, Unsupported, UnexpectedNull, pages.Unreadable) as error:
            problem = error
        cause = codecs.take_callback_error()
        if cause and not isinstance(cause, Exception):
            raise cause
        if isinstance(problem, Damaged):
            return DataError(f"its pages are damaged: {problem}. Restore the file, or leave it out.")
        if isinstance(problem, UnexpectedNull):
            return DataError(UNEXPECTED_NULL)
        if isinstance(problem, pages.Unreadable):
            return DataError(f"it cannot be read: {cause or 'the file has shrunk, or its disk has failed.'}")
        return problem


@functools.cache
def _pread() -> int | None:
    return codecs.exported(None, "pread") if sys.maxsize > 1 << 32 else None


@functools.cache
def _read_through_python() -> int:
    return codecs.callback(
        lambda key, to, size, offset: _open_handles[key].read_into(codecs.bytes_at(to, size), offset)
    )
