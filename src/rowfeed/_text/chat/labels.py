"""Finds the tokens that stand for given ranges of text.

The fast back ends give no offsets. But with most chat models' tokenizers, a document's tokens spell out its
bytes exactly, so their lengths give the offsets. That is checked for each document, and the reference, which is
far slower, gives the offsets of the others.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rowfeed._errors import DataError
from rowfeed._text.chat.messages import Range
from rowfeed._text.reference import ReferenceTokenizer
from rowfeed._text.texts import Offsets, Texts

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_CHARACTER = {0x100 + number: byte for number, byte in enumerate(_UNPRINTABLE)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_LARGEST_TABLE = 1 << 22


class TokenLocator:
    def __init__(self, reference: ReferenceTokenizer) -> None:
        self._reference = reference
        spell = _spell_byte_level if reference.is_byte_level else _spell_sentencepiece
        # The last entry is empty, and stands for any larger id.
        spellings, added = [b""] * (min(reference.largest_id, _LARGEST_TABLE) + 2), set(reference.added_tokens)
        for token, number in reference.vocabulary().items():
            if number <= _LARGEST_TABLE:
                spellings[number] = token.encode() if token in added else spell(token)
        self._last, self._spellings = len(spellings) - 1, _as_arrow(Texts.of(spellings))

    def overlapping(
        self, ids: NDArray[Any], offsets: Offsets, texts: Texts, ranges: Sequence[Sequence[Range]]
    ) -> NDArray[np.bool_]:
        """Return, for each token, whether it overlaps one of its document's ranges. These count bytes."""
        numbers = np.minimum(ids.astype(np.int32), self._last)
        taken = self._spellings.take(pa.Array.from_buffers(pa.int32(), len(ids), [None, pa.py_buffer(numbers)]))
        tokens = Texts.from_arrow(taken)
        spelled = Texts(tokens.data, tokens.offsets[offsets])
        if np.array_equal(spelled.offsets, texts.offsets) and np.array_equal(spelled.data, texts.data):
            unclear = set()
        else:
            pairs = enumerate(zip(spelled.to_bytes(), texts.to_bytes(), strict=True))
            unclear = {row for row, (ours, real) in pairs if ours != real and ranges[row]}
        bases = spelled.offsets.tolist()
        clear = [(bases[r] + a, bases[r] + b) for r, some in enumerate(ranges) if r not in unclear for a, b in some]
        chosen = _overlapping(tokens.offsets[:-1], tokens.offsets[1:], clear)
        for row in unclear:
            data = texts.slice(row, row + 1).data
            places = np.array(self._reference.token_offsets(str(data.data, "utf-8")), np.int64).reshape(-1, 2)
            if len(places) != offsets[row + 1] - offsets[row]:
                raise DataError("A conversation's tokens differ from one call to the next, so they cannot be labelled.")
            places = np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data))[places]
            chosen[offsets[row] : offsets[row + 1]] = _overlapping(places[:, 0], places[:, 1], ranges[row])
        return chosen


def in_bytes(text: str, ranges: list[Range]) -> list[Range]:
    """Convert ranges of characters into ranges of the text's UTF-8."""
    if text.isascii():
        return ranges
    places, done = {0: 0}, 0
    for place in sorted({place for pair in ranges for place in pair}):
        places[place], done = places[done] + len(text[done:place].encode()), place
    return [(places[start], places[stop]) for start, stop in ranges]


def _overlapping(starts: Offsets, stops: Offsets, ranges: Sequence[Range]) -> NDArray[np.bool_]:
    bounds = np.array(ranges, np.int64).reshape(-1, 2)
    firsts, ends = np.searchsorted(stops, bounds[:, 0], "right"), np.searchsorted(starts, bounds[:, 1])
    chosen = np.zeros(len(starts), np.bool_)
    for first, end in zip(firsts.tolist(), ends.tolist(), strict=True):
        chosen[first:end] = True
    return chosen


def _as_arrow(texts: Texts) -> pa.Array:
    return pa.Array.from_buffers(
        pa.large_binary(), len(texts), [None, pa.py_buffer(texts.offsets), pa.py_buffer(texts.data)]
    )


def _spell_byte_level(token: str) -> bytes:
    return token.translate(_BYTE_OF_CHARACTER).encode("latin-1", "replace")


def _spell_sentencepiece(token: str) -> bytes:
    found = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(found[1]) if found else token.replace("\u2581", " ").encode()
