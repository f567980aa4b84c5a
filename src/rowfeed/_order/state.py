"""A loader's place in its order, and the saved form of it. docs/ranks.md describes the format."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rowfeed._errors import StateError
from rowfeed._order.lanes import TAILS, Cut, cut_sizes
from rowfeed._order.windows import MAX_WINDOW_ROWS

FORMAT = "rowfeed.loader"
VERSION = 1

# What must be the same for a state to stand for the same order, and what to call it in an error.
IDENTITY = {
    "rows": "number of rows",
    "selection": "filter, split or packing",
    "data": "fingerprint of the files' names, sizes and footers",
    "shuffle": "shuffle",
    "seed": "seed",
}
MAX_LANES = 1 << 20
_LONGEST_TEXT = 240
_CUT = re.compile(rf"([0-9]{{1,19}})x([0-9]{{1,19}}):({'|'.join(TAILS)}):([0-9]{{1,19}})")


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    cuts: tuple[Cut, ...] = ()
    # The epoch before this one was read to its end, and nothing since.
    just_ended: bool = False

    @property
    def steps(self) -> int:
        return sum(cut.steps for cut in self.cuts)


def save(identity: Mapping[str, Any], window_rows: int, position: Position) -> dict[str, Any]:
    state = {
        "format": FORMAT,
        "version": VERSION,
        **{name: _shortened(identity[name]) for name in IDENTITY},
        "window_rows": window_rows,
        "epoch": position.epoch,
        "just_ended": position.just_ended,
        # Text, since checkpoint libraries flatten lists into keys, which must not vary.
        "cuts": " ".join(f"{cut.lanes}x{cut.batch}:{cut.tail}:{cut.steps}" for cut in position.cuts),
    }
    return state | {"checksum": _checksum(state)}


def restore(identity: Mapping[str, Any], state: Any) -> tuple[int, Position]:
    """The window size and position that a saved state holds."""
    _check_format(state)
    expected = save(identity, 0, Position())
    if missing := [name for name in expected if name not in state]:
        raise StateError(f"The state is damaged: it lacks {', '.join(missing)}.")
    try:
        intact = state["checksum"] == _checksum({name: state[name] for name in expected if name != "checksum"})
    except (TypeError, ValueError):
        raise StateError("The state is damaged: it holds values of the wrong type.") from None
    if not intact:
        raise StateError("The state is damaged: its values do not match its checksum.")
    differences = [
        f"its {meaning} is {state[name]!r}, and this loader's is {expected[name]!r}"
        for name, meaning in IDENTITY.items()
        if state[name] != expected[name]
    ]
    if differences:
        raise StateError(
            f"The state belongs to another loader: {'; '.join(differences)}. "
            "Use the data and arguments that it was saved with, or start a new epoch with set_epoch()."
        )
    position = Position(state["epoch"], _cuts(state["cuts"]), bool(state["just_ended"]))
    if not _is_possible(identity["rows"], state["window_rows"], identity["shuffle"], position):
        raise StateError("The state is damaged: its position is not one that a loader can reach.")
    return state["window_rows"], position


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


def _shortened(value: Any) -> Any:
    """A long filter would outgrow the state. Its start is kept, for error messages."""
    if not isinstance(value, str) or len(escaped := json.dumps(value)) <= _LONGEST_TEXT:
        return value
    return f"{value[: _LONGEST_TEXT // 2 if value.isascii() and value.isprintable() else 20]}... {_checksum(escaped)}"


def _cuts(text: Any) -> tuple[Cut, ...]:
    matches = [_CUT.fullmatch(word) for word in str(text).split()]
    if not all(matches):
        raise StateError(f"The state is damaged: its cuts are {text!r}.")
    return tuple(Cut(int(match[1]), int(match[2]), match[3], int(match[4])) for match in matches if match)


def _checksum(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _is_possible(rows: int, window_rows: Any, shuffle: bool | str, position: Position) -> bool:
    cuts = position.cuts
    if type(window_rows) is not int or type(position.epoch) is not int:
        return False
    if position.epoch < 0 or not (shuffle is True) <= window_rows <= MAX_WINDOW_ROWS:
        return False
    if not all(cut.batch and cut.steps and 0 < cut.lanes <= MAX_LANES for cut in cuts):
        return False
    return all(cut.steps < cut.total_steps(size) for cut, size in zip(cuts, cut_sizes(rows, cuts), strict=False))
