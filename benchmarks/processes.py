"""A pure-Python transform in one process, in two, and in two workers of torch's DataLoader."""

import statistics
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import pyarrow.parquet as pq
import torch
import workloads
from measuring import report, second_core_gain

import rowfeed as rf

BATCH_SIZE, GROUP_ROWS = 1000, workloads.WORKLOADS["clicks"].group_rows
COLUMNS = ["id", *(f"c{number}" for number in range(26))]


def cross_features(batch: dict[str, Any]) -> dict[str, Any]:
    """Hashes each row's ids together, a value at a time."""
    hashes = []
    for row in zip(*(batch[name].tolist() for name in COLUMNS[1:]), strict=True):
        state = 0
        for value in row * 3:
            state = (state * 31 + value) % 1_000_003
        hashes.append(state)
    return {"id": batch["id"], "cross": torch.tensor(hashes)}


class RowGroups(torch.utils.data.IterableDataset):
    """The usual hand-written dataset: each worker takes its turn of the row groups."""

    def __init__(self, path: Any, groups: int) -> None:
        self.path, self.groups = path, groups

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        mine = list(range(worker.id, self.groups, worker.num_workers))
        for batch in pq.ParquetFile(self.path).iter_batches(BATCH_SIZE, mine, COLUMNS, use_threads=False):
            yield cross_features({name: batch[name].to_numpy(zero_copy_only=False, writable=True) for name in COLUMNS})


def epoch(loader: Iterable[dict[str, Any]], steps: int) -> tuple[float, dict[int, int]]:
    """The seconds taken, and a sum for each batch by its first row."""
    start = time.perf_counter()
    batches = loader.steps(steps) if isinstance(loader, rf.Loader) else islice(loader, steps)
    sums = {int(batch["id"][0]): int(batch["cross"].sum()) for batch in batches}
    return time.perf_counter() - start, sums


def main() -> None:
    torch.set_num_threads(1)
    path, groups = workloads.folder("clicks") / "part-0.parquet", 4
    steps = groups * GROUP_ROWS // BATCH_SIZE
    with rf.Loader(path, BATCH_SIZE, columns=COLUMNS) as plain:
        top, batch = plain.state_dict(), next(iter(plain))
    ceiling = second_core_gain(lambda: [cross_features(batch) for _ in range(steps)])

    def ours(processes: int) -> rf.Loader:
        return rf.Loader(path, BATCH_SIZE, columns=COLUMNS, transform=cross_features, processes=processes)

    theirs = torch.utils.data.DataLoader(RowGroups(path, groups), None, num_workers=2, persistent_workers=True)
    with ours(1) as one, ours(2) as two:
        # All three keep their workers across epochs, so the start is timed apart.
        starts, rounds = [epoch(loader, 2)[0] for loader in (theirs, one, two)], []
        for _ in range(7):
            one.load_state_dict(top)
            two.load_state_dict(top)
            seconds, sums = zip(*(epoch(loader, steps) for loader in (one, two, theirs)), strict=True)
            assert sums[0] == sums[1] == sums[2], "the results differ"
            rounds.append(seconds)

    report("Two processes over one", statistics.median(one / two for one, two, _ in rounds), "times", least=1.7)
    report("  The transform alone, in two forked processes over one", ceiling, "times")
    lead = statistics.median(theirs / two for _, two, theirs in rounds)
    report("Two processes over a DataLoader with two workers", lead, "times", least=1)
    report("First batches, with the start of the workers", starts[2], "s")
    report("  The DataLoader's", starts[0], "s")


if __name__ == "__main__":
    main()
