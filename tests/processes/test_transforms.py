import gc
import os
import pickle
import random
import signal
import threading
from collections import namedtuple
from functools import partial

import numpy as np
import psutil
import pytest
from support import ids, loader, loader_threads, run_python, write, write_ids

import rowfeed as rf
from rowfeed._runtime import workers


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("data"), [70, 30], [100])


def on_batch(number, action):
    """A transform for unshuffled batches of 10, which gives its process id."""

    def transform(batch):
        if batch["id"][0] == 10 * number:
            action()
        return os.getpid()

    return transform


def test_order_state_and_results_are_those_of_no_processes(data):
    Step = namedtuple("Step", "ids noise")

    def run(processes):
        def transform(batch, rng):
            return Step(batch["id"].tolist(), rng.random())

        with loader(data, 7, shuffle=True, transform=transform, processes=processes) as batches:
            steps = [(step, batches.state_dict()) for step in batches.steps(70)]
            batches.load_state_dict(steps[11][1])
            assert list(batches.steps(5)) == [step for step, _ in steps[12:17]]
        assert {type(step) for step, _ in steps} == {Step}
        return steps

    assert run(2) == run(0)


def test_global_generators_follow_the_batch(data):
    def draws(processes):
        options = {"transform": lambda batch: (random.random(), np.random.random()), "processes": processes}
        with loader(data, 10, **options) as batches:
            return list(batches.steps(40))

    first = draws(1)
    assert first == draws(2)
    assert len({number for pair in first for number in pair}) == 80


def test_torch_is_seeded_even_if_the_transform_imports_it(data):
    def transform(batch):
        import torch

        return torch.rand(1).item()

    with loader(data, 50, transform=transform, processes=1) as batches:
        state, first = batches.state_dict(), list(batches)
        batches.load_state_dict(state)
        assert list(batches) == first
    assert len(set(first)) == 4


def test_tensors_cross_both_ways(data):
    import torch

    def transform(batch):
        batch["id"] += 1
        grid = batch["id"].reshape(2, -1)
        return [batch["id"], grid.T, grid.bfloat16(), grid[0, 0], grid.to_sparse(), grid.float().requires_grad_()]

    with rf.Loader(data, 10, transform=transform, processes=1) as batches:
        steps = list(batches)
    for step, expected in zip(steps, rf.Loader(data, 10, transform=transform), strict=True):
        torch.testing.assert_close(step, expected, rtol=0, atol=0)
        assert step[-1].requires_grad


@pytest.mark.parametrize("output", ["numpy", "arrow", "pandas", "jax"])
def test_each_kind_of_batch_crosses(tmp_path, output):
    path = write(tmp_path / "a.parquet", {"text": ["a", None, "c"] * 5, "lists": [[1], [], [2, 3]] * 5})
    with loader(path, 4, output=output, transform=lambda batch: batch, processes=1) as batches:
        assert list(map(str, batches)) == list(map(str, loader(path, 4, output=output)))


def test_workers_last_until_the_loader_ends(data):
    batches = loader(data, 10, transform=lambda batch: os.getpid(), processes=2, threads=0)
    pids = set(batches)
    next(iter(batches))
    batches.set_epoch(5)
    pids |= {*batches, *batches}
    assert len(pids) == 2
    batches.close()
    assert not any(map(psutil.pid_exists, pids))

    pids = set(batches)
    copy = pickle.loads(pickle.dumps(loader(data, 10, transform=len, processes=2)))
    assert len(copy) == 20
    del batches
    gc.collect()
    assert not any(map(psutil.pid_exists, pids))
    assert not loader_threads()


def test_kept_batches_stay_intact_and_hold_no_descriptors(tmp_path):
    def transform(batch):
        return np.full(40_000 if batch["id"][0] % 10 == 0 else 4, batch["id"][0])[1:]

    with loader(write_ids(tmp_path, [2000]), 1, transform=transform, processes=2) as batches:
        before = psutil.Process().num_fds()
        kept = list(batches)
        assert psutil.Process().num_fds() < before + 40
    assert [set(np.unique(array)) for array in kept] == [{row} for row in range(2000)]


def test_an_error_comes_at_its_place_with_its_traceback(data):
    with loader(data, 10, transform=on_batch(13, lambda: {}["key"]), processes=2) as batches:
        steps = []
        with pytest.raises(KeyError) as caught:
            steps.extend(batches)
    assert len(steps) == 13
    assert '{}["key"]' in str(caught.value.__cause__)


def test_a_killed_worker_is_named_with_its_batch_and_replaced(data, tmp_path):
    def die_once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            signal.raise_signal(signal.SIGKILL)

    with loader(data, 10, transform=on_batch(13, die_once), processes=2) as batches:
        steps = []
        with pytest.raises(rf.Error, match=r"batch 13 of epoch 0 .* killed by SIGKILL"):
            steps.extend(batches)
        assert len(steps) == 13
        assert len(list(batches.steps(7))) == 7
        assert batches.epoch == 1


def test_a_stuck_worker_is_reported_and_does_not_hold_up_the_next_pass(data, tmp_path, monkeypatch):
    def stick_once():
        if not (tmp_path / "stuck").exists():
            (tmp_path / "stuck").touch()
            threading.Event().wait()

    with loader(
        data, 10, transform=on_batch(0, lambda: (tmp_path / "go").exists() and stick_once()), processes=1
    ) as it:
        list(it)
        (tmp_path / "go").touch()
        it.set_epoch(2)
        with monkeypatch.context() as patch:
            patch.setattr(workers, "STUCK_SECONDS", 0.5)
            patch.setattr(workers, "_WORTH_WAITING_SECONDS", 0.1)
            with pytest.raises(rf.RowfeedWarning, match=r"may be stuck.* batch 0 of epoch 2"):
                list(it)
        (tmp_path / "go").unlink()
        assert len(list(it)) == 20


def test_a_transform_that_cannot_be_sent_says_so(data):
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"transform cannot be sent .*lock"):
        next(iter(loader(data, 10, transform=lambda batch: lock, processes=1)))


def test_no_process_starts_without_a_transform(data):
    with loader(data, 10, processes=2) as batches:
        assert ids(batches) == list(range(200))
        assert not loader_threads()


def test_ctrl_c_and_a_fork_leave_nothing_running(data):
    script = """
        import os, signal, sys
        import rowfeed as rf

        def transform(batch):
            if batch["id"][0] == 50:
                os.killpg(parent, signal.SIGINT)
                signal.pause()
            return os.getppid()

        parent = os.getpid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        loader = rf.Loader(sys.argv[1], 10, output="numpy", transform=transform, processes=1)
        print(set(loader.steps(2)) == {parent}, flush=True)
        if not os.fork():
            print(set(loader.steps(2)) == {os.getpid()})
            sys.exit()
        os.wait()
        try:
            list(loader)
        except KeyboardInterrupt:
            print("interrupted")
    """
    # Workers share the output pipes, so this returns only when all have ended.
    done = run_python(script, data, process_group=0, env=os.environ | {"PYTHONWARNINGS": "ignore"})
    assert (done.stdout, done.stderr) == ("True\nTrue\ninterrupted\n", "")


@pytest.mark.parametrize("processes", [0, 1])
def test_a_transform_gets_the_epoch_of_its_batch(processes):
    with loader({"id": range(4)}, 2, transform=lambda _, epoch: epoch, processes=processes) as made:
        assert list(made.steps(5)) == [0, 0, 1, 1, 2]
        made.set_epoch(7)
        assert list(made) == [7, 7]


def test_an_epoch_that_is_the_batch_or_is_bound_stays():
    for transform in (lambda epoch: len(epoch["id"]), partial(lambda _, epoch: epoch, epoch=4)):
        assert list(loader({"id": range(4)}, 4, transform=transform)) == [4]
