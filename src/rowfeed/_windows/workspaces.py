"""The memory that a stream's fillers share: for decoding, and for what is fetched ahead."""

from collections.abc import Callable

from rowfeed._kernels.memory import SLACK
from rowfeed._kernels.tables import Array
from rowfeed._parquet.direct import Decoder
from rowfeed._parquet.fallback import Allowance
from rowfeed._runtime.pages import reserve
from rowfeed._storage.prefetch import Prefetcher


class Workspace:
    """One thread's memory for decoding."""

    def __init__(self) -> None:
        self.decoder = Decoder(reserve)
        self._scratch = reserve(0)

    @property
    def held(self) -> int:
        return self.decoder.held + len(self._scratch)

    def scratch(self, size: int) -> Array:
        if len(self._scratch) < size + SLACK:
            self._scratch = reserve(size + SLACK)
        return self._scratch


class Workspaces:
    """A workspace for each task that runs at one time."""

    def __init__(self, scratch_bytes: int, fetch_bytes: int = 64 << 20, threads: int = 1) -> None:
        self.scratch_bytes, self.threads = scratch_bytes, threads
        self.prefetcher = Prefetcher(fetch_bytes)
        self.cursors = Allowance(fetch_bytes // 4)
        self._idle: list[Workspace] = []
        self._all: list[Workspace] = []

    @property
    def held(self) -> int:
        return sum(workspace.held for workspace in self._all) + self.prefetcher.peak + self.cursors.used

    def run(self, task: Callable[[Workspace], None]) -> None:
        try:
            workspace = self._idle.pop()
        except IndexError:
            self._all.append(workspace := Workspace())
        try:
            task(workspace)
        finally:
            self._idle.append(workspace)

    def close(self) -> None:
        """End the waits for remote bytes. Tasks that are still running keep their workspaces."""
        self.prefetcher.close()
