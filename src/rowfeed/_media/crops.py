"""Chooses the part of an image that is kept."""

import math
from collections.abc import Sequence

Box = tuple[int, int, int, int]  # left, top, right and bottom

_TRIES = 10
# How many random numbers `random_box` takes.
BOX_DRAWS = 2 + 2 * _TRIES


def central_box(width: int, height: int, least_ratio: float, most_ratio: float) -> Box:
    """Return the largest centred box whose width, divided by its height, lies in this range."""
    wide = max(1, min(width, round(height * most_ratio)))
    high = max(1, min(height, round(width / least_ratio)))
    left, top = (width - wide) // 2, (height - high) // 2
    return left, top, left + wide, top + high


def random_box(
    width: int, height: int, scale: tuple[float, float], ratio: tuple[float, float], draws: Sequence[float]
) -> Box:
    """Choose as torchvision's `RandomResizedCrop` does, given uniform numbers from 0 up to 1."""
    for at in range(2, BOX_DRAWS, 2):
        area = width * height * (scale[0] + (scale[1] - scale[0]) * draws[at])
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[at + 1]
        wide, high = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < wide <= width and 0 < high <= height:
            left, top = int(draws[0] * (width - wide + 1)), int(draws[1] * (height - high + 1))
            return left, top, left + wide, top + high
    return central_box(width, height, *ratio)
