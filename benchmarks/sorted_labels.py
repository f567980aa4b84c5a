"""The accuracy that each kind of shuffle gives a classifier, when large rows are sorted by their label.

The images are made up: each is its class's pattern under heavy noise.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import workloads
from measuring import report
from torch.utils.data import DataLoader, StackDataset

import rowfeed as rf

CLASSES, ROWS_OF_CLASS, PIXELS, BATCH, EPOCHS = 100, 200, 3 * 64 * 64, 64, 2


def images(labels: np.ndarray, seed: int) -> np.ndarray:
    patterns = np.random.default_rng(0).standard_normal((CLASSES, PIXELS), np.float32)
    return 0.06 * patterns[labels] + np.random.default_rng(seed).standard_normal((len(labels), PIXELS), np.float32)


def accuracy(batches: Iterable[dict[str, torch.Tensor]], seed: int) -> float:
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(PIXELS, 128), torch.nn.ReLU(), torch.nn.Linear(128, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for _ in range(EPOCHS):
        for batch in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
    labels = np.arange(20 * CLASSES) % CLASSES
    return 100 * float(np.mean(model(torch.from_numpy(images(labels, seed=2))).argmax(1).numpy() == labels))


def main() -> None:
    labels, path = np.repeat(np.arange(CLASSES), ROWS_OF_CLASS), workloads.ROOT / "sorted-labels.parquet"
    pixels = images(labels, seed=1)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        table = pa.table({"image": pa.FixedSizeListArray.from_arrays(pixels.ravel(), PIXELS), "label": labels})
        pq.write_table(table, path.with_suffix(".tmp"), row_group_size=100, use_dictionary=False)
        path.with_suffix(".tmp").replace(path)
    in_memory, seeds = StackDataset(image=torch.from_numpy(pixels), label=torch.from_numpy(labels)), range(3)

    theirs = np.mean([accuracy(DataLoader(in_memory, BATCH, shuffle=True), seed) for seed in seeds])
    report("torch's DataLoader, with all rows in memory", theirs, "%")
    full = np.mean([accuracy(rf.Loader(path, BATCH, shuffle="full", seed=seed, memory="2GiB"), seed) for seed in seeds])
    report('shuffle="full"', full, "%", least=round(theirs - 2))
    windowed = np.mean([accuracy(rf.Loader(path, BATCH, shuffle=True, seed=seed), seed) for seed in seeds])
    report("shuffle=True", windowed, "%", least=round(full - 2, 1))


if __name__ == "__main__":
    main()
