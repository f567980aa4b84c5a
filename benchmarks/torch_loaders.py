"""FileDataLoader, parquet_to_tensor and BatchDataLoader, each beside what users write without them."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import workloads
from measuring import report, resident
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from rowfeed.torch import BatchDataLoader, FileDataLoader, TensorBatchDataset, parquet_to_tensor


def race(ours: Callable[[], Any], theirs: Callable[[], Any], same: Callable[[Any, Any], bool], rounds: int) -> float:
    """The median of how many times as long theirs takes."""
    ratios = []
    for _ in range(rounds):
        start = time.perf_counter()
        our_result = ours()
        middle = time.perf_counter()
        their_result = theirs()
        ratios.append((time.perf_counter() - middle) / (middle - start))
        assert same(our_result, their_result), "the results differ"
        del our_result, their_result
    return statistics.median(ratios)


def slices(paths: list[Path], batch_size: int) -> Iterator[pd.DataFrame]:
    for path in paths:
        frame = pd.read_parquet(path)
        for start in range(0, len(frame), batch_size):
            yield frame.iloc[start : start + batch_size]


def send_slices(paths: list[Path], batch_size: int, queue: Any) -> None:
    for frame in slices(paths, batch_size):
        queue.put(frame)
    queue.put(None)


def queued_slices(paths: list[Path], batch_size: int) -> Iterator[pd.DataFrame]:
    # Forked workers have nothing to import, which is the baseline's best case.
    context = multiprocessing.get_context("fork")
    queue = context.Queue(100)
    workers = [context.Process(target=send_slices, args=(paths[turn::2], batch_size, queue)) for turn in range(2)]
    for worker in workers:
        worker.start()
    for _ in workers:
        while (frame := queue.get()) is not None:
            yield frame
    for worker in workers:
        worker.join()


def file_loader_ratio(
    paths: list[Path], batch_size: int, theirs: Callable[..., Iterable[pd.DataFrame]], rounds: int
) -> float:
    def id_sum(frames: Iterable[pd.DataFrame]) -> int:
        return sum(int(frame["id"].to_numpy().sum()) for frame in frames)

    def ours() -> Iterable[pd.DataFrame]:
        return FileDataLoader(paths, batch_size, num_workers=2)

    # Picking a column costs more than making a small frame, so the values are checked outside the race.
    assert id_sum(ours()) == sum(int(pd.read_parquet(path, columns=["id"])["id"].sum()) for path in paths)
    return race(lambda: sum(map(len, ours())), lambda: sum(map(len, theirs(paths, batch_size))), int.__eq__, rounds)


def tensors_by_hand(paths: list[Path]) -> tuple[torch.Tensor, torch.Tensor]:
    features, targets = [], []
    for path in paths:
        frame = pd.read_parquet(path)
        targets.append(torch.from_numpy(frame.pop("label").to_numpy("float32", copy=True)))
        features.append(torch.from_numpy(frame.to_numpy("float32")))
    return torch.cat(features), torch.cat(targets)


def peak_over_result(paths: list[Path]) -> float:
    """The growth of this process's peak memory, on Linux."""
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    tensors = parquet_to_tensor(paths, "label")
    return (resident("VmHWM") - before) / sum(tensor.nbytes for tensor in tensors)


def row_by_row(dataset: TensorDataset, batch_size: int) -> DataLoader:
    return DataLoader(dataset, batch_size, shuffle=True)


def in_whole_batches(dataset: TensorDataset, batch_size: int) -> DataLoader:
    return DataLoader(dataset, None, sampler=BatchSampler(RandomSampler(dataset), batch_size, drop_last=False))


def batch_loader_ratio(
    tensors: tuple[torch.Tensor, ...], batch_size: int, make_theirs: Callable[..., DataLoader], rounds: int
) -> float:
    def id_sum(batches: Iterable[list[torch.Tensor]]) -> int:
        return int(torch.cat([features[:, -1] for features, _ in batches]).long().sum())

    ours = BatchDataLoader(TensorBatchDataset(tensors, batch_size), shuffle=True)
    theirs = make_theirs(TensorDataset(*tensors), batch_size)
    assert id_sum(ours) == int(tensors[0][:, -1].long().sum())
    return race(lambda: sum(len(y) for _, y in ours), lambda: sum(len(y) for _, y in theirs), int.__eq__, rounds)


def main() -> None:
    paths = sorted(workloads.folder("clicks").glob("*.parquet"))
    tensors = tuple(tensor[:200_000].clone() for tensor in parquet_to_tensor(paths, "label", num_files=1))
    report("parquet_to_tensor, peak memory over its result", peak_over_result(paths), "times", most=1.2)
    for batch_size, files, rounds in ((64, 2, 1), (4096, 8, 3)):
        ratio = file_loader_ratio(paths[:files], batch_size, queued_slices, rounds)
        report(f"FileDataLoader over a queue of slices, batches of {batch_size}", ratio, "times", least=5)
        report("  Over slices in one process", file_loader_ratio(paths[:files], batch_size, slices, 3), "times")
    ratio = race(
        lambda: parquet_to_tensor(paths, "label"),
        lambda: tensors_by_hand(paths),
        lambda ours, theirs: all(map(torch.equal, ours, theirs)),
        rounds=3,
    )
    report("parquet_to_tensor over pandas with torch.cat", ratio, "times", least=4)
    for batch_size in (64, 4096):
        ratio = batch_loader_ratio(tensors, batch_size, row_by_row, rounds=3)
        report(f"BatchDataLoader over a shuffled DataLoader, batches of {batch_size}", ratio, "times", least=20)
        ratio = batch_loader_ratio(tensors, batch_size, in_whole_batches, rounds=3)
        report("  Over one that fetches whole batches", ratio, "times")


if __name__ == "__main__":
    main()
