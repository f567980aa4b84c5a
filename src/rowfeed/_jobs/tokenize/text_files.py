"""Reads text files that are one document each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from rowfeed._formats.text import open_text
from rowfeed._jobs.tokenize.lines import text_batch
from rowfeed._jobs.tokenize.spans import Columns, DocumentBlock
from rowfeed._storage.files import StoredFile


@dataclass(frozen=True)
class TextFiles:
    """A span of a few files, which make one block."""

    files: Sequence[StoredFile]
    names: list[str]
    encoding: str | None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def blocks(self, columns: Columns) -> Iterator[DocumentBlock]:
        texts = [_read(file, self.encoding) for file in self.files]
        yield DocumentBlock(partial(text_batch, texts, self.names, self._place), sum(map(len, texts)), self.size)

    def _place(self, row: int) -> str:
        return str(self.files[row])


def _read(file: StoredFile, encoding: str | None) -> bytes:
    with open_text(file, encoding) as stream:
        return stream.to_utf8(stream.data.read())
