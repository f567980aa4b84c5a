"""The first version of the fingerprints of users' code. Only records that hold them are compared by it.

It follows less than `walk.py` does. Its results must never change.
"""

import argparse
import dataclasses
import enum
import functools
import hashlib
import itertools
import os
import sys
import types
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._jobs.fingerprints import spread

_MOST_VALUES = 20_000
_MOST_DEPTH = 8


def first_fingerprints(roots: Mapping[str, Any]) -> dict[str, str]:
    if "dataset" in roots:
        return _dataset_fingerprints(roots["dataset"])
    return {name: _fingerprint(value) for name, value in roots.items()}


def _fingerprint(value: Any) -> str:
    digest = hashlib.sha256()
    _FirstWalk(digest).add(value, _MOST_VALUES, 0)
    return digest.hexdigest()[:16]


def _dataset_fingerprints(dataset: Any) -> dict[str, str]:
    """Return a fingerprint for each part of a map-style dataset."""
    attributes = _public_attributes(dataset)
    if _is_data(dataset) or not attributes:
        return {"the dataset": _fingerprint(dataset)}
    return {"the dataset's code": _fingerprint(_methods(dataset))} | {
        f"dataset.{name}": _fingerprint(value) for name, value in attributes.items()
    }


class _FirstWalk:
    def __init__(self, digest: Any) -> None:
        self._digest = digest
        self._open: set[int] = set()

    def add(self, value: Any, budget: int, depth: int) -> None:
        if value is None or isinstance(value, bool | int | float | complex | str | range | enum.Enum | np.generic):
            self._digest.update(f"{value!r},".encode(errors="backslashreplace"))
        elif isinstance(value, bytes | bytearray):
            self._add_array(np.frombuffer(value, np.uint8), budget)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._add_array(value, budget)
        elif depth < _MOST_DEPTH and id(value) not in self._open:
            self._open.add(id(value))
            parts = _parts(value, budget)
            self._digest.update(b"(")
            for part in parts:
                self.add(part, max(budget // len(parts), 16), depth + 1)
            self._digest.update(b")")
            self._open.remove(id(value))

    def _add_array(self, array: Any, budget: int) -> None:
        self._digest.update(f"{array.dtype}{array.shape}".encode())
        most = 512 * budget
        if array.size > most:
            # In runs, so that an array that is mapped from a file is not all read.
            runs = [array.flat[start : start + 512 * 16] for start in spread(array.size, budget // 16)]
            array = np.concatenate(runs)
        self._digest.update(array.tobytes())


def _parts(value: Any, budget: int) -> list[Any]:
    """Return what stands for a value that is not a plain one."""
    torch, pandas = sys.modules.get("torch"), sys.modules.get("pandas")
    if isinstance(value, list | tuple | np.ndarray):
        values = value.ravel() if isinstance(value, np.ndarray) else value
        return [len(values), *(values[place] for place in spread(len(values), budget))]
    if isinstance(value, dict):
        return [len(value), *itertools.islice(value.items(), 0, None, len(value) // budget + 1)]
    if isinstance(value, set | frozenset):
        return [len(value), sorted(repr(each) for each in value if isinstance(each, str | int | float))]
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, *value.co_consts]
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType | np.ufunc):
        return [value.__name__]
    if isinstance(value, pa.Array | pa.ChunkedArray | pa.Table):
        return [len(value), value.take(pa.array(spread(len(value), budget // 16), pa.int64())).to_pylist()]
    if torch and isinstance(value, torch.Tensor):
        with suppress(TypeError, RuntimeError):  # sparse, or with no data
            return [(value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)]
    if torch and isinstance(value, torch.nn.Module):
        return [type(value), dict(value.state_dict()), _public_attributes(value), *value.children()]
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        return [value.shape, value.iloc[spread(len(value), budget // 16)].to_numpy()]
    # Loggers, connections and the like hold state that differs from run to run.
    holds_settings = dataclasses.is_dataclass(value) or isinstance(value, argparse.Namespace | types.SimpleNamespace)
    if holds_settings or callable(value) or hasattr(type(value), "__getitem__"):
        return [type(value), _methods(value), _public_attributes(value), getattr(value, "__wrapped__", None)]
    return [type(value)]


def _function_parts(function: types.FunctionType) -> list[Any]:
    """Return its code, and the values and helpers that it takes from its own file."""
    closed = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            closed.append(cell.cell_contents)
    names = [name for name in sorted(set(_names(function.__code__))) if not name.startswith("_")]
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    own = [each for each in used if not isinstance(each, types.FunctionType) or each.__module__ == function.__module__]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *closed, *own]


def _names(code: types.CodeType) -> Iterable[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _methods(value: Any) -> list[Any]:
    methods = [getattr(type(value), name, None) for name in ("__getitem__", "__getitems__", "__call__")]
    return [type(value), *(method.__code__ for method in methods if isinstance(method, types.FunctionType))]


def _public_attributes(value: Any) -> Mapping[str, Any]:
    # Private ones are mostly caches. Hugging Face datasets keep a digest of their content in `_fingerprint`.
    found = getattr(value, "__dict__", {})
    return {name: found[name] for name in sorted(found) if not name.startswith("_") or name == "_fingerprint"}


def _is_data(value: Any) -> bool:
    return isinstance(value, list | tuple | dict | np.ndarray)
