"""Passing over steps, and finding out what was in one."""

import pytest
from resuming import saved
from support import ids, loader, write_ids

import rowfeed as rf


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [3] * 4, [11])


def fails_on_row_9(batch):
    if 9 in batch["id"]:
        raise OSError("cannot identify image file")
    return batch


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True, "tail": "drop"}, {"shuffle": "full", "rank": 1, "world_size": 2}], ids=str
)
def test_a_skip_leaves_the_state_and_the_batches_that_steps_would(source, is_mixed, options):
    dataset = rf.Mix([(source, 2), (source, 1)], rows=18) if is_mixed else rf.ParquetDataset(source)
    reference = loader(dataset, 4, **options)
    states, batches = [saved(reference)], []
    for batch in reference.steps(20):
        batches.append(batch["id"].tolist())
        states.append(saved(reference))
    for done in 0, 1, 5:
        for count in range(14):
            reader = loader(dataset, 4, threads=0, **options)
            reader.load_state_dict(states[done])
            reader.skip(count)
            assert (saved(reader), reader.stats()["bytes_read"]) == (states[done + count], 0)
            assert next(iter(reader))["id"].tolist() == batches[done + count]


def test_a_skip_of_any_length_is_arithmetic(source):
    reader = loader(source, 4)
    reader.skip(6 * 10**15 + 2)
    assert (reader.epoch, ids(reader)) == (10**15, list(range(8, 23)))


def test_a_loop_that_is_under_way_goes_on_after_the_skip(source):
    reader, seen = loader(source, 4), []
    for batch in reader:
        seen.append(batch["id"][0])
        reader.skip(2 if len(seen) == 1 else 3 * (len(seen) == 3))
    assert (seen, reader.epoch) == ([0, 12, 16], 1)
    for batch in reader.steps(4):
        seen.append(batch["id"][0])
        reader.skip(1)
    assert seen[3:] == [8, 16, 0, 8]


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": 2}, {"processes": 1}], ids=str)
def test_a_transforms_error_says_how_to_go_on(source, options):
    seen = []
    with loader(source, 4, transform=fails_on_row_9, **options) as reader:
        with pytest.raises(OSError, match=r"batch 2 of epoch 0. .* loader.skip\(1\)"):
            seen.extend(batch["id"][0] for batch in reader)
        reader.skip(1)
        assert seen + [batch["id"][0] for batch in reader] == [0, 4, 12, 16, 20]


def test_bad_skips(source):
    with pytest.raises(ValueError, match="n must be at least 0"):
        loader(source, 4).skip(-1)
    with pytest.raises(ValueError, match="no batches to give"):
        loader(source, 99, tail="drop").skip(1)


def test_stats_count_each_sources_rows_and_passes_over_all_ranks(source):
    mix = rf.Mix({"web": (source, 3), "off": (source, 0), "code": (source, 1)}, rows=40)
    reader = loader(mix, 2, rank=1, world_size=2)
    reader.skip(20)
    assert reader.stats()["sources"] == {
        "web": {"rows": 60, "passes": pytest.approx(60 / 23)},
        "off": {"rows": 0, "passes": 0},
        "code": {"rows": 20, "passes": pytest.approx(20 / 23)},
    }


def test_the_rank_is_shown_as_it_is_found(source, monkeypatch):
    reader = loader(source, 4)
    assert (reader.rank, reader.world_size) == (0, 1)
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "rank" not in repr(reader)
    monkeypatch.setenv("RANK", "3")
    assert (reader.rank, reader.world_size) == (3, 4)
    assert "rank=3, world_size=4" in repr(reader)
