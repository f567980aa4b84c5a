"""on_change="continue": new files and new mixes, against a plain model of which rows were seen."""

import json
import os
import random
import shutil
from collections import Counter

import numpy as np
import pyarrow.compute as pc
import pytest
from resuming import assert_resumes_from_every_step, ids_by_step, on_ranks, saved
from support import ids, loader, write
from token_support import write_lists, write_megatron

import rowfeed as rf
from rowfeed._order.file_sets import FileSet
from rowfeed._tables.value_hashes import hash_values

SPAN = 100_000


class Folder:
    """Files whose ids count on from `first`. Their times tell nothing of their age."""

    def __init__(self, path, first=0):
        self.path, self.first, self.rows = path, first, 0

    def add(self, name, rows, group_rows=4):
        numbers = np.arange(rows) + self.first + self.rows
        self.rows += rows
        os.utime(write(self.path / f"{name}.parquet", {"id": numbers}, row_group_size=group_rows), (0, 0))
        return self

    @property
    def ids(self):
        return list(range(self.first, self.first + self.rows))


class Passes:
    """Checks a source's rows, step by step: each pass has every row that there was when it began, once."""

    def __init__(self, present):
        self.present, self.left, self.given, self.begun = present, set(), 0, 0

    def take(self, rows):
        self.given, rows = self.given + len(rows), Counter(rows)
        while rows:
            if not self.left:
                self.left, self.begun = set(self.present()), self.begun + 1
            due = self.left & rows.keys()
            self.left, rows = self.left - due, rows - Counter(due)
            assert not (rows and self.left), f"{sorted(rows)} came while {sorted(self.left)} were left"


def some_job(rng):
    world_size = rng.choice([1, 1, 2, 3])
    lanes = rng.choice([None, None, 2 * world_size])
    return {"world_size": world_size, "batch_size": rng.choice([2, 4, 6]), "lanes": lanes, "tail": "pad"}


def some_order(rng):
    windows = [{"shuffle": True, "window_rows": rows} for rows in (7, 30, 999)]
    return rng.choice([*windows, {"shuffle": False}, {"shuffle": "full"}]) | {"on_change": "continue"}


def run(source, state, steps, job, order, rng):
    """Take some steps, and check that a stop among them changes nothing. Returns each step's ids, and the state."""
    options = job | order | {"threads": rng.choice([0, 0, 2])}
    batches, end = on_ranks(source, state=state, steps=steps, **options)
    early = rng.randrange(steps + 1)
    _, middle = on_ranks(source, state=state, steps=early, **options)
    later, same_end = on_ranks(source, state=middle, steps=steps - early, **options | {"on_change": "error"})
    assert (ids_by_step(later), same_end) == (ids_by_step(batches)[early:], end)
    return ids_by_step(batches), end


@pytest.mark.parametrize("seed", range(25))
def test_histories_of_new_files(tmp_path, seed):
    rng, folder, state = random.Random(seed), Folder(tmp_path).add("m", 30), None
    order, is_filtered = some_order(rng), seed % 3 == 0
    model = Passes(lambda: [row for row in folder.ids if row % 4 or not is_filtered])
    for _ in range(8):
        for _ in range(rng.choice([0, 1, 3])):
            folder.add(f"{rng.randrange(1 << 30):x}", rng.randint(1, 25), rng.choice([2, 9]))
        dataset = rf.ParquetDataset(tmp_path, where=pc.bit_wise_and(pc.field("id"), 3) > 0 if is_filtered else None)
        steps, state = run(dataset, state, rng.randint(1, 12), some_job(rng), order, rng)
        for step in steps:
            model.take(step)
        assert state["epoch"] == model.begun - bool(model.left)
        assert len(json.dumps(state)) < 1000


@pytest.mark.parametrize("seed", range(24))
def test_histories_of_mixes(tmp_path, seed):
    rng, state = random.Random(seed), None
    folders = {
        name: Folder(tmp_path / name, number * SPAN).add("m", rng.choice([3, 40, 300]), rng.choice([2, 5]))
        for number, name in enumerate(["web", "code", "a very long name: with | separators, é"])
    }
    models = {name: Passes(lambda folder=folder: folder.ids) for name, folder in folders.items()}
    order, weights, rows = some_order(rng), {"web": 1}, 100
    for _ in range(9):
        if rng.random() < 0.7:
            names = rng.sample(sorted(folders), rng.randint(1, 3))
            weights = {name: rng.choice([0, 1, 2, 7]) if at else 1 for at, name in enumerate(names)}
        rows = rng.choice([rows, rows, 17, 60, 600])
        if rng.random() < 0.3:
            rng.choice(list(folders.values())).add(f"{rng.randrange(1 << 30):x}", rng.randint(1, 25))
        mix = rf.Mix({name: (folders[name].path, weight) for name, weight in weights.items()}, rows=rows)
        job = some_job(rng)
        steps, state = run(mix, state, rng.randint(1, 10), job, order, rng)
        counts = Counter(row // SPAN for step in steps for row in step)
        for number, (name, model) in enumerate(models.items()):
            for step in steps:
                model.take([row for row in step if row // SPAN == number])
            share = weights.get(name, 0) / sum(weights.values())
            assert abs(counts[number] - share * counts.total()) <= 8 * (job["lanes"] or job["world_size"]) * bool(share)
        reader = loader(mix, 1, **order)
        reader.load_state_dict(state)
        for name, found in reader.stats()["sources"].items():
            assert (found["rows"], np.ceil(found["passes"])) == (models[name].given, models[name].begun)


@pytest.mark.parametrize("pack", ["stream", "whole"])
@pytest.mark.parametrize("format", ["megatron", "parquet"])
@pytest.mark.parametrize("shuffle", [True, "full"])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_token_datasets_end_their_pass_on_the_old_rows(tmp_path, pack, format, shuffle, is_mixed):
    def add(name, first):
        documents = [[first + number] * (1 + number % 7) for number in range(40)]
        if format == "megatron":
            return write_megatron(tmp_path / name, documents)
        return write_lists(tmp_path / f"{name}.parquet", documents, row_group_size=9)

    def rows_of(reader, steps):
        return [tuple(batch["input_ids"][0].tolist()) for batch in reader.steps(steps)]

    def opened():
        dataset = rf.TokenDataset(tmp_path, 8, pack=pack)
        source = rf.Mix({"text": (dataset, 1)}, rows=25) if is_mixed else dataset
        return rows_of(loader(dataset, 1), len(dataset)), loader(source, 1, shuffle=shuffle, on_change="continue")

    add("b", 100), add("d", 200)
    old, first = opened()
    seen = rows_of(first, 11)
    add("a", 300), add("c", 400)
    everything, second = opened()
    second.load_state_dict(saved(first))
    rest = rows_of(second, len(old) - 11)
    assert rest == rows_of(first, len(old) - 11)
    assert Counter(seen + rest) == Counter(old)
    assert Counter(rows_of(second, len(everything))) == Counter(everything)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "data").add("b", 10).add("d", 10)


def state_after(source, steps, **options):
    return on_ranks(source, 1, 2, steps=steps, **{"shuffle": True, **options})[1]


def resumed(source, state, **options):
    reader = loader(source, 2, **{"shuffle": True, "on_change": "continue", **options})
    reader.load_state_dict(state)
    return reader


def test_the_epoch_ends_with_the_batches_that_it_would_have_had(folder):
    state = state_after(folder.path, 3)
    expected = ids(resumed(folder.path, state))
    folder.add("a", 7).add("c", 3)
    reader = resumed(folder.path, state)
    assert (len(reader), ids(reader)) == (10, expected)
    fresh = loader(folder.path, 2, shuffle=True, window_rows=state["window_rows"])
    fresh.set_epoch(1)
    assert (len(reader), ids(reader)) == (15, ids(fresh))
    for each in reader, fresh:
        each.set_epoch(0)
    assert (len(reader), ids(reader)) == (15, ids(fresh))


def test_a_list_of_folders_may_grow(tmp_path):
    days = [Folder(tmp_path / f"day={day}", day * SPAN).add("part", 6) for day in (1, 2)]
    reader = resumed([day.path for day in days], state_after([days[0].path], 1, columns=["id"]), columns=["id"])
    assert (len(reader), len(ids(reader)), sorted(ids(reader))) == (3, 4, days[0].ids + days[1].ids)


def test_the_default_is_an_error_that_says_what_changed(folder):
    state = state_after(folder.path, 3)
    folder.add("c", 5)
    message = r"rows is 20, .* had 2 files and now has 3: the first new one is .*c.parquet.*on_change='continue'"
    with pytest.raises(rf.StateError, match=message) as caught:
        resumed(folder.path, state, on_change="error")
    assert "set_epoch" not in str(caught.value)


@pytest.mark.parametrize("change", ["removed", "rewritten", "removed and added"])
def test_lost_files_say_exactly_what_happens(folder, change):
    states = state_after(folder.path, 3), state_after(folder.path, 10)
    (folder.path / "b.parquet").unlink()
    for name in {"removed": "", "rewritten": "b", "removed and added": "ac"}[change]:
        folder.add(name, 10)
    present = sorted(ids(loader(folder.path, 99)))
    message = f"the 14 rows that were left of epoch 0 are skipped, and epoch 1 starts now, with all {len(present)} rows"
    with pytest.raises(rf.StateError, match=f"Use the data .* With .*'continue'.*{message}"):
        resumed(folder.path, states[0], on_change="error")
    with pytest.warns(rf.RowfeedWarning, match=message):
        readers = [resumed(folder.path, states[0])]
    # Between epochs, nothing is lost.
    for reader in *readers, resumed(folder.path, states[1]):
        assert (reader.epoch, sorted(ids(reader))) == (1, present)


def test_a_source_that_lost_files_starts_its_next_pass_and_the_others_go_on(folder, tmp_path):
    other = Folder(tmp_path / "other", SPAN).add("a", 20)

    def mix():
        return rf.Mix({"web": (folder.path, 1), "code": (other.path, 1)}, rows=100)

    batches, state = on_ranks(mix(), 2, 2, steps=2, shuffle=True)
    (folder.path / "b.parquet").unlink()
    with pytest.warns(rf.RowfeedWarning, match="Source 'web' had 2 .* the 16 rows that were left of its current pass"):
        later = ids(resumed(mix(), state).steps(17))
    assert sorted([row for row in later if row < SPAN][:10]) == folder.ids[10:]
    assert sorted([row for row in ids(batches[0] + batches[1]) + later if row >= SPAN][:20]) == other.ids


def test_only_the_files_and_the_mix_may_change(folder):
    state = state_after(folder.path, 3)
    for source, options, message in [
        (folder.path, {"seed": 1}, "its seed is 0"),
        (rf.ParquetDataset(folder.path, where=pc.field("id") > 3), {}, "another filter, split or packing"),
        (rf.Mix([(folder.path, 1)], rows=20), {}, "'all rows', and this loader's is 'mix of"),
        (sorted(folder.path.iterdir(), reverse=True), {}, "the same files, but in another order"),
    ]:
        with pytest.raises(rf.StateError, match=message):
            resumed(source, state, **options)


def training_rows(folder, by=None):
    return rf.ParquetDataset(folder.path).split(0.3, by=by)[0]


@pytest.mark.parametrize(("name", "by"), [("a", None), ("z", rf.RowIndex()), ("a", "id")])
def test_a_split_keeps_its_rows_when_a_file_is_added(folder, name, by):
    state = state_after(training_rows(folder, by), 2)
    expected = ids(resumed(training_rows(folder, by), state))
    assert ids(resumed(training_rows(folder.add(name, 7), by), state)) == expected


def test_a_new_file_that_moves_a_split_by_position_is_refused(folder):
    state = state_after(training_rows(folder, rf.RowIndex()), 2)
    with pytest.raises(rf.StateError, match=r"held-out rows would be trained on.*sort last"):
        resumed(training_rows(folder.add("a", 7), rf.RowIndex()), state)


def test_a_split_by_file_may_lose_files_but_not_have_them_renamed(folder):
    before, state = set(ids(loader(training_rows(folder), 9))), state_after(training_rows(folder), 2)
    first = min(folder.path.iterdir())
    first = first.rename(first.with_stem("renamed"))
    with pytest.raises(rf.StateError, match="held-out rows would be trained on"):
        resumed(training_rows(folder), state)
    first.unlink()
    with pytest.warns(rf.RowfeedWarning, match="are skipped"):
        assert set() < set(ids(resumed(training_rows(folder), state))) < before


@pytest.mark.parametrize("grows", [False, True])
def test_a_state_whose_split_fell_otherwise_is_refused(folder, monkeypatch, grows):
    """Earlier releases hashed a whole float by its bits."""
    with monkeypatch.context() as patch:
        patch.setattr("rowfeed._tables.filters.split_hash.hash_values", lambda array: hash_values(array) + np.uint64(1))
        state = state_after(training_rows(folder, "id"), 2)
    with pytest.raises(rf.StateError, match=r"other rows selected.*whole floats"):
        resumed(training_rows(folder.add("z", 7) if grows else folder, "id"), state)


@pytest.mark.parametrize("in_mix", [False, True])
def test_a_state_of_a_split_by_position_names_the_way_to_go_on(folder, in_mix):
    def source(by):
        return rf.Mix([(training_rows(folder, by), 1)], rows=40) if in_mix else training_rows(folder, by)

    with pytest.raises(rf.StateError, match=r"by=RowIndex\(\)"):
        resumed(source(None), state_after(source(rf.RowIndex()), 2))


def test_sources_of_a_list_are_known_by_their_files_when_they_move_or_get_names(folder, tmp_path):
    other = Folder(tmp_path / "other", SPAN).add("a", 20)
    seen, state = [], None
    for sources in (
        [(folder.path, 1), (other.path, 1)],
        [(other.path, 1), (folder.path, 1)],
        {"web": (folder.path, 1), "code": (other.path, 1)},
    ):
        options = {"shuffle": True, "on_change": "continue"}
        batches, state = on_ranks(rf.Mix(sources, rows=100), 2, 2, state, 4 if state else 2, **options)
        seen += ids(batches[0] + batches[1])
    assert sorted(seen) == folder.ids + other.ids


def test_a_new_mix_keeps_the_epochs_steps_and_resumes_from_each(folder, tmp_path):
    other = Folder(tmp_path / "other", SPAN).add("a", 50)
    _, state = on_ranks(rf.Mix([(folder.path, 1), (other.path, 1)], rows=40), 2, 1, steps=7, shuffle=True)
    mix = rf.Mix([(folder.path, 1), (other.path, 3)], rows=40)
    with pytest.raises(rf.StateError, match=r"mix of 0\.5 .*mix of 0\.25 .*on_change='continue'"):
        resumed(mix, state, on_change="error")
    reader = resumed(mix, state)
    assert (reader.epoch, len(reader), len(list(reader))) == (0, 20, 13)
    assert resumed(rf.Mix([(folder.path, 1), (other.path, 1)], rows=10), state).epoch == 1

    def noisy(batch, rng):
        return batch | {"noise": rng.integers(1 << 60)}

    batches = assert_resumes_from_every_step(lambda: resumed(mix, state, transform=noisy))
    assert len({batch["noise"] for batch in batches}) == len(batches)


def test_the_state_does_not_grow_with_changes_on_one_rank_and_forgets_those_on_several(folder, tmp_path):
    other, state, sizes = Folder(tmp_path / "other", SPAN).add("a", 900), None, []
    options = {"shuffle": True, "on_change": "continue"}
    for weight in range(1, 30):
        mix = rf.Mix([(folder.path, weight), (other.path, 9)], rows=400)
        _, state = on_ranks(mix, 1 if weight < 25 else 2, 2, state, 2, **options)
        sizes.append(state["cuts"].count("|"))
    assert (max(sizes[:24]), sizes[-1]) == (2, 5)
    (reader := resumed(mix, state)).skip(1000)
    assert "|" not in reader.state_dict()["cuts"]


def test_a_large_mix_names_its_sources_only_if_it_may_change(folder):
    def mix(first_weight):
        return rf.Mix([(folder.path, first_weight)] + [(folder.path, 1)] * 39, rows=400)

    small = state_after(mix(1), 3)
    assert len(json.dumps(small)) < 1000
    with pytest.raises(rf.StateError, match=r"version 1.*load it into Loader\(..., on_change='continue'\) on the old"):
        resumed(mix(2), small)
    assert len(resumed(mix(2), saved(resumed(mix(1), small)))) == 200


def test_a_window_that_no_longer_fits_is_a_warning(tmp_path):
    # With large pages, threads that happen to overlap would pass the budget, which is another warning.
    big = write(tmp_path / "a.parquet", {"id": np.arange(400_000)}, use_dictionary=False, data_page_size=1 << 16)
    state = state_after(rf.Mix([(big, 1)], rows=400_000), 1, memory="16MiB")
    reader = resumed(rf.Mix([(big, 1)] * 4, rows=400_000), state, memory="16MiB")
    with pytest.warns(rf.RowfeedWarning, match="decoded in several passes"):
        next(iter(reader))


def test_a_full_shuffle_holds_the_old_rows_or_the_new_ones_and_never_both(folder, tmp_path):
    options = {"shuffle": "full", "store": tmp_path / "store"}
    state = state_after(folder.path, 3, **options)
    reader = resumed(folder.add("a", 5).path, state, **options)
    assert (len(ids(reader)), len(reader._stores.opened)) == (14, 1)
    assert (sorted(ids(reader)), len(reader._stores.opened)) == (folder.ids, 1)


@pytest.mark.parametrize(
    ("files", "new", "has_times", "is_found"),
    [
        (5000, range(7, 5000, 160), False, True),
        (5000, range(1000, 3000), False, True),
        (5000, range(0, 5000, 3), True, True),
        (1000, range(0, 1000, 2), False, True),
        (5000, range(7, 5000, 150), False, False),
    ],
    ids=["32", "neighbours", "written last", "few in all", "too many"],
)
def test_old_files_are_found_among_many(files, new, has_times, is_found):
    signatures = [(f"part-{number}", b"footer") for number in range(files)]
    old = [number for number in range(files) if number not in new]
    summary = FileSet.of("", [signatures[number] for number in old], np.ones(1))
    times = [has_times * (number in new) for number in range(files)]
    assert next(summary.find_among(signatures, times), None) == (old if is_found else None)
    assert is_found or not summary.always_finds_among(files)


def test_new_files_that_cannot_be_told_from_the_old_are_refused_and_their_times_tell(tmp_path):
    many = Folder(tmp_path / "many").add("0", 9)

    def mix():
        return rf.Mix([(many.path, 1)] + [(write(tmp_path / "one.parquet", {"id": [-1]}), 1)] * 15, rows=99)

    for number in range(2, 100, 2):
        shutil.copy2(many.path / "0.parquet", many.path / f"{number}.parquet")
    state = state_after(mix(), 20, on_change="continue")
    for number in 1, 11, 21:
        many.add(str(number), 5)
    with pytest.raises(rf.StateError, match=r"Source 0 had 50 .* too many new ones .* only the old files"):
        resumed(mix(), state)
    for number in 1, 11, 21:
        os.utime(many.path / f"{number}.parquet")
    assert saved(resumed(mix(), state))["cuts"] == state["cuts"]
