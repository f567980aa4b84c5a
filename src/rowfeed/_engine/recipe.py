"""A loader's recipe: its sources with their shares, and the keys that all of them must give alike."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rowfeed._columns.arrow_keys import ArrowKey
from rowfeed._columns.choose import Columns, stack_in, stack_members
from rowfeed._columns.fitted import Fitted
from rowfeed._columns.keys import Key
from rowfeed._columns.resolve import BatchOptions
from rowfeed._columns.specs import SourceIndex
from rowfeed._core import RowsOf
from rowfeed._engine.source import Source
from rowfeed._engine.table_source import TableSource
from rowfeed._engine.token_source import TokenSource
from rowfeed._mix import Mixture, SourceName, SourceRows
from rowfeed._parquet.labels import refuse_other_labels
from rowfeed._tables.groups import GroupedRows
from rowfeed._tokens.packed_rows import PackedRows


class Recipe:
    """A plain dataset is a recipe of one source.

    `earlier` has, by their numbers, the rows that some sources had before they gained files.
    """

    def __init__(
        self, mixture: Mixture, columns: Columns, options: BatchOptions, earlier: Mapping[int, SourceRows] | None = None
    ) -> None:
        columns = list(columns) if isinstance(columns, Iterator) else columns
        self._arguments = mixture, columns, options, earlier
        self.mixture, self.identity, self.columns = mixture, mixture.identity, columns
        named = _open_all(mixture, columns, options)
        _check_keys(named)
        _check_groups(named)
        _check_stacks(named, columns)
        _check_labels(named, columns)
        if len({_buffers_of(source) for source in named.values()}) > 1:
            options = replace(options, general=True)
            named = _open_all(mixture, columns, options)
        self.sources = list(named.values())
        self.earlier = {number: open_source(rows, columns, options) for number, rows in (earlier or {}).items()}
        drafts = [source.program.draft for source in self.sources]
        # All sources gather into the buffers of the first.
        self.draft = drafts[0]
        numbers = {buffer.name: number for number, buffer in enumerate(self.draft.buffers)}
        self.buffer_numbers = [[numbers[buffer.name] for buffer in draft.buffers] for draft in drafts]
        self.keys = {name: _for_all([draft.keys[name] for draft in drafts]) for name in self.draft.keys}
        # Each source has windows of its own, all of the same number of rows.
        sizes = [source.nominal_size for source in self.sources]
        self.nominal_size = sum(row_bytes for row_bytes, _ in sizes), sum(columns for _, columns in sizes)
        self.window_row_bytes = sum(source.window_row_bytes for source in self.sources)

    def source(self, number: int, is_earlier: bool) -> Source:
        return self.earlier[number] if is_earlier else self.sources[number]

    def with_earlier(self, earlier: Mapping[int, SourceRows]) -> "Recipe":
        return Recipe(*self._arguments[:3], earlier) if earlier or self.earlier else self

    def __reduce__(self) -> tuple[Any, ...]:
        # The core's objects cannot be pickled.
        return Recipe, self._arguments


def open_source(rows: SourceRows, columns: Columns, options: BatchOptions) -> Source:
    if isinstance(columns, Fitted) and columns.by and not isinstance(rows, GroupedRows):
        raise ValueError(
            "These features were made for Groups, so single rows would give other batches than in training. "
            f"Give them to a Loader of Groups(source, by={list(columns.by)!r}), or call them on whole groups."
        )
    return TokenSource(rows, columns, options) if isinstance(rows, PackedRows) else TableSource(rows, columns, options)


def _open_all(mixture: Mixture, columns: Columns, options: BatchOptions) -> dict[SourceName, Source]:
    sources = {}
    for label, rows in mixture.sources.items():
        with mixture.naming(label):
            sources[label] = open_source(rows, columns, options)
    return sources


def _buffers_of(source: Source) -> frozenset[tuple[Any, ...]]:
    buffers = source.program.draft.buffers
    return frozenset((each.name, each.dtype, each.width, each.layout) for each in buffers)


def _check_keys(sources: Mapping[SourceName, Source]) -> None:
    (first, model), *others = [(label, source.program.draft.keys) for label, source in sources.items()]
    for label, keys in others:
        for name in {**model, **keys}:
            forms = [str(each.get(name, "missing")) for each in (model, keys)]
            if forms[0] != forms[1]:
                raise ValueError(
                    f"The sources of a Mix must give the same batches, but batch[{name!r}] is {forms[0]} in source "
                    f"{first!r} and {forms[1]} in source {label!r}. Give columns= with only the columns that all "
                    "have, and with specs that settle dtype=, mask= and length."
                )


def _check_groups(sources: Mapping[SourceName, Source]) -> None:
    """A group's rows and a list column may give the same keys, but from buffers that sources cannot share."""
    drafts = {label: source.program.draft for label, source in sources.items()}
    kinds = {any(each.rows_of == RowsOf.RANGES for each in draft.buffers): label for label, draft in drafts.items()}
    if len(kinds) > 1:
        raise ValueError(
            f"Source {kinds[True]!r} of the Mix is Groups, but source {kinds[False]!r} is not. Store both with a row "
            "for each item and give Groups of both, or store both as lists."
        )


def _check_stacks(sources: Mapping[SourceName, Source], columns: Columns) -> None:
    """A pattern may match as many columns in two sources, but other ones or in another order."""
    catalogs = {label: each.selection.table.catalog for label, each in sources.items() if isinstance(each, TableSource)}
    if len(catalogs) < 2 or not isinstance(columns, Mapping):
        return
    for name, spec in columns.items():
        if stack := stack_in(spec):
            matched = {
                tuple(getattr(member, "name", "") for member in stack_members(catalog, stack)): label
                for label, catalog in catalogs.items()
            }
            if len(matched) > 1:
                found = " and ".join(f"{list(names)} in source {label!r}" for names, label in matched.items())
                raise ValueError(f"In the Mix, batch[{name!r}] would stack {found}. Give Stack a list of names.")


def _check_labels(sources: Mapping[SourceName, Source], columns: Columns) -> None:
    tables = {name: source for name, source in sources.items() if isinstance(source, TableSource)}
    labels = ((name, column.label_names) for name, source in tables.items() for column in source.columns)
    specs = columns.values() if isinstance(columns, Mapping) else ()
    refuse_other_labels(labels, are_told_apart=any(isinstance(spec, SourceIndex) for spec in specs))


def _for_all(keys: list[Key]) -> Key:
    if isinstance(keys[0], ArrowKey):
        return replace(keys[0], may_have_nulls=any(getattr(key, "may_have_nulls", False) for key in keys))
    return keys[0]
