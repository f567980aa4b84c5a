"""Finds the Parquet columns of tokens, labels and masks, and makes tokens and labels of their values."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._datasets.catalog import Catalog, SourceColumn, usable
from rowfeed._datasets.scan import map_reads, scan
from rowfeed._datasets.selection import Selection
from rowfeed._datasets.table import ColumnReader
from rowfeed._datasets.token_stream import Excerpt, holding
from rowfeed._errors import DataError
from rowfeed._kernels.packing import IGNORED
from rowfeed._kernels.tables import Array
from rowfeed._parquet import types

INPUT_IDS, LABELS = "input_ids", "labels"
_ATTENTION_MASK = "attention_mask"
# TRL's tokenized data has 0 in these where no loss is wanted.
_LOSS_MASKS = ("completion_mask", "assistant_masks")
# Tokenizers put these beside the ids.
_NEVER_TOKENS = (LABELS, _ATTENTION_MASK, *_LOSS_MASKS, "token_type_ids", "position_ids", "special_tokens_mask")


@dataclass(frozen=True)
class TokenColumns:
    """Columns of lists that have one value for each token."""

    tokens: SourceColumn
    labels: SourceColumn | None
    loss_masks: list[SourceColumn]  # only without `labels`
    padding: SourceColumn | None  # an attention mask that has zeros

    @classmethod
    def find(cls, rows: Selection, column: str | None, labels: str | None) -> "TokenColumns":
        catalog = rows.table.catalog
        tokens = _checked(catalog.find(column) if column else _token_column(catalog))
        masks = {each.name: each for each in catalog.top_level if _is_mask_of(tokens, each, rows)}
        found = [each.name for each in catalog.top_level if _holds_integer_lists(each) and each is not tokens]
        label_column, loss_masks = None, []
        if labels in _LOSS_MASKS and labels in masks:
            loss_masks = [masks[labels]]
        elif labels == LABELS and LABELS not in found:
            # Only the default may be absent, or be something else, such as a class for each document.
            loss_masks = [masks[name] for name in _LOSS_MASKS if name in masks]
        elif labels:
            label_column = _checked(catalog.find(labels))
        padding = masks.get(_ATTENTION_MASK)
        padding = padding if padding and _has_zeros(rows, padding) else None
        for mask in *loss_masks, padding:
            if mask and (mask.conflict or mask.absence):
                raise DataError(
                    f"{mask.name!r} must be alike in all files of a TokenDataset. Make a dataset of each kind of file, "
                    f"and Mix them. {mask.conflict or mask.absence}"
                )
        return cls(tokens, label_column, loss_masks, padding)

    @property
    def all(self) -> list[SourceColumn]:
        """The columns to read, from the tokens to the padding."""
        return [column for column in (self.tokens, self.labels, *self.loss_masks, self.padding) if column]

    @property
    def has_labels(self) -> bool:
        return bool(self.labels or self.loss_masks)

    @property
    def dtype(self) -> np.dtype[Any]:
        stored = [np.dtype(each.type.value_type.to_pandas_dtype()) for each in (self.tokens, self.labels) if each]
        return holding(*stored, *[np.min_scalar_type(IGNORED) for _ in self.loss_masks])

    @property
    def text(self) -> str:
        """What a state must match. The first release ignored masks, so its states for such files do not."""
        text = f"column {self.tokens.name!r}{' without its padding' if self.padding else ''}"
        names = " and ".join(mask.name for mask in self.loss_masks)
        return f"{text} with its loss masked by {names} (labels=None masks nothing)" if names else text

    def put(self, into: Excerpt, values: Sequence[Array]) -> None:
        """Write tokens and their labels, given each column's values for them."""
        into.tokens[:] = values[0]
        if into.labels is not None:
            into.labels[:] = values[1 if self.labels else 0]
            for mask in values[1 : 1 + len(self.loss_masks)]:
                np.copyto(into.labels, IGNORED, where=mask == 0)

    def mismatch(self, column: SourceColumn, count: int, tokens: int) -> str:
        """Say that a list in another column is not as long as its tokens."""
        if column is self.padding:
            return f"it has {count:,} values for {tokens:,} tokens. Write the file again, with a right mask or none."
        noun = "label" if column is self.labels else "value"
        return (
            f"it has {count:,} {noun}s for {tokens:,} tokens. Give each token a {noun}, "
            "or leave the column out with TokenDataset(..., labels=None)."
        )


def _is_mask_of(tokens: SourceColumn, column: SourceColumn, rows: Selection) -> bool:
    """Whether it is a known mask. Beside other columns than `input_ids`, it may belong to other tokens."""
    if column.name not in (_ATTENTION_MASK, *_LOSS_MASKS) or column is tokens or not types.is_list(column.type):
        return False
    if not (_holds_integer_lists(column) or pa.types.is_boolean(column.type.value_type)):
        return False
    token_counts, counts = (rows.table.index.chunks(each.path)["values"] for each in (tokens, column))
    return tokens.name == INPUT_IDS or np.array_equal(token_counts, counts)


def _has_zeros(rows: Selection, mask: SourceColumn) -> bool:
    """Most masks are all ones, which the footers' statistics show. Only row groups that have none are read."""
    index, reader = rows.table.index, ColumnReader(rows.table)

    def in_group(group: int) -> bool:
        node = index.schemas[index.schema[group]].nodes.get(mask.path)
        if node is None:
            return False
        chunk = reader.footer(int(index.file[group])).row_group(int(index.number_in_file[group])).column(node.leaves[0])
        if chunk.statistics is not None and chunk.statistics.has_min_max and chunk.statistics.min >= 0:
            return not chunk.statistics.min
        steps = scan(reader, group, [mask], range(index.rows[group]))
        return any(lists.flatten().cast(pa.bool_()).false_count for (step,) in steps for lists in step.chunks)

    by_file = groupby(np.flatnonzero(rows.group_rows).tolist(), index.file.__getitem__)
    return any(map_reads(rows.table, lambda groups: any(map(in_group, groups)), [list(each) for _, each in by_file]))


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
