"""A rank's share of the cores, which is the default `threads`, on a machine of 64."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from rowfeed._runtime import cgroups, cores, pages


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets the launcher's variables, and the affinity of this process and of those in `others`."""
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN_GROUPS", tmp_path / "own")

    def describe(own, variables, others=None):
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set((others or {}).get(pid, own)), raising=False)

    return describe


@pytest.mark.parametrize(
    ("cpuset", "variables", "share"),
    [
        (8, {}, 8),
        (64, {"LOCAL_WORLD_SIZE": "4"}, 16),
        (8, {"LOCAL_WORLD_SIZE": "4"}, 2),
        (2, {"LOCAL_WORLD_SIZE": "4"}, 1),
        (8, {"LOCAL_WORLD_SIZE": "many"}, 8),
        (8, {"LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "16"}, 8),
        (16, {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 8),
        (16, {"SLURM_STEP_TASKS_PER_NODE": "4(x12),3", "LOCAL_RANK": "0", "WORLD_SIZE": "51"}, 4),
        (16, {"SLURM_NTASKS": "4"}, 16),
        # Lightning's launcher, alone and as srun's one task.
        (64, {"LOCAL_RANK": "0", "WORLD_SIZE": "8"}, 8),
        (16, {"LOCAL_RANK": "3", "WORLD_SIZE": "4", "SLURM_STEP_TASKS_PER_NODE": "1"}, 4),
        # Ranks that were started by hand, on one machine and on one each.
        (16, {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "localhost"}, 4),
        (16, {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "node-0"}, 16),
    ],
)
def test_ranks_divide_the_cpuset_that_they_share(machine, cpuset, variables, share):
    machine(range(cpuset), variables)
    assert cores.share_of_cores() == share


def test_lightning_on_many_machines_has_a_rank_for_each_gpu(machine, monkeypatch):
    machine(range(64), {"LOCAL_RANK": "0", "WORLD_SIZE": "32", "MASTER_ADDR": "node-0"})
    assert cores.share_of_cores() == 2
    monkeypatch.setitem(sys.modules, "torch.cuda", SimpleNamespace(is_initialized=lambda: True, device_count=lambda: 8))
    assert cores.share_of_cores() == 8


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    ("starts", "quota", "share"), [((8, 16, 24), "max", 8), ((0, 8, 8), "max", 4), ((8, 16, 24), 12, 3)]
)
def test_pinned_ranks_divide_only_what_they_share(machine, monkeypatch, tmp_path, starts, quota, share):
    (tmp_path / "cpu.max").write_text(f"{quota} 1")
    monkeypatch.setattr(os, "getppid", os.getpid)
    with (
        subprocess.Popen("cat", stdin=subprocess.PIPE) as first,
        subprocess.Popen("cat", stdin=subprocess.PIPE) as second,
        subprocess.Popen("cat", stdin=subprocess.PIPE) as third,
    ):
        others = {rank.pid: range(start, start + 8) for rank, start in zip([first, second, third], starts, strict=True)}
        machine(range(8), {"LOCAL_WORLD_SIZE": "4"}, others)
        assert cores.share_of_cores() == share


V1 = "4:memory:/pod/job\n2:cpu,cpuacct:/pod/job\n0::/\n"


@pytest.mark.parametrize(
    ("own", "files", "limits"),
    [
        ("0::/\n", {"cpu.max": "250 100", "memory.max": "5000"}, (3, 5000)),
        (
            "0::/pod/job\n",
            {
                "pod/job/cpu.max": "max 100",
                "pod/cpu.max": "400 100",
                "other/cpu.max": "100 100",
                "pod/job/memory.max": "7000",
                "pod/memory.max": "6000",
                "memory.max": "max",
            },
            (4, 6000),
        ),
        (
            V1,
            {
                "cpu/pod/job/cpu.cfs_quota_us": "200",
                "cpu/pod/job/cpu.cfs_period_us": "100",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100",
                "memory/pod/job/memory.limit_in_bytes": "5000",
                "memory/memory.limit_in_bytes": "9223372036854771712",
            },
            (2, 5000),
        ),
        # Docker mounts the container's own group as the top one.
        (V1, {"memory/memory.limit_in_bytes": "5000"}, (64, 5000)),
    ],
)
def test_the_lowest_limit_of_a_process_and_the_groups_above_it_holds(machine, tmp_path, own, files, limits):
    machine(range(64), {})
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cores.share_of_cores(), pages.physical_memory()) == limits
