"""`Image` and `Audio` beside a DataLoader with a worker on each core, whose files are already in memory.

The images are JPEG files of about ImageNet's sizes, and one in twenty is large. They are cut from the photographs in
$ROWFEED_CORPUS/photos, or else made of noise with a photograph's spectrum. torchvision is timed only where it imports.
"""

import io
import math
import os
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import soxr
import torch
import workloads
from measuring import paired, report, seconds
from PIL import Image

import rowfeed as rf
from rowfeed._runtime.cores import share_of_cores

FILE_ROWS, BATCH_SIZE, SIDE, RATE = 160, 64, 224, 16_000


def made_up_photo(seed: int) -> Image.Image:
    noise = np.fft.rfft2(np.random.default_rng(seed).normal(size=(4, 512, 512)))
    frequencies = np.hypot(np.fft.fftfreq(512)[:, None], np.fft.rfftfreq(512)) + 0.01
    planes = np.fft.irfft2(noise / frequencies ** np.array([1.5, 2, 2, 2])[:, None, None])
    grey, *colours = planes / planes.std(axis=(1, 2), keepdims=True)
    return Image.fromarray(np.dstack([128 + 40 * grey + 20 * each for each in colours]).clip(0, 255).astype("uint8"))


def photos(originals: list[Image.Image], number: int) -> pa.Table:
    rng, files = np.random.default_rng(number), []
    for row in range(FILE_ROWS):
        photo, corner = originals[row % len(originals)], rng.integers(40, size=2).tolist()
        size = (1600, 1200) if row % 20 == 0 else [(500, 375), (375, 500), (500, 333)][row % 3]
        photo.resize(size, box=(*corner, *photo.size)).save(file := io.BytesIO(), "JPEG", quality=92)
        files.append(file.getvalue())
    return pa.table({"file": files})


def speech(rate: int, kind: str, number: int) -> pa.Table:
    """Clips of 2 to 10 seconds. Forty are encoded, and each is used twice."""
    rng, files = np.random.default_rng(number), []
    for frames in rng.integers(2 * rate, 10 * rate, FILE_ROWS // 4):
        samples = 0.2 * np.sin(np.arange(frames) * rng.uniform(500, 2000) / rate) + rng.normal(0, 0.005, frames)
        soundfile.write(file := io.BytesIO(), samples, rate, format=kind)
        files.append(file.getvalue())
    return pa.table({"file": files * 2})


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    while True:
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if wide <= width and high <= height:
            left, top = random.randint(0, width - wide), random.randint(0, height - high)
            return left, top, left + wide, top + high


def by_pillow(file: bytes) -> torch.Tensor:
    image = Image.open(io.BytesIO(file)).convert("RGB")
    image = image.crop(random_box(*image.size)).resize((SIDE, SIDE), Image.BILINEAR)
    image = image.transpose(Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def by_torchvision() -> Callable[[bytes], torch.Tensor] | None:
    try:
        from torchvision.io import decode_jpeg
        from torchvision.transforms import v2
    except (ImportError, RuntimeError) as error:
        print(f"torchvision is left out: {error}")
        return None
    augment = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()])
    return lambda file: augment(decode_jpeg(torch.frombuffer(bytearray(file), dtype=torch.uint8), "RGB"))


def by_soundfile(file: bytes) -> torch.Tensor:
    samples, rate = soundfile.read(io.BytesIO(file), dtype="float32")
    return torch.from_numpy(samples if rate == RATE else soxr.resample(samples, rate, RATE))


def padded(clips: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    samples = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)
    return samples, torch.arange(samples.shape[1]) < torch.tensor([len(clip) for clip in clips])[:, None]


class Decoded(torch.utils.data.Dataset):
    def __init__(self, files: list[bytes], decode: Callable[[bytes], torch.Tensor]) -> None:
        self.files, self.decode = files, decode

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> torch.Tensor:
        return self.decode(self.files[row])


def epoch(loader: Any) -> None:
    for _ in loader:
        pass


def race(what: str, folder: Path, spec: Any, batch_size: int, rivals: dict[str, Any], collate: Any = None) -> None:
    files = pq.read_table(folder)["file"].to_pylist()
    with rf.Loader(folder, batch_size, columns=[spec], shuffle=True) as ours:
        epoch(ours)
        before = time.process_time()
        report(f"{what}: rowfeed", len(files) / seconds(partial(epoch, ours)), "rows/s")
        report("  CPU for each row", (time.process_time() - before) / len(files) * 1000, "ms")
        for name, decode in rivals.items():
            theirs = torch.utils.data.DataLoader(
                Decoded(files, decode),
                batch_size,
                shuffle=True,
                num_workers=share_of_cores(),
                collate_fn=collate,
                multiprocessing_context="fork",
                persistent_workers=True,
            )
            epoch(theirs)
            ratio = paired(partial(epoch, theirs), partial(epoch, ours), rounds=3)
            report(f"  over a DataLoader with {name}", ratio, "times", least=2 if name == "Pillow" else None)


def main() -> None:
    torch.set_num_threads(1)
    write = partial(pq.write_table, row_group_size=80)
    given = sorted(Path(corpus).glob("photos/*.jpg")) if (corpus := os.environ.get("ROWFEED_CORPUS")) else []
    originals = [Image.open(path).convert("RGB") for path in given] or list(map(made_up_photo, range(6)))
    folder = workloads.written("given-photos" if given else "made-up-photos", partial(photos, originals), write)
    rivals = {"Pillow": by_pillow} | ({"torchvision": decode} if (decode := by_torchvision()) else {})
    race("JPEG, cropped at random to 224", folder, rf.Image("file", SIDE, crop="random", flip=True), BATCH_SIZE, rivals)
    for rate, kind in ((16_000, "FLAC"), (48_000, "MP3")):
        folder = workloads.written(f"speech-{kind}", partial(speech, rate, kind), write)
        what = f"{kind} of 6 s at {rate // 1000} kHz, padded at 16 kHz"
        race(what, folder, rf.Audio("file", RATE), 16, {"soundfile": by_soundfile}, padded)


if __name__ == "__main__":
    main()
