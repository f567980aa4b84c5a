"""Writes the two output formats, which docs/reference/formats.md describes."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rowfeed._errors import DataError
from rowfeed._jobs.job import Create
from rowfeed._jobs.parquet_parts import ROW_GROUP_BYTES, write_parquet
from rowfeed._jobs.tokenize.spans import runs
from rowfeed._text.megatron import MAX_DOCUMENT_TOKENS, write_index
from rowfeed._text.texts import Offsets, batch_bounds

SUFFIXES = {"megatron": (".bin", ".idx"), "parquet": (".parquet",)}
IDS_COLUMN, LABELS_COLUMN = "input_ids", "labels"


class Tokenized(NamedTuple):
    ids: NDArray[Any]
    offsets: Offsets
    kept: Sequence[pa.Array]
    labels: NDArray[np.int32] | None = None
    failed: Sequence[tuple[int, str]] = ()  # the batch's documents that were left out, each with its error


def write_megatron(batches: Iterable[Tokenized], create: Create, dtype: np.dtype[Any]) -> None:
    """Write a `.bin` and its `.idx`. A part with no tokens gets neither, since Megatron cannot map an empty file."""
    tokens, lengths = None, []
    for ids, offsets, *_ in batches:
        lengths.append(np.diff(offsets))
        if len(ids):
            tokens = tokens or create(".bin")
            tokens.write(ids.astype(dtype.newbyteorder("<"), copy=False).data)
    if tokens:
        write_index(create(".idx"), np.concatenate(lengths), dtype)


def write_lists(batches: Iterable[Tokenized], create: Create, kept: pa.Schema, lists: Sequence[str]) -> None:
    # Parquet stores narrower integers in 32 bits as well, and many readers have no unsigned types.
    schema = pa.schema([*kept, *(pa.field(name, pa.list_(pa.int32())) for name in lists)])
    rows = (some for batch in batches for some in _record_batches(batch, schema))
    groups = runs(rows, lambda some: some.nbytes, lambda _: ROW_GROUP_BYTES // 2)
    write_parquet(create(".parquet"), schema, map(pa.Table.from_batches, groups), "snappy")


def _record_batches(batch: Tokenized, schema: pa.Schema) -> Iterable[pa.RecordBatch]:
    for start, stop in batch_bounds(batch.offsets, ROW_GROUP_BYTES // 8):
        offsets = batch.offsets[start : stop + 1] - batch.offsets[start]
        if offsets[-1] > MAX_DOCUMENT_TOKENS:
            raise DataError(f"A document has {offsets[-1]:,} tokens, more than a list can hold. Split it.")
        tokens = slice(batch.offsets[start], batch.offsets[stop])
        flat = [values[tokens] for values in (batch.ids, batch.labels) if values is not None]
        lists = [pa.ListArray.from_arrays(_as_int32(offsets), _as_int32(values)) for values in flat]
        yield pa.RecordBatch.from_arrays([*(array[start:stop] for array in batch.kept), *lists], schema=schema)


def _as_int32(values: NDArray[Any]) -> pa.Array:
    return pa.Array.from_buffers(pa.int32(), len(values), [None, pa.py_buffer(values.astype(np.int32))])
