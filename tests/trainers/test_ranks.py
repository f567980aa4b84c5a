"""Where a loader finds its rank, and what it does inside torch's DataLoader."""

import os

import pytest
from rank_support import on_ranks
from support import ids, loader, write_ids

torch = pytest.importorskip("torch")


@pytest.fixture
def data(tmp_path):
    return write_ids(tmp_path, [5, 7], [12])


def test_environment_is_read_at_first_use(data, monkeypatch):
    early = loader(data, 4)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert ids(early) == list(range(8, 16))
    assert ids(loader(data, 4, rank=2)) == list(range(16, 24))
    assert ids(loader(data, 4, world_size=3)) == list(range(8, 16))
    assert ids(loader(data, 4, world_size=1)) == list(range(24))
    assert ids(loader(data, 4, rank=0, world_size=2)) == list(range(12))


def test_slurm_variables_alone_are_not_ranks(data, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert ids(loader(data, 4)) == list(range(24))


@pytest.mark.parametrize(
    ("rank", "size"), [("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")]
)
def test_tasks_with_no_process_group_must_say_whether_they_share_the_rows(data, monkeypatch, rank, size):
    monkeypatch.setenv(rank, "0")
    monkeypatch.setenv(size, "1")
    assert len(loader(data, 4)) == 6
    monkeypatch.setenv(size, "3")
    with pytest.raises(ValueError, match=f"each would read all rows.*{rank}"):
        ids(loader(data, 4))
    assert (len(loader(data, 4, rank=0, world_size=3)), len(loader(data, 4, world_size=1))) == (2, 6)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ids(loader(data, 4)) == list(range(12, 24))


@pytest.mark.parametrize(
    ("variables", "options", "error", "message"),
    [
        ({"WORLD_SIZE": "2"}, {}, ValueError, "rank is unknown"),
        ({"WORLD_SIZE": "two", "RANK": "0"}, {}, ValueError, "rank is unknown"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, {}, ValueError, "rank is 2 and world_size is 2"),
        ({}, {"world_size": 2}, ValueError, "needs rank="),
        ({}, {"rank": 1}, ValueError, "rank is 1 and world_size is 1"),
        ({}, {"rank": "0"}, TypeError, "rank must be an integer"),
        ({}, {"group": "dp"}, TypeError, "process group or a DeviceMesh"),
    ],
)
def test_unclear_ranks_are_refused(data, monkeypatch, variables, options, error, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(error, match=message):
        ids(loader(data, 4, **options))


def read_with_groups(data):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    early = loader(data, 4)
    dist.init_process_group("gloo")
    # The process group wins over the environment.
    os.environ.update(RANK="0", WORLD_SIZE="1")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    with pytest.raises(ValueError, match="data-parallel dimension"):
        loader(data, 4, group=mesh)
    first_two = dist.new_group([0, 1])
    if dist.get_rank() >= 2:
        with pytest.raises(ValueError, match="not a member"):
            loader(data, 4, group=first_two)
    result = [ids(early), ids(loader(data, 4, group=mesh["dp"])), ids(loader(data, 4, group=mesh.get_group("dp")))]
    dist.barrier()
    dist.destroy_process_group()
    return result


def test_process_groups(data):
    for rank, (by_world, by_mesh, by_group) in enumerate(on_ranks(4, read_with_groups, data)):
        assert by_world == list(range(6 * rank, 6 * rank + 6))
        assert by_mesh == by_group == list(range(rank // 2 * 12, rank // 2 * 12 + 12))


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make(torch.utils.data.get_worker_info()))


class WholeFiles(torch.utils.data.Dataset):
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return next(iter(loader(self.files[index], 100, world_size=1)))


def through_workers(dataset, workers=2):
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    batches = iter(torch.utils.data.DataLoader(dataset, batch_size=None, **options))
    try:
        return sorted(ids(batches))
    finally:
        # Left to the garbage collector after an error, torch waits five seconds for each worker.
        if workers:
            batches._shutdown_workers()


def use_dataloaders(data):
    """In a process of its own, since it forks."""
    made_outside, everything = loader(data, 4), list(range(24))
    for workers in (0, 2):
        with pytest.raises(TypeError, match=r"in place of torch\.utils\.data\.DataLoader"):
            through_workers(made_outside, workers)
    assert through_workers(Wrapper(lambda _: made_outside), workers=0) == everything
    with pytest.raises(RuntimeError, match=r"would read the same rows.*threads="):
        through_workers(Wrapper(lambda _: made_outside))
    for ranks in ({}, {"world_size": 1}, {"rank": 0, "world_size": 2}):
        with pytest.raises(RuntimeError, match=r"may read the same rows.*rank \* num_workers"):
            through_workers(Wrapper(lambda _, ranks=ranks: loader(data, 4, **ranks)))
    assert through_workers(Wrapper(lambda worker: loader(data, 4, rank=worker.id, world_size=2))) == everything
    assert through_workers(WholeFiles(sorted(data.glob("*.parquet")))) == everything


def test_dataloader_workers_never_repeat_rows(data):
    on_ranks(1, use_dataloaders, data)
