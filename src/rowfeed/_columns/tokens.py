"""Tokenizes gathered text, for `Tokens`."""

import sys
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rowfeed import _core
from rowfeed._arrays import Array, int64s
from rowfeed._columns.keys import Gathered
from rowfeed._columns.program import Buffer, Layout
from rowfeed._columns.specs import Tokens
from rowfeed._columns.text_keys import joined
from rowfeed._parquet.direct import core_type
from rowfeed._text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Tokenizing:
    """Replaces two empty buffers with ids and their mask, which the gather pads and cuts as it does a list column."""

    spec: Tokens
    tokenizer: Tokenizer
    padded: Buffer  # as the ids are to be laid out
    # The numbers of buffers.
    text: int
    values: int
    marks: int | None

    def __call__(self, gathered: Gathered) -> None:
        spec, real = self.spec, np.flatnonzero(gathered.real_rows())
        parts = [None, *map(pa.py_buffer, joined(gathered.buffers[self.text][real], gathered))]
        ids, offsets = self.tokenizer.encode(
            pa.Array.from_buffers(pa.large_binary(), len(real), parts), spec.eos, spec.special_tokens
        )
        if spec.max_length:
            ids = self._with_frame_inside_cut(ids, offsets, spec.max_length)
        gather = _core.Gather(
            self._recipe(ids.dtype),
            [[(_list_window(ids, offsets), np.arange(len(real), dtype=np.int32))]],
            gathered.bounds,
            real,
            gathered.pool,
            sys.maxsize,
            [],
        )
        gather.run()
        gathered.charge(gather.size)
        for number, (data, starts) in zip((self.values, self.marks), gather.take_buffers(), strict=False):
            assert number is not None
            assert starts is not None
            gathered.buffers[number] = np.frombuffer(data, gathered.buffers[number].dtype)
            gathered.starts[number] = int64s(starts)

    def _with_frame_inside_cut(self, ids: Array, offsets: Array, most: int) -> Array:
        """A cut takes special tokens from one end. They replace as many ids of the text there."""
        prefix, suffix = self.tokenizer.frame(self.spec.eos, self.spec.special_tokens)
        is_long, ids = np.diff(offsets) > most, ids.copy()
        if self.spec.keep == "first":
            ids[offsets[:-1][is_long, None] + np.arange(most - len(suffix), most)] = suffix
        else:
            ids[offsets[1:][is_long, None] + np.arange(-most, len(prefix) - most)] = prefix
        return ids

    def _recipe(self, dtype: np.dtype[np.generic]) -> _core.Recipe:
        buffers = [self.padded] if self.marks is None else [self.padded, Buffer(np.dtype(bool), laid_out_as=0)]
        field = _core.Field(0, 0, 0, 1, core_type(dtype), True, False, False)
        copy = _core.copy_list(0, None if self.marks is None else 1, field, _core.Missing(0, False, False), False)
        return _core.Recipe([each.for_core() for each in buffers], [_core.Program([copy])])


def ragged_layout(spec: Tokens) -> Layout:
    return Layout(max_length=spec.length or spec.max_length or 0, keeps_last=spec.keep == "last")


def _list_window(values: Array, offsets: Array) -> _core.Window:
    """Return a window with one list for each row."""
    rows = len(offsets) - 1
    starts = offsets[:-1].astype(np.int64) * values.itemsize + rows * _core.SPAN_BYTES
    spans = np.column_stack([starts, np.diff(offsets), np.full(rows, -1)])
    return _core.Window(np.concatenate([spans.ravel().view(np.uint8), values.view(np.uint8)]), [0, 0], rows)
