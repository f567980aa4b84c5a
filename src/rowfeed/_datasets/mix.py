"""Mix."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any

from rowfeed._datasets.dataset import ParquetDataset, selection_of
from rowfeed._datasets.selection import Selection
from rowfeed._datasets.tokens import PackedRows, TokenDataset, packed_rows_of
from rowfeed._runtime.arguments import whole_number
from rowfeed._storage.listing import Paths

AnyDataset = ParquetDataset | TokenDataset | Paths

_MOST_ROWS = (1 << 63) - 1


class Mix:
    """Sources in fixed proportions, on every rank and in every stretch of steps.

    Each source runs through its rows at its own pace, across epochs, and starts again when it is used up.

    Args:
        sources: Pairs of a source and its weight. A source is a path, a list of paths, a `ParquetDataset` or
            a `TokenDataset`. Weights count rows, and only their ratios matter. A weight of 0 leaves a source out.
        rows: The rows in an epoch, over all sources and ranks.
    """

    def __init__(self, sources: Iterable[tuple[AnyDataset, float]], *, rows: int) -> None:
        rows = whole_number("rows", rows, minimum=1)
        if rows > _MOST_ROWS:
            raise ValueError(f"rows must be below 2**63, not {rows}. For batches without end, use loader.steps().")
        pairs = _pairs(sources)
        weights = [_weight(number, weight) for number, (_, weight) in enumerate(pairs)]
        if not any(weights):
            raise ValueError("A Mix needs at least one source with a weight above 0.")
        datasets = {number: _open(number, source) for number, (source, _) in enumerate(pairs) if weights[number]}
        denominator = math.lcm(*(weight.denominator for weight in weights))
        whole = [int(weight * denominator) for weight in weights if weight]
        shown = (
            f"({each!r}, {weight / sum(whole):.4g})" for each, weight in zip(datasets.values(), whole, strict=True)
        )
        opened = {number: _rows_of(dataset) for number, dataset in datasets.items()}
        self._mixture = Mixture(opened, whole, rows, f"Mix([{', '.join(shown)}], rows={rows})")

    def __len__(self) -> int:
        return self._mixture.rows

    def __repr__(self) -> str:
        return self._mixture.description


@dataclass(frozen=True)
class Mixture:
    """What a loader reads. A plain dataset is one source without a weight."""

    sources: dict[int, Selection | PackedRows]  # by their numbers in the user's list, which errors name
    weights: list[int] | None
    rows: int
    description: str

    @property
    def identity(self) -> dict[str, Any]:
        """What a saved state must match."""
        return self._joined([source.identity for source in self.sources.values()])

    def unpruned_identity(self) -> dict[str, Any]:
        """Return the identity as if `where` had left no file out, which older states have. This opens those files."""
        return self._joined([source.unpruned().identity for source in self.sources.values()])

    def _joined(self, identities: list[dict[str, Any]]) -> dict[str, Any]:
        if self.weights is None:
            return identities[0]
        data = json.dumps([[identity["data"], identity["rows"]] for identity in identities])
        pairs = zip(self.weights, identities, strict=True)
        shares = (f"{weight / sum(self.weights)} ({each['selection']})" for weight, each in pairs)
        return {
            "rows": self.rows,
            "data": hashlib.sha256(data.encode()).hexdigest()[:32],
            "selection": f"mix of {', '.join(shares)}",
        }


def open_dataset(source: AnyDataset | Mix) -> ParquetDataset | TokenDataset | Mix:
    """Return the dataset that a loader's `source` stands for."""
    return source if isinstance(source, TokenDataset | Mix) else ParquetDataset._of(source)


def mixture_of(source: AnyDataset | Mix) -> Mixture:
    dataset = open_dataset(source)
    if isinstance(dataset, Mix):
        return dataset._mixture
    return Mixture({0: _rows_of(dataset)}, None, len(dataset), repr(dataset))


def _rows_of(dataset: ParquetDataset | TokenDataset) -> Selection | PackedRows:
    return packed_rows_of(dataset) if isinstance(dataset, TokenDataset) else selection_of(dataset)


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
    if isinstance(dataset := open_dataset(source), Mix):
        raise TypeError(f"Source {number} of the Mix is a Mix. List its sources here, and multiply their weights.")
    if not len(dataset):
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else dataset
        raise ValueError(
            f"Source {number} of the Mix, {name!r}, is empty: it has no rows. Leave it out, or give it weight 0."
        )
    return dataset
