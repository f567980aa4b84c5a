"""`Image` gives what Pillow gives."""

import numpy as np
import pytest
from media_support import by_pillow, encoded, files_table, photo, upright
from PIL import Image
from support import one_batch

import rowfeed as rf

PHOTO = photo(121, 83)
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def with_alpha(image):
    image = image.copy()
    image.putalpha(photo(*image.size, seed=1).convert("L"))
    return image


FILES = {
    "baseline": encoded(PHOTO),
    "no subsampling": encoded(PHOTO, subsampling=0),
    "progressive": encoded(PHOTO, progressive=True),
    "restart markers": encoded(PHOTO, restart_marker_rows=1),
    "grey": encoded(PHOTO.convert("L")),
    "CMYK": encoded(PHOTO.convert("CMYK"), orientation=6),
    "RGB in a JPEG": encoded(PHOTO, keep_rgb=True),
    "bytes after the end": encoded(PHOTO) + b"camera's notes",
    "bytes before the end": encoded(PHOTO)[:-2] + bytes(range(1, 40)) + b"\xff\xd9",
    "bytes between segments": encoded(PHOTO).replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "turned by XMP": encoded(PHOTO, xmp=XMP),
    "EXIF overrules XMP": encoded(PHOTO, orientation=3, xmp=XMP),
    "no such orientation": encoded(PHOTO, orientation=9),
    "two pictures": encoded(PHOTO, "MPO", save_all=True, append_images=[photo(20, 20)]),
    "PNG": encoded(PHOTO, "PNG"),
    "alpha": encoded(with_alpha(PHOTO), "PNG"),
    "grey and alpha": encoded(with_alpha(PHOTO.convert("L")), "PNG"),
    "palette": encoded(PHOTO.quantize(), "PNG"),
    "palette and alpha": encoded(with_alpha(PHOTO).quantize(), "PNG"),
    "one bit": encoded(PHOTO.convert("1"), "PNG"),
    "16 bits": encoded(Image.fromarray(np.asarray(PHOTO.convert("L")).astype("uint16") * 2), "PNG"),
    "WebP": encoded(with_alpha(PHOTO), "WEBP", orientation=8),
    "GIF": encoded(PHOTO, "GIF", save_all=True, append_images=[photo(121, 83, seed=2)]),
    "BMP": encoded(PHOTO, "BMP"),
    "TIFF": encoded(PHOTO, "TIFF", orientation=6),
    "one pixel": encoded(PHOTO.resize((1, 1))),
    "tiny": encoded(PHOTO.resize((3, 2)), "PNG"),
    "very wide": encoded(PHOTO.resize((30_000, 2))),
    "very tall": encoded(PHOTO.resize((1, 70_000)), "PNG"),
    **{f"{kind} {turn}": encoded(PHOTO, kind, orientation=turn) for kind in ("JPEG", "PNG") for turn in range(2, 9)},
}


def differences(files, size, **options):
    """Each file's absolute differences from Pillow's crop and resize, and the batch."""
    batch = one_batch(files_table(files), [rf.Image("file", size, box=True, **options)])
    rows = zip(files, batch["file"], batch["file_box"].tolist(), batch["file_flipped"], strict=True)
    found = [abs(by_pillow(file, box, got.shape[1:], flipped) - got.astype(int)) for file, got, box, flipped in rows]
    return found, batch


@pytest.mark.parametrize("options", [{}, {"crop": None}, {"crop": "random", "flip": True}], ids=str)
@pytest.mark.parametrize("size", [(37, 50), 150])
def test_files_as_they_come(size, options):
    found, batch = differences(list(FILES.values()), size, **options)
    assert batch["file"].shape == (len(FILES), 3, *np.broadcast_to(size, 2))
    assert (batch["file"].dtype, batch["file_box"].dtype, batch["file_flipped"].dtype) == ("uint8", "int32", "bool")
    assert {name: each.max() for name, each in zip(FILES, found, strict=True) if each.max() > 1} == {}
    if options == {"crop": None}:
        assert batch["file_box"].tolist() == [[0, 0, *upright(file).size] for file in FILES.values()]


def test_any_size_is_resized_to_any_other_as_pillow_does():
    rng = np.random.default_rng(0)
    noise = (rng.integers(256, size=(*rng.integers(1, 90, 2), 3), dtype="uint8") for _ in range(24))
    files = [encoded(Image.fromarray(each), "PNG", orientation=1 + row % 8) for row, each in enumerate(noise)]
    for size in [(1, 1), *rng.integers(1, 70, (12, 2)).tolist()]:
        found, _ = differences(files, size, crop="random", flip=True)
        assert max(each.max() for each in found) <= 1


def test_an_image_of_the_right_size_is_unchanged():
    found, _ = differences([FILES["baseline"], FILES["PNG"]], (83, 121))
    assert not np.any(found)


@pytest.fixture(scope="module")
def large_files():
    return [encoded(photo(1000, 750).crop((3, 1, 1000, 750)), quality=90, orientation=turn) for turn in (1, 3, 6)] * 2


@pytest.mark.parametrize("size", [16, 48, 120])
def test_a_large_jpeg_that_is_decoded_at_a_reduced_size_stays_close(large_files, size):
    found, _ = differences(large_files, size, crop="random", scale=(0.5, 1), flip=True)
    assert max(each.mean() for each in found) < 0.6


@pytest.mark.parametrize(
    ("file", "size", "box"),
    [("baseline", 32, [19, 0, 102, 83]), ("baseline", (10, 40), [0, 26, 121, 56]), ("JPEG 6", 32, [0, 19, 83, 102])],
)
def test_the_central_crop_is_the_largest_of_its_shape(file, size, box):
    assert differences([FILES[file]], size)[1]["file_box"].tolist() == [box]


def test_damaged_metadata_does_not_cost_the_image():
    files = [encoded(PHOTO, exif=b"Exif\0\0II*\0\xff\xff\0\0"), encoded(PHOTO, exif=b"Exif\0\0junk"), FILES["baseline"]]
    first, second, sound = one_batch(files_table(files), [rf.Image("file", 32)])["file"]
    assert np.array_equal(first, sound)
    assert np.array_equal(second, sound)
