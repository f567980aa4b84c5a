"""How many rows a loader shuffles together: as asked, as saved, or as its memory allows."""

from rowfeed._engine.recipe import Recipe
from rowfeed._errors import StateError, warn
from rowfeed._order.plan import EpochPlan
from rowfeed._order.windows import GROUPS_PER_WINDOW, MAX_WINDOW_ROWS, default_window_rows
from rowfeed._runtime.arguments import size_text


class WindowSize:
    def __init__(self, asked: int | None, shuffle: bool, memory: int, lanes: int, recipe: Recipe) -> None:
        # Unshuffled, a window is only the size of a read.
        self._asked = min(asked, MAX_WINDOW_ROWS) if asked and shuffle else None
        self._memory, self._row_bytes = memory, recipe.window_row_bytes
        self.rows = self._own = self._asked or default_window_rows(memory, *recipe.nominal_size, lanes)
        self._may_warn = shuffle

    def adopt(self, saved: int, plan: EpochPlan, must_fit: bool) -> None:
        """Take a saved state's size, on which its order depends."""
        if self._asked:
            raise StateError(f"The state has window_rows={saved}, but this loader has {self._asked}. Leave it out.")
        if must_fit and saved > self._own and (needed := self._memory_for(saved, plan)) > self._memory:
            raise StateError(
                f"The state has window_rows={saved}, which needs memory={size_text(needed)}, but this loader has "
                f"memory={size_text(self._memory)}, for window_rows={self._own}. Raise memory=, or give "
                f"window_rows={saved} to decode each window in several passes."
            )
        self.rows, self._may_warn = saved, self._may_warn or saved > self._own

    def warn_once(self, plan: EpochPlan) -> None:
        if not self._may_warn:
            return
        self._may_warn, memory = False, size_text(self._memory)
        if (self._asked or self.rows > self._own) and (needed := self._memory_for(self.rows, plan)) > self._memory:
            warn(
                f"window_rows={self.rows} does not fit memory={memory}, so each window is decoded in several "
                f"passes. For full speed, give memory={size_text(needed)}."
            )
        elif not self._asked and self.rows < min(_lane_rows(plan), max(plan.share.cut.batch, GROUPS_PER_WINDOW)):
            warn(f"memory={memory} is too small to mix well: only {self.rows} rows are shuffled together.")

    def _memory_for(self, rows: int, plan: EpochPlan) -> int:
        """Return the least budget in which a window is filled at once. See `Budget.window`."""
        return int(min(rows, _lane_rows(plan)) * self._row_bytes * len(plan.share.lanes) * 16 / 5)


def _lane_rows(plan: EpochPlan) -> int:
    return -(-plan.rows // plan.share.cut.lanes)
