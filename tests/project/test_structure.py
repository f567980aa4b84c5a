import ast
import graphlib
from collections import Counter

from support import ROOT

PACKAGE = ROOT / "src" / "rowfeed"
# A part imports only from the layers before its own.
LAYERS = [
    {"_arrays", "_errors", "_core"},
    {"_runtime"},
    {"_order", "_storage"},
    {"_parquet", "_text", "_media"},
    {"_formats"},
    {"_tables"},
    {"_tokens"},
    {"_mix"},
    {"_columns"},
    {"_engine"},
    {"_loader"},
    {"_features"},
    {"_jobs"},
    {"_cli", "torch", "ray", "tensorflow", "transformers"},
    {"__init__", "__main__"},
]
LAYER_OF = {part: number for number, parts in enumerate(LAYERS) for part in parts}


def test_imports_point_one_way():
    backwards = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rowfeed."):
                other = node.module.split(".")[1]
                if other != own and LAYER_OF[other] >= LAYER_OF[own]:
                    backwards.append(f"{path.relative_to(PACKAGE)} imports {node.module}")
    assert backwards == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and for type checkers count too."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in [*PACKAGE.rglob("*.py"), PACKAGE / "_core.pyi"]
    }
    imports = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imports[module].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                imports[module].update(member if member in paths else node.module for member in members)
    graphlib.TopologicalSorter(imports).prepare()  # its error lists the circle


def test_each_class_name_has_one_meaning():
    trees = (ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py"))
    names = Counter(node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
