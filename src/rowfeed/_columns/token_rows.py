"""A TokenDataset together with its chosen columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowfeed._columns.choose import Columns, keyed
from rowfeed._columns.keys import Dense, Gathered, Key, Valid
from rowfeed._columns.program import Draft, segment_table
from rowfeed._columns.resolve import Wishes
from rowfeed._columns.specs import Column, RowIndex, Spec
from rowfeed._datasets.tokens import TokenDataset
from rowfeed._errors import DataError
from rowfeed._kernels import packing
from rowfeed._kernels.tables import Array, address_of
from rowfeed._kernels.vectors import LANES
from rowfeed._parquet.types import Dtype
from rowfeed._runtime.arguments import suggestion
from rowfeed._runtime.buffers import BufferPool
from rowfeed._runtime.tally import Tally
from rowfeed._runtime.turns import own_flag
from rowfeed._windows.token_fill import TokenFiller, window_strides
from rowfeed._windows.window import Segment
from rowfeed._windows.workspaces import Workspaces

_COLUMNS = {"input_ids": packing.INPUT_IDS, "labels": packing.LABEL_IDS, "position_ids": packing.POSITION_IDS}
# For the rows that pad the tail.
_BLANKS = {packing.INPUT_IDS: 0, packing.LABEL_IDS: packing.IGNORED, packing.POSITION_IDS: 0, packing.ROW_INDEX: -1}
_INT64 = np.dtype(np.int64)


class TokenRows:
    def __init__(self, dataset: TokenDataset, columns: Columns, wishes: Wishes) -> None:
        self.dataset, self.identity = dataset, dataset._identity
        self.group_rows = np.diff(dataset._group_starts)
        self._strides = np.array(window_strides(dataset), np.int64)
        self.window_row_bytes = 4.0 + int(self._strides.sum())
        # The default window follows from this, and so does the order: changing it needs a new state version.
        lists = 1 + dataset._stream.has_labels
        self.nominal_size = 32 + dataset.seq_len * lists * dataset._stream.dtype.itemsize * 9 // 8, lists
        self._ramp = np.arange(dataset.seq_len, dtype=np.int64)

        # Each key has a buffer of its own, so that changing one in place leaves the others alone.
        self._buffers: list[tuple[str, int, Dtype]] = []
        draft = Draft()
        for key, choice in keyed(list(_COLUMNS) if columns is None else columns):
            output, dtype = _resolve(choice)
            if wishes.only_32_bits and dtype.itemsize == 8:
                dtype = np.dtype(f"{dtype.kind}4")
            draft.add_key(key, Dense(len(self._buffers), dtype, self._shape(output)))
            self._buffers.append((key, output, dtype))
        if wishes.valid_key:
            draft.add_key("valid", Valid())
        self.keys: dict[str, Key] = draft.keys

    def filler(self, workspaces: Workspaces, tally: Tally) -> TokenFiller:
        return TokenFiller(self.dataset, workspaces, tally)

    def gather(
        self, segments: Sequence[Segment], bounds: list[int], pool: BufferPool
    ) -> tuple[list[Sequence[Any]], int]:
        packed = self._pack(segments, bounds[-1], pool)
        gathered, unused = Gathered(segments, bounds, [], []), dict(packed)
        for key, output, dtype in self._buffers:
            if dtype == _INT64 and output in unused:
                gathered.buffers.append(unused.pop(output))
            else:
                copy, _ = pool.lend(packed[output].size * dtype.itemsize, dtype)
                self._check_cast(key, packed[output], dtype, segments)
                copy[:] = packed[output].reshape(-1)
                gathered.buffers.append(copy)
        size = sum(values.nbytes for values in (*gathered.buffers, *unused.values()))
        return [key.batches(gathered) for key in self.keys.values()], size

    def _shape(self, output: int) -> tuple[int, ...]:
        return () if output == packing.ROW_INDEX else (self.dataset.seq_len,)

    def _pack(self, segments: Sequence[Segment], rows: int, pool: BufferPool) -> dict[int, Array]:
        """The outputs that some key needs, as int64 with one row for each row."""
        table = segment_table(segments)
        seq_len, packed, addresses = self.dataset.seq_len, dict[int, Array](), np.zeros(len(_BLANKS), np.int64)
        for output in {output for _, output, _ in self._buffers}:
            width = 1 if output == packing.ROW_INDEX else seq_len
            values, addresses[output] = pool.lend(rows * width * 8, _INT64)
            packed[output] = values.reshape(rows, width)
        scratch = np.empty(2 * (seq_len + LANES), np.int64)
        shift = int(self.dataset._shift)
        packing.pack(
            table, self._strides, addresses, seq_len, shift, address_of(self._ramp), address_of(scratch), own_flag()
        )
        row = 0
        for window, start, stop in segments:
            if window is None:
                for output, values in packed.items():
                    values[row : row + stop - start] = _BLANKS[output]
            row += stop - start
        return packed

    def _check_cast(self, key: str, values: Array, dtype: Dtype, segments: Sequence[Segment]) -> None:
        if dtype.kind == "f" or dtype == _INT64 or not values.size:
            return
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if low <= int(values.min()) and int(values.max()) <= high:
            return
        row, place = np.argwhere((values < low) | (values > high))[0]
        raise DataError(
            f"{self._origin(segments, row, place)}: the cast of {key!r} to {dtype} would change the value "
            f"{values[row, place]}. Choose a wider dtype; for JAX, also switch on jax_enable_x64."
        )

    def _origin(self, segments: Sequence[Segment], row: int, place: int) -> str:
        """Where a token of a gathered row came from."""
        for window, start, stop in segments:
            if window and row < stop - start:
                group, row_in_group = window.origin(int(window.order[start + row]))
                token = (self.dataset._group_starts[group] + row_in_group) * self.dataset.seq_len + place
                return self.dataset._stream.name(int(np.searchsorted(self.dataset._unit_starts, token, "right")) - 1)
            if (row := row - (stop - start)) < 0:
                break
        return "A row of padding"


def _resolve(choice: str | Spec) -> tuple[int, Dtype]:
    """The kernel's output that a key shows, and as which type."""
    if isinstance(choice, RowIndex):
        return packing.ROW_INDEX, _INT64
    spec = Column(choice) if isinstance(choice, str) else choice
    if not isinstance(spec, Column) or spec.mask or spec.fill is not None or spec.shape is not None:
        raise ValueError(f"A TokenDataset takes names, Column(name, dtype=...) and RowIndex(), not {choice!r}.")
    if spec.name not in _COLUMNS:
        listed = ", ".join(map(repr, _COLUMNS))
        raise ValueError(
            f"There is no column {spec.name!r}.{suggestion(spec.name, _COLUMNS)} The columns are {listed}."
        )
    return _COLUMNS[spec.name], spec.dtype or _INT64
