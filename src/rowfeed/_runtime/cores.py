"""How many cores this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

# Each launcher's variable for the number of processes that it started on this machine.
_LOCAL_PROCESSES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def usable_cores() -> int:
    """The cores that affinity and a container's CPU quota leave."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def share_of_cores(local_processes: int = 1) -> int:
    """This process's share, where a launcher started several on this machine."""
    for name in _LOCAL_PROCESSES:
        with suppress(KeyError, ValueError):
            local_processes = max(1, int(os.environ[name]))
            break
    machine = os.cpu_count() or 1
    cores = usable_cores()
    # A launcher that pinned each process to its own cores has divided them already.
    pinned = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) * local_processes <= machine
    return max(1, cores if pinned else cores // local_processes)
