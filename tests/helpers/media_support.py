"""Encoded images and audio for the tests, and what Pillow and soundfile make of them."""

import io

import numpy as np
import pyarrow as pa
import soundfile
import soxr
from PIL import Image, ImageOps

# As Hugging Face stores a file.
FILE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def files_table(files, **columns):
    structs = [{"bytes": file, "path": f"{row}.jpg"} for row, file in enumerate(files)]
    return pa.table({"file": pa.array(structs, FILE_TYPE), "id": np.arange(len(files)), **columns})


def photo(width, height, seed=0):
    """Noise with the spectrum of a photograph, and more detail in its brightness than in its colours."""
    rng = np.random.default_rng(seed)
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 0.01
    spectra = np.fft.rfft2(rng.normal(size=(4, height, width))) / frequencies ** np.array([1.3, 2, 2, 2])[:, None, None]
    grey, *colours = (plane / (plane.std() + 1e-9) for plane in np.fft.irfft2(spectra, (height, width)))
    return Image.fromarray(
        np.dstack([128 + 40 * grey + 20 * colour for colour in colours]).clip(0, 255).astype("uint8")
    )


def encoded(image, kind="JPEG", orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x112] = orientation
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def upright(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")


def by_pillow(file, box, shape, flipped=False):
    image = upright(file).crop(tuple(box)).resize(shape[::-1], Image.BILINEAR)
    return np.asarray(ImageOps.mirror(image) if flipped else image).transpose(2, 0, 1)


def clip(frames, rate=16_000, channels=1, kind="WAV", **options):
    tones = 0.4 * np.sin(np.arange(frames)[:, None] * 2 * np.pi * 220 * np.arange(1, channels + 1) / rate)
    soundfile.write(file := io.BytesIO(), tones, rate, format=kind, **options)
    return file.getvalue()


def by_soundfile(file, rate):
    frames, its_rate = soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)
    return frames.mean(axis=1) if its_rate == rate else soxr.resample(frames.mean(axis=1), its_rate, rate)
