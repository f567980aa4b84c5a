"""Texts on which tokenizer libraries tend to differ."""

from collections.abc import Iterable
from itertools import product

# One of each kind of thing that pre-tokenizers tell apart. Every sequence of up to three is tried.
_KINDS = ("a", "B", "1", " ", "\n", "\r", "\t", "'s", ".", "é", "中")
# Shows whether the character in place of "#" counts as a letter, digit, space or sign.
_CLASS_CONTEXT = "#'s ##1#a#"
# Apart from the other, since libraries take a short cut for text that is ASCII or has no combining mark.
_COMBINING_CONTEXT = "e#\u0323"
# Tried in a batch by itself, which a library may cut up for its threads.
LONG_WORD = "the " + "a" * 17_001
_AWKWARD = (
    "",
    "The quick brown fox jumps over the lazy dog.",
    "I'm sure they've said: WE'LL see, DON'T you? It'S 'd 'RE o'clock ''s \u2019s",
    "3.14159 1,000,000 12345678901234567890 1st 0x1F 1e-9 ²³ ½ Ⅷ ١٢٣ \uff11\uff12\uff13",
    "def f(x):\r\n    return {x: [x**2]}  # ok\n\n\n        pass \n \n",
    "camelCase HTTPServer snake_case http://example.com/a/b?c=d&e=%20#f a@b.c \\n //\n/",
    "e\u0301 \u00e9 a\u0323\u0308 a\u0308\u0323 \u0301a A\u030a \u212b \u1112\u1161\u11ab 한국어 \u304b\u3099",
    "ΟΔΟΣ ΟΔΟΣ. İstanbul ß ẞ ǅ ﬁ ㍿ ™ … Привет, мир!",
    "日本語のテキスト。中文文本、ｶﾞ ภาษาไทย हिन्दी क्षि مَرْحَبًا שָׁלוֹם",
    "👩\u200d👩\u200d👧 👍🏽 🇩🇪 ❤\ufe0f 1\ufe0f\u20e3",
    "\ufeffa\u00a0b\u2003c\u3000d\u2028e\u0085f\u200bg\u00adh\ufffd",
    "▁a ▁ Ġa Ċ ##a ## a</w> <0x41> <unk> [UNK]",
    *(character * count for character in "a1 \n=é" for count in (5, 100, 101, 257)),
)


def awkward_texts(added_tokens: Iterable[str]) -> list[str]:
    short = ["".join(kinds) for count in (1, 2, 3) for kinds in product(_KINDS, repeat=count)]
    added = [f"{token}a {token} b{token}{token}\n {token} {token[:-1]} {token.swapcase()}" for token in added_tokens]
    return [*_AWKWARD, *short, *added]


def in_contexts(characters: Iterable[str], normalized: bool) -> list[str]:
    """Return texts that try each character in turn, the same number for each."""
    contexts = (_CLASS_CONTEXT, _COMBINING_CONTEXT) if normalized else (_CLASS_CONTEXT,)
    return [context.replace("#", character) for character in characters for context in contexts]
