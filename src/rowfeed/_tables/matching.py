"""Works out one column's type from the schemas of all files, or why there is none."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa

from rowfeed._errors import DataError
from rowfeed._parquet import types
from rowfeed._parquet.fallback import Allowance, ArrowReader
from rowfeed._parquet.index import Index
from rowfeed._parquet.labels import ALIGN_LABELS, LabelNames, first_difference
from rowfeed._parquet.schema import ColumnPath, FileSchema
from rowfeed._parquet.widening import widen


class Matcher:
    """Compares the files that have rows. A file with none says nothing about the data, unless all are like that."""

    def __init__(self, index: Index) -> None:
        self._index = index
        used = np.unique(index.schema[index.rows > 0]).tolist() or range(len(index.schemas))
        self.schemas = [index.schemas[number] for number in used]

    def holders(self, path: ColumnPath) -> list[FileSchema]:
        return [schema for schema in self.schemas if path in schema.nodes]

    def common_type(self, path: ColumnPath) -> tuple[pa.DataType, str | None]:
        """Return a type for the column, and the message of a conflict if that does not hold all files' values."""
        name, holders, first_file = ".".join(path), self.holders(path), self._index.first_file_with
        own = {schema: schema.nodes[path].type for schema in holders}
        kind, witness = own[holders[0]], holders[0]
        for schema in holders:
            if path in schema.repeated_names:
                return kind, f"{first_file(schema)} has two columns named {name!r}. Leave it out of columns=."
            if pa.struct([]) in types.types_in(own[schema]):
                return kind, f"Column {name!r} of {first_file(schema)} has a struct with no fields. Leave it out."
        if all(each == kind for each in own.values()):
            return kind, None
        # A writer that saw no value in a leaf only guessed its type, so that guess decides nothing.
        proven = {schema: _without_guesses(own[schema], iter(self._has_values(schema, path))) for schema in holders}
        kind = pa.null()
        for schema in holders:
            if not all(map(pa.types.is_null, types.leaf_types(proven[schema]))):
                if (wider := widen(kind, proven[schema])) is None:
                    return kind, (
                        f"Column {name!r} is {own[witness]} in {first_file(witness)}, but {own[schema]} in "
                        f"{first_file(schema)}. Rewrite one of them, or leave the column out of columns=."
                    )
                if wider != kind:
                    witness = schema
                kind = wider
        for schema in holders:
            options = (widen(kind, own[schema], mix_numbers=False), widen(kind, proven[schema]), kind)
            kind = next(option for option in options if option is not None)
        return kind, None

    def label_names(self, path: ColumnPath) -> tuple[LabelNames, str | None]:
        """Return the names of the labels in a column, and the message of a conflict if files disagree on them."""
        found: dict[ColumnPath, FileSchema] = {}  # the one with the most names
        for schema in self.schemas:
            for inner, names in schema.label_names.items():
                if inner[: len(path)] != path:
                    continue
                known, first_file = found.setdefault(inner, schema).label_names[inner], self._index.first_file_with
                if (number := first_difference(known, names)) is not None:
                    return {}, (
                        f"In column {'.'.join(inner)!r}, label {number} is {known[number]!r} in "
                        f"{first_file(found[inner])}, but {names[number]!r} in {first_file(schema)}. {ALIGN_LABELS}"
                    )
                if len(names) > len(known):
                    found[inner] = schema
        return {inner: schema.label_names[inner] for inner, schema in found.items()}, None

    def absence(self, path: ColumnPath) -> str | None:
        """Return a message if some file lacks the column. A field that a struct gained is null in older files."""
        for schema in self.schemas:
            if path not in schema.nodes and not self._has_room_for(schema, path):
                first_file = self._index.first_file_with
                return (
                    f"Column {'.'.join(path)!r} is in {first_file(self.holders(path)[0])}, but not in "
                    f"{first_file(schema)}. Leave it out of columns=, or give it fill= or mask= for its nulls."
                )
        return None

    def _has_room_for(self, schema: FileSchema, path: ColumnPath) -> bool:
        parent = next((path[:depth] for depth in range(len(path) - 1, 0, -1) if path[:depth] in schema.nodes), None)
        if parent is None:
            return False
        return pa.types.is_struct(schema.nodes[parent].type) or not any(self._has_values(schema, parent))

    def _has_values(self, schema: FileSchema, path: ColumnPath) -> list[bool]:
        """Return, for each leaf of a column, whether any file of this schema has a value that is not null in it."""
        index, node = self._index, schema.nodes[path]
        groups = np.flatnonzero((index.schema == index.schemas.index(schema)) & (index.rows > 0))
        if not len(groups):
            return [True] * len(node.leaves)
        chunks = index.chunks_of(groups.tolist())[:, node.leaves]
        is_required = np.array([not schema.leaves[leaf].max_level for leaf in node.leaves], bool)
        found = is_required | ((chunks["nulls"] >= 0) & (chunks["nulls"] < chunks["values"])).any(axis=0)
        # Without statistics, read until each leaf has shown a value, which is mostly at once.
        unknown, reader = chunks["nulls"] < 0, ArrowReader(index, Allowance(0))
        for group in groups[unknown.any(axis=1)].tolist():
            if not unknown[:, ~found].any():
                break
            try:
                with closing(reader.read(group, path, 0, int(index.rows[group]))) as arrays:
                    for array in arrays:
                        found |= [leaf.null_count < len(leaf) for leaf in types.leaf_arrays(array)]
                        if found.all():
                            break
            except DataError:
                found[:] = True  # whoever reads the column gets the error, at its place
        return list(found)


def with_wide_codes(kind: pa.DataType) -> pa.DataType:
    """Give dictionaries at any depth codes of at least 32 bits. Each row group has its own, and a batch joins them."""
    if pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32:
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    return types.with_fields(kind, lambda field: field.with_type(with_wide_codes(field.type)))


def _without_guesses(kind: pa.DataType, has_values: Iterator[bool]) -> pa.DataType:
    """Return the type with null in the place of each leaf that has no values."""
    if not pa.types.is_nested(kind):
        return kind if next(has_values) else pa.null()
    if pa.types.is_map(kind):
        # Arrow has no map whose keys are of the null type.
        leaves = [next(has_values) for _ in types.leaf_types(kind)]
        items = _without_guesses(kind.item_type, iter(leaves[len(types.leaf_types(kind.key_type)) :]))
        return pa.map_(kind.key_type, items) if any(leaves) else pa.null()

    def changed(field: pa.Field) -> pa.Field:
        inner = _without_guesses(field.type, has_values)
        return field if inner == field.type else pa.field(field.name, inner)

    return types.with_fields(kind, changed)
