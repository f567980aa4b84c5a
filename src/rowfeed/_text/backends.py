"""The libraries that are faster than the reference, behind one call. None of them is trusted: see `checked`."""

import importlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from rowfeed._arrays import edges_of
from rowfeed._text.texts import Encoded, Texts


class Backend(Protocol):
    # It is known to cut very long words, or runs of spaces, at places that change their ids.
    cuts_long_words: bool

    def encode(self, texts: Texts) -> Encoded:
        """Return the ids of valid UTF-8, with no special tokens put around them. Any thread may call it."""


class Gigatoken:
    cuts_long_words = False
    # The batch call needs `awkward`, whose import takes as long as encoding 50 MB. Few or tiny documents do without.
    _FEW_DOCUMENTS = 32
    _SMALL_MATRIX = 1 << 20

    def __init__(self, definition: str) -> None:
        self._library = importlib.import_module("gigatoken")
        self._tokenizer = self._library.Tokenizer.from_json(definition)

    def encode(self, texts: Texts) -> Encoded:
        if "awkward" not in sys.modules:
            if len(texts) * np.diff(texts.offsets).max() <= self._SMALL_MATRIX and len(texts) > 1:
                return self._as_matrix(texts)
            if len(texts) <= self._FEW_DOCUMENTS:
                rows = [self._as_matrix(texts.slice(row, row + 1)).ids for row in range(len(texts))]
                return Encoded(np.concatenate(rows), edges_of(list(map(len, rows))))
        awkward = importlib.import_module("awkward")
        content = awkward.contents.NumpyArray(texts.data, parameters={"__array__": "byte"})
        starts = awkward.index.Index64(texts.offsets)
        documents = awkward.contents.ListOffsetArray(starts, content, parameters={"__array__": "bytestring"})
        layout = self._tokenizer.encode_batch(awkward.Array(documents), parallel=False).layout
        layout = layout.to_ListOffsetArray64(True)
        return Encoded(layout.content.data[: layout.offsets[-1]], layout.offsets.data)

    def _as_matrix(self, texts: Texts) -> Encoded:
        source = self._library.BytesSource(texts.to_bytes())
        matrix, lengths = self._tokenizer.encode_batch_padded(source, 0, parallel=False)
        ids = matrix[0] if len(matrix) == 1 else matrix[np.arange(matrix.shape[1]) < lengths[:, None]]
        return Encoded(ids, edges_of(lengths))


class Fastokens:
    cuts_long_words = False

    def __init__(self, definition: str) -> None:
        self._tokenizer = importlib.import_module("fastokens").Tokenizer.from_json_str(definition)

    def encode(self, texts: Texts) -> Encoded:
        ids, offsets = self._tokenizer.encode_batch_flat(texts.to_strings(), add_special_tokens=False)
        return Encoded(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))


class Tokie:
    cuts_long_words = True
    # In a batch of few documents or few bytes, it shares a long document among its threads, and may cut it in
    # the middle of a word. So such a batch is filled up, with documents whose ids are dropped.
    _LONG_DOCUMENT = 1 << 13
    _LARGE_BATCH = 1 << 17

    def __init__(self, definition: str) -> None:
        library = importlib.import_module("tokie")
        with tempfile.TemporaryDirectory(prefix="rowfeed-") as folder:
            path = Path(folder, "tokenizer.json")
            path.write_bytes(definition.encode())
            self._tokenizer = library.Tokenizer.from_json(str(path))

    def encode(self, texts: Texts) -> Encoded:
        strings = texts.to_strings()
        if np.diff(texts.offsets).max() > self._LONG_DOCUMENT:
            strings += [*[""] * (os.cpu_count() or 1), " the" * ((self._LARGE_BATCH - len(texts.data)) // 4)]
        ids, lengths = self._tokenizer.encode_batch_flat(strings, add_special_tokens=False)
        return Encoded(ids, edges_of(lengths)).slice(0, len(texts))


# In the order in which they are tried. Each is made from the text of a tokenizer.json.
BACKENDS: dict[str, Callable[[str], Backend]] = {"gigatoken": Gigatoken, "tokie": Tokie, "fastokens": Fastokens}
