"""Cuts a long document into pieces, since the reference needs a hundred times a text's size in memory.

A cut is made between two words, and only where the reference shows that no token spans it. The
next piece is encoded with the text before the cut in front, whose ids are then dropped. So a
tokenizer that treats the start of a text specially does not mistake the cut for one.
"""

import codecs
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowfeed._runtime.arguments import size_text
from rowfeed._text.reference import ReferenceTokenizer

PIECE_BYTES = 1 << 20
# Room for a million copies of any one character.
UNBROKEN_BYTES = 4 << 20
_CONTEXT_BYTES = 128
_SEARCH_BYTES = 1 << 12
_TRIES = 4
# A word's end before a space; failing that, before anything else.
_WORD_ENDS = re.compile(r"(?<=[^\W_]) (?=[^\W_])"), re.compile(r"(?<=[^\W\d_])[\W\d]|(?<=\d)\W|(?<=\S)\s")


class TextPiece(NamedTuple):
    start: int
    stop: int
    context_ids: int  # how many of its first ids belong to the piece before


class Unbroken(Exception):
    """A document has more text with no place for a cut than the reference can take. The message continues its name."""


def cut(data: NDArray[np.uint8], reference: ReferenceTokenizer) -> Iterator[TextPiece]:
    start = context_ids = 0
    while True:
        limit = start + _CONTEXT_BYTES + UNBROKEN_BYTES
        # The search starts early enough for the piece to fit PIECE_BYTES, where there are words.
        first = start + PIECE_BYTES - _SEARCH_BYTES
        places = range(first, min(limit, len(data)), _SEARCH_BYTES) if len(data) - start > PIECE_BYTES else ()
        if found := next((found for place in places if (found := _clean_cut(data, place, reference))), None):
            context_start, stop, next_context_ids = found
            yield TextPiece(start, stop, context_ids)
            start, context_ids = context_start, next_context_ids
        elif limit < len(data):
            raise Unbroken(
                f"has megabytes with no break between words, such as {excerpt(data, first, 20)!r} at byte {first:,}. "
                f"At most {size_text(UNBROKEN_BYTES)} are tokenized in one piece, and a cut within a word could "
                "change its ids. Split the document, or leave it out."
            )
        else:
            yield TextPiece(start, len(data), context_ids)
            return


def character_start(data: NDArray[np.uint8], place: int) -> int:
    while 0 < place < len(data) and data[place] & 0xC0 == 0x80:
        place -= 1
    return place


def excerpt(data: NDArray[np.uint8], start: int, size: int) -> str:
    """Return the whole characters among `size` bytes, from the one that `start` lies in."""
    start = character_start(data, start)
    return codecs.utf_8_decode(data[start : start + size].data, "strict", False)[0]


def _clean_cut(data: NDArray[np.uint8], near: int, reference: ReferenceTokenizer) -> tuple[int, int, int] | None:
    """Return where the next piece's context starts, where the cut is, and how many ids the context has."""
    near = character_start(data, near)
    window = excerpt(data, near, _SEARCH_BYTES)
    for pattern in _WORD_ENDS:
        for match in islice(pattern.finditer(window), _TRIES):
            place = near + len(window[: match.start()].encode())
            start = character_start(data, place - _CONTEXT_BYTES)
            before, after = excerpt(data, start, place - start), excerpt(data, place, _CONTEXT_BYTES)
            alone, joined = reference.encode_strings([before, before + after])
            if joined[: len(alone)] == alone:
                return start, place, len(alone)
    return None
