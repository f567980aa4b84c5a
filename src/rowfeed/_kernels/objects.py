"""Makes a batch's Python objects straight from the strings in windows, through CPython's own C functions.

This is the one piece of compiled code that holds the GIL. It makes each object once, with no copy before it.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rowfeed._kernels.compiler import helper, routine
from rowfeed._kernels.memory import call, call_with_float, load, prefetch
from rowfeed._kernels.vectors import LINE

STRING, BYTES, INTEGER, UNSIGNED, FLOAT, BOOLEAN, LIST, STRUCT = range(8)
# The int64 fields of a node. DATA is the address of eight bytes for each entry: a number, the address of a
# string, or for a list where its elements start. VALID is 0 or the address of a bool for each entry. A list's
# node is followed by that of its elements, and a struct's by those of its fields, NEXT bytes apart. KEY is
# the name of a struct's field, and COUNT the number of a node's entries.
KIND, DATA, VALID, NEXT, KEY, COUNT, NODE_BYTES = range(0, 56, 8)

# The first are the makers of each kind, in its order.
_FUNCTIONS = (
    *("PyUnicode_DecodeUTF8", "PyBytes_FromStringAndSize", "PyLong_FromLongLong", "PyLong_FromUnsignedLongLong"),
    *("PyFloat_FromDouble", "PyBool_FromLong", "PyList_New", "PyDict_New"),
    *("PyList_SetItem", "PyDict_SetItem", "Py_IncRef", "Py_DecRef"),
)
_SET_ELEMENT, _SET_FIELD, _HOLD, _RELEASE, _NONE = range(64, 104, 8)
_AHEAD = 3


@helper
def _make(python: int, node: int, entry: int) -> int:
    """Return a new reference to the object of one entry, or 0 with Python's error set."""
    kind, data, valid = load(node, KIND, np.int64), load(node, DATA, np.int64), load(node, VALID, np.int64)
    maker = load(python, kind * 8, np.int64)
    value = load(data, entry * 8, np.int64) if kind != STRUCT else 1
    if (valid and not load(valid, entry, np.uint8)) or (kind <= BYTES and not value):
        call(load(python, _HOLD, np.int64), load(python, _NONE, np.int64), 0, 0, 0)
        return int(load(python, _NONE, np.int64))
    if kind <= BYTES:
        coming = load(data, min(entry + _AHEAD, load(node, COUNT, np.int64) - 1) * 8, np.int64)
        for line in range(0, 8 * LINE, LINE):
            prefetch(coming + line)
        return int(call(maker, value + 4, load(value, 0, np.uint32), 0, 0))
    if kind == FLOAT:
        return int(call_with_float(maker, load(data, entry * 8, np.float64)))
    if kind < LIST:
        return int(call(maker, value, 0, 0, 0))
    count = load(data, entry * 8 + 8, np.int64) - value if kind == LIST else 0
    made, release, inner = call(maker, count, 0, 0, 0), load(python, _RELEASE, np.int64), node + NODE_BYTES
    index, end = 0, node + load(node, NEXT, np.int64)
    while made and (index < count if kind == LIST else inner < end):
        item = _make(python, inner, value + index if kind == LIST else entry)
        failed = item == 0
        if item and kind == LIST:
            call(load(python, _SET_ELEMENT, np.int64), made, index, item, 0)
            index += 1
        elif item:
            failed = call(load(python, _SET_FIELD, np.int64), made, load(inner, KEY, np.int64), item, 0) & 1 != 0
            call(release, item, 0, 0, 0)
            inner += load(inner, NEXT, np.int64)
        if failed:
            call(release, made, 0, 0, 0)
            made = 0
    return int(made)


def _make_batch(python: int, nodes: int, batch: int, _: int) -> int:
    return _make(python, nodes, batch)


@functools.cache
def object_maker() -> Callable[[int, int], Any]:
    """Return a function that makes the object of an entry, given the address of its node and its number."""
    addresses = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value for name in _FUNCTIONS]
    python, compiled = np.array([*addresses, id(None)], np.int64), routine(_make_batch)
    # Unlike other foreign functions, these keep the GIL and raise the error that the call has set.
    function = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_int64] * 3)(compiled.address)
    made = functools.partial(function, python.ctypes.data)
    made.__dict__["in_use"] = python, compiled
    return made
