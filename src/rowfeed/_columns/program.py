"""A gather program: the buffers of a batch, and the steps that fill them from a window's fields."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rowfeed._columns.keys import BadText, Gathered, Key
from rowfeed._datasets.table import FileTable
from rowfeed._errors import DataError
from rowfeed._kernels import gather as kernels
from rowfeed._kernels.casts import list_cast, scalar_cast
from rowfeed._kernels.tables import SPAN_BYTES, Array, address_of
from rowfeed._parquet.types import Dtype
from rowfeed._runtime.buffers import BufferPool
from rowfeed._runtime.turns import end_turn, own_flag
from rowfeed._windows.fields import SCALAR, Field, lay_out
from rowfeed._windows.window import Segment

_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True)
class Buffer:
    dtype: Dtype
    row_width: int = 0
    # Where rows vary in width: the field whose lengths decide, and whether each batch is padded.
    varies_with: tuple[Field, bool] | None = None
    blank: Any = 0  # for the rows that pad the tail


@dataclass(frozen=True)
class Step:
    """One step for one field, or with STANDARDIZE and ONES for none. The rest is `kernels.STEP`."""

    kind: int
    field: Field | None
    buffer: int
    column: int = 0
    count: int = 1
    bits: int = 0
    of_presence: bool = False  # copy a scalar's presence, not its value
    dense: bool = False
    no_nulls: bool = False
    pad_left: bool = False
    keep_last: bool = False


@dataclass
class Draft:
    """A program while its specs are resolved."""

    fields: list[Field] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    keys: dict[str, Key] = field(default_factory=dict)
    constants: list[Array] = field(default_factory=list)  # that steps point at
    afterwards: list[Callable[[Gathered], None]] = field(default_factory=list)  # what no kernel can do
    cast_advice: str = ""

    def add_buffer(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def add_key(self, name: str, key: Key) -> None:
        if name in self.keys:
            raise ValueError(f"Two columns would both be batch[{name!r}]. Give one of them another key, in a dict.")
        self.keys[name] = key


class Program:
    def __init__(self, draft: Draft, table: FileTable) -> None:
        self.keys, self._draft, self._index = draft.keys, draft, table.index
        self.blocks = lay_out(draft.fields, table)
        self._homes = {field: (block, place) for block in self.blocks for place, field in enumerate(block.fields)}
        self._steps, self._fields_of_step = self._compile()
        self._row_bytes = [buffer.row_width * buffer.dtype.itemsize for buffer in draft.buffers]
        self._stages, self._scratch_bytes = list[int](), kernels.MOVES_BYTES
        for buffer, size in zip(draft.buffers, self._row_bytes, strict=True):
            self._stages.append(self._scratch_bytes)
            size = kernels.STAGED_ROW_BYTES if buffer.varies_with else size
            self._scratch_bytes += kernels.BLOCK_ROWS * size if size <= kernels.STAGED_ROW_BYTES else 0
        # A field's number stands for it while gathering, since it is cheaper to hash.
        self._layouts = [
            buffer.varies_with and (self._homes[buffer.varies_with[0]][0].number, buffer.varies_with[1])
            for buffer in draft.buffers
        ]

    def _compile(self) -> tuple[Array, list[list[Field]]]:
        """The table of steps, in which neighbours in both the band and the buffer are one step."""
        table = np.zeros(len(self._draft.steps), kernels.STEP)
        fields: list[list[Field]] = []
        for step in self._draft.steps:
            row = table[len(fields)]
            self._describe(row, step)
            last = table[len(fields) - 1]
            same = ("kind", "block", "buffer", "cast", "bits", "no_nulls")
            if (
                fields
                and step.kind in (kernels.SCALARS, kernels.SCALAR_NULLS, kernels.ONES)
                and all(row[name] == last[name] for name in same)
                and row["column"] == last["column"] + last["count"]
                and row["offset"] == last["offset"] + last["count"] * last["source_width"]
            ):
                last["count"] += row["count"]
            else:
                fields.append([])
            fields[-1] += [step.field] if step.field else []
        return table[: len(fields)], fields

    def _describe(self, row: Any, step: Step) -> None:
        dtype = self._draft.buffers[step.buffer].dtype
        for name in ("kind", "buffer", "column", "count", "bits", "dense", "no_nulls", "pad_left", "keep_last"):
            row[name] = getattr(step, name)
        row["width"], row["block"], row["stride"] = dtype.itemsize, 0, 1
        row["offset"] = row["source_width"] = row["cast"] = 0
        if step.field is None:
            return
        block, place = self._homes[step.field]
        source = _BYTE if step.field.dtype is None else step.field.dtype
        row["block"], row["stride"] = block.number, block.stride
        if step.of_presence or step.kind == kernels.SCALAR_NULLS:
            row["block"], row["stride"], source = block.number + 1, block.presence_stride, np.dtype(bool)
        row["source_width"], row["offset"] = source.itemsize, place * source.itemsize
        if step.kind in (kernels.SCALARS, kernels.LIST):
            row["cast"] = (scalar_cast if step.kind == kernels.SCALARS else list_cast)(
                source.str[1:], dtype.str[1:]
            ).address

    def gather(
        self, segments: Sequence[Segment], bounds: list[int], pool: BufferPool
    ) -> tuple[list[Sequence[Any]], int]:
        """Each key's values in the batches that `bounds` cut from these rows, and the bytes they take."""
        table = segment_table(segments)
        layouts = {layout: _lay_out(table, bounds, *layout) for layout in set(self._layouts) if layout}
        gathered = Gathered(segments, bounds, [], [layout and layouts[layout] for layout in self._layouts])
        places: list[int] = []
        for buffer, starts, row_bytes, stage in zip(
            self._draft.buffers, gathered.starts, self._row_bytes, self._stages, strict=True
        ):
            size = bounds[-1] * row_bytes if starts is None else int(starts[-1]) * buffer.dtype.itemsize
            values, start = pool.lend(size, buffer.dtype)
            gathered.buffers.append(values)
            places += start, values.itemsize, row_bytes, 0 if starts is None else address_of(starts), stage
        scratch, buffers = np.empty(self._scratch_bytes, np.uint8), _table(places, kernels.BUFFER)
        fault, step, row = kernels.gather(self._steps, table, buffers, address_of(scratch), own_flag())
        if fault:
            raise self._explain(fault, step, segments, row)
        if any(segment.window is None for segment in segments):
            self._blank_padding(gathered)
        for finish in self._draft.afterwards:
            end_turn()
            finish(gathered)
        try:
            values_by_key = [key.batches(gathered) for key in self.keys.values()]
        except BadText as error:
            varies_with = self._draft.buffers[error.args[0]].varies_with
            assert varies_with
            raise self._error(segments, error.args[1], varies_with[0], "the string is not valid UTF-8.") from None
        return values_by_key, sum([values.nbytes for values in gathered.buffers] + gathered.arrow_sizes)

    def _blank_padding(self, gathered: Gathered) -> None:
        row = 0
        for window, start, stop in gathered.segments:
            first, row = row, row + stop - start
            for buffer, values, starts in zip(self._draft.buffers, gathered.buffers, gathered.starts, strict=True):
                if window is None:
                    low, high = (
                        (first * buffer.row_width, row * buffer.row_width) if starts is None else starts[[first, row]]
                    )
                    values[low:high].reshape(row - first, -1)[:] = buffer.blank if high > low else 0

    def _explain(self, fault: int, number: int, segments: Sequence[Segment], row: int) -> DataError:
        """Look at the row where a step stopped, to name the column and the value."""
        step, fields = self._steps[number], self._fields_of_step[number]
        segment, slot = _locate(segments, row)
        assert segment.window
        arena, dtype = segment.window.arena.bytes, self._draft.buffers[step["buffer"]].dtype
        at = segment.window.blocks[step["block"]] + slot * step["stride"] + step["offset"]
        count, is_scalar = step["count"], fields[0].form == SCALAR
        if not is_scalar:
            at, count, _ = arena[at : at + SPAN_BYTES].view(np.int64).tolist()
        if fault == kernels.WRONG_LENGTH:
            problem = f"the list has {count} values, not {step['count']}. For lists that vary, use Ragged or Padded."
            return self._error(segments, row, fields[0], problem)
        if fault == kernels.NULL_VALUE:
            field = fields[int(np.argmin(arena[at : at + count])) if is_scalar else 0]
            problem = (
                f"it holds a null, which {dtype} cannot. Give the column fill= or mask=, or the Loader nulls='mask'."
            )
            return self._error(segments, row, field, problem)
        values = arena[at : at + count * fields[0].width].view(fields[0].dtype or _BYTE).tolist()
        place = next(place for place, value in enumerate(values) if not holds(dtype, value))
        problem = f"the cast to {dtype} would change the value {values[place]}. Choose a wider dtype."
        return self._error(segments, row, fields[place if is_scalar else 0], problem + self._draft.cast_advice)

    def _error(self, segments: Sequence[Segment], row: int, field: Field, problem: str) -> DataError:
        segment, slot = _locate(segments, row)
        assert segment.window
        group, row_in_group = segment.window.origin(slot)
        return self._index.error(group, field.name, problem, row_in_group)


def holds(dtype: Dtype, value: float) -> bool:
    """Whether the type has exactly this value."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return value != value or float(dtype.type(value)) == value
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and int(value) == value


def segment_table(segments: Sequence[Segment]) -> Array:
    """The segments as kernels take them. Raises the error of any row in them that could not be read."""
    for segment in segments:
        _raise_failure(segment)
    return _table([number for segment in segments for number in _segment_row(segment)], kernels.SEGMENT)


def _table(numbers: list[int], record: Dtype) -> Array:
    return np.frombuffer(array("q", numbers), record)


def _lay_out(segments: Array, bounds: list[int], block: int, padded: bool) -> Array:
    starts = np.empty(bounds[-1] + 1, np.int64)
    kernels.lay_out(segments, block, np.array(bounds), padded, starts)
    return starts


def _segment_row(segment: Segment) -> tuple[int, int, int, int]:
    if segment.window is None:
        return 0, 0, 0, segment.stop - segment.start
    arena, blocks, order = segment.window.addresses
    return arena, blocks, order + 4 * segment.start, segment.stop - segment.start


def _raise_failure(segment: Segment) -> None:
    if segment.window and segment.window.failures:
        slots = segment.window.order[segment.start : segment.stop]
        for stretch, error in sorted(segment.window.failures, key=lambda failure: (failure[0].slot, str(failure[1]))):
            if np.any((slots >= stretch.slot) & (slots < stretch.slot + stretch.rows)):
                raise error


def _locate(segments: Sequence[Segment], row: int) -> tuple[Segment, int]:
    """The segment and slot of a gathered row."""
    for segment in segments:
        if row < segment.stop - segment.start:
            break
        row -= segment.stop - segment.start
    assert segment.window
    return segment, int(segment.window.order[segment.start + row])
