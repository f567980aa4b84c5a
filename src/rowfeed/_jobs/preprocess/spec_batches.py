"""Makes the batch that a job's `fn` gets if `columns` has specs: the one that a loader would give."""

from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._arrays import Array
from rowfeed._columns.fitted import Fitted
from rowfeed._columns.resolve import BatchOptions
from rowfeed._engine.recipe import Recipe
from rowfeed._errors import JobError
from rowfeed._features import document
from rowfeed._features.batches import BatchMaker
from rowfeed._features.fitting import explicit_specs
from rowfeed._loader.outputs import TABLES
from rowfeed._mix import Mixture
from rowfeed._order import hashing
from rowfeed._parquet.widening import cast
from rowfeed._runtime.caching import cached_property
from rowfeed._tables.catalog import SourceColumn
from rowfeed._tables.key_runs import run_edges, stored_at
from rowfeed._tables.selection import Selection


class SpecBatches:
    def __init__(self, selection: Selection, columns: Any, batch_format: str, seed: int) -> None:
        catalog = selection.table.catalog
        options = BatchOptions(as_table=batch_format in TABLES, has_bfloat16=batch_format not in TABLES)
        self._recipe = Recipe(Mixture({0: selection}, None, int(selection.edges[-1]), ""), columns, options)
        self._format, self._index = batch_format, selection.table.index
        # Features are what a model is served, so they make no random choice.
        self._seed = None if isinstance(columns, Fitted) else hashing.key(hashing.ROWS, seed, 0)
        draft = self._recipe.draft
        # How many rows before and after its own a batch shows.
        self.before = max((reach.before for reach in draft.reaches), default=0)
        self.after = max((reach.after for reach in draft.reaches), default=0)
        read = [field.column.whole or field.column for field in draft.fields if field.column]
        read += [column for reach in draft.reaches for column in reach.within]
        # A table needs a column to have rows.
        self.names = list(dict.fromkeys(column.name for column in read or catalog.top_level[:1]))
        saved = [str(columns.schema), columns.findings] if isinstance(columns, Fitted) else []
        # What a rerun must match.
        self.settings = {key: document.digest([spec, *saved]) for key, spec in explicit_specs(catalog, columns).items()}

    def __call__(self, table: pa.Table, groups: Array, rows: Array, served: range) -> Any:
        """Return the batch of some rows of a table of `names`, given each row's row group and its number there."""

        def read(column: SourceColumn) -> pa.Array:
            return cast(table[column.name].combine_chunks(), column.type)

        positions = self._index.first_row[groups] + rows
        return self._maker.from_arrays(read, positions, lambda slot: (groups.item(slot), rows.item(slot)), served)

    def check_append(self, whole: Selection, appended: Selection) -> None:
        """Refuse an append whose rows have neighbours in other files, since each append reads only its own."""
        groups = np.flatnonzero(whole.group_rows)
        is_appended = np.isin(self._index.file[groups], self._index.file[appended.group_rows > 0])
        seams = whole.edges[groups[1:][is_appended[1:] != is_appended[:-1]]]
        for reach in self._recipe.draft.reaches:
            if (reach.before or reach.after) and len(cut := np.setdiff1d(seams, run_edges(whole, reach.within))):
                raise JobError(
                    f"An episode of Sliding goes on in {self._index.file_of(stored_at(whole, cut.item(0))[0])} from "
                    "the file before it, and an append has only one of the two, so rows would lack their neighbours. "
                    "Run the whole job again, with overwrite=True in place of append=True."
                )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_maker"}

    @cached_property
    def _maker(self) -> BatchMaker:
        return BatchMaker(self._recipe, self._format, self._seed)
