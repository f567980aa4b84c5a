"""Tells images and audio of the common formats by their first bytes."""

import re

_IMAGE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|....ftypavi[fs]", re.DOTALL
)
_AUDIO = re.compile(
    rb"(RIFF|RF64)....WAVE|FORM....AIF[FC]|fLaC|OggS|ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", re.DOTALL
)


def looks_like_image(file: bytes) -> bool:
    return bool(_IMAGE.match(file))


def looks_like_audio(file: bytes) -> bool:
    return bool(_AUDIO.match(file))
