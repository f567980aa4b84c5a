"""A lane's places in the row groups that it reads in slices, with the pages that the next slice needs again."""

from collections.abc import Collection

import numpy as np

from rowfeed._kernels.decoder import CURSOR
from rowfeed._kernels.tables import Array, address_of
from rowfeed._runtime.arena import Arena


class Cursors:
    """Has a cursor for each field of each row group that the lane's current window reads."""

    def __init__(self, fields: int, cache_bytes: int) -> None:
        self.cache = Arena(cache_bytes)
        self._table = np.zeros((0, fields), CURSOR)
        self._rows: dict[int, int] = {}

    def of(self, group: int) -> Array:
        cursors: Array = self._table[self._rows[group]]
        return cursors

    def move_on(self, groups: list[int], continued: Collection[int]) -> Array:
        """Begin a window that reads these row groups, and return the address of the cursors for each.

        The `continued` groups keep their places. They keep their pages too, unless others have left the cache.
        """
        rows = {group: row for row, group in enumerate(dict.fromkeys(groups))}
        kept = [group for group in continued if group in self._rows]
        table = np.zeros((len(rows), self._table.shape[1]), CURSOR)
        if kept:
            table.view(np.int64)[[rows[group] for group in kept]] = self._table.view(np.int64)[
                [self._rows[group] for group in kept]
            ]
        if len(kept) < len(self._rows):
            self.cache.reset()
            for name in "dictionary_size", "dictionary_room", "last_size", "last_room":
                table[name] = 0
        self._table, self._rows = table, rows
        addresses: Array = address_of(table) + np.array([rows[group] for group in groups]) * table.strides[0]
        return addresses
