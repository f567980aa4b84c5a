"""Says which of each source's draws an epoch makes, and how far they have come.

Draws are numbered as if the mix had always been what it is now. A change only shifts the sources' cycles along
those numbers. A plain dataset is one source with all the weight.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rowfeed._order.interleaving import Interleaving, quotas
from rowfeed._order.lanes import Cut, cut_sizes
from rowfeed._order.position import Cycle, Position, Stage


class Quota(NamedTuple):
    """Draws `first` to `stop` of a source, and the cycle that they begin or go on with."""

    first: int
    stop: int
    cycle: Cycle

    @property
    def total(self) -> int:
        return self.stop - self.first


class Proportions(NamedTuple):
    """All that the arithmetic knows of a loader's sources."""

    rows: int  # in a usual epoch
    source_rows: Sequence[int]
    weights: Sequence[int] | None

    def quotas(self, position: Position) -> list[Quota]:
        """Return the sources' draws in the rows that a position's cuts divide."""
        end = (position.epoch + 1) * self.rows
        start = end - (self.rows if position.rows is None else position.rows)
        cycles = position.cycles or [Cycle(slot, rows) for slot, rows in enumerate(self.source_rows)]
        edges = (quotas(self.weights or [1], edge) for edge in (start, end))
        return [
            Quota(first, stop, cycle.containing(first, rows))
            for first, stop, cycle, rows in zip(*edges, cycles, self.source_rows, strict=False)
        ]

    def settled(self, position: Position, is_full: bool) -> tuple[Position, list[int]]:
        """Return the position as a state holds it, and each source's quota.

        It has the cycles that the sources are in by now, with their draws counted from the quotas' first ones.
        """
        found = self.quotas(position)
        totals = [quota.total for quota in found]
        cycles, made = [], draws_made(totals, position, is_full)
        for quota, count, rows in zip(found, made, self.source_rows, strict=True):
            cycle = quota.cycle.containing(quota.first + count, rows)
            cycles.append(replace(cycle, start=cycle.start - quota.first))
        # These sources have no gaps left to fill.
        done = {
            now.slot
            for was, now in zip(position.cycles, cycles, strict=False)
            if now.number != was.number or not has_gaps(position.stages, now, 0)
        }
        stages = stages_without(position.stages, done)
        return replace(position, cycles=(*cycles, *position.cycles[len(cycles) :]), stages=stages), totals


def draws_made(totals: Sequence[int], position: Position, is_full: bool) -> list[int]:
    """Return how many of its quota each source has given, over all ranks."""
    rows, cuts = sum(totals), position.cuts
    if not cuts:
        return [0] * len(totals)
    if is_full or len(totals) == 1:
        # What all lanes have given is then what a single one would have.
        cuts = (Cut(1, rows - cuts[-1].left(cut_sizes(rows, cuts)[-1]), "pad", steps=1),)
    left = list(totals)
    for cut, size in zip(cuts, cut_sizes(rows, cuts), strict=True):
        interleaving = Interleaving.of(cut, left, position.epoch)
        taken = interleaving.taken(cut, size, cut.steps)
        left = [count - int(interleaving.drawn(source, taken).sum()) for source, count in enumerate(left)]
    return [total - count for total, count in zip(totals, left, strict=True)]


def has_gaps(stages: Sequence[Stage], cycle: Cycle, first: int) -> bool:
    """Whether a quota that begins with this draw finds places of the cycle that some stage's lanes left out."""
    return any(
        first - cycle.start < min(quota.first + quota.total, cycle.rows)
        for stage in stages
        for quota in stage.quotas
        if quota.slot == cycle.slot and quota.first is not None
    )


def stages_without(stages: Sequence[Stage], slots: set[int]) -> tuple[Stage, ...]:
    """Forget the gaps of the sources with these slots, and return the stages in which some other source has gaps."""
    kept = []
    for stage in stages:
        its_quotas = tuple(quota._replace(first=None) if quota.slot in slots else quota for quota in stage.quotas)
        if any(quota.first is not None for quota in its_quotas):
            kept.append(stage._replace(quotas=its_quotas))
    return tuple(kept)
