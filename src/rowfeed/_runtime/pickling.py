"""Pickles what crosses between a pool and its workers. Only those two ever read it."""

import io
import marshal
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np


class Codec:
    """Turns a value into parts: its pickle, then the memory of each array in it.

    cloudpickle sends a script's classes by value, and loading one overwrites the original's methods.
    So those that `setup` refers to cross once, with it, and after that by their number.
    """

    def __init__(self, classes: Iterable[type] = ()) -> None:
        self._classes = list(classes)
        self._numbers = {id(kind): number for number, kind in enumerate(self._classes)}

    def encode(self, value: Any) -> list[memoryview]:
        file, arrays = io.BytesIO(), list[pickle.PickleBuffer]()
        _Pickler(file, self._numbers, arrays.append).dump(value)
        return [file.getbuffer(), *(array.raw() for array in arrays)]

    def decode(self, parts: list[Any]) -> Any:
        unpickler = _Unpickler(io.BytesIO(parts[0]), buffers=parts[1:])
        unpickler.classes = self._classes
        return unpickler.load()

    def portable(self, error: BaseException) -> Any:
        """Return what loads as the error, or as the nearest thing to it that can cross."""
        # Many exceptions pickle but do not load, since their arguments are not those of __init__.
        for candidate in (error, _Bare(error, vars(error)), _Bare(error, {})):
            with suppress(Exception):
                if str(self.decode(self.encode(candidate))) == str(error):
                    return candidate
        return RuntimeError("".join(traceback.format_exception_only(error)).strip())


def dump_setup(setups: list[Callable[[], Any]]) -> tuple[bytes, Codec]:
    file = io.BytesIO()
    pickler = _Pickler(file, {})
    pickler.dump(setups)
    classes = pickler.classes_by_value.copy()
    pickler.dump(classes)
    return file.getvalue(), Codec(classes)


def load_setup(pickled: bytes) -> tuple[list[Callable[[], Any]], Codec]:
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    return unpickler.load(), Codec(unpickler.load())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, numbers: dict[int, int], on_array: Any = None) -> None:
        super().__init__(file, protocol=5, buffer_callback=on_array)
        self._numbers = numbers
        self._torch, self._arrow = sys.modules.get("torch"), sys.modules.get("pyarrow")
        self.classes_by_value: list[type] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            # A batch may hold dozens of small arrays, and this is several times as fast as NumPy's own way.
            if value.flags.c_contiguous and value.dtype.kind in "biufc" and value.size:
                return np.ndarray, (value.shape, value.dtype.str, pickle.PickleBuffer(value.data))
            return NotImplemented
        if value is np.ndarray or value is _tensor:
            return NotImplemented
        if id(value) in self._numbers:
            return _numbered_class, (self._numbers[id(value)],)
        if isinstance(value, types.CodeType):
            # cloudpickle drops the file's name, without which a traceback shows no source.
            return marshal.loads, (marshal.dumps(value),)
        arrow = self._arrow
        if type(value) is getattr(self._torch, "Tensor", None):
            # torch would save the whole storage that a view is of, and inside the pickle.
            with suppress(TypeError, RuntimeError):
                if not vars(value):
                    is_bfloat = str(value.dtype) == "torch.bfloat16" and not value.requires_grad
                    return _tensor, (
                        (value.view(sys.modules["torch"].int16) if is_bfloat else value).numpy(),
                        is_bfloat,
                    )
        elif arrow and isinstance(value, arrow.Array) and value.get_total_buffer_size() > 2 * value.nbytes:
            # So would PyArrow, for a slice.
            return arrow.concat_arrays([value]).__reduce__()
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.classes_by_value.append(value)
        return reduced


class _Unpickler(pickle.Unpickler):
    classes: list[type]

    def find_class(self, module: str, name: str) -> Any:
        if name == _numbered_class.__name__ and module == __name__:
            return self.classes.__getitem__
        return super().find_class(module, name)


def _numbered_class(number: int) -> type:
    raise pickle.UnpicklingError("Only a Codec can load this.")


def _tensor(array: Any, is_bfloat: bool) -> Any:
    import torch

    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if is_bfloat else tensor


class _Bare:
    """Pickles as an exception that is rebuilt without a call of its __init__."""

    def __init__(self, error: BaseException, attributes: dict[str, Any]) -> None:
        self._recipe = type(error), error.args, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare_error, self._recipe


def _bare_error(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error
