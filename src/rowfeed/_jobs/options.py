"""The arguments that every job takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rowfeed._jobs.assignment import checked_worker
from rowfeed._runtime.arguments import flag, one_of, whole_number
from rowfeed._runtime.cores import share_of_cores

ENGINES = ("local", "ray")


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """How a job runs. None of this changes what it writes."""

    processes: int | None = None  # tasks at once; 0 runs them on the calling thread
    worker_id: int = 0
    num_workers: int = 1
    engine: str = "local"
    ray_options: Mapping[str, Any] | None = None
    overwrite: bool = False
    append: bool = False
    progress: bool = True
    filesystem: Any = None
    storage_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        checked_worker(self.worker_id, self.num_workers)
        one_of("engine", self.engine, ENGINES)
        flag("progress", self.progress)
        if self.processes is not None:
            whole_number("processes", self.processes, minimum=0)
        if self.ray_options is not None and self.engine != "ray":
            raise ValueError("ray_options needs engine='ray'.")
        if flag("append", self.append) and self.overwrite:
            raise ValueError("append keeps the finished output, and overwrite deletes it. Give only one of them.")
        if flag("overwrite", self.overwrite) and self.num_workers > 1:
            raise ValueError(
                "overwrite cannot be used with several workers, since one that starts late would delete the "
                "others' work. Delete the folder before they start, or give them another."
            )

    @property
    def local_workers(self) -> int:
        return share_of_cores() if self.processes is None else int(self.processes)
