"""Resolves `Image` and `Audio`, and decodes their gathered files."""

import importlib
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, TypeVar

import numpy as np
import pyarrow as pa

from rowfeed import _core
from rowfeed._arrays import Array
from rowfeed._columns import copies
from rowfeed._columns.fields import OFFSET, TEXT, Field
from rowfeed._columns.keys import Dense, Gathered, Varying
from rowfeed._columns.made_lists import MadeLists
from rowfeed._columns.media_specs import Audio, Image
from rowfeed._columns.program import Buffer, Draft, Layout
from rowfeed._columns.row_work import RowStage
from rowfeed._errors import DataError, printable
from rowfeed._media.crops import BOX_DRAWS, Box, central_box, random_box
from rowfeed._media.decoding import Holding, Undecodable
from rowfeed._order import hashing
from rowfeed._parquet import types
from rowfeed._tables.catalog import SourceColumn, usable
from rowfeed._tables.table import FileTable

Result = TypeVar("Result")

_BOOL, _FLOAT32 = np.dtype(bool), np.dtype(np.float32)
_EMBED = "rowfeed never opens a path that a row names, so store each file's bytes in the column."


def add_image(draft: Draft, table: FileTable, key: str, spec: Image) -> None:
    def add(name: str, dtype: type[np.generic], *shape: int) -> int:
        buffer = draft.add_buffer(Buffer(np.dtype(dtype), int(np.prod(shape))))
        draft.add_key(name, Dense(buffer, np.dtype(dtype), shape))
        return buffer

    _require("image", "images")
    files, pixels = _add_files(draft, table, key, spec), add(key, np.uint8, 3, *spec.shape)
    marks = add(f"{key}_mask", np.bool) if files.masks else None
    boxes = (add(f"{key}_box", np.int32, 4), add(f"{key}_flipped", np.bool)) if spec.box else None
    row_numbers, view = None, draft.randomized.count(files.column)
    if spec.flip or spec.crop == "random":
        row_numbers = copies.reference_buffer(draft, Field(None, np.dtype(np.int64)))
        draft.randomized.append(files.column)
    draft.row_work.append(_DecodeImages(spec, files, view, pixels, marks, boxes, row_numbers))


def add_audio(draft: Draft, table: FileTable, key: str, spec: Audio) -> None:
    _require("audio", "audio")
    files, layout = _add_files(draft, table, key, spec), Layout(True, spec.length or 0, least=1)
    lists = MadeLists.add_to(draft, Buffer(_FLOAT32, layout=layout), masked=True)
    assert lists.marks is not None
    for name, buffer, dtype in ((key, lists.values, _FLOAT32), (f"{key}_mask", lists.marks, _BOOL)):
        draft.add_key(name, Dense(buffer, dtype, (spec.length,)) if spec.length else Varying(buffer, dtype, True))
    draft.row_work.append(_DecodeAudio(spec, files, lists))


def holds_bytes(column: SourceColumn) -> bool:
    kind = types.plain(column.type)
    return pa.types.is_null(kind) or (types.is_text(kind) and not types.is_string(kind))


@dataclass(frozen=True)
class _Files:
    """The gathered files of one key."""

    key: str
    column: str
    has_paths: bool
    masks: bool
    buffer: int

    def decode(
        self, gathered: Gathered, stage: RowStage, prepare: Callable[[int, memoryview], Callable[[Holding], Result]]
    ) -> dict[int, Result]:
        """Return the result of each row that is not masked. `prepare` makes its decoder, which any thread may call."""
        rows, references = np.flatnonzero(gathered.real_rows()).tolist(), gathered.buffers[self.buffer].tolist()
        decoders = [
            prepare(row, _core.read_text(gathered.gather, references[row])) if references[row] else self._refuse_null
            for row in rows
        ]
        results, holding = {}, stage.crew.holding

        def decode_row(part: int) -> None:
            try:
                results[rows[part]] = decoders[part](holding)
            except Undecodable as error:
                if not self.masks:
                    problem = f"{printable(str(error))} To go on without such files, give the spec on_error='mask'."
                    raise gathered.error(rows[part], self.column, problem) from None
                stage.masked.append((bisect_right(gathered.bounds, rows[part]) - 1, self.key))

        stage.crew.map(decode_row, len(rows))
        return results

    def _refuse_null(self, _: Holding) -> NoReturn:
        raise Undecodable(f"it is null, or has a path and no bytes. {_EMBED}" if self.has_paths else "it is null.")


@dataclass(frozen=True)
class _DecodeImages:
    spec: Image
    files: _Files
    view: int  # how many earlier keys crop this column at random. Each gets choices of its own.
    # The numbers of buffers.
    pixels: int
    marks: int | None
    boxes: tuple[int, int] | None  # and whether each is flipped
    row_numbers: int | None

    def __call__(self, gathered: Gathered, stage: RowStage) -> None:
        from rowfeed._media.images import ImageDecoder

        rows, buffers, draws = gathered.bounds[-1], gathered.buffers, self._draws(gathered, stage.seed)
        pixels = buffers[self.pixels].reshape(rows, 3, *self.spec.shape)
        flips = draws[:, BOX_DRAWS] < 0.5 if self.spec.flip and draws is not None else np.zeros(rows, bool)

        def prepare(row: int, file: memoryview) -> Callable[[Holding], Box]:
            choose_box = partial(self._box, None if draws is None else draws[row].tolist())
            return ImageDecoder(file, choose_box, flips.item(row), pixels[row]).decode

        boxes, is_decoded = self.files.decode(gathered, stage, prepare), np.zeros(rows, bool)
        is_decoded[list(boxes)] = True
        pixels[~is_decoded] = 0
        if self.marks is not None:
            buffers[self.marks][:] = is_decoded
        if self.boxes:
            buffers[self.boxes[0]][:] = np.ravel([boxes.get(row, (0, 0, 0, 0)) for row in range(rows)])
            buffers[self.boxes[1]][:] = flips & is_decoded

    def _draws(self, gathered: Gathered, seed: int | None) -> Array | None:
        """Return each row's uniform numbers: those for its box, and one for its flip."""
        if seed is None or self.row_numbers is None:
            return None
        of_sources = hashing.draws(hashing.key(seed, self.view), gathered.sources())
        places = gathered.buffers[self.row_numbers][:, None] * (BOX_DRAWS + 1) + np.arange(BOX_DRAWS + 1)
        words = hashing.mix(hashing.draws(0, places) ^ of_sources[:, None])
        uniform: Array = (words >> 11) / (1 << 53)
        return uniform

    def _box(self, draws: list[float] | None, width: int, height: int) -> Box:
        spec = self.spec
        if spec.crop is None:
            return 0, 0, width, height
        if spec.crop == "random" and draws:
            return random_box(width, height, spec.scale, spec.ratio, draws)
        ratio = spec.shape[1] / spec.shape[0]
        return central_box(width, height, ratio, ratio)


@dataclass(frozen=True)
class _DecodeAudio:
    spec: Audio
    files: _Files
    lists: MadeLists

    def __call__(self, gathered: Gathered, stage: RowStage) -> None:
        from rowfeed._media.audio import decode_audio

        def decode(file: memoryview, holding: Holding) -> Array:
            clip = decode_audio(file, self.spec.rate, self.spec.length, holding)
            gathered.charge(clip.nbytes)
            return clip

        clips = self.files.decode(gathered, stage, lambda _, file: partial(decode, file))
        silence = np.empty(0, _FLOAT32)
        in_order = [clips.get(row, silence) for row in np.flatnonzero(gathered.real_rows()).tolist()]
        self.lists.fill(gathered, in_order, np.array([len(clip) for clip in in_order], np.int64))


def _require(extra: str, module: str) -> None:
    try:
        importlib.import_module(f"rowfeed._media.{module}")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{extra.title()} needs {error.name}, which is not installed: pip install 'rowfeed[{extra}]'."
        ) from None


def _add_files(draft: Draft, table: FileTable, key: str, spec: Image | Audio) -> _Files:
    whole, masks = table.catalog.find(spec.name), spec.on_error == "mask"
    fields = {each.path[-1]: each for each in table.catalog.children(whole.path)}
    column, paths = usable(fields.get("bytes", whole), absent_is_null=masks), fields.get("path")
    # With on_error="raise", the first row raises this. With "mask", every row would become zeros in silence.
    if masks and paths and _is_all_null(table, column) and not _is_all_null(table, paths):
        raise DataError(f"Column {whole.name!r} has paths and no bytes. {_EMBED}")
    if not holds_bytes(column):
        advice = _EMBED if paths or types.is_string(types.plain(whole.type)) else "It takes one file in each row."
        if "array" in fields:
            advice = f"For samples that are stored as numbers, use Padded({fields['array'].name!r})."
        raise ValueError(
            f"{spec!r} needs bytes, or structs with a field 'bytes', but column {whole.name!r} holds {whole.type}. "
            + advice
        )
    buffer = copies.reference_buffer(draft, Field(column, OFFSET, TEXT))
    return _Files(key, whole.name, paths is not None, masks, buffer)


def _is_all_null(table: FileTable, column: SourceColumn) -> bool:
    return bool(np.all(table.null_counts(column) == table.index.rows))
