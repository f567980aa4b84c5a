"""The dataset types that an options file may name."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar, overload

from rowfeed._runtime.arguments import suggestion

Factory = TypeVar("Factory", bound=Callable[..., Any])

_registered: dict[str, Callable[..., Any]] = {}


@overload
def register_dataset(factory: Factory, /, *, name: str | None = None) -> Factory: ...
@overload
def register_dataset(factory: str | None = None, /, *, name: str | None = None) -> Callable[[Factory], Factory]: ...
def register_dataset(factory: Any = None, /, *, name: str | None = None) -> Any:
    """Let an options file give a dataset's class, or a function that returns one, as its `type`.

    Use it as `@register_dataset`, or as `@register_dataset("Name")` for a name other than its own.
    """
    if factory is None or isinstance(factory, str):
        return functools.partial(register_dataset, name=factory or name)
    name = name or getattr(factory, "__name__", None)
    if not callable(factory) or not isinstance(name, str):
        raise TypeError(f"register_dataset takes a class, or a function that returns a dataset, not {factory!r}.")
    # A module that is loaded again, or a notebook cell that is run again, replaces its own.
    if _origin(_registered.get(name, factory)) != _origin(factory):
        raise ValueError(
            f"The dataset type {name!r} is already {_origin(_registered[name])}. Give this one another name."
        )
    _registered[name] = factory
    return factory


def find_dataset_type(name: str) -> Callable[..., Any]:
    """Look up a registered name, or an import such as `package.module:Class` or `package.module.Class`."""
    if name in _registered:
        return _registered[name]
    module_name, _, attributes = name.partition(":") if ":" in name else name.rpartition(".")
    if not all(part.isidentifier() for part in f"{module_name}.{attributes}".split(".")):
        known = f"The registered types are {', '.join(sorted(_registered))}." if _registered else "None is registered."
        raise ValueError(
            f"unknown type {name!r}.{suggestion(name, _registered)} {known} "
            "List the module that registers it under imports, or write it as package.module:Class."
        )
    found: Any = import_module(module_name)
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            raise ValueError(f"unknown type {name!r}: there is no {attribute!r}.{suggestion(attribute, dir(found))}")
        found = getattr(found, attribute)
    if not callable(found):
        raise ValueError(f"type {name!r} is not a class or function.")
    factory: Callable[..., Any] = found
    return factory


def import_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        # One that the module itself imports is a fault in the user's code, and keeps its traceback.
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ValueError(f"there is no module {name!r}, beside the options file or installed.") from None


def _origin(factory: Any) -> str:
    return f"{getattr(factory, '__module__', '')}.{getattr(factory, '__qualname__', '')}"
