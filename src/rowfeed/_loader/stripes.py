"""How many stripes each source is shuffled in: as a saved state says, or else as its data needs.

A cycle ends in the order in which it began, so a state has a letter for the current cycle of each source. Later
cycles get what the loader finds, since the files, the columns or the window may have changed. Batches by length are
planned for a whole epoch, so their state has a second letter for each source, for the later cycles of that epoch.
"""

from dataclasses import replace

from rowfeed._engine.recipe import Recipe
from rowfeed._engine.table_source import TableSource
from rowfeed._order.plan import EpochPlan
from rowfeed._order.position import Position, SavedStripes
from rowfeed._order.quotas import Proportions, draws_made
from rowfeed._order.state import NOT_BEGUN, STRIPE_LETTERS, UNSTRIPED_EPOCH, State
from rowfeed._tables.sortedness import stripes_needed


class Stripes:
    """Looks at each source's data once for a size of window, and only when the answer matters."""

    def __init__(self, recipe: Recipe) -> None:
        self._proportions = recipe.mixture.proportions
        self._tables = {
            number: (source.selection, source.columns, source.group_size)
            for number, source in enumerate(recipe.sources)
            if isinstance(source, TableSource)
        }
        self._found: dict[tuple[int, int], int] = {}

    def for_plan(self, plan: EpochPlan, window_rows: int) -> list[int]:
        """Return the stripes of each source's new cycles, in this plan's epoch and the following ones."""
        has_one_lane = not plan.position.stages and all(cut.lanes == 1 for cut in plan.cuts)
        # A window that holds all rows has the same order with any number of stripes.
        return [
            0 if has_one_lane and rows <= window_rows else self._needed(number, window_rows)
            for number, rows in enumerate(self._proportions.source_rows)
        ]

    def letters(self, position: Position, window_rows: int) -> str:
        """Return a state's letters, or none if its whole epoch has no stripes."""
        needed = [self._needed(number, window_rows) for number in range(len(self._proportions.source_rows))]
        if not any(needed) and not any(saved.stripes for saved in position.stripes):
            return ""
        settled, totals = self._proportions.settled(position, is_full=False)
        made, lasts = draws_made(totals, settled, is_full=False), _last_cycles(self._proportions, position)
        letters = later = ""
        for number, cycle in enumerate(settled.cycles):
            is_drawn_from = number < len(needed)
            usual = needed[number] if is_drawn_from else 0
            stripes = position.stripes_of(cycle, usual)
            at_end = position.stripes_of(replace(cycle, number=lasts.get(cycle.slot, cycle.number)), usual)
            later += STRIPE_LETTERS[at_end]
            if not stripes and not at_end:
                letters += UNSTRIPED_EPOCH
            elif is_drawn_from and cycle.start == made[number] and not position.length_cuts:
                letters += NOT_BEGUN
            else:
                letters += STRIPE_LETTERS[stripes]
        if not letters.strip(UNSTRIPED_EPOCH):
            return ""
        return letters + later if position.length_cuts else letters

    def restored(self, position: Position, state: State) -> Position:
        """Return the position at which a state goes on, with the stripes that it must keep."""
        proportions, counts = self._proportions, {letter: count for count, letter in STRIPE_LETTERS.items()}
        cycles = state.position.cycles or proportions.settled(position, is_full=False)[0].cycles
        lasts, kept = _last_cycles(proportions, position), []
        now = {
            quota.cycle.slot: (quota.cycle, rows)
            for quota, rows in zip(proportions.quotas(position), proportions.source_rows, strict=True)
        }
        for cycle, letter in zip(cycles, state.stripes or UNSTRIPED_EPOCH * len(cycles), strict=False):
            if letter in counts:
                kept.append(SavedStripes(cycle.slot, counts[letter], cycle.number))
            elif letter == UNSTRIPED_EPOCH:
                current, rows = now.get(cycle.slot, (cycle, cycle.rows))
                if current.files:
                    kept.append(SavedStripes(cycle.slot, 0, cycle.number))
                elif rows == cycle.rows:
                    kept.append(SavedStripes(cycle.slot, 0, lasts[cycle.slot]))
        for cycle, letter in zip(cycles, state.stripes[len(cycles) :], strict=False):
            kept.append(SavedStripes(cycle.slot, counts[letter], lasts.get(cycle.slot, cycle.number)))
        return replace(position, stripes=tuple(kept))

    def _needed(self, number: int, window_rows: int) -> int:
        if number in self._tables and (number, window_rows) not in self._found:
            selection, columns, group_size = self._tables[number]
            by_column = stripes_needed(selection, columns, int(window_rows * group_size))
            self._found[number, window_rows] = max(by_column.values(), default=0)
        return self._found.get((number, window_rows), 0)


def _last_cycles(proportions: Proportions, position: Position) -> dict[int, int]:
    """Return, by its slot, the number of the last cycle that each source draws from in a position's epoch."""
    quotas = proportions.quotas(position)
    return {
        quota.cycle.slot: quota.cycle.containing(quota.stop - 1, rows).number
        for quota, rows in zip(quotas, proportions.source_rows, strict=True)
    }
