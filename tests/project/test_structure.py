import ast
import inspect

import pytest
from support import ROOT, run_python

import rowfeed as rf

PACKAGE = ROOT / "src" / "rowfeed"
# A part imports only from the layers before its own.
LAYERS = [
    {"_errors", "_kernels"},
    {"_runtime"},
    {"_order", "_storage"},
    {"_parquet", "_text"},
    {"_sources"},
    {"_windows"},
    {"_columns"},
    {"_loader", "_jobs"},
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


def test_the_public_names():
    names = """Category Column DataError Error JobError Loader Mix Padded ParquetDataset Ragged RowIndex RowfeedWarning
        Stack StateError TokenDataset Tokens get_worker_assignment preprocess register_dataset reshard tokenize"""
    assert rf.__all__ == names.split()
    assert all(inspect.getdoc(getattr(rf, name)) for name in rf.__all__)
    modules = {path.name.removesuffix(".py") for path in PACKAGE.iterdir() if not path.name.startswith("_")}
    assert modules == {"py.typed", "ray", "tensorflow", "torch", "transformers"}
    with pytest.raises(AttributeError, match="Lodaer"):
        rf.Lodaer  # noqa: B018


def test_no_framework_is_imported_until_it_is_used(tmp_path):
    script = """
        import sys
        from rowfeed import *
        import pyarrow as pa, pyarrow.parquet as pq

        pq.write_table(pa.table({"x": pa.Array.from_buffers(pa.int8(), 2, [None, pa.py_buffer(b"ab")])}), sys.argv[1])
        (batch,) = Loader(sys.argv[1], 2, shuffle=True, output="numpy")
        frameworks = {"torch", "jax", "tensorflow", "ray", "transformers", "tokenizers", "obstore", "deltalake"}
        print(sorted(batch["x"].tolist()), frameworks.intersection(sys.modules))
    """
    assert run_python(script, tmp_path / "a.parquet").stdout == "[97, 98] set()\n"
