"""Saved states: exact resumes, the ways that they are stored, and those that must be refused."""

import io
import json
import shutil

import numpy as np
import pyarrow.compute as pc
import pytest
from resuming import assert_resumes_from_every_step, on_ranks, saved
from support import ids, loader, write, write_ids

import rowfeed as rf
from rowfeed._order.state import _checksum


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [3] * 9, [0, 20], [1, 2, 3, 2, 1, 3])


@pytest.fixture
def state(source):
    """After two resizes."""
    state = None
    for world_size in 2, 1, 3:
        _, state = on_ranks(source, world_size, 2, state, steps=2, shuffle=True)
    return state


def noisy(batch, rng):
    return batch | {"noise": rng.integers(1 << 60)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"shuffle": True, "window_rows": 11, "threads": 0, "transform": noisy},
        {"shuffle": True, "rank": 2, "world_size": 3, "tail": "pad", "transform": noisy},
        {"shuffle": True, "rank": 1, "world_size": 2, "lanes": 6, "tail": "drop"},
        {"rank": 1, "world_size": 2, "lanes": 4, "transform": noisy},
    ],
)
def test_a_resume_from_every_step_is_exact(source, options):
    dataset = rf.ParquetDataset(source)
    assert_resumes_from_every_step(lambda: loader(dataset, 6, **options))


def test_a_save_straight_after_a_load_is_that_state_on_any_world_size(source, state):
    resumed = loader(source, 7, shuffle=True, rank=3, world_size=5, tail="pad")
    resumed.load_state_dict(state)
    len(resumed)
    assert resumed.state_dict() == state


def test_the_state_grows_only_with_resizes_in_this_epoch(source, state):
    assert len(json.dumps(state)) < 600
    assert state["cuts"] == "2x2:short:2 1x2:short:2 3x2:short:2"
    _, later = on_ranks(source, 3, 2, state, steps=1, shuffle=True)
    assert later["cuts"] == "2x2:short:2 1x2:short:2 3x2:short:3"
    _, next_epoch = on_ranks(source, 3, 2, later, steps=6, shuffle=True)
    assert (next_epoch["epoch"], next_epoch["cuts"]) == (1, "3x2:short:1")


def test_a_long_filter_leaves_the_state_small_and_is_still_told_apart(source):
    first, second = (
        loader(rf.ParquetDataset(source, where=pc.field("id").isin([*range(9), *range(100, stop)])), 2)
        for stop in (900, 901)
    )
    assert len(json.dumps(first.state_dict())) < 1000
    with pytest.raises(rf.StateError, match="filter"):
        second.load_state_dict(first.state_dict())


def test_the_state_survives_torch_save_with_weights_only(source, state):
    torch = pytest.importorskip("torch")
    resumed, file = loader(source, 2, shuffle=np.True_, seed=np.int64(0)), io.BytesIO()
    resumed.load_state_dict(state)
    torch.save({"data": resumed.state_dict()}, file)
    file.seek(0)
    assert torch.load(file, weights_only=True)["data"] == state


@pytest.mark.filterwarnings("ignore:.*single process:UserWarning", "ignore::DeprecationWarning")
def test_a_distributed_checkpoint_loads_into_a_fresh_loader(source, state, tmp_path):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    first, fresh = loader(source, 2, shuffle=True), loader(source, 2, shuffle=True)
    first.load_state_dict(state)
    checkpoint.save({"data": first}, checkpoint_id=tmp_path)
    checkpoint.load({"data": fresh}, checkpoint_id=tmp_path)
    assert fresh.state_dict() == state
    assert ids(fresh) == ids(first)


def test_the_state_fits_a_copy_of_the_data_and_other_columns(source, state, tmp_path):
    moved = loader(shutil.copytree(source, tmp_path / "copy"), 2, shuffle=True, columns={"id": rf.RowIndex()})
    moved.load_state_dict(state)
    assert ids(moved) == ids(on_ranks(source, 1, 2, state, shuffle=True)[0][0])


def test_the_saved_window_wins_over_the_default(source):
    first = loader(source, 4, shuffle=True, window_rows=9)
    list(first.steps(2))
    resumed = loader(source, 4, shuffle=True)
    resumed.load_state_dict(saved(first))
    assert ids(resumed.steps(30)) == ids(first.steps(30))
    assert resumed.state_dict()["window_rows"] == 9
    with pytest.raises(rf.StateError, match=r"window_rows=9, but this loader has 10"):
        loader(source, 4, shuffle=True, window_rows=10).load_state_dict(saved(first))


def test_a_window_that_does_not_fit_the_memory_shows_both_values(tmp_path):
    source = write(tmp_path / "ids.parquet", {"id": np.arange(400_000)})
    state = saved(loader(source, 4, shuffle=True))
    with pytest.raises(rf.StateError, match=rf"window_rows={state['window_rows']}.*needs memory=.*memory=4 MiB"):
        loader(source, 4, shuffle=True, memory="4MiB").load_state_dict(state)
    # A smaller budget is enough while the rows fit it.
    loader(source, 4, shuffle=True, memory="64MiB").load_state_dict(state)


def refused(source, state, message, **options):
    reader = loader(source, 2, **{"shuffle": True, **options})
    before = saved(reader)
    with pytest.raises(rf.StateError, match=message):
        reader.load_state_dict(state)
    assert saved(reader) == before


def test_a_foreign_state_shows_both_values(source, state, tmp_path):
    refused(source, state, "another loader: its seed is 0, and this loader's is 1", seed=1)
    refused(source, state, "its shuffle is True, and this loader's is False", shuffle=False)
    refused(write_ids(tmp_path / "fewer", [58]), state, "rows is 59, and this loader's is 58")
    refused(write_ids(tmp_path / "as many", [59]), state, f"footers is '{state['data'][:32]}', and this loader's is '")
    refused(rf.ParquetDataset(source, where=pc.field("id") >= 0), state, "'all rows', and this loader's is .*id >= 0")
    refused(rf.ParquetDataset(source).split(0.2)[0], state, "'all rows', and this loader's is .*0.2")


@pytest.mark.parametrize("other", [None, [], "{}", {}, {"epoch": 1, "step": 2}, {"format": "another"}])
def test_something_else_is_not_a_state(source, other):
    refused(source, other, "not a rowfeed state")


def test_a_newer_state_asks_for_an_upgrade(source, state):
    refused(source, state | {"version": 4}, "version 4, newer than this rowfeed's 3. Upgrade")


def test_any_damage_is_found(source, state):
    for name in state.keys() - {"format"}:
        refused(source, {key: value for key, value in state.items() if key != name}, "damaged")
        for value in None, -1, "text", 0.5, [1], {1, 2}:
            refused(source, state | {name: value}, "damaged")
    refused(source, state | {"epoch": 1}, "damaged: its values do not match its checksum")


@pytest.mark.parametrize(
    "change",
    [
        *({"cuts": cuts} for cuts in ["0x2:pad:1", "2x0:pad:1", "2x2:pad:0", "2x2:pad:15", "2x2:all:1", "2x2", [1]]),
        {"cuts": "1x50:pad:1 1x9:pad:1"},
        *({"cuts": cuts} for cuts in ["-1/", "0/0:5:0/1x9:pad:1|", "0/0:5/|", "x|"]),
        *({"data": data} for data in [7, "hash 0:0", "hash 0:0:0:-59::0:59:3:AAAA", "hash 0:0:0:59::0:59:3:!"]),
        {"epoch": -1},
        {"epoch": 1.0},
        {"window_rows": 0},
    ],
)
def test_a_position_that_no_loader_reaches_is_damaged_despite_its_checksum(source, state, change):
    del state["checksum"]
    refused(source, state | change | {"checksum": _checksum(state | change)}, "damaged")
