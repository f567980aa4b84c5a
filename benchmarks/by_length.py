"""Shuffled, padded batches by a budget of tokens, beside a hand-written loop and Hugging Face's length-grouped sampler.

The loop reads the next file on a thread, and sorts and cuts one file at a time. The sampler's batches have a fixed
number of rows, as many as ours on average, so its largest batch is far above the budget. It gets the lengths for free.
"""

import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import workloads
from measuring import paired, report
from transformers.trainer_pt_utils import LengthGroupedSampler

import rowfeed as rf

FILES, FILE_ROWS, BUDGET = 8, 20_000, 16_384
COLUMNS = {"input_ids": rf.Padded("input_ids", dtype="int64")}

Batch = dict[str, torch.Tensor]


def lognormal(rows: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).lognormal(5.5, 0.8, rows).clip(1, 4096).astype(np.int32)


def files() -> list[Path]:
    paths = [workloads.ROOT / "lognormal" / f"part-{number}.parquet" for number in range(FILES)]
    for number, path in enumerate(paths):
        if not path.exists():
            offsets = np.append(0, lognormal(FILE_ROWS, number).cumsum())
            tokens = np.random.default_rng(number).integers(50_000, size=offsets[-1], dtype=np.int32)
            path.parent.mkdir(parents=True, exist_ok=True)
            table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)})
            pq.write_table(table, path.with_name(".partial"), row_group_size=2000)
            path.with_name(".partial").replace(path)
    return paths


def by_hand(paths: list[Path]) -> Iterator[Batch]:
    def read(path: Path) -> tuple[np.ndarray, np.ndarray]:
        lists = pl.read_parquet(path)["input_ids"].rechunk().to_arrow()
        return lists.values.to_numpy(), lists.offsets.to_numpy()

    rng = np.random.default_rng()
    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(read, paths[0])
        for following in [*paths[1:], None]:
            values, offsets = ahead.result()
            if following:
                ahead = pool.submit(read, following)
            lengths = np.diff(offsets)
            order, batches = np.argsort(rng.random(len(lengths)) - lengths), []
            while len(order):
                batches.append(order[: BUDGET // lengths[order[0]]])
                order = order[len(batches[-1]) :]
            for rows in map(batches.__getitem__, rng.permutation(len(batches))):
                places = np.arange(lengths[rows[0]])
                mask = places < lengths[rows, None]
                ids = np.multiply(values.take(offsets[rows, None] + places, mode="clip"), mask, dtype=np.int64)
                yield {"input_ids": torch.from_numpy(ids), "input_ids_mask": torch.from_numpy(mask)}


def padded(rows: list[dict[str, torch.Tensor]]) -> Batch:
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    lengths = torch.tensor([len(row["input_ids"]) for row in rows])
    return {"input_ids": ids, "input_ids_mask": torch.arange(ids.shape[1]) < lengths[:, None]}


def length_grouped(paths: list[Path], rows: int) -> Iterable[Batch]:
    table = pq.read_table(paths)
    sampler = LengthGroupedSampler(rows, lengths=pl.from_arrow(table)["input_ids"].list.len().to_list())
    dataset = datasets.Dataset(table, fingerprint="lognormal").with_format("torch")
    return torch.utils.data.DataLoader(dataset, rows, sampler=sampler, collate_fn=padded, num_workers=2)


def epoch(batches: Iterable[Batch]) -> None:
    assert sum(len(batch["input_ids"]) for batch in batches) == FILES * FILE_ROWS


def describe(name: str, batches: Iterable[Batch], most_padding: float | None = None) -> None:
    real, sizes = np.array([(int(each["input_ids_mask"].sum()), each["input_ids"].numel()) for each in batches]).T
    report(f"{name}: padding", float(100 - 100 * real.sum() / sizes.sum()), "%", most=most_padding)
    report(f"{name}: tokens, as a share of the largest batch", 100 * real.mean() / sizes.max(), "%")


def planning() -> None:
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"tokens": lognormal(5_000_000, 0)}), first := Path(folder, "0.parquet"))
        for number in range(1, 20):
            shutil.copy(first, Path(folder, f"{number}.parquet"))
        by_length, times = rf.ByLength("tokens", BUDGET), [time.process_time()]
        loader = rf.Loader(folder, by_length, shuffle=True, window_rows=1 << 18, rank=0, world_size=64)
        times.append(time.process_time())
        len(loader)
        times.append(time.process_time())
        loader.skip(1000)
        resized = rf.Loader(folder, by_length, shuffle=True, rank=0, world_size=48)
        resized.load_state_dict(loader.state_dict())
        times.append(time.process_time())
        len(resized)
        times.append(time.process_time())
    reading, plan, _, resize = np.diff(times)
    report("100 million rows: reading their lengths", reading, "CPU s")
    report("100 million rows: planning an epoch", plan, "CPU s")
    report("100 million rows: planning the rest of one after a resize", resize, "CPU s")


def main() -> None:
    torch.set_num_threads(1)
    paths = files()
    with rf.Loader(paths, rf.ByLength("input_ids", BUDGET), columns=COLUMNS, shuffle=True) as loader:
        grouped = length_grouped(paths, round(FILES * FILE_ROWS / len(loader)))
        describe("ByLength", loader, most_padding=10)
        describe("The hand-written loop", by_hand(paths))
        describe("LengthGroupedSampler", grouped)
        ratio = paired(lambda: epoch(by_hand(paths)), lambda: epoch(loader))
        report("ByLength, as a multiple of the hand-written loop's speed", ratio, "x", least=1)
        ratio = paired(lambda: epoch(grouped), lambda: epoch(loader), rounds=1)
        report("ByLength, as a multiple of LengthGroupedSampler's speed", ratio, "x")
    planning()


if __name__ == "__main__":
    main()
