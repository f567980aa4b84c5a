"""rowfeed as users get it: built from its sdist, with true stubs, and rebuilt in an editable install."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from manual import README, check_output, script
from support import ROOT, run_python

BUILD = [sys.executable, "-m", "build", "--no-isolation", ROOT]


@pytest.mark.timeout(600)
def test_a_read_only_wheel_from_the_sdist_runs_the_readmes_example(tmp_path):
    # Without optimization, it compiles in half the time.
    subprocess.run([*BUILD, "--outdir", tmp_path, "-Ccmake.build-type=None"], check=True)
    (wheel,) = tmp_path.glob("rowfeed-*.whl")
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        others = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith(".py")}
        module = "_core" + sysconfig.get_config_var("EXT_SUFFIX")
        assert others == {f"rowfeed/{name}" for name in ("py.typed", "_core.pyi", module)}
        archive.extractall(site)
    # Permissions do not stop root, but a file in the cache folder's place stops everyone.
    for package in site.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    (empty := tmp_path / "empty").mkdir()
    example = script(README) + (ROOT / "tools" / "try_wheel.py").read_text()

    result = run_python(example, cwd=empty, env=os.environ | {"PYTHONPATH": str(site), "PATH": ""})
    assert (result.returncode, result.stderr) == (0, "")
    check_output(README, result.stdout)
    assert result.stdout.splitlines()[-1] == str(site / "rowfeed" / "__init__.py")


def test_a_build_without_a_compiler_says_what_to_install(tmp_path):
    command, variables = [*BUILD, "--wheel", "--outdir", tmp_path], os.environ | {"CXX": str(tmp_path / "absent")}
    result = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode
    assert "apt install g++" in " ".join(result.stdout.split())


def test_the_stubs_are_those_of_the_module(tmp_path):
    stubgen = [sys.executable, "-m", "nanobind.stubgen", "--module", "rowfeed._core"]
    subprocess.run([*stubgen, "--output-file", tmp_path / "_core.pyi"], check=True)
    stubs = ROOT / "src" / "rowfeed" / "_core.pyi"
    assert (tmp_path / "_core.pyi").read_text() == stubs.read_text(), "Run `make stubs`."


def test_an_editable_install_is_rebuilt_once_after_each_change(tmp_path):
    """The real hook and its CMake rules, around a module that compiles in a moment."""
    root, venv = tmp_path / "a project", tmp_path / "venv"
    shutil.copytree(ROOT / "tools", root / "tools")
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, root)
    for folder in "core", "rowfeed":
        (root / "src" / folder).mkdir(parents=True)
    (root / "src/rowfeed/__init__.py").write_text('__version__ = "0"')
    (root / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(rowfeed CXX)\n"
        "find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)\n"
        "Python_add_library(_core MODULE WITH_SOABI src/core/core.cpp)\ninclude(tools/editable.cmake)\n"
    )

    def write_core(docstring):
        (root / "src/core/core.cpp").write_text(
            f'#include <Python.h>\nPyModuleDef module{{PyModuleDef_HEAD_INIT, "_core", {docstring}}};\n'
            "PyMODINIT_FUNC PyInit__core() { return PyModuleDef_Init(&module); }"
        )

    def import_at_once(count):
        program = f"import site; site.addsitedir({str(venv)!r}); from rowfeed import _core; print(_core.__doc__)"
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes = [subprocess.Popen([sys.executable, "-I", "-S", "-c", program], **options) for _ in range(count)]
        return map("".join, zip(*(process.communicate() for process in processes), strict=True))

    write_core('"first"')
    run_python("from scikit_build_core.build import build_editable; build_editable('.')", cwd=root, check=True)
    shutil.unpack_archive(next(root.glob("*.whl")), venv, "zip")
    assert list(import_at_once(1)) == ["first\n", ""]
    write_core("misspelt")
    printed, errors = import_at_once(1)
    assert (printed, "ImportError" in errors, "misspelt" in errors) == ("", True, True)
    write_core('"second"')
    printed, errors = import_at_once(4)
    assert (printed, errors.count("rebuilding")) == ("second\n" * 4, 1)
    assert list(import_at_once(1)) == ["second\n", ""]
