"""
The compiled core: it reads footers, fills windows from row ranges, and gathers batches from windows.
"""

from collections.abc import Callable, Mapping, Sequence
import enum
from typing import Any, overload

import rowfeed._arrays


class Damaged(Exception):
    pass

class Full(Exception):
    pass

class Type(enum.Enum):
    bool = 0

    int8 = 1

    int16 = 2

    int32 = 3

    int64 = 4

    uint8 = 5

    uint16 = 6

    uint32 = 7

    uint64 = 8

    float16 = 9

    bfloat16 = 10

    float32 = 11

    float64 = 12

SLACK: int = 64

ARENA_HEADER: int = 64

def reserve(size: int, expected: int) -> memoryview:
    """Return aligned bytes that cost nothing until they are written."""

class Arena:
    """
    A block of memory of which threads claim parts, and which is freed all at once.
    """

    @overload
    def __init__(self, capacity: int) -> None: ...

    @overload
    def __init__(self, memory: rowfeed._arrays.Contiguous, used: int) -> None: ...

    def claim(self, size: int) -> int:
        """Return the offset of bytes that start a cache line, or raise `Full`."""

    def keep_strings(self, data: rowfeed._arrays.Contiguous, edges: rowfeed._arrays.Contiguous) -> memoryview:
        """Copy an Arrow array's strings, and return their int64 offsets."""

    def reset(self) -> None: ...

    @property
    def memory(self) -> memoryview: ...

    @property
    def capacity(self) -> int: ...

    @property
    def used(self) -> int: ...

    @property
    def held(self) -> int: ...

class BufferPool:
    """Lends buffers, and takes one back when the last view of it is gone."""

    def __init__(self, idle_limit: int, allocate: Callable[..., object] | None = None) -> None: ...

    def lend(self, size: int) -> memoryview: ...

    def close(self) -> None: ...

    @property
    def idle_bytes(self) -> int: ...

class Work:
    """Native work, which needs no GIL."""

    def run(self) -> None:
        """Do it all on this thread."""

    @property
    def seconds(self) -> float: ...

class Group:
    """Counts the tasks that one result waits for."""

    def __init__(self) -> None: ...

    @property
    def done(self) -> bool: ...

    def check(self) -> None:
        """Raise the first error of its native tasks."""

class Pool:
    """
    The queue of native and Python tasks from which threads take their work.
    """

    def __init__(self) -> None: ...

    def submit(self, group: Group, work: Work, is_urgent: bool) -> None: ...

    def submit_token(self, token: int, is_urgent: bool) -> None: ...

    def begin(self, group: Group) -> None: ...

    def end(self, group: Group) -> None: ...

    def serve(self, shift: int) -> int | None: ...

    def wait(self, group: Group, helps: bool) -> int | None: ...

    def dismiss(self) -> None: ...

    def close(self) -> None: ...

    @property
    def shift(self) -> int: ...

class Shuffle(Work):
    """
    Fills an int32 array with a permutation of the numbers from `first` on.
    """

    def __init__(self, order: rowfeed._arrays.Contiguous, first: int, key: int) -> None: ...

def shuffle_part(order: rowfeed._arrays.Contiguous, first: int, key: int, start: int, rows: int, picks: rowfeed._arrays.Contiguous) -> None:
    """
    Find the rows that a shuffle puts at some places, as ascending `picks` and their `order`.
    """

class Permutation:
    """Some places of an order in which every `rows` are a permutation."""

    def __init__(self, rows: int, key: int, starts: Sequence[int], counts: Sequence[int]) -> None: ...

    def __len__(self) -> int: ...

    def evaluate(self) -> memoryview:
        """Return each place's row, as int32."""

def pack_rows(lengths: rowfeed._arrays.Contiguous, seq_len: int, rows: rowfeed._arrays.Contiguous) -> int:
    """Write each document's row, and return the number of rows."""

class Outline:
    """Where the parts of a footer lie that PyArrow interprets."""

    @property
    def schema(self) -> tuple[int, int]: ...

    @property
    def arrow_schema(self) -> tuple[int, int]: ...

class Footer:
    """A footer's schema and row groups, as tables of int64."""

    @property
    def outline(self) -> Outline: ...

    @property
    def elements(self) -> memoryview: ...

    @property
    def rows(self) -> memoryview: ...

    @property
    def chunks(self) -> memoryview: ...

def outline_footer(footer: rowfeed._arrays.Contiguous) -> Outline: ...

def read_footer(footer: rowfeed._arrays.Contiguous, data_size: int) -> Footer: ...

class PageHeader:
    """Reads the header at the start of some bytes, or raises `Damaged`."""

    def __init__(self, data: rowfeed._arrays.Contiguous) -> None: ...

    @property
    def length(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def raw_size(self) -> int: ...

    @property
    def values(self) -> int: ...

    @property
    def encoding(self) -> int: ...

    @property
    def is_data(self) -> bool: ...

class Codecs:
    """The functions that decompress pages and verify their checksums."""

    def __init__(self, functions: Mapping[int, Callable[..., object]], crc32: Callable[..., object], zstd_library: str, zlib_library: str) -> None: ...

def hash_strings(data: rowfeed._arrays.Contiguous, edges: rowfeed._arrays.Contiguous) -> memoryview:
    """Return the uint64 FNV-1a hash of each string."""

class Categories:
    """
    Gives values their ids: 0 if unknown, then the vocabulary, then buckets.
    """

    def __init__(self, hashes: rowfeed._arrays.Contiguous, data: rowfeed._arrays.Contiguous, edges: rowfeed._arrays.Contiguous, buckets: int) -> None: ...

    def find(self, hashes: rowfeed._arrays.Contiguous, data: rowfeed._arrays.Contiguous, edges: rowfeed._arrays.Contiguous) -> memoryview:
        """Return the int64 ids. Numbers have no `edges`."""

DEFINITION_BITS: int = 5

HEADER_GUESS: int = 256

NULL_LENGTH: int = -1

SPAN_BYTES: int = 24

def runs_of(rows: rowfeed._arrays.Contiguous) -> memoryview:
    """Return the int64 start and stop of each run of consecutive rows."""

class Marks(enum.IntEnum):
    NONE = 0

    PRESENCE = 1

    LEVELS = 2

class Problem(enum.Enum):
    NOT_DIRECT = 0

    UNSUPPORTED = 1

    DAMAGED = 2

    UNREADABLE = 3

    UNEXPECTED_NULL = 4

class Leaf:
    """How a leaf column is stored, and the form in which a window holds it."""

    def __init__(self, stored: Type | None, type: Type | None, levels: tuple[int, int, int, int], marks: Marks, level_map: Sequence[int], null_bits: int, nulls_allowed: bool, inner_shape: Sequence[int], categories: Categories | None, only_lengths: bool) -> None: ...

class Block:
    """Fields that are decoded together."""

    def __init__(self, first_field: int, fields: int, width: int, is_list: bool, has_marks: bool) -> None: ...

class Table:
    """
    What the decoder knows of the fields that a loader reads from one table.
    """

    def __init__(self, blocks: Sequence[Block], leaves: Sequence[Sequence[Leaf | None]], chunks: rowfeed._arrays.Contiguous, is_direct: rowfeed._arrays.Contiguous, group_schemas: rowfeed._arrays.Contiguous, group_edges: rowfeed._arrays.Contiguous, is_flat: bool, is_seekable: bool, codecs: Codecs, held: Mapping[int, Sequence[tuple[int, rowfeed._arrays.Contiguous]]]) -> None: ...

class Bookmarks:
    """One lane's places in the row groups that it reads in slices."""

    def __init__(self, table: Table, cache_bytes: int) -> None: ...

    def page_before(self, group: int, field: int, row: int) -> tuple[int, int] | None:
        """
        Return the position and the first row of the last known page that does not start after a row.
        """

    def has_dictionary(self, group: int, field: int) -> bool: ...

    @property
    def held(self) -> int: ...

class Decoders:
    """Lends each running task its buffers, and counts their memory."""

    def __init__(self, most_kept: int) -> None: ...

    def take_held(self) -> int: ...

    def close(self) -> None: ...

class File:
    pass

def local_file(path: bytes, size: int, modified_ns: int) -> File: ...

def python_file(read_into: Callable[..., object]) -> File: ...

class Fill(Work):
    """
    Fills a window with ranges of rows, and leaves to `fallback` what it cannot.
    """

    def __init__(self, bookmarks: Bookmarks, decoders: Decoders, arena: Arena, blocks: Sequence[int], ranges: Sequence[tuple[int, int, int, int, rowfeed._arrays.Contiguous | None]], range_files: Sequence[int], files: Sequence[File], fallback: Callable[..., object]) -> None: ...

    def decode_now(self, range: int, block: int) -> None: ...

    @property
    def bytes_read(self) -> int: ...

    @property
    def largest_page(self) -> tuple[int, int, int]: ...

class Layout:
    """How many entries each row of a buffer has."""

    def __init__(self, is_padded: bool, length: int, multiple_of: int, max_length: int, least: int, pads_left: bool, keeps_last: bool) -> None: ...

class Buffer:
    """One array of the batches."""

    def __init__(self, type: Type, width: int, blank: rowfeed._arrays.Contiguous, layout: Layout | None, laid_out_as: int | None, rows_from: int | None) -> None: ...

class Field:
    """Where a window holds a column."""

    def __init__(self, number: int, block: int, place: int, fields: int, type: Type, is_list: bool, is_text: bool, has_marks: bool) -> None: ...

class Missing:
    """What becomes of a value that is absent."""

    def __init__(self, fill: int, is_refused: bool, includes_nan: bool) -> None: ...

class Member:
    """A scalar, or a list of one length, in a row of a matrix."""

    def __init__(self, field: Field, count: int, missing: Missing) -> None: ...

class Shows(enum.Enum):
    INPUT_IDS = 0

    LABELS = 1

    POSITION_IDS = 2

    ROW_NUMBER = 3

class RowsOf(enum.Enum):
    RANGES = 0

    NEIGHBOURS = 1

    ELEMENTS = 2

class Copy:
    """One part of a program."""

class Program:
    """Copies that run on the same rows."""

    def __init__(self, copies: Sequence[Copy]) -> None: ...

def copy_matrix(buffer: int, mask: int | None, members: Sequence[Member], means: Sequence[float], deviations: Sequence[float]) -> Copy: ...

def copy_list(buffer: int, mask: int | None, field: Field, missing: Missing, has_levels: bool) -> Copy: ...

def copy_list_presence(buffer: int, field: Field) -> Copy: ...

def copy_packed(tokens: Field, labels: Field | None, loss_masks: Sequence[Field], seq_len: int, shifts: bool, buffers: Sequence[tuple[Shows, int]]) -> Copy: ...

def copy_expanded(buffer: int, of: RowsOf, program: Program, offsets: Sequence[int], runs: int) -> Copy: ...

class Recipe:
    """The buffers that all sources share, and each source's program."""

    def __init__(self, buffers: Sequence[Buffer], programs: Sequence[Program]) -> None: ...

class Window:
    """Decoded rows, as a gather reads them."""

    def __init__(self, memory: rowfeed._arrays.Contiguous, blocks: Sequence[int], rows: int, sample_edges: rowfeed._arrays.Contiguous | None = None, ranges: rowfeed._arrays.Contiguous | None = None, sample_numbers: rowfeed._arrays.Contiguous | None = None, run_edges: Sequence[rowfeed._arrays.Contiguous] = ()) -> None: ...

class FaultKind(enum.Enum):
    CHANGED_VALUE = 0

    NULL = 1

    WRONG_LENGTH = 2

    BAD_TOKENS = 3

class Fault:
    """A row that cannot become part of a batch."""

    @property
    def kind(self) -> FaultKind: ...

    @property
    def segment(self) -> int: ...

    @property
    def slot(self) -> int: ...

    @property
    def field(self) -> int: ...

    @property
    def buffer(self) -> int: ...

    @property
    def type(self) -> Type: ...

    @property
    def length(self) -> int: ...

    @property
    def expected(self) -> int: ...

    @property
    def value(self) -> bytes: ...

class Gather(Work):
    """
    Gathers each source's segments of windows into the batches of some steps.
    """

    def __init__(self, recipe: Recipe, segments: Sequence[Sequence[tuple[Window, Permutation | rowfeed._arrays.Contiguous]]], bounds: Sequence[int], targets: rowfeed._arrays.Contiguous | None, pool: BufferPool, most_bytes: int, into: Sequence[rowfeed._arrays.Contiguous]) -> None: ...

    @property
    def is_oversized(self) -> bool: ...

    @property
    def fault(self) -> Fault | None: ...

    @property
    def size(self) -> int: ...

    def take_buffers(self) -> list[tuple[memoryview, memoryview | None]]:
        """Hand over each buffer's bytes, and any int64 starts of its rows."""

    def add_text(self, text: rowfeed._arrays.Contiguous) -> int:
        """Return the value that stands for a string which no window holds."""

class ObjectKind(enum.Enum):
    STRING = 0

    BYTES = 1

    INTEGER = 2

    UNSIGNED = 3

    FLOAT = 4

    BOOLEAN = 5

    LIST = 6

    STRUCT = 7

class Entries:
    """One level of a column in some rows: values, lists or structs."""

    def __init__(self, kind: ObjectKind, data: rowfeed._arrays.Contiguous, valid: rowfeed._arrays.Contiguous, key: str, children: Sequence[Entries]) -> None: ...

class ObjectMaker:
    """Makes the Python objects of gathered rows."""

    def __init__(self, gather: Gather, rows: Entries) -> None: ...

    def rows(self, start: int, stop: int) -> list[Any]: ...

def text_edges(gather: Gather, references: rowfeed._arrays.Contiguous) -> memoryview:
    """
    Return where each string would start if all were joined, and where the last would end, as int64.
    """

def join_text(gather: Gather, references: rowfeed._arrays.Contiguous, joined: rowfeed._arrays.Contiguous) -> None:
    """Copy the strings back to back."""

def read_text(gather: Gather, reference: int) -> memoryview:
    """Return a view of one string, which is good while its window is held."""

def resize(pixels: rowfeed._arrays.Contiguous, width: int, reduction: int, x: tuple[int, int, int, bool], y: tuple[int, int, int, bool], transposes: bool, planes: rowfeed._arrays.Contiguous) -> None:
    """
    Resize a box of RGBX pixels into three planes. An axis is a start, a stop, a size and whether to reverse it.
    """

class Input:
    """
    Where a field's value lies in a dict, and the form in which a window holds it.
    """

    def __init__(self, path: Sequence[str], field: Field, type: Type | None, is_bytes: bool, null_bits: int, categories: Categories | None, is_strict: bool) -> None: ...

class DictWriter:
    """Writes rows that come as dicts into a window."""

    def __init__(self, inputs: Sequence[Input]) -> None: ...

    def write(self, rows: tuple[object, ...], arena: Arena, blocks: Sequence[int]) -> list[int]:
        """
        Fill the blocks at these offsets, and return the numbers of the fields that it has left.
        """
