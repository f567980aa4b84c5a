"""Which tokenizer wrote some token files, as far as their jobs' manifests say."""

import posixpath
from collections.abc import Iterable
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

from rowfeed._errors import DataError, Error, printable
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.client import shown
from rowfeed._storage.files import Store, StoredFile
from rowfeed._tables.files.job_output import PART_NAME, read_manifest


class Vocabulary(NamedTuple):
    folder: str
    size: int
    digest: str | None  # older manifests have none
    tokenizer_name: str | None

    def differs_from(self, other: "Vocabulary") -> bool:
        return self.digest != other.digest if self.digest and other.digest else self.size != other.size

    def __str__(self) -> str:
        name = f"{self.tokenizer_name}, " if self.tokenizer_name else ""
        return printable(f"{shown(self.folder)} ({name}{self.size:,} tokens)")


def recorded_vocabularies(files: Iterable[StoredFile]) -> list[Vocabulary]:
    """Return one for each folder of these files that a tokenizing job wrote."""
    parts = (file for file in files if PART_NAME.fullmatch(posixpath.basename(file.path)))
    folders = dict.fromkeys((file.store, posixpath.dirname(file.path)) for file in parts)
    return [found for found in ordered_map(lambda place: _vocabulary_in(*place), folders) if found]


def require_one_tokenizer(vocabularies: Iterable[Vocabulary]) -> None:
    distinct = {(each.size, each.digest): each for each in vocabularies}
    for one, other in combinations(distinct.values(), 2):
        if one.differs_from(other):
            raise DataError(
                f"{one} and {other} were written with different tokenizers, so the same id may mean different text "
                "in them. Tokenize all sources with one tokenizer. If one only adds tokens to the other, read them "
                "with TokenDataset(..., check_tokenizer=False)."
            )


def _vocabulary_in(store: Store, folder: str) -> Vocabulary | None:
    manifest = None
    # Whoever may read only the files that they named is not stopped for the sake of this check.
    with suppress(OSError, Error):
        manifest = read_manifest(store, folder)
    if not manifest or not isinstance(size := manifest["settings"].get("vocab_size"), int):
        return None
    digest, name = (manifest["details"].get(key) for key in ("vocabulary", "tokenizer_name"))
    return Vocabulary(folder, size, str(digest) if digest else None, str(name) if name else None)
