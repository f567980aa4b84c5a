"""Resolves the columns of a TokenDataset into a gather program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from rowfeed import _core
from rowfeed._arrays import Array
from rowfeed._columns.choose import Columns, keyed
from rowfeed._columns.fields import Field
from rowfeed._columns.keys import Dense, Gathered, ObjectKey, Present, RowSources, Varying
from rowfeed._columns.program import Buffer, Draft, Homes, Program
from rowfeed._columns.resolve import BatchOptions
from rowfeed._columns.specs import Column, RowIndex, SourceIndex, Spec
from rowfeed._core import Marks, Shows
from rowfeed._parquet import types
from rowfeed._parquet.types import Dtype
from rowfeed._runtime.arguments import suggestion
from rowfeed._tokens.columns import IGNORED
from rowfeed._tokens.list_stream import ListStream
from rowfeed._tokens.packed_rows import PackedRows

_DEFAULT_COLUMNS = {"input_ids": Shows.INPUT_IDS, "labels": Shows.LABELS, "position_ids": Shows.POSITION_IDS}
_MAX_LENGTHS = ("max_length_q", "max_length_k")
# These follow from the positions.
_BOUNDARIES = ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k", *_MAX_LENGTHS)
_COLUMNS = (*_DEFAULT_COLUMNS, *_BOUNDARIES)
# For the rows that pad the tail.
_BLANKS = {Shows.INPUT_IDS: 0, Shows.LABELS: IGNORED, Shows.POSITION_IDS: 0, Shows.ROW_NUMBER: -1}
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


@dataclass(frozen=True)
class Boundaries(Varying):
    """Where each document starts in the flattened batch, and where the last one ends. Padding counts as one."""

    seq_len: int

    def batches(self, gathered: Gathered) -> Sequence[Any]:
        is_start = gathered.buffers[self.buffer].reshape(-1, self.seq_len) == 0
        is_start[~gathered.real_rows(), 1:] = False
        return [self._of_rows(is_start[start:stop]) for start, stop in pairwise(gathered.bounds)]

    def max_lengths(self, gathered: Gathered) -> list[Callable[[], Any]]:
        """Return each batch's longest document. Flash attention takes it as a Python int."""
        return [partial(int, np.diff(edges).max()) for edges in self.batches(gathered)]

    def _of_rows(self, is_start: Array) -> Array:
        if is_start.size > np.iinfo(self.dtype).max:
            raise ValueError(f"cu_seqlens of type {self.dtype} cannot count a batch of {is_start.size:,} tokens.")
        return np.append(np.flatnonzero(is_start), is_start.size).astype(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype} [documents + 1]"


@dataclass(frozen=True)
class _PackedCopy:
    tokens: Field
    labels: Field | None
    loss_masks: Sequence[Field]
    seq_len: int
    shifts: bool
    buffers: list[tuple[Shows, int]]

    def for_core(self, homes: Homes) -> _core.Copy:
        labels = homes.fields[self.labels] if self.labels else None
        masks = [homes.fields[each] for each in self.loss_masks]
        buffers = [(shows, homes.buffers[number]) for shows, number in self.buffers]
        return _core.copy_packed(homes.fields[self.tokens], labels, masks, self.seq_len, self.shifts, buffers)


def resolve_packed(rows: PackedRows, columns: Columns, options: BatchOptions) -> Program:
    tokens, labels, loss_masks = _fields(rows)
    copy = _PackedCopy(tokens, labels, loss_masks, rows.seq_len, rows.shift, [])
    draft = Draft([tokens, *filter(None, [labels]), *loss_masks], copies=[copy])
    draft.cast_advice = " For JAX, also switch on jax_enable_x64."

    def add_buffer(shows: Shows, dtype: Dtype) -> int:
        width = 1 if shows == Shows.ROW_NUMBER else rows.seq_len
        copy.buffers.append((shows, draft.add_buffer(Buffer(dtype, width, blank=_BLANKS[shows]))))
        return copy.buffers[-1][1]

    positions = None
    for key, choice in keyed(list(_DEFAULT_COLUMNS) if columns is None else columns):
        draft.begin(key)
        if isinstance(choice, SourceIndex):
            draft.add_key(key, RowSources(options.narrowed(_INT64)))
            continue
        if isinstance(choice, RowIndex):
            draft.add_key(key, Dense(add_buffer(Shows.ROW_NUMBER, options.narrowed(_INT64)), options.narrowed(_INT64)))
            continue
        name, dtype = _resolve(choice)
        if name in _DEFAULT_COLUMNS:
            buffer = add_buffer(_DEFAULT_COLUMNS[name], options.narrowed(dtype))
            draft.add_key(key, Dense(buffer, options.narrowed(dtype), (rows.seq_len,)))
            continue
        if options.as_table:
            raise ValueError(f"{key} has no value for each row, so it needs output='torch', 'numpy' or 'jax'.")
        positions = add_buffer(Shows.POSITION_IDS, _INT32) if positions is None else positions
        edges = Boundaries(positions, options.narrowed(dtype), padded=False, seq_len=rows.seq_len)
        draft.add_key(key, ObjectKey(edges.max_lengths, "int", is_by_row=False) if name in _MAX_LENGTHS else edges)
    if options.valid_key:
        draft.add_key("valid", Present())
    return Program(draft)


def _fields(rows: PackedRows) -> tuple[Field, Field | None, list[Field]]:
    """Return the tokens, the labels and the loss masks, as fields that have a row for each value."""
    if not isinstance(stream := rows.stream, ListStream):
        return Field(None, stream.dtype, is_flat=True), None, []

    def flat(column: Any) -> Field:
        dtype = types.stored_dtype(column.type.value_type)
        assert dtype is not None
        return Field(column, dtype, marks=Marks.LEVELS, inner=(None,), is_flat=True)

    columns = stream.columns
    return flat(columns.tokens), flat(columns.labels) if columns.labels else None, list(map(flat, columns.loss_masks))


def _resolve(choice: str | Spec) -> tuple[str, Dtype]:
    """Return which column a key shows, and as which type."""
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
    dtype = spec.dtype or (_INT32 if spec.name in _BOUNDARIES else _INT64)
    if spec.name in _BOUNDARIES and dtype not in (_INT32, _INT64):
        raise ValueError(f"cu_seqlens can be int32 or int64, not {dtype}.")
    return spec.name, dtype
