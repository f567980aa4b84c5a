"""Reads the YAML file that lists the datasets for `rowfeed preprocess`."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from rowfeed._formats.text import encoding_of


@dataclass(frozen=True)
class Entry:
    key: str
    place: str  # the file, line and key, for errors
    settings: dict[str, Any]
    builder: str | None  # the user's own factory, which takes the settings as one mapping


@dataclass(frozen=True)
class OptionsFile:
    imports: list[str]
    imports_place: str
    datasets: list[Entry]


class _OptionsParser(yaml.SafeLoader):
    """Safe YAML, with the numbers that people mean, and no key that silently replaces another."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._flattened: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Once merged, a mapping also lists the keys of its anchors, so each is looked at only before.
        if node not in self._flattened:
            self._flattened.add(node)
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    if key.value in seen:
                        problem = f"{key.value!r} is given twice"
                        raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                    seen.add(key.value)
        super().flatten_mapping(node)

    def construct_tuple(self, node: yaml.SequenceNode) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node, deep=True))

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        # YAML 1.1 reads 010 as 8 and 1:30 as 90.
        if ":" in node.value:
            return str(node.value)
        return int(node.value) if re.fullmatch(r"[-+]?[0-9]+", node.value) else self.construct_yaml_int(node)


_OptionsParser.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"^[-+]?[0-9]+$"), list("-+0"))
_OptionsParser.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"),
    list("-+.0123456789"),
)
_OptionsParser.add_constructor("tag:yaml.org,2002:int", _OptionsParser.construct_integer)
_OptionsParser.add_constructor("tag:yaml.org,2002:python/tuple", _OptionsParser.construct_tuple)


def read_options_file(path: str) -> OptionsFile:
    try:
        with open(path, "rb") as file:
            text = _decoded(path, file.read())
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no options file {path}.") from None
    try:
        loader = _OptionsParser(text)
        return _read(path, loader, loader.get_single_node())
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f"{path}, line {mark.line + 1}, column {mark.column + 1}" if mark else path
        begun = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
        context = f" ({error.context}{begun})" if error.context else ""
        raise ValueError(f"{place}: bad YAML: {error.problem}{context}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(
            f"{path}, line {line}: bad YAML: it holds the control character {error.character:#x}. Save it as UTF-8."
        ) from None
    except RecursionError:
        raise ValueError(f"{path}: bad YAML: it is nested too deeply.") from None


def _decoded(path: str, content: bytes) -> str:
    try:
        return content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None


def _read(path: str, loader: _OptionsParser, root: yaml.Node | None) -> OptionsFile:
    """Build only our own sections, so that others may hold tags that only the training code knows."""

    def place(node: yaml.Node, key: str) -> str:
        return f"{path}, line {node.start_mark.line + 1}: {key}"

    def build(node: yaml.Node) -> Any:
        try:
            return loader.construct_document(node)
        except ValueError as error:  # a date or number that only looks like one
            raise ValueError(f"{place(node, 'bad YAML')}: {error}. Put the value in quotes.") from None

    sections = _children(loader, root)
    if "datasets" not in sections:
        found = f", only {', '.join(map(repr, sections))}" if sections else ""
        raise ValueError(f"{path} has no section 'datasets'{found}.")
    imports, imports_place = list[str](), path
    if "imports" in sections:
        key, node = sections["imports"]
        imports, imports_place = build(node) or [], place(key, "imports")
        imports = [imports] if isinstance(imports, str) else imports
        if not isinstance(imports, list) or not all(isinstance(name, str) and name for name in imports):
            raise ValueError(f"{imports_place} must be a list of module names.")
    builder = None
    # A whole section of that name belongs to the training code.
    if "builder" in sections and isinstance(sections["builder"][1], yaml.ScalarNode):
        key, node = sections["builder"]
        builder = build(node)
        if not isinstance(builder, str | None):
            raise ValueError(f"{place(key, 'builder')} must name a function, as in package.module:build_dataset.")
    entries = []
    for name, (key, node) in _children(loader, sections["datasets"][1]).items():
        if isinstance(node, yaml.MappingNode):
            entry = Entry(name, place(key, f"datasets.{name}"), build(node), builder)
            entries.append(entry)
            if not builder and not isinstance(entry.settings.get("type"), str):
                raise ValueError(f"{entry.place} needs a type: the name of the dataset's class.")
    if not entries:
        raise ValueError(
            f"{place(sections['datasets'][0], 'datasets')} lists no dataset. Write each as 'key: {{type: ClassName}}'."
        )
    return OptionsFile(imports, imports_place, entries)


def _children(loader: _OptionsParser, node: yaml.Node | None) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    if not isinstance(node, yaml.MappingNode):
        return {}
    loader.flatten_mapping(node)
    return {str(key.value): (key, value) for key, value in node.value}
