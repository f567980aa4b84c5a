"""`rowfeed compile`: fill the cache of kernels ahead of time.

Which kernels a loader needs depends on its columns' types and encodings. So this reads tiny files of
all common kinds, as a user's program would.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import rowfeed as rf
from rowfeed._errors import Error, printable
from rowfeed._kernels import compiler

_ROWS = 64
_WIDE_COPIES = 8
_STORED_TYPES = (
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "float16",
    "float32",
    "float64",
)
_CATEGORY_TYPES = ("string", "int32", "int64")
_ENCODINGS = {"DELTA_BINARY_PACKED": ("int32", "int64"), "BYTE_STREAM_SPLIT": ("float32", "float64")}
_FOR_ONE_CPU = [sys.executable, "-m", "rowfeed", "compile"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--portable", action="store_true", help="compile for any CPU of this architecture")


def run(options: argparse.Namespace) -> int:
    # This import fails where Numba's private classes have changed, and here that is reported in one line.
    from rowfeed._kernels import cache

    folder = cache.writable_folder()
    if folder is None:
        raise Error("No folder for compiled kernels can be written. Set NUMBA_CACHE_DIR to one.")
    if options.portable:
        _compile_for(cache.portable_features())
    else:
        with cache.ahead_of_time():
            _read_samples()
    if compiler.fallback_reasons:
        raise Error("The kernels cannot be kept with this version of Numba.")
    print(f"The kernels are in {printable(str(folder))}.")
    return 0


def _compile_for(feature_sets: list[str]) -> None:
    """Compile for each set of CPU features side by side. Numba chooses its CPU once for a process."""
    with ExitStack() as running:
        children = []
        for features in feature_sets:
            variables = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
            children.append(
                running.enter_context(subprocess.Popen(_FOR_ONE_CPU, env=variables, stdout=subprocess.DEVNULL))
            )
            running.callback(children[-1].kill)
        if failed := [status for child in children if (status := child.wait())]:
            raise Error(f"Compiling portable kernels failed with status {failed[0]}.")


def _read_samples() -> None:
    # The first of two ranks stops inside a row group, which may take other kernels than reading it whole.
    common: dict[str, Any] = {"output": "numpy", "threads": 0, "rank": 0, "world_size": 2}
    with tempfile.TemporaryDirectory() as folder:
        for source, options in _samples(Path(folder)):
            for shuffle in (False, True):
                common["shuffle"] = shuffle
                list(rf.Loader(source, _ROWS // 8, **common | options))


def _samples(folder: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield sources, each with the arguments of a loader."""
    numbers = np.arange(_ROWS) % 2
    scalars = {name: pa.array(numbers.astype(name)) for name in _STORED_TYPES}
    lists = {f"{name}_list": _lists_of(values) for name, values in scalars.items()}
    words = pa.array(numbers.astype(str))
    record = pa.StructArray.from_arrays([words, scalars["int64"]], ["word", "number"])
    others = {"string": words, "bytes": words.cast("binary"), "words": _lists_of(words), "record": record}
    others |= {"records": _lists_of(record), "matrix": _lists_of(lists["float32_list"])}
    table = pa.table(scalars | lists | others)
    with_nulls = table.take(pa.array([*range(_ROWS - 1), None]))

    def written(name: str, rows: pa.Table, **options: Any) -> Path:
        pq.write_table(rows, path := folder / f"{name}.parquet", row_group_size=_ROWS // 3, **options)
        return path

    plain = written("plain", table)
    for name in _STORED_TYPES:
        for dtype in dict.fromkeys([name, "float32", *(() if "float" in name else ("int32", "int64"))]):
            yield plain, {"columns": {"x": rf.Column(name, dtype=dtype), "y": rf.Padded(f"{name}_list", dtype=dtype)}}
    categories: dict[str, Any] = {f"{name}_id": rf.Category(name, buckets=4) for name in _CATEGORY_TYPES}
    categories |= {"known": rf.Category("string", vocabulary=["0"]), "number": rf.Category("int64", vocabulary=[0])}
    categories |= {"ids": rf.Ragged(rf.Category("words", buckets=4)), "row": rf.RowIndex()}
    # Columns of one width are laid side by side by a routine for that width.
    wide = {f"{name}_{copy}": values for name, values in scalars.items() for copy in range(_WIDE_COPIES)}
    yield written("wide", pa.table(wide)), {}

    # PyArrow decodes the text of the last, and other kernels take its values from there.
    unusual = {"use_dictionary": False, "column_encoding": {"string": "DELTA_BYTE_ARRAY"}, "compression": "zstd"}
    for path in (plain, written("nulls", with_nulls), written("unusual", table, **unusual)):
        for source in (
            path,
            rf.ParquetDataset(path, where=pc.field("int64") == 1),
            rf.Mix([(path, 1), (path, 1)], rows=_ROWS),
        ):
            yield source, {"nulls": "mask", "tail": "pad"}
            yield source, {"columns": categories}
        yield path, {"output": "arrow"}
    yield plain, {"shuffle": "full"}
    # The page headers of a large chunk are read while PyArrow decodes it.
    yield written("large", pa.table({"string": [str(row).zfill(150_000)[::-1] for row in range(_ROWS)]}), **unusual), {}
    for encoding, names in _ENCODINGS.items():
        yield written(encoding, table.select(names), use_dictionary=False, column_encoding=encoding), {}
    for name in ("uint16", "int32", "int64"):
        tokens = written(f"{name}_tokens", pa.table({"input_ids": lists[f"{name}_list"]}))
        for pack in ("stream", "whole"):
            yield rf.TokenDataset(tokens, seq_len=2, pack=pack), {}


def _lists_of(values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(range(len(values) + 1), pa.int32()), values)
