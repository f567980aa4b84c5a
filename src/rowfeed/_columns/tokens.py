"""Tokenizes gathered text, for `Tokens`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rowfeed._arrays import NOTHING, Array
from rowfeed._columns.keys import Gathered
from rowfeed._columns.made_lists import MadeLists
from rowfeed._columns.program import Layout
from rowfeed._columns.row_work import RowStage
from rowfeed._columns.specs import Tokens
from rowfeed._columns.text_keys import joined
from rowfeed._text.texts import batch_bounds
from rowfeed._text.tokenizer import Tokenizer

# The text that one thread takes at a time. The fastest tokenizers need about 2 ms for it.
_PART_BYTES = 256 << 10


@dataclass(frozen=True)
class Tokenizing:
    """Makes a list of ids from each row's text."""

    spec: Tokens
    tokenizer: Tokenizer
    text: int  # the number of its buffer
    lists: MadeLists

    def __call__(self, gathered: Gathered, stage: RowStage) -> None:
        edges, data = joined(gathered.buffers[self.text][gathered.real_rows()], gathered)
        texts = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, [None, *map(pa.py_buffer, (edges, data))])
        parts = [texts[start:stop] for start, stop in batch_bounds(edges, _PART_BYTES)]
        encoded = stage.crew.map(lambda part: self._encode(parts[part]), len(parts))
        lengths = np.concatenate([NOTHING, *(lengths for _, lengths in encoded)])
        self.lists.fill(gathered, [ids for ids, _ in encoded], lengths)

    def _encode(self, texts: pa.Array) -> tuple[Array, Array]:
        """Return the ids of all texts, and how many each has."""
        ids, offsets = self.tokenizer.encode(texts, self.spec.eos, self.spec.special_tokens)
        if self.spec.max_length:
            ids = self._with_frame_inside_cut(ids, offsets, self.spec.max_length)
        return ids, np.diff(offsets)

    def _with_frame_inside_cut(self, ids: Array, offsets: Array, most: int) -> Array:
        """Return the ids, with the special tokens that a cut to `most` would lose written over the text beside it."""
        prefix, suffix = self.tokenizer.frame(self.spec.eos, self.spec.special_tokens)
        is_long, ids = np.diff(offsets) > most, ids.copy()
        if self.spec.keep == "first":
            ids[offsets[:-1][is_long, None] + np.arange(most - len(suffix), most)] = suffix
        else:
            ids[offsets[1:][is_long, None] + np.arange(-most, len(prefix) - most)] = prefix
        return ids


def ragged_layout(spec: Tokens) -> Layout:
    return Layout(max_length=spec.length or spec.max_length or 0, keeps_last=spec.keep == "last")
