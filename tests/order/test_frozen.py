"""Orders and saved states of state version 1. Users' checkpoints stand for them.

If one of these tests fails, do not write the file again: a change to the order, the default window, the
fingerprint or the state needs a new state version. The Parquet files are kept too, since a fingerprint covers
their footers.
"""

import json
from pathlib import Path

import pyarrow.compute as pc
import pytest
from resuming import on_ranks, real_ids
from support import loader

import rowfeed as rf

FROZEN = Path(__file__).parent / "frozen"
SOURCES = {
    "files": lambda: FROZEN / "files",
    "filtered": lambda: rf.ParquetDataset(FROZEN / "files", where=pc.field("id") >= 30),
    "split": lambda: rf.ParquetDataset(FROZEN / "files").split(0.5, seed=1)[1],
    "mix": lambda: rf.Mix([(FROZEN / "files", 5), (FROZEN / "rare.parquet", 1), (FROZEN / "one.parquet", 2)], rows=70),
}
CASES = json.loads((FROZEN / "version-1.json").read_text())


def ids_and_noise(batch, rng):
    return [*real_ids(batch), f"{rng.bit_generator.random_raw() >> 48:04x}"]


def run(case, job, state):
    """Each rank's steps as a line of text, and the state after them."""
    options = {"transform": ids_and_noise, **case["options"], **job}
    batches, state = on_ranks(SOURCES[case["source"]](), state=state, **options)
    return [" | ".join(" ".join(map(str, step)) for step in steps) for steps in batches], state


@pytest.mark.parametrize("name", CASES)
def test_each_saved_state_leads_to_the_frozen_batches_and_the_next_state(name):
    case, state = CASES[name], None
    for stage in case["stages"]:
        assert run(case, stage["job"], state) == (stage["batches"], stage["state"])
        state = stage["state"]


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
