"""Lists that work on rows has made, which the gather then pads and cuts as it does a list column."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rowfeed import _core
from rowfeed._arrays import Array, edges_of, int64s
from rowfeed._columns.keys import Gathered
from rowfeed._columns.program import Buffer, Draft
from rowfeed._parquet.direct import core_type

_BOOL = np.dtype(bool)


@dataclass(frozen=True)
class MadeLists:
    """Stands for two buffers, of values and of their mask, which are empty until `fill` replaces them."""

    laid_out: Buffer  # as the values are to be
    # The numbers of the buffers.
    values: int
    marks: int | None

    @classmethod
    def add_to(cls, draft: Draft, laid_out: Buffer, masked: bool) -> "MadeLists":
        values = draft.add_buffer(Buffer(laid_out.dtype, 0))
        return cls(laid_out, values, draft.add_buffer(Buffer(_BOOL, 0)) if masked else None)

    def fill(self, gathered: Gathered, pieces: Sequence[Array], lengths: Array) -> None:
        """Give each row that is not padding its list. The pieces have all lists back to back."""
        dtype = pieces[0].dtype if pieces else self.laid_out.dtype
        gather = _core.Gather(
            self._recipe(dtype),
            [[(_list_window(pieces, lengths, dtype.itemsize), np.arange(len(lengths), dtype=np.int32))]],
            gathered.bounds,
            np.flatnonzero(gathered.real_rows()),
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

    def _recipe(self, dtype: np.dtype[np.generic]) -> _core.Recipe:
        buffers = [self.laid_out] if self.marks is None else [self.laid_out, Buffer(_BOOL, laid_out_as=0)]
        field = _core.Field(0, 0, 0, 1, core_type(dtype), True, False, False)
        copy = _core.copy_list(0, None if self.marks is None else 1, field, _core.Missing(0, False, False), False)
        return _core.Recipe([each.for_core() for each in buffers], [_core.Program([copy])])


def _list_window(pieces: Sequence[Array], lengths: Array, width: int) -> _core.Window:
    """Return a window with one list for each row."""
    rows = len(lengths)
    spans = np.column_stack([edges_of(lengths)[:-1] * width + rows * _core.SPAN_BYTES, lengths, np.full(rows, -1)])
    return _core.Window(np.concatenate([each.view(np.uint8) for each in (spans.ravel(), *pieces)]), [0, 0], rows)
