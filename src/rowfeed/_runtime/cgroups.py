"""The limits that a container, or a scheduler such as SLURM, sets on this process.

Each may be in the process's own control group or in any above it, and the lowest holds.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MOUNT, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def core_limit() -> int | None:
    quotas = [*_numbers("", "cpu.max"), *_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((math.ceil(quota / period) for quota, period in quotas if quota > 0), default=None)


def memory_limit() -> int | None:
    limits = [*_numbers("", "memory.max"), *_numbers("memory", "memory.limit_in_bytes")]
    return min((size for (size,) in limits), default=None)


def _numbers(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in these files of each group that sets them. Version 2 has no name for its controller."""
    own = _own_group(controller)
    # A container may see its own group at the top, and none of the folders in its path.
    for group in (own, *own.parents):
        folder = _MOUNT / controller / group
        with suppress(OSError, ValueError):  # "max" is no limit
            yield [int(word) for name in files for word in (folder / name).read_text().split()]


def _own_group(controller: str) -> PurePosixPath:
    with suppress(OSError, ValueError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                return PurePosixPath(path.lstrip("/"))
    return PurePosixPath()
