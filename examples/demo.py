"""Train a small PyTorch model to predict one column of Parquet data from its other numeric columns."""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tqdm import tqdm

import rowfeed as rf

ROUNDS, STEPS, BATCH_SIZE = 5, 300, 512


def generate(folder: Path) -> None:
    """A million rows in which y is a noisy function of x0 to x15."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=16)
    for part in range(4):
        x = rng.normal(size=(16, 250_000)).astype("float32")
        y = weights @ x + 3 * np.sin(2 * x[0]) + 2 * x[1] * x[2] + rng.normal(scale=0.1, size=250_000)
        table = pa.table({f"x{number}": column for number, column in enumerate(x)} | {"y": y})
        pq.write_table(table, folder / f"part-{part}.parquet", row_group_size=50_000)


def is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(check(kind) for check in checks)


def standardized(dataset: rf.ParquetDataset, names: list[str]) -> rf.Stack:
    """Scale by the moments of a sample. A null becomes NaN here, and the mean in training."""
    columns = {"x": rf.Stack(names, dtype="float64")}
    with rf.Loader(dataset, 20_000, columns=columns, shuffle=True, output="numpy") as sampler:
        sample = np.ma.masked_invalid(next(iter(sampler))["x"])
    return rf.Stack(names, dtype="float32", mean=sample.mean(axis=0).filled(0), std=sample.std(axis=0).filled(1))


def clean(batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs on the loader's threads. Rows with no target are left out."""
    known = batch["y"][:, 0].isfinite()
    return batch["x"][known].nan_to_num().clamp(-10, 10), batch["y"][known]


def train(path: str | Path, target: str) -> None:
    dataset = rf.ParquetDataset(path)
    numeric = [field.name for field in dataset.schema if is_number(field.type)]
    features = [name for name in numeric if name != target]
    if target not in numeric or not features or not len(dataset):
        raise ValueError(f"{target!r} must be one of two or more numeric columns with rows; they are {numeric}.")
    columns = {"x": standardized(dataset, features), "y": standardized(dataset, [target])}
    loader = rf.Loader(dataset, BATCH_SIZE, columns=columns, shuffle=True, transform=clean)
    print(f"Predicting {target!r} from {len(features)} columns of {dataset}.")

    torch.manual_seed(0)
    torch.set_num_threads(1)
    layers = [torch.nn.Linear(len(features), 64), torch.nn.ReLU(), torch.nn.Linear(64, 64), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for number in range(1, ROUNDS + 1):
        squares = rows = 0
        for x, y in tqdm(loader.steps(STEPS), f"round {number}", STEPS, leave=False, unit="batch"):
            error = (model(x) - y).square().sum()
            optimizer.zero_grad()
            (error / max(len(y), 1)).backward()
            optimizer.step()
            squares, rows = squares + error.item(), rows + len(y)
        print(f"round {number}: loss {squares / rows if rows else math.nan:.4f}")
    stats = loader.stats()
    print(f"Guessing the mean has loss 1. Trained on {stats['rows']:,} rows in {stats['seconds']:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a Parquet file, folder or glob; the default is generated data")
    parser.add_argument("--target", help="the column to predict")
    options = parser.parse_args()
    if options.data and not options.target:
        parser.error("name the column to predict: make demo DATA=... TARGET=...")
    try:
        with tempfile.TemporaryDirectory() as folder:
            if not options.data:
                generate(Path(folder))
            train(options.data or folder, options.target or "y")
    except (rf.Error, ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
