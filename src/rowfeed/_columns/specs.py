"""Column specs: how a user says what a batch holds. They check their arguments and nothing more."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from itertools import islice
from typing import Any

import numpy as np

from rowfeed._parquet.bfloat16 import BFLOAT16, name_of
from rowfeed._runtime.arguments import flag, one_of, whole_number
from rowfeed._tables.filters.split_keys import ByPosition
from rowfeed._tables.key_runs import key_names

Mask = bool | str
# One row of this many int64 takes 2 GiB.
MAX_ROW_VALUES = 1 << 28
MAX_BUCKETS = 1 << 62
MAX_OFFSETS, MAX_OFFSET = 1 << 18, 1 << 30


class Spec:
    """The base of all column specs."""

    def __repr__(self) -> str:
        shown = []
        for field in fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if value is not field.default and not (isinstance(value, str) and value == field.default):
                text = repr(name_of(value) if isinstance(value, np.dtype) else value)
                shown.append((f"{field.name}=" if field.kw_only else "") + (text if len(text) < 80 else "..."))
        return f"{type(self).__name__}({', '.join(shown)})"

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True, repr=False, eq=False)
class Column(Spec):
    """One column. A list becomes a dense `[rows, length]` array.

    Args:
        name: The column, or `"a.b"` for a field of a struct.
        dtype: The type to cast to: a name, or a NumPy, torch or JAX dtype.
        fill: The value for nulls.
        mask: Add `<key>_mask`, or a key of this name, which is true where a value is present.
        shape: The shape of one row's list.
    """

    name: str
    _: KW_ONLY
    dtype: Any = None
    fill: Any = None
    mask: Mask = False
    shape: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        _check_name("Column", self.name)
        self._set(dtype=_dtype(self.dtype), mask=_mask("mask", self.mask))
        if self.shape is not None:
            sizes = self.shape if isinstance(self.shape, Iterable) else [self.shape]
            shape = tuple(whole_number("Each size in shape", size, minimum=-1) for size in sizes)
            _at_most("The product of shape", math.prod([max(size, 1) for size in shape]), MAX_ROW_VALUES)
            self._set(shape=shape)


@dataclass(frozen=True, repr=False, eq=False)
class Stack(Spec):
    """Columns side by side, as a row-major `[rows, width]` matrix. A dense list adds its width.

    Args:
        names: A list of names or specs, or a glob pattern that is matched in schema order.
        exclude: Names or patterns to leave out.
        dtype: The matrix's type. The default is NumPy's common type for the columns.
        fill: The value for nulls, in columns with no `fill` of their own: a number, or a dict by name.
        mask: Add `<key>_mask`, or a key of this name, which is true where a value is present.
        mean: Subtracted after filling: a number, one for each value of a row, or a dict by name.
        std: What to divide by after that, in the same forms. Zero counts as one.
    """

    names: str | Sequence[Any]
    _: KW_ONLY
    exclude: str | Sequence[str] = ()
    dtype: Any = None
    fill: Any = None
    mask: Mask = False
    mean: Any = None
    std: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.names, str):
            if not isinstance(self.names, Iterable) or isinstance(self.names, set | frozenset):
                raise TypeError(f"Stack takes a list of names or a pattern such as 'x*', not {self.names!r}.")
            self._set(names=tuple(self.names))
            for member in self.names:
                if not isinstance(member, str | Column | Category | RowIndex):
                    raise TypeError(f"Stack takes names, Column, Category and RowIndex, not {member!r}.")
                if isinstance(member, Column) and member.mask:
                    raise ValueError(f"Give mask= to the Stack, not to {member!r} in it.")
        exclude = (self.exclude,) if isinstance(self.exclude, str) else tuple(self.exclude or ())
        for name in exclude:
            _check_name("exclude", name)
        self._set(exclude=exclude, dtype=_dtype(self.dtype), mask=_mask("mask", self.mask))


@dataclass(frozen=True, repr=False, eq=False)
class Padded(Spec):
    """A list column as `[rows, length]`, with a bool `<key>_mask` that is true at real values.

    Args:
        name: The column, or a `Category` of it, or a `Stack` of list columns. `"a.b"` may be a field of a list of
            structs. A `Stack` and lists of vectors add dimensions at the end.
        length: The width of every batch. Longer lists are cut to it. The default is the batch's longest.
        max_length: In place of `length`: pad to the batch's longest, but cut lists at this many values.
        multiple_of: In place of `length`: round each batch's width up to a multiple of this, but not past `max_length`.
        value: The padding, which also stands for null elements.
        dtype: The type to cast to.
        side: Where the padding goes: `"right"` or `"left"`.
        keep: Which values of a longer list stay: the `"first"` or the `"last"`.
        mask: A name for the mask's key, or False for no mask.
        row_mask: Add `<key>_row_mask`, or a key of this name, which is false for a null list.
    """

    name: "str | Category | Stack"
    _: KW_ONLY
    length: int | None = None
    max_length: int | None = None
    multiple_of: int | None = None
    value: Any = 0
    dtype: Any = None
    side: str = "right"
    keep: str = "first"
    mask: Mask = True
    row_mask: Mask = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, Category | Stack):
            _check_name("Padded", self.name)
        _check_padding(self)
        self._set(dtype=_dtype(self.dtype), mask=_mask("mask", self.mask), row_mask=_mask("row_mask", self.row_mask))


@dataclass(frozen=True, repr=False, eq=False)
class Ragged(Spec):
    """A list column as flat values under `<key>`, and `<key>_offsets` of rows + 1 int64.

    Args:
        name: The column, or a `Category` of it, or a `Stack` of list columns. `"a.b"` may be a field of a list of
            structs. A `Stack` and lists of vectors add dimensions at the end.
        dtype: The type to cast to.
        fill: The value for null elements.
        mask: Add `<key>_mask`, or a key of this name, which is false for a null element.
        row_mask: Add `<key>_row_mask`, or a key of this name, which is false for a null list.
    """

    name: "str | Category | Stack"
    _: KW_ONLY
    dtype: Any = None
    fill: Any = None
    mask: Mask = False
    row_mask: Mask = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, Category | Stack):
            _check_name("Ragged", self.name)
        self._set(dtype=_dtype(self.dtype), mask=_mask("mask", self.mask), row_mask=_mask("row_mask", self.row_mask))


@dataclass(frozen=True, repr=False, eq=False)
class Sliding(Spec):
    """A column's values in the rows near each one, as `[rows, len(offsets), ...]`, with a bool `<key>_mask`.

    The neighbours are the source's own rows, after `where` and `split`, in stored order. Past the end of an episode or
    of the source, the edge row repeats and the mask is false.

    Args:
        name: A column of numbers or vectors, or a `Stack`, `Column` or `Category`.
        offsets: The rows to show, counted from each row. `[-1, 0]` is the one before it, and itself.
        within: An episode is a run of rows with one value in this column, or in this list of columns. It is read when
            the loader is made. Without it, all rows are one episode.
        dtype: The type to cast to.
    """

    name: "str | Column | Category | Stack | RowIndex"
    offsets: Iterable[int]
    _: KW_ONLY
    within: str | Sequence[str] | None = None
    dtype: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, Column | Category | Stack | RowIndex):
            _check_name("Sliding", self.name)
        if not isinstance(self.offsets, Iterable) or isinstance(self.offsets, str | bytes | set | frozenset):
            raise TypeError(
                f"offsets must be a list or a range of integers, such as range(-7, 1), not {self.offsets!r}."
            )
        given = islice(self.offsets, MAX_OFFSETS + 1)
        offsets = tuple(whole_number("offset", each, -MAX_OFFSET, MAX_OFFSET) for each in given)
        if not 0 < len(offsets) <= MAX_OFFSETS:
            raise ValueError(f"Sliding takes from 1 to {MAX_OFFSETS:,} offsets.")
        self._set(offsets=offsets, dtype=_dtype(self.dtype))
        if not isinstance(self.within, str | None):
            self._set(within=key_names("within", self.within))


@dataclass(frozen=True, repr=False, eq=False)
class Category(Spec):
    """A column's values as int64 ids. It may stand for a name in `Stack`, `Padded`, `Ragged` and `Sliding`.

    Args:
        name: A column of strings, bytes, integers or bools, or of lists of them.
        vocabulary: The values, which get the ids 1, 2, ... in this order. 0 is null or unknown.
        buckets: Hash the values to the ids 1 to `buckets - 1`, the same on every machine. Beside
            a vocabulary, hash only unknown values, to this many ids that follow the vocabulary's.
        unknown: With `"error"`, a null or unknown value is a `DataError`, and ids start at 0.
    """

    name: str
    _: KW_ONLY
    vocabulary: Any = None
    buckets: int | None = None
    unknown: str = "zero"

    def __post_init__(self) -> None:
        _check_name("Category", self.name)
        one_of("unknown", self.unknown, ("zero", "error"))
        if self.vocabulary is None and self.buckets is None:
            raise ValueError(
                f"Category({self.name!r}) needs buckets=, or vocabulary=dataset.vocabulary({self.name!r})."
            )
        if isinstance(self.vocabulary, str | bytes | set | frozenset):
            raise TypeError("vocabulary must be a list, since its order gives the ids.")
        if self.buckets is not None:
            reserves_zero = self.vocabulary is None and self.unknown == "zero"
            buckets = whole_number("buckets", self.buckets, minimum=2 if reserves_zero else 1)
            self._set(buckets=_at_most("buckets", buckets, MAX_BUCKETS))


@dataclass(frozen=True, repr=False, eq=False)
class Tokens(Spec):
    """A text column, tokenized while loading, as int64 in the form of `Padded` or `Ragged`.

    Args:
        name: A column of strings. A null is an empty text.
        tokenizer: A Hub name, a folder, a `tokenizer.json`, or an object of `tokenizers` or `transformers`.
        length: The width of every batch. Longer rows are cut to it, and may lose their special tokens.
            The default is the batch's longest.
        max_length: In place of `length`: pad to the batch's longest, but cut rows at this many ids. As in
            Hugging Face's truncation, only the text is cut, so the special tokens and the end token stay.
        multiple_of: In place of `length`: round each batch's width up to a multiple of this, but not past `max_length`.
        ragged: Give flat ids and `<key>_offsets`, with no padding.
        mask: A name for the mask's key, or False for no mask. Padded rows have one by default.
        eos: End each text with the tokenizer's end token.
        special_tokens: Add the tokens that the tokenizer puts around a text, such as `[CLS]` and `[SEP]`.
            Give False for text that has its own.
        value: The padding.
        side: Where the padding goes: `"right"` or `"left"`.
        keep: Which ids of a longer row stay: the `"first"` or the `"last"`.
    """

    name: str
    tokenizer: Any
    _: KW_ONLY
    length: int | None = None
    max_length: int | None = None
    multiple_of: int | None = None
    ragged: bool = False
    mask: Mask | None = None
    eos: bool = False
    special_tokens: bool = True
    value: int = 0
    side: str = "right"
    keep: str = "first"

    def __post_init__(self) -> None:
        _check_name("Tokens", self.name)
        _check_padding(self)
        _mask("mask", self.mask)
        self._set(**{name: flag(name, getattr(self, name)) for name in ("ragged", "eos", "special_tokens")})
        if self.ragged and self.multiple_of:
            raise ValueError("Tokens with ragged=True has no padding, so it takes no multiple_of=.")


@dataclass(frozen=True, repr=False, eq=False)
class RowIndex(Spec, ByPosition):
    """Each row's int64 position in the files, before any filter. It is -1 for rows of padding."""


@dataclass(frozen=True, repr=False, eq=False)
class SourceIndex(Spec):
    """Each row's source, as its int64 position in the `Mix`. It is 0 without a mix, and -1 for rows of padding."""


def mask_key(key: str, mask: Mask) -> str:
    return mask if isinstance(mask, str) else f"{key}_mask"


def _check_name(where: str, name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{where} takes the name of a column, not {name!r}.")


def _check_padding(spec: Padded | Tokens) -> None:
    for name in ("length", "max_length", "multiple_of"):
        if (size := getattr(spec, name)) is not None:
            spec._set(**{name: _at_most(name, whole_number(name, size, minimum=1), MAX_ROW_VALUES)})
    if spec.length and (spec.max_length or spec.multiple_of):
        raise ValueError(
            "length= gives every batch one width, while with max_length= and multiple_of= the width follows the "
            "batch's longest row. Give either length=, or those."
        )
    one_of("side", spec.side, ("right", "left"))
    one_of("keep", spec.keep, ("first", "last"))


def _at_most(name: str, number: int, limit: int) -> int:
    if number > limit:
        raise ValueError(f"{name} must be at most {limit:,}, not {number:,}.")
    return number


def _mask(name: str, value: Any) -> Mask:
    if isinstance(value, bool | str) or value is None:
        return value or False
    raise TypeError(f"{name} must be True, False or the name of a key, not {value!r}.")


def _dtype(value: Any) -> np.dtype[Any] | None:
    if value is None:
        return None
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    try:
        dtype: np.dtype[Any] = BFLOAT16 if isinstance(value, str) and value == "bfloat16" else np.dtype(value)
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if name_of(dtype) == "bfloat16":  # JAX's has that name too
        return BFLOAT16
    if dtype.kind not in "biuf" or dtype.itemsize > 8 or not dtype.isnative:
        raise ValueError(
            f"dtype must be bool, an integer type, bfloat16, float16, float32 or float64, not {value!r}. "
            "For another type, cast in a transform."
        )
    return dtype
