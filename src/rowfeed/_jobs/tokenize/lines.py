"""Reads files that have a document on each line: JSON Lines, or plain text."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from rowfeed._formats.blocks import TextBlock, read_lines
from rowfeed._formats.json_lines import numbered_records, parse_records, place_of_record
from rowfeed._jobs.tokenize.records import Place, to_batch
from rowfeed._jobs.tokenize.spans import BLOCK_BYTES, Batch, Columns, DocumentBlock
from rowfeed._storage.files import StoredFile
from rowfeed._text.texts import Texts


@dataclass(frozen=True)
class LineSpan:
    """The lines that start within a range of bytes. A file that cannot be split is one span, with no `stop`."""

    file: StoredFile
    name: str
    is_json: bool
    encoding: str | None
    start: int = 0
    stop: int | None = None

    @property
    def size(self) -> int:
        return (self.file.size if self.stop is None else self.stop) - self.start

    def blocks(self, columns: Columns) -> Iterator[DocumentBlock]:
        parse = _json_batch if self.is_json else partial(_line_batch, self.name)
        for lines in read_lines(self.file, self.encoding, BLOCK_BYTES, self.start, self.stop, limited=self.is_json):
            yield DocumentBlock(partial(parse, lines.text), lines.raw_bytes, lines.stored_bytes)


def text_batch(texts: list[bytes], names: list[str], place: Place, columns: Columns) -> Batch:
    """Return documents of text files, whose columns are the text and the path."""
    if not columns.keep:
        return Batch(Texts.of(texts), 0, [], place)
    decoded = (text.decode(errors="surrogateescape") for text in texts)
    records = [{"path": name, columns.text: text} for name, text in zip(names, decoded, strict=True)]
    return to_batch(records, columns, place)


def _line_batch(name: str, block: TextBlock, columns: Columns) -> Batch:
    texts = [line for _, line in block.filled_lines()]
    return text_batch(texts, [name] * len(texts), partial(_place_of_line, block), columns)


def _place_of_line(block: TextBlock, row: int) -> str:
    index, _ = next(islice(block.filled_lines(), row, None))
    return block.place_of_line(index)


def _json_batch(block: TextBlock, columns: Columns) -> Batch:
    if not columns.skips:
        return to_batch(parse_records(block, columns.text), columns, partial(place_of_record, block))
    numbered = list(numbered_records(block, columns.text))
    # Many records may need their place, and to count the lines before a span would read the file again for each.
    origin = f" after byte {block.origin:,}" if block.origin else ""

    def place(row: int) -> str:
        return f"{block.file}, line {block.line + numbered[row][0]}{origin}"

    return to_batch([record for _, record in numbered], columns, place)
