"""Finds this process's data-parallel rank, without importing a framework."""

import importlib.util
import os
import sys
from dataclasses import dataclass, field
from typing import Any

from rowfeed._loader.devices import is_for_jax
from rowfeed._loader.shardings import RowSharding, row_sharding
from rowfeed._runtime.arguments import whole_number

DATALOADER_ADVICE = (
    "A rowfeed Loader makes its own batches, on its own workers. Iterate over it in place of "
    "torch.utils.data.DataLoader, with threads= or processes= for num_workers and transform= for collate_fn. "
    "For Hugging Face's Trainer, use rowfeed.transformers.TrainerMixin."
)
# Of Open MPI, other MPIs and srun. SLURM_NTASKS is also set for a batch script, which is one process.
_TASK_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


@dataclass(frozen=True)
class Ranks:
    """Finds the rank and the world size from a loader's arguments, any of which may be None."""

    rank: int | None
    world_size: int | None
    group: Any
    sharding: RowSharding | None = None
    uses_jax: bool = False
    made_in: int = field(default_factory=os.getpid)

    @classmethod
    def checked(cls, rank: Any, world_size: Any, group: Any, device: Any = None, output: str | None = None) -> "Ranks":
        rank = None if rank is None else whole_number("rank", rank, minimum=0)
        world_size = None if world_size is None else whole_number("world_size", world_size, minimum=1)
        ranks = cls(rank, world_size, _process_group(group), row_sharding(device), is_for_jax(device, output))
        if ranks.explicit:
            ranks.find()
        return ranks

    @property
    def explicit(self) -> bool:
        return self.world_size == 1 or (self.rank is not None and self.world_size is not None)

    def find(self) -> tuple[int, int]:
        """Return the rank and the world size."""
        rank, world_size = self.rank or 0, self.world_size or 1
        if not self.explicit:
            found_rank, found_size = self._ask_launcher()
            if self.world_size not in (None, found_size) and not self.sharding:
                raise ValueError(
                    f"world_size={self.world_size} needs rank= too: this job has {found_size} process(es)."
                )
            rank = found_rank if self.rank is None else self.rank
            world_size = self.world_size or found_size
        if not 0 <= rank < world_size:
            raise ValueError(
                f"rank must be from 0 to world_size - 1, but rank is {rank} and world_size is {world_size}."
            )
        if self.sharding:
            self.sharding.check_ranks(rank, world_size)
        return rank, world_size

    def check_dataloader_worker(self) -> None:
        """Refuse to read in a worker of torch's DataLoader, unless the workers cannot read the same rows."""
        data = sys.modules.get("torch.utils.data")
        if not (data and (worker := data.get_worker_info())):
            return
        if self.made_in != os.getpid():
            raise RuntimeError(
                f"Each DataLoader worker has a copy of this loader, and would read the same rows. {DATALOADER_ADVICE}"
            )
        # The workers of a map-style dataset are handed different items.
        if not isinstance(worker.dataset, data.IterableDataset):
            return
        rank, world_size = self.find()
        if world_size % worker.num_workers or rank % worker.num_workers != worker.id:
            raise RuntimeError(
                f"This loader has rank={rank} and world_size={world_size} in DataLoader worker {worker.id} of "
                f"{worker.num_workers}, so the workers may read the same rows. {DATALOADER_ADVICE} Or give it "
                "rank=rank * num_workers + worker_id and world_size=world_size * num_workers."
            )

    def _ask_launcher(self) -> tuple[int, int]:
        if self.sharding:
            return self.sharding.rank, self.sharding.world_size
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(self.group), distributed.get_world_size(self.group)
        if self.group is not None:
            raise ValueError("The process group in group= no longer exists. Give rank= and world_size= instead.")
        jax = sys.modules.get("jax")
        if jax and jax.distributed.is_initialized():
            return jax.process_index(), jax.process_count()
        rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE") or "1"
        if world_size == "1":
            # On a TPU pod, JAX knows the other processes without `jax.distributed.initialize`.
            if jax and (self.uses_jax or _may_ask_jax()) and jax.process_count() > 1:
                return jax.process_index(), jax.process_count()
            _refuse_unknown_tasks()
            return 0, 1
        if not (rank.isdecimal() and world_size.isdecimal()):
            raise ValueError(
                f"The environment has WORLD_SIZE={world_size!r} and RANK={rank!r}, so this process's rank is unknown. "
                "Use the loader after init_process_group(), or give rank= and world_size=."
            )
        return int(rank), int(world_size)


def _refuse_unknown_tasks() -> None:
    """Refuse to be one of several tasks that would each read all rows. Only the user knows if they train one model."""
    # A launcher within the task has settled it. Under `srun --pty`, only one task runs.
    if os.environ.get("WORLD_SIZE") or "SLURM_PTY_PORT" in os.environ:
        return
    for rank, size in _TASK_VARIABLES:
        if os.environ.get(size, "1") != "1" and rank in os.environ:
            raise ValueError(
                f"This process is one of several tasks ({size}={os.environ[size]!r}) that have no process group, so "
                "each would read all rows. To share the rows, use the loader after init_process_group(), or give "
                f"rank=int(os.environ[{rank!r}]) and world_size=int(os.environ[{size!r}]). If each task is a run of "
                "its own, give world_size=1."
            )


def _may_ask_jax() -> bool:
    """Asking starts JAX, which would take a GPU's memory from a program that has only imported it."""
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
    if started and started():
        return True
    return "torch_xla" not in sys.modules and importlib.util.find_spec("libtpu") is not None


def _process_group(group: Any) -> Any:
    """Return the process group itself, or that of a DeviceMesh."""
    if group is None:
        return None
    if hasattr(group, "get_group"):
        if group.ndim != 1:
            raise ValueError(f"group= takes the data-parallel dimension of a mesh, such as mesh['dp'], not {group!r}.")
        return group.get_group()
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available():
        if isinstance(group, distributed.ProcessGroup):
            return group
        # What new_group() returns to the processes that it leaves out.
        if type(group) is int and group == distributed.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("This process is not a member of group=. Give each rank its own data-parallel group.")
    raise TypeError(f"group must be a torch.distributed process group or a DeviceMesh, not {group!r}.")
