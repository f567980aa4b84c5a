"""The versions that rowfeed claims to support are the ones that its tests install."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

from packaging.requirements import Requirement
from packaging.version import Version
from support import ROOT

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT, BUILD = SETTINGS["project"], SETTINGS["build-system"]
REQUIREMENTS = [
    Requirement(line)
    for lines in (BUILD["requires"], PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for line in lines
    if not line.startswith("rowfeed[")
]


def pins(file):
    return {name: Version(version) for name, version in re.findall(r"([\w.-]+)==([\d.]+)", (ROOT / file).read_text())}


def test_make_test_oldest_installs_every_lower_bound():
    oldest = pins("constraints-oldest.txt") | pins("Makefile")
    for requirement in REQUIREMENTS:
        bounds = [Version(part.version) for part in requirement.specifier if part.operator == ">="]
        assert bounds == [oldest.get(requirement.name)], requirement


def test_in_ci_only_a_skip_for_a_missing_library_fails(tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    for plugin in re.findall(r'"(\w+_support)"', (tmp_path / "conftest.py").read_text()):
        (tmp_path / f"{plugin}.py").touch()
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')")
    (tmp_path / "test_functions.py").write_text(
        "import pytest\n"
        "def test_library(): pytest.importorskip('absent')\n"
        "@pytest.mark.skip('absent is not installed')\n"
        "def test_marked(): pass\n"
        "def test_gpu(): pytest.skip('there is no CUDA GPU')\n"
    )
    for ci, summary in {"true": "1 failed, 1 skipped, 2 errors", "": "4 skipped"}.items():
        command = [sys.executable, "-m", "pytest", "--quiet", "--continue-on-collection-errors"]
        environment = os.environ | {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.stdout.splitlines()[-1].startswith(summary), result.stdout
