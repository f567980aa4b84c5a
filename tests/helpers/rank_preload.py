"""Imported once by the process that ranks are forked from, since imports take longer than all the training."""

import importlib
import tempfile
from contextlib import suppress
from pathlib import Path

from support import write

import rowfeed as rf

for name in (
    "jax",
    "lightning",
    "rowfeed.transformers",
    "transformers.trainer",
    "transformers.models.bert.modeling_bert",
):
    with suppress(ImportError):
        importlib.import_module(name)

# This loads the kernels, or compiles them, and leaves no thread behind.
with tempfile.TemporaryDirectory() as folder:
    path = write(Path(folder, "rows.parquet"), {"a": range(50), "b": [0.5] * 50, "list": [[1], [1, 2]] * 25})
    columns = {"stack": rf.Stack(["a", "b"], dtype="float32"), "list": rf.Padded("list"), "a": "a"}
    list(rf.Loader(rf.ParquetDataset(path).split(0.5)[0], 4, columns=columns, shuffle=True, output="numpy", threads=0))
