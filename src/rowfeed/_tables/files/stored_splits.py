"""Refuses a path that takes in both training data and held-out data, as the names of its files and folders show."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from rowfeed._errors import DataError
from rowfeed._storage.files import StoredFile
from rowfeed._storage.listing import Listing

_WORDS = "train|training|test|testing|validation|valid|val|eval|evaluation|dev|h[oe]ld[-_]?out"
_SPLIT = re.compile(rf"(?<![a-z])((?:{_WORDS})(?:set|data)?)(?![a-z])", re.IGNORECASE)
_QUOTED_SPLIT = re.compile(rf"'({_WORDS})'", re.IGNORECASE)
_FLAG = re.compile(rf"is_?({_WORDS})=", re.IGNORECASE)

# For each split, its files' paths, as far as the name that shows it.
_Splits = dict[str, list[list[str]]]


def refuse_mixed_splits(
    listing: Listing, files: Iterable[StoredFile], filtered: Collection[str] = (), are_documents: bool = False
) -> None:
    """Raise a `DataError` if these files of a folder or pattern are of several splits, one of them for training.

    Args:
        listing: The folder or pattern. Whoever lists several paths means them all.
        files: Those of its files that would be read.
        filtered: The columns that a filter uses. With a partition key, the user has chosen among its values.
        are_documents: Their names may be titles, in which any word occurs now and then.
    """
    paths = [] if listing.named else [listing.names_below(file) for file in files]
    for key, splits in _ways_to_split(paths):
        if key in filtered or (are_documents and 2 * sum(map(len, splits.values())) < len(paths)):
            continue
        training = [split for split in splits if split.lower().startswith("train")]
        if 0 < len(training) < len(splits):
            patterns = {split: repr(listing.shown(*_pattern(split, splits[split]))) for split in splits}
            raise DataError(
                f"{listing.shown()} holds the splits {', '.join(map(repr, splits))}, so held-out rows would be read "
                f"with the training rows. For one split, give a path such as {patterns[training[0]]}"
                + (f", or a where= on {key!r}" if key and not are_documents else "")
                + f". To join them on purpose, give a list: [{', '.join(patterns.values())}]."
            )


def names_a_split(filter_text: str, columns: Iterable[str]) -> bool:
    """Return whether a filter chooses among splits by a column that the files hold."""
    return bool(_QUOTED_SPLIT.search(filter_text)) or any("split" in name.lower() for name in columns)


def _ways_to_split(paths: Sequence[list[str]]) -> Iterator[tuple[str, _Splits]]:
    """Yield the splits by each partition key, and then, with no key, by the first and the last other name with one."""
    by_key: dict[str, _Splits] = defaultdict(lambda: defaultdict(list))
    by_first: _Splits = defaultdict(list)
    by_last: _Splits = defaultdict(list)
    for names in paths:
        plain = []
        for depth, name in enumerate(names, 1):
            key, equals, value = name.rpartition("=")
            if not equals or depth == len(names):
                if found := _SPLIT.search(name):
                    plain.append((found[1], names[:depth]))
            elif found := _SPLIT.search(value):
                by_key[key][found[1]].append(names[:depth])
            elif flag := _FLAG.match(name):
                is_training = flag[1].lower().startswith("train") == (value.lower() in ("1", "true"))
                by_key[key]["train" if is_training else "held out"].append(names[:depth])
        if plain:
            by_first[plain[0][0]].append(plain[0][1])
            by_last[plain[-1][0]].append(plain[-1][1])
    yield from [*by_key.items(), ("", by_first), ("", by_last)]


def _pattern(split: str, paths: Sequence[list[str]]) -> list[str]:
    """Return the parts of a glob pattern for these paths, whose last names hold the split's."""
    lasts = sorted({names[-1] for names in paths})
    start = os.path.commonprefix(lasts)  # noqa: RUF071
    if len(lasts) == 1 and (start == split or "=" in start):
        last = glob.escape(start)
    elif split in start:
        end = start.index(split) + len(split)
        if start.startswith(("-", "_", "."), end):
            end += 1
        last = glob.escape(start[:end]) + "*"
    else:
        last = f"*{split}*"
    if len({len(names) for names in paths}) > 1:
        return ["**", last]
    levels = [set(level) for level in zip(*paths, strict=True)][:-1]
    return [*(glob.escape(level.pop()) if len(level) == 1 else "*" for level in levels), last]
