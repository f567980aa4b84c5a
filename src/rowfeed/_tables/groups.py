"""Groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowfeed._arrays import Array
from rowfeed._storage.listing import Paths
from rowfeed._tables.dataset import ParquetDataset, selection_of
from rowfeed._tables.key_runs import find_keys, group_edges, key_names
from rowfeed._tables.memory.frames import Tables
from rowfeed._tables.selection import Selection


class Groups:
    """A source whose samples are groups: the runs of rows with one value of `by`, also across row groups and files.

    `len()` is the number of groups, and a loader's `batch_size` counts them. In a batch, `by` has one value for each
    group, and every other column is a list, which `Padded` and `Ragged` take. The column `by` is read now.

    Args:
        source: The rows come from a `ParquetDataset`, or from anything that it takes. Filter and split it first.
        by: This column holds each row's key. Give a list for a key of several columns. Null is a key like any other.

    Raises:
        DataError: A key comes again after other rows. `reshard(group_by=)` puts each key's rows together.
    """

    def __init__(self, source: "ParquetDataset | Paths | Tables", by: str | Sequence[str]) -> None:
        names, dataset = key_names("by", by), ParquetDataset._of(source)
        self._rows, self._description = GroupedRows(selection_of(dataset), names), f"{dataset!r}, by={by!r}"

    def __len__(self) -> int:
        return len(self._rows.edges) - 1

    def __repr__(self) -> str:
        return f"Groups({len(self):,} groups of {self._description})"


class GroupedRows:
    """A selection with the edges of its groups: all that the rest of rowfeed knows of a `Groups`."""

    def __init__(self, selection: Selection, names: Sequence[str]) -> None:
        self.selection, self._names = selection, names
        self.keys = find_keys(selection.table, "by", names)
        self.edges = group_edges(selection, self.keys)  # [groups + 1], among the selected rows
        self.mean_size: float = max(self.edges.item(-1) / max(len(self.edges) - 1, 1), 1.0)
        # A group belongs to the row group in which it begins. These count the groups before each, and in each.
        self.group_starts: Array = np.searchsorted(self.edges[:-1], selection.edges)
        self.group_rows: Array = np.diff(self.group_starts)
        self.files, self.sides, self.signatures = selection.files, selection.sides, selection.signatures
        self._text = f"groups by {list(names)!a:.100}"
        self.rules_text = f"{selection.rules_text}, {self._text}"

    @property
    def identity(self) -> dict[str, Any]:
        """What a saved state must match."""
        own = {"rows": len(self.edges) - 1, "selection": f"{self.selection.text}, {self._text}"}
        return self.selection.identity | own

    def among(self, files: Sequence[int]) -> "GroupedRows":
        """Return the groups that there would be if only these files existed."""
        return GroupedRows(self.selection.among(files), self._names)

    def unpruned(self) -> "GroupedRows":
        """Return the same groups in a table of all files, also those that the filter excludes."""
        return GroupedRows(self.selection.unpruned(), self._names)
