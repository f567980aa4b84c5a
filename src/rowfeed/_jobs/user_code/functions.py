"""Reads what a function does, and which globals and modules it uses.

Bytecode is what really runs, but it differs between versions of Python. Source does not, but it may be
missing, or edited since it was loaded. So a function gets a digest of each, and it is unchanged if either is.
Neither depends on comments, docstrings, line numbers or the file's place.
"""

import ast
import dis
import hashlib
import importlib.machinery
import importlib.util
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple

from rowfeed._jobs.user_code.ownership import is_own_file

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "LOAD_DEREF", "LOAD_CLASSDEREF")
_Place = tuple[int, str]  # a function's first line and name


class Uses(NamedTuple):
    names: set[tuple[str, ...]]  # each global or closed-over variable, with the attributes that are taken from it
    imports: set[str]  # what it imports when it runs; `from a import b` gives "a" and "a.b"


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def uses(code: CodeType, package: str | None) -> Uses:
    found, chain = Uses(set(), set()), tuple[str, ...]()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        if chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain += (step.argval,)
            continue
        if chain:
            found.names.add(chain)
        is_local = step.opname.endswith("DEREF") and step.argval not in code.co_freevars
        chain = (step.argval,) if step.opname in _LOADS and not is_local else ()
        if step.opname == "IMPORT_NAME":
            found.imports.update(_imported(step.argval, steps[place - 2].argval, steps[place - 1].argval, package))
    for inner in _inner(code):
        theirs = uses(inner, package)
        found.names.update(chain for chain in theirs.names if chain[0] not in code.co_cellvars)
        found.imports.update(theirs.imports)
    return found


def strings_in(code: CodeType) -> Iterator[str]:
    """Yield the strings that a function's code spells out."""
    waiting: list[Any] = [code]
    while waiting:
        if isinstance(value := waiting.pop(), str):
            yield value
        elif isinstance(value, CodeType | tuple):
            waiting += value.co_consts if isinstance(value, CodeType) else value


def module_source(name: str) -> tuple[str, set[str]] | None:
    """Digest one of the user's modules without importing it, and list what it imports. Others give None."""
    spec = _find(name)
    if spec is None or not spec.has_location or not is_own_file(str(spec.origin)):
        return None
    with open(str(spec.origin), "rb") as file:
        content = file.read()
    try:
        tree = _parse(content)
    except (SyntaxError, ValueError):  # such as a compiled extension
        return hashlib.sha256(content).hexdigest()[:16], set()
    imports = set[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports.update(*(_imported(alias.name, 0, (), None) for alias in node.names))
        elif isinstance(node, ast.ImportFrom):
            imports.update(_imported(node.module or "", node.level, [alias.name for alias in node.names], spec.parent))
    return short_digest(repr(_outline(tree))), imports


class CodeDigests:
    """Digests functions' code, and parses each file once."""

    def __init__(self) -> None:
        self._files: dict[str, dict[tuple[_Place, str], ast.AST]] = {}

    def of(self, code: CodeType) -> str:
        """Return the digest of the bytecode and, after a slash, that of the source if it is known."""
        if code.co_filename not in self._files:
            self._files[code.co_filename] = _definitions(code.co_filename)
        bytecode = _bytecode_digest(code)
        node = self._files[code.co_filename].get(((code.co_firstlineno, code.co_name), bytecode))
        return f"{bytecode}/{short_digest(repr(_outline(node)))}" if node else bytecode


def _definitions(path: str) -> dict[tuple[_Place, str], ast.AST]:
    """Find a file's functions, by their place and the digest of the bytecode that they compile to."""
    linecache.checkcache(path)
    try:
        tree = _parse("".join(linecache.getlines(path)))
        with warnings.catch_warnings(action="ignore"):
            waiting = [compile(tree, path, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return {}
    nodes, found = defaultdict[_Place, list[ast.AST]](list), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            nodes[min(each.lineno for each in (node, *node.decorator_list)), node.name].append(node)
        elif isinstance(node, ast.Lambda):
            nodes[node.lineno, "<lambda>"].append(node)
    while waiting:
        code = waiting.pop()
        waiting += _inner(code)
        # Of two lambdas on one line, it is not known which is which.
        place = code.co_firstlineno, code.co_name
        if len(nodes[place]) == 1:
            found[place, _bytecode_digest(code)] = nodes[place][0]
    return found


def _bytecode_digest(code: CodeType) -> str:
    def constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _bytecode_digest(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    # Constants count by value, since a docstring shifts their numbers.
    steps = [
        (step.opname, constant(code.co_consts[step.arg or 0]) if step.opcode in dis.hasconst else step.arg)
        for step in dis.get_instructions(code)
    ]
    names = code.co_names, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], code.co_freevars
    return short_digest(repr((steps, names, code.co_exceptiontable)))


def _outline(node: Any) -> Any:
    """Turn a syntax tree into lists. Empty fields are left out, since each version of Python adds some."""
    if isinstance(node, list):
        return [_outline(each) for each in node if not _is_docstring(each)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, _outline(value)) for name, value in ast.iter_fields(node)]
    return [type(node).__name__, *(field for field in fields if field[1] is not None and field[1] != [])]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _parse(source: str | bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _inner(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


def _imported(name: str, level: int, members: Any, package: str | None) -> Iterator[str]:
    """Yield each name that may be a module which this import statement runs."""
    with suppress(ImportError):  # a relative import outside a package
        names = importlib.util.resolve_name("." * level + name, package).split(".")
        yield from (".".join(names[:stop]) for stop in range(1, len(names) + 1))
        yield from (".".join([*names, member]) for member in members or ())


def _find(name: str) -> importlib.machinery.ModuleSpec | None:
    """Find a module as `importlib.util.find_spec` does, but without running its packages."""
    parent, _, last = name.rpartition(".")
    if not parent:
        with suppress(ValueError):  # __main__
            return importlib.util.find_spec(name)
        return None
    package = _find(parent)
    if package is None or not package.submodule_search_locations:
        return None
    # Asked for its last name alone, the finder does not look for a namespace package's parent in sys.modules.
    if spec := importlib.machinery.PathFinder.find_spec(last, list(package.submodule_search_locations)):
        spec.name = name
    return spec
