"""NumPy has no bfloat16, so buffers hold its bits under a type that allows no arithmetic, until `output` wraps them."""

from typing import Any

import numpy as np

from rowfeed._arrays import Array
from rowfeed._parquet.types import Dtype

BFLOAT16: Dtype = np.dtype([("bfloat16", np.uint16)])


def name_of(dtype: Dtype) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def computed_as(dtype: Dtype) -> Dtype:
    """Return the type that holds the values before they are rounded. torch and JAX also go through float32."""
    return np.dtype(np.float32) if dtype == BFLOAT16 else dtype


def array_of(values: Any, dtype: Dtype) -> Array:
    """Cast values to any type of a batch. Ties go to the even neighbour, as in the core."""
    computed = np.atleast_1d(values).astype(computed_as(dtype))
    if dtype != BFLOAT16:
        return computed
    bits = computed.view(np.uint32)
    rounded = np.where(np.isnan(computed), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return rounded.astype(np.uint16).view(BFLOAT16)


def as_float32(values: Array) -> Array:
    return (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
