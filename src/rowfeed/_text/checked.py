"""Uses a fast library as far as it can be shown to agree with the reference.

Ordinary text proves little: the libraries differ on rare characters, mostly because they follow
other versions of Unicode. So there are three checks. A probe of awkward text comes first. Then each
character is tried when it is first met, and a document that holds a wrong one goes to the
reference. Last, a sample of the real documents is compared for as long as the work goes on.
"""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from rowfeed._errors import printable
from rowfeed._text.backends import BACKENDS, Backend
from rowfeed._text.pieces import excerpt
from rowfeed._text.probes import LONG_WORD, awkward_texts, in_contexts
from rowfeed._text.reference import ReferenceTokenizer
from rowfeed._text.texts import Encoded, Texts, batch_bounds

_UNTRIED, _WRONG, _RIGHT = range(3)
# A library that gets one of these wrong would be left with no documents.
_EVERYDAY = [*range(0x20, 0x7F), ord("\n"), ord("\r")]
_WORD_BYTES = 1 << 12
_BYTES_OF_SPACES = sorted({*"".join(filter(str.isspace, map(chr, range(0x3001)))).encode()})
_CHARACTERS_PER_TRIAL = 1 << 12
# Of each batch. The reference is a hundred times slower, so even this takes a twentieth of the time.
_SAMPLE_BYTES = 1 << 8
_FIRST_BYTES_COMPARED = 1 << 15
# The ids at an excerpt's ends may be of parts of words.
_EDGE_IDS = 8
# The libraries remember every word that they have met, so they are made anew now and then.
_BYTES_PER_LIFE = 1 << 30


class Mismatch(Exception):
    """A library refused, failed, or gave other ids than the reference."""


class CheckedBackend:
    def __init__(self, name: str, reference: ReferenceTokenizer) -> None:
        self.name = name
        self._reference = reference
        self._library = self._load()
        self._lock = threading.Lock()
        self._bytes_done = 0
        self._verdicts = np.zeros(0x110000, np.uint8)  # by code point
        self._try_characters(np.arange(0x80))
        if wrong := [chr(code) for code in _EVERYDAY if self._verdicts[code] == _WRONG]:
            raise Mismatch(f"it gives other ids for text with {wrong[0]!r}")
        self._has_wrong_controls = bool((self._verdicts[:0x80] == _WRONG).any())
        for probe in map(Texts.of, (awkward_texts(reference.added_tokens), [LONG_WORD])):
            self._compare(probe, self._route(probe))

    def encode(self, texts: Texts) -> Encoded:
        with self._lock:
            before = self._bytes_done
            self._bytes_done = after = before + len(texts.data)
        if before // _BYTES_PER_LIFE < after // _BYTES_PER_LIFE:
            self._library = self._load()
        encoded = self._route(texts)
        if before < _FIRST_BYTES_COMPARED:
            _, stop = next(batch_bounds(texts.offsets, _FIRST_BYTES_COMPARED - before))
            self._sample(texts.slice(0, stop), encoded.slice(0, stop), 0, _FIRST_BYTES_COMPARED - before)
        if len(texts.data):
            # The text picks the place, so that a rerun looks at the same.
            place = zlib.crc32(texts.data[-64:].data, len(texts.data)) % len(texts.data)
            row = int(np.searchsorted(texts.offsets, place, "right")) - 1
            place -= int(texts.offsets[row])
            self._sample(texts.slice(row, row + 1), encoded.slice(row, row + 1), place, _SAMPLE_BYTES)
        return encoded

    def _sample(self, texts: Texts, encoded: Encoded, place: int, size: int) -> None:
        """Compare the documents whole, unless they are longer than `size` and that much from `place` on agrees."""
        size = max(size, _SAMPLE_BYTES)
        if len(texts.data) > 2 * size:
            place = min(place, len(texts.data) - size)
            (ids,) = self._reference.encode_strings([excerpt(texts.data, place, size)])
            inner = np.array(ids[_EDGE_IDS:-_EDGE_IDS], np.uint32)
            if len(inner) and _holds(encoded.ids, inner):
                return
        self._compare(texts, encoded)

    def _compare(self, texts: Texts, encoded: Encoded) -> None:
        for row in self._reference.encode(texts).differences(encoded):
            raise Mismatch(f"it gives other ids for {excerpt(texts.slice(row, row + 1).data, 0, 60)!r}")

    def _route(self, texts: Texts) -> Encoded:
        places = self._wrong_characters(texts.data)
        if self._library.cuts_long_words:
            places = np.append(places, _long_words(texts.data))
        if not len(places):
            return self._call(texts)
        risky = np.zeros(len(texts), np.bool_)
        risky[np.searchsorted(texts.offsets, places, "right") - 1] = True
        if risky.all():
            return self._reference.encode(texts)
        return Encoded.merge(risky, self._reference.encode(texts.select(risky)), self._call(texts.select(~risky)))

    def _wrong_characters(self, data: NDArray[np.uint8]) -> NDArray[np.intp]:
        """Return where the characters start that the library gets wrong."""
        unusual = data.view(np.int8) < 0x20 if self._has_wrong_controls else data >= 0x80
        if self._has_wrong_controls:
            unusual |= data == 0x7F
        codes = np.frombuffer(str(data[unusual].data, "utf-8").encode("utf-32-le"), "<u4")
        verdicts = self._verdicts.take(codes)
        if verdicts.min(initial=_RIGHT) == _UNTRIED:
            untried = codes[verdicts == _UNTRIED]
            self._try_characters(np.flatnonzero(np.bincount(untried)))
            verdicts = self._verdicts.take(codes)
        if verdicts.min(initial=_RIGHT) == _RIGHT:
            return np.empty(0, np.intp)
        return np.extract(verdicts == _WRONG, np.flatnonzero(unusual & (data & 0xC0 != 0x80)))

    def _try_characters(self, codes: NDArray[np.integer]) -> None:
        # Two threads may try the same character. They find the same, so no lock is needed.
        for start in range(0, len(codes), _CHARACTERS_PER_TRIAL):
            some = codes[start : start + _CHARACTERS_PER_TRIAL]
            trials = in_contexts(map(chr, some.tolist()), self._reference.normalizes)
            verdicts = np.full(len(some), _RIGHT, np.uint8)
            wrong = Encoded.from_lists(self._reference.encode_strings(trials)).differences(self._call(Texts.of(trials)))
            verdicts[[trial * len(some) // len(trials) for trial in wrong]] = _WRONG
            self._verdicts[some] = verdicts

    def _load(self) -> Backend:
        if self._reference.is_random:
            raise Mismatch("a tokenizer with dropout gives nothing to compare it with")
        with _as_mismatch():
            return BACKENDS[self.name](self._reference.json)

    def _call(self, texts: Texts) -> Encoded:
        with _as_mismatch():
            return self._library.encode(texts)


def _long_words(data: NDArray[np.uint8]) -> NDArray[np.intp]:
    """Return a place inside each word or run of spaces that has twice _WORD_BYTES, and inside some shorter ones."""
    rows = data[: len(data) - len(data) % _WORD_BYTES].reshape(-1, _WORD_BYTES)
    has_break = ((rows == ord(" ")) | (rows == ord("\n"))).any(axis=1)
    looks_blank = np.isin(rows[:, ::61], _BYTES_OF_SPACES).all(axis=1)
    return np.flatnonzero(looks_blank | ~has_break) * _WORD_BYTES


def _holds(ids: NDArray[np.uint32], run: NDArray[np.uint32]) -> bool:
    """Return whether `run` occurs in `ids`. The search starts with its largest id, which is usually its rarest."""
    order = np.argsort(run)[::-1]
    starts = np.flatnonzero(ids[order[0] : max(len(ids) - len(run) + order[0] + 1, 0)] == run[order[0]])
    for place in order[1:8]:
        starts = starts[ids[starts + place] == run[place]]
    return any(np.array_equal(ids[start : start + len(run)], run) for start in starts)


@contextmanager
def _as_mismatch() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A panic in Rust arrives as a BaseException, of a class that cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        reason = printable(str(error).partition("\n")[0])
        raise Mismatch(f"it failed with {type(error).__name__}: {reason}") from error
