"""Reads the size and the orientation of an ordinary JPEG file. Pillow would hold the GIL far longer."""

import re
import struct
from contextlib import suppress
from typing import NamedTuple

_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _METADATA = 0xFFC0, 0xFFC1, 0xFFC2, 0xFFDA, 0xFFE1
_MOST_SEGMENTS = 256
_EXIF, ORIENTATION_TAG, _LONG = b"Exif\0\0", 0x112, 4
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')


class JpegHeader(NamedTuple):
    width: int
    height: int
    is_progressive: bool
    orientation: int  # as EXIF numbers them


def read_jpeg_header(file: memoryview) -> JpegHeader | None:
    """Returns None for another format, and for a JPEG that is CMYK, damaged or in any way unusual."""
    try:
        return _read(file) if bytes(file[:2]) == b"\xff\xd8" else None
    except struct.error:
        return None


def _read(file: memoryview) -> JpegHeader | None:
    at, frame, by_exif, by_xmp = 2, None, None, None
    for _ in range(_MOST_SEGMENTS):
        marker, length = struct.unpack_from(">HH", file, at)
        if marker == _SCAN:
            return JpegHeader(*frame, by_exif or by_xmp or 1) if frame else None
        if not _BASELINE <= marker < 0xFFFF:
            break
        if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
            bits, height, width, channels = struct.unpack_from(">BHHB", file, at + 4)
            if frame or bits != 8 or channels not in (1, 3) or not (width and height):
                break
            frame = width, height, marker == _PROGRESSIVE
        elif marker == _METADATA:
            segment = file[at + 4 : at + 2 + length]
            if bytes(segment[: len(_EXIF)]) == _EXIF:
                by_exif = by_exif or _exif_orientation(segment[len(_EXIF) :])
            elif found := _XMP_ORIENTATION.search(segment):
                by_xmp = int(found[1])
        at += 2 + length
    return None


def _exif_orientation(tiff: memoryview) -> int | None:
    order = "<" if bytes(tiff[:2]) == b"II" else ">"
    with suppress(struct.error):  # damaged metadata is no reason to refuse sound pixels
        (start,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, start)
        for at in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, at)
            if tag == ORIENTATION_TAG:
                return int(struct.unpack_from(order + ("I" if kind == _LONG else "H"), tiff, at + 8)[0]) or 1
    return None
