"""What the decoders of images and of audio share."""

from collections.abc import Callable
from contextlib import AbstractContextManager

# Counts so many bytes against the loader's memory while its block runs.
Holding = Callable[[int], AbstractContextManager[None]]


class Undecodable(Exception):
    """A file is damaged, of no known format, or too large. The message says which."""
