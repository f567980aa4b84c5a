"""The specs for columns of encoded images and audio."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from rowfeed._columns.specs import MAX_ROW_VALUES, Spec
from rowfeed._runtime.arguments import flag, one_of, whole_number

_SCALE, _RATIO = (0.08, 1), (3 / 4, 4 / 3)
_MOST_SIDE, _MOST_RATE = 1 << 14, 1 << 20


@dataclass(frozen=True, repr=False, eq=False)
class Image(Spec):
    """A column of encoded images, as upright RGB in uint8 `[rows, 3, height, width]`. It needs the `image` extra.

    Resizing is antialiased, as Pillow's bilinear filter is. A row's crop and flip follow from the loader's seed, the
    epoch and the row.

    Args:
        name: A column of bytes, or of structs with a field `bytes`, as Hugging Face writes them.
        size: The side of a square, or `(height, width)`.
        crop: `"center"` takes the largest centred box of that shape. `"random"` is torchvision's `RandomResizedCrop`.
            None stretches the whole image.
        scale: The least and the most share of the image's area that a random crop takes.
        ratio: The least and the most width of a random crop, divided by its height.
        flip: Mirror half of the images from left to right, after cropping them.
        box: Add `<key>_box`, with the int32 left, top, right and bottom of the crop in the upright file's pixels, and
            the bool `<key>_flipped`.
        on_error: A null or damaged file is a `DataError`. With `"mask"`, it gives zeros and a false `<key>_mask`.
    """

    name: str
    size: int | Sequence[int]
    _: KW_ONLY
    crop: str | None = "center"
    scale: tuple[float, float] = _SCALE
    ratio: tuple[float, float] = _RATIO
    flip: bool = False
    box: bool = False
    on_error: str = "raise"

    def __post_init__(self) -> None:
        _check_name_and_errors(self)
        sides = tuple(self.size) if isinstance(self.size, Iterable) else (self.size, self.size)
        if len(sides) != 2:
            raise ValueError(f"size must be a number or (height, width), not {self.size!r}.")
        sides = tuple(whole_number("size", side, 1, _MOST_SIDE) for side in sides)
        self._set(size=sides if isinstance(self.size, Iterable) else sides[0])
        self._set(flip=flag("flip", self.flip), box=flag("box", self.box))
        if self.crop is not None:
            one_of("crop", self.crop, ("center", "random"))
        for name, default in (("scale", _SCALE), ("ratio", _RATIO)):
            given = _range(name, getattr(self, name))
            if given != default and self.crop != "random":
                raise ValueError(f"{name}= is for random crops, so it needs crop='random'.")
            self._set(**{name: default if given == default else given})
        if self.scale[0] > 1:
            raise ValueError(f"scale is a share of the image's area, such as (0.08, 1), not {self.scale}.")

    @property
    def shape(self) -> tuple[int, int]:
        """This is the height and the width."""
        return (self.size, self.size) if isinstance(self.size, int) else (self.size[0], self.size[1])


@dataclass(frozen=True, repr=False, eq=False)
class Audio(Spec):
    """A column of encoded audio, as mono float32 `[rows, samples]`. It needs the `audio` extra.

    Shorter clips are padded with zeros, and the bool `<key>_mask` is true at real samples.

    Args:
        name: A column of bytes, or of structs with a field `bytes`, as Hugging Face writes them.
        rate: The samples in a second. Files at another rate are resampled.
        length: The samples in every row. Longer clips lose their end. The default is the batch's longest.
        on_error: A null or damaged file is a `DataError`. With `"mask"`, it gives zeros and a mask that is all false.
    """

    name: str
    rate: int
    _: KW_ONLY
    length: int | None = None
    on_error: str = "raise"

    def __post_init__(self) -> None:
        _check_name_and_errors(self)
        self._set(rate=whole_number("rate", self.rate, 1, _MOST_RATE))
        if self.length is not None:
            self._set(length=whole_number("length", self.length, 1, MAX_ROW_VALUES))


def _check_name_and_errors(spec: Image | Audio) -> None:
    if not isinstance(spec.name, str):
        raise TypeError(f"{type(spec).__name__} takes the name of a column, not {spec.name!r}.")
    one_of("on_error", spec.on_error, ("raise", "mask"))


def _range(name: str, value: Any) -> tuple[float, ...]:
    ends = tuple(value) if isinstance(value, Iterable) else ()
    if len(ends) != 2 or not all(isinstance(end, Real) for end in ends):
        raise TypeError(f"{name} must be two numbers, the least and the most, not {value!r}.")
    least, most = map(float, ends)
    # An area of 0 is drawn again, but a ratio of 0 has no logarithm.
    if not (0 <= least <= most < math.inf and (least if name == "ratio" else most)):
        raise ValueError(f"{name} must be two positive numbers in ascending order, not {value!r}.")
    return least, most
