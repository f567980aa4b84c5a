"""The gather program of a TokenDataset."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from rowfeed._columns.choose import Columns, keyed
from rowfeed._columns.keys import Dense, Gathered, ObjectKey, Present, RowSources, Varying
from rowfeed._columns.program import Buffer, Draft, Fault, changed_value
from rowfeed._columns.resolve import BatchOptions
from rowfeed._columns.specs import Column, RowIndex, SourceIndex, Spec
from rowfeed._datasets.token_rows import PackedRows
from rowfeed._kernels import packing
from rowfeed._kernels.casts import COUNT, SOURCE, list_cast
from rowfeed._kernels.tables import Array
from rowfeed._parquet.types import Dtype
from rowfeed._runtime.arguments import suggestion
from rowfeed._runtime.turns import own_flag

_DEFAULT_COLUMNS = {"input_ids": packing.INPUT_IDS, "labels": packing.LABEL_IDS, "position_ids": packing.POSITION_IDS}
_MAX_LENGTHS = ("max_length_q", "max_length_k")
_BOUNDARIES = ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k", *_MAX_LENGTHS)
_COLUMNS = _DEFAULT_COLUMNS | dict.fromkeys(_BOUNDARIES, packing.START_BITS)
# For the rows that pad the tail.
_BLANKS = {packing.INPUT_IDS: 0, packing.LABEL_IDS: packing.IGNORED, packing.POSITION_IDS: 0, packing.ROW_INDEX: -1}
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


@dataclass(frozen=True)
class Boundaries(Varying):
    """Where each document starts in the flattened batch, and where the last one ends. Padding counts as one."""

    seq_len: int

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        bits = gathered.buffers[self.buffer].view(np.uint8).reshape(gathered.bounds[-1], -1)
        return [self._of_rows(bits[start:stop]) for start, stop in pairwise(gathered.bounds)]

    def max_lengths(self, gathered: Gathered) -> list[Callable[[], Any]]:
        """Return each batch's longest document. Flash attention takes it as a Python int."""
        return [partial(int, np.diff(edges).max()) for edges in self.batches(gathered)]

    def _of_rows(self, bits: Array) -> Array:
        is_start = np.unpackbits(bits, axis=1, count=self.seq_len, bitorder="little").view(bool)
        is_start[:, 0] = True
        if is_start.size > np.iinfo(self.dtype).max:
            raise ValueError(f"cu_seqlens of type {self.dtype} cannot count a batch of {is_start.size:,} tokens.")
        return np.append(np.flatnonzero(is_start), is_start.size).astype(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype} [documents + 1]"


class PackingProgram:
    def __init__(self, rows: PackedRows, columns: Columns, options: BatchOptions) -> None:
        # A row holds one token more, which is its last shifted label.
        count, self._shift = rows.seq_len + 1, int(rows.shift)
        tokens = count * rows.stream.dtype.itemsize
        self.strides = [tokens, tokens * rows.stream.has_labels, -(-count // 64) * 8, packing.HEADER_BYTES]
        self.draft, self.scratch_bytes = Draft(), packing.scratch_bytes(rows.seq_len)
        self._strides, self._ramp = np.array(self.strides), np.arange(rows.seq_len, dtype=np.int64)
        self.length_blocks: dict[int, int] = {}
        outputs = []
        for key, choice in keyed(list(_DEFAULT_COLUMNS) if columns is None else columns):
            if isinstance(choice, SourceIndex):
                self.draft.add_key(key, RowSources(_INT32 if options.only_32_bits else _INT64))
                continue
            kind, dtype = _resolve(choice)
            if options.only_32_bits and dtype.itemsize == 8:
                dtype = np.dtype(f"{dtype.kind}4")
            self.draft.begin(key)
            if kind == packing.START_BITS:
                if options.as_table:
                    raise ValueError(f"{key} has no value for each row, so it needs output='torch', 'numpy' or 'jax'.")
                buffer = self.draft.add_buffer(Buffer(_INT64, self.strides[packing.STARTS] // 8))
                edges = Boundaries(buffer, dtype, padded=False, seq_len=rows.seq_len)
                is_length = getattr(choice, "name", choice) in _MAX_LENGTHS
                self.draft.add_key(key, ObjectKey(edges.max_lengths, "int", is_by_row=False) if is_length else edges)
                outputs.append((kind, buffer, 0))
                continue
            # No kernel rounds to float16.
            written = np.dtype(np.float64) if dtype == np.float16 else dtype
            shape = () if kind == packing.ROW_INDEX else (rows.seq_len,)
            buffer = self.draft.add_buffer(Buffer(written, shape[0] if shape else 1, blank=_BLANKS[kind]))
            self.draft.add_key(key, Dense(buffer, dtype, shape))
            outputs.append((kind, buffer, 0 if written == _INT64 else list_cast("i8", written.str[1:]).address))
        if options.valid_key:
            self.draft.add_key("valid", Present())
        self._outputs = np.array(outputs, packing.OUTPUT)

    def run(self, segments: Array, buffers: Array, scratch: Array) -> Fault | None:
        tables = self._outputs, segments, buffers, self._strides, self._ramp
        output, row = packing.pack(*tables, self._shift, scratch.ctypes.data, own_flag())
        if output < 0:
            return None
        source, count = (scratch[at : at + 8].view(np.int64).item() for at in (SOURCE, COUNT))
        buffer = self.draft.buffers[output]
        place, problem = changed_value(np.frombuffer(ctypes.string_at(source, 8 * count), np.int64), buffer.dtype)
        problem = (
            f"the cast of {buffer.name[0]!r} {problem}. Choose a wider dtype; for JAX, also switch on jax_enable_x64."
        )
        return Fault(row, lambda *_: (buffer.name[0], problem, place))


def _resolve(choice: str | Spec) -> tuple[int, Dtype]:
    """Return which of the kernel's outputs a key shows, and as which type."""
    if isinstance(choice, RowIndex):
        return packing.ROW_INDEX, _INT64
    spec = Column(choice) if isinstance(choice, str) else choice
    if not isinstance(spec, Column) or spec.mask or spec.fill is not None or spec.shape is not None:
        raise ValueError(
            f"A TokenDataset takes names, Column(name, dtype=...), RowIndex() and SourceIndex(), not {choice!r}."
        )
    if spec.name not in _COLUMNS:
        listed = ", ".join(map(repr, _COLUMNS))
        raise ValueError(
            f"There is no column {spec.name!r}.{suggestion(spec.name, _COLUMNS)} The columns are {listed}."
        )
    kind = _COLUMNS[spec.name]
    dtype = spec.dtype or (_INT32 if kind == packing.START_BITS else _INT64)
    if kind == packing.START_BITS and dtype not in (_INT32, _INT64):
        raise ValueError(f"cu_seqlens can be int32 or int64, not {dtype}.")
    return kind, dtype
