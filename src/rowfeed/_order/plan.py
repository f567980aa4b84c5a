"""One rank's share of what is left of an epoch."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from rowfeed._order.lanes import Cut, continued, places_to_come, rows_left
from rowfeed._order.state import Position
from rowfeed._order.windows import Counts, EpochOrder, Part


@dataclass(frozen=True)
class Share:
    """How a job cuts its epochs, and which lanes are this rank's."""

    cut: Cut
    lanes: range

    @classmethod
    def of(cls, rank: int, world_size: int, lanes: int | None, batch_size: int, tail: str) -> "Share":
        lanes = lanes or world_size
        if lanes % world_size:
            raise ValueError(f"lanes={lanes} must be a multiple of the world size, {world_size}.")
        mine = lanes // world_size
        if batch_size % mine:
            raise ValueError(
                f"lanes={lanes} must divide the global batch, which is {batch_size} rows times {world_size} rank(s)."
            )
        return cls(Cut(lanes, batch_size // mine, tail), range(rank * mine, (rank + 1) * mine))


class EpochPlan:
    """The steps from `position` to the end of its epoch. They are numbered from 0 here."""

    def __init__(
        self, group_rows: Counts, seed: int | None, window_rows: int, share: Share, position: Position
    ) -> None:
        self.position, self.share = position, share
        self._group_rows, self._seed, self._window_rows = group_rows, seed, window_rows
        self.rows = int(group_rows.sum())
        self._cuts = continued(position.cuts, share.cut)
        self._cut, self._cut_rows = self._cuts[-1], rows_left(self.rows, self._cuts[:-1])
        self.steps = self._cut.total_steps(self._cut_rows) - self._cut.steps

    def check(self) -> None:
        if self._cut.leaves_a_batch_empty(self._cut_rows):
            rows = f"The {self._cut_rows:,} rows" + (" that are left of this epoch" if self.position.cuts else "")
            raise ValueError(
                f"{rows} cannot give {self._cut.lanes} ranks or lanes the same number of batches of at most "
                f"{self._cut.batch}, with none empty. Use tail='pad' to keep every row, or tail='drop'."
            )

    def following(self) -> "EpochPlan":
        return EpochPlan(self._group_rows, self._seed, self._window_rows, self.share, self.after(self.steps))

    def after(self, steps: int) -> Position:
        if steps >= self.steps:
            return Position(self.position.epoch + 1, just_ended=True)
        if not steps:
            return self.position
        return Position(self.position.epoch, (*self._cuts[:-1], self._cut.after(self._cut.steps + steps)))

    def lane_rows(self, lane: int, start: int, stop: int) -> list[int]:
        """The rows that a lane gives in each of these steps, without padding."""
        done = self._cut.steps
        # Only the last two steps can be short.
        full = max(0, min(stop, self.steps - 2) - start)
        taken = [self._cut.taken(self._cut_rows, lane, done + step) for step in range(start + full, stop + 1)]
        return [self._cut.batch] * full + [after - before for before, after in pairwise(taken)]

    def parts(self, lane: int) -> Iterator[Part]:
        return self._order.parts(places_to_come(self.rows, self._cuts, lane))

    @cached_property
    def _order(self) -> EpochOrder:
        return EpochOrder(self._group_rows, self._seed, self.position.epoch, self._cuts[0].lanes, self._window_rows)
