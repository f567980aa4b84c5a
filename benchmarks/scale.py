"""Planning for 100 billion rows, a resume near an epoch's end, and the cost of a Mix."""

import argparse
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import workloads
from measuring import paired

import rowfeed as rf
from rowfeed._order.mixing import MixEpoch
from rowfeed._order.plan import EpochPlan, Share
from rowfeed._order.position import Position
from rowfeed._order.quotas import Proportions
from rowfeed._order.windows import Counts

RANKS, BATCH_SIZE, WINDOW_ROWS = 1024, 4096, 1 << 20


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def plan_one_rank(group_rows: Counts, case: str) -> None:
    """Every window of the last rank's epoch, which is more than a loader plans before its first batch."""
    rows, position = int(group_rows.sum()), Position()
    for ranks in (512, 2048, 1000) if case == "after three resizes" else ():
        earlier = EpochPlan(rows, Share.of(0, ranks, None, BATCH_SIZE, "short"), position)
        position = earlier.after(earlier.steps // 4)
    plan = EpochPlan(rows, Share.of(RANKS - 1, RANKS, None, BATCH_SIZE, "short"), position)
    if case == "a mix of four":
        sources = np.array_split(group_rows, 4)
        proportions = Proportions(plan.rows, [int(groups.sum()) for groups in sources], [60, 30, 9, 1])
        epoch = MixEpoch(proportions, sources, {}, 0, WINDOW_ROWS, plan)
        by_source = [epoch.parts(source, RANKS - 1) for source in range(4)]
    else:
        by_source = plan.parts(group_rows, 0, WINDOW_ROWS)
    planned = sum(part.rows for parts in by_source for part in parts)
    assert planned == sum(plan.lane_rows(RANKS - 1, 0, plan.steps)), "the windows do not hold the rank's rows"


def planning(quick: bool) -> bool:
    group_rows, met = np.random.default_rng(0).integers(50_000, 150_001, 20_000 if quick else 1_000_000), True
    print(f"Planning one rank of {RANKS:,}, over {len(group_rows):,} row groups with {group_rows.sum():,} rows")
    for case in "fresh", "after three resizes", "a mix of four":
        seconds, _ = timed(partial(plan_one_rank, group_rows, case))
        tracemalloc.start()
        plan_one_rank(group_rows, case)
        megabytes = (tracemalloc.get_traced_memory()[1] + group_rows.nbytes) / 1e6
        tracemalloc.stop()
        print(f"  {case}: {seconds:.2f} s (target 2), {megabytes:.0f} MB (target 300)")
        met &= seconds < 2 and megabytes < 300
    return met


def shuffled(name: str, source: Any, **options: Any) -> rf.Loader:
    batch_size = workloads.WORKLOADS[name].batch_size
    return rf.Loader(source, batch_size, columns=workloads.columns(name), shuffle=True, output="numpy", **options)


def first_batch(name: str, source: Any, state: dict[str, Any] | None) -> tuple[float, list[int]]:
    """The seconds from making a loader to its first batch, and that batch's ids."""
    start = time.perf_counter()
    with shuffled(name, source) as loader:
        if state:
            loader.load_state_dict(state)
        for batch in loader:
            return time.perf_counter() - start, batch["id"].tolist()
    raise AssertionError("the loader gave no batch")


def resuming(name: str, quick: bool) -> bool:
    source = workloads.folder(name) / ("part-0.parquet" if quick else "")
    with shuffled(name, source) as unbroken:
        for _ in unbroken.steps(len(unbroken) * 19 // 20):
            pass
        state, (expected,) = unbroken.state_dict(), unbroken.steps(1)
    fresh, resumed = [], []
    for _ in range(1 if quick else 5):
        fresh.append(first_batch(name, source, None)[0])
        seconds, ids = first_batch(name, source, state)
        assert ids == expected["id"].tolist(), "the resumed loader gives another batch"
        resumed.append(seconds)
    start, resume = statistics.median(fresh), statistics.median(resumed)
    print(f"  {name}: fresh {start:.3f} s, resumed {resume:.3f} s, {resume / start:.2f} times (target at most 2)")
    return resume <= 2 * start


def mixing(name: str, quick: bool) -> None:
    files = sorted(workloads.folder(name).glob("*.parquet"))[: 2 if quick else None]
    rows, half = len(rf.ParquetDataset(files)), len(files) // 2

    def epoch(loader: rf.Loader) -> None:
        assert sum(len(batch["id"]) for batch in loader) == rows

    mix = rf.Mix([(files[:half], 1), (files[half:], 1)], rows=rows)
    with shuffled(name, files) as unmixed, shuffled(name, mix) as mixed:
        assert len(np.unique(np.concatenate([batch["id"] for batch in mixed]))) == rows, "rows are lost or repeated"
        ratio = paired(partial(epoch, unmixed), partial(epoch, mixed))
    print(f"  {name}: {ratio:.2f} times the speed of the same files unmixed (no target)")


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run, whose figures mean nothing")
    quick = parser.parse_args().quick
    names = ["tokens"] if quick else list(workloads.WORKLOADS)
    met = [planning(quick)]
    print("The first batch of a shuffled epoch, from its top and from 95% of the way through")
    met += [resuming(name, quick) for name in names]
    print("A Mix of two halves")
    for name in names:
        mixing(name, quick)
    return quick or all(met)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
