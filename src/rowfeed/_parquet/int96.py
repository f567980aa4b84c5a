"""Checks PyArrow's reading of INT96 times, which are a day and the nanoseconds since its start.

PyArrow gets two things wrong in silence. In nanoseconds, it wraps times outside 1677 to 2262. In
any other unit, it takes the nanoseconds as unsigned, although its own older versions wrote negative
ones before 1970. The two readings differ in just these cases, so a column is read both ways.
"""

import numpy as np
import pyarrow as pa

from rowfeed._errors import DataError
from rowfeed._parquet import types

_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}
UNITS = tuple(_NANOSECONDS)
_WRAP = 1 << 64


def units_to_read(unit: str, writer: str) -> list[str]:
    """Return the wanted unit, and after it the one to compare with, if any."""
    if unit == "ns":
        return ["ns", "ms"]
    return [unit, "ns"] if _is_arrow(writer) else [unit]


def reconcile(wanted: pa.Array, other: pa.Array, writer: str) -> None:
    """Correct the times in a column that has just been read, or raise a `DataError` if they do not fit its unit."""
    for pair in zip(types.leaf_arrays(wanted), types.leaf_arrays(other), strict=True):
        if pair[0].type == pair[1].type or pair[0].null_count == len(pair[0]):
            continue
        is_fine = pair[0].type.unit == "ns"
        fine, coarse = (_integers(array) for array in (pair if is_fine else pair[::-1]))
        scale = _NANOSECONDS[pair[is_fine].type.unit]
        gap = np.where(pair[0].is_valid().to_numpy(zero_copy_only=False), coarse - fine // scale, 0)
        # Arrow can only have written a time beyond 2262 from whole microseconds, which the wrap shifts.
        was_negative = (np.abs(gap - _WRAP // scale) <= 1) & (fine < 0) & (fine % 1000 != -_WRAP % 1000)
        was_negative &= _is_arrow(writer)
        if not is_fine:
            coarse[was_negative] = fine[was_negative] // scale
        elif len(wrapped := coarse[(np.abs(gap) > 1) & ~was_negative]):
            raise DataError(
                f"it holds a time on {np.datetime64(int(wrapped[0]) // 86_400_000, 'D')}, but INT96 times are read as "
                "nanoseconds, which reach only from 1677 to 2262. Open the files with "
                "ParquetDataset(..., int96_unit='us')."
            )


def _is_arrow(writer: str) -> bool:
    return writer.startswith("parquet-cpp")


def _integers(times: pa.Array) -> np.ndarray:
    """Return a view of the array's own memory."""
    return np.frombuffer(times.buffers()[1], np.int64, len(times), 8 * times.offset)
