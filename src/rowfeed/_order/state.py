"""The saved form of a position. docs/reference/formats.md describes it.

All versions have the same keys, and only numbers and text as values: `torch.distributed.checkpoint` flattens lists
into keys, and refuses a checkpoint that lacks a key of today's state. Version 1 names only the whole of the data.
Version 2 adds each source's cycle and files, which a change needs. Version 3 adds each source's stripes, repeated
cycles, and cuts by length. A state has it only if it needs it.
"""

import base64
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any
from urllib.parse import quote

from rowfeed._errors import StateError
from rowfeed._order.file_sets import CHECK_BYTES, FEWEST_SUMS, MOST_SUMS, RULES_BYTES, FileSet
from rowfeed._order.lanes import TAILS, Cut, LengthCut, cut_sizes
from rowfeed._order.position import Cycle, Position, Stage, StageQuota
from rowfeed._order.windows import MAX_WINDOW_ROWS

FORMAT = "rowfeed.loader"
VERSION = 3

# A source's letter says how many stripes its current cycle has, or that no cycle in this epoch has any.
STRIPE_LETTERS = {0: "0"} | {1 << power: f"{power:x}" for power in range(1, 16)}
UNSTRIPED_EPOCH, NOT_BEGUN = "*", "-"

# What must be the same for a state to stand for the same order, and what to call it in an error.
IDENTITY = {
    "rows": "number of rows",
    "selection": "filter, split or packing",
    "data": "fingerprint of the files' names, sizes and footers",
    "shuffle": "shuffle",
    "seed": "seed",
}
MAX_LANES = 1 << 20
_KEYS = ("format", "version", *IDENTITY, "window_rows", "epoch", "just_ended", "cuts")
_LONGEST_TEXT, _LONGEST_NAME = 240, 24
_CUT = re.compile(rf"([0-9]{{1,19}})x([0-9]{{1,19}}):({'|'.join(TAILS)}):([0-9]{{1,19}})")
_LENGTH_CUT = re.compile(rf"([0-9]{{1,19}})x([0-9a-f]{{6}})<([0-9.e+-]+),([0-9]*):({'|'.join(TAILS)}):([0-9]{{1,19}})")


@dataclass(frozen=True)
class State:
    """A position, with all that a loader must share with the one that saved it.

    `totals` has each source's quota. If it is given, the position comes from `Proportions.settled`, and all its
    cycles have names and files. States of version 1 have none.
    """

    identity: Mapping[str, Any]
    window_rows: int
    position: Position
    totals: Sequence[int] = ()
    stripes: str = ""  # a letter for each source, in the order of the cycles

    def differences(self, identity: Mapping[str, Any]) -> dict[str, str]:
        """Return, for each part of a loader's identity that is not the saved one, a clause that gives both values."""
        values = {name: (self.identity[name], _shortened(identity[name])) for name in IDENTITY}
        return {
            name: f"its {IDENTITY[name]} is {saved!r}, and this loader's is {own!r}"
            for name, (saved, own) in values.items()
            if saved != own
        }

    def as_dict(self) -> dict[str, Any]:
        position = self.position
        sums = max(MOST_SUMS // max(len(position.cycles), 1), FEWEST_SUMS)
        sources = [_source_text(cycle, total, sums) for cycle, total in zip_longest(position.cycles, self.totals)]
        current = _cuts_text(position.cuts)
        if position.earlier_steps:
            current = f"{position.earlier_steps}/{current}"
        data = self.identity["data"]
        version = 2 if sources else 1
        if any(cycle.repeats for cycle in position.cycles):
            version = 3
        if position.length_cuts:
            current, version = current + " ".join(map(_length_cut_text, position.length_cuts)), 3
        if self.stripes:
            data, version = f"{data}/{self.stripes}", 3
        state = {
            "format": FORMAT,
            "version": version,
            **{name: _shortened(self.identity[name]) for name in IDENTITY},
            "data": " ".join([data, *sources]),
            "window_rows": self.window_rows,
            "epoch": position.epoch,
            "just_ended": position.just_ended,
            "cuts": "|".join([*map(_stage_text, position.stages), current]),
        }
        return state | {"checksum": _checksum(state)}

    @classmethod
    def from_dict(cls, state: Any) -> "State":
        _check_format(state)
        try:
            if state["checksum"] != _checksum({name: state[name] for name in _KEYS}):
                raise StateError("The state is damaged: its values do not match its checksum.")
            data, *sources = state["data"].split(" ")
            data, _, stripes = data.partition("/")
            *stages, current = state["cuts"].split("|")
            earlier_steps, _, cuts = current.rpartition("/")
            found = list(map(_source, sources))
            position = Position(state["epoch"], (), bool(state["just_ended"]), None, int(earlier_steps or 0))
            if "<" in cuts:
                position = replace(position, length_cuts=tuple(map(_length_cut, cuts.split())))
            else:
                position = replace(position, cuts=_cuts(cuts))
            position = replace(position, cycles=tuple(cycle for cycle, _ in found), stages=tuple(map(_stage, stages)))
            identity = {name: state[name] for name in IDENTITY} | {"data": data}
            totals = [total for _, total in found if total is not None]
            parsed = cls(identity, state["window_rows"], position, totals, stripes)
            is_possible = parsed._is_possible()
        except StateError:
            raise
        except (TypeError, ValueError, AttributeError):
            raise StateError("The state is damaged: it holds values of the wrong type or form.") from None
        if not is_possible:
            raise StateError("The state is damaged: its position is not one that a loader can reach.")
        return parsed

    def _is_possible(self) -> bool:
        position = self.position
        least_window = 1 if self.identity["shuffle"] is True else 0
        numbers = [position.epoch, position.earlier_steps, self.identity["rows"], self.window_rows, *self.totals]
        numbers += [each for cycle in position.cycles for each in (cycle.slot, cycle.rows, cycle.number, cycle.before)]
        numbers += [cycle.repeats for cycle in position.cycles]
        if not all(type(number) is int and number >= 0 for number in numbers):
            return False
        if not set(self.stripes) <= {*STRIPE_LETTERS.values(), UNSTRIPED_EPOCH, NOT_BEGUN}:
            return False
        if not all(cut.steps and cut.budget > 0 and 0 < cut.lanes <= MAX_LANES for cut in position.length_cuts):
            return False
        stages = [(sum(quota.total for quota in stage.quotas), stage.cuts) for stage in position.stages]
        stages.append((sum(self.totals) if self.totals else self.identity["rows"], position.cuts))
        return least_window <= self.window_rows <= MAX_WINDOW_ROWS and all(_can_cut(*stage) for stage in stages)


def name_in_state(name: str | int) -> str:
    """Return a source's name as a short word without the state's separators."""
    word = quote(str(name), safe="", errors="surrogatepass")
    return word if len(word) <= _LONGEST_NAME else f"{word[: _LONGEST_NAME // 2]}~{_checksum(word)[:10]}"


def column_in_state(name: str) -> str:
    return _checksum(name)[:6]


def _check_format(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise StateError(f"This is not a rowfeed state: it is a {type(state).__name__}, not a dict from state_dict().")
    if state.get("format") != FORMAT:
        keys = ", ".join(repr(key) for key in list(state)[:8]) or "none"
        raise StateError(f"This is not a rowfeed state: its 'format' is not {FORMAT!r}. Its keys are {keys}.")
    version = state.get("version")
    if type(version) is not int or version < 1:
        raise StateError(f"The state is damaged: its version is {version!r}.")
    if version > VERSION:
        raise StateError(f"The state has version {version}, newer than this rowfeed's {VERSION}. Upgrade rowfeed.")
    if missing := [name for name in (*_KEYS, "checksum") if name not in state]:
        raise StateError(f"The state is damaged: it lacks {', '.join(missing)}.")


def _shortened(value: Any) -> Any:
    """Replace a long text, such as a filter's, by its start and a checksum. The start is for error messages."""
    if not isinstance(value, str):
        return value
    escaped = json.dumps(value)
    if len(escaped) <= _LONGEST_TEXT:
        return value
    # JSON takes up to twelve characters for one that it must escape.
    kept = _LONGEST_TEXT // 2 if value.isascii() and value.isprintable() else 20
    return f"{value[:kept]}... {_checksum(escaped)}"


def _checksum(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _cuts_text(cuts: Sequence[Cut]) -> str:
    return " ".join(f"{cut.lanes}x{cut.batch}:{cut.tail}:{cut.steps}" for cut in cuts)


def _cuts(text: str) -> tuple[Cut, ...]:
    matches = [_CUT.fullmatch(word) for word in text.split()]
    if not all(matches):
        raise StateError(f"The state is damaged: its cuts are {text!r}.")
    return tuple(Cut(int(match[1]), int(match[2]), match[3], int(match[4])) for match in matches if match)


def _length_cut_text(cut: LengthCut) -> str:
    budget = repr(cut.budget).removesuffix(".0")
    return f"{cut.lanes}x{cut.column}<{budget},{cut.max_rows or ''}:{cut.tail}:{cut.steps}"


def _length_cut(word: str) -> LengthCut:
    if not (match := _LENGTH_CUT.fullmatch(word)):
        raise StateError(f"The state is damaged: one of its cuts is {word!r}.")
    return LengthCut(int(match[1]), match[2], float(match[3]), int(match[4] or 0) or None, match[5], int(match[6]))


def _can_cut(rows: int, cuts: Sequence[Cut]) -> bool:
    if not all(cut.batch and cut.steps and 0 < cut.lanes <= MAX_LANES for cut in cuts):
        return False
    return all(cut.steps < cut.total_steps(size) for cut, size in zip(cuts, cut_sizes(rows, cuts), strict=False))


def _fields(*values: object) -> str:
    return ":".join("" if value is None else str(value) for value in values)


def _source_text(cycle: Cycle, total: int | None, sums: int) -> str:
    assert cycle.files
    files = cycle.files.shortened(sums)
    hashes = base64.b64encode(files.rules + files.check + files.sums).decode()
    before = None if cycle.before == cycle.number * cycle.rows else cycle.before
    text = _fields(cycle.name, cycle.slot, cycle.number, cycle.rows, before, -cycle.start, total, files.count, hashes)
    return f"{text}:{cycle.repeats}" if cycle.repeats else text


def _source(text: str) -> tuple[Cycle, int | None]:
    name, slot, number, rows, before, first, total, count, encoded, *repeats = text.split(":")
    hashes, edge = base64.b64decode(encoded, validate=True), RULES_BYTES + CHECK_BYTES
    files = FileSet(hashes[:RULES_BYTES], int(count), hashes[RULES_BYTES:edge], hashes[edge:])
    rows_before = int(before) if before else int(number) * int(rows)
    cycle = Cycle(int(slot), int(rows), int(number), rows_before, -int(first), name, files)
    return replace(cycle, repeats=int(":".join(repeats) or 0)), int(total) if total else None


def _stage_text(stage: Stage) -> str:
    return f"{stage.epoch}/{' '.join(_fields(*quota) for quota in stage.quotas)}/{_cuts_text(stage.cuts)}"


def _stage(text: str) -> Stage:
    epoch, words, cuts = text.split("/")
    fields = (word.split(":") for word in words.split())
    quotas = (StageQuota(int(slot), int(total), int(first) if first else None) for slot, total, first in fields)
    return Stage(int(epoch), tuple(quotas), _cuts(cuts))
