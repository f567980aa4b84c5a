"""Features: the batches of training, for rows that come one request at a time."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from rowfeed._columns.categories import id_count
from rowfeed._columns.choose import Columns
from rowfeed._columns.fitted import Fitted
from rowfeed._columns.specs import Category, Stack, Tokens
from rowfeed._engine.recipe import Recipe
from rowfeed._errors import DataError, printable
from rowfeed._features import document
from rowfeed._features.batches import BatchMaker
from rowfeed._features.fitting import OPTIONS, fit, rewritten
from rowfeed._features.requests import column_of_dicts, column_of_table
from rowfeed._mix import AnyDataset, Mix, mixture_of
from rowfeed._storage.files import read_file
from rowfeed._storage.locate import locate
from rowfeed._tables.dataset import ParquetDataset, selection_of
from rowfeed._tables.groups import Groups
from rowfeed._tables.memory.frames import TableLike, tables_in
from rowfeed._tables.memory.reader import MemoryRows
from rowfeed._text.tokenizer import REFERENCE, open_tokenizer
from rowfeed._tokens.packed_rows import PackedRows


class Features(Fitted):
    """Features are column specs, fixed to a dataset's types. They turn any rows into the batch that a loader would.

    They hold their vocabularies, statistics and tokenizers, and need the dataset no more. Any number of threads may
    call them. They are also a value for `columns=`, and a mapping from each key to its spec.

    Args:
        source: The training rows: anything that a `Loader` takes, except a `TokenDataset`.
        columns: The keys of a batch, as for a `Loader`. Leave out the label, which a request does not have.
    """

    def __init__(self, source: AnyDataset | Mix, columns: Columns) -> None:
        columns = list(columns) if isinstance(columns, Iterator) else columns
        mixture = mixture_of(source)
        sources = [rows for rows in mixture.sources.values() if not isinstance(rows, PackedRows)]
        if len(sources) < len(mixture.sources):
            raise TypeError("A request has no packed rows, so Features take no TokenDataset. For text, use Tokens.")
        if len(sources) > 1:
            Recipe(mixture, columns, OPTIONS)  # refuses sources whose batches differ
        self._serve(fit(sources, columns))

    def __call__(self, rows: Sequence[Mapping[str, Any]] | TableLike | Mapping[str, Any]) -> Any:
        """Return the NumPy batch of a list of dicts, or of a table. bfloat16 comes rounded, as float32.

        Raises:
            DataError: A row lacks a column, or has a value that is not of the column's type.
        """
        if isinstance(rows, list | tuple):
            return self._maker.from_dicts(tuple(rows), partial(column_of_dicts, rows), _origin)
        if not tables_in(rows):
            raise TypeError(f"Features take a list of dicts or a table, not {rows!r:.80}. For one row, give [row].")
        table = MemoryRows(rows)
        return self._maker.from_arrays(partial(column_of_table, table), np.arange(table.count), _origin)

    @property
    def sizes(self) -> dict[str, Any]:
        """The number of ids of each key that is a `Category`, or a list of them. A `Stack` of categories has a list."""
        return {key: size for key, spec in self.items() if (size := _size(spec))}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file, whole or not at all. The path may be a URL."""
        text, (store, name) = document.to_text(self), locate(path)
        with store.write(name) as file:
            file.write(text.encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` has written. Nothing in the file is run, and no other file is read.

        Raises:
            DataError: The file is damaged, or comes from a newer rowfeed.
        """
        store, name = locate(path)
        if not (file := store.find(name)):
            raise FileNotFoundError(f"There is no file {printable(name)}.")
        return cls._from_text(read_file(file), str(file))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._from_text, (document.to_text(self), "The pickle")

    def __repr__(self) -> str:
        return "\n".join(["Features", *(printable(f"  {name}: {key}") for name, key in self._keys.items())])

    @classmethod
    def _from_text(cls, text: str | bytes, name: str) -> Self:
        features, fitted = cls.__new__(cls), document.from_text(text, name)
        try:
            features._serve(fitted)
        except (ValueError, TypeError, LookupError, AttributeError, DataError, pa.ArrowException) as error:
            raise document.damaged(name, error) from None
        return features

    def _serve(self, fitted: Fitted) -> None:
        """Resolve the specs against a table with no rows, which stands in for all requests."""
        super().__init__(dict(fitted), fitted.schema, fitted.findings, fitted.by)
        if not fitted.schema:
            raise ValueError("Features must read at least one column.")
        stand_in = ParquetDataset(pa.table({each.name: pa.nulls(0, each.type) for each in fitted.schema}))
        selection_of(stand_in).table.stands_in = True
        specs = {key: rewritten(spec, _for_requests) for key, spec in fitted.items()}
        recipe = Recipe(
            mixture_of(Groups(stand_in, fitted.by) if fitted.by else stand_in),
            Fitted(specs, fitted.schema, fitted.findings, fitted.by),
            OPTIONS,
        )
        self._maker, self._keys = BatchMaker(recipe, "numpy"), recipe.keys


def _for_requests(spec: Any) -> Any:
    if not isinstance(spec, Tokens):
        return spec
    tokenizer = open_tokenizer(spec.tokenizer, REFERENCE)
    tokenizer.reference.serve()
    return dataclasses.replace(spec, tokenizer=tokenizer)


def _origin(slot: int) -> tuple[int, int]:
    return 0, slot


def _size(spec: Any) -> Any:
    if isinstance(spec, Category):
        return id_count(spec)
    if isinstance(spec, Stack):
        sizes = list(map(_size, spec.names))
        return sizes if all(sizes) else None
    return _size(spec.name) if hasattr(spec, "name") else None
