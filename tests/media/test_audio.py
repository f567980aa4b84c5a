import io

import numpy as np
import pytest
import soundfile
from media_support import by_soundfile, clip, files_table
from support import one_batch

import rowfeed as rf

CLIPS = [
    clip(3000),
    clip(9000, 44_100, 2),
    clip(2000, 8000, subtype="ULAW"),
    clip(7001, 48_000, 6, subtype="FLOAT"),
    clip(5000, 22_050, 2, "FLAC", subtype="PCM_24"),
    clip(20_000, 44_100, 2, "MP3"),
    clip(8000, 32_000, 1, "OGG"),
    clip(9600, 48_000, 2, "OGG", subtype="OPUS"),
    clip(1, 96_000),
    clip(0, 44_100),
]


@pytest.mark.parametrize("length", [None, 700, 9000])
@pytest.mark.parametrize("rate", [16_000, 44_100])
def test_any_format_rate_and_channels_give_what_soundfile_and_soxr_give(rate, length):
    batch = one_batch(files_table(CLIPS), [rf.Audio("file", rate, length=length)])
    expected = [by_soundfile(file, rate)[:length] for file in CLIPS]
    width = length or max(map(len, expected))
    assert (batch["file"].shape, batch["file"].dtype) == ((len(CLIPS), width), "float32")
    for got, mask, samples in zip(batch["file"], batch["file_mask"], expected, strict=True):
        assert np.array_equal(mask, np.arange(width) < len(samples))
        assert np.allclose(got, np.pad(samples, (0, width - len(samples))), atol=1e-5)


def test_a_tone_keeps_its_pitch_and_one_above_the_new_rate_is_removed():
    times = np.arange(48_000) / 48_000
    tones = 0.4 * np.sin(2 * np.pi * 440 * times) + 0.4 * np.sin(2 * np.pi * 11_000 * times)
    soundfile.write(file := io.BytesIO(), tones, 48_000, format="WAV")
    (got,) = one_batch(files_table([file.getvalue()]), [rf.Audio("file", 16_000)])["file"]
    assert abs(got - 0.4 * np.sin(2 * np.pi * 440 * times[::3]))[200:-200].max() < 1e-3


def test_files_that_were_written_to_a_pipe_and_do_not_know_their_length():
    wav, flac = clip(9000), clip(9000, kind="FLAC")
    piped = [wav[:4] + b"\xff" * 4 + wav[8:40] + b"\xff" * 4 + wav[44:], flac[:22] + bytes(4) + flac[26:]]
    batch = one_batch(files_table(piped), [rf.Audio("file", 16_000)])
    assert np.array_equal(batch["file"], [by_soundfile(wav, 16_000), by_soundfile(flac, 16_000)])


def test_a_clip_that_is_read_in_several_blocks_has_no_seams():
    file = clip(600_000, 48_000, 2, "MP3")
    (got,) = one_batch(files_table([file]), [rf.Audio("file", 48_000)])["file"]
    assert np.allclose(got, by_soundfile(file, 48_000), atol=1e-5)


def test_a_system_without_files_in_memory_gives_the_same(monkeypatch):
    expected = one_batch(files_table(CLIPS), [rf.Audio("file", 16_000)])["file"]
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert np.array_equal(one_batch(files_table(CLIPS), [rf.Audio("file", 16_000)])["file"], expected)
