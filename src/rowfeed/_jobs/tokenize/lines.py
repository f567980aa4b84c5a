"""Files with a document on each line: JSON Lines, or plain text."""

import codecs
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from rowfeed._errors import DataError
from rowfeed._jobs.tokenize.records import Place, to_batch
from rowfeed._jobs.tokenize.spans import BLOCK_BYTES, Batch, Block, Columns
from rowfeed._storage.files import StoredFile
from rowfeed._storage.text import open_text
from rowfeed._text.texts import Texts

_LARGEST_ARROW_BLOCK = (1 << 31) - 2


@dataclass(frozen=True)
class Lines:
    """Whole lines of a file, from the byte `offset` of its text on."""

    file: StoredFile
    name: str
    offset: int
    data: bytes

    def filled(self) -> tuple[list[int], list[bytes]]:
        """The lines that are not blank, and their numbers in `data`."""
        # Files that were joined have a byte order mark wherever one of them began.
        lines = [line.removeprefix(codecs.BOM_UTF8) for line in self.data.splitlines()]
        numbers = [number for number, line in enumerate(lines) if line and not line.isspace()]
        return numbers, [lines[number] for number in numbers]

    def place(self, row: int) -> str:
        """Counts the lines before, which is worth its time only for an error."""
        number, left = self.filled()[0][row] + 1, self.offset
        with open_text(self.file) as stream:
            while left and (data := stream.text.read(min(left, BLOCK_BYTES))):
                number, left = number + data.count(b"\n"), left - len(data)
        return f"{self.file}, line {number}"


Parser = Callable[[Lines, Columns], Batch]


@dataclass(frozen=True)
class LineSpan:
    """The lines that start within a range of bytes. A file that is not plain UTF-8 is one span, with no `stop`."""

    file: StoredFile
    name: str
    parser: Parser
    start: int = 0
    stop: int | None = None

    @property
    def size(self) -> int:
        return (self.file.size if self.stop is None else self.stop) - self.start

    def blocks(self, columns: Columns) -> Iterator[Block]:
        with open_text(self.file) as stream:
            text, offset, counted = stream.text, self.start, self.start
            if offset and self.stop is not None:
                # The line that runs into this span belongs to an earlier one.
                text.seek(offset - 1)
                offset += len(text.readline(self.stop - offset + 1)) - 1
            while (wanted := self._next_read(offset)) > 0 and (data := text.read(wanted)):
                if not data.endswith(b"\n"):
                    data += text.readline()
                lines, reached = Lines(self.file, self.name, offset, data), stream.stored_position()
                yield Block(partial(self.parser, lines), len(data), reached - counted)
                offset, counted = offset + len(data), reached

    def _next_read(self, offset: int) -> int:
        return BLOCK_BYTES if self.stop is None else min(BLOCK_BYTES, self.stop - offset)


def parse_text_lines(lines: Lines, columns: Columns) -> Batch:
    _, texts = lines.filled()
    return text_batch(texts, [lines.name] * len(texts), lines.place, columns)


def text_batch(texts: list[bytes], names: list[str], place: Place, columns: Columns) -> Batch:
    """A text file's columns are its text and its path."""
    if not columns.keep:
        return Batch(Texts.of(texts), 0, [], place)
    decoded = (text.decode(errors="surrogateescape") for text in texts)
    records = [{"path": name, columns.text: text} for name, text in zip(names, decoded, strict=True)]
    return to_batch(records, columns, place)


def parse_json_lines(lines: Lines, columns: Columns) -> Batch:
    if not columns.keep and (texts := _parse_with_arrow(lines.data, columns.text)):
        return Batch(texts, 0, [], lines.place)
    records = [_parse_line(line, partial(lines.place, row)) for row, line in enumerate(lines.filled()[1])]
    return to_batch(records, columns, lines.place)


def _parse_with_arrow(data: bytes, column: str) -> Texts | None:
    """Fast, and without the GIL. It takes only the ordinary case, and Python's parser judges all else."""
    view = np.frombuffer(data, np.uint8)
    starts = view[np.append(0, np.flatnonzero(view[:-1] == ord("\n")) + 1)]
    objects = np.count_nonzero(starts == ord("{"))
    blank = np.count_nonzero((starts == ord("\n")) | (starts == ord("\r")))
    if objects + blank < len(starts) or not objects or len(data) > _LARGEST_ARROW_BLOCK:
        return None
    reading = pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    schema = pa.schema([(column, pa.string())])
    parsing = pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    try:
        array = pa.json.read_json(pa.BufferReader(data), reading, parsing).column(0)
    except pa.ArrowException:
        return None
    # PyArrow cannot tell a null from a missing key, and does not mind where lines end.
    return Texts.from_arrow(array) if len(array) == objects and not array.null_count else None


def _parse_line(line: bytes, place: Callable[[], str]) -> Any:
    try:
        record = json.loads(line.decode(errors="surrogateescape"))
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError) as error:
        problem = f"cannot be parsed: {error}"
    else:
        if isinstance(record, dict | str):
            return record
        problem = f"holds a {type(record).__name__}" if record is not None else "holds null"
    raise DataError(f"{place()} {problem}. JSON Lines has one whole object on each line: repair or remove this one.")
