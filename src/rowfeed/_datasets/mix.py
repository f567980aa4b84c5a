"""Mix."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any

from rowfeed._datasets.dataset import ParquetDataset
from rowfeed._datasets.tokens import TokenDataset
from rowfeed._runtime.arguments import whole_number
from rowfeed._storage.listing import Paths

_MOST_ROWS = (1 << 63) - 1


class Mix:
    """Sources in fixed proportions, on every rank and in every stretch of steps.

    Each source runs through its rows at its own pace, across epochs, and starts again when it is used up.

    Args:
        sources: Pairs of a source and its weight. A source is a path, a list of paths, a `ParquetDataset` or
            a `TokenDataset`. Weights count rows, and only their ratios matter. A weight of 0 leaves a source out.
        rows: The rows in an epoch, over all sources and ranks.
    """

    def __init__(self, sources: Iterable[tuple[ParquetDataset | TokenDataset | Paths, float]], *, rows: int) -> None:
        self._rows = whole_number("rows", rows, minimum=1)
        if self._rows > _MOST_ROWS:
            raise ValueError(f"rows must be below 2**63, not {rows}. For batches without end, use loader.steps().")
        pairs = _pairs(sources)
        weights = [_weight(number, weight) for number, (_, weight) in enumerate(pairs)]
        if not any(weights):
            raise ValueError("A Mix needs at least one source with a weight above 0.")
        # By their numbers in the list, which errors name.
        self._sources = {number: _open(number, source) for number, (source, _) in enumerate(pairs) if weights[number]}
        denominator = math.lcm(*(weight.denominator for weight in weights))
        self._weights = [int(weight * denominator) for weight in weights if weight]
        self._shares = [weight / sum(self._weights) for weight in self._weights]

    def __len__(self) -> int:
        return self._rows

    def __repr__(self) -> str:
        pairs = zip(self._sources.values(), self._shares, strict=True)
        return f"Mix([{', '.join(f'({source!r}, {share:.4g})' for source, share in pairs)}], rows={self._rows})"

    @property
    def _identity(self) -> dict[str, Any]:
        identities = [source._identity for source in self._sources.values()]
        data = json.dumps([[identity["data"], identity["rows"]] for identity in identities])
        shares = (f"{share} ({each['selection']})" for share, each in zip(self._shares, identities, strict=True))
        return {
            "rows": self._rows,
            "data": hashlib.sha256(data.encode()).hexdigest()[:32],
            "selection": f"mix of {', '.join(shares)}",
        }


def _pairs(sources: Any) -> list[Any]:
    if not isinstance(sources, Iterable) or isinstance(sources, str | bytes | Mapping | set | frozenset):
        raise TypeError(f"Mix takes a list of (source, weight) pairs, not {sources!r}.")
    pairs = list(sources)
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"Mix takes a list of (source, weight) pairs, but one item is {pair!r}.")
    return pairs


def _weight(number: int, weight: Any) -> Fraction:
    if isinstance(weight, bool) or not isinstance(weight, Real | Decimal):
        raise TypeError(f"The weight of source {number} of the Mix must be a number, not {weight!r}.")
    if not math.isfinite(weight) or weight < 0:
        raise ValueError(f"The weight of source {number} of the Mix must be finite and at least 0, not {weight}.")
    # As written, so that 0.7 and 0.3 are the same mix as 7 and 3.
    return Fraction(str(weight))


def _open(number: int, source: Any) -> ParquetDataset | TokenDataset:
    if isinstance(source, Mix):
        raise TypeError(f"Source {number} of the Mix is a Mix. List its sources here, and multiply their weights.")
    dataset = source if isinstance(source, TokenDataset) else ParquetDataset._of(source)
    if not len(dataset):
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else dataset
        raise ValueError(
            f"Source {number} of the Mix, {name!r}, is empty: it has no rows. Leave it out, or give it weight 0."
        )
    return dataset
