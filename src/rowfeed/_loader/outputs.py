"""Turns gathered arrays into batches of the kind that `output` names."""

import importlib
import operator
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._columns.arrow_keys import ArrowKey, rows_as_array
from rowfeed._columns.keys import Dense, Key, ObjectKey, Varying
from rowfeed._columns.resolve import BatchOptions
from rowfeed._parquet.bfloat16 import BFLOAT16, as_float32
from rowfeed._runtime.arguments import one_of

OUTPUTS = ("torch", "numpy", "jax", "arrow", "pandas")
TABLES = ("arrow", "pandas")

# From each key's value in one batch to that batch.
Converter = Callable[[Sequence[Any]], Any]


def framework(name: str, wanted_for: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        advice = " Or give output='numpy'." if wanted_for.startswith("output") else ""
        raise ImportError(f"{wanted_for} needs {name}, which is not installed: pip install {name}.{advice}") from None


def batch_options(nulls: str, output: str, pads: bool) -> BatchOptions:
    return BatchOptions(
        mask_nulls=one_of("nulls", nulls, ("error", "mask")) == "mask",
        valid_key=pads,
        as_table=output in TABLES,
        has_bfloat16=output in ("torch", "jax"),
        only_32_bits=output == "jax" and not framework("jax", "output='jax'").config.jax_enable_x64,
    )


def converter(output: str, keys: Mapping[str, Key], wraps: bool = True) -> Converter:
    """Unless it `wraps`, arrays stay NumPy's where they can, for a later step to give them to the framework."""
    names = list(keys)
    if output in TABLES:
        make = _arrow_table if output == "arrow" else _frame_maker(keys)
        return lambda values: make(dict(zip(names, values, strict=True)))
    wrap: Callable[[Any], Any] = np.asarray
    if wraps and output != "numpy":
        module = framework(output, f"output={output!r}")
        wrap = module.from_numpy if output == "torch" else module.device_put
    call: Any = operator.call

    def wrapper(key: Key) -> Callable[[Any], Any]:
        if isinstance(key, Dense | Varying) and key.dtype == BFLOAT16:
            return _bfloat16_wrapper(output, wrap)
        if isinstance(key, ArrowKey):
            return _python_list
        return call if isinstance(key, ObjectKey) else wrap

    wrappers = list(map(wrapper, keys.values()))
    # This runs for every batch, where even zip's keyword shows.
    return lambda values: dict(zip(names, map(call, wrappers, values)))  # noqa: B905


def is_quick(output: str, keys: Mapping[str, Key]) -> bool:
    """Whether converting a batch only wraps its arrays, and makes Python objects in one native call for each key."""
    return output in ("torch", "numpy") and not any(isinstance(key, ArrowKey) for key in keys.values())


def _bfloat16_wrapper(output: str, wrap: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if output == "numpy":
        return as_float32
    module = framework(output, f"output={output!r}")
    if output == "torch":
        return lambda bits: module.from_numpy(bits.view(np.int16)).view(module.bfloat16)
    return lambda bits: wrap(bits.view(module.numpy.bfloat16))


def _python_list(array: pa.Array) -> list[Any]:
    result: list[Any] = array.to_pylist()
    return result


def _arrow_table(batch: Mapping[str, Any]) -> pa.Table:
    return pa.table(
        {name: rows_as_array(each) if isinstance(each, np.ndarray) else each for name, each in batch.items()}
    )


def _frame_maker(keys: Mapping[str, Key]) -> Callable[[Mapping[str, Any]], Any]:
    pandas = framework("pandas", "output='pandas'")
    # PyArrow would make floats of integers in just those batches that have a null, and round them.
    nullable = {pa.bool_(): pandas.BooleanDtype()} | {
        getattr(pa, f"{sign.lower()}int{bits}")(): getattr(pandas, f"{sign}Int{bits}Dtype")()
        for sign in ("", "U")
        for bits in (8, 16, 32, 64)
    }
    with_nulls = [name for name, key in keys.items() if isinstance(key, ArrowKey) and key.may_have_nulls]

    def make(batch: Mapping[str, Any]) -> Any:
        table = _arrow_table(batch)
        frame = table.to_pandas(use_threads=False, integer_object_nulls=True)
        for name in with_nulls:
            if table[name].type in nullable:
                frame[name] = nullable[table[name].type].__from_arrow__(table[name])
        return frame

    return make
