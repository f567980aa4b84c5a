import struct
import zlib

import numpy as np
import psutil
import pyarrow as pa
import pytest
from media_support import FILE_TYPE, clip, encoded, files_table, photo
from support import loader, one_batch, write

import rowfeed as rf

JPEG, PNG, WAV, FLAC = encoded(photo(64, 48)), encoded(photo(64, 48), "PNG"), clip(900), clip(20_000, kind="FLAC")


def patched(file, at, new):
    return file[:at] + new + file[at + len(new) :]


def png_claiming(side):
    file = patched(PNG, 16, struct.pack(">II", side, side))
    return patched(file, 29, struct.pack(">I", zlib.crc32(file[12:29])))


IMAGE, AUDIO = (rf.Image, 16, JPEG), (rf.Audio, 16_000, WAV)
BAD = {
    "null image": (IMAGE, None, "it is null"),
    "empty image": (IMAGE, b"", "not an image"),
    "web page": (IMAGE, b"<html>404</html>", "not an image"),
    "PostScript": (IMAGE, encoded(photo(8, 8), "EPS"), "not an image"),
    "half a JPEG": (IMAGE, JPEG[:-200], "damaged"),
    "half a JPEG with an end": (IMAGE, JPEG[:-200] + b"\xff\xd9", "damaged"),
    "a JPEG's header": (IMAGE, JPEG[:100], "damaged"),
    "half a PNG": (IMAGE, PNG[: len(PNG) // 2], "damaged"),
    "enormous JPEG": (IMAGE, patched(JPEG, JPEG.index(b"\xff\xc0") + 5, b"\xf0\0\xf0\0"), "limit of 178,956,970"),
    "enormous PNG": (IMAGE, png_claiming(100_000), "limit of 178,?956,?970"),
    "null clip": (AUDIO, None, "it is null"),
    "empty clip": (AUDIO, b"", "damaged, or not of a format"),
    "an image for a clip": (AUDIO, PNG, "damaged, or not of a format"),
    "half a WAV": (AUDIO, WAV[:1000], "cut off after 956 of its 1,800 bytes"),
    "half a FLAC": (AUDIO, FLAC[: len(FLAC) // 2], "damaged"),
    "a FLAC that claims more": (AUDIO, patched(FLAC, 23, b"\1"), "cut off after 20,000 of its 85,536 samples"),
    "enormous FLAC": (AUDIO, patched(FLAC, 22, b"\xff" * 4), "limit of 536,870,912"),
    "enormous once resampled": (AUDIO, clip(100_000, rate=1), "limit of 536,870,912"),
}


def with_bad_row(tmp_path, name, **options):
    (spec, size, good), bad, problem = BAD[name]
    path = write(tmp_path / "a.parquet", files_table([good] * 13 + [bad] + [good] * 7), row_group_size=10)
    return path, [spec("file", size, **options), "id"], problem


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_an_error_at_its_place(tmp_path, name):
    path, columns, problem = with_bad_row(tmp_path, name)
    batches = iter(loader(path, 4, columns=columns, threads=3))
    assert [next(batches)["id"][0] for _ in range(3)] == [0, 4, 8]
    with pytest.raises(
        rf.DataError, match=rf"a.parquet.*row group 1, row 3, column 'file'.*{problem}.*on_error='mask'"
    ):
        next(batches)


@pytest.mark.parametrize("name", BAD)
def test_with_a_mask_it_costs_only_its_own_row(tmp_path, name):
    path, columns, _ = with_bad_row(tmp_path, name, on_error="mask")
    reader = loader(path, 4, columns=columns, tail="pad")
    counts, values, masks = [], [], []
    for batch in reader:
        counts.append(reader.stats()["masked"])
        values += list(batch["file"])
        masks += list(batch["file_mask"])
    assert counts == [{}] * 3 + [{"file": 1}] * 3
    for row in range(24):
        is_real = row < 21 and row != 13
        assert np.all(masks[row] == is_real)
        assert np.array_equal(values[row], values[0]) if is_real else not values[row].any()


def test_only_files_in_batches_that_were_handed_over_are_counted():
    reader = loader(files_table([JPEG, JPEG, None] * 20), 2, columns=[rf.Image("file", 4, on_error="mask")])
    for _ in range(2):
        for step, _ in enumerate(reader):
            if step == 3:
                break
    assert reader.stats()["masked"] == {"file": 4}


@pytest.mark.parametrize("kind", [IMAGE, AUDIO], ids=["image", "audio"])
@pytest.mark.parametrize("on_error", ["raise", "mask"])
def test_a_path_is_never_opened(tmp_path, kind, on_error):
    spec, size, good = kind
    (tmp_path / "sound").write_bytes(good)
    rows = [{"bytes": None, "path": str(tmp_path / "sound")}]
    for column in (pa.array(rows, FILE_TYPE), pa.array(rows), [str(tmp_path / "sound")]):
        path = write(tmp_path / "a.parquet", {"file": column})
        with pytest.raises((rf.DataError, ValueError), match="never opens a path"):
            one_batch(path, [spec("file", size, on_error=on_error)])


@pytest.mark.parametrize(
    ("spec", "size", "good"),
    [IMAGE, (rf.Image, 16, PNG), AUDIO, (rf.Audio, 8000, FLAC), (rf.Audio, 8000, clip(2000, kind="OGG"))],
    ids=["JPEG", "PNG", "WAV", "FLAC", "Ogg"],
)
@pytest.mark.filterwarnings("ignore::rowfeed.RowfeedWarning", "ignore::PIL.Image.DecompressionBombWarning")
def test_random_damage_is_decoded_or_masked_and_leaves_no_file_open(spec, size, good):
    rng = np.random.default_rng(0)
    files = [patched(good, rng.integers(min(len(good), 700)), rng.bytes(1)) for _ in range(100)]
    files += [good[:end] for end in rng.integers(len(good), size=30)]
    options, opened = {"length": 500} if spec is rf.Audio else {}, psutil.Process().num_fds()
    batch = one_batch(files_table(files), [spec("file", size, on_error="mask", **options)])
    assert 0 < batch["file_mask"].mean() < 1
    assert not batch["file"][~batch["file_mask"]].any()
    assert psutil.Process().num_fds() <= opened
