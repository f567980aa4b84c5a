"""Which side of a split a row or a document goes to. Saved splits depend on this hash, so it is frozen."""

import copy
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rowfeed._datasets.value_hashes import hash_values
from rowfeed._kernels.tables import Array
from rowfeed._order import hashing
from rowfeed._runtime.arguments import whole_number


class SplitSide:
    """The rows whose hash lies below a threshold, or the others. `depth` counts the splits before this one."""

    def __init__(self, fraction: float, by: list[str] | None, seed: int, depth: int) -> None:
        if isinstance(fraction, bool) or not isinstance(fraction, int | float | np.integer | np.floating):
            raise TypeError(f"fraction must be a number from 0 to 1, not {fraction!r}.")
        if not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be from 0 to 1, not {fraction!r}.")
        # With one hash for both, a split of a split would find all its rows on one side.
        self._key = hashing.key(hashing.SPLIT, whole_number("seed", seed), depth)
        self._threshold, self.below = round(float(fraction) * (1 << 53)), True
        self.call = f"split({float(fraction)}, by={by}, seed={int(seed)})"

    @property
    def text(self) -> str:
        return f"{self.call}[{int(self.below)}]"

    def other(self) -> "SplitSide":
        other = copy.copy(self)
        other.below = not self.below
        return other

    def keeps(self, columns: Sequence[pa.Array | pa.ChunkedArray]) -> Array:
        """Return, for each row with these values or at this position, whether it is on this side."""
        words = np.full(len(columns[0]), self._key, np.uint64)
        for values in columns:
            hashes = [hash_values(array) for array in getattr(values, "chunks", [values])]
            words = hashing.mix(words + np.concatenate(hashes))
        mask: Array = (words >> np.uint64(11) < self._threshold) == self.below
        return mask
