"""A dataset together with its chosen columns: all that the engine knows of where samples come from."""

from collections.abc import Collection
from typing import Any, Protocol

from rowfeed import _core
from rowfeed._arrays import Array
from rowfeed._columns.fields import Block, Field
from rowfeed._columns.program import Buffer, Program
from rowfeed._engine.ranges import Contents, RowRange
from rowfeed._errors import DataError
from rowfeed._parquet.fallback import Allowance
from rowfeed._parquet.leaves import DirectLeaves
from rowfeed._storage.files import StoredFile


class Fallback(Protocol):
    """Reads, for one lane, the chunks that the direct decoder leaves."""

    def read(
        self, rows: RowRange, block: Block, field: Field, arena: _core.Arena, offset: int
    ) -> tuple[Array, Array] | None:
        """Return the picked rows' scalars and marks. Lists go into the arena instead, whose block lies at `offset`."""

    def keep_only(self, groups: Collection[int]) -> None:
        """Forget where reading has stopped in all other row groups."""


class Source(Protocol):
    program: Program
    group_rows: Array  # [groups]: the samples in each of the units that the plan permutes
    has_ranges: bool  # a sample is a list of ranges, and not one row
    is_local: bool
    # Bytes per sample and columns, from which the default window follows. Saved states depend on them.
    nominal_size: tuple[int, int]
    window_row_bytes: float  # what a sample is expected to take in a window
    heap_row_bytes: float  # the part of that which lies in the heap
    stored_rows: Array  # [row groups]: all that the files hold

    @property
    def leaves(self) -> DirectLeaves | None:
        """What the direct decoder reads. Megatron's files have none, and each of them counts as a row group."""

    @property
    def table(self) -> _core.Table: ...

    @property
    def description(self) -> Any:
        """All that the bytes of the decoded rows depend on, as JSON. Stores on disk are named after it."""

    def contents(self, planned: list[RowRange]) -> Contents:
        """Return the rows of these samples, which are numbered as the plan numbers them."""

    def file_of(self, group: int) -> StoredFile: ...

    def fallback(self, allowance: Allowance) -> Fallback: ...

    def error(self, group: int, row: int, column: str, problem: str) -> DataError:
        """Make the error for a problem in a row."""

    def explain(self, fault: _core.Fault, buffer: Buffer, group: int, row: int) -> DataError:
        """Make the error for a row that a gather could not put into a buffer."""
