"""Decodes an image, and writes a box of it upright and resized into a batch.

simplejpeg decodes ordinary JPEG files, at a reduced size where that hardly changes the result. Pillow decodes all
others, and those that simplejpeg finds fault with. The core crops, resizes and turns in one pass.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import PIL.Image
import simplejpeg

from rowfeed import _core
from rowfeed._arrays import Array
from rowfeed._media.crops import Box
from rowfeed._media.decoding import Holding, Undecodable
from rowfeed._media.jpeg_header import ORIENTATION_TAG, read_jpeg_header

# Pillow, too, refuses more.
MOST_PIXELS = 178_956_970
# For each reduction, how many times as large as the result a box must still be. libjpeg only averages squares, and with
# less of a margin the finest photographs would differ from Pillow's by a mean of over 0.6.
_MARGINS = {8: 3.5, 4: 3, 2: 2.25}
# For smaller images, two of libjpeg's scales may give one size.
_LEAST_REDUCED_SIDE = 16
# Pillow hands these to Ghostscript, which would run the program that such a file is.
_PROGRAM_FORMATS = ("EPS", "IPTC")
# After these warnings libjpeg makes up pixels, and Pillow does not say so.
_LOST_PIXELS = ("premature end of data segment", "bad Huffman code", "instead of RST")


class _Turn(NamedTuple):
    """What makes a stored image upright, in this order."""

    transposes: bool = False
    mirrors_x: bool = False
    mirrors_y: bool = False


_TURNS = {
    1: _Turn(),
    2: _Turn(mirrors_x=True),
    3: _Turn(mirrors_x=True, mirrors_y=True),
    4: _Turn(mirrors_y=True),
    5: _Turn(transposes=True),
    6: _Turn(transposes=True, mirrors_x=True),
    7: _Turn(transposes=True, mirrors_x=True, mirrors_y=True),
    8: _Turn(transposes=True, mirrors_y=True),
}


class _Axis(NamedTuple):
    """The part of a stored image's axis that is kept, and the number of pixels that it becomes."""

    start: int
    stop: int
    size: int
    is_reversed: bool


class _Framing(NamedTuple):
    box: Box  # in the upright image
    x: _Axis
    y: _Axis
    transposes: bool


class ImageDecoder:
    """Fills uint8 `[3, height, width]` from the box that is chosen for an image's upright width and height.

    Decoding empties the caches, after which Python is several times slower. So all that a JPEG file's header decides is
    done here, for one row after another, and little is left to `decode`.
    """

    def __init__(self, file: memoryview, choose_box: Callable[[int, int], Box], flips: bool, planes: Array) -> None:
        self._file, self._choose_box, self._flips, self._planes = file, choose_box, flips, planes
        self._framing, header = None, read_jpeg_header(file)
        if header:
            self._size = header.width, header.height
            self._framing = self._frame(*self._size, header.orientation)
            self._reduction = _reduction(self._framing)
            self._width, self._height = -(-header.width // self._reduction), -(-header.height // self._reduction)
            coefficient_bytes = 6 * header.width * header.height if header.is_progressive else 0
            self._bytes = 4 * self._width * self._height + coefficient_bytes

    def decode(self, holding: Holding) -> Box:
        """Fill the planes and return the box, or raise `Undecodable`."""
        if self._framing is None:
            return self._by_pillow(holding)
        _check_size(*self._size)
        box, x, y, transposes = self._framing
        with holding(self._bytes):
            try:
                pixels = simplejpeg.decode_jpeg(self._file, "RGBX", min_height=self._height, min_width=self._width)
            except (ValueError, KeyError) as error:
                if any(warning in str(error) for warning in _LOST_PIXELS):
                    raise Undecodable(f"the image is damaged ({error}).") from None
            else:
                _core.resize(pixels, self._width, self._reduction, x, y, transposes, self._planes)
                return box
        return self._by_pillow(holding)

    def _by_pillow(self, holding: Holding) -> Box:
        with _as_undecodable():
            image = PIL.Image.open(io.BytesIO(self._file), formats=_formats())
        _check_size(*image.size)
        # The whole image, and up to three forms of its box.
        with image, holding(16 * image.width * image.height):
            with _as_undecodable():
                image.load()
                box, x, y, transposes = self._frame(*image.size, _orientation(image))
                part = image.crop((x.start, y.start, x.stop, y.stop))
                part.info.pop("transparency", None)  # it is dropped, of which Pillow would warn
                pixels = (part if part.mode == "RGB" else part.convert("RGB")).tobytes("raw", "RGBX")
            x, y = (axis._replace(start=0, stop=axis.stop - axis.start) for axis in (x, y))
            _core.resize(pixels, part.width, 1, x, y, transposes, self._planes)
        return box

    def _frame(self, width: int, height: int, orientation: int) -> _Framing:
        transposes, mirrors_x, mirrors_y = _TURNS.get(orientation, _TURNS[1])
        if transposes:
            width, height = height, width
        left, top, right, bottom = box = self._choose_box(width, height)
        if mirrors_x:
            left, right = width - right, width - left
        if mirrors_y:
            top, bottom = height - bottom, height - top
        x = _Axis(left, right, self._planes.shape[2], mirrors_x != self._flips)
        y = _Axis(top, bottom, self._planes.shape[1], mirrors_y)
        return _Framing(box, y, x, True) if transposes else _Framing(box, x, y, False)


def _reduction(framing: _Framing) -> int:
    """Return by how much libjpeg may shrink the image as it decodes."""
    x, y = framing.x, framing.y
    shrinkage = min(
        (x.stop - x.start) / max(x.size, _LEAST_REDUCED_SIDE), (y.stop - y.start) / max(y.size, _LEAST_REDUCED_SIDE)
    )
    return next((reduction for reduction, margin in _MARGINS.items() if shrinkage >= reduction * margin), 1)


def _formats() -> list[str]:
    """Return those that Pillow knows, with the common ones first and any that the user has registered."""
    PIL.Image.preinit()
    PIL.Image.init()
    return [name for name in PIL.Image.ID if name not in _PROGRAM_FORMATS]


def _orientation(image: PIL.Image.Image) -> int:
    try:
        return int(image.getexif().get(ORIENTATION_TAG, 1))
    except Exception:  # damaged metadata is no reason to refuse sound pixels
        return 1


@contextmanager
def _as_undecodable() -> Iterator[None]:
    """Pillow's readers meet damage with errors of many types."""
    try:
        yield
    except MemoryError:
        raise
    except PIL.UnidentifiedImageError:
        raise Undecodable("the bytes are not an image of any format that Pillow reads.") from None
    except PIL.Image.DecompressionBombError as error:
        raise Undecodable(f"the image is too large. {error}") from None
    except Exception as error:
        raise Undecodable(f"the image is damaged ({error}).") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise Undecodable(f"the image claims {width:,} x {height:,} pixels, beyond the limit of {MOST_PIXELS:,}.")
