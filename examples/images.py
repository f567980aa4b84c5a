"""Train on images and audio that are stored in Parquet: classify shapes, find them, and tell the pitch of a sound."""

import argparse
import io
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import torch
from PIL import Image, ImageDraw
from torch.nn import functional

import rowfeed as rf

SIZE, RATE = 32, 8000


def generate_images(path: Path, rows: int = 1536) -> None:
    """One to three discs, squares or rings in each picture, sorted by class as many of Hugging Face's datasets are."""
    rng, records = np.random.default_rng(0), []
    for label in np.arange(rows) * 3 // rows:
        draw = ImageDraw.Draw(image := Image.new("RGB", (96, 80)))
        boxes = [[x, y, x + 36, y + 36] for x, y in rng.uniform(4, (56, 40), (rng.integers(1, 4), 2)).tolist()]
        for box in boxes:
            colour = tuple(rng.integers(128, 256, 3).tolist())
            (draw.rectangle if label == 1 else draw.ellipse)(box, None if label == 2 else colour, colour, width=4)
        image.save(file := io.BytesIO(), "JPEG")
        records.append({"image": {"bytes": file.getvalue()}, "label": label, "objects": [{"box": b} for b in boxes]})
    pq.write_table(pa.Table.from_pylist(records), path, row_group_size=128)


def generate_sounds(path: Path, rows: int = 256) -> None:
    """Low, middle and high tones in noise, of up to a second."""
    rng, records = np.random.default_rng(0), []
    for label, duration in zip(rng.integers(3, size=rows), rng.uniform(0.1, 1, rows), strict=True):
        times = np.arange(0, duration, 1 / 16_000)
        samples = np.sin(2 * np.pi * 400 * (label + 1) * times) / 2 + rng.normal(0, 0.05, len(times))
        soundfile.write(file := io.BytesIO(), samples, 16_000, format="FLAC")
        records.append({"audio": {"bytes": file.getvalue()}, "label": label, "duration": duration})
    pq.write_table(pa.Table.from_pylist(records), path, row_group_size=64)


def fit(name: str, model: torch.nn.Module, loader: rf.Loader, loss_of: Callable, epochs: int) -> list[float]:
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-2), []
    with loader:
        for epoch in range(epochs):
            total, steps = 0.0, len(loader)
            for batch in loader:
                loss = loss_of(batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item()
            losses.append(total / steps)
            print(f"{name}, epoch {epoch}: loss {losses[-1]:.3f}")
    return losses


def classify(path: str | Path, classes: int, epochs: int) -> list[float]:
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 6, stride=2),
        torch.nn.AdaptiveMaxPool2d(1),
        torch.nn.Flatten(),
        torch.nn.BatchNorm1d(16),
        torch.nn.Linear(16, classes),
    )
    columns = {
        "image": rf.Image("image", SIZE, crop="random", scale=(0.7, 1), flip=True),
        "label": rf.Column("label", dtype="int64"),
    }

    def loss_of(batch: dict) -> torch.Tensor:
        return functional.cross_entropy(model(batch["image"] / 255), batch["label"])

    return fit("classes", model, rf.Loader(path, 32, columns=columns, shuffle=True, tail="drop"), loss_of, epochs)


def covered_cells(batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the images, and for each cell of an 8 by 8 grid on them whether its centre lies in an object's box."""
    crop, centres = batch["image_box"][:, None, :, None], (torch.arange(8) + 0.5) / 8
    across = torch.where(batch["image_flipped"][:, None, None], 1 - centres, centres)
    # The centres, in the pixels of the file.
    x = crop[:, :, 0] + across * (crop[:, :, 2] - crop[:, :, 0])
    y = crop[:, :, 1] + centres * (crop[:, :, 3] - crop[:, :, 1])
    left, top, right, bottom = batch["boxes"][..., None].unbind(dim=2)
    inside = ((top <= y) & (y < bottom))[..., None] & ((left <= x) & (x < right))[..., None, :]
    return batch["image"], (inside & batch["boxes_mask"][..., None, None]).any(dim=1)


def detect(path: str | Path, epochs: int) -> list[float]:
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 4, stride=4), torch.nn.ReLU(), torch.nn.Conv2d(8, 1, 5, padding=2)
    )
    columns = {
        "image": rf.Image("image", SIZE, crop="random", scale=(0.3, 1), flip=True, box=True),
        "boxes": rf.Padded("objects.box", dtype="float32"),
    }

    def loss_of(step: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return functional.binary_cross_entropy_with_logits(model(step[0] / 255)[:, 0], step[1].float())

    loader = rf.Loader(path, 32, columns=columns, shuffle=True, transform=covered_cells)
    return fit("objects", model, loader, loss_of, epochs)


def listen(path: str | Path, epochs: int) -> list[float]:
    model = torch.nn.Linear(33, 3)
    columns = {"audio": rf.Audio("audio", RATE), "label": "label"}

    def loss_of(batch: dict) -> torch.Tensor:
        spectra = torch.fft.rfft(batch["audio"].unfold(1, 64, 64)).abs()
        frames = batch["audio_mask"].sum(dim=1, keepdim=True) / 64
        return functional.cross_entropy(model(spectra.sum(dim=1) / frames), batch["label"])

    # A batch has up to 8 seconds, with its padding.
    loader = rf.Loader(path, rf.ByLength("duration", 8), columns=columns, shuffle=True)
    return fit("sounds", model, loader, loss_of, epochs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="only classify this Parquet data, with the columns image and label")
    parser.add_argument("--classes", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.path:
        classify(options.path, options.classes, options.epochs)
        return
    with tempfile.TemporaryDirectory() as folder:
        generate_images(images := Path(folder, "shapes.parquet"))
        generate_sounds(sounds := Path(folder, "sounds.parquet"))
        classify(images, options.classes, options.epochs)
        detect(images, options.epochs)
        listen(sounds, options.epochs)


if __name__ == "__main__":
    main()
