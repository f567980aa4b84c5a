"""Orders and saved states of each state version. Users' checkpoints stand for them.

If one of these tests fails, do not write the file again: a change to the order, the default window, the
fingerprint or the state needs a new state version. The Parquet files are kept too, since a fingerprint covers
their footers.
"""

import json
from pathlib import Path

import pyarrow.compute as pc
import pytest
from resuming import as_version_1, on_ranks, real_ids
from support import loader

import rowfeed as rf

FROZEN = Path(__file__).parent / "frozen"
SOURCES = {
    "files": lambda: FROZEN / "files",
    "filtered": lambda: rf.ParquetDataset(FROZEN / "files", where=pc.field("id") >= 30),
    "split": lambda: rf.ParquetDataset(FROZEN / "files").split(0.5, by=rf.RowIndex(), seed=1)[1],
    "mix": lambda: rf.Mix([(FROZEN / "files", 5), (FROZEN / "rare.parquet", 1), (FROZEN / "one.parquet", 2)], rows=70),
}
CASES = json.loads((FROZEN / "version-1.json").read_text())
CHANGES = json.loads((FROZEN / "version-2.json").read_text())
CHANGES |= json.loads((FROZEN / "version-3.json").read_text())


def ids_and_noise(batch, rng):
    return [*real_ids(batch), f"{rng.bit_generator.random_raw() >> 48:04x}"]


def changed_source(stage):
    sources = {name: ([FROZEN / file for file in files], weight) for name, (files, weight) in stage["sources"].items()}
    return rf.Mix(sources, rows=stage["rows"]) if "rows" in stage else sources["plain"][0]


def run(case, job, state, source=None):
    """Each rank's steps as a line of text, and the state after them."""
    options = {"transform": ids_and_noise, **case["options"], **job}
    if isinstance(size := options["batch_size"], dict):
        options["batch_size"] = rf.ByLength(**size)
    batches, state = on_ranks(source or SOURCES[case["source"]](), state=state, **options)
    return [" | ".join(" ".join(map(str, step)) for step in steps) for steps in batches], state


@pytest.mark.parametrize("name", CASES)
def test_each_saved_state_leads_to_the_frozen_batches_and_the_next_state(name):
    case, state = CASES[name], None
    for stage in case["stages"]:
        batches, saved = run(case, stage["job"], state)
        assert (batches, as_version_1(saved)) == (stage["batches"], stage["state"])
        if state:
            with loader(SOURCES[case["source"]](), 1, shuffle=state["shuffle"], seed=state["seed"]) as migrated:
                migrated.load_state_dict(state)
                assert run(case, stage["job"], migrated.state_dict()) == (batches, saved)
        state = stage["state"]


@pytest.mark.parametrize("name", CHANGES)
def test_each_state_leads_through_the_next_change_to_the_frozen_batches(name):
    case = CHANGES[name]
    state = case.get("start")
    for stage in case["stages"]:
        assert run(case, stage["job"], state, changed_source(stage)) == (stage["batches"], stage["state"])
        state = stage["state"]


@pytest.mark.filterwarnings("ignore:.*single process:UserWarning", "ignore::DeprecationWarning")
def test_a_distributed_checkpoint_of_version_1_has_every_key_of_todays_state(tmp_path):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    state, fresh = CASES["unshuffled"]["stages"][0]["state"], loader(FROZEN / "files", 4)
    checkpoint.save({"data": state}, checkpoint_id=tmp_path)
    checkpoint.load({"data": fresh}, checkpoint_id=tmp_path)
    assert as_version_1(fresh.state_dict()) == state


@pytest.mark.parametrize(
    ("options", "window_rows"),
    [
        ({}, 4473924),
        ({"memory": "64MiB"}, 559240),
        ({"memory": "16GiB"}, 71582788),
        ({"lanes": 16}, 559240),
        ({"columns": ["id"]}, 5368709),
    ],
    ids=str,
)
def test_the_default_window(options, window_rows):
    for output in "numpy", "arrow":
        state = loader(FROZEN / "files", 16, shuffle=True, output=output, **options).state_dict()
        assert state["window_rows"] == window_rows
