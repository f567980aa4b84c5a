"""rowfeed.ray.from_torch beside Ray's own, on a local Ray with two CPUs and items that cost CPU time."""

import argparse
import io
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "helpers"))

from ray_support import local_ray

TARGET = 1.6


class Photos(torch.utils.data.Dataset):
    """Decodes a JPEG and scales a crop of it, as an image pipeline does."""

    def __init__(self, length):
        noise = np.random.default_rng(0).integers(256, size=(120, 160, 3), dtype=np.uint8)
        file = io.BytesIO()
        Image.fromarray(noise).resize((640, 480)).save(file, "JPEG")
        self.length, self.jpeg = length, file.getvalue()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        left = index % 160
        with Image.open(io.BytesIO(self.jpeg)) as image:
            return np.asarray(image.resize((32, 32), box=(left, 0, left + 480, 480)))


def read(from_torch, dataset):
    """The seconds that it takes, and the items."""
    start = time.perf_counter()
    blocks = from_torch(dataset).materialize()
    seconds = time.perf_counter() - start
    return seconds, blocks.take_batch(len(dataset) + 1)["item"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run, whose figures mean nothing")
    items, rounds = (64, 1) if parser.parse_args().quick else (4000, 2)
    with local_ray(cpus=2):
        import ray.data

        import rowfeed.ray

        readers = {"ray.data.from_torch": ray.data.from_torch, "rowfeed.ray.from_torch": rowfeed.ray.from_torch}
        # Both workers import torch and rowfeed before the clock starts.
        for from_torch in reversed(readers.values()):
            read(from_torch, Photos(items // 8))
        best, images = dict.fromkeys(readers, float("inf")), {}
        for _ in range(rounds):
            for name, from_torch in readers.items():
                seconds, images[name] = read(from_torch, Photos(items))
                best[name] = min(best[name], seconds)
            np.testing.assert_array_equal(*images.values(), strict=True)
    for name, seconds in best.items():
        print(f"{name:24}{items / seconds:8,.0f} items/s")
    theirs, ours = best.values()
    print(f"{'ratio':24}{theirs / ours:8.2f} (target: at least {TARGET})")


if __name__ == "__main__":
    main()
