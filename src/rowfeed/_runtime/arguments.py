"""Checks of users' arguments, with errors that name the argument and what it takes."""

import difflib
import operator
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def whole_number(name: str, value: Any, minimum: int | None = None, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}.")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name}={number:,} is beyond the limit of {maximum:,}.")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, str) and value in (True, False):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}.")


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    listed = ", ".join(map(repr, choices))
    raise ValueError(f"{name} must be one of {listed}, not {value!r}.{suggestion(str(value), choices)}")


def local_folder(name: str, value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be the path of a folder, not {value!r}.")
    if not (text := os.fsdecode(value)) or "://" in text:
        raise ValueError(f"{name} must be the path of a folder on this machine, not {text.partition('?')[0]!r}.")
    return Path(text).expanduser().absolute()


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def byte_size(name: str, value: Any) -> int:
    """Bytes, from a number or from text such as "512MiB" or "2 GB"."""
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]*)\s*", value.lower())
        if not match or match[2] not in _UNITS:
            raise ValueError(f"{name} must be a number of bytes or a size such as '512MiB', not {value!r}.")
        value = int(float(match[1]) * _UNITS[match[2]])
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return whole_number(name, value, minimum=1)


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024 or unit == "GiB":
            break
        size /= 1024
    return f"{size:.4g} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
