"""Finds out whether float32 has changed any of a dataset's values, and says which."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rowfeed._columns.specs import Column
from rowfeed._errors import DataError, RowfeedWarning, warn
from rowfeed._loader.loader import Loader
from rowfeed._parquet.bounds import read_bounds
from rowfeed._parquet.types import Dtype
from rowfeed._tables.dataset import ParquetDataset, selection_of

# float32 holds every integer below this, and only some from here on.
_EXACT_INTEGERS = 1 << 24
_MEMORY = 12 << 20
_CHECKED_ROWS = 2048
# The statistics of a smaller row group take longer to read than its values take to check.
_WORTH_STATISTICS_ROWS = 20_000


def may_have_large_integers(dataset: ParquetDataset, columns: Mapping[str, Dtype]) -> bool:
    """False if the types or the footers rule them out, which saves a pass over the matrix."""
    table = selection_of(dataset).table
    wide = [table.catalog.find(name) for name, kind in columns.items() if kind.kind != "f" and kind.itemsize > 2]
    if not wide:
        return False
    if not table.index.is_local or table.rows < _WORTH_STATISTICS_ROWS * len(table.index.rows):
        return True
    kinds = {column.path: column.type for column in wide if column.by_file is None}
    for file in range(len(table.index.files)):
        bounds = read_bounds(table.index, file, kinds)
        ends = (end for groups in bounds.values() for pair in groups for end in pair)
        if len(bounds) < len(wide) or any(end is None or abs(end) >= _EXACT_INTEGERS for end in ends):
            return True
    return False


def large_columns(array: Any) -> Any:
    """Say for each column whether it has a value so large that float32 may have rounded an integer."""
    large = np.zeros(array.shape[1:], bool)
    if array.dtype == np.float32 and array.size:
        # Pieces that stay in the cache, and the slow look at columns only where it is needed.
        for piece in np.array_split(array, min(len(array), 1 + (array.nbytes >> 20))):
            if (
                np.fmax.reduce(piece, axis=None) >= _EXACT_INTEGERS
                or np.fmin.reduce(piece, axis=None) <= -_EXACT_INTEGERS
            ):
                large |= (np.abs(piece) >= _EXACT_INTEGERS).any(axis=0)
    return large


def report_rounding(
    dataset: ParquetDataset, columns: Mapping[str, Dtype], large: Any, advice: str, *, is_accepted: bool
) -> None:
    """Warn if float32 has changed a value. For an integer, such as an id or a time, raise unless that `is_accepted`."""
    # Where lists widen the matrix, any column may be the large one.
    suspects = large.reshape(-1) if large.size == len(columns) else [large.any()] * len(columns)
    integers = [name for name, suspect in zip(columns, suspects, strict=True) if suspect and columns[name].kind != "f"]
    doubles = [name for name, kind in columns.items() if kind == np.float64]
    if rounded := _first_rounded(dataset, integers) | _first_rounded(dataset, doubles):
        name, value = next(iter(rounded.items()))
        others = "".join(f", {other!r}" for other in list(rounded)[1:8])
        if len(rounded) > 8:
            others += ", ..."
        with np.errstate(over="ignore"):
            example = f"{value} in {name!r} became {np.float32(value).item()}"
        message = f"float32 loses precision in column(s) {name!r}{others}: for example, {example}. {advice}"
        if name in integers and not is_accepted:
            raise DataError(f"{message} To accept the rounding, give dtype=torch.float32.")
        warn(message)


def _first_rounded(dataset: ParquetDataset, names: Sequence[str]) -> dict[str, Any]:
    """Read these columns again, up to a batch that float32 changes. Returns a changed value of each there."""
    if not names:
        return {}
    specs = {name: Column(name, fill=0) for name in names}
    loader = Loader(dataset, _CHECKED_ROWS, columns=specs, output="numpy", memory=_MEMORY, world_size=1, threads=0)
    with warnings.catch_warnings(), loader, np.errstate(all="ignore"):
        # The Loader's advice is about arguments that the caller did not choose.
        warnings.simplefilter("ignore", RowfeedWarning)
        for batch in loader:
            changed = {
                name: values[(values.astype(np.float32).astype(values.dtype) != values) & ~np.isnan(values)]
                for name, values in batch.items()
            }
            if examples := {name: values[0].item() for name, values in changed.items() if len(values)}:
                return examples
    return {}
