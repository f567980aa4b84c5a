"""The names that Hugging Face gives to a column's class labels. The column itself holds only their numbers."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from rowfeed._errors import DataError

LabelNames = dict[tuple[str, ...], tuple[str, ...]]

ALIGN_LABELS = (
    "Give them one numbering, as with Hugging Face's align_labels_with_mapping, or leave the column out of columns=."
)


def label_names(schema: pa.Schema) -> LabelNames:
    """Return the names of each `ClassLabel`, by the path of its column or struct field."""
    try:
        return dict(_found_in(json.loads(schema.metadata[b"huggingface"])["info"]["features"], ()))
    except (ValueError, TypeError, KeyError, RecursionError):
        return {}


def first_difference(names: Sequence[str], others: Sequence[str]) -> int | None:
    """Return the first number that two lists name differently. A list may have gained names at its end."""
    return next((number for number, pair in enumerate(zip(names, others, strict=False)) if pair[0] != pair[1]), None)


def refuse_other_labels(sources: Iterable[tuple[str | int, LabelNames]], are_told_apart: bool) -> None:
    """Refuse sources of a mix that name a label differently, but for other tasks that a batch tells apart."""
    known: dict[tuple[str, ...], dict[tuple[str, ...], str | int]] = {}
    for source, labels in sources:
        for path, names in labels.items():
            for others, other_source in known.setdefault(path, {}).items():
                number, is_other_task = first_difference(others, names), set(names).isdisjoint(others)
                if number is not None and not (are_told_apart and is_other_task):
                    tasks = " If they are different tasks, add SourceIndex() to it." if is_other_task else ""
                    raise DataError(
                        f"In column {'.'.join(path)!r}, label {number} is {others[number]!r} in source "
                        f"{other_source!r} of the Mix, but {names[number]!r} in source {source!r}. "
                        f"{ALIGN_LABELS}{tasks}"
                    )
            known[path][names] = source


def _found_in(feature: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    if isinstance(feature, list):
        for element in feature:
            yield from _found_in(element, path)
    elif not isinstance(feature, dict):
        return
    elif feature.get("_type") == "ClassLabel":
        yield path, tuple(map(str, feature.get("names") or ()))
    elif isinstance(feature.get("_type"), str):
        yield from _found_in(feature.get("feature"), path)
    else:
        for name, field in feature.items():
            yield from _found_in(field, (*path, name))
