"""A `TokenDataset` together with its chosen columns, as a source for the engine.

Each token is a row, and a sample is the ranges of tokens that are packed together.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from rowfeed import _core
from rowfeed._arrays import Array, edges_of
from rowfeed._columns.choose import Columns
from rowfeed._columns.fields import Block, Field
from rowfeed._columns.packing import resolve_packed
from rowfeed._columns.program import Buffer
from rowfeed._columns.resolve import BatchOptions
from rowfeed._engine.ranges import Contents, FailedSamples, RowRange, Samples, contents_of_samples
from rowfeed._engine.source import Fallback
from rowfeed._errors import DataError
from rowfeed._parquet import codecs
from rowfeed._parquet.fallback import Allowance
from rowfeed._parquet.footer import CHUNK
from rowfeed._runtime.caching import cached_property
from rowfeed._runtime.parallel import ordered_map
from rowfeed._storage.files import StoredFile
from rowfeed._tokens.list_stream import ListStream, ValueReader
from rowfeed._tokens.megatron_stream import MegatronStream
from rowfeed._tokens.packed_rows import PackedRows

# The marks of a value that is present: one that begins its list, and one that goes on with it.
_FIRST_TOKEN = 3
_LATER_TOKEN = (1 << _core.DEFINITION_BITS) | _FIRST_TOKEN
# For its order, and for a few ranges.
_SAMPLE_BYTES = 96


class TokenSource:
    has_ranges, heap_row_bytes = True, 0.0

    def __init__(self, rows: PackedRows, columns: Columns, options: BatchOptions) -> None:
        self._rows, self._stream, stream = rows, rows.stream, rows.stream
        self.program, self.group_rows = resolve_packed(rows, columns, options), rows.group_rows
        self.is_local, self.stored_rows = all(file.store.is_local for file in stream.files), stream.unit_slots
        self.leaves = stream.leaves if isinstance(stream, ListStream) else None
        self.window_row_bytes = _SAMPLE_BYTES + (rows.seq_len + 1.0) * sum(self.program.strides)
        lists = 2 if stream.has_labels else 1
        self.nominal_size = 32 + rows.seq_len * lists * stream.dtype.itemsize * 9 // 8, lists

    @cached_property
    def table(self) -> _core.Table:
        blocks, edges = [block.for_core() for block in self.program.blocks], edges_of(self.stored_rows)
        if self.leaves:
            return self.leaves.for_core(blocks, edges, is_flat=True)
        chunks, is_direct, schemas = (np.zeros(len(self.stored_rows), dtype) for dtype in (CHUNK, bool, np.int64))
        return _core.Table(blocks, [[None]], chunks, is_direct, schemas, edges, True, True, codecs.for_core(), {})

    @property
    def description(self) -> Any:
        fields = [field.description for field in self.program.fields]
        return {**self._rows.identity, **self._stream.description, "fields": fields}

    def contents(self, planned: list[RowRange]) -> Contents:
        failures = list[FailedSamples]()

        def samples_of(piece: RowRange) -> Samples:
            numbers = piece.numbers() + self._rows.group_starts[piece.group]
            try:
                return Samples(*self._rows.ranges_of(numbers), numbers)
            except (DataError, OSError) as error:
                failures.append(FailedSamples(piece.slot, piece.slot + len(numbers), error))
                return Samples(np.arange(len(numbers) + 1), np.zeros((len(numbers), 3), np.int64), numbers)

        # Each piece may have to ask a server for the lengths of its documents.
        pieces = list(map(samples_of, planned) if self.is_local else ordered_map(samples_of, planned))
        contents = contents_of_samples(pieces, self._rows.slot_starts)
        contents.failures += failures
        return contents

    def file_of(self, group: int) -> StoredFile:
        return self.leaves.index.file_of(group) if self.leaves else self._stream.files[group]

    def fallback(self, allowance: Allowance) -> Fallback:
        if isinstance(self._stream, ListStream):
            return _ListFallback(ValueReader(self._stream, allowance))
        assert isinstance(self._stream, MegatronStream)
        return _MegatronFallback(self._stream)

    def error(self, group: int, row: int, column: str, problem: str) -> DataError:
        return DataError(f"{self._stream.name(group)}, {column!r}: {problem}")

    def explain(self, fault: _core.Fault, buffer: Buffer, group: int, row: int) -> DataError:
        if fault.kind == _core.FaultKind.BAD_TOKENS and isinstance(self._stream, ListStream):
            return self._stream.first_fault(group)
        return self.error(group, row, buffer.name[0], self.program.explain(fault, buffer))


class _ListFallback:
    def __init__(self, reader: ValueReader) -> None:
        self._reader, self.keep_only = reader, reader.keep_only

    def read(self, rows: RowRange, block: Block, field: Field, arena: _core.Arena, offset: int) -> tuple[Array, Array]:
        assert field.column
        values, starts = self._reader.read(rows.group, field.column, rows.runs)
        marks = np.full(len(values), _LATER_TOKEN, np.uint8)
        marks[starts] = _FIRST_TOKEN
        return values.astype(field.dtype, copy=False), marks


class _MegatronFallback:
    def __init__(self, stream: MegatronStream) -> None:
        self._stream = stream

    def read(self, rows: RowRange, block: Block, field: Field, arena: _core.Arena, offset: int) -> tuple[Array, Array]:
        return self._stream.read(rows.group, rows.runs).astype(field.dtype, copy=False), np.empty(0, np.uint8)

    def keep_only(self, groups: Collection[int]) -> None:
        """No file stays open between reads."""
