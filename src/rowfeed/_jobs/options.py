"""The arguments that every job takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rowfeed._jobs.assignment import checked_worker
from rowfeed._runtime.arguments import flag, one_of, whole_number
from rowfeed._runtime.cores import share_of_cores
from rowfeed._runtime.processes import MOST_PROCESSES

ENGINES = ("local", "ray")
_MOST_RAY_TASKS = 65_536


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """How a job runs. None of this changes what it writes."""

    processes: int | None = None  # tasks at once; 0 runs them on the calling thread
    devices: Sequence[Any] | None = None  # one worker process for each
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
        most = _MOST_RAY_TASKS if self.engine == "ray" else MOST_PROCESSES
        if self.processes is not None and whole_number("processes", self.processes, minimum=0) > most:
            raise ValueError(
                f"processes must be at most {most:,}, not {self.processes:,}. The default is one for each core."
            )
        if self.devices is not None:
            self._check_devices(self.devices, most)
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
        if self.processes is not None:
            return int(self.processes)
        return len(self.devices) if self.devices else share_of_cores()

    def _check_devices(self, devices: Sequence[Any], most: int) -> None:
        if isinstance(devices, str | bytes) or not isinstance(devices, Sequence):
            raise TypeError(f"devices must be a list, such as ['cuda:0', 'cuda:1'], not {devices!r}.")
        if not 1 <= len(devices) <= most:
            raise ValueError(f"devices must have from 1 to {most:,} entries, not {len(devices):,}.")
        if self.engine == "ray":
            raise ValueError(
                "devices is for one machine. Ray gives each task its GPU: pass ray_options={'num_gpus': 1}."
            )
        if self.processes is not None and max(self.processes, 1) != len(devices):
            raise ValueError(
                f"devices starts one worker for each of its {len(devices)} entries, but processes is {self.processes}. "
                "Leave out processes. For several workers on one device, repeat it in the list."
            )
