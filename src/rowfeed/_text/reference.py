"""Hugging Face's `tokenizers`, whose ids are right by definition."""

import importlib
from collections.abc import Sequence
from types import ModuleType

from rowfeed._errors import DataError, printable
from rowfeed._text.definition import Definition, text_extra
from rowfeed._text.texts import Encoded, Texts

# A bare tokenizer.json does not say which token ends a text.
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "<EOS>")
_NO_REAL_ID = (1 << 32) - 1


class ReferenceTokenizer:
    name = "tokenizers"

    def __init__(self, definition: Definition) -> None:
        with text_extra():
            library = importlib.import_module("tokenizers")
        try:
            self._tokenizer = tokenizer = library.Tokenizer.from_str(definition.json)
        except Exception as error:
            raise ValueError(f"{definition.name} is not a valid tokenizer.json: {printable(str(error))}") from None
        self._definition, self._is_serving = definition, False
        self.json = definition.json
        if tokenizer.truncation or tokenizer.padding:
            tokenizer.no_truncation()
            tokenizer.no_padding()
            self.json = tokenizer.to_str()
        tokenizer.encode_special_tokens = definition.splits_special_tokens
        self.added_tokens: list[str] = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        self.special_tokens: list[str] = [
            token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special
        ]
        self.is_byte_level = "ByteLevel" in repr(tokenizer.pre_tokenizer) + repr(tokenizer.decoder)
        self.normalizes = tokenizer.normalizer is not None
        self.is_random = bool(getattr(tokenizer.model, "dropout", None))
        self.prefix, self.suffix = self._frame(library)
        self.largest_id: int = max([0, *tokenizer.get_vocab().values(), *self.prefix, *self.suffix])

    def serve(self) -> None:
        """From now on, start no threads and leave out no merges at random."""
        self._is_serving = True
        if self.is_random:
            self._tokenizer.model.dropout, self.is_random = None, False

    def encode(self, texts: Texts) -> Encoded:
        """Return the ids without `prefix` and `suffix`, as every back end does."""
        return Encoded.from_lists(self.encode_strings(texts.to_strings()))

    def encode_strings(self, texts: Sequence[str]) -> list[list[int]]:
        try:
            if self._is_serving:
                return [self._tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
            # Unlike `encode`, this lets go of the GIL.
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise DataError(f"{self._definition.name} cannot encode a document: {printable(str(error))}") from error
        return [encoding.ids for encoding in encodings]

    def token_offsets(self, text: str) -> list[tuple[int, int]]:
        """Return the range of characters that each token stands for."""
        offsets: list[tuple[int, int]] = self._tokenizer.encode(text, add_special_tokens=False).offsets
        return offsets

    def vocabulary(self) -> dict[str, int]:
        vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        return vocabulary

    def find_id(self, token: str | int | None) -> int | None:
        if isinstance(token, str):
            found: int | None = self._tokenizer.token_to_id(token)
            return found
        return token if token is not None and 0 <= token <= self.largest_id else None

    def end_id(self) -> int | None:
        """Return the id of the end token, if there is one."""
        if self._definition.end_tokens:
            return self.find_id(self._definition.end_tokens[0])
        found = [self.find_id(name) for name in _USUAL_END_TOKENS if name in self.added_tokens]
        if self.suffix and self.suffix[-1] in found:
            return self.suffix[-1]
        return found[0] if len(found) == 1 else None

    def _frame(self, library: ModuleType) -> tuple[list[int], list[int]]:
        """Return the special tokens that the tokenizer puts before and after every document."""
        # A tokenizer of one word makes the marker, since padding an encoding would start the library's threads.
        marker = library.Tokenizer(library.models.WordLevel({"text": _NO_REAL_ID}, "text")).encode("text")
        ids = self._tokenizer.post_process(marker).ids
        if ids.count(_NO_REAL_ID) != 1:
            raise ValueError(f"The post-processor of {self._definition.name} must hold the text exactly once.")
        place = ids.index(_NO_REAL_ID)
        return ids[:place], ids[place + 1 :]
