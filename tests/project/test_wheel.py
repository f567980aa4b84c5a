import os
import subprocess
import sys
import zipfile

from manual import README, check_output, script
from support import ROOT, run_python


def test_a_read_only_wheel_runs_the_readmes_example(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("rowfeed-*-py3-none-any.whl")
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        assert {"rowfeed/py.typed", "rowfeed/torch/__init__.py"} <= set(archive.namelist())
        archive.extractall(site)
    # Permissions do not stop root, but a file in the cache folder's place stops everyone.
    for package in site.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    (empty := tmp_path / "empty").mkdir()
    environment = os.environ | {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    environment.pop("NUMBA_CACHE_DIR", None)
    example = script(README) + "print(rf.__file__)"

    first, second = (run_python(example, cwd=empty, env=environment) for _ in range(2))
    assert first.returncode == 0, first.stderr
    check_output(README, first.stdout)
    assert first.stdout.splitlines()[-1] == str(site / "rowfeed" / "__init__.py")
    assert "compiling kernels" in first.stderr
    assert (second.stdout, second.stderr) == (first.stdout, "")
