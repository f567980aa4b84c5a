"""Mix."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any

from rowfeed._errors import DataError
from rowfeed._order.file_sets import FileSet
from rowfeed._order.quotas import Proportions
from rowfeed._runtime.arguments import whole_number
from rowfeed._runtime.caching import cached_property
from rowfeed._storage.listing import Paths
from rowfeed._tables.dataset import ParquetDataset, selection_of
from rowfeed._tables.groups import GroupedRows, Groups
from rowfeed._tables.memory.frames import Tables
from rowfeed._tables.selection import Selection
from rowfeed._tokens.packed_rows import PackedRows
from rowfeed._tokens.token_dataset import TokenDataset, packed_rows_of, vocabularies_of
from rowfeed._tokens.vocabularies import require_one_tokenizer

AnyDataset = ParquetDataset | Groups | TokenDataset | Paths | Tables

# Of a source in a mix: its key in a dict, or its position in a list.
SourceName = str | int
SourceRows = Selection | GroupedRows | PackedRows

_MOST_ROWS = (1 << 63) - 1


class Mix:
    """A mix draws from its sources in fixed proportions, on every rank and in every stretch of steps.

    Each source runs through its rows at its own pace, across epochs, and starts again when it is used up.

    Args:
        sources: Give a dict from a name to a pair of a source and its weight, or a list of such pairs, in which a
            source's name is its position. A source is anything that a `Loader` takes, except a mix, and must not be
            empty. Weights count rows, and only their ratios matter. A source with weight 0 is never opened.
        rows: An epoch has this many rows, over all sources and ranks.
    """

    def __init__(
        self, sources: Mapping[str, tuple[AnyDataset, float]] | Iterable[tuple[AnyDataset, float]], *, rows: int
    ) -> None:
        rows = whole_number("rows", rows, minimum=1)
        if rows > _MOST_ROWS:
            raise ValueError(f"rows must be below 2**63, not {rows}. For batches without end, use loader.steps().")
        pairs = _pairs(sources)
        weights = {name: _weight(name, weight) for name, (_, weight) in pairs.items()}
        if not any(weights.values()):
            raise ValueError("A Mix needs at least one source with a weight above 0.")
        datasets = {name: _open(name, source) for name, (source, _) in pairs.items() if weights[name]}
        denominator = math.lcm(*(weight.denominator for weight in weights.values()))
        whole = [int(weights[name] * denominator) for name in datasets]
        shown = {
            name: f"({each!r}, {float(weights[name] / sum(weights.values())):.4g})" for name, each in datasets.items()
        }
        if isinstance(sources, Mapping):
            listed = "{" + ", ".join(f"{name!r}: {text}" for name, text in shown.items()) + "}"
        else:
            listed = f"[{', '.join(shown.values())}]"
        opened = {name: _rows_of(dataset) for name, dataset in datasets.items()}
        require_one_tokenizer(_vocabularies(datasets.values()))
        self._mixture = Mixture(opened, whole, rows, f"Mix({listed}, rows={rows})", tuple(pairs))

    def __len__(self) -> int:
        return self._mixture.rows

    def __repr__(self) -> str:
        return self._mixture.description


@dataclass(frozen=True)
class Mixture:
    """What a loader reads. A plain dataset is one source without a weight."""

    sources: dict[SourceName, SourceRows]  # those with a weight above 0
    weights: list[int] | None
    rows: int
    description: str
    names: tuple[SourceName, ...] = (0,)  # of all that the user gave

    @cached_property
    def positions(self) -> list[int]:
        """Where each of `sources` stands among all that the user gave."""
        return [position for position, name in enumerate(self.names) if name in self.sources]

    @cached_property
    def proportions(self) -> Proportions:
        return Proportions(self.rows, [int(rows.group_rows.sum()) for rows in self.sources.values()], self.weights)

    @cached_property
    def file_sets(self) -> list[FileSet]:
        return [FileSet.of(rows.rules_text, rows.signatures, rows.group_rows) for rows in self.sources.values()]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What a saved state must match."""
        return self._joined([source.identity for source in self.sources.values()])

    @contextmanager
    def naming(self, source: SourceName) -> Iterator[None]:
        """Say, in an error about the data or the arguments, which source of a mix it concerns."""
        try:
            yield
        except (ValueError, DataError) as error:
            if self.weights is None:
                raise
            kind = DataError if isinstance(error, DataError) else ValueError
            raise kind(f"In source {source!r} of the Mix: {error}") from None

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


def open_dataset(source: AnyDataset | Mix) -> ParquetDataset | Groups | TokenDataset | Mix:
    """Return the dataset that a loader's `source` stands for."""
    return source if isinstance(source, Groups | TokenDataset | Mix) else ParquetDataset._of(source)


def mixture_of(source: AnyDataset | Mix) -> Mixture:
    dataset = open_dataset(source)
    if isinstance(dataset, Mix):
        return dataset._mixture
    require_one_tokenizer(_vocabularies([dataset]))
    return Mixture({0: _rows_of(dataset)}, None, len(dataset), repr(dataset))


def _rows_of(dataset: ParquetDataset | Groups | TokenDataset) -> SourceRows:
    if isinstance(dataset, Groups):
        return dataset._rows
    return packed_rows_of(dataset) if isinstance(dataset, TokenDataset) else selection_of(dataset)


def _vocabularies(datasets: Iterable[ParquetDataset | Groups | TokenDataset]) -> list[Any]:
    return [each for dataset in datasets if not isinstance(dataset, Groups) for each in vocabularies_of(dataset)]


def _pairs(sources: Any) -> dict[SourceName, Any]:
    """Return each source with its weight, by its name."""
    expected = "Mix takes a list of (source, weight) pairs, or a dict from names to such pairs"
    if not isinstance(sources, Iterable) or isinstance(sources, str | bytes | set | frozenset):
        raise TypeError(f"{expected}, not {sources!r}.")
    pairs: dict[SourceName, Any] = dict(sources.items() if isinstance(sources, Mapping) else enumerate(sources))
    for name, pair in pairs.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{expected}, but one item is {pair!r}.")
        if isinstance(sources, Mapping) and not isinstance(name, str):
            raise TypeError(f"The names of a Mix's sources must be strings, not {name!r}.")
    return pairs


def _weight(name: SourceName, weight: Any) -> Fraction:
    if isinstance(weight, bool) or not isinstance(weight, Real | Decimal):
        raise TypeError(f"The weight of source {name!r} of the Mix must be a number, not {weight!r}.")
    if not math.isfinite(weight) or weight < 0:
        raise ValueError(f"The weight of source {name!r} of the Mix must be finite and at least 0, not {weight}.")
    # As written, so that 0.7 and 0.3 are the same mix as 7 and 3.
    return Fraction(str(weight))


def _open(name: SourceName, source: Any) -> ParquetDataset | Groups | TokenDataset:
    if isinstance(dataset := open_dataset(source), Mix):
        raise TypeError(f"Source {name!r} of the Mix is a Mix. List its sources here, and multiply their weights.")
    if not len(dataset):
        given = os.fspath(source) if isinstance(source, str | os.PathLike) else dataset
        raise ValueError(
            f"Source {name!r} of the Mix, {given!r}, is empty: it has no rows. Leave it out, or give it weight 0."
        )
    return dataset
