"""A loader's place in its order.

Until the files or the mix change, that is an epoch and its cuts, and all else follows from the loader's arguments.
After a change, a position also says how far each source had come, so that it can go on from there.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from rowfeed._order.file_sets import FileSet
from rowfeed._order.lanes import Cut, LengthCut


@dataclass(frozen=True)
class Cycle:
    """One pass of a source through its rows. A plain dataset makes one in each epoch."""

    slot: int  # keys the source's shuffles. It is the source's position in the mix in which it first stood.
    rows: int
    number: int = 0
    before: int = 0  # the rows of all earlier cycles
    start: int = 0  # the number of its first draw
    name: str = ""
    # If set, the cycle began on these files and ends on them, although the source has more by now.
    files: FileSet | None = None
    repeats: int = 0  # so many cycles after it have the same rows

    @property
    def stop(self) -> int:
        return self.start + self.rows

    @property
    def repeats_stop(self) -> int:
        return self.stop + self.repeats * self.rows

    def containing(self, draw: int, rows: int) -> "Cycle":
        """Return this cycle, or the later one that has this draw. Later ones have `rows` rows."""
        if draw < self.stop or not rows:
            return self
        if self.repeats:
            passed = min((draw - self.start) // self.rows, self.repeats)
            later = replace(self, number=self.number + passed, repeats=self.repeats - passed)
            shift = passed * self.rows
            return replace(later, before=self.before + shift, start=self.start + shift).containing(draw, rows)
        passed = (draw - self.stop) // rows
        before, start = (edge + passed * rows for edge in (self.before + self.rows, self.stop))
        return Cycle(self.slot, rows, self.number + 1 + passed, before, start, self.name)


class StageQuota(NamedTuple):
    """A source's draws in a stage."""

    slot: int
    total: int
    # The first, counted from the start of the source's cycle. None if the stage no longer matters to the source.
    first: int | None


class Stage(NamedTuple):
    """A part of an epoch that a change of the mix cut short. Its lanes left gaps in the sources' cycles."""

    epoch: int
    quotas: tuple[StageQuota, ...]
    cuts: tuple[Cut, ...]


class SavedStripes(NamedTuple):
    """The stripes that a loaded state has fixed for a source's cycles, up to the one with number `last`."""

    slot: int
    stripes: int
    last: int


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    cuts: tuple[Cut, ...] = ()
    # The epoch before this one was read to its end, and nothing since.
    just_ended: bool = False
    # The rows that the cuts divide, if a change has made them other than an epoch's usual rows.
    rows: int | None = None
    earlier_steps: int = 0  # of this epoch, before the mix changed
    # A cycle of each source in turn, and then of those that are left out for now. Empty if nothing has changed.
    cycles: tuple[Cycle, ...] = ()
    stages: tuple[Stage, ...] = ()
    stripes: tuple[SavedStripes, ...] = ()
    # In place of `cuts`, for batches by length. All else then describes the start of the epoch.
    length_cuts: tuple[LengthCut, ...] = ()

    @property
    def steps(self) -> int:
        return self.earlier_steps + sum(cut.steps for cut in self.cuts or self.length_cuts)

    def stripes_of(self, cycle: Cycle, usual: int) -> int:
        """Return the stripes of a cycle, given those that its source's data needs."""
        saved = (each.stripes for each in self.stripes if each.slot == cycle.slot and cycle.number <= each.last)
        return next(saved, usual)

    def top_of(self, epoch: int, just_ended: bool = False) -> "Position":
        """Return the start of another epoch. Going back forgets all changes, as a new loader would."""
        if epoch <= self.epoch:
            return Position(epoch)
        return replace(self, epoch=epoch, cuts=(), length_cuts=(), just_ended=just_ended, rows=None, earlier_steps=0)
