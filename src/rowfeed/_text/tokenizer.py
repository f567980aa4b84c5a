"""The one way in which rowfeed turns text into ids: always the reference's, by the fastest library that agrees."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rowfeed._arrays import edges_of
from rowfeed._errors import DataError, warn
from rowfeed._runtime.arguments import one_of
from rowfeed._runtime.caching import cached_property
from rowfeed._text.backends import BACKENDS
from rowfeed._text.checked import CheckedBackend, Mismatch
from rowfeed._text.definition import Definition, find_definition
from rowfeed._text.pieces import PIECE_BYTES, Unbroken, cut
from rowfeed._text.reference import ReferenceTokenizer
from rowfeed._text.texts import Encoded, Offsets, Texts, batch_bounds

REFERENCE = ReferenceTokenizer.name
BACKEND_NAMES = (REFERENCE, *BACKENDS)


def open_tokenizer(
    spec: Any, backend: str | None = None, *, eos_token: str | int | None = None, lazy: bool = False
) -> "Tokenizer":
    """Load a tokenizer from a Hub name, a folder, a tokenizer.json, or an object of `tokenizers` or `transformers`.

    If `lazy`, the search for the fastest back end waits until one is needed.
    """
    if backend is not None:
        one_of("backend", backend, BACKEND_NAMES)
    if isinstance(eos_token, bool) or not isinstance(eos_token, str | int | None):
        raise TypeError(f"eos_token must be a token or its id, not {eos_token!r}.")
    if isinstance(spec, Tokenizer) and backend is None and eos_token is None:
        return spec
    definition = spec.definition if isinstance(spec, Tokenizer) else find_definition(spec)
    return Tokenizer(definition, backend, eos_token, lazy)


class Tokenizer:
    """Encodes text. Any number of threads may use it at once, and a pickled copy checks its back end again."""

    def __init__(
        self, definition: Definition, backend: str | None, eos_token: str | int | None, lazy: bool = False
    ) -> None:
        self.definition = definition
        self._forced, self._eos_token = backend, eos_token
        self.reference = reference = ReferenceTokenizer(definition)
        self.eos_id = reference.end_id() if eos_token is None else reference.find_id(eos_token)
        if eos_token is not None and self.eos_id is None:
            raise ValueError(f"eos_token={eos_token!r} is not in the vocabulary of {definition.name}.")
        self.vocab_size = reference.largest_id + 1
        if self.vocab_size > 1 << 31:
            raise ValueError(f"{definition.name} has the id {reference.largest_id:,}, which does not fit int32.")
        # Megatron's files have no uint32.
        self.dtype: np.dtype[Any] = np.dtype(np.uint16 if self.vocab_size <= 1 << 16 else np.int32)
        # Why the fast back end was given up in mid-work, if it was.
        self.disagreement: str | None = None
        self._lock = threading.Lock()
        self._is_chosen = backend is not None or not lazy
        self._chosen = self._choose_backend() if self._is_chosen else None

    def __reduce__(self) -> tuple[Any, ...]:
        backend = REFERENCE if self._is_chosen and not self._chosen else self._forced
        return Tokenizer, (self.definition, backend, self._eos_token)

    def __repr__(self) -> str:
        return f"<tokenizer {self.definition.name}, by {self.backend}>"

    @property
    def backend(self) -> str:
        fast = self._fast
        return fast.name if fast else REFERENCE

    @cached_property
    def digest(self) -> str:
        """A hash that changes with anything that changes the ids, and also with how the tokenizer was saved."""
        option = b"split" if self.definition.splits_special_tokens else b""
        return hashlib.sha256(self.definition.json.encode() + option).hexdigest()

    @cached_property
    def vocabulary_digest(self) -> str:
        """A hash of the tokens and their ids. Where two tokenizers share it, an id means the same in both."""
        vocabulary = self.reference.vocabulary()
        tokens = sorted(vocabulary, key=vocabulary.__getitem__)
        ids = np.array(sorted(vocabulary.values()), "<u4")
        return hashlib.sha256("\0".join(tokens).encode() + ids.tobytes()).hexdigest()[:32]

    def as_reference(self) -> "Tokenizer":
        """Return the same tokenizer, with no fast back end."""
        return Tokenizer(self.definition, REFERENCE, self._eos_token) if self._fast else self

    def require_eos(self) -> int:
        if self.eos_id is None:
            raise ValueError(
                f"The tokenizer {self.definition.name} names no end token. Pass eos=False, or name one: "
                "with eos_token=, or as `eos_token` of a transformers tokenizer or its tokenizer_config.json."
            )
        return self.eos_id

    def frame(self, eos: bool, special_tokens: bool) -> tuple[list[int], list[int]]:
        """Return the ids that `encode` puts before and after every document."""
        prefix, suffix = (self.reference.prefix, self.reference.suffix) if special_tokens else ([], [])
        if eos and suffix[-1:] != [self.require_eos()]:
            suffix = [*suffix, self.require_eos()]
        return prefix, suffix

    def encode(
        self,
        texts: pa.Array | pa.ChunkedArray | Texts,
        eos: bool = False,
        special_tokens: bool = True,
        place: Callable[[int], str] = lambda _: "A document",
    ) -> tuple[NDArray[Any], Offsets]:
        """Return all documents' ids back to back, and where each starts and the last ends.

        `special_tokens` are those that the tokenizer itself puts around a text. `place` names a document in errors.
        A null is an empty document. What is not UTF-8 becomes U+FFFD, with a warning.
        """
        documents = texts if isinstance(texts, Texts) else Texts.from_arrow(texts)
        if documents.first_invalid() is not None:
            warn("A document is not valid UTF-8. Its invalid bytes are tokenized as U+FFFD.")
            documents = documents.repaired()
        before, after = (np.array(ids, self.dtype) for ids in self.frame(eos, special_tokens))
        parts: list[NDArray[Any]] = [before[:0]]
        lengths = np.full(len(documents), len(before) + len(after), np.int64)
        for start, stop in batch_bounds(documents.offsets, PIECE_BYTES):
            if stop - start == 1:
                try:
                    pieces = list(self._encode_in_pieces(documents.slice(start, stop).data))
                except Unbroken as problem:
                    raise DataError(f"{place(start)} {problem}") from None
                parts += [before, *pieces, after]
                lengths[start] += sum(map(len, pieces))
            else:
                encoded = self._encode(documents.slice(start, stop))
                parts.append(_framed(encoded, before, after))
                lengths[start:stop] += np.diff(encoded.offsets)
        return np.concatenate(parts), edges_of(lengths)

    @property
    def _fast(self) -> CheckedBackend | None:
        if not self._is_chosen:
            with self._lock:
                if not self._is_chosen:
                    self._chosen, self._is_chosen = self._choose_backend(), True
        return self._chosen

    def _encode_in_pieces(self, data: NDArray[np.uint8]) -> Iterator[NDArray[Any]]:
        for start, stop, context_ids in cut(data, self.reference):
            piece = Texts(data[start:stop], edges_of([stop - start]))
            yield self._encode(piece).ids[context_ids:].astype(self.dtype)

    def _encode(self, texts: Texts) -> Encoded:
        if fast := self._fast:
            try:
                return fast.encode(texts)
            except Mismatch as mismatch:
                self._give_up(f"{fast.name} disagreed with tokenizers on {self.definition.name}: {mismatch}.")
        return self.reference.encode(texts)

    def _give_up(self, disagreement: str) -> None:
        with self._lock:
            if self.disagreement:
                return
            self.disagreement, self._chosen = disagreement, None
        warn(f"{disagreement} The work is redone with tokenizers, which is slower.")

    def _choose_backend(self) -> CheckedBackend | None:
        if self._forced == REFERENCE:
            return None
        for name in [self._forced] if self._forced else BACKENDS:
            try:
                return CheckedBackend(name, self.reference)
            # The reference itself fails on the probe if it has no token for unknown words.
            except (Mismatch, DataError) as reason:
                if self._forced:
                    raise ValueError(
                        f"backend={name!r} cannot be used for {self.definition.name}: {str(reason).rstrip('.')}. "
                        "Leave backend out, and the fastest one that agrees with tokenizers is used."
                    ) from reason
        return None


def _framed(encoded: Encoded, before: NDArray[Any], after: NDArray[Any]) -> NDArray[Any]:
    """Return the ids with `before` and `after` around each document."""
    frame = np.concatenate([before, after])
    if not len(frame):
        return encoded.ids.astype(frame.dtype)
    starts, stops = encoded.offsets[:-1], encoded.offsets[1:]
    places = np.stack([starts] * len(before) + [stops] * len(after), axis=1).ravel()
    places += np.arange(len(places))
    ids = np.empty(len(encoded.ids) + len(places), frame.dtype)
    is_text = np.ones(len(ids), np.bool_)
    is_text[places] = False
    ids[is_text], ids[places] = encoded.ids, np.tile(frame, len(starts))
    return ids
