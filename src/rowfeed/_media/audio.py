"""Decodes a clip of audio with soundfile, mixes its channels, and resamples it with soxr."""

import io
import math
import os
import re

import numpy as np
import soundfile
import soxr

from rowfeed._arrays import Array
from rowfeed._media.decoding import Holding, Undecodable

# In all channels of a file together, and also after resampling. As float32 they take 2 GiB.
MOST_SAMPLES = 1 << 29
# The resampler's filter reaches less far than this many samples of the lower rate.
_FILTER_SAMPLES = 1024
# libsndfile notes this in its log, and reads what there is.
_SHORT_DATA = re.compile(r"^ *(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
# A program that writes a WAV file to a pipe cannot know its size, and claims 2 or 4 GiB.
_LEAST_UNKNOWN_SIZE = 0x7FFF_0000
# What libsndfile says of a FLAC file that was written to a pipe.
_UNKNOWN_FRAMES = (1 << 63) - 1
_BLOCK_SAMPLES = 1 << 20


class _Sound(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Or soundfile would seek after each read, which disturbs an MP3 decoder and fails on a piped FLAC file."""
        return False


def decode_audio(file: memoryview, rate: int, length: int | None, holding: Holding) -> Array:
    """Return mono float32 samples at `rate`, and with `length` at most that many."""
    try:
        with _open(file) as sound:
            frames, step = sound.frames, sound.samplerate / rate
            expected = len(file) if frames == _UNKNOWN_FRAMES else _checked(frames, sound, rate)
            if length:
                frames = min(frames, math.ceil(length * step + _FILTER_SAMPLES * max(step, 1)))
            with holding(len(file) + 4 * int(min(frames, expected) * (2 + 1 / step))):
                samples = _read(sound, frames, rate)
                if sound.samplerate != rate:
                    samples = soxr.resample(samples, sound.samplerate, rate)
                return samples[:length]
    except soundfile.LibsndfileError as error:
        raise Undecodable(
            f"the audio is damaged, or not of a format that soundfile reads ({error.error_string.rstrip('.')})."
        ) from None


def _open(file: memoryview) -> _Sound:
    """Given a Python object, libsndfile would take the GIL for every few kilobytes. Linux has files in memory."""
    if not hasattr(os, "memfd_create"):
        return _Sound(io.BytesIO(file))
    with open(os.memfd_create("rowfeed-audio"), "wb") as copy:
        copy.write(file)
        copy.seek(0)
        return _Sound(os.dup(copy.fileno()))


def _checked(frames: int, sound: _Sound, rate: int) -> int:
    samples = max(frames * sound.channels, frames * rate // sound.samplerate)
    if samples > MOST_SAMPLES:
        raise Undecodable(f"the clip would have {samples:,} samples, beyond the limit of {MOST_SAMPLES:,}.")
    return frames


def _read(sound: _Sound, frames: int, rate: int) -> Array:
    """Return up to so many frames, mixed to one channel."""
    if (short := _SHORT_DATA.search(sound.extra_info)) and int(short[2]) < int(short[1]) < _LEAST_UNKNOWN_SIZE:
        raise Undecodable(f"the audio is cut off after {int(short[2]):,} of its {int(short[1]):,} bytes.")
    blocks, done = list[Array](), 0
    while done < frames:
        block = sound.read(min(frames - done, _BLOCK_SAMPLES // sound.channels), "float32", always_2d=True)
        if not len(block):
            break
        blocks.append(_mono(block))
        done = _checked(done + len(block), sound, rate)
    # An MP3 file's length may be only an estimate.
    if done < frames and sound.frames != _UNKNOWN_FRAMES and sound.format != "MP3":
        raise Undecodable(f"the audio is cut off after {done:,} of its {sound.frames:,} samples.")
    return blocks[0] if len(blocks) == 1 else np.concatenate([np.empty(0, np.float32), *blocks])


def _mono(frames: Array) -> Array:
    """NumPy's `mean` is many times slower over so short an axis."""
    first, *others = frames.T
    if not others:
        return np.asarray(first)
    total: Array = sum(others, first)
    total /= frames.shape[1]
    return total
