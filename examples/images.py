"""Decode and augment JPEG images that are stored in Parquet, in worker processes, and train on them."""

import argparse
import io
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageDraw, ImageOps

import rowfeed as rf

SIZE = 32


def generate(path: Path, rows: int = 2048) -> None:
    """Discs, squares and rings, in the layout of Hugging Face's image datasets."""
    rng = np.random.default_rng(0)
    images, labels = [], rng.integers(3, size=rows)
    for label in labels:
        side, colour = int(rng.integers(48, 96)), tuple(rng.integers(128, 256, 3).tolist())
        image, box = Image.new("RGB", (side, side)), (side // 5, side // 5, side * 4 // 5, side * 4 // 5)
        draw = ImageDraw.Draw(image)
        (draw.rectangle if label == 1 else draw.ellipse)(box, None if label == 2 else colour, colour, width=4)
        image.save(file := io.BytesIO(), "JPEG")
        images.append({"bytes": file.getvalue()})
    pq.write_table(pa.table({"image": images, "label": labels}), path, row_group_size=256)


def augment(data: bytes, rng: np.random.Generator) -> np.ndarray:
    """A random crop, mirrored half of the time."""
    image = Image.open(io.BytesIO(data)).convert("RGB")
    side = min(image.size) * rng.uniform(0.8, 1)
    left, top = rng.uniform(0, image.width - side), rng.uniform(0, image.height - side)
    image = image.resize((SIZE, SIZE), box=(left, top, left + side, top + side))
    return np.asarray(ImageOps.mirror(image) if rng.random() < 0.5 else image)


def decode(batch: dict, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Runs in a worker. `rng` is the same for this batch after a resume, and with any number of workers."""
    return np.stack([augment(data, rng) for data in batch["image"]]), batch["label"]


def train(path: str | Path, classes: int, processes: int, epochs: int) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 4, stride=4), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(512, classes)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    # NumPy batches spare the workers the import of torch, and `device` makes tensors of their results.
    columns = {"image": "image.bytes", "label": rf.Column("label", dtype="int64")}
    with rf.Loader(
        path, 64, columns=columns, shuffle=True, output="numpy", transform=decode, processes=processes, device="cpu"
    ) as loader:
        for epoch in range(epochs):
            total = 0.0
            for images, labels in loader:
                loss = torch.nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2) / 255), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item()
            print(f"epoch {epoch}: loss {total / len(loader):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="Parquet with image.bytes and label (default: generated shapes)")
    parser.add_argument("--classes", type=int, default=3)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not (path := options.path):
            generate(path := Path(folder, "shapes.parquet"))
        train(path, options.classes, options.processes, options.epochs)


if __name__ == "__main__":
    main()
