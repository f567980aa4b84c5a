"""Checks that a loader goes on exactly, from a state saved at any step."""

import json

import numpy as np
import pyarrow as pa
from support import comparable, loader

from rowfeed._order.state import _checksum


def plain(batch):
    """A batch of any output as Python values that compare with ==."""
    if isinstance(batch, pa.Table):
        return comparable(batch.to_pydict())
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    if hasattr(batch, "columns"):
        return plain(pa.Table.from_pandas(batch))
    return comparable(np.asarray(batch).tolist() if hasattr(batch, "shape") else batch)


def saved(loader):
    """The loader's state, after a trip through JSON."""
    return json.loads(json.dumps(loader.state_dict()))


def as_version_1(state):
    """The same position, without what version 2 says of each source."""
    bare = {key: value for key, value in state.items() if key != "checksum"} | {
        "version": 1,
        "data": state["data"][:32],
    }
    return bare | {"checksum": _checksum(bare)}


def assert_resumes_from_every_step(make_loader, epochs=2):
    """Save before and after each batch of some epochs, and go on from each state in a fresh loader.

    `make_loader()` makes equal loaders. Returns the unbroken run's batches, as `plain` gives them.
    """
    batches, epoch_ends = [], []
    with make_loader() as unbroken:
        states = [saved(unbroken)]
        for _ in range(epochs):
            for batch in unbroken:
                batches.append(plain(batch))
                states.append(saved(unbroken))
            epoch_ends.append(len(batches))
    assert batches

    for done, state in enumerate(states):
        with make_loader() as resumed:
            resumed.load_state_dict(state)
            assert saved(resumed) == state
            assert resumed.epoch == sum(end <= done for end in epoch_ends)
            step = done
            for end in epoch_ends[resumed.epoch :]:
                for batch in resumed:
                    assert step < end, f"resumed after step {done}, the epoch is too long"
                    assert plain(batch) == batches[step], f"resumed after step {done}, step {step} differs"
                    step += 1
                    assert saved(resumed) == states[step]
                assert step == end, f"resumed after step {done}, the epoch is too short"
    return batches


def on_ranks(source, world_size, batch_size, state=None, steps=None, **options):
    """Run a job: to the epoch's end, or for some steps. Returns each rank's batches, and the state that all share."""
    batches, states = [], []
    for rank in range(world_size):
        with loader(source, batch_size, rank=rank, world_size=world_size, **{"threads": 0, **options}) as its:
            if state:
                its.load_state_dict(state)
            batches.append(list(its if steps is None else its.steps(steps)))
            states.append(saved(its))
    assert all(each == states[0] for each in states)
    assert all(len(each) == len(batches[0]) for each in batches)
    return batches, states[0]


def real_ids(batch):
    return (batch["id"][batch["valid"]] if "valid" in batch else batch["id"]).tolist()


def ids_by_step(batches_by_rank):
    """The ids of each global batch, without padding."""
    return [[row for batch in step for row in real_ids(batch)] for step in zip(*batches_by_rank, strict=True)]
