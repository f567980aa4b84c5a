"""Finds the Parquet columns of tokens, labels and masks, and makes tokens and labels of their values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rowfeed._arrays import Array
from rowfeed._errors import DataError
from rowfeed._parquet import types
from rowfeed._tables.catalog import Catalog, SourceColumn, usable
from rowfeed._tables.scan import map_reads, scan
from rowfeed._tables.selection import Selection
from rowfeed._tables.table import ColumnReader
from rowfeed._tokens.stream import holding

INPUT_IDS, LABELS = "input_ids", "labels"
ATTENTION_MASK, POSITION_IDS, SEQ_LENGTHS = "attention_mask", "position_ids", "seq_lengths"
# The label of a token that is not learned.
IGNORED = -100
# Masks have 0 where no loss is wanted. TRL makes its labels from its own two, so a column of labels replaces those.
_TRL_MASKS = ("completion_mask", "assistant_masks")
_OTHER_MASKS = ("loss_mask", "loss_masks", "label_mask", "labels_mask", "assistant_mask")
LOSS_MASKS = _TRL_MASKS + _OTHER_MASKS
_MASKS = (ATTENTION_MASK, *LOSS_MASKS)
# Tokenizers and packers put these beside the ids.
_NEVER_TOKENS = (LABELS, *_MASKS, POSITION_IDS, SEQ_LENGTHS, "token_type_ids", "special_tokens_mask")


class ColumnNames(NamedTuple):
    """What the user said about the columns."""

    tokens: str | None
    labels: str | None
    ignored: tuple[str, ...]


@dataclass(frozen=True)
class TokenColumns:
    """Columns of lists that have one value for each token."""

    tokens: SourceColumn
    labels: SourceColumn | None
    loss_masks: list[SourceColumn]
    padding: SourceColumn | None  # an attention mask that has zeros

    @classmethod
    def find(cls, rows: Selection, names: ColumnNames) -> "TokenColumns":
        catalog = rows.table.catalog
        tokens = _checked(catalog.find(names.tokens) if names.tokens else _token_column(catalog))
        others = {each.name: each for each in lists_beside(tokens, rows, names.ignored)}
        labels, loss_masks = None, []
        if names.labels == LABELS:
            # Only the default may be absent, or be something else, such as a class for each document.
            if LABELS in others and (_holds_integer_lists(others[LABELS]) or _is_mask(others[LABELS], tokens, rows)):
                labels = usable(others[LABELS])
            wanted = _OTHER_MASKS if labels else LOSS_MASKS
            loss_masks = [others[name] for name in wanted if name in others]
        elif names.labels:
            labels = usable(catalog.find(names.labels))
        if labels and _is_mask(labels, tokens, rows):
            loss_masks, labels = [labels, *loss_masks], None
        labels = labels and _checked(labels)
        padding = others.get(ATTENTION_MASK)
        padding = padding if padding and not is_within(rows, padding, 1, math.inf) else None
        loss_masks = [mask for mask in loss_masks if mask.name != ATTENTION_MASK]
        for mask in *loss_masks, padding:
            if mask and (mask.conflict or mask.absence):
                raise DataError(
                    f"{mask.name!r} must be alike in all files of a TokenDataset. Make a dataset of each kind of file, "
                    f"and Mix them. {mask.conflict or mask.absence}"
                )
        for mask in loss_masks:
            if pa.types.is_floating(mask.type.value_type) and _any_step(rows, mask, _has_weights):
                raise DataError(
                    f"{mask.name!r} holds weights other than 0 and 1, which labels cannot express. Round them, or "
                    f"learn every token alike with TokenDataset(..., ignore=[{mask.name!r}])."
                )
        return cls(tokens, labels, loss_masks, padding)

    @property
    def all(self) -> list[SourceColumn]:
        """The columns to read, from the tokens to the padding."""
        return [column for column in (self.tokens, self.labels, *self.loss_masks, self.padding) if column]

    @property
    def gathered(self) -> list[SourceColumn]:
        """The columns that a window holds."""
        return list(dict.fromkeys(column for column in (self.tokens, self.labels, *self.loss_masks) if column))

    @property
    def has_labels(self) -> bool:
        return bool(self.labels or self.loss_masks)

    @property
    def dtype(self) -> np.dtype[Any]:
        stored = [np.dtype(each.type.value_type.to_pandas_dtype()) for each in (self.tokens, self.labels) if each]
        if self.loss_masks:
            stored.append(np.min_scalar_type(IGNORED))
        return holding(*stored)

    @property
    def text(self) -> str:
        """What a state must match. The first release ignored masks, so its states for such files do not."""
        text = f"column {self.tokens.name!r}{' without its padding' if self.padding else ''}"
        names = " and ".join(mask.name for mask in self.loss_masks)
        way_back = "ignore= leaves a mask out" if self.labels else "labels=None masks nothing"
        return f"{text} with its loss masked by {names} ({way_back})" if names else text

    def mismatch(self, column: SourceColumn, count: int, tokens: int) -> str:
        """Say that a list in another column is not as long as its tokens."""
        if column is self.padding:
            return f"it has {count:,} values for {tokens:,} tokens. Write the file again, with a right mask or none."
        noun = "label" if column is self.labels else "value"
        return (
            f"it has {count:,} {noun}s for {tokens:,} tokens. Give each token a {noun}, "
            "or leave the column out with TokenDataset(..., labels=None)."
        )


def lists_beside(tokens: SourceColumn, rows: Selection, ignored: Sequence[str]) -> list[SourceColumn]:
    """Return the other columns with lists of numbers. Unless the tokens are `input_ids`, a mask may not be theirs."""

    def belongs(column: SourceColumn) -> bool:
        if tokens.name == INPUT_IDS or column.name not in (*_MASKS, POSITION_IDS):
            return True
        token_counts, counts = (rows.table.index.chunks(each.path)["values"] for each in (tokens, column))
        return np.array_equal(token_counts, counts)

    columns = (each for each in rows.table.catalog.top_level if each is not tokens and each.name not in ignored)
    return [column for column in columns if _holds_number_lists(column) and belongs(column)]


def is_within(rows: Selection, column: SourceColumn, low: float, high: float) -> bool:
    """Whether all values of a column of lists lie in this range. Only row groups without statistics are read."""

    def is_outside(values: Array) -> bool:
        return bool(np.any(values < low) or np.any(values > high))

    return not _any_step(rows, column, is_outside, trusts_bounds=True)


def _any_step(
    rows: Selection, column: SourceColumn, test: Callable[[Array], bool], trusts_bounds: bool = False
) -> bool:
    """Whether a test holds for some of a column's values. With `trusts_bounds`, the least and the most will do."""
    index, reader = rows.table.index, ColumnReader(rows.table)

    def in_group(group: int) -> bool:
        node = index.schemas[index.schema[group]].nodes.get(column.path)
        if node is None:
            return False
        if trusts_bounds and not index.in_memory:
            chunks = reader.footer(int(index.file[group])).row_group(int(index.number_in_file[group]))
            statistics = chunks.column(node.leaves[0]).statistics
            if statistics is not None and statistics.has_min_max:
                return test(np.array([statistics.min, statistics.max]))
        arrays = (lists for (step,) in scan(reader, group, [column], range(index.rows[group])) for lists in step.chunks)
        return any(test(lists.flatten().drop_null().to_numpy(zero_copy_only=False)) for lists in arrays)

    by_file = groupby(np.flatnonzero(rows.group_rows).tolist(), index.file.__getitem__)
    return any(map_reads(rows.table, lambda groups: any(map(in_group, groups)), [list(each) for _, each in by_file]))


def _is_mask(column: SourceColumn, tokens: SourceColumn, rows: Selection) -> bool:
    """Whether a column that was to hold labels has only zeros and ones, beside tokens that have more."""
    if not _holds_number_lists(column):
        return False
    return column.name in _MASKS or (is_within(rows, column, 0, 1) and not is_within(rows, tokens, 0, 1))


def _has_weights(values: Array) -> bool:
    return bool(np.any((values != 0) & (values != 1)))


def _holds_number_lists(column: SourceColumn) -> bool:
    kinds = pa.types.is_integer, pa.types.is_boolean, pa.types.is_float32, pa.types.is_float64
    return types.is_list(column.type) and any(is_kind(column.type.value_type) for is_kind in kinds)


def _holds_integer_lists(column: SourceColumn) -> bool:
    return types.is_list(column.type) and bool(pa.types.is_integer(column.type.value_type))


def _checked(column: SourceColumn) -> SourceColumn:
    if not _holds_integer_lists(usable(column)):
        raise ValueError(
            f"Column {column.name!r} holds {column.type}, not lists of integers. For text, run rowfeed.tokenize first."
        )
    return column


def _token_column(catalog: Catalog) -> SourceColumn:
    """Return `input_ids`, or else the only column that can hold tokens."""
    names = [column.name for column in catalog.top_level]
    lists = [each.name for each in catalog.top_level if _holds_integer_lists(each) and each.name not in _NEVER_TOKENS]
    if INPUT_IDS in names or len(lists) == 1:
        return catalog.find(INPUT_IDS if INPUT_IDS in names else lists[0])
    if lists:
        raise ValueError(f"There is no column 'input_ids'. Choose one of {lists} with TokenDataset(..., column=).")
    raise ValueError(f"None of the columns {names[:12]} holds lists of integers. For text, run rowfeed.tokenize first.")
