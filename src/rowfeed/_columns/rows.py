"""All that the loader knows of a source and its chosen columns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from rowfeed._columns.keys import Key
from rowfeed._kernels.tables import Array
from rowfeed._runtime.buffers import BufferPool
from rowfeed._runtime.tally import Tally
from rowfeed._runtime.threads import Task
from rowfeed._windows.window import Segment, Window
from rowfeed._windows.workspaces import Workspaces


class WindowFiller(Protocol):
    """Fills one lane's windows, one after the other."""

    def stages(self, window: Window) -> Iterator[Sequence[Task]]:
        """The work, in stages whose tasks may run side by side. `Full` asks for a smaller window."""

    def close(self) -> None: ...


class Rows(Protocol):
    group_rows: Array  # [groups]: the units that the plan permutes
    identity: dict[str, Any]  # "rows", "selection" and "data", which a saved state must match
    # Bytes per row and columns, from which the default window follows. Saved states depend on them.
    nominal_size: tuple[int, int]
    window_row_bytes: float  # what a row is expected to take in a window

    @property
    def dataset(self) -> object: ...

    @property
    def keys(self) -> Mapping[str, Key]: ...

    def filler(self, workspaces: Workspaces, tally: Tally) -> WindowFiller: ...

    def gather(
        self, segments: Sequence[Segment], bounds: list[int], pool: BufferPool
    ) -> tuple[list[Sequence[Any]], int]:
        """Each key's values in the batches that `bounds` cut from these rows, and the bytes they take."""
