"""Tells whether the first row of a CSV file names its columns."""

import re
from collections import Counter
from collections.abc import Sequence

from rowfeed._errors import DataError

TITLE_ADVICE = "If there are lines above the header, give their number as skip_rows (--skip-rows)."
# Years are a kind of their own, since they often name columns of other numbers.
_KINDS = re.compile(
    r"(?P<year>(19|20)\d\d)|(?P<number>[-+]?\d*[.,]?\d+(e[-+]?\d+)?)|(?P<bool>true|false)"
    r"|(?P<date>\d+[-/.]\d+[-/.]\d+([t ]\d\d?:.*)?)|(?P<url>\w+://\S+)|(?P<email>\S+@\S+\.\w+)"
    r"|(?P<file>\S+\.(jpe?g|png|wav|flac|mp3|mp4))|(?P<id>[0-9a-f-]{24,})",
    re.IGNORECASE,
)


def column_names(place: str, rows: Sequence[Sequence[str]], is_certain: bool) -> list[str]:
    """Return the names in the first of these rows. Unless it `is_certain` to be a header, refuse one like data."""
    names = [name.strip() for name in rows[0]]
    if not is_certain and (value := _value_among(names, rows[1:])):
        raise DataError(
            f"{place} looks like data, not a header: {value[:80]!r} is like the cells below it. If there is no header, "
            "give names (--names) or header=False (--no-header). If this is one, give header=True (--header)."
        )
    if not is_certain and not all(names) and _is_title(names, rows[1:]):
        raise DataError(f"{place} names only {sum(map(bool, names))} of {len(names)} columns. {TITLE_ADVICE}")
    names = [name or f"column_{number}" for number, name in enumerate(names)]
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(
                f"{place}: {count} columns are called {name!r}. Rename them, or give all names (--names) "
                "and skip the header with skip_rows (--skip-rows)."
            )
    return names


def _is_title(names: list[str], rows: Sequence[Sequence[str]]) -> bool:
    """Return whether a row with gaps has too few names, or stands above a row that is more like a header."""
    if sum(map(bool, names)) == 1 and len(names) > 2:
        return True
    filled = [row for row in rows if any(row)]
    if len(filled) < 2 or not names[0]:  # pandas leaves its index unnamed
        return False
    return all(filled[0]) and not any(map(_kind, filled[0])) and any(map(_kind, filled[1]))


def _value_among(names: list[str], rows: Sequence[Sequence[str]]) -> str | None:
    """Return a name that is of the same kind as most cells below it, or that is a common one of them."""
    numbers = [name for name in names if _kind(name) == "number"]
    counting = [str(number) for number in range(len(numbers) + 1)]
    # pandas numbers the columns that have no names.
    is_numbered = numbers == counting[:-1] and (len(numbers) > 2 or numbers == list(filter(None, names)))
    is_numbered |= numbers == counting[1:] and 2 < len(numbers) < len(names)
    body = [
        cells for row in rows if len(row) == len(names) and (cells := [cell.strip(" \ufeff") for cell in row]) != names
    ]
    for column, name in enumerate(names):
        below = [row[column] for row in body if row[column]]
        if (kind := _kind(name)) and not (is_numbered and kind == "number"):
            if 2 * sum(_kind(cell) == kind for cell in below) >= len(below):
                return name
        elif not kind and below.count(name) > len(below) // 20:
            return name
    return None


def _kind(cell: str) -> str | None:
    found = _KINDS.fullmatch(cell)
    return found.lastgroup if found else None
