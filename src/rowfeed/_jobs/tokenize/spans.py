"""Divides any source of documents into tasks.

A source is a row of spans: row groups, byte ranges, compressed files. A task is a run of spans,
which its worker reads by itself, a block at a time. Where one span would be too much of the work,
or the source can only be iterated, the caller's process reads the blocks and hands them out instead.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import pyarrow as pa

from rowfeed._jobs.job import InputFiles, Job, Task
from rowfeed._tables.files.job_output import Record
from rowfeed._text.chat.rows import READING, chat_columns
from rowfeed._text.texts import Texts

if TYPE_CHECKING:
    from rowfeed._jobs.row_ranges import RowRanges

BLOCK_BYTES = 2 << 20
# Enough parts to keep many cores busy, while a part is worth its files and a kill loses little.
_PARTS = 128
_MIN_PART_BYTES = 2 << 20
_MAX_PART_BYTES = 128 << 20
_MAX_HANDED_OUT_BYTES = 32 << 20
_MAX_SPAN_BYTES = 1 << 30
_FEWEST_SPANS = 12
_PARTS_WORTH_PROCESSES = 10

Item = TypeVar("Item")


@dataclass(frozen=True)
class Columns:
    """What to read of each document. A worker gets this once, and not with every task."""

    text: str
    keep: tuple[str, ...] = ()
    # The kept columns' types. The source fills them in, unless the user gave them.
    schema: pa.Schema | None = None
    ranges: "RowRanges | None" = None  # where the source is a ParquetDataset
    is_chat: bool = False  # the documents are conversations, so a batch has `chats` and no texts
    reading: int = READING  # the version of the choice of a conversation's columns
    skips: bool = False  # a conversation that cannot be read is left out, and is no error

    def document_columns(self, present: Collection[Any]) -> list[str]:
        """Return those of the present columns that make up a document, or an empty list if it lacks one."""
        if self.is_chat:
            return chat_columns(self.text, present, self.reading)
        return [self.text] if self.text in present else []

    def names(self, present: Collection[Any]) -> list[str]:
        """Return the columns to read, which may include some that are not present."""
        return list(dict.fromkeys([*(self.document_columns(present) or [self.text]), *self.keep]))


@dataclass(frozen=True)
class Batch:
    texts: Texts
    nulls: int
    kept: Sequence[pa.Array]
    place: Callable[[int], str]  # where a document comes from, for errors
    chats: Sequence[dict[str, Any] | str] = ()  # each conversation's columns, or why it has none


@dataclass(frozen=True)
class DocumentBlock:
    """Some documents in memory. Parsing is left to the worker, since it is the larger part of reading."""

    parse: Callable[[Columns], Batch]
    nbytes: int
    size: int  # its share of its span's size
    digest: str = ""  # of its content, if nothing else pins that

    def blocks(self, columns: Columns) -> Iterator["DocumentBlock"]:
        yield self


class Span(Protocol):
    @property
    def size(self) -> int:
        """About how many bytes it has: as stored, or in Parquet, before compression."""

    def blocks(self, columns: Columns) -> Iterator[DocumentBlock]: ...


@dataclass(frozen=True)
class TextSource:
    columns: Columns
    identity: Record  # a rerun must match it
    # Either spans, or a way to read blocks that no fingerprint covers.
    spans: Sequence[Span] = ()
    stream: Callable[[], Iterator[DocumentBlock]] | None = None
    can_be_read_again: bool = True
    # Describes the files for `append`, given a way to make the job for a source.
    input_files: Callable[[Callable[["TextSource"], Job]], InputFiles] | None = None
    first_block: DocumentBlock | None = None  # of the stream

    @property
    def is_small(self) -> bool:
        """Whether threads are done with it about as soon as processes would have loaded their tokenizers."""
        if self.stream:
            return not self.first_block or self.first_block.nbytes < BLOCK_BYTES // 2
        return (self.size or 0) <= _PARTS_WORTH_PROCESSES * _MIN_PART_BYTES

    def first_batch(self) -> Batch | None:
        """Return the first documents, without using up a stream."""
        spans = [self.first_block] if self.first_block else self.spans
        batches = (block.parse(self.columns) for span in spans for block in span.blocks(self.columns))
        return next((batch for batch in batches if len(batch.texts) or batch.chats), None)

    @property
    def size(self) -> int | None:
        return None if self.stream else sum(span.size for span in self.spans)

    def tasks(self) -> Iterable[Task]:
        """Return the tasks, each with a list of spans as its payload."""
        if self.stream:
            return _handed_out(self.stream())
        total = self.size or 0
        size = part_bytes(total)
        largest = max((span.size for span in self.spans), default=0)
        if largest > min(max(2 * size, total // _FEWEST_SPANS), _MAX_SPAN_BYTES):
            return _handed_out(block for span in self.spans for block in span.blocks(self.columns))
        tasks, first = [], 0
        for run in runs(self.spans, lambda span: span.size, lambda _: size):
            tasks.append(Task({"spans": [first, first + len(run)]}, sum(span.size for span in run), run))
            first += len(run)
        return tasks


def part_bytes(total: int) -> int:
    return min(max(total // _PARTS, _MIN_PART_BYTES), _MAX_PART_BYTES)


def runs(items: Iterable[Item], size_of: Callable[[Item], int], enough: Callable[[int], int]) -> Iterator[list[Item]]:
    """Yield runs of consecutive items, each until their sizes reach `enough(the size of all earlier runs)`."""
    run: list[Item] = []
    done = size = 0
    for item in items:
        run.append(item)
        size += size_of(item)
        if size >= enough(done):
            yield run
            run, done, size = [], done + size, 0
    if run:
        yield run


def _handed_out(blocks: Iterable[DocumentBlock]) -> Iterator[Task]:
    # The text's size is not known, so parts grow with what has been seen.
    def enough(done: int) -> int:
        return min(part_bytes(4 * done), _MAX_HANDED_OUT_BYTES)

    for run in runs(blocks, lambda block: block.nbytes, enough):
        content = {"bytes": sum(block.nbytes for block in run), "digest": "".join(block.digest for block in run)}
        yield Task(content, sum(block.size for block in run), run)
