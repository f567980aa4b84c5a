"""How `memory` is divided among a loader's buffers."""

from dataclasses import dataclass

from rowfeed._runtime.cores import share_of_cores

_MIB = 1 << 20
_BYTES_PER_THREAD = 32 * _MIB


def default_threads(memory: int) -> int:
    """Return this rank's share of the cores, or fewer if `memory` is small."""
    return min(share_of_cores(), max(2, memory // _BYTES_PER_THREAD))


@dataclass(frozen=True)
class Budget:
    """Of sixteen parts, twelve go to windows and batches, up to three to decoding and the rest to reading."""

    memory: int
    lanes: int  # on this rank
    threads: int
    window_need: float  # what a lane's window is expected to take

    @property
    def _window_parts(self) -> int:
        """Windows that need less leave more to batches, since longer runs take less Python for each row."""
        return 4 if self.window_need * 1.1 <= self.memory // 4 // self.lanes else 5

    @property
    def window(self) -> int:
        """The bytes for each of a lane's two windows."""
        return self.memory * self._window_parts // 16 // self.lanes

    @property
    def batches(self) -> int:
        """The bytes for batches that are ready or being made. As much again may lie idle, for reuse."""
        return self.memory * (6 - self._window_parts) // 16

    @property
    def scratch(self) -> int:
        """The bytes for each thread's decoded columns. It has as much again for pages, and more gains nothing."""
        return max(1 << 12, min(self.memory * 3 // 32 // max(self.threads, 1), 9 * _MIB))

    @property
    def row_work(self) -> int:
        """The bytes for images and clips while they are decoded. Their few, large values need little `scratch`."""
        return self.memory // 8

    @property
    def reading(self) -> int:
        """The bytes for remote ranges that wait to be decoded, or with local files for pages that are read twice.

        PyArrow's waiting cursors may have a quarter as much again.
        """
        left = self.memory // 4 - 2 * self.scratch * max(self.threads, 1)
        return min(max(left * 4 // 5, self.memory // 32), self.memory * 3 // 16)
