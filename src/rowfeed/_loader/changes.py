"""Saves a loader's position, and finds it again in files and mixes that may have changed since.

Each source ends the cycle that it is in on the files with which that began, and takes new files into its next one.
A new mix ends the current stage of the epoch. The rest of the epoch is then drawn with the new shares, and each
source first fills the gaps that the lanes of that stage left.

A state that was saved while a stream's last tokens were dropped is a change of the same kind: the source has gained
a row. Every cycle that begins in that state's epoch stays without it.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from rowfeed._errors import DataError, StateError, printable, warn
from rowfeed._mix import Mixture, SourceName, SourceRows
from rowfeed._order.file_sets import FileSet, check_of
from rowfeed._order.position import Cycle, Position, Stage, StageQuota
from rowfeed._order.quotas import draws_made, has_gaps, stages_without
from rowfeed._order.state import State, name_in_state
from rowfeed._runtime.arguments import counted
from rowfeed._tables.filters.split_hash import BY_FILE
from rowfeed._tokens.packed_rows import PackedRows

_MOST_BYTES = 1000
_CONTINUE = "Loader(..., on_change='continue')"
_SAME_ARGUMENTS = "Use the data and arguments that it was saved with"
_BY_POSITION = (
    "If it was saved with a split by position, as earlier releases made by default, give split(..., by=RowIndex()) to "
    "go on. Under another split, the run would be evaluated on rows that it has trained on."
)
_BY_FLOATS = (
    "If an earlier release saved it with a split by whole floats, which now go where integers do, finish the run with "
    "that release: going on would train on held-out rows."
)


def save(
    mixture: Mixture, identity: Mapping[str, Any], window_rows: int, position: Position, continues: bool, stripes: str
) -> dict[str, Any]:
    """Return the state of a position, as a dict.

    To stay small, the state of a large mix that never changed leaves out its sources. A loader that `continues`
    after changes needs them, and always keeps them.
    """
    whole = _state(mixture, identity, window_rows, position)
    state = replace(whole, stripes=stripes).as_dict()
    if continues or len(json.dumps(state | {"cuts": ""})) <= _MOST_BYTES:
        return state
    bare = Position(position.epoch, position.cuts, position.just_ended, length_cuts=position.length_cuts)
    is_unchanged = position.rows is None and _state(mixture, identity, window_rows, bare).as_dict() == whole.as_dict()
    return State(identity, window_rows, bare, stripes=stripes).as_dict() if is_unchanged else state


def _state(mixture: Mixture, identity: Mapping[str, Any], window_rows: int, position: Position) -> State:
    settled, totals = mixture.proportions.settled(position, identity["shuffle"] == "full")
    cycles = [
        replace(cycle, name=name_in_state(name), files=cycle.files or files)
        for cycle, name, files in zip(settled.cycles, mixture.sources, mixture.file_sets, strict=False)
    ]
    return State(identity, window_rows, replace(settled, cycles=(*cycles, *settled.cycles[len(cycles) :])), totals)


def progress(
    mixture: Mixture, position: Position, is_full: bool, by_length: Sequence[int]
) -> dict[SourceName, dict[str, Any]]:
    """Return each source's rows and passes so far, over all ranks. `by_length` has those that cuts by length took."""
    settled, totals = mixture.proportions.settled(position, is_full)
    cycles = _from_now(settled, totals, is_full)
    cycles[: len(by_length)] = [
        replace(each, start=each.start - rows) for each, rows in zip(cycles, by_length, strict=False)
    ]
    by_name = {cycle.name: cycle for cycle in cycles[len(totals) :]}
    by_name |= dict(zip(map(name_in_state, mixture.sources), cycles, strict=False))
    found = {name: by_name.get(name_in_state(name), Cycle(0, 0)) for name in mixture.names}
    return {
        name: {"rows": cycle.before - cycle.start, "passes": cycle.number - cycle.start / max(cycle.rows, 1)}
        for name, cycle in found.items()
    }


def restore(
    state: State, mixture: Mixture, identity: Mapping[str, Any], continues: bool
) -> tuple[Position, dict[int, SourceRows]]:
    """Return where a loader goes on, and the earlier rows of those sources that are to end a cycle on them."""
    differences, lacks_short_rows = state.differences(identity), False
    if differences and (without := _as_saved_without_short_rows(state, mixture, identity)):
        state, differences, lacks_short_rows = without, {}, True
    values = f"The state belongs to another loader: {'; '.join(differences.values())}."
    splits_by_file = any(side.by_file for rows in mixture.sources.values() for side in rows.sides)
    if "selection" in differences and splits_by_file and BY_FILE not in str(state.identity["selection"]):
        values += f" {_BY_POSITION}"
    is_mix = str(state.identity["selection"]).startswith("mix of ")
    if differences.keys() & {"shuffle", "seed"} or is_mix != (mixture.weights is not None):
        raise StateError(f"{values} {_SAME_ARGUMENTS}.")
    if differences and is_mix and state.position.length_cuts:
        raise StateError(
            f"{values} With ByLength, a Mix can change only between epochs. {_SAME_ARGUMENTS} until epoch "
            f"{state.position.epoch} ends, and load the state from there into {_CONTINUE}."
        )
    if not state.totals:
        if _has_identity(state, mixture, identity):
            return state.position, {}
        raise StateError(
            f"{values} {_SAME_ARGUMENTS}. It has version 1, which does not describe its sources. To go on after new "
            f"files or with a new mix, load it into {_CONTINUE} on the old data, and use the state that this "
            "loader saves."
        )
    change = _Change(state, mixture, not differences, lacks_short_rows)
    opening = [values] if differences else []
    if change.refusals:
        raise StateError(" ".join(opening + change.refusals))
    if not continues and (differences or change.losses):
        if change.losses:
            advice = f"{_SAME_ARGUMENTS}. With {_CONTINUE}: {' '.join(change.losses)}"
        else:
            advice = f"To go on with every row once, give {_CONTINUE}."
        raise StateError(" ".join([*opening, *change.news, advice]))
    for message in change.losses:
        warn(message)
    return change.position, change.earlier


def _has_identity(state: State, mixture: Mixture, identity: Mapping[str, Any]) -> bool:
    """Whether a state was saved for these rows. Version 1 also counts the files that a filter leaves out."""
    if not state.differences({**identity, **mixture.identity}):
        return True
    with suppress(DataError):
        return not state.totals and not state.differences({**identity, **mixture.unpruned_identity()})
    return False


def _as_saved_without_short_rows(state: State, mixture: Mixture, identity: Mapping[str, Any]) -> State | None:
    """Return the state with its sources described, if it was saved for these streams without their short last rows."""
    sources = {name: _without_short_row(rows) for name, rows in mixture.sources.items()}
    rows = mixture.rows if mixture.weights else int(sources[0].group_rows.sum())
    then = replace(mixture, sources=sources, rows=rows)
    if sources == mixture.sources or not _has_identity(state, then, identity):
        return None
    return state if state.totals else _state(then, state.identity, state.window_rows, state.position)


def _without_short_row(rows: SourceRows) -> SourceRows:
    return rows.without_short_row() if isinstance(rows, PackedRows) else rows


def _from_now(position: Position, totals: Sequence[int], is_full: bool) -> list[Cycle]:
    """Return a settled position's cycles, with their draws counted from each source's next one."""
    made = draws_made(totals, position, is_full)
    made += [0] * (len(position.cycles) - len(made))
    return [replace(cycle, start=cycle.start - count) for cycle, count in zip(position.cycles, made, strict=True)]


@dataclass
class _Change:
    """Works out what a state becomes in a loader, and what there is to say about that."""

    state: State
    mixture: Mixture
    is_same: bool
    lacks_short_rows: bool  # the state was saved while those were dropped
    earlier: dict[int, SourceRows] = field(default_factory=dict)
    news: list[str] = field(default_factory=list)  # what has changed
    losses: list[str] = field(default_factory=list)  # where rows cannot come exactly once, and what happens there
    refusals: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        saved, totals = self.state.position, self.state.totals
        self._is_full = self.state.identity["shuffle"] == "full"
        # For each stream that has a short last row: the other rows, and what a state knows of them.
        self._shorter = {
            number: (shorter, FileSet.of(shorter.rules_text, shorter.signatures, shorter.group_rows))
            for number, rows in enumerate(self.mixture.sources.values())
            if (shorter := _without_short_row(rows)) is not rows
        }
        was = _from_now(saved, totals, self._is_full)
        matches = self._match(was)
        new_slots = itertools.count(max(cycle.slot for cycle in was) + 1)
        cycles = [
            self._go_on(number, matches[number]) if number in matches else Cycle(next(new_slots), rows)
            for number, rows in enumerate(self.mixture.proportions.source_rows)
        ]
        left_out = [cycle for cycle in was if cycle not in matches.values()]
        if self.mixture.weights is None:
            position = self._plain_position(was[0], cycles[0])
        else:
            self._note_sources(matches, was[: len(totals)])
            position = self._mix_position(was, cycles)
        # Cycles are counted from now, and quotas from the start of the stage.
        quotas = self.mixture.proportions.quotas(replace(position, cycles=()))
        made = draws_made([quota.total for quota in quotas], position, self._is_full)
        placed = [
            replace(cycle, start=cycle.start + quota.first + count)
            for cycle, quota, count in zip(cycles, quotas, made, strict=True)
        ]
        for number, (cycle, quota) in enumerate(zip(placed, quotas, strict=True)):
            if self.lacks_short_rows and self._is_shorter(cycle, number):
                placed[number] = replace(cycle, repeats=max(quota.stop - 1 - cycle.start, 0) // cycle.rows)
        restarted = {old.slot for number, old in matches.items() if cycles[number].number != old.number}
        self.position = replace(
            position, cycles=(*placed, *left_out), stages=stages_without(position.stages, restarted)
        )

    def _match(self, saved: Sequence[Cycle]) -> dict[int, Cycle]:
        """Return the saved cycle of each source that has one. One that was only renamed is known by its files."""
        if self.is_same:
            return dict(enumerate(saved[: len(self.state.totals)]))
        names, files = list(map(name_in_state, self.mixture.sources)), self.mixture.file_sets
        matches, unmatched = dict[int, Cycle](), list(saved)
        for needs_name, needs_files in (True, True), (False, True), (True, False):
            for number in sorted(set(range(len(names))) - matches.keys()):
                for cycle in unmatched:
                    has_files = _are_same(cycle, files[number]) or self._is_shorter(cycle, number)
                    if (not needs_name or cycle.name == names[number]) and (not needs_files or has_files):
                        matches[number] = cycle
                        unmatched.remove(cycle)
                        break
        return matches

    def _is_shorter(self, cycle: Cycle, number: int) -> bool:
        """Whether a cycle has all of a source's rows but its short last one."""
        return number in self._shorter and _are_same(cycle, self._shorter[number][1])

    def _go_on(self, number: int, cycle: Cycle) -> Cycle:
        """Return the cycle in which a source goes on."""
        name, rows = list(self.mixture.sources.items())[number]
        saved, present, size = cycle.files, self.mixture.file_sets[number], self.mixture.proportions.source_rows[number]
        subject = "The dataset" if self.mixture.weights is None else printable(f"Source {name!r}")
        assert saved
        if saved.rules != present.rules:
            can_restart = self.mixture.weights is not None and not rows.sides
            advice = ", or give it a new name, under which it starts afresh" if can_restart else ""
            self.refusals.append(f"{subject} has another filter, split or packing. {_SAME_ARGUMENTS}{advice}.")
            return cycle
        if _are_same(cycle, present):
            return replace(cycle, files=None)
        if self._is_shorter(cycle, number):
            if not cycle.rows:
                return replace(cycle, rows=size, files=None)
            self.earlier[number] = self._shorter[number][0]
            return cycle
        kept, earlier = _earlier_rows(saved, rows)
        has_same_files = present.sums.startswith(saved.sums)
        has_other_rows = cycle.rows != size if has_same_files else bool(kept) and earlier is None
        has_begun = bool(cycle.start or self.state.position.length_cuts)
        if (has_same_files and has_begun) or (rows.sides and has_other_rows):
            problem = "has the same files, but in another order or with other rows selected"
            floats = f" {_BY_FLOATS}" if any(side.columns for side in rows.sides) else ""
            self.refusals.append(f"{subject} {problem}. {_SAME_ARGUMENTS}.{floats}")
            return cycle
        counts = f"{subject} had {counted(saved.count, 'file')} and now has {present.count:,}"
        if earlier is not None:
            first_new = next(file for at, file in enumerate(rows.files) if at >= len(kept) or kept[at] != at)
            self.news.append(f"{counts}: the first new one is {first_new}.")
        else:
            self.news.append(f"{counts}, and they are not the old ones with others added.")
        if any(side.by_position for side in rows.sides) and (earlier is None or kept[-1] >= len(kept)):
            self.refusals.append(
                f"{subject} is split by the rows' positions, and its files have changed so that held-out rows would "
                "be trained on. Keep the old files in their order, and put new ones after them: list them last, or "
                f"give them names that sort last. If no row has moved, you can also {self._other_way}."
            )
            return cycle
        if any(side.by_file for side in rows.sides) and earlier is None and not saved.contains(present):
            self.refusals.append(
                f"{counts}, and some of the old ones are gone. It is split by file and row, so if their rows now lie "
                "in other files or places, held-out rows would be trained on. Give it the old files. If no row has "
                f"moved, you can also {self._other_way}. A split by a column would stay through any change."
            )
            return cycle
        if not has_begun:
            return replace(cycle, rows=size, files=None)
        if earlier is not None:
            self.earlier[number] = earlier
            return cycle
        return self._give_up(cycle, size, counts, saved.always_finds_among(present.count))

    @property
    def _other_way(self) -> str:
        """How to start a source's next pass without a state's help."""
        if self.mixture.weights is None:
            return f"call set_epoch({self.state.position.epoch + 1}) and load no state"
        return "give the source a new name"

    def _give_up(self, cycle: Cycle, size: int, counts: str, is_certain: bool) -> Cycle:
        """Return the next cycle of a source whose current one cannot be ended."""
        epoch, is_plain = self.state.position.epoch, self.mixture.weights is None
        left = "the rows" if self.state.position.length_cuts else f"the {cycle.stop:,} rows"
        if not is_certain:
            # Another rank, whose copies of the files have other times, may have found them.
            self.news.pop()
            self.refusals.append(
                f"{counts}. Either some are gone, or too many new ones lie among the old to tell them apart, since "
                f"they were not written last. Give the loader only the old files until they are used up, or "
                f"{self._other_way}, which skips {left} that are left of them."
            )
        part = f"epoch {epoch}" if is_plain else "its current pass"
        following = f"epoch {epoch + 1}" if is_plain else "its next pass"
        self.losses.append(
            f"{counts}, and some of the old ones were removed, renamed or rewritten. So {left} that "
            f"were left of {part} are skipped, and {following} starts now, with all {size:,} rows that there are."
        )
        return Cycle(cycle.slot, size, cycle.number + 1, cycle.before - cycle.start)

    def _plain_position(self, was: Cycle, cycle: Cycle) -> Position:
        saved = self.state.position
        if cycle.number != was.number:
            return Position(saved.epoch + 1, just_ended=True)
        return replace(saved, rows=cycle.rows if cycle.files else None)

    def _mix_position(self, was: Sequence[Cycle], cycles: Sequence[Cycle]) -> Position:
        saved, totals, proportions = self.state.position, self.state.totals, self.mixture.proportions
        rows = proportions.rows - (self.state.identity["rows"] - sum(totals))
        same_stage = replace(saved, rows=None if rows == proportions.rows else rows, cycles=())
        if rows > 0:
            quotas = [
                (cycle.slot, quota.total) for cycle, quota in zip(cycles, proportions.quotas(same_stage), strict=True)
            ]
            if quotas == [(cycle.slot, total) for cycle, total in zip(was, totals, strict=False)]:
                return same_stage
        rows -= sum(draws_made(totals, saved, self._is_full))
        stages = (*saved.stages, *self._stage_cut_short(was))
        if rows <= 0:
            return Position(saved.epoch + 1, just_ended=True, stages=stages)
        unusual_rows = None if rows == proportions.rows else rows
        return Position(
            saved.epoch, just_ended=saved.just_ended, rows=unusual_rows, earlier_steps=saved.steps, stages=stages
        )

    def _stage_cut_short(self, was: Sequence[Cycle]) -> tuple[Stage, ...]:
        """Return the state's current stage, if it has left gaps that a source must know of."""
        saved = self.state.position
        if self._is_full:
            return ()
        has_one_lane, quotas = all(cut.lanes == 1 for cut in saved.cuts), []
        for cycle, now, total in zip(saved.cycles, was, self.state.totals, strict=False):
            has_drawn = now.start < min(cycle.start, 0)
            # One lane takes the first of the places that are left, so it changes nothing about their order.
            matters = has_drawn and not (has_one_lane and has_gaps(saved.stages, cycle, 0))
            quotas.append(StageQuota(cycle.slot, total, -cycle.start if matters else None))
        return stages_without([Stage(saved.epoch, tuple(quotas), saved.cuts)], set())

    def _note_sources(self, matches: Mapping[int, Cycle], active: Sequence[Cycle]) -> None:
        names = list(self.mixture.sources)
        added = [repr(name) for number, name in enumerate(names) if matches.get(number) not in active]
        gone = [repr(cycle.name) for cycle in active if cycle not in matches.values()]
        if added:
            self.news.append(printable(f"The mix has gained {', '.join(added)}."))
        if gone:
            self.news.append(f"The mix has lost {', '.join(gone)}.")


def _are_same(cycle: Cycle, files: FileSet) -> bool:
    return bool(cycle.files and cycle.files.shortened(0) == files.shortened(0))


def _earlier_rows(saved: FileSet, rows: SourceRows) -> tuple[list[int], SourceRows | None]:
    """Return the numbers of the saved files among a source's own, and their rows if those are still the same."""
    signatures, kept = rows.signatures, list[int]()
    for kept in saved.find_among(signatures, [file.modified for file in rows.files]):
        among = rows.among(kept)
        for earlier in among, _without_short_row(among):
            if check_of([signatures[number] for number in kept], earlier.group_rows) == saved.check:
                return kept, earlier
    return kept, None
