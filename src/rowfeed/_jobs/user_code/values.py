"""Digests values by what they hold, so that equal ones get one digest in every process and on every machine.

Hashing a pickle would not do that: its bytes depend on the order of sets and on which objects are shared.
So this walks the pickle protocol itself, which lets it see into any object that could be sent to a worker.
"""

import copyreg
import enum
import functools
import hashlib
import inspect
import mmap
import sys
import types
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._jobs.fingerprints import spread
from rowfeed._jobs.user_code.functions import short_digest
from rowfeed._jobs.user_code.held import Held, Label
from rowfeed._jobs.user_code.ownership import is_own_class, is_own_module, kind_of, package_of
from rowfeed._jobs.user_code.stand_ins import Opaque, stand_in_for
from rowfeed._runtime.caching import cached_property

_SCALARS = frozenset({type(None), bool, int, float, complex, str, Label, bytes, range, type(...)})
# In version 2 of the fingerprints, a part took at most this much work, and the rest of it was only sampled.
_BUDGET = 1 << 20
_SCALARS_PER_UNIT, _BYTES_PER_UNIT = 16, 2048
_LEAST_SAMPLE = 64
_MOST_DEPTH = 100
_LONG_LIST = 256


class ValueDigests(ABC):
    """Digests data. A subclass says what stands for a function, a class or a module."""

    def __init__(self, folders: Mapping[str, str], is_thorough: bool) -> None:
        # Each with what stands for it at the start of a path.
        self._folders = {ascii(folder)[1:-1]: short for folder, short in folders.items()}
        self._is_thorough = is_thorough
        self.held, self.part = Held(), ""
        self.has_local_paths = False
        self._known: dict[int, tuple[Any, str]] = {}  # by id, with the object, so that the id is not reused
        self._open: dict[int, int] = {}  # the depth of each object that is being digested
        self._left = _BUDGET
        self._is_own_class: Callable[[type], bool] = functools.cache(is_own_class)
        self._stand_in_for: Callable[[type], Any] = functools.cache(stand_in_for)
        self._installed_objects: Callable[[type], dict[int, str]] = functools.cache(_installed_objects)

    @abstractmethod
    def describe_code(self, value: Any) -> Any:
        """Return plain values that stand for a function, class or module."""

    @abstractmethod
    def report(self, problem: str) -> None:
        """Note that the part in hand has something that its digest does not cover."""

    def digest_part(self, value: Any) -> str:
        self._left = _BUDGET
        return short_digest(self.digest(value))

    def digest(self, value: Any) -> str:
        if type(value) in _SCALARS:
            self.held.add_strings([value])
            return self._text(value)
        if known := self._known.get(id(value)):
            return known[1]
        if id(value) in self._open:
            return f"<{len(self._open) - self._open[id(value)]} up>"
        if len(self._open) > _MOST_DEPTH:
            self.report("is nested too deeply")
            return "<deep>"
        self._left -= 1
        self._open[id(value)] = len(self._open)
        has_files = self.held.add_source(self.part, value)
        try:
            text = self._describe(value)
        except Exception as error:  # an object's own methods may raise anything
            if not (has_files or isinstance(error, Opaque) or _is_plumbing(type(value))):
                self.report(f"holds a {type(value).__name__}, whose content cannot be compared")
            text = self.digest(type(value)) + self._own_additions(value)
        finally:
            del self._open[id(value)]
        result = "#" + short_digest(text)
        self._known[id(value)] = value, result
        return result

    def state_of(self, value: Any) -> tuple[Any, dict[str, Any]]:
        """Split an object into how pickle would make it, and its attributes by name."""
        reduce = copyreg.dispatch_table.get(type(value), lambda found: found.__reduce_ex__(4))
        with warnings.catch_warnings(action="ignore"):
            recipe = reduce(value)
        if isinstance(recipe, str):  # a global's name
            return Label(recipe), {}
        make, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
        if isinstance(state, tuple) and len(state) == 2 and hasattr(type(value), "__slots__"):
            state = (state[0] or {}) | state[1] if all(isinstance(each, dict | None) for each in state) else state
        attributes: dict[str, Any] = {}
        if type(state) is dict and all(isinstance(name, str) for name in state):
            cached = {name for name in state if isinstance(getattr(type(value), name, None), cached_property)}
            attributes = {Label(name): state[name] for name in sorted(state.keys() - cached)}
            state = None
        return [type(value), make, arguments, state, list(items or ()), list(pairs or ())], attributes

    def _describe(self, value: Any) -> str:
        kind = type(value)
        if self._is_thorough and (content := self._whole_content(value)):
            return content
        if kind in (list, tuple):
            return kind.__name__ + self._sequence(value)
        if kind is dict:
            return "dict" + self._sequence(list(value)) + self._sequence(list(value.values()))
        if isinstance(value, set | frozenset):
            return "set" + ",".join(sorted(map(self.digest, value))) + self._own_additions(value)
        if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
            return self._array(value) + self._own_additions(value)
        if isinstance(value, pa.ChunkedArray):
            return self._arrow(value)
        if isinstance(value, type | types.FunctionType | types.ModuleType | types.BuiltinFunctionType):
            return self._sequence(self.describe_code(value))
        if isinstance(value, types.MethodType):
            return self._sequence([Label("method"), value.__func__, value.__self__])
        if isinstance(value, enum.Enum):
            return self._sequence([kind, value.name, value.value])
        if name := self._installed_objects(kind).get(id(value)):
            return name
        if known := self._stand_in_for(kind):
            return self._sequence((Label(known[0]), known[1](value))) + (
                self.digest(kind) if self._is_own_class(kind) else ""
            )
        is_installed = not self._is_own_class(kind) and kind is not functools.partial
        if is_installed and inspect.getattr_static(value, "__wrapped__", None):
            # A cache or compiler around a function holds what it has seen so far.
            return self._sequence([kind, value.__wrapped__])
        return self._sequence(self.state_of(value))

    def _whole_content(self, value: Any) -> str | None:
        """Describe the data that version 2 of the fingerprints saw only a part of."""
        kind = kind_of(type(value))
        if kind == "numpy.memmap" and value.filename and value.mode == "r":
            # It may be larger than memory, and its file is compared. A sample tells which part of that it is.
            return f"{value.shape}{value.strides}{self._array(np.asarray(value.flat[spread(value.size, 4096)]))}"
        if kind == "pyarrow.ParquetFile":
            groups = map(value.read_row_group, range(value.num_row_groups))
            return repr([value.schema_arrow.names, *(self._arrow(each) for group in groups for each in group.columns)])
        if kind == "rowfeed.Selection" and value.table.memory_rows:
            from rowfeed._tables.memory.as_files import thorough_digest  # slow to import

            return repr([value.identity, thorough_digest(value.table, value.table.catalog.top_level)])
        return None

    def _own_additions(self, value: Any) -> str:
        """Digest the class and the attributes of an object whose class the user wrote."""
        if not self._is_own_class(type(value)):
            return ""
        return self._sequence([type(value), sorted(getattr(value, "__dict__", {}).items())])

    def _sequence(self, values: Sequence[Any]) -> str:
        if len(values) > _LONG_LIST and not self.held.is_in_long_list:
            self.held.is_in_long_list = True
            try:
                return self._sequence(values)
            finally:
                self.held.is_in_long_list = False
        are_scalars = _SCALARS.issuperset(map(type, values))
        if places := self._sample(values, _SCALARS_PER_UNIT if are_scalars else 1):
            return f"{len(values)}{self._sequence([values[place] for place in places])}"
        if not are_scalars:
            return f"({','.join(map(self.digest, values))})"
        self.held.add_strings(values)
        self._left -= len(values) // _SCALARS_PER_UNIT
        return ",".join(short_digest(self._text(values[at : at + 1024])) for at in range(0, len(values), 1024))

    def _array(self, array: Any) -> str:
        if array.dtype.hasobject:
            return f"{array.shape}{self._sequence(array.ravel().tolist())}"
        # In runs, so that an array that is mapped from a file is neither all read nor copied.
        step = max(1, (_BYTES_PER_UNIT << 5) // max(array.itemsize, 1))
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        starts = range(0, array.size, step)
        digest = hashlib.sha256()
        for place in self._sample(starts, 1 / 32) or range(len(starts)):
            run = flat[starts[place] : starts[place] + step].tobytes()
            digest.update(run)
            self._left -= len(run) // _BYTES_PER_UNIT
        return f"{array.dtype}{array.shape}{digest.hexdigest()}"

    def _arrow(self, column: pa.ChunkedArray) -> str:
        kind, size = column.type, len(column)
        if (pa.types.is_integer(kind) or pa.types.is_floating(kind)) and not column.null_count:
            return self._array(column.to_numpy())
        # A row costs one unit, and one more for every 128 bytes that Python would have to convert.
        if places := self._sample(range(size), 1 / (1 + column.nbytes // (128 * size or 1))):
            column = column.take(places)
        self._left -= len(column)
        runs = (column.slice(at, 1024).to_pylist() for at in range(0, len(column), 1024))
        return f"{kind}{size}{[short_digest(self._text(run)) for run in runs]}"

    def _sample(self, values: Collection[Any], per_unit: float) -> list[int] | None:
        """Choose the places to digest if the budget does not cover all values."""
        most = max(int(self._left * per_unit) // 2, _LEAST_SAMPLE)
        if self._is_thorough or len(values) <= most:
            return None
        return spread(len(values), max(most // 16, _LEAST_SAMPLE))

    def _text(self, scalars: Any) -> str:
        text = whole = ascii(scalars)
        for folder, short in self._folders.items():
            text = text.replace(f"'{folder}/", f"'{short}/").replace(f"'{folder}'", f"'{short}'")
        self.has_local_paths |= text != whole
        return text


def _is_plumbing(kind: type) -> bool:
    """Whether objects of this type that cannot be pickled are locks, sockets and the like, which hold no data."""
    return package_of(kind) in sys.stdlib_module_names and kind not in (types.GeneratorType, mmap.mmap)


def _installed_objects(kind: type) -> dict[int, str]:
    """Name the instances that a type's own installed module holds, such as `os.environ` and `random`'s generator."""
    module = sys.modules.get(kind.__module__)
    if module is None or is_own_module(module):
        return {}
    return {id(member): name for name, member in list(vars(module).items()) if type(member) is kind}
