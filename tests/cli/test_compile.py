"""`rowfeed compile`. It fills the cache that all tests share, so little is compiled twice."""

import numpy as np
import pytest
from support import run_python, write

from rowfeed._cli import compile as command
from rowfeed._cli.main import main
from rowfeed._kernels import cache


def test_it_reaches_every_kernel_and_a_later_run_compiles_nothing(tmp_path):
    compiling = """
        import importlib, pkgutil, rowfeed._kernels as package
        from rowfeed._cli.main import main
        from rowfeed._kernels.cache import KernelCache

        assert main(["compile"]) == 0
        for module in pkgutil.walk_packages(package.__path__, "rowfeed._kernels."):
            for name, value in vars(importlib.import_module(module.name)).items():
                if isinstance(getattr(value, "_cache", None), KernelCache):
                    assert value.signatures, f"No sample of `rowfeed compile` needs the kernel {name}."
    """
    ran = run_python(compiling)
    assert ran.returncode == 0, ran.stderr
    assert str(cache.writable_folder()) in ran.stdout

    rows = np.arange(5000)
    columns = {"a": rows, "b": rows / 2, "text": rows.astype(str), "list": [[row] * (row % 3) for row in range(5000)]}
    training = """
        import sys, rowfeed as rf
        columns = {"x": rf.Stack(["a", "b"], dtype="float32", std=2), "list": rf.Padded("list", dtype="int32")}
        columns |= {"id": rf.Category("text", buckets=9), "text": "text"}
        rows = rf.ParquetDataset(sys.argv[1]).split(0.1)[0]
        print(len(list(rf.Loader(rows, 1000, columns=columns, shuffle=True, output="numpy"))))
    """
    ran = run_python(training, write(tmp_path / "rows.parquet", columns, row_group_size=900))
    assert (ran.stdout, ran.stderr) == ("5\n", "")


def test_portable_compiles_in_a_process_for_each_set_of_features(tmp_path, monkeypatch, capsys):
    note = 'echo "$NUMBA_CPU_NAME $NUMBA_CPU_FEATURES" >> "$0"'
    monkeypatch.setattr(command, "_FOR_ONE_CPU", ["sh", "-c", note, tmp_path / "notes"])
    assert main(["compile", "--portable"]) == 0
    assert set((tmp_path / "notes").read_text().splitlines()) == {
        f"generic {each}" for each in cache.portable_features()
    }
    monkeypatch.setattr(command, "_FOR_ONE_CPU", ["sh", "-c", "exit 3"])
    assert main(["compile", "--portable"]) == 1
    assert "failed with status 3" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--portable"]])
def test_it_fails_where_nothing_can_be_kept(monkeypatch, capsys, flags):
    monkeypatch.setattr(cache, "writable_folder", lambda: None)
    assert main(["compile", *flags]) == 1
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err
