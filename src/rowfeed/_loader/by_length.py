"""ByLength, and the planner that keeps a loader's index of lengths and its latest plans."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from numbers import Real

import numpy as np

from rowfeed._engine.recipe import Recipe
from rowfeed._engine.steps import ordering_of
from rowfeed._errors import StateError
from rowfeed._loader.stripes import Stripes
from rowfeed._mix import SourceRows
from rowfeed._order import hashing
from rowfeed._order.lane_order import Ordering
from rowfeed._order.lanes import LengthCut
from rowfeed._order.length_classes import MAX_LENGTH, Histogram, LengthIndex, capacities
from rowfeed._order.length_plan import Deal, Left, LengthPlan, batches_needed, usual_batches
from rowfeed._order.plan import EpochPlan, Share
from rowfeed._order.pools import ONE_LANE, Pools
from rowfeed._order.position import Cycle, Position
from rowfeed._order.quotas import Proportions
from rowfeed._order.state import column_in_state
from rowfeed._runtime.arguments import whole_number
from rowfeed._runtime.caching import Recent
from rowfeed._tables.length_index import group_lengths, index_of, row_lengths
from rowfeed._tables.selection import Selection
from rowfeed._tokens.packed_rows import PackedRows

# Each rank plans every row of an epoch.
_MOST_ROWS = 1 << 32


@dataclass(frozen=True)
class ByLength:
    """Give this as a loader's `batch_size`, and rows of like length share a batch.

    The loader reads all lengths when it is made, and keeps two bytes for each row.

    Args:
        column: This names a column of lists, or of numbers such as durations. A null list has length 0. For
            `Groups`, name any column: a group's length is its number of rows.
        budget: A batch's rows times its longest length are at most this. A longer row is a `DataError`.
        max_rows: No batch has more rows than this, however short they are.
    """

    column: str
    budget: float
    _: KW_ONLY
    max_rows: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise TypeError(f"ByLength takes the name of a column, not {self.column!r}.")
        if isinstance(self.budget, bool) or not isinstance(self.budget, Real):
            raise TypeError(f"budget must be a number, not {self.budget!r}.")
        if not 0 < self.budget <= MAX_LENGTH:
            raise ValueError(f"budget must be above 0 and at most {MAX_LENGTH:.3g}, not {self.budget}.")
        if self.max_rows is not None:
            object.__setattr__(self, "max_rows", whole_number("max_rows", self.max_rows, minimum=1))


class LengthPlanner:
    """Plans a loader's epochs. No seed means no shuffle."""

    def __init__(
        self,
        by_length: ByLength,
        recipe: Recipe,
        seed: int | None,
        is_full: bool,
        stripes: Stripes | None,
        window_rows: int,
    ) -> None:
        self._by_length, self._seed, self._is_full, self._stripes = by_length, seed, is_full, stripes
        mixture, self._indexes = recipe.mixture, list[LengthIndex]()
        if mixture.rows > _MOST_ROWS:
            raise ValueError(
                f"An epoch has {mixture.rows:,} rows, beyond the limit of {_MOST_ROWS:,} for ByLength. "
                "Use a Mix with fewer rows=, whose sources go on from epoch to epoch."
            )
        for name, rows in mixture.sources.items():
            with mixture.naming(name):
                self._indexes.append(self._read(rows))
        self.mean_rows = self._mean_rows(mixture.weights or [1])
        self.use(recipe, {}, window_rows)

    def use(self, recipe: Recipe, earlier: dict[int, SourceRows], window_rows: int) -> None:
        """Plan from now on with this size of window, and with the rows that some sources had earlier."""
        self._earlier = {number: self._read(rows) for number, rows in earlier.items()}
        self._recipe, self._window_rows = recipe, window_rows
        self._deals = Recent[tuple[Position, tuple[LengthCut, ...]], Deal](4)
        self._first_pools = Recent[tuple[bool, int], Pools](1)

    def plan(self, share: Share, position: Position) -> LengthPlan:
        wanted, lanes, tail = self._by_length, share.cut.lanes, share.cut.tail
        cut = LengthCut(lanes, column_in_state(wanted.column), float(wanted.budget), wanted.max_rows, tail)
        return LengthPlan(self._recipe.mixture.rows, share, position, cut, self._deal)

    def given(self, position: Position) -> list[int]:
        """Return the rows that each source has given in a position's epoch, over all ranks."""
        cuts = position.length_cuts
        return self._deal(position, cuts).left_after(cuts[-1].steps).given.tolist() if cuts else []

    def _read(self, rows: SourceRows) -> LengthIndex:
        if isinstance(rows, PackedRows):
            raise ValueError(
                "The rows of a TokenDataset all have seq_len tokens, so give batch_size a number. "
                "For ByLength, give the Parquet files themselves, with columns of Padded lists."
            )
        name, budget = self._by_length.column, float(self._by_length.budget)
        lengths = row_lengths(rows, name, budget) if isinstance(rows, Selection) else group_lengths(rows, name, budget)
        return index_of(lengths, int(rows.group_rows.sum()))

    def _index_of(self, source: int, is_earlier: bool) -> LengthIndex:
        return self._earlier[source] if is_earlier else self._indexes[source]

    def _mean_rows(self, weights: list[int]) -> int:
        batches_per_row = 0.0
        for weight, (classes, longest) in zip(weights, self._indexes, strict=True):
            capacity = capacities(longest, float(self._by_length.budget), self._by_length.max_rows)
            found, counts = Histogram.of(classes)
            batches = max(np.sum(counts / capacity[found]), 1)
            batches_per_row += weight / sum(weights) * batches / max(len(classes), 1)
        return max(1, round(1 / batches_per_row))

    def _deal(self, position: Position, cuts: tuple[LengthCut, ...]) -> Deal:
        """Return the deal under the last of these cuts."""
        top = replace(position, length_cuts=(), just_ended=False)
        return self._deals.get((top, (*cuts[:-1], cuts[-1].after(0))), self._replay, top, cuts)

    def _replay(self, top: Position, cuts: tuple[LengthCut, ...]) -> Deal:
        key = partial(hashing.key, hashing.BY_LENGTH, self._seed or 0, top.epoch)
        pools, least = self._pools(top, cuts[0])
        deal = Deal(pools, Left.whole(pools), cuts[0], key(0), least)
        for number, cut in enumerate(cuts[1:], 1):
            deal = Deal(pools, deal.left_after(cuts[number - 1].steps), cut, key(number))
        return deal

    def _pools(self, top: Position, cut: LengthCut) -> tuple[Pools, int]:
        """Return the pools of an epoch that begins with this cut, and the fewest batches that it is to have."""
        proportions, window_rows = self._recipe.mixture.proportions, self._window_rows
        one_lane = EpochPlan(proportions.rows, ONE_LANE, top)
        stripes = self._stripes.for_plan(one_lane, window_rows) if self._stripes else [0] * len(self._indexes)
        ordering = ordering_of(self._recipe, self._seed, window_rows, stripes)
        if proportions.weights is not None:
            return Pools(ordering, top, self._is_full, self._index_of), 0
        cycle = proportions.quotas(top)[0].cycle
        its_stripes = top.stripes_of(cycle, stripes[0])
        ordering = ordering._replace(proportions=Proportions(cycle.rows, [cycle.rows], None), stripes=[its_stripes])
        first = self._first_pools.get((bool(cycle.files), its_stripes), self._plain_pools, ordering, cycle, 0)
        usual = usual_batches(first, cut)
        if not top.epoch or self._seed is None:
            return first, usual
        own = self._plain_pools(ordering, cycle, top.epoch)
        # Epochs keep one length, so one whose own pools need more batches takes those of the first.
        fits = batches_needed(own, Left.whole(own), cut).sum() <= usual
        return (own if fits else first), usual

    def _plain_pools(self, ordering: Ordering, cycle: Cycle, epoch: int) -> Pools:
        """Return the pools that a cycle's rows would have in any epoch."""
        position = Position(epoch, cycles=(replace(cycle, number=epoch, start=epoch * cycle.rows),))
        return Pools(ordering, position, self._is_full, self._index_of)


def check_batching(saved: Position, batch_size: int | ByLength) -> None:
    """Refuse a state from the middle of an epoch whose batches were of another kind."""
    advice = f"Finish epoch {saved.epoch} as it began, or call set_epoch({saved.epoch + 1}) and load no state."
    if not isinstance(batch_size, ByLength):
        if saved.length_cuts:
            raise StateError(
                f"The state was saved with batch_size=ByLength(...), and this loader has a number. {advice}"
            )
    elif saved.cuts:
        raise StateError(f"The state was saved with a number as batch_size, and this loader has ByLength. {advice}")
    elif any(cut.column != column_in_state(batch_size.column) for cut in saved.length_cuts):
        raise StateError(f"The state was saved with ByLength of another column than {batch_size.column!r}. {advice}")
