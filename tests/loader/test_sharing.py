import threading
from contextlib import closing

import pytest

from rowfeed._runtime.sharing import Crew
from rowfeed._runtime.threads import TaskGroup, ThreadPool


def run_all(pool, tasks):
    group = TaskGroup(pool)
    for task in tasks:
        group.add(task)
    pool.wait(group)
    group.check()


@pytest.mark.parametrize("threads", [0, 1, 2, 5])
def test_more_tasks_than_threads_all_get_their_own_results(threads):
    with closing(ThreadPool(threads)) as pool:
        crew, results = Crew(pool, threads), {}

        def task(number):
            return lambda: results.update({number: crew.map(lambda part: (number, part), number)})

        run_all(pool, map(task, range(40)))
    assert results == {number: [(number, part) for part in range(number)] for number in range(40)}


def test_one_task_is_shared_among_all_threads():
    with closing(ThreadPool(3)) as pool:
        crew, barrier, places = Crew(pool, 3), threading.Barrier(3, timeout=60), []
        run_all(pool, [lambda: places.extend(crew.map(lambda _: barrier.wait(), 3))])
    assert sorted(places) == [0, 1, 2]


def test_the_first_part_that_fails_gives_the_error_though_it_fails_last():
    later_has_failed = threading.Event()

    def fail(part):
        if part == 0:
            later_has_failed.wait(60)
        later_has_failed.set()
        raise ValueError(f"part {part}")

    with closing(ThreadPool(2)) as pool, pytest.raises(ValueError, match="part 0"):
        run_all(pool, [lambda: Crew(pool, 2).map(fail, 50)])


@pytest.mark.parametrize(("size", "most"), [(20, 40), (300, 300)])
def test_parts_wait_for_memory_but_one_may_always_run(size, most):
    with closing(ThreadPool(4)) as pool:
        crew = Crew(pool, 4, memory=100)

        def hold(_):
            with crew.holding(size):
                threading.Event().wait(0.001)

        run_all(pool, [lambda: crew.map(hold, 40)])
    assert size <= crew.take_held() <= most
    assert crew.take_held() == 0
