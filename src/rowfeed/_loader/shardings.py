"""Which rows a process reads when the batches of several JAX processes form one global array.

JAX takes each process's word for its part of such an array. It does not check that replicas hold the
same rows, or that processes agree on the shape, and a mistake trains on wrong data or hangs. Ranks
never communicate, so both are settled here from the sharding and the plan, before the first step.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rowfeed._order.lanes import cut_sizes
from rowfeed._order.length_plan import LengthPlan
from rowfeed._order.plan import EpochPlan


@dataclass(frozen=True)
class RowSharding:
    """How a sharding divides rows among processes. Those that hold replicas have the same rank."""

    rank: int
    world_size: int
    shards_per_rank: int
    has_replicas: bool

    def check_ranks(self, rank: int, world_size: int) -> None:
        """Refuse a rank and a world size that would put wrong rows into the global array."""
        if world_size != self.world_size or (self.has_replicas and rank != self.rank):
            raise ValueError(
                f"The sharding in device= makes this process rank {self.rank} of {self.world_size}, not rank {rank} "
                f"of {world_size}. Leave out rank= and world_size=."
            )

    def check_shapes(self, plan: EpochPlan, varying_keys: Sequence[str], transforms: bool) -> None:
        """Refuse batches whose shapes could differ between processes. A transform may still pad `varying_keys`."""
        if self.world_size == 1:
            return
        if isinstance(plan, LengthPlan):
            raise ValueError(
                "The sharding in device= needs one shape in all processes, but with ByLength each has batches of its "
                "own size. Give batch_size a number."
            )
        if varying_keys and not transforms:
            raise ValueError(
                f"The sharding in device= needs one shape in all processes, but that of {varying_keys[0]!r} depends on "
                "the rows. Use Padded(..., length=) or Tokens(..., length=), or pad to one shape in a transform."
            )
        for epoch in (plan, plan.following()):
            cut, rows = epoch.cuts[-1], cut_sizes(epoch.rows, epoch.cuts)[-1]
            # These are the rows of the last step, over all ranks, if it is a short one.
            rest = rows % (cut.batch * cut.lanes) if cut.tail == "short" else 0
            if rest and (transforms or rest % cut.lanes or rest % (self.world_size * self.shards_per_rank)):
                raise ValueError(
                    f"The sharding in device= needs one shape in all processes, but an epoch ends with a short step of "
                    f"{rest:,} row(s) for {self.world_size} ranks. Use tail='pad' to keep every row, or tail='drop'."
                )


def row_sharding(device: Any) -> RowSharding | None:
    """How `device` divides rows, if it is a JAX sharding with devices of other processes."""
    jax = sys.modules.get("jax")
    if not (jax and isinstance(device, jax.sharding.Sharding)) or device.is_fully_addressable:
        return None
    if not device.addressable_devices:
        raise ValueError("The sharding in device= has no device of this process, which therefore needs no loader.")
    # Any sharding divides a shape whose every axis is the number of its devices.
    shape = (len(device.device_set),) * max(1, len(getattr(device, "spec", ())))
    first_rows: dict[int, set[int]] = defaultdict(set)
    for holder, index in device.devices_indices_map(shape).items():
        first_rows[holder.process_index].add(index[0].start or 0)
    shares = sorted({tuple(sorted(rows)) for rows in first_rows.values()})
    own = tuple(sorted(first_rows[next(iter(device.addressable_devices)).process_index]))
    are_equal = all(len(share) == len(own) for share in shares)
    overlap = len(set().union(*shares)) < sum(map(len, shares))
    if overlap or not are_equal:
        raise ValueError(
            "The sharding in device= gives processes shares of the rows that differ in size or partly overlap. "
            "Order the mesh so that any two processes hold either the same rows or none in common, and equally many."
        )
    return RowSharding(shares.index(own), len(shares), len(own), len(shares) < len(first_rows))


class ShapeCheck:
    """Refuses a transform's step whose shapes are not those of the others. No plan can foresee these."""

    def __init__(self) -> None:
        self._first: dict[str, list[tuple[int, ...]]] = {}

    def __call__(self, shapes: list[tuple[int, ...]]) -> None:
        # Several threads call this, and `setdefault` is atomic.
        if shapes != (first := self._first.setdefault("shapes", shapes)):
            raise ValueError(
                f"The sharding in device= needs one shape in all processes, but the transform gave arrays of shapes "
                f"{first} in one step and {shapes} in another. Pad them to one shape, as Padded(..., length=) does."
            )
