"""Where a pass starts and ends, under the call orders of real training loops."""

import pickle

import pytest
from resuming import saved
from support import ids, loader, loader_threads, write_ids

import rowfeed as rf


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Loaders with four steps an epoch."""
    source = rf.ParquetDataset(write_ids(tmp_path_factory.mktemp("ids"), [5, 4], [6]))
    return lambda **options: loader(source, 4, **{"shuffle": True, **options})


@pytest.fixture(scope="module")
def epochs(make):
    unbroken = make()
    return [ids(unbroken) for _ in range(6)]


def take(iterator, count):
    return ids(next(iterator) for _ in range(count))


def state_after(make, steps):
    with make() as first:
        list(first.steps(steps))
        return saved(first)


def loaded(make, steps):
    resumed = make()
    resumed.load_state_dict(state_after(make, steps))
    return resumed


def test_iter_is_free(make, epochs):
    before, reader = set(loader_threads()), make()
    state, first = saved(reader), iter(reader)
    reader.steps(3)
    assert (saved(reader), reader.stats()["bytes_read"]) == (state, 0)
    assert set(loader_threads()) <= before
    start = take(first, 1)
    iter(reader)
    assert start + ids(first) == epochs[0]


def test_handing_over_the_last_batch_advances_the_epoch(make):
    reader = make()
    assert [reader.epoch for _ in range(2) for _ in reader] == [0, 0, 0, 1, 1, 1, 1, 2]


def test_setting_the_current_epoch_changes_nothing(make, epochs):
    reader, seen = make(), []
    for batch in reader:
        reader.set_epoch(reader.epoch)
        seen.append(batch)
    assert ids(seen) == epochs[0]
    resumed = loaded(make, 5)
    resumed.sampler.set_epoch(1)
    assert ids(resumed) == epochs[1][4:]


@pytest.mark.parametrize("epoch", [0, 2, 5])
def test_any_other_epoch_starts_from_its_top(make, epochs, epoch):
    resumed = loaded(make, 6)
    resumed.set_epoch(epoch)
    assert (resumed.epoch, ids(resumed)) == (epoch, epochs[epoch])
    resumed.set_epoch(epoch)
    assert ids(resumed) == epochs[epoch]


def test_a_save_after_the_last_batch_is_the_same_before_and_after_the_loop_ends(make, epochs):
    reader = make()
    inside = [saved(reader) for _ in reader][-1]
    assert inside == saved(reader)
    resumed = make()
    resumed.load_state_dict(inside)
    assert (resumed.epoch, saved(resumed), ids(resumed)) == (1, inside, epochs[1])


def test_the_epoch_that_a_loaded_state_just_ended_is_empty_once(make, epochs):
    resumed = loaded(make, 8)
    resumed.set_epoch(1)
    resumed.set_epoch(1)
    assert saved(resumed) == state_after(make, 8)
    assert ids(resumed) == []
    assert ids(resumed) == epochs[2]
    resumed.set_epoch(1)
    assert ids(resumed) == epochs[1]


@pytest.mark.parametrize(("sets", "epoch"), [([1, 2], 2), ([2, 1], 1), ([0], 0), ([1, 4], 4)])
def test_only_the_first_call_can_make_a_pass_empty(make, epochs, sets, epoch):
    resumed = loaded(make, 8)
    for each in sets:
        resumed.set_epoch(each)
    assert ids(resumed) == epochs[epoch]


@pytest.mark.parametrize("steps", [0, 2, 4, 7])
def test_a_peek_costs_no_rows(make, epochs, steps):
    reader = loaded(make, steps)
    rest = epochs[steps // 4][steps % 4 * 4 :]
    assert take(iter(reader), 1) == rest[:4]
    # The last batch ends its epoch, however it was asked for.
    assert ids(reader) == (epochs[2] if steps == 7 else rest)


def test_an_epoch_that_keeps_being_restarted_warns_once(make):
    reader = make()
    with pytest.warns(rf.RowfeedWarning, match=r"steps\(n\)") as warnings:  # noqa: PT031
        for epoch in [0] * 6 + [1] * 6:
            reader.set_epoch(epoch)
            next(iter(reader))
    assert len(warnings) == 1
    assert warnings[0].filename == __file__


def test_restarts_that_lose_nothing_do_not_warn(make, epochs):
    unshuffled, shuffled = make(shuffle=False), make()
    for epoch in range(6):
        shuffled.set_epoch(epoch)
        assert (take(iter(unshuffled), 1), take(iter(shuffled), 1)) == ([0, 1, 2, 3], epochs[epoch][:4])


@pytest.mark.parametrize("threads", [0, 2])
def test_steps_go_on_from_the_last_batch_across_epochs(make, epochs, threads):
    reader = make(threads=threads)
    seen = take(iter(reader), 1)
    for count in 2, 0, 1, 5, 1:
        batches = list(reader.steps(count))
        assert len(batches) == count
        seen += ids(batches)
    seen += take(reader.steps(), 9) + take(reader.steps(99), 5)
    assert seen == [row for epoch in epochs for row in epoch]
    assert reader.epoch == 6


def test_the_state_counts_batches_handed_over_and_not_those_prefetched(make):
    made = []
    with make(threads=2, transform=lambda batch: made.append(batch) or batch) as reader:
        for steps, _ in enumerate(reader.steps(9), 1):
            assert saved(reader) == state_after(make, steps)
    assert len(made) == 9


@pytest.mark.parametrize("interrupt", [lambda it: it.set_epoch(3), lambda it: it.close(), lambda it: next(iter(it))])
def test_an_iterator_whose_loader_has_moved_says_so(make, interrupt):
    reader = make()
    first = iter(reader)
    next(first)
    interrupt(reader)
    with pytest.raises(RuntimeError, match="cannot go on"):
        next(first)


def test_a_pickled_loader_keeps_its_position(make, epochs):
    with make() as reader:
        running = iter(reader)
        next(running)
        assert ids(pickle.loads(pickle.dumps(reader)).steps(3)) == ids(running) == epochs[0][4:]


# Lightning's calls. `=e:a:b` expects the batches since the last check to be steps a to b of epoch e.
@pytest.mark.parametrize(
    "calls",
    [
        pytest.param("iter iter S0 next4 =0:0:4 state S1 iter next4 =1:0:4", id="fresh"),
        pytest.param("iter load2 iter S0 next2 =0:2:4 S1 iter next4 =1:0:4", id="mid-epoch resume"),
        pytest.param("iter iter S1 next4 =1:0:4", id="epoch-end resume"),
        pytest.param("iter load4 iter S1 next4 =1:0:4", id="last-step resume"),
        pytest.param("iter load2 iter S1 next4 =1:0:4", id="resume after limit_train_batches"),
        pytest.param("iter S0 iter next2 =0:0:2 S0 iter next4 =0:0:4 S0 iter next4 =0:0:4", id="validation"),
    ],
)
def test_lightnings_call_orders(make, epochs, calls):
    seen = []
    with make() as reader:
        assert reader.batch_sampler is None
        for call in calls.split():
            if call == "iter":
                iterator = iter(reader)
            elif call == "state":
                assert saved(reader) == state_after(make, 4)
            elif call.startswith("S"):
                reader.sampler.set_epoch(int(call[-1]))
            elif call.startswith("load"):
                reader.load_state_dict(state_after(make, int(call[-1])))
            elif call.startswith("next"):
                seen += take(iterator, int(call[-1]))
            else:
                epoch, start, stop = map(int, call[1:].split(":"))
                assert seen == epochs[epoch][4 * start : 4 * stop]
                seen = []
            assert len(reader) == 4
