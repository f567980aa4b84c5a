"""What the examples share: their command line, their data, and their model."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rowfeed as rf

FEATURES = 13
VOCABULARY = 64
COLUMNS = {"dense": rf.Stack("d*", dtype="float32"), "label": rf.Column("label", dtype="float32")}


def parse_options(description, name):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="Parquet with columns like those in common.py (default: write a small sample)")
    parser.add_argument("--output", type=Path, default=Path("example-output", name), help="folder for checkpoints")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32, help="rows per rank and step")
    parser.add_argument("--save-every", type=int, default=5, help="steps between checkpoints")
    options = parser.parse_args()
    options.output = options.output.resolve()
    options.output.mkdir(parents=True, exist_ok=True)
    options.data = options.data or sample_data(options.output / "data")
    return options


def sample_data(folder):
    """Three uneven files. A `label` follows from `d0` to `d12`, and can also be told from a list of `tokens`."""
    if folder.exists():
        return folder
    draft, rng, first_id = Path(tempfile.mkdtemp(dir=folder.parent)), np.random.default_rng(0), 0
    weights = rng.normal(size=FEATURES)
    for number, rows in enumerate([613, 290, 100]):
        dense = rng.normal(size=(FEATURES, rows)).astype(np.float32)
        labels = (weights @ dense > 0).astype(np.int32)
        tokens = [rng.integers(1, VOCABULARY // 2, rng.integers(3, 12)) * 2 + label for label in labels]
        columns = {f"d{at}": values for at, values in enumerate(dense)}
        columns |= {"tokens": tokens, "label": labels, "id": np.arange(first_id, first_id + rows)}
        pq.write_table(pa.table(columns), draft / f"part-{number}.parquet", row_group_size=64)
        first_id += rows
    try:
        draft.rename(folder)
    except OSError:  # Another rank was first, with the same bytes.
        shutil.rmtree(draft)
    return folder


def make_model():
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(FEATURES, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1), torch.nn.Flatten(0)
    return torch.nn.Sequential(*layers)


def join_ranks():
    """Join the processes that torchrun started, or make a group of one. Returns this rank's device."""
    import torch

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    alone = {} if "RANK" in os.environ else {"store": torch.distributed.HashStore(), "rank": 0, "world_size": 1}
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", **alone)
    return device
