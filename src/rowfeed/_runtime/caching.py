"""A cached property that a fork cannot leave stuck, and a small cache that can be pickled."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

Name = TypeVar("Name")
Value = TypeVar("Value")

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's own holds one lock for all objects of a class while it works out a value."""

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


class Recent(Generic[Name, Value]):
    """Keeps the values that were last asked for, up to `size` of them."""

    def __init__(self, size: int) -> None:
        self._size, self._values = size, dict[Name, Value]()

    def get(self, name: Name, make: Callable[..., Value], *arguments: Any) -> Value:
        value = self._values.pop(name, None)
        self._values[name] = value = make(*arguments) if value is None else value
        for oldest in list(self._values)[: -self._size]:
            self._values.pop(oldest, None)
        return value


__all__ = ["Recent", "cached_property"]
