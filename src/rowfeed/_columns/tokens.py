"""Tokenizes gathered text, for `Tokens`."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rowfeed._columns.keys import Gathered
from rowfeed._columns.specs import Tokens
from rowfeed._columns.text_keys import joined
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
        ids, offsets = self.tokenizer.encode(pa.Array.from_buffers(pa.large_binary(), len(real), parts), spec.eos)

        # All of these are [rows].
        kept = np.minimum(np.diff(offsets), spec.length or len(ids)) * real
        if spec.ragged:
            room = kept
        elif spec.length:
            room = np.full(len(kept), spec.length)
        else:
            room = np.repeat(np.maximum.reduceat(np.where(real, kept, 1), bounds[:-1]), np.diff(bounds))
        starts = np.concatenate([[0], np.cumsum(room)])
        sources = offsets[:-1] if spec.keep == "first" else offsets[1:] - kept
        targets = starts[:-1] if spec.side == "right" else starts[1:] - kept

        before, count = np.cumsum(kept) - kept, np.arange(kept.sum())
        places = count + np.repeat(targets - before, kept)
        gathered.buffers[self.values] = values = np.full(starts[-1], spec.value, self.dtype)
        values[places] = ids if len(ids) == len(count) else ids[count + np.repeat(sources - before, kept)]
        gathered.starts[self.values] = starts
        if self.marks is not None:
            gathered.buffers[self.marks] = marks = np.zeros(starts[-1], bool)
            marks[places] = True
            gathered.starts[self.marks] = starts
