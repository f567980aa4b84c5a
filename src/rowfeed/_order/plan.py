"""One rank's share of what is left of an epoch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from rowfeed._order.lanes import Cut, continued, cut_sizes, places_to_come
from rowfeed._order.position import Position
from rowfeed._order.state import MAX_LANES
from rowfeed._order.stripes import epoch_order
from rowfeed._order.windows import Counts, Part


@dataclass(frozen=True)
class Share:
    """How a job cuts its epochs, and which lanes are this rank's."""

    cut: Cut
    lanes: range

    @classmethod
    def of(cls, rank: int, world_size: int, lanes: int | None, batch_size: int, tail: str) -> "Share":
        lanes = lanes or world_size
        if lanes > MAX_LANES:
            raise ValueError(f"There can be at most {MAX_LANES:,} ranks or lanes, not {lanes:,}.")
        if lanes % world_size:
            raise ValueError(f"lanes={lanes} must be a multiple of the world size, {world_size}.")
        mine = lanes // world_size
        if batch_size % mine:
            raise ValueError(
                f"lanes={lanes} must divide the global batch, which is {batch_size} rows times {world_size} rank(s)."
            )
        return cls(Cut(lanes, batch_size // mine, tail), range(rank * mine, (rank + 1) * mine))


class EpochPlan:
    """The steps from `position` to the end of its epoch, where a usual one has `rows` rows. They count from 0."""

    has_equal_epochs = True  # all that follow have the same number of steps

    def __init__(self, rows: int, share: Share, position: Position) -> None:
        self._usual_rows, self.share, self.position = rows, share, position
        self.rows = rows if position.rows is None else position.rows
        self.cuts = continued(position.cuts, share.cut)
        self._cut, self._cut_rows = self.cuts[-1], cut_sizes(self.rows, self.cuts)[-1]
        self.steps = self._cut.total_steps(self._cut_rows) - self._cut.steps

    def check(self) -> None:
        if self._cut.leaves_a_batch_empty(self._cut_rows):
            rows = f"The {self._cut_rows:,} rows" + (" that are left of this epoch" if self.position.steps else "")
            raise ValueError(
                f"{rows} cannot give {self._cut.lanes} ranks or lanes the same number of batches of at most "
                f"{self._cut.batch}, with none empty. Use tail='pad' to keep every row, or tail='drop'."
            )

    @property
    def why_empty(self) -> str:
        """Why an epoch that has rows has no steps."""
        return f"its {self.rows:,} rows are fewer than one global batch of {self._cut.lanes * self._cut.batch:,}"

    def following(self, epochs: int = 1) -> "EpochPlan":
        position = self.position.top_of(self.position.epoch + epochs, just_ended=True)
        return EpochPlan(self._usual_rows, self.share, position)

    @property
    def end(self) -> Position:
        return self.position.top_of(self.position.epoch + 1, just_ended=True)

    def after(self, steps: int) -> Position:
        if not steps:
            return self.position
        if steps == self.steps:
            return self.end
        cuts = (*self.cuts[:-1], self._cut.after(self._cut.steps + steps))
        return replace(self.position, cuts=cuts, just_ended=False)

    def taken(self, lane: int, step: int) -> int:
        """The rows that a lane has given before this step, since the last resize."""
        return self._cut.taken(self._cut_rows, lane, self._cut.steps + step)

    def given(self, step: int, lane: int = 0) -> int:
        """Return the epoch's rows before a lane's part of a step: those of all earlier steps, and of lower lanes."""
        cut, rows = self._cut.after(self._cut.steps + step), self._cut_rows
        in_step = cut.taken_before(rows, lane, cut.steps + 1) - cut.taken_before(rows, lane, cut.steps)
        return self.rows - cut.left(rows) + in_step

    def lane_rows(self, lane: int, start: int, stop: int) -> list[int]:
        """The rows that a lane gives in each of these steps, without padding."""
        # Only the last two steps can be short.
        full = min(stop, self.steps - 2) - start
        if full == stop - start:
            return [self._cut.batch] * full
        taken = [self.taken(lane, step) for step in range(start + max(full, 0), stop + 1)]
        return [self._cut.batch] * full + [after - before for before, after in pairwise(taken)]

    def sizes(self, step: int, steps: int) -> Counts:
        """Return [steps, lanes]: the rows that each of this rank's lanes gives in these steps, or in the first few."""
        sizes = np.full((steps, len(self.share.lanes)), min(self._cut.batch, self.rows))
        # Only an epoch's last two steps can be short.
        if step + steps > self.steps - 2:
            sizes.T[:] = [self.lane_rows(lane, step, step + steps) for lane in self.share.lanes]
        return sizes

    def bounds(self, sizes: Counts) -> tuple[list[int], int | None, list[int]]:
        """Return the real rows in steps of these sizes, the size to which a lane's rows are padded, and the bounds."""
        steps, lanes = sizes.shape
        real_rows = sizes.sum(axis=1).tolist()
        room = self._cut.batch if self._cut.tail == "pad" else None
        step_rows = [room * lanes] * steps if room else real_rows
        return real_rows, room, list(accumulate(step_rows, initial=0))

    def parts(
        self, group_rows: Counts, seed: int | None, window_rows: int, is_earlier: bool = False, stripes: int = 0
    ) -> list[Iterator[Part]]:
        """For each of this rank's lanes, the rows that it has yet to give. No seed means no shuffle."""
        order = epoch_order(group_rows, seed, self.position.epoch, window_rows, is_earlier, stripes)
        first = self.cuts[0]
        edges = [first.lane_start(self.rows, lane) for lane in range(first.lanes + 1)]
        return [order.parts(places_to_come(self.rows, self.cuts, lane), edges) for lane in self.share.lanes]
