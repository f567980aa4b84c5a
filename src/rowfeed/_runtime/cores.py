"""How many cores this process may use.

Too many threads slow every rank of a machine, so where it is unclear who shares the cores, all its ranks are counted.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from rowfeed._runtime.cgroups import core_limit

# Each launcher's variable for the number of ranks that it started on this machine.
_LOCAL_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def share_of_cores() -> int:
    """Return this rank's share of the cores that affinity and a container's CPU quota leave."""
    if ranks := _ranks_by_launcher():
        return _share(ranks, ranks - _siblings_on_other_cores() if ranks > 1 else 1)
    ranks = _most_local_ranks()
    return _share(ranks, ranks)


def _share(local_ranks: int, ranks_on_these_cores: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = cores // max(1, ranks_on_these_cores)
    # A container's quota is for all its ranks, however they are pinned.
    if quota := core_limit():
        share = min(share, quota // local_ranks)
    return max(1, share)


def _ranks_by_launcher() -> int | None:
    for name in _LOCAL_RANK_COUNTS:
        if count := _number(name):
            return count
    # Only srun sets this, to text such as "4(x2),3". A single task may be another launcher, such as Lightning's.
    tasks = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    most = max(map(int, tasks), default=0)
    return most if most > 1 else None


def _most_local_ranks() -> int:
    """An upper bound for launchers, such as Lightning's, that give only the number of ranks on all machines."""
    on_one_machine = os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")
    if "LOCAL_RANK" not in os.environ and not on_one_machine:
        return 1
    ranks = _number("WORLD_SIZE")
    distributed, cuda = sys.modules.get("torch.distributed"), sys.modules.get("torch.cuda")
    if distributed and distributed.is_available() and distributed.is_initialized():
        ranks = distributed.get_world_size()
    # Each rank of a job on GPUs has its own.
    if not on_one_machine and cuda and cuda.is_initialized():
        ranks = min(ranks, cuda.device_count())
    return max(ranks, _number("LOCAL_RANK") + 1)


def _siblings_on_other_cores() -> int:
    """The launcher's other processes that are pinned elsewhere.

    A small affinity alone does not tell whether it is this rank's own, or a cpuset that all ranks share.
    """
    if not hasattr(os, "sched_getaffinity") or len(own := os.sched_getaffinity(0)) == os.cpu_count():
        return 0
    count, launcher = 0, os.getppid()
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            # The parent's id is the second field after the program's name, which is in parentheses.
            parent = int(status.read_bytes().rpartition(b")")[2].split()[1])
            if parent == launcher and own.isdisjoint(os.sched_getaffinity(int(status.parent.name))):
                count += 1
    return count


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
