"""The stage after a gather, for work on each row that the core cannot do: tokenizing text, and decoding files."""

from collections.abc import Callable
from dataclasses import dataclass, field

from rowfeed._columns.keys import Gathered
from rowfeed._runtime.sharing import Crew


@dataclass
class RowStage:
    """How the work on one gather's rows is done. By default that is on the calling thread, with no random choice."""

    crew: Crew = field(default_factory=Crew)
    # With the row, it decides a row's random choices. Without it, a crop is the central one and nothing is flipped.
    seed: int | None = None
    # What the work leaves: the step in the gather, and the key, of each file that was masked.
    masked: list[tuple[int, str]] = field(default_factory=list)


# Fills some buffers of the gathered rows from others.
RowWork = Callable[[Gathered, RowStage], None]
