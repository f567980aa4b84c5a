"""Tells the user's own code, which is followed, from installed code, which is known only by its name."""

import functools
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Mapping
from typing import Any

_ROWFEED = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_INSTALLED = tuple(
    os.path.join(os.path.realpath(folder), "")
    for folder in (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), _ROWFEED)
)


@functools.cache
def is_own_file(path: str) -> bool:
    if path.startswith("<"):  # typed in or generated
        return not path.startswith("<frozen")
    path = os.path.realpath(path)
    return not path.startswith(_INSTALLED) and {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def is_own_module(module: types.ModuleType) -> bool:
    members = vars(module)
    if place := members.get("__file__") or next(iter(members.get("__path__") or ()), None):
        return is_own_file(os.fspath(place))
    # Those with no file are built into Python, or were made by a notebook or by the user's code.
    package = sys.modules.get(members.get("__name__", "").partition(".")[0], module)
    return members.get("__spec__") is None if package is module else is_own_module(package)


def is_own_function(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and is_own_file(
        str(function.__globals__.get("__file__") or function.__code__.co_filename)
    )


def is_own_class(kind: type) -> bool:
    if any(isinstance(each, types.WrapperDescriptorType) and each.__objclass__ is kind for each in vars(kind).values()):
        return False  # compiled, and its module may be made up
    module = sys.modules.get(package_of(kind))
    if module is None or is_own_module(module):
        return True
    # A class that `exec` or a factory made claims to be from the standard library.
    return kind.__module__ in ("builtins", "types", "abc") and any(map(is_own_function, vars(kind).values()))


def package_of(value: Any) -> str:
    """Return the top-level package that defines a class or function. Inner modules move between versions."""
    return str(getattr(value, "__module__", None)).partition(".")[0]


def kind_of(kind: type) -> str:
    """Name a class by its package, so that the package need not be imported to recognize it."""
    return f"{package_of(kind)}.{kind.__name__}"


def module_name(namespace: Mapping[str, Any]) -> str:
    """Return a module's name and a dot, as messages put them before its members. A script needs none."""
    name = namespace.get("__name__", "__main__")
    return "" if name == "__main__" else f"{name}."


def local_folders(roots: Mapping[str, Any]) -> dict[str, str]:
    """Return the folders of the job's own code and of the user, which paths start with on only this machine."""
    folders = {os.path.expanduser("~"): "<home>"}
    for root in roots.values():
        root = root.func if isinstance(root, functools.partial) else root
        module = sys.modules.get(getattr(root if inspect.isroutine(root) else type(root), "__module__", ""))
        if module and is_own_module(module) and (path := getattr(module, "__file__", None)):
            folders |= {os.path.dirname(resolve(path)): "<code>" for resolve in (os.path.abspath, os.path.realpath)}
    return {path: folders[path] for path in sorted(folders, key=len, reverse=True) if path != "/"}
