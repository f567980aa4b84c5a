"""All that rowfeed's adapters may know of a loader beyond its public face."""

import copy
from typing import Any

from rowfeed._columns.choose import keyed
from rowfeed._columns.keys import Dense, Present, RowSources
from rowfeed._columns.specs import Padded
from rowfeed._loader.loader import Loader
from rowfeed._tokens.packed_rows import PackedRows


class Internals:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    @property
    def rows(self) -> int:
        """The rows of an epoch, over all ranks."""
        return self._loader._recipe.mixture.rows

    @property
    def batch_rows(self) -> int:
        """The rows of a batch, or with `ByLength` of an average one."""
        return self._loader._batch_rows

    @property
    def has_unequal_epochs(self) -> bool:
        """Whether whole epochs may differ in their number of steps."""
        return self._loader._has_unequal_epochs

    def steps_of(self, epoch: int) -> int:
        """Return the steps of a later epoch."""
        return self._loader._plan_from(self._loader._where().top_of(epoch)).steps

    @property
    def row_bytes(self) -> int:
        """The size of a decoded row, as the footers suggest it."""
        return int(self._loader._recipe.window_row_bytes)

    @property
    def pads(self) -> bool:
        """Whether the last batch of an epoch is padded, and batches have the key `valid`."""
        return self._loader._tail == "pad"

    @property
    def padded_keys(self) -> dict[str, Padded]:
        """The spec of each key that holds padded lists."""
        columns = self._loader._recipe.columns
        return {key: spec for key, spec in keyed(columns) if isinstance(spec, Padded)} if columns else {}

    @property
    def has_transform(self) -> bool:
        return self._loader._transform.function is not None

    @property
    def shuffle_seed(self) -> int | None:
        """The seed of the order, or None if the loader does not shuffle."""
        return self._loader._seed if self._loader._shuffle else None

    @property
    def packs(self) -> bool:
        """Whether a source is a TokenDataset."""
        return any(isinstance(rows, PackedRows) for rows in self._loader._recipe.mixture.sources.values())

    @property
    def shifts_labels(self) -> bool:
        """Whether a source is a TokenDataset whose labels are one token ahead of its ids."""
        return any(
            isinstance(rows, PackedRows) and rows.shift for rows in self._loader._recipe.mixture.sources.values()
        )

    @property
    def steps_done(self) -> int:
        """The steps of the current epoch that were handed over."""
        return self._loader._where().steps

    @property
    def has_fixed_shape(self) -> dict[str, bool]:
        """For each key, whether its rows have the same shape in every batch."""
        return {name: isinstance(key, Dense | Present | RowSources) for name, key in self._loader._recipe.keys.items()}

    def peek(self) -> Any:
        """Return the next batch, from a twin with a position of its own."""
        twin = copy.copy(self._loader)
        twin._passes = copy.copy(self._loader._passes)
        try:
            return next(twin.steps(1))
        finally:
            twin._passes.halt()
