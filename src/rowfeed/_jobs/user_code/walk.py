"""Follows all of the user's own code and values that a job's functions or dataset can reach.

The result is a digest for each named part: a function's code, a global, a member of a class, an attribute of
the dataset. Parts refer to each other by name. So cycles need no care, and an edit shows in the part that
was edited, which an error can then name. A part's name has no module in it, since a script may be renamed.
"""

import functools
import inspect
import re
import sys
import types
from collections import Counter, deque
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

from rowfeed._jobs.user_code.functions import CodeDigests, module_source, short_digest, uses
from rowfeed._jobs.user_code.held import Label
from rowfeed._jobs.user_code.ownership import (
    is_own_class,
    is_own_function,
    is_own_module,
    local_folders,
    module_name,
    package_of,
)
from rowfeed._jobs.user_code.values import ValueDigests

# With these, a function can run code that nothing in it names.
_DYNAMIC = {"eval", "exec", "__import__", "import_module"}
_DOTTED_NAME = re.compile(r"[^\W\d]\w*(?:\.\w+)*")
# These say how a module was found, which differs between machines.
_WHERE_LOADED = {"__name__", "__file__", "__path__", "__package__", "__spec__", "__loader__", "__builtins__"}


class CodeWalk(ValueDigests):
    """Digests the parts that some named roots can reach."""

    def __init__(self, roots: Mapping[str, Any], is_thorough: bool = True, whole_paths: bool = False) -> None:
        super().__init__({} if whole_paths else local_folders(roots), is_thorough)
        self.digests: dict[str, str] = {}
        self.labels: dict[str, str] = {}  # what messages call each part
        self.problems: dict[str, None] = {}  # what the digests do not cover, in words
        self._names: dict[Hashable, str] = {}
        self._namesakes = Counter[str]()
        self._waiting = deque[tuple[str, Any]]()
        self._code, self._imports = CodeDigests(), set[str]()
        self._dynamic: dict[int, Mapping[str, Any]] = {}  # the globals of functions that run text as code
        self._uses = functools.cache(uses)
        for name, root in roots.items():
            self._part(name, name, self._by_attribute(name, root))
        while self._waiting:
            self.part, value = self._waiting.popleft()
            self.digests[self.part] = self.digest_part(value)
            if not self._waiting and is_thorough:
                self._follow_text()

    def report(self, problem: str) -> None:
        self.problems[f"{self.labels.get(self.part)} {problem}"] = None

    def describe_code(self, value: Any) -> list[Any]:
        if isinstance(value, types.ModuleType):
            return self._members(vars(value)) if is_own_module(value) else [Label(value.__name__)]
        if isinstance(value, type) and self._is_own_class(value):
            return self._class(value)
        if is_own_function(value):
            return self._function(value)
        name = [Label(package_of(value)), Label(value.__qualname__)]
        if isinstance(value, types.BuiltinFunctionType):
            module = sys.modules.get(package_of(value))
            if module and is_own_module(module):
                self.held.add_strings([getattr(module, "__file__", None)])
            return name if inspect.ismodule(value.__self__) else [*name, value.__self__]
        if isinstance(value, types.FunctionType):
            # An installed decorator or factory may have made it from the user's functions and values.
            if is_own_function(inspect.unwrap(value)) and hasattr(value, "registry"):  # singledispatch
                return [*name, dict(value.registry)]
            if "<locals>" in value.__qualname__ or is_own_function(inspect.unwrap(value)):
                return [*name, _closure(value), inspect.unwrap(value)]
        return name

    def _name(self, key: Hashable, name: str, prefix: str) -> str | None:
        """Give a new part a name of its own. The result is None if the part has one already."""
        if key in self._names:
            return None
        count = self._namesakes[name] = self._namesakes[name] + 1
        unique = self._names[key] = Label(name if count == 1 else f"{name} ({count})")
        self.labels[unique] = prefix + name
        return unique

    def _part(self, key: Hashable, name: str, value: Any, prefix: str = "") -> str:
        """Make a value a part, and return the name that stands for it."""
        if new := self._name(key, name, prefix):
            self._waiting.append((new, value))
        return self._names[key]

    def _by_attribute(self, name: str, root: Any) -> Any:
        """Make parts of a root's attributes or arguments, so that an error can say which one changed."""
        if type(root) is functools.partial:
            rest, attributes = [root.func, root.args], dict(sorted(root.keywords.items()))
        else:
            try:
                if not is_own_class(type(root)) or isinstance(root, type) or self._stand_in_for(type(root)):
                    return root
                rest, attributes = self.state_of(root)
                self._known[id(root)] = root, name
            except Exception:
                return root  # its digest will report it
        return rest, [self._part((name, each), f"{name}.{each}", value) for each, value in attributes.items()]

    def _function(self, function: types.FunctionType) -> list[Any]:
        code, space, closure = function.__code__, function.__globals__, _closure(function)
        prefix = module_name(space)
        if new := self._name(id(code), f"{code.co_qualname.replace('.<locals>', '')}()", prefix):
            self.digests[new] = self._code.of(code)
        used, found = self._uses(code, space.get("__package__")), list[Any]()
        self.held.add_function(function, [closure.get(first, space.get(first)) for first, *_ in sorted(used.names)])
        for first, *attributes in sorted(used.names):
            if first in ("importlib", *_DYNAMIC) and _DYNAMIC.intersection([first, *attributes[:1]]):
                self._dynamic[id(space)] = space
            if first in closure:
                found.append((Label(first), self._follow(None, first, closure[first], attributes)))
            elif first == "globals" or (first, *attributes[:1]) == ("sys", "modules"):
                found.append(self._members(space))
            elif first in space and first not in _WHERE_LOADED:
                found.append(self._follow(space, first, space[first], attributes))
        for name in sorted(used.imports):
            self._import(name)
        defaults = function.__defaults__, function.__kwdefaults__
        return [self._names[id(code)], found, defaults, sorted(vars(function).items())]

    def _follow(self, space: Mapping[str, Any] | None, name: str, value: Any, attributes: list[str]) -> Any:
        """Stand for only what `name.a.b` takes, so that the rest of a module or of the settings may change."""
        prefix, key = module_name(space or {}), (id(space), name) if space else None
        for attribute in attributes:
            if attribute == "__doc__":
                return name, value.__doc__, value
            is_module = isinstance(value, types.ModuleType)
            if is_module and not is_own_module(value):
                return Label(value.__name__)
            members = {} if isinstance(value, type) else inspect.getattr_static(value, "__dict__", None) and vars(value)
            if attribute not in (members or ()) or (not is_module and hasattr(type(value), attribute)):
                break
            prefix, name = (module_name(members), attribute) if is_module else (prefix, f"{name}.{attribute}")
            key, value = (id(members), attribute), members[attribute]
            if attribute in _WHERE_LOADED:
                return name
        # Each call of a factory has its own variables, and there may be very many.
        return self._part(key, name, value, prefix) if key else value

    def _follow_text(self) -> None:
        """Follow the globals and modules that the job's strings name, if it can run a string as code."""
        for space in self._dynamic.values():
            for word in sorted({word for text in self.held.strings for word in _DOTTED_NAME.findall(text)}):
                first, *attributes = word.split(".")
                if first in space and not _is_special(first):
                    self._follow(space, first, space[first], attributes)
                self._import(word)

    def _members(self, space: Mapping[str, Any]) -> list[str]:
        names = sorted(name for name in space if not _is_special(name))
        return [self._part((id(space), name), name, space[name], module_name(space)) for name in names]

    def _import(self, name: str) -> None:
        """Follow a module that a function imports when it runs. Importing it here might be slow, or fail."""
        if name in self._imports:
            return
        self._imports.add(name)
        if source := module_source(name):
            self.digests[f"import {name}"], self.labels[f"import {name}"] = source[0], f"the module {name}"
            for inner in sorted(source[1]):
                self._import(inner)
            # The script may have set the module's constants. Until it is imported there are none to compare.
            for member, value in list(vars(sys.modules[name]).items()) if name in sys.modules else ():
                if not _is_special(member) and isinstance(value, bool | int | float | str | None):
                    part = f"import {name}.{member}"
                    self.digests[part], self.labels[part] = short_digest(self.digest(value)), f"{name}.{member}"

    def _class(self, kind: type) -> list[Any]:
        members = {name: member for name, member in vars(kind).items() if _is_written(name, member)}
        for table in ("__dataclass_fields__", "__pydantic_fields__"):
            for name, field in vars(kind).get(table, {}).items():
                members[name] = members.get(name), field.default, field.default_factory
        members |= {name: member.value for name, member in vars(kind).get("_member_map_", {}).items()}
        prefix = module_name({"__name__": kind.__module__})
        parts = [
            self._part((id(kind), name), f"{kind.__name__}.{name}", members[name], prefix) for name in sorted(members)
        ]
        return [type(kind), kind.__bases__, parts, list(getattr(kind, "__dataclass_fields__", ()))]


def _closure(function: types.FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    return variables


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_written(name: str, member: Any) -> bool:
    """Whether the user wrote this member of a class. What Python adds differs between its versions."""
    if isinstance(member, types.MemberDescriptorType) or name == "_abc_impl":
        return False
    if not (name.startswith("_") and name.endswith("_")):
        return True
    function: Any = inspect.unwrap(member) if callable(member) or isinstance(member, classmethod) else None
    return is_own_function(function) and not function.__code__.co_qualname.startswith("__create_fn__")
