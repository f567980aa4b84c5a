import inspect

import pytest
from support import ROOT, run_python

import rowfeed as rf

PACKAGE = ROOT / "src" / "rowfeed"


def test_the_public_names():
    names = """Audio ByLength Category Column DataError Error Features Groups Image JobError Loader MapDataset Mix
        Padded ParquetDataset Ragged RowIndex RowfeedWarning Sliding SourceIndex Stack StateError TokenDataset Tokens
        get_worker_assignment preprocess register_dataset reshard tokenize tokenize_chat"""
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
