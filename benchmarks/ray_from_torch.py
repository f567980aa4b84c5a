"""rowfeed.ray.from_torch beside Ray's own, on a local Ray with two CPUs and items that cost CPU time."""

import io
import logging
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
from measuring import report, second_core_gain
from PIL import Image

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "helpers"))

from ray_support import local_ray

ITEMS = 4000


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
    photos = Photos(ITEMS)
    ceiling = second_core_gain(lambda: [photos[index] for index in range(ITEMS // 2)])
    with local_ray(cpus=2):
        import ray.data

        import rowfeed.ray

        logging.getLogger("ray.data").setLevel(logging.WARNING)
        readers, ratios = (rowfeed.ray.from_torch, ray.data.from_torch), []
        # Both workers import torch and rowfeed before the clock starts.
        for from_torch in readers:
            read(from_torch, Photos(ITEMS // 8))
        for _ in range(5):
            (ours, theirs), images = zip(*(read(from_torch, photos) for from_torch in readers), strict=True)
            np.testing.assert_array_equal(*images, strict=True)
            ratios.append(theirs / ours)
    report("rowfeed.ray.from_torch over Ray's own", statistics.median(ratios), "times", least=1.6)
    report("  The items alone, in two forked processes over one", ceiling, "times")


if __name__ == "__main__":
    main()
