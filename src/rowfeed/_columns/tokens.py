"""Tokenizes gathered text, for `Tokens`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rowfeed._columns.keys import Gathered
from rowfeed._columns.specs import Tokens
from rowfeed._columns.text_keys import joined
from rowfeed._kernels.gather import lay_out
from rowfeed._kernels.tables import Array
from rowfeed._parquet.types import Dtype
from rowfeed._text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Tokenizing:
    """Replaces two empty buffers with ids and their mask, laid out as those of a list column."""

    spec: Tokens
    tokenizer: Tokenizer
    dtype: Dtype
    # The numbers of buffers.
    text: int
    values: int
    marks: int | None

    def __call__(self, gathered: Gathered) -> None:
        spec, bounds, real = self.spec, gathered.bounds, gathered.real_rows()
        parts = [None, *map(pa.py_buffer, joined(gathered.buffers[self.text], gathered))]
        texts = pa.Array.from_buffers(pa.large_binary(), len(real), parts)
        ids, offsets = self.tokenizer.encode(texts, spec.eos, spec.special_tokens)

        # All of these are [rows].
        kept = np.minimum(np.diff(offsets), spec.length or spec.max_length or len(ids)) * real
        starts = self._lay_out(kept, real, bounds)
        sources = offsets[:-1] if spec.keep == "first" else offsets[1:] - kept
        targets = starts[:-1] if spec.side == "right" else starts[1:] - kept

        before, count = np.cumsum(kept) - kept, np.arange(kept.sum())
        places = count + np.repeat(targets - before, kept)
        gathered.buffers[self.values] = values = np.full(starts[-1], spec.value, self.dtype)
        values[places] = ids if len(ids) == len(count) else ids[count + np.repeat(sources - before, kept)]
        if spec.max_length:
            # A cut may have taken special tokens from one end. They replace as many ids of the text there.
            prefix, suffix = self.tokenizer.frame(spec.eos, spec.special_tokens)
            values[targets[real, None] + np.arange(len(prefix))] = prefix
            values[(targets + kept)[real, None] + np.arange(-len(suffix), 0)] = suffix
        gathered.starts[self.values] = starts
        if self.marks is not None:
            gathered.buffers[self.marks] = marks = np.zeros(starts[-1], bool)
            marks[places] = True
            gathered.starts[self.marks] = starts

    def _lay_out(self, lengths: Array, real: Array, bounds: list[int]) -> Array:
        """Return where each row starts in the buffers, and where the last one ends."""
        spec, starts = self.spec, np.zeros(len(lengths) + 1, np.int64)
        starts[1:] = lengths if spec.ragged else spec.length or np.where(real, lengths, 1)
        lay_out(np.array(bounds), not spec.ragged, spec.multiple_of or 1, spec.max_length or 0, starts)
        return starts
