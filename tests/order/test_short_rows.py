"""States from before a stream's last tokens got a padded row. Never write `frozen/streams.json` again."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from resuming import as_version_1, ids_by_step, on_ranks, real_ids, saved
from support import loader
from token_support import write_lists

import rowfeed as rf

FROZEN = Path(__file__).parent / "frozen"
CASES = json.loads((FROZEN / "streams.json").read_text())


def numbered(batch):
    return {"id": batch["row"] + 100 * batch["source"], "valid": batch["valid"]}


def source_of(name, path=FROZEN / "lists.parquet", weights=(1, 1)):
    streams = [rf.TokenDataset(path, 64), rf.TokenDataset(FROZEN / "lists.parquet", 64).split(0.2, seed=1)[1]]
    return rf.Mix(list(zip(streams, weights, strict=True)), rows=36) if "mix" in name else streams[0]


def options_of(name):
    shuffle = {"unshuffled": False, "shuffled": True, "full": "full"}[name.split()[0]]
    columns = {"row": rf.RowIndex(), "source": rf.SourceIndex()}
    return {"shuffle": shuffle, "columns": columns, "transform": numbered, "tail": "pad"}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("version", [1, 2])
def test_the_saved_epoch_ends_as_it_was_planned_and_later_ones_have_the_last_row(name, version):
    case, source, options = CASES[name], source_of(name), options_of(name)
    state = case["state"] if version == 2 else as_version_1(case["state"])
    rest, state = on_ranks(source, 3, 2, state, **options)
    assert ids_by_step(rest) == case["rest"]
    steps = case["before"] + case["rest"]
    for _ in range(3):
        batches, state = on_ranks(source, 1, 1, state, **options)
        steps += ids_by_step(batches)
    counts = Counter(row for step in steps for row in step)
    assert counts[23] == (2 if "mix" in name else 3)
    assert max(counts[row] for row in range(23)) - min(counts[row] for row in range(23)) <= ("mix" in name)
    if "mix" in name:
        *full, last = (counts[row] for row in range(100, max(counts) + 1))
        assert 0 < last < min(full)
        assert max(full) - min(full) <= 1


@pytest.mark.parametrize("name", CASES)
def test_a_state_from_the_rest_of_that_epoch_goes_on_exactly(name):
    source = source_of(name)
    unbroken = loader(source, 2, rank=1, world_size=3, threads=0, **options_of(name))
    unbroken.load_state_dict(CASES[name]["state"])
    states, batches = [saved(unbroken)], []
    for batch in unbroken.steps(12):
        batches.append(real_ids(batch))
        states.append(saved(unbroken))
    for done, state in enumerate(states):
        with loader(source, 2, rank=1, world_size=3, threads=0, **options_of(name)) as resumed:
            resumed.load_state_dict(state)
            assert saved(resumed) == state
            assert list(map(real_ids, resumed.steps(12 - done))) == batches[done:]


@pytest.mark.parametrize("name", [name for name in CASES if "mix" not in name])
def test_such_a_state_also_goes_on_after_new_files(tmp_path, name):
    shutil.copy(FROZEN / "lists.parquet", tmp_path)
    write_lists(tmp_path / "more.parquet", [[1] * 64] * 5)
    options = options_of(name) | {"on_change": "continue"}
    rest, state = on_ranks(source_of(name, tmp_path), 3, 2, CASES[name]["state"], **options)
    assert ids_by_step(rest) == CASES[name]["rest"]
    (batches,), _ = on_ranks(source_of(name, tmp_path), 1, 50, state, **options)
    assert sorted(real_ids(batches[0])) == list(range(29))


@pytest.mark.parametrize("name", [name for name in CASES if "mix" in name])
def test_such_a_state_also_goes_on_with_other_weights(name):
    case, options = CASES[name], options_of(name) | {"on_change": "continue"}
    with loader(source_of(name, weights=(5, 1)), 1, **options) as resumed:
        resumed.load_state_dict(case["state"])
        steps = case["before"] + list(map(real_ids, resumed.steps(80)))
    rows = [row for step in steps for row in step if row < 100]
    assert (sorted(rows[:23]), sorted(rows[23:47])) == (list(range(23)), list(range(24)))
